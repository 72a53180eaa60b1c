"""Failed jobs, on mock SLURM commands. scripts/slurm-check runs the same scenarios on real ones."""

import os

import dask.config
import dask_jobqueue  # noqa: F401  (its defaults must be there before a test changes one)
import pytest

from bench.workloads import wait_until
from fastseg.errors import ExecutionError
from fastseg.parallel import job_supervisor
from fastseg.parallel.batch_jobs import BatchJobs
from fastseg.parallel.distributed import DistributedScheduler

JOBS = BatchJobs("slurm", interface="lo")


@pytest.fixture
def install_mocks(tmp_path, monkeypatch):
    """In the `sbatch` mock, $id counts the calls and $logs is the jobs' log directory."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(job_supervisor, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(job_supervisor, "_MIN_QUERY_SECONDS", 0.02)
    monkeypatch.setattr(job_supervisor, "_RESUBMISSION_DELAYS_SECONDS", (0.01, 0.01))

    def install(sbatch="true", squeue="true"):
        setup = f"cd {tmp_path}; echo >> calls; id=$(wc -l < calls); logs=$(echo shared/*)"
        scripts = {"sbatch": f"{setup}\n{sbatch}\necho $id", "squeue": squeue, "scancel": "true"}
        for name, script in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        return lambda: len((tmp_path / "calls").read_text())

    with dask.config.set({"jobqueue.slurm.shared-temp-directory": str(tmp_path / "shared")}):
        yield install


@pytest.mark.parametrize(
    ("mocks", "message", "submission_count"),
    [
        ({"sbatch": "echo bad module $id > $logs/fastseg-$id.err"}, "bad module 3", 3),
        ({}, "wrote no log", 3),
        ({"squeue": "seq -f '%g PartitionTimeLimit' 9"}, "reason PartitionTimeLimit", 3),
        ({"sbatch": "[ $id = 1 ] || { echo over quota >&2; exit 1; }"}, "row: over quota", 4),
    ],
)
def test_jobs_that_cannot_start_end_the_run(install_mocks, mocks, message, submission_count):
    count_submissions = install_mocks(**mocks)
    with pytest.raises(ExecutionError, match=message), DistributedScheduler(JOBS.submit) as remote:
        remote.start(int)
    assert count_submissions() == submission_count


def test_rejected_resubmission_is_retried_and_queued_job_is_kept(install_mocks, tmp_path):
    queries = tmp_path / "queries"
    count_submissions = install_mocks(
        "[ $id != 2 ] || exit 1", f"echo >> {queries}; echo 3 Priority"
    )
    with JOBS.submit() as connection:
        wait_until(lambda: queries.exists() and len(queries.read_text()) > 5, 30)
        assert (count_submissions(), connection.get_error()) == (3, None)


def test_failing_queue_query_does_not_count_as_ended_job(install_mocks, monkeypatch):
    monkeypatch.setattr(job_supervisor, "_QUERY_FAILURE_TIMEOUT_SECONDS", 0.3)
    count_submissions = install_mocks(squeue="echo controller is down >&2; exit 1")
    with (
        pytest.raises(ExecutionError, match="controller is down"),
        DistributedScheduler(JOBS.submit) as remote,
    ):
        remote.start(int)
    assert count_submissions() == 1
