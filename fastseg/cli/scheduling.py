"""The options that choose a command's workers: local cores, a Dask scheduler or batch jobs."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import click

from fastseg.cli.options import (
    combine_options,
    make_choice,
    make_grouped_option,
    make_memory_option,
    workers_option,
)
from fastseg.parallel.batch_jobs import SYSTEMS, BatchJobs

if TYPE_CHECKING:
    from fastseg.parallel.schedulers import Scheduler

_POSITIVE_INTEGER = click.IntRange(min=1)
_make_cluster_option = partial(make_grouped_option, "Clusters")

_job_options = combine_options(
    _make_cluster_option(
        "--jobs", type=_POSITIVE_INTEGER, metavar="N", help="Jobs to keep running.  [default: 1]"
    ),
    _make_cluster_option(
        "--job-cores", type=_POSITIVE_INTEGER, metavar="N", help="Cores of a job.  [default: 2]"
    ),
    _make_cluster_option(
        "--job-memory", metavar="SIZE", help="Memory of a job.  [default: 2GiB a core]"
    ),
    _make_cluster_option(
        "--walltime",
        metavar="HH:MM[:SS]",
        help="A job's time limit; one that reaches it is replaced.  [default: 00:30]",
    ),
    _make_cluster_option(
        "--queue", "--partition", metavar="NAME", help="The jobs' queue or partition."
    ),
    _make_cluster_option(
        "--account", metavar="NAME", help="The account or project to charge the jobs to."
    ),
    _make_cluster_option(
        "--interface", metavar="NAME", help="The nodes' network interface, such as ib0."
    ),
    _make_cluster_option(
        "--job-directive",
        multiple=True,
        metavar="TEXT",
        help="A further directive for the batch system, such as --qos=long. May be repeated.",
    ),
    _make_cluster_option(
        "--job-prologue",
        multiple=True,
        metavar="COMMAND",
        help="A shell command that each job runs first. May be repeated.",
    ),
)
# The field of `BatchJobs` that each job option sets.
_JOB_FIELDS = {
    **{name: name for name in ("jobs", "walltime", "queue", "account", "interface")},
    "job_cores": "cores",
    "job_memory": "memory",
    "job_directive": "directives",
    "job_prologue": "prologue",
}


scheduler_options = combine_options(
    workers_option,
    make_memory_option(
        "Working memory, such as 2GB: the total here, or each worker's on a cluster."
    ),
    _make_cluster_option(
        "--scheduler", metavar="ADDRESS|FILE", help="Use the workers of a running Dask scheduler."
    ),
    _make_cluster_option(
        "--cluster",
        type=make_choice(*SYSTEMS),
        help="Start workers as jobs of this batch system.",
    ),
    _job_options,
)


def create_scheduler(options: dict[str, Any]) -> Scheduler:
    """Create the scheduler, and remove its options from `options`."""
    workers, memory, address, system = map(
        options.pop, ("workers", "memory", "scheduler", "cluster")
    )
    job_options = {name: value for name in _JOB_FIELDS if (value := options.pop(name))}
    if job_options and not system:
        raise click.UsageError(f"--{next(iter(job_options)).replace('_', '-')} needs --cluster.")
    if sum(value is not None for value in (workers, address, system)) > 1:
        raise click.UsageError("Give only one of --workers, --scheduler and --cluster.")
    if address is None and system is None:
        from fastseg.parallel.schedulers import ThreadScheduler

        return ThreadScheduler(workers, memory)

    from fastseg.parallel.distributed import DistributedScheduler, connect_client

    if system:
        jobs = BatchJobs(
            system, **{_JOB_FIELDS[name]: value for name, value in job_options.items()}
        )
        return DistributedScheduler(jobs.submit, memory)
    return DistributedScheduler(partial(connect_client, address), memory)
