"""Several run directories read as one, against a single run of all methods."""

import shutil

import numpy as np
import pandas as pd
import pytest

import fastseg
from fastseg.errors import FastsegError
from fastseg.stats.merging import merge_runs, read_runs
from tests.report.runs import make_random_results, make_results_from_rows
from tests.stats.cohorts import make_mask, make_random_cohort, score_arrays

pytestmark = pytest.mark.filterwarnings("ignore:.*Run.problems:UserWarning")


def score_subset(directory, references, methods, indices=None, **options):
    """Score the cases at `indices` into `directory`/run, and return that path."""
    if indices is not None:
        references = [mask if index in indices else None for index, mask in enumerate(references)]
        methods = {
            name: [mask if index in indices else None for index, mask in enumerate(masks)]
            for name, masks in methods.items()
        }
    score_arrays(directory, references, methods, out=directory / "run", **options)
    return directory / "run"


@pytest.mark.parametrize(
    "options",
    [
        {"metrics": "dice,hd95"},
        {"metrics": "dice,lesion_fn,reference_ml"},
        {"labels": "3,1,2,9"},
        {"absent": "perfect"},
    ],
)
@pytest.mark.parametrize("indices", [range(7), range(2, 7), [4]])
def test_merged_runs_equal_one_run_in_which_lacking_cases_are_missing(tmp_path, indices, options):
    references, methods = make_random_cohort(np.random.default_rng(1))
    methods["a"][3], methods["b"][4] = None, references[4]
    first_methods = {name: methods[name] for name in "ab"}
    first = score_subset(tmp_path / "first", references, first_methods, indices, **options)
    second = score_subset(tmp_path / "second", references, {"c": methods["c"]}, **options)
    for name in "ab":
        methods[name] = [mask if i in indices else None for i, mask in enumerate(methods[name])]
    expected = score_arrays(tmp_path / "all", references, methods, **options)
    actual = fastseg.Run(read_runs([first, second]))
    pd.testing.assert_frame_equal(actual.summary(), expected.summary())
    pd.testing.assert_frame_equal(actual.rank(), expected.rank())
    assert len(actual.lesions) == len(expected.lesions)


@pytest.mark.parametrize("options", [{}, {"absent": "perfect"}])
def test_one_method_name_with_disjoint_cases_is_one_method(tmp_path, options):
    references = [make_mask(1), make_mask(1), make_mask(1, 2), make_mask(1, 2)]
    methods = {"m": [make_mask(1), None, make_mask(1), make_mask(1, 2)]}
    folds = [
        score_subset(tmp_path / f"{fold}", references, methods, indices, **options)
        for fold, indices in enumerate([(2, 3), (0, 1)])
    ]
    expected = score_arrays(tmp_path / "all", references, methods, **options)
    actual = read_runs(folds)
    pd.testing.assert_frame_equal(actual.scores, expected.scores)
    assert actual.confusion.voxels.sum() == expected.confusion.voxels.sum()


def test_one_method_name_with_shared_cases_is_qualified_by_its_run():
    merged = merge_runs(
        {"old": make_random_results(methods=1), "new": make_random_results(methods=2)}
    )
    expected = ["old/model_0", "new/model_0", "model_1"]
    assert merged.record["methods"] == list(merged.scores.method.unique()) == expected


@pytest.mark.parametrize(
    ("options", "reference", "message"),
    [
        ({"convention": "monai"}, make_mask(1), 'convention is "deepmind" in .* and "monai" in'),
        ({"lesion_iou": 0.1}, make_mask(1), r"lesions.iou is 0.5 in .* and 0.1 in"),
        ({"labels": "1"}, make_mask(1), r'labels is not set in .* and \["1"\] in'),
        ({}, make_mask(1, size=2), "case c0, label 1 has 16 voxels in .* and has 8 voxels"),
        ({}, make_mask(1, 2), "case c0, label 2 has 0 voxels"),
        ({}, make_mask(1)[:4], "case c0, diagonal_mm is"),
        ({}, make_mask(0, 1), "the masks or their grid changed"),
    ],
)
def test_unequal_runs_are_refused_with_the_difference(tmp_path, options, reference, message):
    first = score_subset(tmp_path / "first", [make_mask(1)], {"a": [make_mask(1)]})
    second = score_subset(tmp_path / "second", [reference], {"b": [reference]}, **options)
    with pytest.raises(FastsegError, match=message):
        read_runs([first, second])
    with pytest.raises(FastsegError, match="given twice"):
        read_runs([first, first])


def test_runs_of_different_format_versions_are_refused():
    old, new = make_random_results(), make_random_results()
    new.record["format_version"] = 2
    with pytest.raises(FastsegError, match="methods of old again"):
        merge_runs({"new": new, "old": old})


@pytest.mark.parametrize("metric", ["dice", "lesion_fn"])
def test_deleted_references_are_required_only_for_scores_without_a_worst_value(tmp_path, metric):
    cases = [make_mask(1)] * 2
    first = score_subset(tmp_path / "first", cases, {"a": cases}, metrics=metric)
    second = score_subset(tmp_path / "second", cases, {"b": cases}, [0], metrics=metric)
    shutil.rmtree(tmp_path / "first" / "gt")
    if metric == "dice":
        assert read_runs([first, second]).scores.dice.tolist() == [1, 1, 1, 0]
    else:
        with pytest.raises(FastsegError, match="b lacks the case c1"):
            read_runs([first, second])


@pytest.mark.parametrize(("status", "dice"), [("absent", 1), ("missing", 0)])
def test_format_1_summary_has_no_row_for_the_spurious_id_of_another_method(status, dice):
    rows = [
        {"method": method, "case": "c", "label": label, "status": row_status, "dice": value}
        | {"tp": 0, "fp": int(row_status == "spurious"), "fn": int(label == 1)}
        for method, label, row_status, value in [
            ("a", 1, "missed", 0),
            ("a", 9, "spurious", 0),
            ("b", 1, "missed" if status == "absent" else status, 0),
            ("b", 9, status, dice),
        ]
    ]
    summary = fastseg.Run(make_results_from_rows(rows, ["dice"])).summary()
    assert summary.loc[summary["label"] == "9", "method"].tolist() == ["a"]
