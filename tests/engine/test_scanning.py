"""The scan of an array finds every voxel, wherever it lies and however many threads share it."""

import numpy as np
import pytest

import fastseg
from fastseg.engine.loading import scanning
from fastseg.rle.box import Box
from fastseg.rle.runs import MemoryBudgetError, decode_runs
from fastseg.volumes.arrays import make_array_volume
from tests.brute import make_blobs


def read_runs(array, thread_count=1, run_budget=np.inf):
    volume = make_array_volume(array, "array")
    box = Box.from_shape(volume.grid.shape)
    return scanning.read_stored_runs(volume, box, None, run_budget, thread_count)


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "i8"])
@pytest.mark.parametrize("fill", [0, 3])
def test_isolated_voxels_in_a_long_constant_range_are_found(dtype, fill):
    random = np.random.default_rng(0)
    for _ in range(100):
        offset, length = random.integers(64), random.integers(80_000, 400_000)
        array = np.full(offset + length, fill, dtype)[offset:].reshape(1, 1, -1)
        array[0, 0, random.integers(length, size=random.integers(3))] = 1
        array[0, 0, -random.integers(1, 600)] = 2
        np.testing.assert_array_equal(decode_runs(read_runs(array), array.shape), array)


@pytest.mark.parametrize("thread_count", [2, 3, 16])
@pytest.mark.parametrize("flipped_axes", [(), (0,), (0, 2)])
def test_threads_give_the_runs_of_one_thread(monkeypatch, thread_count, flipped_axes):
    monkeypatch.setattr(scanning, "_MIN_BYTES_PER_THREAD", 1)
    array = make_blobs(0, (9, 20, 24))
    array[2:7] = 2  # one run that crosses the threads' ranges
    view = np.flip(array, flipped_axes)
    runs = read_runs(view, thread_count)
    np.testing.assert_array_equal(decode_runs(runs, view.shape), view)
    np.testing.assert_array_equal(runs, read_runs(view.copy()))


def test_threads_share_one_run_budget(monkeypatch):
    monkeypatch.setattr(scanning, "_MIN_BYTES_PER_THREAD", 1)
    array = np.zeros((4, 10, 10), np.uint8)
    array[:, :, 3] = 1
    assert len(read_runs(array, 4, run_budget=40)) == 40
    with pytest.raises(MemoryBudgetError):
        read_runs(array, 4, run_budget=39)


def test_arrays_of_unequal_itemsize_score_as_on_one_thread():
    reference = np.kron(make_blobs(0, (20, 20, 20)), np.ones((4, 13, 13), np.uint8))
    prediction = np.roll(reference, 2, axis=0).astype(np.float64)
    tables = [fastseg.score(reference, prediction, 1, workers=count) for count in (1, 4)]
    assert tables[0].equals(tables[1])
    assert tables[1]["tp"].sum() == np.count_nonzero((reference == prediction) & (reference > 0))
