"""`fastseg score` under signals, a full disk and killed workers."""

import os
import resource
import signal
from contextlib import suppress

import pandas as pd
import psutil
import pytest

from bench.workloads import (
    list_listening_addresses,
    list_process_tree,
    start_dask_processes,
    wait_until,
)
from tests.cli.cohort import CASES
from tests.cohort.faulty import marker
from tests.helpers import invoke_cli

PRELOAD = "--preload", "tests.cohort.faulty"


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_interrupted_run_resumes_to_identical_scores(cohort, signal_number):
    with cohort.start_blocked_run("--workers", "2") as (process, _, release):
        assert list_listening_addresses(process.pid) == []
        second = invoke_cli("score", *cohort.arguments)
        assert (second.exit_code, "in use" in second.stderr) == (2, True)
        workers = list_process_tree(process.pid)[1:]
        # A terminal and a batch system signal the whole group; the kernel kills one process.
        (os.kill if signal_number == signal.SIGKILL else os.killpg)(process.pid, signal_number)
        errors = process.communicate(timeout=60)[1]
        wait_until(lambda: all(map(has_exited, workers)), 30)
        release()
    assert "Traceback" not in errors
    if signal_number != signal.SIGKILL:
        assert (process.returncode, "the same command resumes" in errors) == (130, True)
    resumed = invoke_cli("score", *cohort.arguments)
    assert (resumed.exit_code, "Resuming" in resumed.stderr) == (0, True)
    assert cohort.read_scores() == cohort.expected_scores


def test_full_disk_is_reported_and_run_resumes(cohort):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))

    result = cohort.run(preexec_fn=limit_files)
    assert (result.returncode, "free space" in result.stderr) == (2, True)
    assert "Traceback" not in result.stderr
    assert not (cohort.out / "run.json").exists()
    assert "Resuming" in invoke_cli("score", *cohort.arguments).stderr
    assert cohort.read_scores() == cohort.expected_scores


def test_full_disk_at_last_table_preserves_results(cohort):
    cohort.out.mkdir()
    (cohort.out / ".confusion.csv.partial").symlink_to("/dev/full")
    result = invoke_cli("score", *cohort.arguments)
    assert (result.exit_code, "No space left" in result.stderr) == (2, True)
    assert not (cohort.out / "run.json").exists()
    assert f"{2 * CASES} of {2 * CASES}" in invoke_cli("score", *cohort.arguments).stderr
    assert cohort.read_scores() == cohort.expected_scores


def assert_only_killing_cases_fail(cohort, completed, failed_references=()):
    assert completed.returncode == 2, completed.stderr
    assert "base, case_5" in completed.stderr
    assert not (cohort.out / "run.json").exists()
    problems = pd.read_csv(cohort.out / "problems.csv", keep_default_na=False)
    failed_pairs = problems[["method", "case"]].to_numpy().tolist()
    assert failed_pairs == [["base", "case_5"], *(["", case] for case in failed_references)]
    assert problems["cause"].str.contains("killed its worker").all()
    saved_count = 2 * CASES - 1 - 2 * len(failed_references)
    assert f"{saved_count} of {2 * CASES}" in invoke_cli("score", *cohort.arguments).stderr
    assert cohort.read_scores() == cohort.expected_scores


def test_case_that_kills_local_worker_is_reported(cohort):
    marker(cohort.base / "case_5.nii.gz", "kill").touch()
    marker(cohort.gt / "case_9.nii.gz", "kill").touch()
    assert_only_killing_cases_fail(cohort, cohort.run("--workers", "2"), ["case_9"])


def test_killed_distributed_worker_does_not_change_scores(cohort, tmp_path):
    with (
        start_dask_processes(tmp_path / "dask", 2, *PRELOAD) as dask,
        cohort.start_blocked_run("--scheduler", str(dask.file)) as (process, worker, release),
    ):
        assert list_listening_addresses(process.pid) == []
        assert {
            host for process in dask.started for host, _ in list_listening_addresses(process.pid)
        } == {"127.0.0.1"}
        os.kill(worker, signal.SIGKILL)
        release()
        assert process.wait(120) == 0
    assert cohort.read_scores() == cohort.expected_scores


def test_case_that_kills_distributed_worker_is_reported(cohort, tmp_path, monkeypatch):
    # Failing at the first worker death is fastest, and most likely to affect other cases.
    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES", "0")
    marker(cohort.base / "case_5.nii.gz", "kill").touch()
    with start_dask_processes(tmp_path / "dask", 1, *PRELOAD) as dask:
        assert_only_killing_cases_fail(cohort, cohort.run("--scheduler", dask.address))
