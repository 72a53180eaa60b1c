"""The growth of optimal lesion matching with the number of lesions, beside greedy matching."""

from functools import partial

import numpy as np
import pytest

import fastseg


def make_instances(layout, lesion_count):
    """Every lesion overlaps two predicted ones, in groups of four or in one connected chain."""
    rng = np.random.default_rng(0)
    edges = 10 * np.arange(lesion_count + 1)
    lengths = [np.diff(edges + rng.integers(-1, 2, len(edges))) for _ in range(2)]
    if layout == "groups":
        lengths = [np.tile(pattern, lesion_count // 2) for pattern in ([13, 7], [7, 13])]
    sides = np.zeros((2, 1, edges[-1] + 10), np.int32)
    for side, start in enumerate((0, 5 * (layout == "chain"))):
        ids = np.repeat(np.arange(1, lesion_count + 1), lengths[side])
        sides[side, 0, start : start + len(ids)] = ids
    return sides


@pytest.mark.parametrize("lesion_count", [1_000, 10_000, 100_000])
@pytest.mark.parametrize("layout", ["groups", "chain"])
def test_growth(compare, smoke, layout, lesion_count):
    lesion_count //= 100 if smoke else 1
    sides = make_instances(layout, lesion_count)
    score = partial(fastseg.score, *sides, metrics="lesion_tp", instances=True, lesion_iou=0.1)
    table = compare(
        "Optimal lesion matching",
        f"{layout}, {lesion_count:,} lesions",
        {"fastseg": partial(score, lesion_matching="optimal")},
        agree=None,
        voxels=sides[0].size,
    )
    assert table["lesion_tp"][0] >= score()["lesion_tp"][0]
