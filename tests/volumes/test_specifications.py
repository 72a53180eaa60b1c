"""Header forms that the formats allow, checked against ITK and Pillow where they read them."""

import errno
import gzip
import struct

import nibabel as nib
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import fastseg
from fastseg.errors import ExecutionError, InputError
from fastseg.volumes.formats import nifti
from fastseg.volumes.geometry import find_common_grid
from fastseg.volumes.opening import open_input
from fastseg.volumes.streams import payload
from tests.volumes import files
from tests.volumes.files import (
    AFFINE,
    align_layer,
    align_prediction,
    make_image,
    make_labels,
    read_voxels,
)

NRRD = "NRRD0005\ntype: short\nendian: little\ndimension: 3\nsizes: 13 11 7\nencoding: raw\n"
METAIMAGE = "NDims = 3\nDimSize = 13 11 7\nElementType = MET_UCHAR\n{}ElementDataFile = {}\n"


def assert_read_as_itk(path):
    expected = sitk.ReadImage(str(path))
    assert_array_equal(read_voxels(path), sitk.GetArrayFromImage(expected).T)
    grid = open_input(path).grid
    if grid.affine is not None:
        corner = (files.TO_LPS @ grid.affine @ [6, 10, 12, 1])[:3]
        assert_allclose(corner, expected.TransformIndexToPhysicalPoint((12, 10, 6)))
    return grid


@pytest.mark.parametrize(
    ("header", "has_position"),
    [
        (NRRD.replace("short", "SIGNED SHORT INT").replace("little", "LITTLE"), False),
        (NRRD.replace("sizes", "Sizes").replace("raw", "RAW"), False),
        (NRRD + "kinds: DOMAIN Space DOMAIN\n", False),
        (NRRD + "dc:title:=a\ndc:creator:=b: c\ncontent: a:=b\n# note:=d\n", False),
        (NRRD + 'spacings: 1 1 1\nunits: "pixel" "pixel" "pixel"\n', False),
        (NRRD + "spacings: -2 3 4\n", True),
        (NRRD + "spacings: -2 3 4\naxis mins: 10 20 30\n", True),
        (NRRD + "spacings: 2 3 4\naxismins: 10 20 30\ncenters: cell node ???\n", True),
    ],
)
def test_nrrd_header_variants_match_itk(tmp_path, header, has_position):
    path = tmp_path / "a.nrrd"
    path.write_bytes(f"{header}\n".encode() + make_labels(dtype="<i2").tobytes("F"))
    assert (assert_read_as_itk(path).affine is not None) == has_position


def test_nrrd_with_negative_spacing_is_flipped_onto_one_without_position(tmp_path):
    for name, fields, array in (
        ("a", "spacings: 2 3 4", make_labels(dtype="<i2")),
        ("b", "spacings: -2 3 4\naxis mins: 25 -1.5 -2", make_labels(dtype="<i2")[::-1]),
    ):
        (tmp_path / f"{name}.nrrd").write_bytes(f"{NRRD}{fields}\n\n".encode() + array.tobytes("F"))
    assert_array_equal(align_prediction(tmp_path / "a.nrrd", tmp_path / "b.nrrd")[0], make_labels())


def test_nrrd_byte_skip_counts_from_the_end_of_a_gzip_stream(tmp_path):
    files.write(tmp_path, "one.nii.gz", make_labels(dtype="<i2"))
    path = tmp_path / "a.nhdr"
    path.write_text(NRRD.replace("raw", "gzip") + "byte skip: -1\ndata file: one.nii.gz\n")
    assert_read_as_itk(path)


def test_nrrd_ignores_the_global_setting_of_pynrrd(tmp_path, monkeypatch):
    path = files.write(tmp_path, "gzip.nrrd", make_labels())
    monkeypatch.setattr(nrrd, "SPACE_DIRECTIONS_TYPE", "double vector list")
    assert_read_as_itk(path)


@pytest.mark.parametrize(
    "fields", ["ImagePosition = 1 2 3\nOffset = 4 5 6\n", "Origin = 1 2 3\nPosition = 4 5 6\n"]
)
def test_metaimage_origin_key_precedence_matches_itk(tmp_path, fields):
    path = tmp_path / "a.mha"
    path.write_bytes(METAIMAGE.format(fields, "LOCAL").encode() + make_labels().tobytes("F"))
    assert assert_read_as_itk(path).affine is not None


def test_metaimage_finds_a_compressed_data_file(tmp_path):
    (tmp_path / "a.mhd").write_text(METAIMAGE.format("", "a.raw"))
    (tmp_path / "a.raw.gz").write_bytes(gzip.compress(make_labels().tobytes("F")))
    assert_read_as_itk(tmp_path / "a.mhd")


def test_mgh_label_intent_code_is_accepted(tmp_path):
    path = files.write(tmp_path, "plain.mgh", make_labels())
    path.write_bytes(struct.pack(">i", 257) + path.read_bytes()[4:])
    assert_array_equal(read_voxels(path), make_labels())


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_tiff_orientation_matches_pillow(tmp_path, orientation, compression):
    path, tags = tmp_path / "a.tif", [(274, "H", 1, orientation, True)]
    tifffile.imwrite(path, make_labels(shape=(13, 11)), extratags=tags, compression=compression)
    with path.open("rb") as file:
        assert_array_equal(read_voxels(path), np.asarray(Image.open(file)))


@pytest.mark.parametrize("background", [2, 255])
def test_dicom_padding_value_is_the_background(tmp_path, background):
    labels = np.uint8([background, 0, 1, 1])[make_labels()]
    labels[:, :, 3] = 0  # so that the writer omits this frame
    dataset = files.make_dicom_seg({"spleen": labels}, AFFINE, "LABELMAP")
    dataset.add_new("PixelPaddingValue", "US", background)
    for number, name in (0, "liver"), (background, "Background"):
        dataset.SegmentSequence.append(files.make_dataset(SegmentNumber=number, SegmentLabel=name))
    path = files.save_dicom(tmp_path / "a.dcm", dataset)
    labels[:, :, 3] = background
    ids = {name: value for value, name in open_input(path).layers[0].names.items()}
    assert ids.keys() == {"liver", "spleen"}
    assert_array_equal(read_voxels(path) == ids["liver"], labels == 0)
    assert_array_equal(read_voxels(path) == 0, labels == background)


@pytest.mark.parametrize("slices", [[3], [1, 5], [0, 2, 6], [0, 3, 6]])
def test_sparse_dicom_frames_use_slice_step_of_other_input(tmp_path, slices):
    mask = (make_labels() > 0) & np.isin(np.arange(7), slices)
    dataset = files.make_dicom_seg({"a": mask}, AFFINE, has_slice_step=False)
    path = files.save_dicom(tmp_path / "a.dcm", dataset)
    sparse, dense = open_input(path), open_input(make_image(mask.astype(np.uint8)))
    unpaired_spacing = find_common_grid(sparse).grid.spacing
    for pair in (sparse, dense), (dense, sparse):
        grid_volume = find_common_grid(*pair)
        assert_allclose(sorted(grid_volume.grid.spacing), (0.75, 1.25, 2.5))
        assert_array_equal(align_layer(grid_volume, sparse.layers[0])[0], mask)
    assert find_common_grid(sparse).grid.spacing == unpaired_spacing


def test_contiguous_dicom_frames_keep_their_slice_step(tmp_path):
    dataset = files.make_dicom_seg({"a": make_labels() > 0}, AFFINE, has_slice_step=False)
    reference = open_input(files.save_dicom(tmp_path / "a.dcm", dataset))
    finer = make_image(make_labels().repeat(2, axis=2), AFFINE @ np.diag([1, 1, 0.5, 1]))
    assert find_common_grid(reference, open_input(finer)).grid.spacing[0] == pytest.approx(2.5)


def test_unsupported_transfer_syntax_is_reported_as_unsupported(tmp_path):
    path = files.write(tmp_path, "map.dcm", make_labels())
    path.write_bytes(path.read_bytes().replace(b"1.2.840.10008.1.2.1\0", b"1.2.840.10008.1.2.9\0"))
    with pytest.raises(InputError, match="does not support its transfer syntax"):
        open_input(path)


def write_nifti(path, scales, pixdim, sform_code=2, qform_code=0):
    header = nib.Nifti1Header()
    header.set_data_shape((13, 11, 7))
    header.set_data_dtype(np.uint8)
    header.set_data_offset(352)
    header.set_qform(nib.affines.from_matvec(np.diag(pixdim), [7, 8, 9]), qform_code)
    header.set_sform(nib.affines.from_matvec(np.diag(scales), [1, 2, 3]), sform_code)
    path.write_bytes(header.binaryblock + bytes(4) + make_labels().tobytes("F"))
    return path


@pytest.mark.parametrize("codes", [(1, 0), (1, 1), (2, 0), (2, 1)])
def test_a_unit_sform_is_a_placeholder(tmp_path, codes):
    path = write_nifti(tmp_path / "a.nii", (-1, -1, 1), (1.25, 1.25, 10), *codes)
    assert assert_read_as_itk(path).spacing == (10, 1.25, 1.25)
    assert "placeholder" in open_input(path).notes[0]
    sitk.WriteImage(sitk.ReadImage(str(path)), str(tmp_path / "itk.nii"))
    for prediction in (
        tmp_path / "itk.nii",
        make_image(make_labels(), nib.load(path).affine),
        nib.load(path),
    ):
        assert_array_equal(align_prediction(path, prediction)[0], make_labels())
    with pytest.raises(InputError, match="spacings differ"):
        align_prediction(path, write_nifti(tmp_path / "b.nii", (-1, -1, 1), (2, 2, 10), *codes))


def test_conflicting_spacings_are_rejected_and_both_remedies_work(tmp_path):
    path = write_nifti(tmp_path / "a.nii", (2, 2, 2), (2, 2, 3))
    with pytest.raises(InputError, match=r"2 x 2 x 2 mm \(sform\) and 2 x 2 x 3 mm \(pixdim\)"):
        open_input(path)
    by_sform, by_pixdim = nib.load(path), nib.load(path)
    by_sform.set_qform(by_sform.get_sform())
    by_pixdim.set_sform(by_pixdim.get_qform())
    for corrected, expected in (by_sform, 2), (by_pixdim, 3):
        nib.save(corrected, tmp_path / "b.nii")
        assert open_input(tmp_path / "b.nii").grid.spacing[0] == expected


@pytest.mark.parametrize(
    "error",
    [MemoryError(), OSError(errno.EIO, "I/O error", "a"), NameError(), TypeError(), KeyError()],
    ids=repr,
)
@pytest.mark.parametrize(
    "target", [(nifti, "split_sizes"), (payload, "fill_buffer")], ids=["open", "read"]
)
def test_system_and_internal_errors_raise_execution_error(tmp_path, monkeypatch, error, target):
    def raise_error(*arguments):
        raise error

    path = files.write(tmp_path, "one.nii", make_labels())
    volume = open_input(path).layers[0].volume
    monkeypatch.setattr(*target, raise_error)
    with pytest.raises(ExecutionError, match=type(error).__name__):
        files.read_stored_array(volume)
        open_input(path)


def save_probabilities(path, labels):
    np.savez_compressed(path, probabilities=np.eye(4, dtype=np.float32)[labels].T.copy())


@pytest.mark.parametrize("orientation", files.ORIENTATIONS[::5])
@pytest.mark.parametrize("is_reoriented", [False, True])
@pytest.mark.parametrize("has_properties", [False, True])
def test_nnunet_probabilities_align_in_stored_and_ras_layouts(
    tmp_path, orientation, is_reoriented, has_properties
):
    ras = make_labels(shape=(8, 8, 6))
    labels, affine = files.reorient_array(ras, AFFINE, orientation)
    nib.save(make_image(labels, affine), tmp_path / "a.nii.gz")
    save_probabilities(tmp_path / "a.npz", ras if is_reoriented else labels)
    if has_properties:  # not a valid pickle, so that unpickling would fail
        (tmp_path / "a.pkl").write_bytes(b"nibabel_stuff" + b"reoriented_affine" * is_reoriented)
    assert_array_equal(
        align_prediction(make_image(labels, affine), tmp_path / "a.npz")[0], labels == 0
    )


def test_reoriented_nnunet_probabilities_need_their_label_file(tmp_path):
    save_probabilities(tmp_path / "a.npz", make_labels())
    (tmp_path / "a.pkl").write_bytes(b"sitk_stuff original_orientation")
    with pytest.raises(InputError, match="reoriented to RAS"):
        open_input(tmp_path / "a.npz")


def test_cropped_nnunet_softmax_error_explains_cropping(tmp_path):
    np.savez(tmp_path / "a.npz", softmax=np.ones((2, 5, 9, 9), np.float16))
    with pytest.raises(InputError, match="version 1 crops"):
        fastseg.score(make_image(make_labels()), tmp_path / "a.npz", metrics=["soft_dice"])


@pytest.mark.parametrize(
    "spellings",
    [
        ("right-anterior-superior", "right anterior superior"),
        ("right-anterior-superior", "RightAnteriorSuperior"),
        ("scanner-xyz", "scannerxyz"),
    ],
)
def test_nrrd_space_spellings_are_read_as_itk_reads_the_standard_one(spellings, tmp_path):
    for space, name in zip(spellings, ["a.nrrd", "b.nrrd"], strict=True):
        header = {"space": space, "space directions": np.eye(3), "space origin": [1, 2, 3]}
        nrrd.write(str(tmp_path / name), make_labels(), header)
    expected = assert_read_as_itk(tmp_path / "a.nrrd").affine
    assert expected is not None
    np.testing.assert_array_equal(open_input(tmp_path / "b.nrrd").grid.affine, expected)


def test_undefined_nrrd_space_is_refused(tmp_path):
    header = {"space": "RAI", "space directions": np.eye(3)}
    nrrd.write(str(tmp_path / "a.nrrd"), make_labels(), header)
    with pytest.raises(InputError, match="space 'RAI' is not one that NRRD defines"):
        open_input(tmp_path / "a.nrrd")


def test_metaimage_field_may_have_a_colon(tmp_path):
    header = METAIMAGE.format("ElementSpacing: 2 3 4\n", "LOCAL").encode()
    (tmp_path / "a.mha").write_bytes(header + make_labels().astype(np.uint8).tobytes("F"))
    assert assert_read_as_itk(tmp_path / "a.mha").spacing == (4, 3, 2)
