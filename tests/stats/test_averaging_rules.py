"""The rules of averaging and comparing, on cohorts that are scored from files."""

import numpy as np
import pandas as pd
import pytest

import fastseg
from fastseg.errors import FastsegError
from fastseg.report.text import tables
from fastseg.stats.comparison import MORE_FAILURES, OPPOSITE_DIRECTIONS
from fastseg.stats.summary import summarize_results
from tests.report.runs import (
    compare_methods,
    make_random_results,
    make_results_from_rows,
    rank_methods,
)
from tests.stats.cohorts import get_means, make_mask, make_random_cohort, score_arrays

pytestmark = pytest.mark.filterwarnings("ignore:.*Run.problems:UserWarning")
SCHEMES = ["mean-then-rank", "rank-then-mean"]
HIGHER = ["dice", "specificity", "mcc"]
LOWER = ["hd95", "lesion_fn", "lesion_fp"]


@pytest.mark.parametrize("options", [{}, {"labels": "1,2,3,9"}, {"absent": "perfect"}])
@pytest.mark.parametrize("seed", range(2))
def test_results_do_not_depend_on_other_methods_or_case_order(tmp_path, seed, options):
    references, methods = make_random_cohort(np.random.default_rng(seed))
    options = options | {"metrics": HIGHER + LOWER}
    all_methods = score_arrays(tmp_path / "all", references, methods, **options)
    summary = all_methods.summary()
    for name, cases in methods.items():
        single_method = score_arrays(tmp_path / name, references, {name: cases}, **options)
        reverse = score_arrays(
            tmp_path / f"{name}2", references[::-1], {name: cases[::-1]}, **options
        )
        method_rows = all_methods.scores[all_methods.scores.method == name].reset_index(drop=True)
        pd.testing.assert_frame_equal(single_method.scores, method_rows)
        for run, columns in (
            (single_method, ["n", "mean", "pooled", "ci_low"]),
            (reverse, ["n", "mean"]),
        ):
            actual = run.summary().set_index(["label", "metric"])[columns]
            expected = summary[summary.method == name].set_index(["label", "metric"])[columns]
            pd.testing.assert_frame_equal(actual, expected, check_like=True)
    overall = summary[summary.label == "all"].set_index(["metric", "method"])["mean"]
    for scheme in SCHEMES:
        ranking = all_methods.rank(scheme=scheme).set_index("method")
        assert {key: ranking.at[key[1], key[0]] for key in overall.index} == overall.to_dict()
    for row in all_methods.compare("a").query("label == 'all'").itertuples():
        assert row.difference == overall[row.metric, row.method] - overall[row.metric, "a"]
        assert row.win_count + row.tie_count + row.loss_count == len(references)


@pytest.mark.parametrize("change", ["omit", "invalid", "invent"])
@pytest.mark.parametrize("seed", range(6))
def test_failed_or_spurious_prediction_never_improves_a_result(tmp_path, seed, change):
    rng = np.random.default_rng(seed)
    references, methods = make_random_cohort(rng)
    options = [{}, {"absent": "perfect"}, {"empty_reference": "skip"}][seed % 3]
    options = options | {"metrics": HIGHER + LOWER}
    before = score_arrays(tmp_path / "before", references, methods, **options)
    index = min(range(2, len(references)), key=lambda i: references[i].size)
    spurious = methods["a"][index].copy()
    spurious[1, 0, 0] = min({1, 2, 3, 8} - set(references[index].ravel()))
    methods["a"][index] = {"omit": None, "invalid": spurious[1:], "invent": spurious}[change]
    after = score_arrays(tmp_path / "after", references, methods, **options)
    for metric in HIGHER + LOWER:
        sign = 1 if metric in HIGHER else -1
        if change == "invent" or not metric.startswith("lesion"):  # counts have no worst value
            assert sign * (get_means(after, metric)["a"] - get_means(before, metric)["a"]) < 1e-9
        old, new = (
            run.compare("c", metrics=metric).query("method == 'a'").set_index("label")
            for run in (before, after)
        )
        assert (new.win_count <= old.win_count).all()
        assert (new.loss_count >= old.loss_count).all()
        for scheme in SCHEMES:
            old, new = (
                run.rank(metrics=metric, scheme=scheme).set_index("method")["rank"]["a"]
                for run in (before, after)
            )
            assert new >= old


def test_label_absent_from_all_references_is_excluded_from_overall_results(tmp_path):
    methods = {"stray": [make_mask(1, 7), make_mask(1)], "clean": [make_mask(1)] * 2}
    run = score_arrays(tmp_path, [make_mask(1)] * 2, methods)
    assert get_means(run) == {"stray": 1, "clean": 1}
    assert run.summary().query("label == 'all'").pooled.tolist() == [1, 1]
    assert run.scores.query("label == 7").status.tolist() == ["spurious"]
    assert "stray predicts labels that no reference holds (7)" in run.results.record["notes"][0]
    assert run.compare("clean").label.tolist() == ["1", "all"]
    assert run.rank(scheme="rank-then-mean")["rank"].tolist() == [1, 1]


@pytest.mark.parametrize("labels", [None, "1"])
def test_counts_include_healthy_cases_for_every_method(tmp_path, labels):
    empty, lesion = make_mask(), make_mask(1)
    methods = {"silent": [empty] * 5, "noisy": [empty, *[lesion] * 4]}
    run = score_arrays(
        tmp_path, [lesion, *[empty] * 4], methods, metrics="lesion_fn", labels=labels
    )
    assert get_means(run, "lesion_fn") == {"silent": 0.2, "noisy": 0.2}
    assert get_means(run, "lesion_fn", empty_reference="skip") == {"silent": 1, "noisy": 1}


def test_empty_reference_can_be_overridden_either_way(tmp_path):
    methods = {"m": [make_mask(1)] * 2}
    run = score_arrays(tmp_path, [make_mask(1), make_mask()], methods, empty_reference="skip")
    assert get_means(run) == {"m": 1}
    assert run.summary().pooled.tolist() == [1, 1]
    assert get_means(run, empty_reference="score") == {"m": 0.5}
    assert run.rank(empty_reference="score").dice.tolist() == [0.5]
    with pytest.raises(FastsegError, match="empty_reference"):
        run.summary(empty_reference="drop")


def test_spurious_label_in_small_scan_does_not_lower_mean_distance():
    rows = [("m", "large", 1, "missed", 0, np.inf), ("m", "small", 1, "spurious", 0, np.inf)]
    results = make_results_from_rows(rows)
    results.cases["diagonal_mm"] = [500.0, 20.0]
    assert summarize_results(results, metrics="hd95")["mean"].tolist() == [500, 500]


@pytest.mark.parametrize("labels", [None, "1-6"])
def test_failed_case_with_instance_ids_is_scored_on_its_reference_labels(tmp_path, labels):
    references = [make_mask(1, 2), make_mask(3, 4), make_mask(5, 6), make_mask()]
    methods = {"m": [references[0], None, references[2], None]}
    run = score_arrays(tmp_path, references, methods, labels=labels)
    failed = run.scores.query("status == 'missing'")
    assert failed[["case", "label"]].to_numpy().tolist() == [["c1", 3], ["c1", 4], ["c3", 1]]
    assert get_means(run)["m"] == pytest.approx(3.5 / 6)
    assert run.rank().failed_count.tolist() == [2]


@pytest.mark.parametrize("labels", [None, "liver,spleen"])
def test_a_structure_without_a_reference_file_is_unannotated(tmp_path, labels):
    both = {"liver": make_mask(1), "spleen": make_mask(0, 1)}
    references = [{"liver": both["liver"]}, both, both | {"spleen": make_mask()}]
    methods = {"all": [both] * 3, "exact": references, "omits": [None, both, both]}
    run = score_arrays(tmp_path, references, methods, labels=labels, metrics="dice,lesion_fp")
    rows = run.scores.query("label == 'spleen'").set_index("case")
    assert rows.status["c0"].tolist() == ["unannotated"] * 3
    assert rows.loc["c0", ["dice", "lesion_fp"]].isna().all(axis=None)
    assert rows.status["c2"].tolist() == ["spurious", "absent", "spurious"]
    assert run.lesions.query("case == 'c0' and label == 'spleen'").empty
    assert get_means(run, label="spleen") == {"all": 0.5, "exact": 1, "omits": 0.5}
    assert run.summary().query("label == 'spleen'").unannotated.eq(1).all()
    assert run.compare("exact").query("label == 'spleen'").n.eq(2).all()


def test_a_single_pair_marks_a_listed_structure_as_unannotated():
    both = {"liver": make_mask(1), "spleen": make_mask(0, 1)}
    table = fastseg.score({"liver": both["liver"]}, both, labels=list(both), metrics="dice")
    assert table.status.tolist() == ["ok", "unannotated"]
    np.testing.assert_equal(table.dice.tolist(), [1, np.nan])


def test_result_is_not_significant_if_rank_sum_opposes_mean_difference():
    rows = [("old", f"{case}", 1, "ok", 0.9, 2) for case in range(20)]
    rows += [("new", f"{case}", 1, "ok", 0.91 if case else 0.1, 1) for case in range(20)]
    results = make_results_from_rows(rows)
    comparison = compare_methods(results, "old")
    dice, hd95 = comparison.query("label == 'all'").itertuples()
    assert (dice.win_count, dice.tie_count, dice.loss_count) == (19, 0, 1)
    assert dice.p_holm < 0.001
    assert dice.difference < 0
    assert (dice.significant, dice.note) == (False, OPPOSITE_DIRECTIONS)
    assert (hd95.significant, hd95.win_count) == (True, 20)
    assert OPPOSITE_DIRECTIONS in " ".join(
        tables.build_comparison_tables(comparison, results)[0].notes
    )


@pytest.mark.parametrize("scheme", SCHEMES)
def test_without_a_worst_value_fewer_failures_rank_first(scheme):
    rows = [("noisy", f"{case}", 1, "ok", 3) for case in range(20)]
    rows += [("fails", f"{case}", 1, "ok" if case else "missing", 0) for case in range(20)]
    results = make_results_from_rows(rows, ["lesion_fp"])
    ranking = rank_methods(results, scheme=scheme)
    assert ranking[["method", "failed_count"]].to_numpy().tolist() == [["noisy", 0], ["fails", 1]]
    row = compare_methods(results, "noisy").iloc[-1]
    assert (row.loss_count, row.significant, row.note) == (1, False, MORE_FAILURES)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_tied_methods_share_the_lowest_rank(scheme):
    values = {"a": (0.9, 1), "b": (0.9, 2), "c": (0.5, 2)}
    ranking = rank_methods(
        make_results_from_rows([(m, "x", 1, "ok", *v) for m, v in values.items()]), scheme=scheme
    )
    assert ranking.mean_rank.tolist() == [1, 1.5, 2.5]


def test_labels_that_differ_by_case_are_not_enumerated(monkeypatch):
    results = make_random_results(cases=40, labels=2)
    results.scores["label"] += 2 * results.scores["case"].astype(int)
    assert compare_methods(results, "model_0").n.eq(40).all()
    monkeypatch.setattr("fastseg.metrics.averaging._MAX_ENUMERATED_CELLS", 0)
    assert compare_methods(results, "model_0").query("label != 'all'").n.eq(1).all()
