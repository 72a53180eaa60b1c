import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fastseg
from fastseg.errors import FastsegError
from fastseg.report.text.terminal import print_summary
from fastseg.stats import bootstrap
from fastseg.stats.summary import summarize_results
from tests.helpers import make_cube
from tests.report.runs import DIAGONAL, make_random_results, make_results_from_rows

nan, inf = np.nan, np.inf


def get_summary_row(summary, label, metric="dice"):
    (row,) = summary[(summary.label == label) & (summary.metric == metric)].itertuples()
    return row


@pytest.mark.parametrize("cells", [1 << 21, 1])
def test_statistics_match_pandas(monkeypatch, cells):
    results = make_random_results(cases=40, labels=4)
    results = replace(results, scores=results.scores.sample(frac=0.7, random_state=0).sort_index())
    unbatched = summarize_results(results)
    monkeypatch.setattr(bootstrap, "_MAX_BATCH_CELLS", cells)
    summary = summarize_results(results)
    pd.testing.assert_frame_equal(summary, unbatched)
    for (method, label), rows in results.scores.replace(inf, DIAGONAL).groupby(["method", "label"]):
        row = get_summary_row(summary[summary.method == method], str(label), "hd95")
        expected = rows.hd95.describe()[["count", "mean", "std", "50%", "25%", "75%"]]
        assert [row.n, row.mean, row.sd, row.median, row.q1, row.q3] == pytest.approx(
            list(expected)
        )
        assert row.infinite == row.missed == (rows.status == "missed").sum()


def test_overall_mean_is_macro_average_and_excludes_absent_rows():
    summary = summarize_results(
        make_results_from_rows(
            [
                ("m", "a", 1, "ok", 0.9, 2),
                ("m", "a", 2, "missed", 0, inf),
                ("m", "a", 3, "absent", nan, nan),
                ("m", "b", 1, "ok", 0.7, 4),
                ("m", "b", 2, "absent", nan, nan),
            ]
        )
    )
    overall = get_summary_row(summary, "all")
    assert (overall.mean, overall.n, overall.ok, overall.absent) == (pytest.approx(0.4), 2, 2, 2)
    assert get_summary_row(summary, "all", "hd95").mean == (3 + DIAGONAL) / 2
    assert get_summary_row(summary, "3").n == 0
    assert np.isnan(get_summary_row(summary, "3").mean)


def test_pooled_score_is_weighted_by_voxel_volume():
    counts = [("a", 1, 80, 40, 20), ("b", 1, 10, 0, 30), ("b", 2, 5, 5, 5)]
    rows = [
        {"method": "m", "case": c, "label": label, "status": "ok", "tp": tp, "fp": fp, "fn": fn}
        | {"dice": 0.5, "specificity": 1, "hd95": 1}
        for c, label, tp, fp, fn in counts
    ]
    summary = summarize_results(
        make_results_from_rows(rows, ["dice", "specificity", "hd95"], voxel_mm3={"b": 3})
    )
    assert get_summary_row(summary, "1").pooled == pytest.approx(220 / (220 + 40 + 110))
    assert get_summary_row(summary, "all").pooled == pytest.approx(250 / (250 + 55 + 125))
    assert 1 - get_summary_row(summary, "2", "specificity").pooled == pytest.approx(15 / (4e7 - 30))
    assert np.isnan(get_summary_row(summary, "1", "hd95").pooled)


def test_label_spellings_are_merged_and_label_named_all_is_renamed():
    names = ["Optic-Nerve", "optic_nerve", "all"]
    summary = summarize_results(
        make_results_from_rows([("m", str(i), n, "ok", i, 1) for i, n in enumerate(names)])
    )
    assert get_summary_row(summary, "Optic-Nerve").n == 2
    assert [get_summary_row(summary, label).mean for label in ("all (label)", "all")] == [2, 1.25]


@pytest.mark.parametrize("cases", [10, 30, 100])
def test_intervals_cover_a_known_mean(cases):
    trials = 1500
    values = np.random.default_rng(1).beta(8, 2, (cases, trials))
    case_indices = np.arange(cases)
    resamples = bootstrap.Bootstrap(case_indices, case_indices >= 0, seed=0)
    low, high = bootstrap.compute_statistics(
        values, case_indices, case_indices * 0, np.ones(1, bool), resamples, bootstrap.RunningSums()
    )[6:, 0]
    assert 0.925 < np.mean((low <= 0.8) & (high >= 0.8)) < 0.97


def test_overall_interval_matches_scipy_bootstrap_of_cases():
    results = make_random_results(cases=200, labels=5, methods=1)
    by_case = results.scores.groupby("case").dice.mean()
    expected = stats.bootstrap([by_case], np.mean, rng=0, method="percentile").confidence_interval
    row = get_summary_row(summarize_results(results), "all")
    assert [row.ci_low, row.ci_high] == pytest.approx(expected, abs=0.1 * np.ptp(expected))
    assert get_summary_row(summarize_results(results), "all").ci_low == row.ci_low
    assert get_summary_row(summarize_results(results, seed=1), "all").ci_low != row.ci_low


def test_duplicate_scans_of_a_patient_do_not_narrow_the_interval():
    dice = np.random.default_rng(0).random(8)
    once = make_results_from_rows([("m", f"{p}", 1, "ok", dice[p], 1) for p in range(8)])
    copied = make_results_from_rows(
        [("m", f"{p}-{s}", 1, "ok", dice[p], 1) for p in range(8) for s in range(9)]
    )
    meta = pd.DataFrame({"case": copied.cases.case, "patient": copied.cases.case.str[0]})
    expected = get_summary_row(summarize_results(once), "1")
    row = get_summary_row(summarize_results(copied, meta=meta, patient="patient"), "1")
    assert (row.ci_low, row.ci_high) == pytest.approx((expected.ci_low, expected.ci_high))


def test_subgroups_report_unmatched_ids_and_give_small_groups_no_interval(tmp_path, caplog):
    results = make_random_results(cases=9, labels=1, methods=1)
    lines = [f"{case:04};{'NA' if case < 6 else 'GE'}" for case in [*range(8), 77]]
    (tmp_path / "m.csv").write_text("\ufeffMy cases\n\nCase;Scanner\n" + "\n".join(lines), "utf-8")
    summary = summarize_results(results, by="scanner", meta=tmp_path / "m.csv", metrics="dice")
    rows = summary[summary.label == "1"].set_index("scanner")
    assert rows.n.to_dict() == {"GE": 2, "NA": 6, "(unknown)": 1}
    assert rows.ci_low.notna().to_dict() == {"GE": False, "NA": True, "(unknown)": False}
    assert rows["mean"]["NA"] == pytest.approx(results.scores.dice[:6].mean())
    assert "0008" in caplog.text
    assert "0077" in caplog.text


def test_metadata_ids_and_values_are_normalized():
    results = make_results_from_rows(
        [("m", case, 1, "ok", 1, 1) for case in ("Aa", "b", "B", "c", "d")]
    )
    files = ["aa", "b.nii.gz", "B", "C.nrrd", "d"]
    meta = pd.DataFrame(
        {"Site": ["Zürich", "Zürich", "ER-", "ZU\u0308RICH ", "ER+"], "file": files}
    )
    summary = summarize_results(results, by="site", meta=meta, metrics="dice").query(
        "label == 'all'"
    )
    assert summary.set_index("site").n.to_dict() == {"ER+": 1, "ER-": 1, "Zürich": 3}


def test_too_many_groups_are_rejected():
    results = make_random_results(cases=300, labels=1, methods=1)
    with pytest.raises(FastsegError, match="300 groups"):
        summarize_results(results, by="case", meta=results.cases)


def test_size_groups_follow_the_reference_volume():
    rows = [
        {"method": "m", "case": str(tp), "label": 1, "status": "ok", "tp": tp, "fn": 0, "dice": 1}
        for tp in (0, 999, 1000, 9999, 100_000)
    ]
    summary = summarize_results(make_results_from_rows(rows, ["dice"]), by="size")
    sizes = summary[summary.label == "1"].set_index("size").n.to_dict()
    assert sizes == {"under 1 mL": 1, "1 to 10 mL": 2, "100+ mL": 1, "not in the reference": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "site"}, "--meta"),
        ({"metrics": "mcc"}, "no metric 'mcc'"),
        ({"by": "age", "meta": pd.DataFrame({"case": ["0001"], "site": "x"})}, "It has case, site"),
        ({"by": "site", "meta": pd.DataFrame({"case": [1], "site": "x"})}, "leading zeros"),
        ({"by": "site", "meta": pd.DataFrame({"case": "0001", "site": ["x", "y"]})}, "two values"),
    ],
)
def test_summary_rejects_invalid_options(options, message):
    with pytest.raises(FastsegError, match=message):
        summarize_results(make_random_results(), **options)


@pytest.mark.parametrize("cases", [0, 6])
def test_a_run_without_rows_has_an_empty_summary(capsys, cases):
    results = make_random_results(cases=6, methods=1)
    results = replace(results, scores=results.scores[:0], cases=results.cases[:cases])
    summary = summarize_results(results)
    assert set(summary.label) == {"all"}
    assert not summary.n.any()
    print_summary(results, summary)
    assert "0 labels" in capsys.readouterr().out


def test_terminal_summary_notes_diagonal_rule_and_escapes_control_characters(capsys):
    rows = [("m", case, "[red]\x1b[2J", "missed", 0, inf) for case in "ab"]
    print_summary(results := make_results_from_rows(rows), summarize_results(results))
    out = capsys.readouterr().out
    assert "[red]\\x1b[2J  2  0.000     500.00       2" in out
    assert "diagonal" in out


@pytest.mark.parametrize(
    ("modules", "unused"),
    [
        (
            "stats.summary, fastseg.report.text.terminal",
            {"scipy.stats", "scipy.special", "matplotlib", "jinja2"},
        ),
        ("report.html.page", {"scipy.stats"}),
    ],
)
def test_slow_libraries_are_imported_only_when_used(modules, unused):
    code = f"import sys, fastseg.{modules}; assert not {unused} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_id_column_of_metadata_is_found_by_name():
    results = make_results_from_rows(
        [("m", f"{case}", 1, "ok", case / 4, 1) for case in range(1, 5)]
    )
    columns = {"row": [1, 2, 3, 4], "case_id": [4, 3, 2, 1], "site": ["x", "x", "y", "y"]}
    summary = summarize_results(results, by="site", meta=pd.DataFrame(columns), metrics="dice")
    assert summary.query("label == 'all'")["mean"].tolist() == [0.875, 0.375]
    for first in ("row", "id"):
        unnamed = pd.DataFrame(columns).set_axis([first, "subject", "site"], axis=1)
        with pytest.raises(FastsegError, match=f"{first}, subject. Rename"):
            summarize_results(results, by="site", meta=unnamed)


def test_a_pooled_volume_is_blank_without_a_spacing():
    results = make_results_from_rows([("m", "a", 1, "ok", 0.5, np.nan)], ["dice", "reference_ml"])
    results.cases["voxel_mm3"] = np.nan
    np.testing.assert_equal(summarize_results(results).pooled.tolist(), [0.5, np.nan] * 2)


def make_cube_run(**options):
    references = {index: make_cube(3 + 2 * index) + make_cube(1, 15, 2) for index in range(1, 5)}
    predictions = {index: np.roll(mask, 1, 1) for index, mask in references.items()}
    return fastseg.score_cohort(references, {"ours": predictions}, spacing=1, **options)


@pytest.mark.parametrize(("dtype", "drop"), [(int, True), (int, False), (str, False)])
def test_metadata_may_have_its_case_ids_as_the_index(dtype, drop):
    run = make_cube_run(metrics="dice")
    meta = pd.DataFrame({"case": [1, 2, 3, 4], "site": list("aabb"), "order": [4, 3, 2, 1]})
    indexed = meta.astype({"case": dtype}).set_index("case", drop=drop)
    expected = run.summary(by="site", meta=meta)
    pd.testing.assert_frame_equal(run.summary(by="site", meta=indexed), expected)


def test_a_size_group_pools_only_the_volumes_of_its_own_rows():
    summary = make_cube_run(metrics="specificity").summary(by="size").query("label == '1'")
    assert summary["n"].tolist() == [3, 1]
    assert summary["pooled"].iloc[1] == pytest.approx(1 - 11**2 / (16**3 - 11**3))
