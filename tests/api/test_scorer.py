"""`Scorer` against `fastseg.score`, case by case, and its accumulation of cases."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest

import fastseg
from fastseg.measurements.counts import OverlapCounts
from fastseg.metrics.table import METRICS, find_metric
from tests.batches import assert_matches_score, compute_softmax, make_logits, score_batch
from tests.helpers import make_cube

FOUR_METRICS = "dice,hd95,assd,nsd@2"
ALL_METRICS = [name + "1" * name.endswith("@") for name in METRICS if name != "nsd"]
OPTIONS = [
    {},
    {"convention": "monai", "empty_reference": "skip"},
    {"convention": "medpy", "labels": [3, 1, 7]},
    {"convention": "itk", "labels": {"whole": [1, 2, 3], "core": [3]}, "absent": "perfect"},
    {"absent": "perfect"},
    {"ignore": 2},
    {"background": "none"},
    {"background": 1},
    {"prediction_labels": {1: 2, 2: 1}},
    {"labels": [1, 2], "tolerances": {1: 1, 2: 3}, "metrics": "nsd,specificity"},
    {"protocol": "kits23", "metrics": "dice,nsd"},
    {"protocol": "brats2023-gli", "metrics": None},
    {"protocol": "totalsegmentator", "metrics": None, "labels": [1, 2, 3]},
    {"protocol": "flare22", "metrics": None},
    {"instances": True, "metrics": "dice,pq"},
]
LAYOUTS = [
    np.asarray,
    np.asfortranarray,
    lambda array: np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1),
    lambda array: array[..., ::-1].copy()[..., ::-1],
    lambda array: array.repeat(2, axis=-1)[..., ::2],
    lambda array: array.astype(array.dtype.newbyteorder()),
]


@pytest.mark.parametrize("seed", range(2 * len(OPTIONS)))
def test_random_batches_match_score_case_by_case(seed):
    random, options = np.random.default_rng(seed), OPTIONS[seed % len(OPTIONS)]
    options = {"metrics": FOUR_METRICS} | options
    shape = [(13, 17), (6, 9, 7), (9, 1, 12)][(seed + seed // len(OPTIONS)) % 3]
    labels, logits = make_logits(seed, 6, shape)
    labels[1], logits[2, 0] = 0, 99.5
    labels[3:5], logits[3:5, 1] = 1, 99.5  # a run that spans several cases
    forms = [logits.argmax(axis=1), logits, compute_softmax(logits), logits.astype(np.float16)]
    prediction = forms[random.integers(len(forms))]
    spacings = random.uniform(0.5, 3, (2, len(shape)))[[0, 0, 0, 0, 0, 1]]
    layout = LAYOUTS[random.integers(len(LAYOUTS))]
    with warnings.catch_warnings(action="ignore"):
        scorer = score_batch(layout(labels), layout(prediction), len(shape), spacings, **options)
    if prediction.ndim > labels.ndim:
        prediction = prediction.argmax(axis=1)
    assert_matches_score(scorer, labels, prediction, spacings, **options)


@pytest.mark.parametrize("shape", [(14, 12), (7, 9, 8)])
@pytest.mark.parametrize("kind", ["masks", "lesions", "probabilities"])
def test_every_metric_matches_score(shape, kind):
    def get_kind(metric):
        if metric.reads_detection_map:
            return "detection"
        if metric.reads_probabilities:
            return "probabilities"
        return "lesions" if metric.is_lesion_wise else "masks"

    metrics = [name for name in ALL_METRICS if get_kind(find_metric(name)) == kind]
    labels, logits = make_logits(1, 4, shape)
    probabilities, spacing = compute_softmax(logits), (2.0, 0.7, 1.1)[: len(shape)]
    scorer = score_batch(labels, probabilities, len(shape), spacing, metrics=metrics)
    assert_matches_score(scorer, labels, probabilities, [spacing] * 4, metrics=metrics)


def test_pooled_scores_equal_those_of_a_cohort():
    labels, logits = make_logits(1, 8, (7, 9, 8), class_count=2)
    maps = (compute_softmax(logits)[:, 1] > 0.5) * np.linspace(0.2, 0.9, 8).reshape(-1, 1, 1, 1)
    metrics = [name for name in ALL_METRICS if find_metric(name).reads_detection_map]
    scorer = score_batch(labels, maps, 3, 1, metrics=metrics)
    summary = fastseg.score_cohort(list(labels), list(maps), spacing=1, metrics=metrics).summary()
    expected = summary.loc[summary["label"] == "all", "mean"].tolist()
    assert [scorer.compute_mean(name) for name in metrics] == expected


def test_batch_takes_each_measurement_once(monkeypatch):
    row_counts, measure_block = [], OverlapCounts.measure_block

    def record_call(self, block):
        row_counts.append(len(block.rows.labels))
        return measure_block(self, block)

    monkeypatch.setattr(OverlapCounts, "measure_block", record_call)
    score_batch(*make_logits(0, 16, (20, 20)), 2, 1, metrics=FOUR_METRICS, labels=[1, 2, 3])
    assert row_counts == [16 * 3]


@pytest.mark.parametrize("background", [None, 2])
def test_tables_equal_those_of_a_cohort(background):
    labels, logits = make_logits(2, 5, (30, 30), class_count=40)
    options = {"metrics": FOUR_METRICS, "spacing": 1.5, "background": background}
    run = score_batch(labels, logits, 2, **options).to_run()
    expected = fastseg.score_cohort(list(labels), list(logits.argmax(axis=1)), **options)
    for name in ("scores", "confusion"):
        pd.testing.assert_frame_equal(getattr(run, name), getattr(expected, name))
    columns = ["case", "voxels", "voxel_mm3", "diagonal_mm"]
    pd.testing.assert_frame_equal(run.cases[columns], expected.cases[columns])


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.int64, np.float32, np.float64])
def test_one_hot_masks_on_either_side(dtype):
    labels, logits = make_logits(3, 4, (12, 15))
    predicted = logits.argmax(axis=1)
    reference, prediction = (
        np.eye(4, dtype=dtype)[x].transpose(0, 3, 1, 2) for x in (labels, predicted)
    )
    scorer = score_batch(reference, prediction, 2, 1, metrics=FOUR_METRICS)
    assert_matches_score(scorer, labels, predicted, [1] * 4, metrics=FOUR_METRICS)


def test_thresholds_match_score():
    labels, logits = make_logits(4, 5, (12, 15), class_count=2)
    probabilities = compute_softmax(logits)[:, 1]
    gray_levels = np.rint(probabilities * 255).astype(np.uint8)
    gray_levels[0], gray_levels[1:, 0, :2] = 0, (254, 255)
    for prediction in (probabilities, gray_levels):
        scorer = score_batch(labels[:, None], prediction[:, None], 2, metrics="dice", threshold=0.3)
        assert_matches_score(scorer, labels, prediction, [None] * 5, metrics="dice", threshold=0.3)


def test_independent_logits_are_thresholded_per_channel():
    masks, logits = (make_logits(5, 3, (6, 8, 7))[1] + shift for shift in (1, 0))
    masks = masks > 0
    scorer = score_batch(masks, logits, 3, metrics="dice", channels="independent")
    tp = (masks & (logits >= 0)).sum(axis=(2, 3, 4))
    scores = scorer.to_run().scores
    assert scores["tp"].sum() == tp.sum()
    assert scores["tp"].tolist() == tp[scores["case"].astype(int), scores["label"] - 1].tolist()


@pytest.mark.parametrize(
    "options", [{"metrics": "soft_dice,cross_entropy,dice"}, {"metrics": "dice", "threshold": 0.7}]
)
def test_logits_pass_through_a_softmax_where_probabilities_are_needed(options):
    labels, logits = make_logits(6, 3, (6, 8, 7))
    logits = logits.astype(float)
    logits[0, 1] = -np.inf
    scorer = score_batch(labels, logits, 3, **options)
    assert_matches_score(scorer, labels, compute_softmax(logits), [None] * 3, **options)


def test_lists_hold_cases_of_different_shapes():
    cases = [make_logits(seed, 1, (8 + seed, 12)) for seed in range(3)]
    labels, logits = ([case[side][0] for case in cases] for side in range(2))
    scorer = score_batch(labels, logits, 2, 1, metrics=FOUR_METRICS)
    assert_matches_score(scorer, labels, logits, [1] * 3, metrics=FOUR_METRICS)
    labels, logits = make_logits(0, 3, (8, 12))
    scorer = score_batch(labels, list(logits), 2, 1, metrics=FOUR_METRICS)
    assert_matches_score(scorer, labels, logits, [1] * 3, metrics=FOUR_METRICS)


def test_declared_axes_are_not_reinterpreted():
    volume = np.zeros((1, 2, 4, 3), np.uint8)
    volume[0, 0, :2], volume[0, 1, 2:] = 1, 1  # one-hot along its first spatial axis
    for values in (volume, volume * 200):  # the second also fits an RGB image
        assert score_batch(values, values, 3, metrics="dice").to_run().scores["tp"].tolist() == [12]


def test_merging_pickled_scorers_counts_repeated_cases_once():
    labels, logits = make_logits(7, 5, (12, 15))
    scorers = [fastseg.Scorer(2, FOUR_METRICS, spacing=1) for _ in range(4)]
    for scorer, indices in zip(scorers, [[0, 1, 2, 3, 4], [0, 2, 4], [1, 3, 0, 1]], strict=False):
        scorer.update(labels[indices], logits[indices], case_ids=np.array(indices))
    expected, *parts, merged = pickle.loads(pickle.dumps(scorers))
    for part in parts:
        merged.merge(part)
    assert (merged.case_count, parts[0].case_count) == (5, 3)
    assert merged.compute_mean("hd95") == pytest.approx(expected.compute_mean("hd95"))
    for name in ("scores", "confusion", "cases"):
        pd.testing.assert_frame_equal(*(getattr(x.to_run(), name) for x in (merged, expected)))


def test_numbered_cases_are_repeats_only_of_their_own_copies():
    labels, logits = make_logits(7, 2, (12, 15))
    first, second = (score_batch(labels, logits, 2, metrics="dice") for _ in range(2))
    first.update(labels[:1], logits[:1], case_ids="1")
    assert first.merge(second).to_run().cases["case"].tolist() == list("01234")
    assert first.merge(pickle.loads(pickle.dumps(first))).case_count == 5
    first.reset()
    assert (first.case_count, second.case_count) == (0, 2)
    assert np.isnan(first.compute_mean("dice"))


def test_conflicting_repeats_and_settings_are_reported():
    labels, logits = make_logits(8, 2, (12, 15))
    scorer = fastseg.Scorer(2, "dice")
    with pytest.raises(fastseg.FastsegError, match="'p1' was given to two different references"):
        scorer.update(labels, logits, case_ids=["p1", "p1"])
    assert scorer.case_count == 0
    scorer.update(labels, labels, case_ids=["a", "b"])
    with pytest.warns(UserWarning, match="reset") as records:
        scorer.update(labels, logits, case_ids=["a", "b"])
    assert (scorer.compute_mean("dice"), records[0].filename) == (1, __file__)
    with pytest.raises(fastseg.FastsegError, match="differ in metrics, spatial_dims"):
        scorer.merge(fastseg.Scorer(3, "iou"))


def test_state_does_not_grow_with_the_voxels():
    labels, logits = make_logits(9, 4, (10, 10))
    sizes = []
    for factor in (30, 90):
        sides = [x.repeat(factor, -1).repeat(factor, -2) for x in (labels, logits.argmax(axis=1))]
        scorer = score_batch(*sides, 2, 1, metrics=FOUR_METRICS)
        sizes.append(len(pickle.dumps(scorer)))
    assert sizes[1] <= sizes[0] + 8 < 8000


@pytest.mark.parametrize("metrics", ["dice,hd95", "soft_dice"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_nan_makes_only_its_case_invalid(metrics, dtype):
    labels, logits = make_logits(10, 3, (12, 15))
    logits[1, 2, 5, 5] = np.nan
    with pytest.warns(UserWarning, match="prediction of case 1: it holds NaN"):
        scorer = score_batch(labels, logits.astype(dtype), 2, 1, metrics=metrics)
    run, name = pickle.loads(pickle.dumps(scorer)).to_run(), metrics.split(",")[0]
    assert set(run.scores.loc[run.scores["status"] == "invalid", "case"]) == {"1"}
    assert run.problems["case"].tolist() == ["1"]
    assert scorer.compute_mean(name) == run.summary(metrics=name)["mean"].iloc[-1]


LABELS, LOGITS = make_logits(11, 3, (12, 15))
FILLED = np.pad(LABELS[:, :4, :4], [(0, 0), (4, 4), (5, 6)], constant_values=9)


@pytest.mark.parametrize(
    ("reference", "prediction", "arguments", "message"),
    [
        (LABELS[0], LABELS[0], {}, r"\(12, 15\) does not fit spatial_dims=2"),
        (LABELS, LABELS[:2], {}, "3 cases, but the prediction has 2"),
        (LABELS, LABELS[:, 1:], {}, "prediction of case 0"),
        (LABELS, LABELS.swapaxes(1, 2), {}, "prediction of case 0"),
        (LABELS, 1 / (1 + np.exp(-LOGITS)), {}, 'channels="exclusive"'),
        (LABELS, compute_softmax(LOGITS)[:, 1:2], {}, "threshold=0.5"),
        (LABELS + 1, LOGITS, {}, "none of its 4 channels"),
        (FILLED, FILLED, {}, "background=9"),
        (LABELS, "ours/", {}, "str is not a batch"),
        (LABELS, LABELS, {"spacing": None}, "no voxel spacing"),
        (LABELS, LABELS, {"spacing": (1, 2, 3)}, "2 axes, but the spacing has 3"),
        (LABELS, LABELS, {"spacing": np.ones((2, 3))}, r"shape \(3, 2\)"),
        (LABELS, LABELS, {"spacing": [[1, 1], [1, 0], [1, 1]]}, "positive"),
        (LABELS, LABELS, {"spacing": np.ones((3, 2, 1))}, "at most 2 axes"),
        (LABELS, LABELS, {"case_ids": "abc"}, "3 ids"),
        (LABELS, LABELS, {"case_ids": ["a", None, "c"]}, "got None"),
    ],
)
def test_refused_batch_adds_no_case(reference, prediction, arguments, message):
    scorer = fastseg.Scorer(spatial_dims=2, metrics=FOUR_METRICS)
    with pytest.raises(fastseg.FastsegError, match=message):
        scorer.update(reference, prediction, **{"spacing": 1} | arguments)
    assert scorer.case_count == 0


def test_mismatched_ids_warn_and_name_their_cases():
    masks = (LABELS > 0).astype(np.uint8)
    masks[0] = 0
    with pytest.warns(UserWarning, match="0 and 255"):
        scorer = score_batch(masks, masks * 255, 2, metrics="dice")
    assert scorer.to_run().problems["case"].tolist() == ["1", "2"]


def test_default_metrics_without_a_spacing_are_the_overlap_ones():
    assert score_batch(LABELS, LOGITS, 2).to_run().results.metrics == ["dice", "iou"]
    assert fastseg.Scorer(2).merge(score_batch(LABELS, LOGITS, 2)).compute_mean("iou") > 0
    assert "hd95" in score_batch(LABELS, LOGITS, 2, 1).to_run().results.metrics


def test_empty_masks_give_a_run_without_rows():
    scorer = score_batch(0 * LABELS, 0 * LABELS, 2, 1, metrics=FOUR_METRICS)
    assert np.isnan(scorer.compute_mean("dice"))
    assert (len(scorer.to_run().scores), scorer.case_count) == (0, 3)


def test_saved_run_compares_reports_and_is_not_replaced_by_default(tmp_path):
    scorer = fastseg.Scorer(2, FOUR_METRICS, spacing=1, method="unet")
    scorer.update(LABELS, LOGITS)
    scorer.update(LABELS, LABELS, method="oracle")
    run = scorer.to_run(out=tmp_path / "run")
    pd.testing.assert_frame_equal(fastseg.open_run(tmp_path / "run").scores, run.scores)
    assert run.rank()["method"].tolist() == ["oracle", "unet"]
    assert scorer.compute_mean("dice", method="oracle") == 1
    assert "unet" in run.report().read_text(encoding="utf-8")
    with pytest.raises(fastseg.FastsegError, match="overwrite=True"):
        scorer.to_run(out=tmp_path / "run")
    with pytest.raises(fastseg.FastsegError, match="overwrite=True"):
        fastseg.score_cohort(
            [LABELS[0]], [LABELS[0]], metrics=FOUR_METRICS, spacing=1, out=run.directory
        )
    scorer.update(LABELS, LOGITS)
    with pytest.raises(fastseg.FastsegError, match="'oracle' lacks the case '3'"):
        scorer.to_run(out=tmp_path / "run", overwrite=True)
    assert fastseg.open_run(tmp_path / "run").scores.equals(run.scores)
    scorer.update(LABELS, LABELS, method="oracle")
    assert len(scorer.to_run(out=tmp_path / "run", overwrite=True).cases) == 12


def test_methods_must_have_the_same_reference_for_each_case():
    masks, scorer = np.stack([make_cube(3), make_cube(4)]), fastseg.Scorer(3, "dice")
    scorer.update(masks, masks, method="a")
    scorer.update(masks[::-1], masks[::-1], method="b")
    with pytest.raises(fastseg.FastsegError, match="two different references"):
        scorer.to_run()


@pytest.mark.parametrize("metrics", ["dice", "lesion_f1"])
def test_references_with_equal_voxel_counts_are_distinguished(metrics):
    masks = np.stack([LABELS[0], LABELS[0, ::-1]])
    scorer = fastseg.Scorer(2, metrics)
    with pytest.raises(fastseg.FastsegError, match="two different references"):
        scorer.update(masks, masks, case_ids=["a", "a"])
    scorer.update(masks, masks, method="first")
    scorer.update(masks[::-1], masks[::-1], method="second")
    with pytest.raises(fastseg.FastsegError, match="two different references"):
        scorer.to_run()


def test_repeated_case_may_differ_in_memory_order_but_not_in_spacing():
    scorer = fastseg.Scorer(2, "hd")
    scorer.update(LABELS, LOGITS, spacing=0.8, case_ids=["a", "b", "c"])
    for labels in (LABELS[1], np.asfortranarray(LABELS[1]), LABELS[1, ::-1].copy()[::-1]):
        scorer.update([labels], LOGITS[1:2], spacing=np.float32(0.8), case_ids="b")
    assert scorer.case_count == 3
    with pytest.raises(fastseg.FastsegError, match="references or spacings"):
        scorer.update(LABELS[:1], LOGITS[:1], spacing=2, case_ids="a")


def test_images_option_is_refused():
    assert fastseg.Scorer(2, images=None).case_count == 0
    with pytest.raises(fastseg.FastsegError, match="takes no images"):
        fastseg.Scorer(2, images="scans/")
