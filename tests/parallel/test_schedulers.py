import os
import subprocess
import sys
import threading
from functools import partial

import pytest
from distributed import Client

from bench.workloads import start_dask_processes
from fastseg.errors import FastsegError, InputError
from fastseg.parallel import schedulers
from fastseg.parallel.distributed import DistributedScheduler, connect_client
from fastseg.parallel.processes import ProcessScheduler
from fastseg.parallel.schedulers import SchedulerLostError, ThreadScheduler


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    options = "--no-nanny", "--memory-limit", "1GB"
    with start_dask_processes(tmp_path_factory.mktemp("dask"), 1, *options) as processes:
        yield processes


@pytest.fixture(params=["one", "threads", "processes", "cluster"])
def scheduler(request):
    if request.param == "cluster":
        instance = DistributedScheduler(
            partial(connect_client, request.getfixturevalue("cluster").address)
        )
    else:
        instance = ThreadScheduler(1 if request.param == "one" else 2)
        instance = ProcessScheduler(instance) if request.param == "processes" else instance
    with instance:
        instance.start(lambda: None)
        if request.param == "processes":
            instance.start_processes(lambda: None, wait=True)
        yield instance


def test_map_tasks_preserves_order_and_does_not_interpret_items(scheduler):
    items = [(len, "task"), ("task", 0), *range(140)]
    progress_calls = []
    scheduler.on_progress = lambda *counts: progress_calls.append(counts)
    assert scheduler.get_block_resources().map_tasks(lambda item: [item], items) == [
        [item] for item in items
    ]
    assert progress_calls[-1] == (142, 142)
    assert scheduler.map_tasks(abs, []) == []


def test_task_input_error_propagates_to_caller(scheduler):
    def read(block):
        if block == 3:
            raise InputError("a.zarr", "chunk 3 is corrupt", "Copy it again")
        return block

    with pytest.raises(InputError) as raised:
        scheduler.map_tasks(read, range(8))
    assert (raised.value.file, raised.value.cause) == ("a.zarr", "chunk 3 is corrupt")
    assert scheduler.map_tasks(abs, [-1, -2, -3]) == [1, 2, 3]


def test_items_are_consumed_one_window_at_a_time(scheduler):
    consumed, lookahead_counts = [], []
    items = (consumed.append(item) or item for item in range(200))
    scheduler.run_tasks(
        abs, items, lambda *_: lookahead_counts.append(len(consumed) - len(lookahead_counts))
    )
    assert len(lookahead_counts) == 200
    assert max(lookahead_counts) <= 128


def test_threads_run_concurrently():
    barrier = threading.Barrier(2, timeout=30)
    assert sorted(ThreadScheduler(2).map_tasks(lambda _: barrier.wait(), range(2))) == [0, 1]


def test_single_task_does_not_import_dask():
    code = "from fastseg.parallel.schedulers import *; ThreadScheduler(2).map_tasks(abs, [1])"
    subprocess.run(
        [sys.executable, "-c", code + "; import sys; assert 'dask' not in sys.modules"], check=True
    )


def test_memory_and_cores_are_divided_among_tasks(monkeypatch):
    threads = ThreadScheduler(8, "800MB")
    assert (threads.get_case_resources(100).memory, threads.get_case_resources(100).threads) == (
        10**8,
        1,
    )
    assert (threads.get_case_resources(2).memory, threads.get_case_resources(2).threads) == (
        4 * 10**8,
        4,
    )
    assert (threads.get_block_resources().memory, threads.get_block_resources().workers) == (
        10**8,
        8,
    )
    monkeypatch.setattr(schedulers, "count_usable_cores", lambda: 256)
    blocks = ThreadScheduler().get_block_resources()
    assert blocks.memory >= 2**26
    assert blocks.memory * blocks.workers <= 2**30
    with pytest.raises(FastsegError, match="at least 1"):
        ThreadScheduler(0)


def test_distributed_task_memory_respects_worker_limit(cluster):
    with Client(cluster.address, set_as_default=False) as client:
        assert DistributedScheduler(client).get_block_resources().memory == 5 * 10**8
        assert DistributedScheduler(client, "100MB").get_case_resources(10).memory == 10**8
        assert DistributedScheduler(client, "9GB").get_case_resources(10).memory == 5 * 10**8


def test_workers_with_another_version_are_rejected(cluster, monkeypatch):
    monkeypatch.setattr("fastseg.parallel.distributed.__version__", "0.0.0")
    with (
        connect_client(str(cluster.file)) as (client, *_),
        pytest.raises(FastsegError, match="same environ"),
    ):
        DistributedScheduler(client).start(lambda: None)


def test_scheduler_disconnect_raises_scheduler_lost(tmp_path):
    with start_dask_processes(tmp_path, 0) as dask, Client(dask.address, timeout=2) as client:
        killer = threading.Timer(0.3, dask.started[0].kill)
        killer.start()
        with pytest.raises(SchedulerLostError):
            DistributedScheduler(client).map_tasks(abs, range(4))
        killer.join()
        with pytest.raises(SchedulerLostError):
            DistributedScheduler(client).map_tasks(abs, range(4))


def test_loss_of_last_worker_logs_warning(tmp_path, monkeypatch):
    def stop_waiting(note):
        raise FastsegError(note)

    monkeypatch.setattr("fastseg.parallel.distributed._WORKER_CHECK_SECONDS", 0.1)
    with start_dask_processes(tmp_path, 1, "--no-nanny") as dask, Client(dask.address) as client:
        remote = DistributedScheduler(client)
        remote.start(lambda: None)
        monkeypatch.setattr("fastseg.parallel.distributed._log.warning", stop_waiting)
        with pytest.raises(FastsegError, match="no worker left"):
            remote.map_tasks(os._exit, [1])


def test_missing_scheduler_file_is_rejected_without_waiting(tmp_path):
    with (
        pytest.raises(FastsegError, match="neither"),
        connect_client(str(tmp_path / "schedular.json")),
    ):
        pass


@pytest.mark.parametrize("uses_pools_first", [False, True])
def test_thread_can_run_tasks_after_main_thread_returns(uses_pools_first):
    program = f"""
import threading

def compute():
    from fastseg.parallel.schedulers import ThreadScheduler
    from fastseg.parallel.threads import map_in_threads
    return map_in_threads(abs, [-1, -2], 2) + ThreadScheduler(2).map_tasks(abs, [-3, -4])

if {uses_pools_first}:
    compute()
threading.Thread(target=lambda: (threading.main_thread().join(), print(compute()))).start()
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.stdout.strip() == "[1, 2, 3, 4]", process.stderr
