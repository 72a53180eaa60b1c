import itertools

import numpy as np
import pandas as pd
import pytest

import fastseg
from fastseg.engine.loading.scanning import scan_buffers
from fastseg.rle.runs import flip_runs

ALL_FLIPS = list(itertools.product([False, True], repeat=3))


def encode_runs(array):
    return np.concatenate(list(scan_buffers([array.ravel()])))


@pytest.mark.parametrize("flips", ALL_FLIPS)
def test_flipped_runs_equal_the_runs_of_the_flipped_array(flips):
    rng = np.random.default_rng(0)
    for _ in range(50):
        shape = tuple(rng.integers(1, 6, 3).tolist())
        lengths = rng.integers(1, rng.choice([3, 10, 70]), 125)
        array = np.resize(np.repeat(rng.integers(0, 3, 125), lengths), shape)
        expected = encode_runs(np.flip(array, np.flatnonzero(flips)))
        np.testing.assert_array_equal(flip_runs(encode_runs(array), shape, flips), expected)


@pytest.mark.parametrize("flips", ALL_FLIPS)
@pytest.mark.parametrize("order", "CF")
def test_view_with_negative_strides_scores_as_its_copy(flips, order):
    reference, stored = np.random.default_rng(1).integers(0, 3, (2, 5, 6, 7), np.uint8)
    view = np.flip(np.asarray(stored, order=order), np.flatnonzero(flips))
    pd.testing.assert_frame_equal(
        fastseg.score(reference, view, (1, 2, 3)), fastseg.score(reference, view.copy(), (1, 2, 3))
    )
