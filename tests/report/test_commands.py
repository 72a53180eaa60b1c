"""`fastseg summary` and `fastseg rank`, in each format."""

import io
import json

import pandas as pd
import pytest

import fastseg
from fastseg.cli.run_options import FORMATS
from fastseg.report.text import markup
from fastseg.report.text.model import Table
from fastseg.report.text.nnunet import build_nnunet_summary
from fastseg.stats.summary import summarize_results
from fastseg.storage.tables import write_results
from tests.helpers import invoke_cli, read_cli_output
from tests.report.markup import NAMES, compile_latex
from tests.report.runs import make_random_results, make_results_from_rows
from tests.stats.cohorts import make_mask, score_arrays


@pytest.fixture
def run(tmp_path):
    results = make_random_results(cases=8, labels=4)
    results.scores["name"] = results.scores.label.map(dict(enumerate(NAMES, 1)))
    write_results(results, tmp_path)
    lines = [f"{case:04},{'=GE' if case < 5 else 'A&B'}\n" for case in range(8)]
    (tmp_path / "cases.csv.meta").write_text("case,scanner_name\n" + "".join(lines))
    return tmp_path


def get_group_options(run):
    return "--by", "scanner_name", "--meta", run / "cases.csv.meta"


def test_csv_equals_summary_and_escapes_formulas(run):
    text = read_cli_output("summary", run, "--format", "csv")
    table = pd.read_csv(io.StringIO(text), converters={"mean": float})
    assert list(table["mean"]) == list(
        summarize_results(make_random_results(cases=8, labels=4))["mean"]
    )
    table = pd.read_csv(
        io.StringIO(read_cli_output("summary", run, "--format", "csv", *get_group_options(run)))
    )
    assert set(table.scanner_name) == {"'=GE", "A&B"}
    assert "p_holm" in read_cli_output("summary", run, "--format", "csv", "--baseline", "model_0")
    assert read_cli_output("rank", run, "--format", "csv").startswith("method,rank,")


def test_terminal_output_includes_tests_and_ranking_rules(run):
    out = read_cli_output(
        "summary", run, "--baseline", "model_0", "--metrics", "Dice", *get_group_options(run)
    )
    assert all(text in out for text in ("Dice, against model_0", "Holm", "=GE", "quartiles"))
    assert "HD95" not in out
    assert "rank-then-mean" in read_cli_output("rank", run, "--scheme", "rank-then-mean")


def test_markdown_escapes_user_text(run):
    from markdown_it import MarkdownIt

    text = read_cli_output("summary", run, "--format", "markdown", "--compact")
    tokens = MarkdownIt("commonmark").enable("table").parse(text)
    cells = [token.children for token in tokens if token.type == "inline"]
    plain = {parts[0].content for parts in cells if [part.type for part in parts] == ["text"]}
    assert set(NAMES[:3]) <= plain


def test_latex_compiles_and_fits_the_page(run):
    for arguments in (
        ["summary", run, "--baseline", "model_0", *get_group_options(run)],
        ["summary", run, "--compact"],
        ["rank", run],
    ):
        log = compile_latex(read_cli_output(*arguments, "--format", "latex"), run)
        assert not any(warning in log for warning in ("Overfull", "too large", "Rerun"))


def test_latex_compiles_every_character(tmp_path):
    rows = [[chr(code) * 2] for code in [*range(0x400), *range(0x2000, 0x2300), 0x1F600]]
    log = compile_latex(
        markup.render_latex([Table("t", ["a"], rows * 3, notes=["note " * 70])]), tmp_path
    )
    assert "too large" not in log
    assert "Missing character" not in (tmp_path / "table.log").read_text(errors="replace")


def test_nnunet_summary_has_expected_counts_and_means():
    counts = [("a", "whole", 80, 40, 20), ("a", "core", 0, 0, 5), ("b", "whole", 10, 0, 0)]
    rows = [
        {"method": "m", "case": c, "label": label, "status": "ok", "tp": tp, "fp": fp, "fn": fn}
        for c, label, tp, fp, fn in counts
    ]
    labels = [{"key": "whole", "ids": [1, 2]}, {"key": "core", "ids": [2]}]
    summary = build_nnunet_summary(
        make_results_from_rows(rows, ["hd95"], settings={"labels": labels})
    )
    first, second = (case["metrics"] for case in summary["metric_per_case"])
    assert first["(1, 2)"] == {
        **dict(Dice=8 / 11, IoU=4 / 7, TP=80, FP=40, FN=20),  # noqa: C408
        **dict(TN=10_000_000 - 140, n_pred=120, n_ref=100),  # noqa: C408
    }
    assert pd.isna(second["(2,)"]["Dice"])
    assert (summary["mean"]["(2,)"]["Dice"], summary["mean"]["(2,)"]["FN"]) == (0, 2.5)
    assert summary["foreground_mean"]["Dice"] == pytest.approx((8 / 11 + 1) / 4)


def test_nnunet_summary_requires_one_method(run):
    result = invoke_cli("summary", run, "--format", "nnunet")
    assert (result.exit_code, "--method" in result.output) == (2, True)
    summary = json.loads(
        read_cli_output("summary", run, "--format", "nnunet", "--method", "model_1")
    )
    assert list(summary["mean"]) == ["1", "2", "3", "4"]


def test_nnunet_key_of_single_id_region_is_a_tuple(tmp_path):
    cases = [make_mask(1, 3)]
    run = score_arrays(
        tmp_path, cases, {"m": cases}, labels={"whole": [1, 3], "core": [3], "rim": 1}
    )
    assert list(run.nnunet_summary()["mean"]) == ["(1, 3)", "(3,)", "1"]


@pytest.mark.filterwarnings("ignore:.*Run.problems:UserWarning")
def test_every_table_shows_failed_and_dropped_cases(tmp_path):
    cases = [make_mask(1)] * 3
    score_arrays(tmp_path, cases, {"a": cases, "b": [None, *cases[1:]]})
    (tmp_path / "gt" / "c2.nii").write_bytes(b"truncated")
    out = tmp_path / "run"
    run = fastseg.score_cohort(
        tmp_path / "gt", [tmp_path / "a", tmp_path / "b"], out=out, metrics="dice", workers=1
    )
    outputs = [run.report(worst=0).read_text()]
    for command in (["summary"], ["summary", "--compact"], ["rank"]):
        outputs += [invoke_cli(*command, out, "--format", name).output for name in FORMATS]
    for output in outputs:
        text = " ".join(output.replace("{(}", "(").split())
        assert "b (1 missing)" in text
        assert "left out 1 case: c2" in text


@pytest.mark.filterwarnings("ignore:.*Run.problems:UserWarning")
def test_nnunet_summary_scores_a_failure_no_better_than_a_spurious_label(tmp_path):
    cases = [make_mask(1, 2), make_mask(1, 2), make_mask(1)]
    methods = {"failed": [*cases[:2], None], "spurious": [*cases[:2], make_mask(0, 2)]}
    run = score_arrays(tmp_path, cases, methods, labels="1,2,9")
    for method in methods:
        means = run.nnunet_summary(method)["foreground_mean"]
        assert (means["Dice"], means["IoU"]) == pytest.approx((2 / 3, 2 / 3))


def test_nnunet_means_exclude_unannotated_structures(tmp_path):
    case = {"a": make_mask(1), "b": make_mask(0, 1)}
    summary = score_arrays(tmp_path, [case, {"a": case["a"]}], {"m": [case] * 2}).nnunet_summary()
    assert (summary["mean"]["b"]["n_ref"], summary["mean"]["b"]["TN"]) == (16, 112)
    assert summary["metric_per_case"][1]["metrics"]["b"]["TN"] == 0
