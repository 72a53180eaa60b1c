"""What limits a teravoxel Zarr pair on 100 nodes: python -m bench.teravoxel

The client's code runs on stores of the full size. Of each round of tasks only a sample runs, and
its results stand in for the others. The time on a cluster is then simulated from these CPU times.
"""

import heapq
import itertools
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import zarr
from distributed import Client
from zarr.codecs import Crc32cCodec, ZstdCodec

from bench.many_cases import get_cpu_seconds
from bench.saving import Figure, format_number, format_table, save_section
from bench.workloads import DaskProcesses, start_dask_processes
from fastseg.cohort.discovery.pairing import Case
from fastseg.cohort.execution.loop import CaseExecutor
from fastseg.cohort.execution.tasks import score_case_isolating_errors
from fastseg.engine.block_planning import plan_tasks
from fastseg.engine.case import warm_up
from fastseg.parallel.distributed import DistributedScheduler
from fastseg.parallel.resources import Resources
from fastseg.settings.builder import make_settings
from fastseg.volumes.zarr.shards import ShardWriter

_SETTINGS = make_settings(spacing=1, metrics="dice,hd95,assd,nsd@2")
_CHUNK_SIZE, _CHUNKS_PER_PERIOD, _CELLS_PER_PERIOD = 64, 5, 8  # 16,800 cells in 1024³
_PERIODS_PER_SHARD = 3  # 3,375 chunks; `fastseg convert` writes up to 4,096
_CORES_PER_NODE, _THREADS_PER_WORKER = 32, 8
_MEMORY_BYTES = 1 << 30
_MARGIN_VOXELS = 27  # that are read around each block
_ECHO_WORKER_COUNT, _ECHO_ROUND_COUNT = 100, 10
_GIL_SHARE = 0.05  # of a block's time, as sampled by `py-spy record --gil`


class Round(NamedTuple):
    """One call of `map_tasks`."""

    task_seconds: list[float]  # from the start of each task to its end
    work_seconds: float  # of all threads
    thread_count: int  # of each task
    item: Any  # of one task, like the next
    result: Any
    save_seconds: float = 0  # of the client, for each task


def make_cell_period(is_prediction: bool) -> np.ndarray:
    """A periodic form of the touching cells of `bench.any_content`, whose ids alternate."""
    size = _CHUNK_SIZE * _CHUNKS_PER_PERIOD
    positions = np.arange(size)
    phases, ids = 2 * np.pi * positions / size, np.ones((size,) * 3, np.uint16)
    warp = 6 * np.sin(3 * phases) + is_prediction * (1 + 2 * np.sin(7 * phases))
    cells = (positions[:, None] + warp) * _CELLS_PER_PERIOD // size % 2
    for axis in range(3):
        indices = cells.astype(np.uint16)[..., None] * 2**axis
        ids += np.moveaxis(indices, (0, 1), (axis, (axis - 1) % 3))
    return ids


def write_periodic_store(path: Path, side: int, period: np.ndarray) -> str:
    """Repeat `period` with links. Only the middle layer of chunks has all its own entries."""
    chunks, count = (_CHUNK_SIZE,) * 3, side // _CHUNK_SIZE
    tile = path.with_suffix(".tile")
    zarr.create_array(tile, data=period, chunks=chunks)
    zarr.create_array(path, shape=(side,) * 3, chunks=chunks, dtype=period.dtype)
    rows: dict[str, str] = {}
    for z, y in itertools.product(range(count), repeat=2):
        row, source = f"{path}/c/{z}/{y}", f"{z % _CHUNKS_PER_PERIOD}/{y % _CHUNKS_PER_PERIOD}"
        os.makedirs(os.path.dirname(row), exist_ok=True)
        if rows.setdefault(source, row) != row and z != _get_middle_index(count):
            os.symlink(rows[source], row)
            continue
        os.mkdir(row)
        for x in range(count):
            os.link(f"{tile}/c/{source}/{x % _CHUNKS_PER_PERIOD}", f"{row}/{x}")
    return str(path)


def write_sharded_store(path: Path, side: int, period: np.ndarray) -> str:
    """Repeat one shard with links."""
    chunks, count = (_CHUNK_SIZE,) * 3, _CHUNKS_PER_PERIOD * _PERIODS_PER_SHARD
    zarr.create_array(
        path,
        shape=(side,) * 3,
        chunks=chunks,
        shards=(count * _CHUNK_SIZE,) * 3,
        dtype=period.dtype,
        compressors=[ZstdCodec(), Crc32cCodec()],
        chunk_key_encoding={"name": "default", "separator": "."},
    )
    writer = ShardWriter(path, (count,) * 3, zstd_level=0)
    for index in np.ndindex(count, count, count):
        low = np.mod(index, _CHUNKS_PER_PERIOD) * _CHUNK_SIZE
        writer.write_chunk(index, period[tuple(map(slice, low, low + _CHUNK_SIZE))])
    writer.write_indices()
    for z, y, x in list(np.ndindex((-(-side // _CHUNK_SIZE // count),) * 3))[1:]:
        os.link(path / "c.0.0.0", path / f"c.{z}.{y}.{x}")
    return str(path)


def _get_middle_index(count: int) -> int:
    return sorted(range(count), key=str)[count // 2]


class SampledTasks:
    """Stands in for `map_tasks`, and records each round."""

    def __init__(self) -> None:
        self.rounds: list[Round] = []
        self.excluded_seconds = 0.0  # of this process, which the rounds account for

    def map_directories(self, function: Any, items: Sequence[Any]) -> list[Any]:
        count, item = len(items), items[len(items) // 2]
        result, seconds = _time_call(function, item)
        self.excluded_seconds += seconds
        self.rounds.append(Round([seconds] * count, seconds * count, 1, item, result))
        return [result] * count

    def map_blocks(self, function: Any, items: Sequence[Any], on_result: Any) -> list[Any]:
        # A cell that the volume's faces cut off on one side only would need a second pass.
        start_time, thread_count = time.process_time(), function.args[1]
        pair, corners = items[0][0], np.concatenate([cores for _, cores in items])
        side, count = pair.context.grid.shape[0], len(items[0][1])
        interior = corners[((corners[:, 0] > 0) & (corners[:, 1] < side)).all(axis=1)]
        sampled = interior[:: len(interior) // count][:count]  # as many as a task has
        serial = partial(function.func, function.args[0], 1, *function.args[2:])
        serial((pair, sampled[:1]))  # loads or compiles the kernels
        outcome, seconds = _time_call(serial, (pair, sampled))
        assert not outcome.pending, "a block exceeds its memory budget"
        rate = seconds / _count_padded_voxels(sampled).sum()
        block_seconds = [rate * _count_padded_voxels(cores) for _, cores in items]
        slowdown = compute_lock_slowdown(thread_count)
        task_seconds = [simulate_queue(x, 0, thread_count) * slowdown for x in block_seconds]
        # Copies, because pickle would send an array only once.
        outcomes = [pickle.loads(pickle.dumps(outcome)) for _ in items]
        results, save_seconds = _time_call(list, map(on_result, itertools.count(), outcomes))
        # Without the margins of blocks that were halved only for the sake of many cores.
        serial_corners = np.concatenate(plan_tasks(pair, Resources(_MEMORY_BYTES)).tasks)
        work_seconds = rate * _count_padded_voxels(serial_corners).sum()
        self.rounds.append(
            Round(
                task_seconds,
                work_seconds,
                thread_count,
                items[0],
                outcome,
                save_seconds / len(items),
            )
        )
        self.excluded_seconds += time.process_time() - start_time
        return results


def _time_call(function: Callable[[Any], Any], item: Any) -> tuple[Any, float]:
    start_time = time.process_time()
    return function(item), time.process_time() - start_time


def _count_padded_voxels(corners: np.ndarray) -> np.ndarray:
    return (corners[:, 1] - corners[:, 0] + 2 * _MARGIN_VOXELS).prod(axis=1)


def compute_lock_slowdown(thread_count: int) -> float:
    """Return the time that waiting for the GIL adds, by mean value analysis of a closed queue."""
    queue_length = 0.0
    for count in range(1, thread_count + 1):
        locked = _GIL_SHARE * (1 + queue_length)
        queue_length = count * locked / (1 - _GIL_SHARE + locked)
    return 1 - _GIL_SHARE + locked


def run_client(paths: list[str], directory: Path, core_count: int) -> tuple[list[Round], float]:
    """Return the rounds of `fastseg score --out` on this pair, and the client's CPU seconds."""
    tasks = SampledTasks()
    resources = Resources(
        _MEMORY_BYTES,
        map_tasks=tasks.map_blocks,
        workers=core_count,
        threads_per_worker=_THREADS_PER_WORKER,
    )
    executor = CaseExecutor(lambda function: function(resources), tasks.map_directories)
    start_time, case = time.process_time(), Case("a", paths[0], {"method": paths[1]})
    result = score_case_isolating_errors(_SETTINGS, directory, case, executor)
    assert not result.is_failed, result
    return tasks.rounds, time.process_time() - start_time - tasks.excluded_seconds


def _load_result(path: Path, _item: Any) -> Any:
    return pickle.loads(path.read_bytes())


def start_workers(dask: DaskProcesses, client: Client, count: int) -> None:
    """They share one process, since only the scheduler's and the client's times are measured."""
    options = {
        "nthreads": _THREADS_PER_WORKER,
        "memory_limit": 0,
        "local_directory": str(dask.file.parent),
    }
    options |= {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    spec = {number: {"cls": "distributed.Worker", "opts": options} for number in range(count)}
    command = [sys.executable, "-m", "dask", "spec", dask.address, "--spec", json.dumps(spec)]
    dask.started.append(subprocess.Popen(command, stderr=subprocess.DEVNULL))
    client.wait_for_workers(count, timeout=120)


def measure_dispatch(client: Client, scheduler_pid: int, path: Path, tasks: Round) -> float:
    """Return the CPU seconds per task of the client or the scheduler, whichever is slower."""
    path.write_bytes(pickle.dumps(tasks.result))
    scheduler, pids = DistributedScheduler(client), [None, scheduler_pid]
    items = [tasks.item] * len(client.nthreads())  # one for each worker
    scheduler.get_block_resources()
    scheduler.map_tasks(partial(_load_result, path), items)  # imports and connects
    before = np.array(list(map(get_cpu_seconds, pids)))
    for _ in range(_ECHO_ROUND_COUNT):
        scheduler.map_tasks(partial(_load_result, path), items)
    seconds = list(map(get_cpu_seconds, pids)) - before
    client_seconds, scheduler_seconds = seconds / len(items) / _ECHO_ROUND_COUNT
    return max(client_seconds + tasks.save_seconds, scheduler_seconds)


def simulate_queue(
    task_seconds: Sequence[float], dispatch_seconds: float, slot_count: int
) -> float:
    """Return the seconds for all tasks, if each starts once it is dispatched and a slot is free."""
    end_times = [0.0] * slot_count
    for number, seconds in enumerate(task_seconds, 1):
        heapq.heapreplace(end_times, max(end_times[0], number * dispatch_seconds) + seconds)
    return max(end_times)


@click.command(help=__doc__)
@click.option("--side", default=10_048, show_default=True, help="A multiple of 64 voxels.")
@click.option("--nodes", "node_counts", default=[1, 10, 100], multiple=True, show_default=True)
@click.option("--smoke", is_flag=True, help="The smallest pair that is treated like a huge one.")
def main(side: int, node_counts: list[int], smoke: bool) -> None:
    side, node_counts = (3328, [1]) if smoke else (side, node_counts)
    warm_up(_SETTINGS)
    columns, figures = {}, []
    with (
        tempfile.TemporaryDirectory() as scratch,
        start_dask_processes(Path(scratch, "dask"), 0) as dask,
        Client(dask.address) as client,
    ):
        start_workers(dask, client, 2 if smoke else _ECHO_WORKER_COUNT)
        measure = partial(measure_dispatch, client, dask.started[0].pid, Path(scratch, "result"))
        stores = {
            layout: [
                write_store(
                    Path(scratch, f"{layout}-{name}.zarr"), side, make_cell_period(is_second)
                )
                for is_second, name in enumerate(["reference", "prediction"])
            ]
            for layout, write_store in (
                ("unsharded", write_periodic_store),
                ("sharded", write_sharded_store),
            )
        }
        for layout, node_count in [
            ("unsharded", node_counts[-1]),
            *(("sharded", x) for x in node_counts),
        ]:
            core_count = node_count * _CORES_PER_NODE
            rounds, client_seconds = run_client(stores[layout], Path(scratch), core_count)
            seconds = [
                simulate_queue(x.task_seconds, measure(x), core_count // x.thread_count)
                for x in rounds
            ]
            counts = np.array([len(each.task_seconds) for each in rounds])
            sizes = [[len(pickle.dumps(x)) for x in (each.item, each.result)] for each in rounds]
            sent_mb, returned_mb = counts @ sizes / 1e6
            work_by_round = [each.work_seconds for each in rounds]
            work, index = sum(work_by_round), np.argmax(work_by_round)
            total = client_seconds + sum(seconds)
            efficiency = 100 * (work + client_seconds) / core_count / total
            columns[f"{node_count} x {_CORES_PER_NODE} cores, {layout}"] = {
                "Block tasks": counts[index],
                "Directory tasks": counts.sum() - counts[index],
                "Sent, MB": sent_mb,
                "Returned, MB": returned_mb,
                "Workers, CPU s": work,
                "Checking the files on the workers, s": sum(seconds) - seconds[index],
                "Scoring the blocks, with their dispatch, s": seconds[index],
                "Client alone: planning, merging and other checks, s": client_seconds,
                "Total, s": total,
                "Efficiency, %": efficiency,
            }
            if node_count == node_counts[-1]:
                job = f"{side:,}³ voxels, {layout}, on {core_count:,} cores, simulated"
                figures.append(Figure(job, "90%", f"{efficiency:.0f}%", efficiency >= 90))
    rows = [
        [name, *(format_number(column[name]) for column in columns.values())]
        for name in next(iter(columns.values()))
    ]
    text = (
        f"Two stores of {side:,}³ voxels in {_CHUNK_SIZE}³ chunks are filled with touching cells of"
        " 8 ids. An unsharded store has one file per chunk. The metrics are Dice, HD95, ASSD and"
        f" NSD. Each worker has {_THREADS_PER_WORKER} threads. The times are simulated from CPU"
        " times, for a network and a file system without delay."
    )
    table = format_table(["Quantity", *columns], rows)
    save_section("A teravoxel pair", f"{text}\n\n{table}", figures)


if __name__ == "__main__":
    main()
