"""Huge and dense Zarr stores, whose chunks are found by the tasks that read them."""

import pickle
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import zarr

import fastseg
from fastseg.engine import block_planning
from fastseg.engine.case import score_case
from fastseg.engine.evaluator import CaseEvaluator
from fastseg.parallel.resources import Resources
from fastseg.settings.builder import make_settings
from fastseg.volumes.opening import open_input
from fastseg.volumes.zarr import array
from tests.engine.test_blocks import map_serially
from tests.volumes.zarr_stores import make_blobs, open_volume

SHAPE, CHUNKS = (37, 50, 44), (8, 8, 8)
METRICS = "dice,hd,hd95,assd,nsd@2,lesion_f1"


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(array, "_MIN_HUGE_CHUNKS", 8)
    monkeypatch.setattr(block_planning, "MAX_UNSPLIT_VOXELS", 1 << 10)
    monkeypatch.setattr(block_planning, "_MAX_REGULAR_BLOCK_VOXELS", 1 << 15)


@pytest.mark.parametrize(
    "options",
    [{}, {"shards": (16, 16, 16)}, {"zarr_format": 2, "order": "F"}, {"fill_value": 1}],
)
@pytest.mark.parametrize("stored_count", [1, 2])
def test_scores_equal_those_of_one_listed_block(tmp_path, monkeypatch, options, stored_count):
    arrays = [make_blobs(SHAPE, seed=seed) for seed in range(2)]
    inputs = list(arrays)
    for side in range(stored_count):
        arrays[side][:16, :24] = options.get("fill_value", 0)
        inputs[side] = tmp_path / f"{side}.zarr"
        zarr.create_array(inputs[side], data=arrays[side], chunks=CHUNKS, **options)
    monkeypatch.delattr(array.ZarrArray, "stored_chunks")
    scores = fastseg.score(*inputs, 1, metrics=METRICS, workers=1)
    monkeypatch.undo()
    expected = fastseg.score(*inputs, 1, metrics=METRICS, workers=1)
    pd.testing.assert_frame_equal(scores, expected, check_exact=True)


def test_probabilities_equal_those_in_memory(tmp_path):
    reference = make_blobs(SHAPE) % 2
    foreground = np.random.default_rng(0).random(SHAPE, np.float32)
    probabilities = np.stack([1 - foreground, foreground])
    zarr.create_array(tmp_path / "a.zarr", data=probabilities, chunks=(1, 16, 16, 16))
    assert open_volume(tmp_path / "a.zarr").is_huge_and_dense
    assert fastseg.dice(reference, tmp_path / "a.zarr") == fastseg.dice(reference, probabilities)


def test_sparse_store_is_listed(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", shape=SHAPE, chunks=CHUNKS, dtype="u1")[0, 0, 0] = 1
    assert not open_volume(tmp_path / "a.zarr").is_huge_and_dense


def test_lost_chunk_or_store_is_not_background(tmp_path):
    (store,) = fastseg.convert(np.ones((130,) * 3, np.uint8), tmp_path / "a.ome.zarr").written
    volume, origin = open_volume(store), np.zeros((1, 3), np.int64)
    assert volume.is_huge_and_dense
    (store / "0/c/0/0/0").unlink()
    with pytest.raises(fastseg.InputError, match="was written, but is missing"):
        volume.select_stored_chunks(origin)
    shutil.rmtree(store)
    with pytest.raises(fastseg.InputError, match="metadata was listed, but is missing"):
        pickle.loads(pickle.dumps(volume)).select_stored_chunks(origin)


@pytest.mark.parametrize(("worker_count", "thread_count"), [(1, 2), (3, 2), (5, 4), (7, 3), (2, 8)])
def test_single_wave_has_one_task_for_each_worker(
    tmp_path, monkeypatch, worker_count, thread_count
):
    monkeypatch.setattr(block_planning, "_MAX_REGULAR_BLOCK_VOXELS", 1 << 13)
    monkeypatch.setattr(block_planning, "_MIN_BLOCK_LENGTH", 4)
    paths, rounds = [tmp_path / "a.zarr", tmp_path / "b.zarr"], []
    arrays = [make_blobs(SHAPE, seed=seed) for seed in range(2)]
    for path, values in zip(paths, arrays, strict=True):
        zarr.create_array(path, data=values, chunks=CHUNKS)

    def map_tasks(function, items, on_result):
        rounds.append(items)
        return map_serially(function, items, on_result)

    core_count = worker_count * thread_count
    resources = Resources(1 << 30, 1, map_tasks, core_count, thread_count)
    settings = make_settings(spacing=1, metrics=METRICS)
    found = score_case(paths[0], {"": paths[1]}, settings, resources).pairs[""]
    assert len(rounds[0]) == worker_count
    coverage = np.zeros(SHAPE, int)
    for low, high in np.concatenate([corners for _, corners in rounds[0]]):
        coverage[tuple(map(slice, low, high))] += 1
    assert (coverage == 1).all()
    monkeypatch.undo()
    expected = fastseg.score(*arrays, 1, metrics=METRICS)
    np.testing.assert_array_equal(found.values, expected[list(settings.metrics)])


@pytest.mark.parametrize(("core_count", "is_single_wave"), [(64, False), (3200, True)])
def test_many_cores_get_one_wave_of_many_blocks(tmp_path, core_count, is_single_wave):
    zarr.create_array(tmp_path / "a.zarr", data=np.ones(SHAPE, "u1"), chunks=CHUNKS)
    resources = Resources(1 << 30, workers=core_count, threads_per_worker=8)
    opened = open_input(tmp_path / "a.zarr")
    pair = CaseEvaluator(opened, make_settings(metrics="dice"), resources).align(opened)
    grid = replace(pair.context.grid, shape=(1100,) * 3)
    plan = block_planning.plan_tasks(
        replace(pair, context=replace(pair.context, grid=grid)), resources
    )
    assert sum(map(len, plan.tasks)) > 20 * core_count
    assert (len(plan.tasks) == core_count // 8) == (plan.thread_count == 8) == is_single_wave
