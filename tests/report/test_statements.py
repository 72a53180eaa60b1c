"""Bold values, marks and notes agree with the numbers that they accompany."""

import re

import pandas as pd
import pytest

from fastseg.report.text.outputs import build_ranking_output, build_summary_output
from fastseg.report.text.terminal import print_summary
from tests.stats.cohorts import make_mask, score_arrays

pytestmark = pytest.mark.filterwarnings("ignore:.*Run.problems:UserWarning")


def test_bold_value_depends_on_failed_cases_not_on_their_label_count(tmp_path, monkeypatch):
    cases = [make_mask(1, 2, 3), make_mask(4), make_mask(5)]
    methods = {"a": [None, *cases[1:]], "b": [make_mask(), None, cases[2]]}
    run = score_arrays(tmp_path, cases, methods, metrics="lesion_fn")
    (wide,) = build_summary_output(run.results, layout="wide").build_tables()
    assert [row for row, column in wide.bold_cells if wide.header[column] == "all"] == [0]
    (compact,) = build_summary_output(run.results, compact=True).build_tables()
    bold_keys = [compact.rows[row][:2] for row, _ in compact.bold_cells]
    assert [method for label, method in bold_keys if label == "all"] == ["a"]
    printed = []
    monkeypatch.setattr("fastseg.report.text.terminal.print_tables", printed.extend)
    print_summary(run.results, run.summary())
    assert printed[-1].bold_cells == {(0, 2)}


def score_with_protocol(directory, protocol="", metrics="dice,hd95"):
    """`ours` fails one case and predicts the id 9 in another; `baseline` misses label 2 once."""
    cases = [make_mask(1, 2)] * 3
    methods = {
        "ours": [cases[0], None, make_mask(1, 2, 9)],
        "baseline": [make_mask(1), *cases[1:]],
    }
    path = directory / "protocol.toml"
    path.write_text(f"metrics = {metrics.split(',')}\n{protocol}")
    return score_arrays(directory, cases, methods, protocol=path, metrics=None)


@pytest.mark.parametrize(
    ("protocol", "expected"),
    [("infinite_distance = 374", "counts as 374 mm"), ("infinite_as_diagonal = true", "diagonal")],
)
@pytest.mark.parametrize("options", [{}, {"layout": "wide"}, {"compact": True}])
def test_summary_states_the_distance_that_a_protocol_substitutes(
    tmp_path, protocol, expected, options
):
    run, path = score_with_protocol(tmp_path, protocol), tmp_path / "table.md"
    run.summary(metrics="hd95", out=path, **options)
    assert path.read_text().count(expected) == 1
    run.summary(metrics="dice", out=path, **options)
    assert expected not in path.read_text()


@pytest.mark.parametrize(
    ("protocol", "empty_reference", "expected"),
    [
        ("", None, "a correctly empty label counts as perfect"),
        ("", "skip", "the labels that each case's reference contains"),
        ('empty_reference_metrics = ["dice"]', None, "counts for Dice only"),
    ],
)
def test_pairing_note_follows_the_empty_reference_rule(
    tmp_path, protocol, empty_reference, expected
):
    results = score_with_protocol(tmp_path, protocol).results
    comparison = build_summary_output(results, baseline="ours", empty_reference=empty_reference)
    ranking = build_ranking_output(results, empty_reference=empty_reference)
    for table in (comparison.build_tables()[-1], ranking.build_tables()[0]):
        (note,) = (note for note in table.notes if "per-case ranks" in note)
        assert expected in note


def test_report_states_labels_failures_and_patients_as_they_are_counted(tmp_path):
    run = score_with_protocol(tmp_path, metrics="dice,volume_error_ml")
    meta = pd.DataFrame({"case": ["c0", "c1", "c2"], "patient": ["p", "p", "q"]})
    page = run.report(tmp_path / "r.html", worst=0, meta=meta, patient="patient").read_text()
    assert re.findall(r"(\d+) labels", page) == ["2", "2"]
    assert "were scored as empty masks for Volume error, and were assigned the worst" in page
    assert "The tests used each patient" in page


def test_report_marks_substituted_means_in_the_tests(tmp_path):
    run = score_with_protocol(tmp_path, "infinite_distance = 300")
    page = run.report(tmp_path / "r.html", worst=0).read_text()
    tests = page.partition("Tests over all labels")[2].partition("</section>")[0]
    # The overall means of both methods, then label 1 of `ours`, then label 2 of both.
    assert re.findall(r"(\d+)\.00†", tests) == ["100", "50", "100", "100", "100"]


def test_failure_with_an_equal_count_is_an_explained_regression(tmp_path):
    run = score_with_protocol(tmp_path, metrics="lesion_fp")
    output = build_summary_output(run.results, baseline="baseline", per_case=True)
    first = output.frame.iloc[0]
    assert (first.status, first.difference, first.regression) == ("missing", 0, float("inf"))
    assert "would not show the failure" in output.build_tables()[0].notes[1]
