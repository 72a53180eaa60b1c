"""The loop over a cohort's cases: batching, progress, and retries after a worker's death."""

import logging
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol

from fastseg.cohort.execution.progress import Progress
from fastseg.errors import ExecutionError, InputError
from fastseg.parallel.processes import ProcessScheduler
from fastseg.parallel.resources import BlockwiseRequiredError, Resources, ResultHandler, TaskMapper
from fastseg.parallel.schedulers import (
    Scheduler,
    ThreadScheduler,
    WalltimeExceededError,
    WorkerLostError,
)
from fastseg.parallel.shared_paths import (
    is_readable,
    list_unreadable_paths,
    make_unshared_path_error,
    require_paths,
)

_log = logging.getLogger("fastseg")
_TARGET_BATCH_SECONDS = 0.2  # amortizes a task's overhead, and bounds the work lost to a kill
_MAX_BATCH_SECONDS = 1.0
_MAX_BATCH_SIZE = 200
_MIN_SAMPLE_SECONDS = 0.3  # of throughput, before the remaining time is estimated
# Processes take about a second to start, and are then 1.15 to 1.6 times as fast on two cores.
_MIN_SECONDS_FOR_PROCESSES = 4.0
_MIN_CASE_SECONDS = 0.002  # what even a tiny case takes on threads, however many there are


class CaseExecutor(NamedTuple):
    # Calls a picklable function with the resources that it may use: directly within a batch, and
    # in an isolated task or blockwise on a retry. It may raise WorkerLostError.
    execute: Callable[[Callable[[Resources], Any]], Any]
    map_tasks: TaskMapper  # runs on all workers; within a batch it raises BlockwiseRequiredError


CaseHandler = Callable[[Any, CaseExecutor], Any]


class _Identified(Protocol):
    @property
    def id(self) -> str: ...


class _BatchResult(NamedTuple):
    results: list[Any]  # of the cases that started within `_MAX_BATCH_SECONDS`
    seconds: float
    host: str
    unreadable_paths: list[str]


def run_cases(
    handle_case: CaseHandler,
    cases: Sequence[Any],
    scheduler: Scheduler,
    on_results: Callable[[list[tuple[Any, Any]]], None],
    progress: Progress,
    warm_up: Callable[[], None] | None = None,
    require_processes: bool = False,
) -> None:
    """Pass (case, `handle_case(case, executor)`) pairs to `on_results`, in this thread.

    Starts and closes `scheduler`. With `warm_up`, local threads are replaced by processes when the
    remaining cases repay the start-up, or from the first case if `require_processes` is set.
    """
    if warm_up and type(scheduler) is ThreadScheduler and scheduler.workers > 1:
        scheduler = ProcessScheduler(scheduler)
    with scheduler, progress:
        loop = _CaseLoop(handle_case, scheduler, on_results, progress, warm_up or _skip_warm_up)
        # This process then never loads the kernels, and no thread delays the workers' start-up.
        is_long = len(cases) * _MIN_CASE_SECONDS >= _MIN_SECONDS_FOR_PROCESSES
        loop.run(cases, require_processes or is_long)


def map_cases(
    function: Callable[[Any, Resources], Any],
    cases: Sequence[_Identified],
    scheduler: Scheduler,
    on_progress: Callable[[int, int], None] | None = None,
    warm_up: Callable[[], None] | None = None,
) -> list[Any]:
    """Return `function(case, resources)`, or the InputError that it raised, for each case in order.

    `on_progress` receives the completed and total case counts, and replaces the progress bar.
    `warm_up` is as in `run_cases`.
    """
    results: dict[int, Any] = {}

    def store_results(completed: list[tuple[Any, Any]]) -> None:
        for (index, _), result in completed:
            results[index] = result
            progress.failed_count += isinstance(result, InputError)
            if on_progress:
                on_progress(len(results), len(cases))

    progress = Progress(len(cases), 0, enabled=on_progress is None)
    handle_case = partial(_catch_input_error, function)
    run_cases(handle_case, list(enumerate(cases)), scheduler, store_results, progress, warm_up)
    return [results[index] for index in range(len(cases))]


def _catch_input_error(
    function: Callable[[Any, Resources], Any],
    indexed: tuple[int, _Identified],
    executor: CaseExecutor,
) -> Any:
    try:
        return executor.execute(partial(function, indexed[1]))
    except InputError as error:
        return InputError(*error.args)  # without the traceback, whose frames hold the voxels
    except WalltimeExceededError as error:
        raise ExecutionError(f"Case {indexed[1].id}: {error.cause}. {error.remedy}.") from None
    except WorkerLostError:
        raise ExecutionError(
            f"Case {indexed[1].id} killed its worker on every attempt."
            " Give the workers more memory, or move the case's files away."
        ) from None


def _skip_warm_up() -> None:
    """The warm-up of a task that needs none."""


def _require_all_workers(*_: object) -> NoReturn:
    raise BlockwiseRequiredError


def _run_batch(
    handle_case: CaseHandler, resources: Resources, is_remote: bool, cases: list[Any]
) -> _BatchResult:
    unreadable_paths = list_unreadable_paths(cases) if is_remote else []
    executor = CaseExecutor(lambda function: function(resources), _require_all_workers)
    results, start_time = [], time.perf_counter()
    for case in cases:
        try:
            results.append(handle_case(case, executor))
        except BlockwiseRequiredError:
            results.append(BlockwiseRequiredError())
        if time.perf_counter() - start_time > _MAX_BATCH_SECONDS:
            break
    return _BatchResult(
        results, time.perf_counter() - start_time, socket.gethostname(), unreadable_paths
    )


class _CaseLoop:
    def __init__(
        self,
        handle_case: CaseHandler,
        scheduler: Scheduler,
        on_results: Callable[[list[tuple[Any, Any]]], None],
        progress: Progress,
        warm_up: Callable[[], None],
    ) -> None:
        self._handle_case, self._on_results, self._warm_up = handle_case, on_results, warm_up
        self._scheduler, self._progress = scheduler, progress
        self._queue: deque[Any] = deque()
        self._blockwise_cases: list[Any] = []
        self._lost_cases: list[Any] = []
        self._batch_size = 1
        self._remaining_count = 0
        self._sample_start: tuple[float, int] | None = None  # the time, and `_remaining_count`

    def run(self, cases: Sequence[Any], require_processes: bool) -> None:
        scheduler = self._scheduler
        self._queue.extend(cases)
        self._remaining_count = len(cases)
        scheduler.on_progress = self._progress.update_blocks
        scheduler.start(self._warm_up)
        if isinstance(scheduler, ProcessScheduler) and require_processes:
            scheduler.start_processes(self._warm_up, wait=True)
        elif not scheduler.is_remote and len(cases) > 1:
            self._warm_up()
        while self._queue:
            resources = scheduler.get_case_resources(len(self._queue))
            task = partial(_run_batch, self._handle_case, resources, scheduler.is_remote)
            scheduler.run_tasks(task, self._iterate_batches(), self._receive_batch)
        if self._lost_cases:
            _log.warning("Workers died or retired during some cases. Retrying those one by one.")
        for case in self._lost_cases:
            self._handle_on_client(case, partial(self._execute_isolated, case))
        for case in self._blockwise_cases:
            self._handle_on_client(case, self._execute_blockwise)

    def _handle_on_client(self, case: Any, execute: Callable[..., Any]) -> None:
        result = self._handle_case(case, CaseExecutor(execute, self._scheduler.map_tasks))
        self._deliver_results([(case, result)])

    def _iterate_batches(self) -> Iterator[list[Any]]:
        while self._queue:
            # Batches shrink towards the end, so that all workers finish together.
            size = min(self._batch_size, 1 + len(self._queue) // (4 * self._scheduler.workers))
            yield [self._queue.popleft() for _ in range(size)]

    def _receive_batch(
        self, batch: list[Any], batch_result: _BatchResult | WorkerLostError
    ) -> None:
        if isinstance(batch_result, WorkerLostError):
            self._lost_cases += batch
            return
        results, seconds, host, unreadable_paths = batch_result
        if path := next(filter(is_readable, unreadable_paths), None):
            raise make_unshared_path_error(host, path)
        self._queue.extend(batch[len(results) :])
        target_size = int(_TARGET_BATCH_SECONDS * len(results) / max(seconds, 1e-6))
        self._batch_size = max(1, min(target_size, _MAX_BATCH_SIZE))
        completed = []
        for case, result in zip(batch, results, strict=False):
            if isinstance(result, BlockwiseRequiredError):
                self._blockwise_cases.append(case)
            else:
                completed.append((case, result))
        self._deliver_results(completed)
        self._count_completed(len(results))

    def _count_completed(self, count: int) -> None:
        """Start the processes once the remaining cases or block tasks repay that."""
        self._remaining_count -= count
        if (
            isinstance(self._scheduler, ProcessScheduler)
            and self._estimate_remaining_seconds() > _MIN_SECONDS_FOR_PROCESSES
        ):
            self._scheduler.start_processes(self._warm_up, wait=False)

    def _estimate_remaining_seconds(self) -> float:
        """Extrapolate the throughput since the first result, whose own time includes imports."""
        self._sample_start = self._sample_start or (time.perf_counter(), self._remaining_count)
        start_time, start_count = self._sample_start
        seconds = time.perf_counter() - start_time
        completed_count = start_count - self._remaining_count
        if seconds < _MIN_SAMPLE_SECONDS or completed_count < self._scheduler.workers:
            return 0
        return seconds * self._remaining_count / completed_count

    def _deliver_results(self, completed: list[tuple[Any, Any]]) -> None:
        self._on_results(completed)
        self._progress.advance(len(completed))

    def _execute_isolated(self, case: Any, function: Callable[[Resources], Any]) -> Any:
        try:
            resources = self._scheduler.get_case_resources(1)
            return self._scheduler.run_isolated_task(require_paths(case, function), resources)
        except BlockwiseRequiredError:
            return self._execute_blockwise(function)

    def _execute_blockwise(self, function: Callable[[Resources], Any]) -> Any:
        resources = self._scheduler.get_block_resources()
        if resources.requested_memory or resources.workers < self._scheduler.workers:
            return function(resources)  # each process would add its libraries to the memory
        return function(replace(resources, map_tasks=partial(self._map_blocks, resources)))

    def _map_blocks(
        self,
        resources: Resources,
        function: Callable[[Any], Any],
        items: Sequence[Any],
        on_result: ResultHandler,
    ) -> list[Any]:
        def receive_result(index: int, result: Any) -> Any:
            self._count_completed(1)
            return on_result(index, result)

        assert resources.map_tasks is not None
        self._remaining_count, self._sample_start = len(items), None
        return resources.map_tasks(function, items, receive_result)
