"""Confusion counts that are taken in batches of runs, against NumPy."""

import numpy as np
import pytest

from fastseg.engine.queries import count_overlaps
from fastseg.measurements import confusion
from tests.brute import make_blobs


@pytest.mark.parametrize("seed", range(8))
def test_counts_do_not_depend_on_the_batch_size(monkeypatch, seed):
    monkeypatch.setattr(confusion, "_BATCH_SIZE", 1 + 3 * seed)
    sides = [make_blobs(seed + x, (9, 12, 14), 5, 0.3 + x, 0.6) for x in range(2)]
    sides[seed % 2][2:5] = seed % 3  # one run, or none, that spans many of the other side's
    pairs, counts = np.unique(np.reshape(sides, (2, -1)), axis=1, return_counts=True)
    expected = np.vstack([pairs, counts])[:, pairs.any(axis=0)]
    assert sorted(np.transpose(count_overlaps(*sides)).tolist()) == expected.T.tolist()
