"""Tasks on dask.distributed, through a given client or a running scheduler's address."""

from __future__ import annotations

import itertools
import logging
import math
import operator
import os
import pickle
import pkgutil
import re
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from fastseg import __version__
from fastseg.errors import FastsegError, InputError
from fastseg.parallel.resources import (
    Resources,
    ResultHandler,
    get_default_memory,
    parse_memory,
    retain_result,
)
from fastseg.parallel.schedulers import (
    ResultCallback,
    Scheduler,
    SchedulerLostError,
    Task,
    WalltimeExceededError,
    WorkerLostError,
)
from fastseg.parallel.shared_paths import make_unshared_path_error

if TYPE_CHECKING:
    from distributed import Client

_log = logging.getLogger("fastseg")
_MIN_QUEUED_TASKS = 64  # tasks on the scheduler, so that workers who join find some
_MAX_SUBMITTED_BYTES = 1 << 20  # in one message, so that the first tasks start early
_WORKER_CHECK_SECONDS = 2
_POLL_SECONDS = 0.005
_NO_WORKER_TIMEOUT_KEY = "distributed.scheduler.no-workers-timeout"
_NO_WORKER_TIMEOUT = "10 minutes"
_REQUESTED_WORKER_TIMEOUT = "24 hours"  # while a cluster manager waits for a batch queue
_MAX_INTERRUPTIONS = 5  # above Dask's limit for a task that kills its worker
_MAX_LIFETIME_FRACTION = 0.75  # a task that was interrupted after this much is not repeated


class Connection(NamedTuple):
    client: Any  # a distributed.Client
    # For workers that fastseg starts: the error that ended their replacement, and their lifetime.
    get_error: Callable[[], Exception | None] | None = None
    lifetime_seconds: float = float("inf")


class DistributedScheduler(Scheduler):
    """A client's workers. `memory` is for each of them, and is at most half of its limit.

    `client` may be a function that opens one, which defers the connection until `start`.
    """

    is_remote = True

    def __init__(
        self,
        client: Client | Callable[[], AbstractContextManager[Connection]],
        memory: int | str | None = None,
    ) -> None:
        if not callable(client) and not hasattr(client, "submit"):
            raise FastsegError(f"client= takes a distributed.Client, not {client!r}.")
        self.memory = None if memory is None else parse_memory(memory)
        self.workers = 1
        self._client: Any = client
        self._connection = Connection(self._client)
        self._exit_stack = ExitStack()
        self._waiting_message = "Waiting for the first worker."

    def start(self, warm_up: Callable[[], None]) -> None:
        if callable(self._client):
            self._connection = self._exit_stack.enter_context(self._client())
            self._client = self._connection.client
        self._wait_for_workers()
        try:
            worker_version = self.run_isolated_task(pkgutil.resolve_name, "fastseg:__version__")
            if worker_version != __version__:
                raise ImportError(f"its workers have version {worker_version}, not {__version__}")
            # One worker fills the cache of compiled kernels, and the others load from it.
            with suppress(WorkerLostError):  # the case that causes it is reported later
                self.run_isolated_task(operator.call, warm_up)
        except (ImportError, RuntimeError, WorkerLostError) as error:
            raise FastsegError(
                f"The cluster cannot run fastseg: {str(error) or 'its workers die'}."
                " Start its scheduler and workers from the same environment as this program."
            ) from error

    def get_case_resources(self, case_count: int) -> Resources:
        workers = self._wait_for_workers()
        cases_per_worker = math.ceil(case_count / len(workers))
        thread_count = min(worker["nthreads"] for worker in workers) // cases_per_worker
        return Resources(min(map(self._get_task_memory, workers)), threads=max(1, thread_count))

    def get_block_resources(self) -> Resources:
        workers = self._wait_for_workers()
        thread_counts = {worker["nthreads"] for worker in workers}
        return Resources(
            min(map(self._get_task_memory, workers)),
            map_tasks=self.map_tasks,
            workers=self.workers,
            threads_per_worker=thread_counts.pop() if len(thread_counts) == 1 else 1,
        )

    def _get_task_memory(self, worker: dict[str, Any]) -> int:
        """Return a task's memory budget. Dask pauses a worker at 80% of its limit."""
        requested_bytes = self.memory or get_default_memory() * worker["nthreads"]
        return (
            min(requested_bytes, (worker["memory_limit"] or 2 * requested_bytes) // 2)
            // worker["nthreads"]
        )

    def _wait_for_workers(self) -> list[dict[str, Any]]:
        """Return the scheduler's record of each worker, blocking until there is one."""
        start_time, demand = time.monotonic(), None
        for attempt in itertools.count():
            with _translate_disconnect():
                # `nthreads` raises after a disconnect, where `scheduler_info` returns stale data.
                if self._client.nthreads() and (
                    workers := self._client.scheduler_info(n_workers=-1)["workers"]
                ):
                    break
                if demand is None:  # an adaptive cluster starts a worker only for a pending task
                    demand = self._client.submit(int, pure=False)
            self._check_worker_supply(time.monotonic() - start_time)
            if attempt == 20:
                _log.warning(self._waiting_message)
            time.sleep(0.1)
        self._waiting_message = "The cluster has no worker left. Waiting for one to join."
        self.workers = sum(worker["nthreads"] for worker in workers.values())
        return list(workers.values())

    def _check_worker_supply(self, waited_seconds: float) -> None:
        """Raise if no worker can be expected any more."""
        import dask.config
        from dask.utils import parse_timedelta

        if self._connection.get_error:
            if error := self._connection.get_error():
                raise error
            return
        is_requested = getattr(self._client.cluster, "requested", None)
        timeout = dask.config.get(_NO_WORKER_TIMEOUT_KEY, None) or (
            _REQUESTED_WORKER_TIMEOUT if is_requested else _NO_WORKER_TIMEOUT
        )
        if waited_seconds > parse_timedelta(timeout):
            raise SchedulerLostError(
                f"The Dask scheduler has had no worker for {waited_seconds:.0f} s. Start workers,"
                f" or set {_NO_WORKER_TIMEOUT_KEY} in Dask's configuration to wait longer."
            )

    def run_tasks(self, function: Task, items: Iterable[Any], on_result: ResultCallback) -> None:
        from distributed import as_completed

        items, last_check_time = iter(items), time.monotonic()
        running: dict[Any, Any] = {}
        monitor = _InterruptionMonitor(self._connection)
        completions = as_completed(loop=self._client.loop, with_results=True, raise_errors=False)
        try:
            while True:
                free_slots = max(3 * self.workers, _MIN_QUEUED_TASKS) - len(running)
                if batch := list(itertools.islice(items, max(0, free_slots))):
                    futures = self._submit_tasks(function, batch)
                    running.update(zip(futures, batch, strict=True))
                    completions.update(futures)
                if not running:
                    return
                if not completions.has_ready():  # a blocking `next_batch` takes no timeout
                    time.sleep(_POLL_SECONDS)
                for future, result in completions.next_batch(block=False):
                    if future in running:
                        on_result(running[future], _unpack_result(future, result))
                        del running[future]
                if running and time.monotonic() > last_check_time + _WORKER_CHECK_SECONDS:
                    expired_keys = monitor.find_expired_tasks()
                    for future in [each for each in running if each.key in expired_keys]:
                        future.release()
                        on_result(running.pop(future), WalltimeExceededError())
                    if running and monitor.thread_count != self.workers:
                        self._wait_for_workers()
                    last_check_time = time.monotonic()
        finally:
            for future in running:
                future.release()

    def _submit_tasks(self, function: Task, items: list[Any]) -> list[Any]:
        """Submit opaque bytes in batches, which the scheduler handles faster than single calls."""
        import cloudpickle

        payloads = [cloudpickle.dumps(partial(function, item)) for item in items]
        batch_size = max(2, _MAX_SUBMITTED_BYTES // max(map(len, payloads)))
        with _translate_disconnect():
            # Not pure: the same paths may hold other voxels by now.
            return self._client.map(_call_pickled, payloads, pure=False, batch_size=batch_size)

    def map_tasks(
        self, function: Task, items: Sequence[Any], on_result: ResultHandler = retain_result
    ) -> list[Any]:
        """An InputError is confirmed in this process, since a worker may lack the file system."""
        try:
            return super().map_tasks(partial(_attach_item_to_error, function), items, on_result)
        except _RemoteInputError as remote:
            host, path, item = remote.args
        function(item)
        raise make_unshared_path_error(host, path)

    def close(self) -> None:
        self._exit_stack.close()


def _call_pickled(payload: bytes) -> Any:
    try:
        return pickle.loads(payload)()
    except RecursionError as error:
        # Dask never completes a future whose traceback is too deep to pickle.
        raise error.with_traceback(None) from None


class _RemoteInputError(Exception):
    """Carries the worker's host name, the input's path and the task's item."""


def _attach_item_to_error(function: Task, item: Any) -> Any:
    try:
        return function(item)
    except InputError as error:
        raise _RemoteInputError(socket.gethostname(), error.file, item) from None


class _InterruptionMonitor:
    """Finds tasks that outlive their workers. Dask repeats them for ever if the workers retire."""

    def __init__(self, connection: Connection) -> None:
        self.thread_count = 0
        self._connection = connection
        self._seconds_by_worker: dict[str, dict[Any, float]] = {}  # of each executing task
        self._interruption_counts: Counter[Any] = Counter()

    def find_expired_tasks(self) -> set[Any]:
        """Return the keys of tasks that should not be repeated on another worker."""

        def read_executing_tasks(dask_scheduler: Any) -> Any:  # nested, so it is pickled by value
            return dask_scheduler.total_nthreads, {
                address: {task.key: seconds for task, seconds in worker.executing.items()}
                for address, worker in dask_scheduler.workers.items()
            }

        with _translate_disconnect():
            self.thread_count, current = self._connection.client.run_on_scheduler(
                read_executing_tasks
            )
        max_seconds = _MAX_LIFETIME_FRACTION * self._connection.lifetime_seconds
        expired_keys = set()
        for address in self._seconds_by_worker.keys() - current.keys():
            for key, seconds in self._seconds_by_worker[address].items():
                self._interruption_counts[key] += 1
                if seconds > max_seconds or self._interruption_counts[key] >= _MAX_INTERRUPTIONS:
                    expired_keys.add(key)
        self._seconds_by_worker = current
        return expired_keys


def _unpack_result(future: Any, result: Any) -> Any:
    from distributed import KilledWorker

    with _translate_disconnect():
        if isinstance(result, CancelledError):
            raise result
    if future.status != "error":
        return result
    if isinstance(result[1], KilledWorker):
        return WorkerLostError()
    raise result[1]


@contextmanager
def _translate_disconnect() -> Iterator[None]:
    """Translate the client's various errors for a closed connection to SchedulerLostError."""
    try:
        yield
    except (OSError, CancelledError, RuntimeError, AttributeError) as error:
        raise SchedulerLostError(
            f"The connection to Dask's scheduler was lost ({error})."
        ) from error


@contextmanager
def connect_client(scheduler: str) -> Iterator[Connection]:
    """A connection to the running scheduler at this address, or in this scheduler file."""
    from distributed import Client

    is_file = os.path.isfile(scheduler)
    # Dask would wait for ever for a mistyped file to appear.
    if not is_file and not re.fullmatch(r"\w+://.+|[^/\\]+:\d+", scheduler):
        raise FastsegError(
            f"--scheduler {scheduler} is neither a scheduler file nor an address"
            " such as tcp://127.0.0.1:8786."
        )
    try:
        client = Client(**{"scheduler_file" if is_file else "address": scheduler})
    except Exception as error:
        raise FastsegError(f"No Dask scheduler answers at {scheduler}: {error}") from error
    with client:
        yield Connection(client)
