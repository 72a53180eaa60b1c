"""Cross-validation folds, and methods that predict only some cases."""

import pandas as pd
import pytest

import fastseg
from fastseg.cohort.discovery.pairing import pair_files
from tests.cohort.layouts import (
    get_values,
    run_command,
    save_cohort,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*Rows in Run.problems"),
    pytest.mark.usefixtures("working_directory"),
]


def test_folds_score_as_one_method_and_become_subgroups():
    save_cohort("gt", 0, "abcdefghij")
    save_cohort("flat", 100, "abcdefghij")
    for fold in range(5):
        save_cohort(f"T/fold_{fold}/validation", 100, "abcdefghij"[2 * fold : 2 * fold + 2])
    fastseg.score_cohort("gt", "nn=T/fold_{fold}/validation/{case}.nii.gz", metrics="dice", out="r")
    # The field of a retained method survives a command that adds another.
    flat = fastseg.score_cohort("gt", "flat", metrics="dice", out="r")
    run = fastseg.open_run("r")
    assert get_values(run, method="nn") == get_values(flat, method="flat")
    table = pd.DataFrame({"case": list("abcdefghij"), "fold": list("0011223344")})
    assert run.cases["fold"].tolist()[:10] == table["fold"].tolist()
    for option in ({"by": "fold"}, {"patient": "fold"}):
        pd.testing.assert_frame_equal(run.summary(**option), run.summary(meta=table, **option))
    with pytest.raises(fastseg.FastsegError, match="own columns are fold"):
        run.summary(by="site")


def test_a_case_in_two_folds_is_a_problem_whose_remedy_works():
    save_cohort("gt", 0)
    save_cohort("T/fold_0", 1)
    save_cohort("T/fold_all", 2)
    assert "fold_?/" in pair_files("gt", "T/fold_{fold}/{case}").problems[0].remedy
    assert not pair_files("gt", "T/fold_?/{case}").problems


@pytest.mark.parametrize("commands", [[["one", "two"]], [["one"], ["two"]]])
def test_skip_missing_keeps_a_case_that_any_method_has(commands):
    save_cohort("gt", 0, "abcd")
    save_cohort("one", 1, "ab")
    save_cohort("two", 1, "bc")
    for methods in commands:
        run = fastseg.score_cohort("gt", methods, metrics="dice", skip_missing=True, out="r")
    statuses = run.scores.groupby(["method", "case"])["status"].first()
    assert statuses.tolist() == ["ok", "ok", "missing", "missing", "ok", "ok"]
    assert "1 of 4 cases have no prediction" in run.results.record["notes"][0]
    result = run_command("check", "gt", "one", "--skip-missing")
    assert (result.exit_code, "2 of 4 cases" in result.output) == (0, True)
