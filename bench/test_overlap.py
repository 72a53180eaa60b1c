"""Overlap alone, and regions."""

from functools import partial

import numpy as np
import pytest

import fastseg
from bench import pairs, peers
from bench.saving import Target


def test_overlap(compare, pair, smoke):
    if pair.reference.size < pairs.CT_SIZED and not smoke:
        pytest.skip("smaller than a CT")
    sides = pair.reference, pair.prediction
    arguments = (*pair.compact, len(pair.labels))
    calls = {
        "fastseg": partial(fastseg.score, *sides, metrics=["dice"]),
        "NumPy": partial(peers.compute_numpy_dice, *arguments),
    }
    if peers.is_installed("exacta"):
        calls["exacta"] = partial(peers.score_with_exacta, *arguments, pair.spacing, None)
    compare(
        f"Overlap, {pair.kind} CT-sized pairs",
        pair.name,
        calls,
        agree=peers.assert_scores_agree,
        voxels=pair.reference.size,
        targets=[Target(7, against="exacta")],
    )


@pytest.mark.parametrize("metrics", [["dice"], peers.METRICS], ids=["overlap", "surface metrics"])
def test_region(compare, smoke, metrics, request):
    """A union of three ids, against the same voxels under one id."""
    pair = pairs.make_organ_pair(
        "", (24, 40, 40) if smoke else (160, 512, 512), 3, (2.5, 1, 1), fill=0.03
    )
    sides = pair.reference, pair.prediction
    score = partial(fastseg.score, spacing=pair.spacing, metrics=metrics)
    merged = [np.minimum(side, 1) for side in sides]
    compare(
        "A region",
        request.node.callspec.id,
        {
            "fastseg": partial(score, *sides, labels={"region": [1, 2, 3]}),
            "fastseg, as one label": partial(score, *merged),
        },
        agree=lambda region, label: peers.assert_scores_agree(region, label[metrics].to_numpy()),
        voxels=pair.reference.size,
        targets=[Target(minimum=0.8, against="fastseg, as one label")],
    )
