"""Comparisons and rankings."""

import nibabel
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fastseg
from fastseg.errors import FastsegError
from fastseg.report.text import tables
from fastseg.report.text.notes import POOLING_NOTE
from fastseg.report.text.rankings import build_ranking_table
from fastseg.stats.comparison import adjust_holm, compute_wilcoxon_p
from fastseg.stats.summary import summarize_results
from tests.report.runs import (
    DIAGONAL,
    compare_methods,
    make_random_results,
    make_results_from_rows,
    rank_methods,
)

nan, inf = np.nan, np.inf
SCHEMES = ["mean-then-rank", "rank-then-mean"]


def get_ranks(results, **options):
    return rank_methods(results, **options).set_index("method")["rank"].to_dict()


def test_differences_and_p_values_match_scipy():
    results = make_random_results(cases=25, labels=3, methods=3)
    wide = results.scores.replace(inf, DIAGONAL).pivot(index="case", columns=["method", "label"])
    table = compare_methods(results, "model_1", metrics="dice,hd95")
    assert len(table) == 2 * 4 * 2
    for row in table.itertuples():
        method_scores, baseline_scores = (
            wide[row.metric][method] for method in (row.method, "model_1")
        )
        labels = [1, 2, 3] if row.label == "all" else [int(row.label)]
        differences = (method_scores - baseline_scores)[labels].mean(axis=1).astype(float)
        assert row.difference == pytest.approx(differences.mean())
        assert row.difference == pytest.approx(row.mean - row.baseline_mean)
        assert row.p == pytest.approx(stats.wilcoxon(differences).pvalue)
        assert row.ci_low < row.difference < row.ci_high
    for (_, overall), family in table.groupby(["metric", table.label == "all"]):
        assert family.p_holm.min() == pytest.approx(min(1, (2 if overall else 6) * family.p.min()))


@pytest.mark.parametrize("n", [5, 9, 20, 60])
def test_batched_wilcoxon_matches_scipy_with_ties_zeros_and_nan(n):
    rng = np.random.default_rng(n)
    samples = np.vstack([rng.normal(0.3, 1, (4, n)), rng.integers(-2, 4, (4, n))])
    samples[::2, 0], samples[::3, 1] = nan, 0
    expected = [stats.wilcoxon(row[~np.isnan(row)]).pvalue for row in samples]
    assert compute_wilcoxon_p(samples) == pytest.approx(expected)


def test_identical_methods_have_p_value_1():
    np.testing.assert_equal(
        compute_wilcoxon_p(np.array([[0, 0], [nan, nan], [1, nan]])), [1, nan, 1]
    )


def test_holm_adjustment_matches_expected_values():
    adjusted = adjust_holm(np.array([0.01, 0.04, nan, 0.03, 0.005]))
    np.testing.assert_allclose(adjusted, [0.03, 0.06, nan, 0.06, 0.02])


def test_paired_test_detects_small_consistent_gain_and_counts_patients_once():
    base = np.random.default_rng(0).uniform(0.2, 0.9, 20)
    rows = [
        (method, f"{case:02}", 1, "ok", base[case] + gain * (1 + case / 100), 1)
        for method, gain in [("old", 0), ("new", 0.01)]
        for case in range(20)
    ]
    row = compare_methods(make_results_from_rows(rows), "old").iloc[0]
    assert 0.01 < row.ci_low < row.ci_high < 0.012
    assert row.p == pytest.approx(2 / 2**20)
    meta = pd.DataFrame({"case": [f"{case:02}" for case in range(20)], "who": np.arange(20) % 4})
    row = compare_methods(make_results_from_rows(rows), "old", meta=meta, patient="who").iloc[0]
    assert row.p == pytest.approx(2 / 2**4)
    assert np.isnan(row.ci_low)


@pytest.mark.parametrize("absent", [[], [("right", "a", 2, "absent", nan, nan)]])
def test_correctly_empty_label_counts_as_perfect(absent):
    rows = [(method, "a", 1, "ok", 0.8, 2) for method in ("invents", "right")]
    rows += [(method, "b", 2, "ok", 1, 0) for method in ("invents", "right")]
    results = make_results_from_rows([*rows, ("invents", "a", 2, "spurious", 0, inf), *absent])
    table = compare_methods(results, "invents").set_index(["label", "metric"])
    assert table.difference["2"].tolist() == [0.5, -DIAGONAL / 2]
    assert table.win_count["2"].tolist() == table.tie_count["2"].tolist() == [1, 1]
    for scheme in SCHEMES:
        assert get_ranks(results, scheme=scheme) == {"right": 1, "invents": 2}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("status", ["missing", "invalid", "missed"])
def test_failing_the_hardest_case_never_outranks_a_poor_prediction(scheme, status):
    rows = [(m, f"{c}", 1, "ok", 0.9 - c / 99, 2) for m in ("fails", "poor") for c in range(6)]
    rows += [("fails", "hard", 1, status, 0, inf), ("poor", "hard", 1, "ok", 0.001, DIAGONAL - 1)]
    results = make_results_from_rows(rows)
    table = rank_methods(results, scheme=scheme).set_index("method")
    assert table["rank"].to_dict() == {"poor": 1, "fails": 2}
    assert table.wins["poor"] > 0.5
    means = (
        summarize_results(results).query("label == 'all'").set_index(["metric", "method"])["mean"]
    )
    assert means["dice", "fails"] < means["dice", "poor"]
    assert means["hd95", "fails"] > means["hd95", "poor"]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_missing_case_gains_nothing_from_spurious_labels_or_low_infinite_distance(scheme):
    rows = [
        ("fails", "a", 1, "missing", 0, 50),
        ("poor", "a", 1, "ok", 0, 90),
        ("poor", "a", 2, "spurious", 0, 50),
    ]
    actual_ranks = get_ranks(make_results_from_rows(rows), scheme=scheme)
    assert actual_ranks["fails"] >= actual_ranks["poor"]


def test_failed_prediction_files_rank_below_a_poor_prediction(tmp_path):
    reference = np.zeros((24, 24, 8), np.uint8)
    reference[:4, :4, :2], reference[8:12, :4, :2] = 1, 2
    good, far = np.roll(reference, 1, axis=1), reference[::-1, ::-1, ::-1]
    hardest = {"gt": reference, "poor": far, "omits": None, "empty": 0 * far, "misshapen": far[1:]}
    for side, answer in hardest.items():
        (tmp_path / side).mkdir()
        for case, voxels in enumerate([*[reference if side == "gt" else good] * 5, answer]):
            if voxels is not None:
                nibabel.Nifti1Image(voxels, np.eye(4)).to_filename(tmp_path / side / f"{case}.nii")
    gt, *methods = (tmp_path / side for side in hardest)
    with pytest.warns(UserWarning, match="Missing or invalid predictions"):
        run = fastseg.score_cohort(gt, methods, metrics="dice,hd95")
    means = run.summary().pivot(index=["metric", "label"], columns="method", values="mean")
    for failure in ("omits", "empty", "misshapen"):
        assert (means[failure]["dice"] <= means["poor"]["dice"]).all()
        assert (means[failure]["hd95"] > means["poor"]["hd95"]).all()
    pooled = run.summary().query("metric == 'dice' and label == 'all'").set_index("method").pooled
    tp, fp, fn = 5 * 48, 5 * 16, 5 * 16 + 64
    for failure in ("omits", "empty", "misshapen"):
        assert pooled[failure] == pytest.approx(2 * tp / (2 * tp + fp + fn))
    differences = run.compare("poor").set_index("metric").difference
    assert (differences["dice"] <= 0).all()
    assert (differences["hd95"] > 0).all()
    for scheme in SCHEMES:
        actual_ranks = get_ranks(run.results, scheme=scheme)
        assert actual_ranks == {"poor": 1, "omits": 2, "empty": 2, "misshapen": 2}


@pytest.mark.parametrize(
    ("infinite_distance", "expected_text"), [(None, "as the diagonal"), (374, "as 374 mm")]
)
def test_table_notes_state_the_replacement_for_infinite_distances(infinite_distance, expected_text):
    rows = [("a", "c", 1, "ok", 0.9, 2), ("b", "c", 1, "missing", 0, infinite_distance or inf)]
    results = make_results_from_rows(rows, settings={"infinite_distance": infinite_distance})
    _, distances = tables.build_comparison_tables(compare_methods(results, "a"), results)
    for table in (distances, build_ranking_table(rank_methods(results), "", results)):
        (note,) = (note for note in table.notes if "infinite" in note)
        assert expected_text in note
    overlaps, distances = tables.build_statistics_tables(summarize_results(results))
    assert POOLING_NOTE in set(overlaps.notes) - set(distances.notes)


def test_failed_prediction_does_not_outrank_an_unmeasurable_distance():
    rows = [("fails", "sheared", 1, "missing", 0, inf), ("good", "sheared", 1, "ok", 0.9, nan)]
    rows += [(method, "plain", 1, "ok", 0.9, 2) for method in ("fails", "good")]
    table = rank_methods(make_results_from_rows(rows))
    assert (list(table.method), list(table.hd95)) == (["good", "fails"], [2, 251])


def test_ranking_schemes_differ_when_one_case_is_an_outlier():
    dice = {"brilliant": [0.9, 0.9, 0.1], "steady": [0.8, 0.8, 0.8]}
    results = make_results_from_rows(
        [(m, str(c), 1, "ok", dice[m][c], 1) for m in dice for c in range(3)]
    )
    assert get_ranks(results) == {"steady": 1, "brilliant": 2}
    assert get_ranks(results, scheme="rank-then-mean") == {"brilliant": 1, "steady": 2}
    assert rank_methods(results)[["rank_low", "rank_high", "wins"]].isna().all(axis=None)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_mean_ranks_match_pandas(scheme):
    results = make_random_results(cases=15, labels=4, methods=6)
    costs = results.scores.replace(inf, DIAGONAL).assign(dice=lambda scores: -scores.dice)
    costs = costs.set_index(["method", "case", "label"])[["dice", "hd95"]]
    if scheme == "mean-then-rank":
        expected = costs.groupby("method").mean().rank()
    else:
        expected = costs.groupby(["case", "label"]).rank("min").groupby("method").mean()
    table = rank_methods(results, scheme=scheme, metrics=["dice", "hd95"]).set_index("method")
    assert table.mean_rank.to_dict() == pytest.approx(expected.mean(axis=1).to_dict())
    assert table.wins.sum() == pytest.approx(1)
    assert table["rank"].between(table.rank_low, table.rank_high).all()


def test_protocol_sets_ranking_metrics_and_tie_break():
    scores = {"a": [(0.9, 5), (0.6, 5)], "b": [(0.7, 4), (0.7, 4)]}
    rows = [
        (method, str(case), label, "ok", *values)
        for method in scores
        for case in range(5)
        for label, values in zip(["kidney", "tumor"], scores[method], strict=True)
    ]
    tied = rank_methods(make_results_from_rows(rows))
    assert (list(tied["rank"]), list(tied.wins)) == ([1, 1], [0.5, 0.5])
    protocol_rules = {
        "scheme": "mean-then-rank",
        "metrics": ["dice", "hd95"],
        "tie_break": ["tumor", "dice"],
    }
    results = make_results_from_rows(rows, settings={"ranking": protocol_rules})
    assert get_ranks(results) == {"b": 1, "a": 2}
    assert list(rank_methods(results).wins) == [1, 0]
    for options in ({"tie_break": "Kidney:dice"}, {"tie_break": "dice"}, {"metrics": "dice"}):
        assert get_ranks(results, **options) == {"a": 1, "b": 2}


def test_comparison_and_ranking_reject_invalid_options():
    results = make_results_from_rows([("m", "a", 1, "ok", 0.5, 0.1)], ["dice", "rvd"])
    for call, message in [
        (lambda: compare_methods(results, "x"), "no method 'x'. It has m"),
        (lambda: compare_methods(results, "m"), "only method"),
        (lambda: rank_methods(results, metrics="rvd"), "cannot rank"),
        (lambda: rank_methods(results, scheme="best"), "scheme.* must be one of"),
        (lambda: rank_methods(results, tie_break="liver:dice"), "no label 'liver'"),
    ]:
        with pytest.raises(FastsegError, match=message):
            call()


@pytest.mark.parametrize("column", ["significant", "p_holm"])
def test_subgroup_column_may_have_the_name_of_a_result_column(column):
    run = fastseg.Run(make_random_results())
    meta = pd.DataFrame({"case": run.results.cases["case"].unique(), column: "yes"})
    expected = run.compare("model_1")
    actual = run.compare("model_1", by=column, meta=meta)
    pd.testing.assert_frame_equal(actual.drop(columns=f"by_{column}"), expected)
