import itertools
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import fastseg
from fastseg import FastsegError, InputError
from tests import brute
from tests.brute import make_blobs

REFERENCE, PREDICTION = (make_blobs(seed, (10, 21, 75)) for seed in (0, 1))
SPACING = (2.5, 0.8, 0.6)
DTYPES = ["u1", "i1", "<u2", ">i2", "<i4", ">u4", "<i8", ">u8", "f2", "<f4", ">f4", "f8"]


def assert_same_scores(reference, prediction, spacing=SPACING):
    expected = fastseg.score(REFERENCE, PREDICTION, SPACING)
    pd.testing.assert_frame_equal(
        fastseg.score(reference, prediction, spacing), expected, rtol=1e-12
    )


def test_overlap_metrics_match_formulas():
    reference, prediction = np.zeros((2, 10, 100), np.uint8)
    reference.flat[:100] = prediction.flat[20:140] = 1
    tp, fp, fn, tn = 80, 40, 20, 860
    expected = {
        "dice": 8 / 11,
        "f1": 8 / 11,
        "iou": 4 / 7,
        "precision": 2 / 3,
        "recall": 0.8,
        "specificity": tn / (tn + fp),
        "accuracy": 0.94,
        "mcc": np.corrcoef(reference.ravel(), prediction.ravel())[0, 1],
        "fbeta@2": 5 * tp / (5 * tp + 4 * fn + fp),
        "reference_ml": 0.6,
        "prediction_ml": 0.72,
        "rvd": 0.2,
        "volume_similarity": 1 - 20 / 220,
        "box_iou": 0.5,
    }
    table = fastseg.score(reference, prediction, (2, 3), metrics=list(expected))
    assert list(table) == ["label", "name", "status", "tp", "fp", "fn", *expected]
    assert table.iloc[0, 6:].to_dict() == pytest.approx(expected)
    assert table.attrs["convention"] == "deepmind"


@pytest.mark.parametrize("dtype", DTYPES)
def test_scores_do_not_depend_on_dtype(dtype):
    assert_same_scores(REFERENCE.astype(dtype), PREDICTION)
    assert_same_scores(REFERENCE, PREDICTION.astype(dtype))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_scores_do_not_depend_on_memory_order(order):
    def reorder_memory(array):
        return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))

    assert_same_scores(reorder_memory(REFERENCE), PREDICTION)
    assert_same_scores(REFERENCE, reorder_memory(PREDICTION))


def test_scores_do_not_depend_on_strides_or_writability():
    strided = np.repeat(REFERENCE, 2, axis=2)[..., ::2]
    reversed_view = PREDICTION[::-1, :, ::-1].copy()[::-1, :, ::-1]
    reversed_view.flags.writeable = False
    assert_same_scores(strided, reversed_view)


@pytest.mark.parametrize("dtype", ["u1", "i4", "f8"])
def test_runs_across_scan_batches_are_counted_exactly(dtype):
    rng = np.random.default_rng(5)
    lengths = rng.integers(1, 12, 200_000)
    reference = np.repeat(rng.integers(0, 4, len(lengths)), lengths)[:1_000_000].reshape(1000, -1)
    prediction = np.roll(reference, 3)
    table = fastseg.score(reference.astype(dtype), prediction.astype(dtype), metrics="dice")
    expected = [brute.count_overlap(reference == i, prediction == i) for i in (1, 2, 3)]
    assert table[["tp", "fp", "fn"]].to_numpy().tolist() == expected


def test_large_and_negative_ids_give_equal_scores():
    ids = np.array([0, -1, 2**32, 2**40 + 1])
    table = fastseg.score(ids[REFERENCE], ids[PREDICTION], SPACING)
    assert table.label.tolist() == ids[1:].tolist()
    assert table.iloc[:, 2:].equals(fastseg.score(REFERENCE, PREDICTION, SPACING).iloc[:, 2:])


def test_score_handles_100000_labels():
    reference = np.arange(1, 100_001).repeat(2).reshape(50, 40, 100)
    prediction = reference * (np.arange(100) % 2)
    table = fastseg.score(reference, prediction, 1, metrics="dice,hd")
    assert len(table) == 100_000
    assert set(table.dice) == {2 / 3}
    assert set(table.hd) == {1}


@pytest.mark.parametrize(
    ("value", "message"),
    [(np.nan, "NaN"), (np.inf, "inf"), (0.5, "threshold=0.5"), (1.5, "nearest")],
)
def test_non_integer_values_raise_input_error(value, message):
    prediction = PREDICTION.astype("f4")
    prediction[5, 5, 5] = value
    with pytest.raises(InputError, match=message):
        fastseg.dice(REFERENCE, prediction)


def test_nearly_integer_values_are_rounded():
    assert_same_scores(REFERENCE * 0.99999997, PREDICTION * 0.998)


def test_empty_masks_get_status_and_defined_scores():
    table = fastseg.score(
        [[1, 2, 0]], [[1, 0, 3]], 1, [1, 2, 3, 4], "dice,precision,hd95,assd,nsd@9"
    )
    assert table.status.tolist() == ["ok", "missed", "spurious", "absent"]
    failed = [0, 0, np.inf, np.inf, 0]
    expected = [[1, 1, 0, 0, 1], failed, failed, [np.nan] * 5]
    np.testing.assert_equal(table.iloc[:, 6:].to_numpy(), expected)
    perfect = fastseg.score([[1]], [[1]], 1, [4], "dice,hd", absent="perfect")
    assert perfect.iloc[0, 6:].tolist() == [1, 0]


def test_two_empty_volumes_score_as_perfect():
    empty = np.zeros((3, 4, 5), bool)
    assert fastseg.dice(empty, empty) == fastseg.surface_dice(empty, empty, 1) == 1
    assert fastseg.hausdorff(empty, empty, 1) == 0
    assert fastseg.score(empty, empty, 1).shape == (0, 12)


def test_averages_never_merge_labels():
    reference, prediction = [[1, 1, 1, 2, 0]], [[1, 1, 2, 1, 0]]
    assert fastseg.dice(reference, prediction, average=None).to_dict() == {1: 2 / 3, 2: 0}
    assert fastseg.dice(reference, prediction) == 1 / 3
    assert fastseg.dice(reference, prediction, labels=[1, 2, 9]) == 1 / 3
    assert fastseg.dice(reference, prediction, average="micro") == 0.5
    assert fastseg.iou(reference, prediction, average="micro") == 1 / 3
    assert fastseg.fbeta([[1, 1]], [[1, 0]], beta=2) == 5 / 9
    with pytest.raises(FastsegError, match="average"):
        fastseg.dice(reference, prediction, average="weighted")


def test_micro_average_counts_a_missed_surface():
    reference, prediction = [[1, 1, 1, 0, 2]], [[1, 1, 1, 0, 0]]
    options = {"spacing": 1, "convention": "monai", "average": "micro"}
    assert fastseg.surface_dice(reference, prediction, tolerance=1, **options) == 6 / 7
    assert fastseg.hausdorff(reference, prediction, percentile=50, **options) == 0
    assert fastseg.hausdorff(reference, prediction, **options) == np.inf


def test_confusion_matrix_matches_brute_force():
    expected = np.zeros((4, 4), int)
    np.add.at(expected, (REFERENCE, PREDICTION), 1)
    np.testing.assert_equal(fastseg.confusion_matrix(REFERENCE, PREDICTION).to_numpy(), expected)
    selected = fastseg.confusion_matrix(REFERENCE, PREDICTION, labels=[2])
    assert selected.loc[2, 0] == expected[2].sum() - expected[2, 2]


def test_distance_metrics_require_valid_spacing():
    with pytest.raises(FastsegError, match="spacing=1"):
        fastseg.score(REFERENCE, PREDICTION, metrics="hd")
    with pytest.raises(FastsegError, match="3 axes"):
        fastseg.score(REFERENCE, PREDICTION, (1, 1))
    with pytest.raises(FastsegError, match="not between"):
        fastseg.score(REFERENCE, PREDICTION, 1e-200)


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("dise", "Did you mean dice"),
        ("hd101", "percentile"),
        ("nsd@-1", "0 or more"),
        ("fbeta", "@2"),
    ],
)
def test_invalid_metric_names_raise_with_hint(metric, message):
    with pytest.raises(FastsegError, match=message):
        fastseg.score(REFERENCE, PREDICTION, 1, metrics=[metric])


def test_disjoint_id_sets_emit_warning():
    mask = (REFERENCE > 0).astype(np.uint8)
    with pytest.warns(UserWarning, match="0 and 255"):
        fastseg.dice(mask, mask * 255)
    with pytest.warns(UserWarning, match="no label in common"):
        fastseg.dice(REFERENCE, REFERENCE * 10)


def test_import_loads_no_heavy_library():
    code = "import fastseg, sys; print({'numpy', 'numba', 'pandas', 'dask'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_metric_aliases_are_accepted():
    table = fastseg.score([[1, 1, 1, 1, 0]], [[1, 0, 0, 0, 1]], metrics="sensitivity,jaccard,f2")
    assert table.iloc[0, -3:].tolist() == pytest.approx([1 / 4, 1 / 5, 5 / 18])
    with pytest.raises(FastsegError, match=r"'selectivity'\. The metrics"):
        fastseg.score([[1]], [[1]], metrics="selectivity")
