"""Scoring a converted store after its source has changed."""

import base64
import os
import shutil

import numpy as np
import pytest
import zarr

import fastseg
from fastseg.volumes.zarr import sources

ONES = np.ones((3, 4, 5), np.uint8)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "Jane_Doe").mkdir()
    for case in "ab":
        np.save(tmp_path / f"Jane_Doe/{case}.npy", ONES)
    fastseg.convert(tmp_path / "Jane_Doe", tmp_path / "stores", workers=1)
    return tmp_path / "Jane_Doe/a.npy"


@pytest.fixture
def store(source):
    return source.parents[1] / "stores/a.ome.zarr"


def test_changed_source_is_refused_until_converted_again(source, store):
    status = source.stat()
    np.save(source, 2 * ONES)
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    for pair in [(store, ONES), (ONES, f"{store}/")]:
        with pytest.raises(fastseg.InputError, match=f"out of date: its source {source}"):
            fastseg.dice(*pair)
    fastseg.convert(source.parent, store.parent, workers=1)
    assert fastseg.dice(store, 2 * ONES) == 1


def test_renamed_store_is_an_earlier_version(source, store):
    np.save(source, 2 * ONES)
    assert fastseg.dice(store.rename(store.with_name("old.ome.zarr")), ONES) == 1


def test_resumed_run_does_not_reuse_result_of_stale_store(source, store, tmp_path):
    shutil.copytree(source.parent, tmp_path / "ours")
    arguments = store.parent, tmp_path / "ours"
    options = {"out": tmp_path / "run", "metrics": "dice", "workers": 1}
    assert fastseg.score_cohort(*arguments, **options).problems.empty
    np.save(source, 2 * ONES)
    with pytest.warns(UserWarning, match="problem"):
        run = fastseg.score_cohort(*arguments, **options)
    assert run.scores["case"].tolist() == ["b"] and "out of date" in run.problems["cause"][0]


@pytest.mark.parametrize(
    "change", [lambda x: x.chmod(0), os.utime, os.unlink, lambda x: x.rename(x.with_name("c.npy"))]
)
def test_source_without_new_bytes_changes_nothing(source, store, change):
    change(source)
    assert fastseg.dice(store, ONES) == 1


def test_untouched_source_is_not_read(store, monkeypatch):
    monkeypatch.delattr(sources, "hash_source_files")
    assert fastseg.dice(store, ONES) == 1


def test_store_does_not_show_source_path(store):
    masked = base64.b64decode(zarr.open_group(store).attrs["fastseg"]["sources"])
    assert b"Jane" not in masked + (store / "zarr.json").read_bytes()


def test_converting_moved_source_records_its_new_path(source, store):
    moved = source.rename(source.parents[1] / "moved.npy")
    np.save(source, 2 * ONES)
    assert fastseg.convert(moved, store).written == [store]
    assert fastseg.dice(store, ONES) == 1


def test_changed_structure_file_or_chunk_is_detected(source, tmp_path):
    zarr.create_array(tmp_path / "liver.zarr", data=ONES)
    files = {"liver": tmp_path / "liver.zarr", "spleen": source}
    (store,) = fastseg.convert(files, tmp_path / "case.ome.zarr").written
    assert sources.find_changed_source(str(store)) is None
    zarr.open_array(files["liver"])[0] = 0
    assert sources.find_changed_source(str(store)) == str(files["liver"])
