import itertools
import os
import sys

import nibabel as nib
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastseg.errors import InputError
from fastseg.volumes.opening import (
    compute_fingerprint,
    list_data_files,
    open_input,
    split_extension,
)
from tests.volumes.files import (
    AFFINE,
    align_prediction,
    make_image,
    make_labels,
    read_voxels,
    write,
)


@pytest.mark.parametrize(
    ("filename", "split"),
    [
        ("case.1.NII.GZ", ("case.1", ".nii.gz")),
        ("case.seg.nrrd", ("case", ".seg.nrrd")),
        ("case.ome.zarr", ("case", ".ome.zarr")),
        ("case.zarr.zip", ("case", ".zarr.zip")),
        ("case.img", None),
        ("case.raw.gz", None),
        ("dataset.json", None),
    ],
)
def test_split_extension_returns_stem_and_lowercase_extension(filename, split):
    assert split_extension(filename) == split


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_transposed_array_is_viewed_contiguously_without_copy(order):
    array = make_labels().transpose(order)
    view = open_input(array).layers[0].volume.array
    assert view.flags.c_contiguous
    assert np.shares_memory(view, array)
    assert_array_equal(read_voxels(array), array)
    assert_array_equal(read_voxels(array[::-1, ::2]), array[::-1, ::2])
    assert_array_equal(read_voxels(array[:, 2]), array[:, 2])
    assert_array_equal(align_prediction(make_image(array.copy()), make_image(array))[0], array)


@pytest.mark.parametrize("index", [np.s_[None], np.s_[..., None], np.s_[None, None]])
def test_extra_singleton_axes_are_dropped(index):
    assert_array_equal(read_voxels(make_labels()[index]), make_labels())


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.zeros(5), "2 or 3 axes"),
        (np.zeros((2, 2, 2, 2, 2)), "2 or 3 axes"),
        (np.zeros((4, 0, 4)), "no voxels"),
        (np.zeros((4, 4), complex), "complex128"),
        (np.broadcast_to(np.uint8(0), (2, 2, 2**31)), "past the limit"),
        (np.broadcast_to(np.uint8(0), (2**16,) * 3), "past the limit"),
        (np.ma.masked_equal(make_labels(), 1), "masked"),
        ([[1, 2], [3]], "cannot be converted to an array"),
        (None, "NoneType is not a volume"),
        ({}, "no structures"),
        ("s3://bucket/case.nii.gz", "only Zarr is read from a URL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_open_input_rejects_invalid_sources(source, cause):
    with pytest.raises(InputError, match=cause):
        open_input(source)


def test_cpu_tensor_is_opened_without_copy():
    torch = pytest.importorskip("torch")
    tensor = torch.from_numpy(make_labels(dtype=np.float32)).requires_grad_()
    assert np.shares_memory(open_input(tensor).layers[0].volume.array, tensor.detach().numpy())
    with pytest.raises(InputError, match="meta device"):
        open_input(tensor.to("meta"))


def test_nibabel_image_uses_modified_affine(tmp_path):
    for name in ("one.nii.gz", "pair.hdr", "packed.mgz"):
        loaded_image = nib.load(write(tmp_path, name, make_labels()))
        assert_array_equal(
            align_prediction(make_image(make_labels()), loaded_image)[0], make_labels()
        )
        loaded_image.affine[0, 3] += 5
        assert open_input(loaded_image).grid.affine[0, 3] == pytest.approx(AFFINE[0, 3] + 5)


def test_mapping_yields_one_layer_per_structure(tmp_path):
    segmentation = open_input(
        {"liver": write(tmp_path, "one.nii", make_labels()), "spleen": make_labels()}
    )
    assert segmentation.by_name
    assert [layer.structure for layer in segmentation.layers] == ["liver", "spleen"]


def test_invalid_paths_raise_input_error_with_cause(tmp_path):
    (tmp_path / "empty.nii.gz").touch()
    (tmp_path / "lfs.mha").write_text("version https://git-lfs.github.com/spec/v1\nsize 12\n")
    (tmp_path / "notes.txt").write_text("text")
    (tmp_path / "page.nii.gz").write_text("<html>Not found</html>")
    (tmp_path / "link.nii").symlink_to("nothing")
    (tmp_path / "directory").mkdir()
    os.mkfifo(tmp_path / "pipe.nii")
    before = set(tmp_path.iterdir())
    for name, cause in {
        "empty.nii.gz": "is empty",
        "lfs.mha": "Git LFS pointer",
        "notes.txt": "extension",
        "page.nii.gz": "not NIfTI",
        "link.nii": "broken symbolic link",
        "directory": "is a directory",
        "pipe.nii": "not a regular file",
        "typo.zarr": "does not exist",
    }.items():
        with pytest.raises(InputError, match=cause) as error_info:
            open_input(tmp_path / name)
        assert error_info.value.file == str(tmp_path / name)
        assert compute_fingerprint(tmp_path / name)
        assert list_data_files(str(tmp_path / name)) == [str(tmp_path / name)]
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("name", "library", "module", "extra"),
    [("raw.tif", "tifffile", "tiff", "tiff"), ("map.dcm", "pydicom", "dicom", "dicom")],
)
def test_missing_library_error_names_optional_dependency(
    tmp_path, monkeypatch, name, library, module, extra
):
    path = write(tmp_path, name, make_labels())
    monkeypatch.setitem(sys.modules, library, None)
    for reader in f"formats.{module}", "dicom.structure_set":
        monkeypatch.delitem(sys.modules, f"fastseg.volumes.{reader}", raising=False)
    with pytest.raises(InputError, match=rf'pip install "\.\[{extra}\]"'):
        open_input(path)


@pytest.mark.parametrize("name", ["one.nii.gz", "pair.hdr", "detached.nhdr", "raw.mhd"])
def test_fingerprint_changes_when_any_input_file_changes(tmp_path, name):
    source = {"liver": write(tmp_path, name, make_labels())}
    assert set(list_data_files(str(tmp_path / name))) == set(map(str, tmp_path.iterdir()))
    for file in tmp_path.iterdir():
        before = compute_fingerprint(source)
        assert compute_fingerprint(source) == before
        os.utime(file, (1, 1))
        assert compute_fingerprint(source) != before


@pytest.mark.parametrize("name", ["pair.hdr", "detached.nhdr", "raw.mhd"])
def test_missing_data_file_error_names_file(tmp_path, name):
    header = write(tmp_path, name, make_labels())
    (data,) = set(tmp_path.iterdir()) - {header}
    data.unlink()
    with pytest.raises(InputError, match=data.name):
        open_input(header)


@pytest.mark.parametrize("name", ["detached.nhdr", "raw.mhd"])
@pytest.mark.parametrize("absolute", [False, True])
def test_data_file_outside_header_directory_is_rejected(tmp_path, name, absolute):
    header = write(tmp_path / "gt", name, make_labels())
    (data,) = set(header.parent.iterdir()) - {header}
    (tmp_path / "team").mkdir()
    reference_data_name = str(data) if absolute else f"../gt/{data.name}"
    (tmp_path / "team" / name).write_text(
        header.read_text().replace(data.name, reference_data_name)
    )
    with pytest.raises(InputError, match="outside the header's directory"):
        open_input(tmp_path / "team" / name)
