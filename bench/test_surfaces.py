"""Dice, HD95, ASSD and NSD of a pair in memory, through `fastseg.score`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import fastseg
from bench import pairs
from bench.peers import METRICS, PEERS, assert_scores_agree, is_installed
from bench.saving import Target
from fastseg.parallel.resources import count_usable_cores

conventions = pytest.mark.parametrize("convention", ["deepmind", "monai"])


def make_fastseg_call(pair, **options):
    sides = pair.reference, pair.prediction
    return partial(fastseg.score, *sides, spacing=pair.spacing, metrics=METRICS, **options)


def make_calls(pair, convention, only=None):
    arguments = (*pair.compact, len(pair.labels), pair.spacing)
    return {"fastseg": make_fastseg_call(pair, convention=convention)} | {
        peer.name: partial(peer.score, *arguments)
        for peer in PEERS
        if peer.convention == convention and is_installed(peer.module) and only in (None, peer.name)
    }


@conventions
def test_pairs(compare, pair, convention):
    compare(
        f"Surface metrics, {pair.kind} pairs, {convention}",
        pair.name,
        make_calls(pair, convention),
        agree=assert_scores_agree,
        voxels=pair.reference.size,
        targets=[Target(32, 15, "exacta")] if pair.kind == "real" else [],
    )


def test_against_reading(compare, pair, smoke):
    """No program can be faster than one read of both arrays on the same cores."""
    if pair.reference.size < pairs.CT_SIZED and not smoke:
        pytest.skip("smaller than a CT")
    cores = count_usable_cores()
    sides = pair.reference, pair.prediction
    parts = [part for side in sides for part in np.array_split(side, cores)]
    with ThreadPoolExecutor(cores) as pool:
        compare(
            f"Surface metrics, {pair.kind} CT-sized pairs",
            pair.name,
            {
                "fastseg": make_fastseg_call(pair),
                "reading both arrays": lambda: max(pool.map(np.max, parts)),
            },
            agree=lambda scores, largest_id: scores["label"].max() == largest_id,
            voxels=pair.reference.size,
            targets=[Target(minimum=0.5, against="reading both arrays")],
        )


def test_negative_strides(compare, pair):
    views = [np.flip(np.flip(x, (0, 2)).copy(), (0, 2)) for x in (pair.reference, pair.prediction)]
    compare(
        f"Views with negative strides, {pair.kind} pairs",
        pair.name,
        {
            "fastseg": make_fastseg_call(replace(pair, reference=views[0], prediction=views[1])),
            "fastseg, contiguous": make_fastseg_call(pair),
        },
        agree=lambda view, contiguous: view.equals(contiguous),
        voxels=pair.reference.size,
        targets=[Target(minimum=1 / 1.5, against="fastseg, contiguous")],
    )


def test_nsd_alone(compare, pair):
    call = make_fastseg_call(pair)
    compare(
        f"NSD alone, {pair.kind} pairs",
        pair.name,
        {"fastseg": partial(call, metrics="nsd@2"), "fastseg, four metrics": call},
        agree=lambda alone, together: alone["nsd@2"].equals(together["nsd@2"]),
        voxels=pair.reference.size,
    )


@conventions
@pytest.mark.parametrize(
    "make", [pairs.make_noise_pair, pairs.make_nested_pair, pairs.make_speckled_pair]
)
def test_worst_cases(compare, smoke, make, convention):
    pair = make((20, 20, 20) if smoke else (128, 128, 128))
    compare(
        f"Surface metrics, worst cases, {convention}",
        pair.name,
        make_calls(pair, convention, "exacta"),
        agree=assert_scores_agree,
        voxels=pair.reference.size,
        targets=[Target(minimum=2, against="exacta")],
    )


@pytest.mark.parametrize("count", [1, 3])
def test_patch(compare, count):
    pair = pairs.make_organ_pair(f"{count} of 3 labels", (32, 32, 32), count, (1, 1, 1))
    compare(
        "Surface metrics, a 32³ patch",
        pair.name,
        make_calls(pair, "monai"),
        agree=assert_scores_agree,
        voxels=pair.reference.size,
        targets=[Target(minimum=1, against="NumPy and SciPy")],
    )


def make_converted_pair(convert, shape):
    pair = pairs.make_organ_pair("", shape, 12, (2.5, 0.8, 0.8), fill=0.03)
    return replace(pair, reference=convert(pair.reference), prediction=convert(pair.prediction))


def make_distant_pair(shape):
    pair = make_converted_pair(np.asarray, shape)
    return replace(pair, prediction=np.ascontiguousarray(pair.prediction[::-1, ::-1, ::-1]))


UNUSUAL = {
    "uint8": partial(make_converted_pair, np.asarray),
    "int64": partial(make_converted_pair, lambda side: side.astype(np.int64)),
    "float32": partial(make_converted_pair, lambda side: side.astype(np.float32)),
    "float64": partial(make_converted_pair, lambda side: side.astype(np.float64)),
    "Fortran order": partial(make_converted_pair, np.asfortranarray),
    "predictions far away": make_distant_pair,
    "300 folded labels": lambda shape: pairs.make_folded_pair("", (shape[0],) * 3, 300),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_inputs(compare, smoke, name):
    pair = UNUSUAL[name]((20, 24, 24) if smoke else (160, 320, 320))
    compare(
        "Surface metrics, other inputs (exacta's are converted beforehand)",
        name,
        make_calls(pair, "deepmind", "exacta"),
        agree=assert_scores_agree,
        voxels=pair.reference.size,
    )


@pytest.mark.skipif(count_usable_cores() < 2, reason="needs two cores")
@pytest.mark.parametrize("name", ["CT, 24 organs", "brain, 4 tissues"])
def test_two_cores(compare, smoke, name):
    if name.startswith("CT"):
        pair = pairs.make_organ_pair(
            name, (24, 40, 40) if smoke else (600, 512, 512), 24, (1, 0.8, 0.8)
        )
    else:
        pair = pairs.make_folded_pair(name, (24 if smoke else 224,) * 3, 4)
    compare(
        "Two cores, one large pair",
        name,
        {
            "fastseg": make_fastseg_call(pair, workers=2),
            "fastseg, one core": make_fastseg_call(pair, workers=1),
        },
        agree=lambda two, one: assert_scores_agree(two, one[METRICS].to_numpy()),
        voxels=pair.reference.size,
        targets=[Target(1.8, against="fastseg, one core")],
    )
