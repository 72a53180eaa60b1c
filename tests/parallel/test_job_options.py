"""jobqueue.yaml keeps the batch system's meaning, and options override it."""

import shlex
from pathlib import Path

import dask.config
import dask_jobqueue
import pytest

from fastseg.errors import FastsegError
from fastseg.parallel.job_options import JobOptions


def build_job_script(directory, system, config, **options):
    jobs = JobOptions(system, **options)
    with dask.config.set({f"jobqueue.{system}.{key}": value for key, value in config.items()}):
        arguments = jobs.build_options(directory)
        del arguments["scheduler_options"]
        with dask.config.set(jobs.build_config_overrides()):
            job_class = getattr(dask_jobqueue, f"{system.upper()}Cluster").job_cls
            return job_class("tls://127.0.0.1:1", **arguments).job_script()


@pytest.mark.parametrize(
    ("system", "walltime", "expected"),
    [
        ("slurm", "30:00", "00:30:00"),
        ("slurm", "90", "01:30:00"),
        ("slurm", 90, "01:30:00"),
        ("slurm", "2-0", "48:00:00"),
        ("slurm", "1-2:30", "26:30:00"),
        ("slurm", "1-02:03:00", "26:03:00"),
        ("pbs", "30:00", "00:30:00"),
        ("pbs", "7200", "02:00:00"),
        ("lsf", "30:00", "30:00"),
        ("lsf", "90", "01:30"),
        ("sge", "7200", "02:00:00"),
        ("sge", "1:30:00", "01:30:00"),
    ],
)
def test_configured_walltime_uses_native_syntax(system, walltime, expected):
    with dask.config.set({f"jobqueue.{system}.walltime": walltime}):
        assert JobOptions(system).build_options(Path())["walltime"] == expected
        overridden = JobOptions(system, walltime="03:00").build_options(Path())
        assert overridden["walltime"].startswith("03:00")


@pytest.mark.parametrize("walltime", ["UNLIMITED", "00:30", "1h"])
def test_unusable_configured_walltime_is_rejected(walltime):
    with (
        dask.config.set({"jobqueue.slurm.walltime": walltime}),
        pytest.raises(FastsegError, match=r"jobqueue\.yaml"),
    ):
        JobOptions("slurm").build_options(Path())


def test_python_may_be_a_command_or_a_path_with_spaces(tmp_path):
    script = build_job_script(tmp_path, "slurm", {"python": "apptainer exec a.sif python"})
    assert "\napptainer exec a.sif python -m " in script
    (python := tmp_path / "my python").touch()
    script = build_job_script(tmp_path, "slurm", {"python": str(python)})
    assert shlex.split(script.splitlines()[-1])[0] == str(python)


@pytest.mark.parametrize(
    ("system", "config", "expected"),
    [
        ("slurm", {"job-cpu": 1, "job-mem": "2G"}, ["--cpus-per-task=8", "--mem=32G"]),
        (
            "lsf",
            {"ncpus": 1, "mem": 10**9, "lsf-units": "gb", "use-stdin": False},
            ["-n 8", "-M 35"],
        ),
        ("pbs", {"resource-spec": "select=1:ncpus=1:mem=2GB:x=1"}, ["ncpus=8:mem=32768mb:x=1"]),
    ],
)
def test_options_override_configured_header(tmp_path, system, config, expected):
    script = build_job_script(tmp_path, system, config, cores=8, memory="32GiB")
    assert all(text in script for text in [*expected, "--nthreads 8", "--memory-limit 32.00GiB"])


def test_configured_header_sizes_the_worker_without_options(tmp_path):
    script = build_job_script(tmp_path, "slurm", {"job-cpu": 3, "job-mem": "1024"})
    for text in ("--cpus-per-task=3", "--mem=1024", "--nthreads 3", "--memory-limit 1.00GiB"):
        assert text in script


def test_deprecated_keys_are_kept(tmp_path):
    config = {
        "env-extra": ["module load x"],
        "job-extra": ["--qos=a"],
        "extra": ["--resources=A=1"],
    }
    script = build_job_script(tmp_path, "slurm", config, directives=("--nice",))
    for text in ("module load x", "#SBATCH --qos=a", "#SBATCH --nice", "--resources=A=1"):
        assert script.count(text) == 1
