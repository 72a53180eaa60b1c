import json
import tracemalloc

import dask.array as da
import nibabel
import numpy as np
import pandas as pd
import pytest
import zarr
from click.testing import CliRunner
from scipy.spatial.transform import Rotation

import fastseg
from fastseg.cli import main
from fastseg.cohort.conversion import convert
from fastseg.errors import FastsegError, InputError
from fastseg.volumes.geometry import compute_grid_transform
from fastseg.volumes.model import GridTransform
from fastseg.volumes.opening import open_input
from fastseg.volumes.zarr import blocks as zarr_blocks
from fastseg.volumes.zarr import writer as zarr_writer
from tests.volumes.zarr_stores import (
    list_chunk_files,
    make_blobs,
    open_volume,
    read_whole_array,
    save_array,
    save_ome,
)

AFFINE = np.eye(4)
AFFINE[:3, :3] = Rotation.from_euler("xyz", [0.3, 2.0, -0.4]).as_matrix() * [0.7, -0.9, 2.5]
AFFINE[:3, 3] = [12, -30, 101.5]
SHAPE = (70, 131, 67)


def make_nifti(path, array, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array, affine, dtype=array.dtype), path)
    return path


def get_placement(source, store):
    reference, layer = open_input(source).layers[0].volume, open_input(store).layers[0]
    return compute_grid_transform(reference, layer, resample=False, ignore_geometry=False)


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("shape", [SHAPE, (70, 131, 1), (600, 30)])
def test_nifti_voxels_and_rotation_are_preserved(tmp_path, shape):
    array = make_blobs(shape)
    source, store = make_nifti(tmp_path / "a.nii.gz", array), tmp_path / "a.zarr"
    assert convert(source, store, labels={1: "liver", 3: "tumeur é"}).written == [store]
    group = zarr.open_group(store, mode="r")
    np.testing.assert_array_equal(group["0"][...], array)
    multiscale = group.attrs["ome"]["multiscales"][0]
    assert [axis["name"] for axis in multiscale["axes"]] == list(
        group["0"].metadata.dimension_names
    )
    scale = multiscale["datasets"][0]["coordinateTransformations"][0]["scale"]
    assert scale == pytest.approx([0.7, 0.9, 2.5][: len(shape)])
    ours, theirs = open_input(store), open_input(source)
    np.testing.assert_array_equal(ours.grid.affine, theirs.grid.affine)
    assert (ours.grid.spacing, ours.grid.xyz) == (theirs.grid.spacing, theirs.grid.xyz)
    assert ours.layers[0].names == {1: "liver", 3: "tumeur é"}
    assert get_placement(source, store) == GridTransform()


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_array_axes_are_preserved_for_any_memory_order(tmp_path, order):
    array = make_blobs(SHAPE).transpose(order)
    convert(array, tmp_path / "a.zarr", spacing="3,2,1")
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "a.zarr/0", mode="r"), array)
    volume = open_volume(tmp_path / "a.zarr")
    np.testing.assert_array_equal(read_whole_array(volume), array)
    assert [volume.grid.spacing[axis] for axis in volume.grid.axes] == [3, 2, 1]
    assert volume.grid.affine is None
    assert get_placement(array, tmp_path / "a.zarr") == GridTransform()


def test_missing_spacing_stays_missing(tmp_path):
    convert(make_blobs(), tmp_path / "a.zarr")
    assert open_volume(tmp_path / "a.zarr").grid.spacing is None


def test_spacing_override_preserves_directions(tmp_path):
    convert(
        make_nifti(tmp_path / "a.nii", make_blobs()), tmp_path / "a.zarr", spacing=(1.4, 0.9, 5)
    )
    affine = open_volume(tmp_path / "a.zarr").grid.affine[:, [2, 1, 0, 3]]
    np.testing.assert_allclose(affine, AFFINE * [2, 1, 2, 1], atol=1e-5)


def test_plain_ome_source_gets_no_orientation(tmp_path):
    axes = [(name, "space", "micrometer") for name in "xzy"]
    transforms = [
        {"type": "scale", "scale": [1, 2, 3]},
        {"type": "translation", "translation": [4, 5, 6]},
    ]
    save_ome(tmp_path / "a.zarr", [make_blobs()], axes, [transforms])
    convert(tmp_path / "a.zarr", tmp_path / "b.zarr")
    assert not open_volume(tmp_path / "b.zarr").grid.oriented
    assert get_placement(tmp_path / "a.zarr", tmp_path / "b.zarr").order == (0, 1, 2)
    np.testing.assert_array_equal(read_whole_array(open_volume(tmp_path / "b.zarr")), make_blobs())


@pytest.mark.parametrize(
    ("dtype", "last", "expected"),
    [
        ("bool", 1, "uint8"),
        ("int8", -1, "int8"),
        ("float32", 3, "uint8"),
        (">i8", 300, "uint16"),
        ("int32", -2, "int16"),
        ("float64", 2**32 - 1, "uint32"),
        ("uint64", 2**63 + 1, "uint64"),
        ("float32", 0.25, "float32"),
    ],
)
def test_narrowest_exact_dtype_is_selected(tmp_path, dtype, last, expected):
    array = make_blobs(SHAPE, dtype)
    array[-1, -1, -1] = last
    convert(array, tmp_path / "a.zarr")
    stored = zarr.open_array(tmp_path / "a.zarr/0", mode="r")
    assert stored.dtype == expected
    np.testing.assert_array_equal(stored, array)


@pytest.mark.parametrize(
    ("slope", "zero", "dtype"),
    [(1 / 255, 0, "uint8"), (1 / 255, -128, "uint8"), (1 / 510, 0, "float64")],
)
def test_nifti_scale_is_applied(tmp_path, slope, zero, dtype):
    array = (make_blobs() > 0) * np.int16(255) + zero
    image = nibabel.Nifti1Image(array, AFFINE)
    image.header.set_slope_inter(slope, -zero * slope)
    nibabel.save(image, tmp_path / "a.nii")
    convert(tmp_path / "a.nii", tmp_path / "a.zarr")
    stored = zarr.open_array(tmp_path / "a.zarr/0", mode="r")
    assert stored.dtype == dtype
    np.testing.assert_allclose(stored[...], (array - zero) * slope, rtol=1e-6)


@pytest.mark.parametrize("block_bytes", [1 << 27, 100_000, 10_000, 100])
@pytest.mark.parametrize("chunks", [None, (1, 131, 67), (50, 37, 70), "dask"])
def test_voxels_are_preserved_for_any_chunk_and_block_size(
    tmp_path, monkeypatch, chunks, block_bytes
):
    monkeypatch.setattr(zarr_blocks, "BLOCK_BYTES", block_bytes)
    source = array = make_blobs((20, 131, 67), fill=7)
    if chunks:
        source = (
            da.from_array(array, 70)
            if chunks == "dask"
            else save_array({}, array, chunks, fill_value=7)
        )
    convert(source, tmp_path / "a.zarr")
    np.testing.assert_array_equal(read_whole_array(open_volume(tmp_path / "a.zarr")), array)


def test_probability_channels_are_preserved(tmp_path):
    array = make_blobs((3, 9, 70, 12), "float16") / 4
    convert(array, tmp_path / "a.zarr")
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "a.zarr/0", mode="r"), array)
    np.testing.assert_array_equal(read_whole_array(open_volume(tmp_path / "a.zarr"), 2), array[2])


def test_peak_memory_does_not_grow_with_volume_size(tmp_path, monkeypatch):
    monkeypatch.setattr(zarr_blocks, "BLOCK_BYTES", 1 << 20)
    source = make_nifti(tmp_path / "a.nii.gz", np.ones((256, 256, 512), "uint8"))
    tracemalloc.start()
    convert(source, tmp_path / "a.zarr")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20


def test_sparse_store_reads_only_stored_chunks(tmp_path):
    source = zarr.create_array({}, shape=(20_000,) * 3, chunks=(50,) * 3, dtype="uint8")
    source[12_345, 6, 19_999] = 4
    convert(source, tmp_path / "a.zarr")
    assert len(list_chunk_files(tmp_path / "a.zarr")) == 1
    assert zarr.open_array(tmp_path / "a.zarr/0", mode="r")[12_345, 6, 19_999] == 4


def test_structures_remain_separate_and_named(tmp_path):
    masks = {"Left eye": make_blobs(seed=1) > 1, "left.eye?": make_blobs(seed=2) > 0}
    for name, mask in masks.items():
        make_nifti(tmp_path / f"gt/c1/{name}.nii.gz", mask.astype("uint8"))
    make_nifti(tmp_path / "gt/c2/lens.nii.gz", make_blobs())
    convert(f"{tmp_path}/gt/{{case}}/{{label}}.nii.gz", tmp_path / "out")
    both, alone = (open_input(tmp_path / f"out/{case}.ome.zarr") for case in ("c1", "c2"))
    assert both.by_name and alone.by_name and alone.layers[0].structure == "lens"
    assert [layer.structure for layer in both.layers] == list(masks)
    for layer in both.layers:
        np.testing.assert_array_equal(read_whole_array(layer.volume), masks[layer.structure])


def test_missing_chunk_is_reported_and_added_chunk_is_read(tmp_path):
    array = make_blobs(SHAPE)
    convert(array, tmp_path / "a.zarr")
    zarr.open_array(tmp_path / "a.zarr/0", mode="r+")[0, 130, 0] = array[0, 130, 0] = 9
    np.testing.assert_array_equal(read_whole_array(open_volume(tmp_path / "a.zarr")), array)
    list_chunk_files(tmp_path / "a.zarr")[0].unlink()
    for path in ("a.zarr", "a.zarr/0"):
        with pytest.raises(InputError, match=r"c/0/0/0 was written, but is missing"):
            read_whole_array(open_volume(tmp_path / path))


def test_newer_store_format_is_rejected(tmp_path):
    convert(make_blobs(), tmp_path / "a.zarr")
    file = tmp_path / "a.zarr/zarr.json"
    file.write_text(file.read_text().replace('"format_version": 2', '"format_version": 3'))
    with pytest.raises(InputError, match="Upgrade"):
        open_input(tmp_path / "a.zarr")


def test_externally_edited_scale_takes_precedence(tmp_path):
    convert(make_nifti(tmp_path / "a.nii", make_blobs()), tmp_path / "a.zarr")
    file = tmp_path / "a.zarr/zarr.json"
    document = json.loads(file.read_text())
    dataset = document["attributes"]["ome"]["multiscales"][0]["datasets"][0]
    dataset["coordinateTransformations"][0]["scale"] = [5, 1, 1]
    file.write_text(json.dumps(document))
    grid = open_volume(tmp_path / "a.zarr").grid
    assert grid.spacing == (1, 1, 5) and np.count_nonzero(grid.affine[:3, :3]) == 3


def test_failed_conversion_leaves_no_files(tmp_path, monkeypatch):
    source = make_nifti(tmp_path / "a.nii.gz", make_blobs(SHAPE))
    data = bytearray(source.read_bytes())
    data[-6] ^= 1  # the checksum, which is read last
    source.write_bytes(data)
    for bad in (source, np.full((3, 3, 3), np.nan)):
        with pytest.raises(InputError):
            convert(bad, tmp_path / "a.zarr")

    def full_disk(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(zarr_writer, "_write_group", full_disk)
    with pytest.raises(OSError, match="No space"):
        convert(make_blobs(), tmp_path / "a.zarr")
    assert list(tmp_path.iterdir()) == [source]


def test_existing_destination_is_not_overwritten(tmp_path):
    source = make_nifti(tmp_path / "gt/a.nii", make_blobs())
    (tmp_path / "notes.zarr").mkdir()
    (tmp_path / "notes.zarr/thesis.txt").write_text("mine")
    (tmp_path / "file").write_text("mine")
    save_array(tmp_path / "theirs.zarr", make_blobs())
    convert(source, tmp_path / "ours.zarr", spacing=2)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    for name in ("notes.zarr", "file", "theirs.zarr", "theirs.zarr/new", "ours.zarr", "gt/a.nii"):
        for given in (source, source.parent):
            with pytest.raises(FastsegError):
                convert(given, tmp_path / name)
    with pytest.raises(FastsegError, match="twice"):
        convert(tmp_path / "gt", tmp_path / "gt")
    assert before == {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}


def test_command_continues_after_invalid_case_and_resumes(tmp_path):
    for case in ("001", "002"):
        make_nifti(tmp_path / f"gt/{case}.nii.gz", make_blobs())
    (tmp_path / "gt/003.nii.gz").write_bytes(b"not a volume")
    first = invoke("convert", tmp_path / "gt", tmp_path / "out")
    assert first.exit_code == 1 and "003.nii.gz" in first.stderr and "2 written" in first.stdout
    make_nifti(tmp_path / "gt/003.nii.gz", make_blobs())
    second = invoke("convert", tmp_path / "gt", tmp_path / "out")
    assert second.exit_code == 0 and "1 written, 2 there already" in second.stdout
    make_nifti(tmp_path / "gt/001.nii.gz", make_blobs(seed=5))
    list_chunk_files(tmp_path / "out/002.ome.zarr")[0].unlink()
    third = invoke("convert", tmp_path / "gt", tmp_path / "out")
    assert third.exit_code == 1 and "Replaced" in third.stderr and "missing" in third.stderr
    assert invoke("convert", tmp_path / "typo", tmp_path / "new").exit_code == 2
    assert not (tmp_path / "new").exists()


def test_methods_are_written_to_subdirectories(tmp_path):
    source = make_nifti(tmp_path / "teams/a/1.nii", make_blobs())
    make_nifti(tmp_path / "teams/b/1.nii", make_blobs())
    out = tmp_path / "out"
    written = convert(f"{tmp_path}/teams/{{method}}/{{case}}.nii", out).written
    assert written == [out / "a/1.ome.zarr", out / "b/1.ome.zarr"]
    assert convert(source, out).written == [out / "1.ome.zarr"]


@pytest.mark.parametrize("convention", ["deepmind", "monai"])
def test_stores_and_sources_have_equal_scores(tmp_path, convention):
    sources = [
        make_nifti(tmp_path / f"{seed}.nii.gz", make_blobs((70, 21, 9), seed=seed))
        for seed in (0, 1)
    ]
    stores = [convert(path, tmp_path / f"{path.name[0]}.zarr").written[0] for path in sources]
    expected = fastseg.score(*sources, convention=convention)
    assert (expected.hd > 0).all()
    for sides in (stores, (sources[0], stores[1]), (stores[0], sources[1])):
        scores = fastseg.score(*sides, convention=convention)
        pd.testing.assert_frame_equal(scores, expected, rtol=1e-12, atol=0)
