import fastseg
from tests.helpers import invoke_cli


def test_demo_is_repeatable_and_covers_each_status(tmp_path):
    for _ in range(2):
        result = invoke_cli("demo", "--out", tmp_path / "my demo")
        assert (result.exit_code, "pancreas" in result.stdout) == (0, True)
    run = fastseg.open_run(tmp_path / "my demo")
    assert set(run.scores["status"]) == {"ok", "missed", "spurious", "absent"}
    assert run.rank()["method"].tolist() == ["ours", "baseline"]
    assert "<img" in (tmp_path / "my demo/report.html").read_text()


def test_demo_does_not_overwrite_existing_run(cohort):
    invoke_cli("score", *cohort.arguments)
    assert invoke_cli("demo", "--out", cohort.out).exit_code == 2
    assert cohort.read_scores() == cohort.expected_scores
    assert not (cohort.out / "demo-cohort").exists()
