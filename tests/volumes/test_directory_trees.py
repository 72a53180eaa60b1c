"""Walking a store's files in one piece, and in tasks."""

import shutil

import numpy as np
import pytest
import zarr

import fastseg
from fastseg.parallel.schedulers import Scheduler
from fastseg.volumes import directory_trees
from fastseg.volumes.opening import compute_fingerprint


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(directory_trees, "_MIN_DIVIDED_FILES", 8)
    monkeypatch.setattr(directory_trees, "_MIN_TASK_COUNT", 2)
    monkeypatch.setattr(directory_trees, "_MAX_TASK_COUNT", 2)
    zarr.create_array(tmp_path / "ours/a.zarr", data=np.ones((6, 4, 4), "u1"), chunks=(2, 2, 2))
    return tmp_path / "ours/a.zarr"


def test_trees_share_their_tasks_and_keep_their_own_states(store, tmp_path):
    def record_tasks(function, items):
        task_counts.append(len(items))
        return map(function, items)

    other = shutil.copytree(store, tmp_path / "other.zarr")
    for index in range(3):
        (other / f"c/{index}/0/link").symlink_to(store / "zarr.json")
    roots, task_counts = [str(store), str(other)], []
    scanner = directory_trees.TreeScanner(roots, record_tasks)
    states = list(map(scanner.scan_tree, roots))
    assert task_counts == [2]
    assert states == [directory_trees.TreeScanner().scan_tree(root) for root in roots]
    assert [sorted(state.links) for state in states] == [[], sorted(map(str, other.rglob("link")))]


def test_broken_link_hides_no_other_link_and_matches_no_fingerprint(store):
    for path, target in ("absent", "nothing"), ("c/loop", "loop"), ("c/1/0/absent", "nothing"):
        (store / path).symlink_to(target)
    first, second = (directory_trees.TreeScanner().scan_tree(str(store)) for _ in range(2))
    assert len(first.links) == 3
    assert first.digest != second.digest


def test_link_cycle_ends(store):
    (store / "c/1/0/cycle").symlink_to(store)
    assert compute_fingerprint(store) == compute_fingerprint(store)


def test_fingerprint_of_divided_store_follows_every_file(store):
    fingerprints = {compute_fingerprint(store)}
    for path in filter(lambda path: path.is_file(), store.rglob("*")):
        path.write_bytes(path.read_bytes() + b" ")
        fingerprints.add(compute_fingerprint(store))
    assert len(fingerprints) == 1 + 13


def test_cohort_walks_large_store_on_workers_and_resumes(store, tmp_path, monkeypatch):
    def record_tasks(scheduler, function, items, *arguments):
        task_counts.append(len(items))
        return map_tasks(scheduler, function, items, *arguments)

    task_counts, map_tasks = [], Scheduler.map_tasks
    monkeypatch.setattr(Scheduler, "map_tasks", record_tasks)
    (tmp_path / "gt").mkdir()
    np.save(tmp_path / "gt/a.npy", np.ones((6, 4, 4), "u1"))
    for _ in range(2):
        run = fastseg.score_cohort(
            tmp_path / "gt", store.parent, out=tmp_path / "run", metrics="dice"
        )
        assert run.scores["dice"].tolist() == [1]
        assert task_counts == [2, 2]  # before and after scoring
