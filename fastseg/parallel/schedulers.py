"""The scheduler interface, and the local scheduler on Dask's threads, which opens no port."""

import copy
import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, Self

from fastseg.errors import ExecutionError, FastsegError, MemoryLimitError
from fastseg.parallel.resources import (
    Resources,
    ResultHandler,
    count_usable_cores,
    get_default_memory,
    get_memory_limit,
    parse_memory,
    retain_result,
)
from fastseg.parallel.threads import try_submit

Task = Callable[[Any], Any]
ResultCallback = Callable[[Any, Any], None]  # receives an item and its result

_MIN_WORKER_MEMORY = 64 << 20  # bytes; more workers with less each would only make more blocks
_WINDOW_SIZE = 64  # tasks per worker in one graph


class WorkerLostError(Exception):
    """The worker died on every attempt at this task."""


class WalltimeExceededError(WorkerLostError):
    """The task's workers retired before it finished."""

    cause = "it does not finish within a job's walltime"
    remedy = "Raise --walltime, or the workers' --lifetime on your own cluster"


class SchedulerLostError(ExecutionError):
    """The scheduler is unreachable or has no usable worker. No task caused this."""


class Scheduler(ABC):
    """Calls functions on items. A task's exception is raised again in the caller."""

    workers: int  # tasks that run at once
    is_remote = False  # whether its workers may lack this machine's file systems
    on_progress: Callable[[int, int], None] | None = None  # of `map_tasks`: completed, total

    @abstractmethod
    def run_tasks(self, function: Task, items: Iterable[Any], on_result: ResultCallback) -> None:
        """Run each item, consuming `items` lazily, and call `on_result` in this thread.

        The result of a task whose worker died repeatedly is a WorkerLostError.
        """

    @abstractmethod
    def get_case_resources(self, case_count: int) -> Resources:
        """Return the resources of each case that is scored in a single task."""

    @abstractmethod
    def get_block_resources(self) -> Resources:
        """Return the resources of one case whose blocks run on all workers."""

    def start(self, warm_up: Callable[[], None]) -> None:  # noqa: B027
        """Connect to remote workers, if any, and run `warm_up` on one of them."""

    def run_isolated_task(self, function: Task, item: Any) -> Any:
        """Run one task exclusively, so that a worker's death is attributable to it."""
        results = []
        self.run_tasks(function, [item], lambda _, result: results.append(result))
        if isinstance(results[0], WorkerLostError):
            raise results[0]
        return results[0]

    def map_tasks(
        self, function: Task, items: Sequence[Any], on_result: ResultHandler = retain_result
    ) -> list[Any]:
        """Return what `on_result` returns for the result of each item, in order."""
        results: list[Any] = [None] * len(items)
        completed_counter = itertools.count(1)

        def store_result(indexed_item: tuple[int, Any], result: Any) -> None:
            index, is_lost = indexed_item[0], isinstance(result, WorkerLostError)
            results[index] = result if is_lost else on_result(index, result)
            if self.on_progress:
                self.on_progress(next(completed_counter), len(items))

        self.run_tasks(partial(_call_indexed, function), enumerate(items), store_result)
        for index, item in enumerate(items):
            if isinstance(results[index], WorkerLostError):
                results[index] = on_result(index, self.run_isolated_task(function, item))
        return results

    def close(self) -> None:  # noqa: B027
        """Release the workers and connections that this scheduler started."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _call_indexed(function: Task, indexed_item: tuple[int, Any]) -> Any:
    return function(indexed_item[1])


def _submit_or_call(pool: Executor, function: Task, argument: Any) -> Future[Any]:
    """Submit a call, or run it in this thread if interpreter shutdown has closed `pool`."""
    if (future := try_submit(lambda: pool, function, argument)) is None:
        future = Future()
        future.set_result(function(argument))
    return future


class ThreadScheduler(Scheduler):
    """Dask's threads in this process. `memory` is the total for all of them."""

    def __init__(self, workers: int | None = None, memory: int | str | None = None) -> None:
        if workers is not None and workers < 1:
            raise FastsegError(f"--workers must be at least 1, got {workers}.")
        self.memory = None if memory is None else parse_memory(memory)
        self.requested_workers = workers
        self.workers = self._get_worker_count(self.memory or get_memory_limit() // 2)

    def _get_worker_count(self, memory: int) -> int:
        return self.requested_workers or max(
            1, min(count_usable_cores(), memory // _MIN_WORKER_MEMORY)
        )

    def get_case_resources(self, case_count: int) -> Resources:
        concurrency = max(1, min(case_count, self.workers))
        # A cohort's default grows with the cores, or ordinary scans would be cut into blocks.
        default_memory = min(
            max(get_default_memory(), concurrency * get_default_memory() // 2),
            get_memory_limit() // 2,
        )
        return Resources(
            (self.memory or default_memory) // concurrency,
            threads=self.workers // concurrency,
            requested_memory=self.memory,
        )

    def get_block_resources(self) -> Resources:
        memory = self.memory or get_default_memory()
        limited = copy.copy(self)
        limited.workers = min(self.workers, self._get_worker_count(memory))
        threads = ThreadScheduler(limited.workers)
        threads.on_progress = self.on_progress
        return Resources(
            memory // limited.workers,
            map_tasks=limited.map_tasks,
            workers=limited.workers,
            requested_memory=self.memory,
            map_on_threads=threads.map_tasks,
        )

    def run_tasks(self, function: Task, items: Iterable[Any], on_result: ResultCallback) -> None:
        items = iter(items)
        while window := list(itertools.islice(items, _WINDOW_SIZE * self.workers)):
            if self.workers > 1 and len(window) > 1 and threading.main_thread().is_alive():
                self._compute_window(function, window, on_result)
            else:
                for item in window:
                    on_result(item, self._call_task(function, item))

    def _compute_window(self, function: Task, window: list[Any], on_result: ResultCallback) -> None:
        from concurrent.futures import ThreadPoolExecutor

        import dask.threaded

        results: dict[int, Any] = {}  # Dask would retain them until the whole graph is done

        def run_task(index: int) -> None:
            results[index] = self._call_task(function, window[index])

        def deliver_result(key: tuple[str, int], *_: object) -> None:
            on_result(window[key[1]], results.pop(key[1]))

        graph = {("task", index): (partial(run_task, index),) for index in range(len(window))}
        callback = None, None, None, deliver_result, None
        pool = ThreadPoolExecutor(self.workers, "dask")

        class PrefetchingExecutor(ThreadPoolExecutor):
            """Accepts two tasks per thread of `pool`, so that none idles during `on_result`."""

            def submit(self, function: Any, /, *arguments: Any, **_: Any) -> Future[Any]:
                return _submit_or_call(pool, function, *arguments)

        try:
            executor = PrefetchingExecutor(2 * self.workers)
            dask.threaded.get(graph, list(graph), pool=executor, callbacks=[callback], chunksize=1)
        except BaseException as error:
            # The case is then tried again in smaller parts, which need the running tasks' memory.
            pool.shutdown(wait=isinstance(error, MemoryLimitError), cancel_futures=True)
            raise
        pool.shutdown()

    def _call_task(self, function: Task, item: Any) -> Any:
        return function(item)
