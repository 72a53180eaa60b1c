"""10,000 small cases in one run, here and on a Dask cluster: python -m bench.many_cases"""

import os
import pickle
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import psutil
from distributed import Client

from bench.memory import FASTSEG, run_process
from bench.saving import Figure, format_number, format_table, save_section
from bench.workloads import list_process_tree, start_dask_processes, write_small_cohort
from fastseg.api.cohort import score_with_scheduler
from fastseg.api.run import open_run
from fastseg.cohort.discovery.pairing import pair_files
from fastseg.engine.case import score_case
from fastseg.parallel.distributed import DistributedScheduler
from fastseg.parallel.resources import Resources
from fastseg.settings.model import Settings
from fastseg.storage.tables import write_table

_SAMPLE_SECONDS = 0.25


class CountingScheduler(DistributedScheduler):
    """Counts the tasks, and the bytes that travel with them."""

    task_count = sent_bytes = received_bytes = 0

    def run_tasks(
        self, function: Any, items: Iterable[Any], on_result: Callable[..., None]
    ) -> None:
        def record_traffic(item: Any, result: Any) -> None:
            if isinstance(item, list):  # a batch of cases
                self.task_count += 1
                self.sent_bytes += len(pickle.dumps(partial(function, item)))
                self.received_bytes += len(pickle.dumps(result))
            on_result(item, result)

        super().run_tasks(function, items, record_traffic)


class TimedRun(NamedTuple):
    name: str
    worker_count: int
    seconds: float
    worker_mb: list[float]  # of the largest worker, a fifth of the way through and at the end


def time_run(
    name: str, worker_count: int, run: Callable[[], object], list_workers: Callable[[], list[Any]]
) -> TimedRun:
    """Call `run` on a thread, and sample the workers' memory meanwhile."""
    start_time, samples = time.perf_counter(), []
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run)
        while wait([future], _SAMPLE_SECONDS).not_done:
            with suppress(psutil.NoSuchProcess, ValueError):
                workers = list_workers()
                largest = max(worker.memory_info().rss for worker in workers)
                samples.append((sum(worker.cpu_times().user for worker in workers), largest / 1e6))
        future.result()
    seconds = time.perf_counter() - start_time
    if not samples:  # a small cohort is scored on threads, without worker processes
        return TimedRun(name, worker_count, seconds, [])
    first, last = samples[0][0], max(samples)[0]
    early = max(mb for cpu, mb in samples if cpu <= first + (last - first) / 5)
    return TimedRun(name, worker_count, seconds, [early, max(mb for _, mb in samples)])


def time_local_run(sides: list[Path], worker_count: int) -> TimedRun:
    def list_workers() -> list[psutil.Process]:
        return [
            x
            for x in list_process_tree(os.getpid())
            if any("popen_loky" in word for word in x.cmdline())
        ]

    out = sides[0].with_name(f"local{worker_count}")
    run = partial(run_process, [*FASTSEG, "score", *sides, "--out", out, "--workers", worker_count])
    return time_run(f"`--workers {worker_count}`", worker_count, run, list_workers)


def time_cluster_run(sides: list[Path], worker_count: int, case_count: int) -> tuple[TimedRun, str]:
    """This process is the client. Also return a description of what limits a larger cluster."""
    directory = sides[0].with_name(f"dask{worker_count}")
    with start_dask_processes(directory, worker_count) as dask, Client(dask.address) as client:
        workers = list(map(psutil.Process, client.run(os.getpid).values()))
        counter, pids = CountingScheduler(client), [None, dask.started[0].pid]
        run = partial(score_with_scheduler, counter, *sides, directory / "run", False, {})
        before = np.array(list(map(get_cpu_seconds, pids)))
        name = f"`client=`, {worker_count} `dask worker`"
        timed_run = time_run(name, worker_count, run, lambda: workers)
        client_ms, scheduler_ms = 1000 * (list(map(get_cpu_seconds, pids)) - before)
    case_ms, task_ms = client_ms / case_count, scheduler_ms / counter.task_count
    return timed_run, (
        f"On the cluster, the {case_count:,} cases made {counter.task_count} tasks. A case sent"
        f" {counter.sent_bytes / case_count:.0f} bytes to a worker, and"
        f" {counter.received_bytes / case_count:.0f} came back. The client used"
        f" {format_number(case_ms)} ms of CPU time per case, from pairing to the last table, and"
        f" the scheduler {format_number(task_ms)} ms per task, idle time included. 100 nodes of 32"
        f" cores are kept busy by cases of at least {format_number(3.2 * max(case_ms, task_ms))} s."
    )


def time_scoring_alone(sides: list[Path]) -> float:
    """Return the seconds per case of a plain loop, which keeps nothing."""
    cases, settings, resources = pair_files(*sides).cases[:1000], Settings(), Resources(1 << 30)
    score_case(cases[0].reference, cases[0].predictions, settings, resources)
    start_time = time.perf_counter()
    for case in cases:
        score_case(case.reference, case.predictions, settings, resources)
    return (time.perf_counter() - start_time) / len(cases)


def time_summary(directory: Path) -> float:
    run = open_run(directory)
    run.summary(metrics="dice")  # imports
    start_time = time.perf_counter()
    write_table(run.summary(), directory / "summary.csv")
    return time.perf_counter() - start_time


def get_cpu_seconds(pid: int | None = None) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


@click.command(help=__doc__)
@click.option("--cases", "case_count", default=10_000, show_default=True)
@click.option("--smoke", is_flag=True, help="A few cases.")
def main(case_count: int, smoke: bool) -> None:
    case_count = 200 if smoke else case_count
    with tempfile.TemporaryDirectory() as scratch:
        sides = write_small_cohort(Path(scratch), case_count)
        case_ms = 1000 * time_scoring_alone(sides)
        runs = [time_local_run(sides, count) for count in (1, 2)]
        summary_percent = 100 * time_summary(Path(scratch, "local2")) / runs[1].seconds
        cluster_runs, texts = zip(
            *(time_cluster_run(sides, count, case_count) for count in (1, 2)), strict=True
        )
    runs += cluster_runs
    overheads = [1000 * run.seconds * run.worker_count / case_count - case_ms for run in runs]
    rows = [
        [
            run.name,
            format_number(run.seconds),
            f"{overhead:.2f}",
            " to ".join(map(format_number, run.worker_mb)) or "–",
        ]
        for run, overhead in zip(runs, overheads, strict=True)
    ]
    headings = ["Run", "Seconds", "Overhead, ms per case", "A worker's MB, from a fifth to the end"]
    text = (
        f"{case_count:,} `.nii.gz` pairs of 32³ voxels and 3 labels, with the default metrics. A"
        " local run is timed from the start of its process to its exit. Scoring alone takes"
        f" {format_number(case_ms)} ms per case in a plain loop; the overhead is all other time of"
        " the workers' cores, start-up and the tables included. The cluster's scheduler and client"
        " share the workers' machine."
    )
    growth = max(run.worker_mb[1] / run.worker_mb[0] for run in runs if run.worker_mb)
    local, remote = (runs[index].seconds / runs[index + 1].seconds for index in (0, 2))
    job, overhead = f"{case_count:,} small cases", max(overheads)
    figures = [
        Figure(f"{job}: overhead", "5 ms per case", f"{overhead:.2f} ms", overhead <= 5),
        Figure(f"{job}: a worker's memory", "flat", f"{growth:.2f}x", growth <= 1.1),
        Figure(f"{job}: two workers", "1.7x", f"{local:.2f}x", local >= 1.7),
        Figure(f"{job}: two `dask worker`s", "1.7x", f"{remote:.2f}x", remote >= 1.7),
        Figure(f"{job}: the summary", "under 5%", f"{summary_percent:.1f}%", summary_percent < 5),
    ]
    parts = text, format_table(headings, rows), texts[-1]
    save_section("Many small cases", "\n\n".join(parts), figures)


if __name__ == "__main__":
    main()
