"""Converting a cohort again after its sources have changed."""

import os
import shutil

import numpy as np
import pytest
import zarr

from fastseg import convert
from fastseg.cohort import store_conversion, store_replacement
from fastseg.errors import InputError
from fastseg.volumes.opening import compute_fingerprint, open_input
from fastseg.volumes.zarr import shards
from tests.cohort.test_convert import AFFINE, invoke, make_nifti
from tests.volumes.zarr_stores import make_blobs, open_volume, read_whole_array


def save_case(path, value):
    path.parent.mkdir(exist_ok=True)
    np.save(path, np.full((3, 4, 5), value, np.uint8))


def read_value(store):
    return read_whole_array(open_volume(store)).max()


@pytest.fixture
def source(tmp_path):
    for case in "ab":
        save_case(tmp_path / f"gt/{case}.npy", 1)
    convert(tmp_path / "gt", tmp_path / "out")
    return tmp_path / "gt"


@pytest.mark.parametrize("has_exchange", [True, False])
def test_change_with_equal_size_and_mtime_replaces_store(source, monkeypatch, has_exchange):
    if not has_exchange:
        monkeypatch.setattr(store_replacement, "_RENAME_EXCHANGE", 1 << 20)  # EINVAL, as on NFS
    out, status = source.with_name("out"), (source / "a.npy").stat()
    save_case(source / "a.npy", 2)
    os.utime(source / "a.npy", ns=(status.st_atime_ns, status.st_mtime_ns))
    result = invoke("convert", source, out, "--workers", 1)
    assert "1 written, 1 there already" in result.stdout and "Replaced" in result.stderr
    assert {store.name[0]: read_value(store) for store in out.iterdir()} == {"a": 2, "b": 1}


def test_chmod_touch_and_move_change_nothing(source):
    out = source.with_name("out")
    before = compute_fingerprint(out / "a.ome.zarr")
    (source / "a.npy").chmod(0o400)
    os.utime(source / "b.npy", (0, 0))
    assert len(convert(source, out).kept) == 2
    assert len(convert(source.rename(source.with_name("moved")), out).kept) == 2
    assert compute_fingerprint(out / "a.ome.zarr") == before


def test_zarr_source_is_compared_by_content(source):
    stores, copies = source.with_name("out"), source.with_name("copies")
    convert(stores, copies)
    for path in stores.rglob("zarr.json"):
        path.chmod(0o600)
    zarr.open_array(stores / "b.ome.zarr/0")[0] = 7
    assert convert(stores, copies).written == [copies / "b.ome.zarr"]
    assert read_value(copies / "b.ome.zarr") == 7


def test_store_of_another_source_is_not_replaced(source):
    save_case(source.with_name("ours") / "a.npy", 5)
    (problem,) = convert(source.with_name("ours"), source.with_name("out")).problems
    assert "another path" in problem.cause
    assert read_value(problem.file) == 1
    shutil.rmtree(problem.file)
    assert read_value(convert(source.with_name("ours"), source.with_name("out")).written[0]) == 5


def test_failed_replacement_keeps_the_old_store(source, monkeypatch):
    def fail_with_full_disk(*_, **__):
        raise OSError("No space left on device")

    store = source.with_name("out") / "a.ome.zarr"
    (source / "a.npy").write_bytes(b"damaged")
    with pytest.raises(InputError, match="holds the earlier version"):
        convert(source / "a.npy", store)
    save_case(source / "a.npy", 2)
    monkeypatch.setattr(store_conversion, "write_store", fail_with_full_disk)
    with pytest.raises(OSError, match="No space"):
        convert(source / "a.npy", store)
    assert read_value(store) == 1 and len(list(store.parent.iterdir())) == 2


@pytest.mark.parametrize("shape", [(70, 131, 67), (600, 30)])
@pytest.mark.parametrize("max_chunks", [4096, 5])
def test_structures_share_sharded_arrays(tmp_path, monkeypatch, shape, max_chunks):
    monkeypatch.setattr(shards, "_MAX_CHUNKS_PER_SHARD", max_chunks)
    masks = {f"s{seed}": (make_blobs(shape, seed=seed) > 0).astype("u1") for seed in range(6)}
    masks["s2"], masks["s4"] = masks["s2"].astype("i2"), masks["s4"] * 0
    for name, mask in masks.items():
        make_nifti(tmp_path / f"gt/a/{name}.nii", mask, AFFINE)
    template = f"{tmp_path}/gt/{{case}}/{{label}}.nii"
    (store,) = convert(template, tmp_path / "out").written
    layers = open_input(store).layers
    assert [layer.structure for layer in layers] == list(masks)
    for layer in layers:
        np.testing.assert_array_equal(read_whole_array(layer.volume), masks[layer.structure])
    stacked = [mask for name, mask in masks.items() if name != "s2"]
    np.testing.assert_array_equal(zarr.open_array(store / "0_layers/0", mode="r"), stacked)
    shard_files = list(store.glob("0_layers/0/c*"))
    assert (len(shard_files) == 1) == (max_chunks == 4096)
    shard_files[0].unlink()
    assert "is missing" in convert(template, tmp_path / "out").problems[0].cause
    make_nifti(tmp_path / "gt/a/s6.nii", masks["s0"])
    assert len(open_input(convert(template, tmp_path / "out").written[0]).layers) == 7
