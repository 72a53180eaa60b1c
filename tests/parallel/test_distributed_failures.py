"""Clusters without workers, with retiring workers, or without the client's files."""

import threading
from contextlib import nullcontext

import dask.config
import numpy as np
import pytest
from distributed import Client, LocalCluster

import fastseg
from bench.workloads import wait_until
from fastseg.cohort.execution import loop
from fastseg.errors import ExecutionError, InputError
from fastseg.parallel import distributed, shared_paths
from fastseg.parallel.distributed import Connection, DistributedScheduler
from fastseg.parallel.schedulers import WalltimeExceededError

RELEASE_TASK = threading.Event()


@pytest.fixture
def client():
    """The workers are threads of this process, so that they share its monkeypatches."""
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    with (
        LocalCluster(n_workers=0, threads_per_worker=1, processes=False, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def sides(tmp_path):
    for side in ("gt", "ours"):
        (tmp_path / side).mkdir()
        for case in "ab":
            np.save(tmp_path / side / f"{case}.npy", np.ones((4, 4, 4), np.uint8))
    return tmp_path / "gt", tmp_path / "ours"


def block_until_released(_):
    RELEASE_TASK.wait(30)


def test_adaptive_cluster_without_workers_scales_up(client, sides):
    client.cluster.adapt(minimum=0, maximum=1, interval="50ms", wait_count=100)
    with dask.config.set({"distributed.scheduler.no-workers-timeout": "60s"}):
        run = fastseg.score_cohort(*sides, metrics="dice", client=client)
    assert run.scores["dice"].tolist() == [1, 1]


def test_wait_for_workers_times_out(client):
    with (
        dask.config.set({"distributed.scheduler.no-workers-timeout": "200ms"}),
        pytest.raises(ExecutionError, match="has had no worker"),
    ):
        DistributedScheduler(client).start(int)


def test_task_that_outlives_its_worker_is_not_repeated(client, monkeypatch):
    monkeypatch.setattr(distributed, "_WORKER_CHECK_SECONDS", 0.02)
    client.cluster.scale(1)
    scheduler = DistributedScheduler(lambda: nullcontext(Connection(client, None, 0.1)))
    scheduler.start(int)
    find_expired_tasks = distributed._InterruptionMonitor.find_expired_tasks

    def retire_busy_worker(monitor):
        expired_keys = find_expired_tasks(monitor)
        for address, tasks in monitor._seconds_by_worker.items():
            if max(tasks.values(), default=0) > 0.1:
                client.retire_workers([address], close_workers=False)
                RELEASE_TASK.set()
                wait_until(lambda: not client.nthreads(), 30)
        return expired_keys

    monkeypatch.setattr(distributed._InterruptionMonitor, "find_expired_tasks", retire_busy_worker)
    with (
        dask.config.set({"distributed.scheduler.no-workers-timeout": "1s"}),
        pytest.raises(WalltimeExceededError),
    ):
        scheduler.run_isolated_task(block_until_released, None)


def test_input_that_only_the_client_can_read_gets_no_score(client, sides, monkeypatch):
    client.cluster.scale(1)
    monkeypatch.setattr(shared_paths, "is_readable", lambda path: "ours/b" not in path)
    with pytest.raises(ExecutionError, match=r"host .* cannot read .*ours/b\.npy"):
        fastseg.score_cohort(*sides, metrics="dice", client=client)


def test_retry_on_a_worker_that_lacks_the_input_gets_no_score(client, sides, monkeypatch):
    def is_readable(path):
        return "ours/b" not in path or threading.current_thread() is threading.main_thread()

    client.cluster.scale(1)
    monkeypatch.setattr(shared_paths, "is_readable", is_readable)
    monkeypatch.setattr(loop._CaseLoop, "_receive_batch", lambda x, y, _: x._lost_cases.extend(y))
    with pytest.raises(ExecutionError, match=r"host .* cannot read .*ours/b\.npy"):
        fastseg.score_cohort(*sides, metrics="dice", client=client)


def test_block_error_that_only_a_worker_raises_is_an_execution_error(client):
    def read_block(_):
        if threading.current_thread() is not threading.main_thread():
            raise InputError("/data/a.zarr", "chunk 0 was listed, but is missing", "Copy it")

    client.cluster.scale(1)
    with pytest.raises(ExecutionError, match=r"cannot read /data/a\.zarr"):
        DistributedScheduler(client).map_tasks(read_block, [0])


def recurse_without_end(depth):
    return recurse_without_end(depth + 1)


def test_recursion_error_reaches_the_client(client):
    client.cluster.scale(1)
    with pytest.raises(RecursionError):
        DistributedScheduler(client).run_isolated_task(recurse_without_end, 0)


def test_convert_runs_on_a_client(client, sides, tmp_path):
    client.cluster.scale(1)
    written = fastseg.convert(sides[0], tmp_path / "stores", client=client).written
    assert [fastseg.dice(store, sides[1] / "a.npy") for store in written] == [1, 1]
    assert any(client.cluster.scheduler.transition_log)
