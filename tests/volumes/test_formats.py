import gzip
import pickle
import struct

import nibabel as nib
import nrrd
import numpy as np
import psutil
import pytest
import SimpleITK as sitk
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

import fastseg
from fastseg.errors import InputError
from fastseg.volumes.opening import compute_fingerprint, list_data_files, open_input
from tests.volumes import files
from tests.volumes.files import (
    AFFINE,
    align_prediction,
    make_image,
    make_labels,
    read_stored_array,
    read_voxels,
    write,
)


@pytest.mark.parametrize("name", files.WRITERS)
def test_every_format_preserves_voxels_and_grid(tmp_path, name):
    labels, affine = make_labels(), files.tilt_affine()
    assert_array_equal(
        align_prediction(make_image(labels, affine), write(tmp_path, name, labels, affine))[0],
        labels,
    )
    segmentation = open_input(tmp_path / name)
    assert segmentation.notes == ()
    if name not in files.BARE:
        assert_allclose(segmentation.grid.spacing, (2.5, 1.25, 0.75), rtol=1e-6)


@pytest.mark.parametrize("name", sorted(set(files.WRITERS) - {"map.dcm"}))
def test_multi_buffer_volume_is_rereadable_and_closes_its_file(tmp_path, name):
    labels = make_labels(shape=(67, 83, 51), dtype=np.int32) * 70_000
    volume = open_input(write(tmp_path, name, labels)).layers[0].volume
    assert_array_equal(align_prediction(make_image(labels), tmp_path / name)[0], labels)
    assert_array_equal(
        read_stored_array(volume), read_stored_array(pickle.loads(pickle.dumps(volume)))
    )
    next(volume.iterate_buffers())
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]


@pytest.mark.parametrize("dtype", ["i1", "u2", "i2", "u4", "i8", "u8", "f4", "f8"])
@pytest.mark.parametrize("name", ["one.nii.gz", "gzip.nrrd", "zlib.mha", "c.npy", "zlib.tiff"])
def test_dtype_is_preserved(tmp_path, name, dtype):
    labels = make_labels(dtype=dtype)
    result = align_prediction(make_image(labels), write(tmp_path, name, labels))[0]
    assert result.dtype == dtype
    assert_array_equal(result, labels)


def test_big_endian_files_are_read_correctly(tmp_path):
    labels = (make_labels(dtype=np.int16) * 300).astype(">i2")
    header = nib.Nifti1Header(endianness=">")
    nib.save(nib.Nifti1Image(labels, AFFINE, header, dtype=labels.dtype), tmp_path / "big.nii")
    nrrd.write(str(tmp_path / "big.nrrd"), labels)
    np.save(tmp_path / "big.npy", labels)
    tifffile.imwrite(tmp_path / "big.tif", labels.T, byteorder=">")
    tifffile.imwrite(tmp_path / "zlib.tif", labels.T, byteorder=">", compression="zlib")
    (tmp_path / "big.mha").write_bytes(
        b"NDims = 3\r\nDimSize = 13 11 7\r\nElementType = MET_SHORT\r\n"
        b"ElementByteOrderMSB = True\r\nElementDataFile = LOCAL\r\n" + labels.tobytes("F")
    )
    for path in tmp_path.iterdir():
        assert_array_equal(align_prediction(make_image(labels), path)[0], labels)


@pytest.mark.parametrize("name", ["one.nii.gz", "gzip.nrrd", "zlib.mha", "fortran.npy", "raw.tif"])
def test_2d_images_have_2d_grid(tmp_path, name):
    labels = make_labels(shape=(13, 11))
    assert open_input(write(tmp_path, name, labels)).grid.ndim == 2
    assert_array_equal(align_prediction(make_image(labels), tmp_path / name)[0], labels)


def test_channels_are_read_from_every_layout(tmp_path):
    channels = np.random.default_rng(0).random((3, 40, 30, 20), np.float32)
    nib.save(make_image(np.moveaxis(channels, 0, -1)), tmp_path / "time.nii.gz")
    nib.save(make_image(np.moveaxis(channels, 0, -1)[:, :, :, None]), tmp_path / "vector.nii.gz")
    nib.save(nib.MGHImage(np.moveaxis(channels, 0, -1), AFFINE), tmp_path / "frames.mgz")
    np.save(tmp_path / "c.npy", channels)
    np.savez(tmp_path / "fortran.npz", np.asfortranarray(channels))
    nrrd.write(str(tmp_path / "bare.nrrd"), channels)
    for extension in ("nrrd", "mha"):
        vectors = sitk.GetImageFromArray(channels.T, isVector=True)
        sitk.WriteImage(vectors, str(tmp_path / f"vector.{extension}"))
        series = sitk.GetImageFromArray(channels.transpose(0, 3, 2, 1), isVector=False)
        sitk.WriteImage(series, str(tmp_path / f"series.{extension}"))
    for path in tmp_path.iterdir():
        assert_array_equal(
            [read_voxels(path, channel) for channel in range(3)], channels, str(path)
        )


@pytest.mark.parametrize("key", ["probabilities", "softmax"])
def test_nnunet_probabilities_are_channels_z_y_x(tmp_path, key):
    labels = make_labels(shape=(9, 9, 9))
    np.savez_compressed(tmp_path / "case.npz", **{key: np.stack([labels.T] * 2)}, other=[1])
    assert_array_equal(align_prediction(make_image(labels), tmp_path / "case.npz")[0], labels)


def test_ambiguous_npz_error_lists_array_names(tmp_path):
    np.savez(tmp_path / "case.npz", data=make_labels(), seg=make_labels())
    with pytest.raises(InputError, match=r"2 arrays \(data, seg\)"):
        open_input(tmp_path / "case.npz")


def test_object_arrays_are_rejected(tmp_path):
    np.save(tmp_path / "case.npy", make_labels().astype(object))
    with pytest.raises(InputError, match="type object"):
        open_input(tmp_path / "case.npy")


@pytest.mark.parametrize("member_bytes", [101, 8191, 300_001])
@pytest.mark.parametrize("dtype", ["u1", "i2", "f8"])
def test_multi_member_gzip_is_read_completely(tmp_path, member_bytes, dtype):
    labels = make_labels(shape=(41, 43, 47), dtype=dtype)
    raw = write(tmp_path, "one.nii", labels).read_bytes()
    members = (
        gzip.compress(raw[start : start + member_bytes])
        for start in range(0, len(raw), member_bytes)
    )
    (tmp_path / "case.nii.gz").write_bytes(b"".join(members) + bytes(16))
    assert_array_equal(read_voxels(tmp_path / "case.nii.gz"), labels)


def test_gzip_voxels_may_start_at_an_unaligned_offset(tmp_path):
    labels = make_labels(shape=(41, 43, 47), dtype="<f8")
    header = b"NRRD0005\ntype: double\nendian: little\ndimension: 3\nsizes: 41 43 47\n"
    data = gzip.compress(b"abc" + labels.tobytes("F"))
    (tmp_path / "a.nrrd").write_bytes(header + b"encoding: gzip\nbyte skip: 3\n\n" + data)
    assert_array_equal(read_voxels(tmp_path / "a.nrrd"), labels)


@pytest.mark.parametrize(("name", "renamed"), [("one.nii", "A.NII.GZ"), ("one.nii.gz", "a.nii")])
def test_compression_is_detected_from_content(tmp_path, name, renamed):
    assert_array_equal(
        read_voxels(write(tmp_path, name, make_labels()).rename(tmp_path / renamed)), make_labels()
    )


def open_nifti(tmp_path, *, sform=None, qform=None, pixdim=None, units="unknown"):
    header = nib.Nifti1Header()
    header.set_data_shape((13, 11, 7))
    header.set_data_dtype(np.uint8)
    header.set_xyzt_units(units)
    header.set_sform(sform)
    header.set_qform(qform)
    header["pixdim"][1:4] = pixdim or header["pixdim"][1:4]
    (tmp_path / "case.nii").write_bytes(header.binaryblock + bytes(4) + make_labels().tobytes("F"))
    return open_input(tmp_path / "case.nii")


@pytest.mark.parametrize(
    ("header", "note"),
    [
        ({"sform": AFFINE, "qform": AFFINE}, None),
        ({"qform": AFFINE}, None),
        ({"sform": AFFINE}, "pixdim is a placeholder"),
        ({"sform": AFFINE, "qform": files.tilt_affine()}, "qform and the sform disagree"),
        ({"sform": np.zeros((4, 4)), "qform": AFFINE}, "sform is set but unusable"),
        ({"sform": AFFINE * np.nan, "qform": AFFINE}, "sform is set but unusable"),
        ({"qform": np.diag([1e-3] * 3 + [1]) @ AFFINE, "units": "meter"}, None),
        ({"qform": np.diag([1e3] * 3 + [1]) @ AFFINE, "units": "micron"}, None),
    ],
)
def test_nifti_affine_prefers_usable_sform_over_qform(tmp_path, header, note):
    segmentation = open_nifti(tmp_path, **header)
    assert_allclose(segmentation.grid.affine[:, [2, 1, 0, 3]], AFFINE, rtol=1e-6)
    assert_allclose(segmentation.grid.spacing, (2.5, 1.25, 0.75), rtol=1e-6)
    assert [note in text for text in segmentation.notes] == ([True] if note else [])


def test_nifti_without_forms_has_a_spacing_and_no_position(tmp_path):
    grid = open_nifti(tmp_path, pixdim=(1, -2, 3)).grid
    assert (grid.affine, grid.spacing) == (None, (3, 2, 1))
    assert open_nifti(tmp_path, pixdim=(1, 0, 3)).grid.spacing is None


def test_analyze_has_a_spacing_and_no_position(tmp_path):
    nib.save(nib.AnalyzeImage(make_labels(), AFFINE), tmp_path / "case.hdr")
    grid = open_input(tmp_path / "case.hdr").grid
    assert (grid.affine, grid.spacing) == (None, (2.5, 1.25, 0.75))
    assert_array_equal(read_voxels(tmp_path / "case.hdr"), make_labels())


def test_nifti_slope_and_intercept_set_volume_scale(tmp_path):
    path = write(tmp_path, "one.nii", make_labels())
    raw = bytearray(path.read_bytes())
    struct.pack_into("<ff", raw, 112, 0.5, 2)
    path.write_bytes(raw)
    assert open_input(path).layers[0].volume.scale == (0.5, 2)
    assert open_input(nib.load(path)).layers[0].volume.scale == (0.5, 2)


@pytest.mark.parametrize(
    ("xml", "names"),
    [
        (
            '<Caret><LabelTable><Label Key="0">???</Label><Label Key="1"><![CDATA[côte]]></Label>'
            '<Label Key="12">liver</Label></LabelTable></Caret>',
            {1: "côte", 12: "liver"},
        ),
        ('<Caret><LabelTable><Label Key="1">a & b</Label></LabelTable></Caret>', {}),
        (
            '<!DOCTYPE a [<!ENTITY b "c">]><a><LabelTable>'
            '<Label Key="1">&b;</Label></LabelTable></a>',
            {},
        ),
    ],
)
def test_label_names_are_read_from_nifti_extension(tmp_path, xml, names):
    labeled_image = make_image(make_labels())
    for content in (b"another extension", xml.encode()):
        labeled_image.header.extensions.append(nib.nifti1.Nifti1Extension(0, content))
    nib.save(labeled_image, tmp_path / "case.nii.gz")
    for source in (labeled_image, tmp_path / "case.nii.gz"):
        assert open_input(source).layers[0].names == names
        assert bool(open_input(source).notes) == (not names)
        assert_array_equal(read_voxels(source), make_labels())


@pytest.mark.parametrize(
    ("fields", "prefix"),
    [
        (
            "space: LAS\nspace directions: (-.75, 0, 0) ( 0,1.25,0 ) (0,0,2.5)\n"
            "space origin: (30,12,40)",
            b"",
        ),
        (
            'space: RAS\nspace units: "cm" "cm" "cm"\n'
            "space directions: (.075,0,0) (0,.125,0) (0,0,.25)\nspace origin: (-3,1.2,4)",
            b"",
        ),
        ('spacings: 750 1250 2500\nunits: "microns" "um" "µm"', b""),
        ("type:=CT\nsizes:=large", b""),
        ("line skip: 2\nbyte skip: 3", b"one\ntwo\nabc"),
        ("byte skip: -1", b"anything"),
    ],
)
def test_nrrd_space_unit_and_skip_fields_are_applied(tmp_path, fields, prefix):
    header = f"NRRD0005\ntype: uchar\ndimension: 3\nsizes: 13 11 7\nencoding: raw\n{fields}\n\n"
    (tmp_path / "case.nrrd").write_bytes(header.encode() + prefix + make_labels().tobytes("F"))
    assert_array_equal(
        align_prediction(make_image(make_labels()), tmp_path / "case.nrrd")[0], make_labels()
    )


@pytest.mark.parametrize(
    ("fields", "data"),
    [
        ("HeaderSize = 3", b"abc" + make_labels().tobytes("F")),
        ("HeaderSize = -1", b"anything" + make_labels().tobytes("F")),
        ("BinaryData = False", " ".join(map(str, make_labels().ravel("F"))).encode()),
    ],
    ids=["skip", "end", "text"],
)
def test_metaimage_header_size_and_text_data_are_supported(tmp_path, fields, data):
    (tmp_path / "case.mhd").write_text(
        "NDims = 3\nDimSize = 13 11 7\nElementType = MET_UCHAR\nElementSize = .75 1.25 2.5\n"
        f"Position = 30 -12 40\nOrientation = -1 0 0 0 -1 0 0 0 1\n{fields}\n"
        "ElementDataFile = my data.raw\n"
    )
    (tmp_path / "my data.raw").write_bytes(data)
    assert_array_equal(
        align_prediction(make_image(make_labels()), tmp_path / "case.mhd")[0], make_labels()
    )


def test_nifti_files_with_the_same_invalid_header_are_each_named(tmp_path):
    for directory in tmp_path / "a", tmp_path / "b":
        directory.mkdir()
        with pytest.raises(InputError, match="two spacings") as error_info:
            open_nifti(directory, sform=AFFINE, pixdim=(2, 2, 2))
        assert error_info.value.file == str(directory / "case.nii")


@pytest.mark.parametrize("max_label", [7, 117])
def test_convert_preserves_labels_scaled_to_uint8(tmp_path, max_label):
    labels = np.uint8([0, 1, 2, max_label])[make_labels()]
    nib.save(nib.Nifti1Image(labels * 1.0, AFFINE, dtype=np.uint8), tmp_path / "a.nii")
    fastseg.convert(tmp_path / "a.nii", tmp_path / "a.ome.zarr")
    assert fastseg.dice(make_image(labels), tmp_path / "a.ome.zarr") == 1


def test_fingerprint_of_nnunet_probabilities_covers_their_label_file(tmp_path):
    np.savez(path := str(tmp_path / "a.npz"), probabilities=np.ones((2, 3, 4, 5)))
    without_labels = compute_fingerprint(path)
    labels_path = tmp_path / "a.nii.gz"
    nib.save(make_image(make_labels()), labels_path)
    assert compute_fingerprint(path) != without_labels
    assert list_data_files(path) == [path, str(labels_path)]
