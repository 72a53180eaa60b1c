"""Lesion metrics, against exacta's, and their growth with the number of lesions."""

from functools import partial

import numpy as np
import pytest

import fastseg
from bench import pairs
from bench.peers import is_installed
from bench.saving import Target

COUNTS = ["lesion_tp", "lesion_fp", "lesion_fn"]


def call_exacta(function, *arguments, **options):
    from exacta import lesions

    return getattr(lesions, function)(*arguments, **options)


def assert_lesions_agree(scores, peer_scores):
    for name in scores.columns[scores.columns.str.startswith("lesion_")]:
        expected = getattr(peer_scores, name.removeprefix("lesion_") if name in COUNTS else name)
        np.testing.assert_allclose(scores[name], np.asarray(expected)[0], rtol=1e-5, err_msg=name)


def make_iou_matching_calls(pair):
    sides = pair.reference, pair.prediction
    calls = {"fastseg": partial(fastseg.score, *sides, metrics=[*COUNTS, "lesion_dice"])}
    if is_installed("exacta"):
        reference, prediction = pair.compact
        calls["exacta"] = partial(
            call_exacta,
            "evaluate",
            prediction[None],
            reference[None],
            matching="greedy",
            connectivity=3,
            num_classes=len(pair.labels) + 1,
            include_background=False,
        )
    return calls


def test_matched_by_iou(compare, pair):
    if len(pair.labels) > 3:
        pytest.skip("organs, not lesions")
    compare(
        f"Lesion metrics, {pair.kind} pairs",
        pair.name,
        make_iou_matching_calls(pair),
        agree=assert_lesions_agree,
        voxels=pair.reference.size,
        targets=[Target(5, against="exacta")],
    )


@pytest.mark.parametrize("challenge", ["gli", "met"])
def test_brats(compare, smoke, challenge):
    """exacta computes the lesion-wise scores alone, from regions built beforehand."""
    shape = (24, 40, 40) if smoke else (155, 240, 240)
    organs = pairs.make_organ_pair("", shape, 18, (1, 1, 1), fill=0.012)
    sides = [np.where(side, side % 3 + 1, 0) for side in (organs.reference, organs.prediction)]
    metrics = [*COUNTS, "lesion_dice", "lesion_hd95"]
    options = {"protocol": f"brats2023-{challenge}", "spacing": 1, "metrics": metrics}
    calls = {"fastseg": partial(fastseg.score, *sides, **options)}
    if is_installed("exacta"):
        reference, prediction = (
            np.stack([np.isin(side, ids) for ids in ([1, 2, 3], [1, 3], [3])])[None]
            for side in sides
        )
        calls["exacta"] = partial(
            call_exacta,
            "brats2023",
            prediction,
            reference,
            challenge=challenge.upper(),
            spacing=(1, 1, 1),
        )
    compare(
        "Lesion metrics, BraTS 2023",
        challenge,
        calls,
        agree=assert_lesions_agree,
        voxels=sides[0].size,
        targets=[Target(5, against="exacta")],
    )


@pytest.mark.parametrize("count", [1_000, 10_000, 100_000])
def test_many_lesions(compare, smoke, count):
    """The volume grows with the count, so linear time shows as a steady throughput."""
    pair = pairs.make_lesion_pair(count // 1000 + 20 if smoke else count)
    calls = make_iou_matching_calls(pair)
    if count > 10_000:
        calls.pop("exacta", None)
    scores = compare(
        "Many lesions", pair.name, calls, agree=assert_lesions_agree, voxels=pair.reference.size
    )
    assert scores[["lesion_tp", "lesion_fn"]].to_numpy().sum() == pair.reference.sum() // 4**3
