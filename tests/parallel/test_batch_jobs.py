"""Job scripts, and their submission to mock commands. scripts/slurm-check runs real ones."""

import os
import re
import signal
import subprocess
import sys

import dask.config
import dask_jobqueue  # noqa: F401  (its defaults must be there before a test changes one)
import pytest

from bench.workloads import list_listening_addresses, write_small_cohort
from fastseg.errors import FastsegError
from fastseg.parallel.batch_jobs import BatchJobs

PROGRAMS = ["sbatch", "scancel", "qsub", "qdel", "bsub", "bkill", "lsid"]


@pytest.fixture
def batch(tmp_path, monkeypatch):
    """Mock commands that log their arguments to `calls`, and print a job id."""
    for name in PROGRAMS:
        (tmp_path / name).write_text(
            f'#!/bin/sh\necho "{name} $1" >> {tmp_path}/calls\n'
            f'[ -f "$1" ] && cat "$1" >> {tmp_path}/calls\necho "77 9.1"\n'
        )
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    systems = ("slurm", "pbs", "lsf", "sge")
    directories = {
        f"jobqueue.{name}.shared-temp-directory": str(tmp_path / "shared") for name in systems
    }
    with dask.config.set(directories | {"jobqueue.lsf.use-stdin": False}):
        yield tmp_path


@pytest.mark.parametrize(
    ("system", "directives"),
    [
        ("slurm", ["-t 01:30:00", "-p short", "-A lab", "--cpus-per-task=3", "--mem=6G"]),
        ("pbs", ["walltime=01:30:00", "-q short", "-A lab", "ncpus=3"]),
        ("lsf", ["-W 01:30\n", "-q short", '-P "lab"', "-n 3"]),
        ("sge", ["h_rt=01:30:00", "-q short", "-P lab"]),
    ],
)
def test_jobs_use_tls_and_are_cancelled_on_exit(batch, system, directives):
    options = {"walltime": "1:30", "queue": "short", "account": "lab", "interface": "lo"}
    jobs = BatchJobs(system, 2, 3, **options, directives=("--extra",), prologue=("module load x",))
    before = set(list_listening_addresses(os.getpid()))
    with jobs.submit() as (client, *_):
        assert client.scheduler.address.startswith("tls://")
        assert {host for host, _ in set(list_listening_addresses(os.getpid())) - before} == {
            "127.0.0.1"
        }
        assert client.cluster.security.require_encryption
        calls = (batch / "calls").read_text()
        key = re.search(r"--tls-key (\S+)", calls)[1]
        assert os.stat(key).st_mode & 0o077 == os.stat(os.path.dirname(key)).st_mode & 0o077 == 0
    assert not os.path.exists(key)
    for text in [*directives, "--extra", "module load x", "--dashboard-address 127.0.0.1:0"]:
        assert calls.count(text) == 2, text
    lifetime, stagger = re.search(r"--lifetime (\d+)s --lifetime-stagger (\d+)s", calls).groups()
    assert 4000 < int(lifetime) + int(stagger) < 5400
    assert len(re.findall(r"^(scancel|qdel|bkill) 77", (batch / "calls").read_text(), re.M)) == 2


def test_submission_error_includes_batch_system_message(batch):
    (batch / "sbatch").write_text("#!/bin/sh\necho 'no such partition' >&2\nexit 1\n")
    raises = pytest.raises(FastsegError, match=r"submitted: no such partition$")
    with raises, BatchJobs("slurm", interface="lo").submit():
        pass


def test_sigint_cancels_jobs_and_exits_with_status_130(batch, monkeypatch):
    monkeypatch.setenv("DASK_JOBQUEUE__SLURM__SHARED_TEMP_DIRECTORY", str(batch / "shared"))
    command = [sys.executable, "-m", "fastseg", "score", *write_small_cohort(batch, 2, size=8)]
    command += ["--cluster", "slurm", "--interface", "lo", "--job-cores", "5"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "Waiting" in line)
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait(60)) == ("Interrupted.\n", 130)
    assert re.search("cpus-per-task=5.*scancel 77", (batch / "calls").read_text(), re.S)


@pytest.mark.parametrize("walltime", ["30", "0:00", "1h", "1:99"])
def test_invalid_walltime_is_rejected(batch, walltime):
    jobs = BatchJobs("slurm", walltime=walltime, interface="lo")
    with pytest.raises(FastsegError, match="HH:MM"), jobs.submit():
        pass
    assert not (batch / "shared").exists()


def test_missing_submit_command_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(FastsegError, match="needs qsub"), BatchJobs("pbs", interface="lo").submit():
        pass
