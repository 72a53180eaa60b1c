"""Calibration errors, against their definitions on dense arrays."""

import numpy as np
import pytest

import fastseg
from fastseg.stats.pooling import compute_reliability_diagram
from fastseg.stats.rows import read_rows

METRICS = ["ece", "ace", "brier"]


def compute_directly(targets, probabilities):
    p, t = np.ravel(probabilities).astype(float), np.ravel(targets).astype(float)
    bins = np.digitize(p.round(7), np.arange(1, 20) / 20, right=True)
    gaps = [abs(p[bins == b].mean() - t[bins == b].mean()) for b in np.unique(bins)]
    counts = np.unique(bins, return_counts=True)[1]
    return [np.average(gaps, weights=counts), np.mean(gaps), np.mean((p - t) ** 2)]


def make_softmax(seed, shape=(6, 20, 30)):
    rng = np.random.default_rng(seed)
    reference = rng.integers(3, size=shape, dtype=np.uint8)
    reference[:2] = 0
    scores = rng.random((3, *shape)) ** 4 + np.equal.outer(range(3), reference) * rng.random(shape)
    scores[0, :2] += 100
    return reference, scores / scores.sum(axis=0)


@pytest.mark.parametrize(("dtype", "memory"), [("f2", "1GB"), ("f4", "20kB"), ("f8", "1GB")])
def test_each_label_is_scored_against_the_rest(dtype, memory):
    reference, softmax = make_softmax(0)
    softmax = softmax.astype(dtype)
    table = fastseg.score(reference, softmax, metrics=METRICS, memory=memory, workers=1)
    expected = [compute_directly(reference == label, softmax[label]) for label in (1, 2)]
    np.testing.assert_allclose(table[METRICS], expected, rtol=1e-9)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_bins_are_closed_on_the_right(dtype):
    probabilities = (np.arange(41) / 40).astype(dtype)[None]
    reference = np.arange(41)[None] % 2
    table = fastseg.score(reference, probabilities, metrics=METRICS)
    np.testing.assert_allclose(table[METRICS].iloc[0], compute_directly(reference, probabilities))


def test_probabilities_below_the_threshold_are_scored_in_an_empty_reference():
    table = fastseg.score([[0, 0]], np.array([[0.4, 0.0]]), metrics=METRICS)
    assert table.status[0] == "absent"
    assert table[METRICS].iloc[0].tolist() == pytest.approx([0.2, 0.2, 0.08])


def test_pooled_errors_are_those_of_all_voxels_together(tmp_path):
    cases = [make_softmax(seed, (3 + seed, 8, 9)) for seed in range(6)]
    cases = [(reference == 1, softmax[1]) for reference, softmax in cases]
    cases.append((np.zeros((9, 9, 9), bool), np.zeros((9, 9, 9))))  # has no row
    for side, name in enumerate(("gt", "ours")):
        (tmp_path / name).mkdir()
        for index, case in enumerate(cases):
            np.save(tmp_path / name / f"c{index}.npy", case[side])
    out = tmp_path / "run"
    fastseg.score_cohort(tmp_path / "gt", tmp_path / "ours", metrics=METRICS, out=out, workers=1)
    run = fastseg.open_run(out)
    overall = run.summary().query("label == 'all'")
    targets, probabilities = (np.concatenate([x[side].ravel() for x in cases]) for side in (0, 1))
    assert overall.pooled.tolist() == pytest.approx(compute_directly(targets, probabilities))
    assert (overall.pooled_ci_low < overall.pooled).all()
    assert (overall.pooled < overall.pooled_ci_high).all()
    diagram = compute_reliability_diagram(read_rows(run.results), 0, 0)
    assert diagram.voxel_count.sum() == len(targets)
    assert diagram.voxel_count @ diagram.mean_target == pytest.approx(targets.sum())
    assert diagram.mean_probability.between(diagram.bin_low, diagram.bin_high).all()
