"""`fastseg check-regression`, and the regressions of single cases."""

import numpy as np
import pytest
from click.testing import CliRunner

import fastseg
from fastseg.cli import main
from fastseg.storage.tables import write_results
from tests.report.runs import DIAGONAL, make_random_results, make_results_from_rows
from tests.stats.cohorts import make_mask, score_arrays

# The Dice and HD95 of labels 1 and 2.
BASELINE = [(0.9, 2), (0.8, 4)]


def make_rows(method, values, cases=range(6)):
    return [
        (method, f"c{case}", label, "ok", dice, hd95)
        for case in cases
        for label, (dice, hd95) in enumerate(values, 1)
    ]


def invoke_check(tmp_path, candidate_rows, *arguments, baseline_rows=None):
    runs = {"old": baseline_rows or make_rows("v1", BASELINE), "new": candidate_rows}
    for name, rows in runs.items():
        write_results(
            make_results_from_rows(rows, settings={"metrics": ["dice", "hd95"]}), tmp_path / name
        )
    directories = [str(tmp_path / name) for name in runs]
    return CliRunner().invoke(main, ["check-regression", *directories, *arguments])


@pytest.mark.parametrize(
    ("values", "arguments", "expected_status"),
    [
        ([(0.88, 3), (0.9, 1)], "--max-regression dice=0.02,hd95=1", 0),
        ([(0.879, 2), (0.9, 4)], "--max-regression dice=0.02", 3),
        ([(0.9, 3.1), (0.8, 1)], "--max-regression dice=0.02 --max-regression HD95=1", 3),
        ([(0.9, 2), (0.75, 4)], "--max-regression 2:dice=0.05,dice=0.02", 0),
        ([(0.9, 2), (0.75, 4)], "--max-regression all:dice=0.03", 0),
        ([(0.9, 2), (0.75, 4)], "--max-regression all:dice=0.02", 3),
        (BASELINE, "--require dice=0.8,hd95=4", 0),
        (BASELINE, "--require dice=0.81", 3),
        (BASELINE, "--require hd95=3.9", 3),
        ([(0.9, 2), (0.8, np.nan)], "--require hd95=100", 3),
        ([(0.9, 2), (0.8, np.nan)], "--max-regression hd95=1000", 3),
        (BASELINE, "", 2),
        (BASELINE, "--require 0.8", 2),
        (BASELINE, "--require dice=0,8", 2),
        (BASELINE, "--require dice=nan", 2),
        (BASELINE, "--max-regression dice=2", 2),
        (BASELINE, "--require iou=0.8", 2),
        (BASELINE, "--require liver:dice=0.8", 2),
        (BASELINE, "--max-regression dice=-0.02", 2),
        (BASELINE, "--require dice=0.8 --method v1", 2),
    ],
)
def test_exit_status_follows_limits(tmp_path, values, arguments, expected_status):
    result = invoke_check(tmp_path, make_rows("v2", values), "--baseline=v1", *arguments.split())
    assert result.exit_code == expected_status, result.output
    assert "unexpectedly" not in result.output


def test_failure_shows_label_size_interval_and_worst_cases(tmp_path):
    rows = make_rows("v2", BASELINE, range(4)) + make_rows("v2", [(0.9, 2), (0.7, 4)], [4])
    rows += make_rows("v2", [(0.9, 2), (0.3, 4)], [5])
    result = invoke_check(tmp_path, rows, "--baseline=v1", "--max-regression=dice=0.02")
    comparison = fastseg.open_run(tmp_path / "old", tmp_path / "new").compare("v1")
    row = comparison.query("label == '2' and metric == 'dice'").iloc[0]
    (line,) = (" ".join(line.split()) for line in result.output.splitlines() if line[:2] == "v2")
    interval = f"[{row.ci_low:.4f}, {row.ci_high:z.4f}]"
    assert line == f"v2 2 dice regression <= 0.02 c5, c4 6 0.7000 0.8000 -0.1000 {interval}"


@pytest.mark.parametrize(("baseline_cases", "expected_status"), [(range(6), 3), (range(5), 0)])
def test_case_that_only_the_candidate_lacks_fails(tmp_path, baseline_cases, expected_status):
    result = invoke_check(
        tmp_path,
        make_rows("v2", BASELINE, range(5)),
        *("--baseline=v1", "--max-regression=dice=1"),
        baseline_rows=make_rows("v1", BASELINE, baseline_cases),
    )
    assert result.exit_code == expected_status
    assert ("1 case that v1 has: c5" in result.output) == bool(expected_status)


def test_case_that_failed_for_both_methods_fails_only_without_a_baseline():
    rows = make_rows("v1", BASELINE) + make_rows("v2", BASELINE)
    rows += [(method, "c9", 1, "invalid", 0, np.inf) for method in ("v1", "v2")]
    run = fastseg.Run(make_results_from_rows(rows))
    assert run.check_regression("v1", require={"dice": 0.5}).passed.all()
    failed = run.check_regression(require={"dice": 0.5}, method="v2").query("not passed")
    assert failed[["check", "worst_cases"]].to_numpy().tolist() == [["failed_cases", "c9"]]


def test_per_case_table_equals_sorted_differences_of_scores():
    results = make_random_results(cases=30, methods=3)
    scores = results.scores.replace(np.inf, DIAGONAL).astype({"label": str})
    table = fastseg.Run(results).compare("model_1", per_case=True, metrics="hd95,dice")
    assert table.metric.tolist() == ["hd95"] * 180 + ["dice"] * 180
    for metric, sign in (("hd95", 1), ("dice", -1)):
        values = scores.set_index(["method", "case", "label"])[metric]
        rows = table[table.metric == metric]
        for row in rows.itertuples():
            expected = (
                values[row.method, row.case, row.label] - values["model_1", row.case, row.label]
            )
            assert (row.difference, row.regression) == pytest.approx((expected, sign * expected))
        assert rows.regression.is_monotonic_decreasing


def test_per_case_table_counts_an_invented_label_as_a_regression():
    rows = [(method, "a", label, "ok", 0.9, 1) for method in ("v1", "v2") for label in (1, 2)]
    rows += [("v2", "b", 2, "spurious", 0, np.inf)]
    table = fastseg.Run(make_results_from_rows(rows)).summary(baseline="v1", per_case=True)
    columns = ["case", "metric", "regression", "status", "baseline_status"]
    assert table[columns].iloc[0].tolist() == ["b", "dice", 1, "spurious", "absent"]
    assert len(table) == 3


def test_case_count_equals_that_of_the_summary(tmp_path):
    references = [make_mask(1, 2), make_mask(1), make_mask(1), make_mask()]
    methods = {"v1": [make_mask(1, 2), make_mask(1, 2), *references[2:]], "v2": references}
    run = score_arrays(tmp_path, references, methods)
    limits = "dice=0.1,all:dice=0.1"
    checks = run.check_regression("v1", max_regression=limits, require=limits)
    assert run.summary().query("method == 'v2'").n.tolist() == [3, 1, 3]
    assert checks.n.tolist() == [3, 1, 3, 3, 1, 3, 0]
