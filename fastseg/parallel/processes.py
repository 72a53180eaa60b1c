"""Dask's threads, which pass their tasks to loky's worker processes once those are ready.

Small cases run mostly Python, which the GIL serializes. loky starts each worker as a new
interpreter that does not import `__main__`, and communicates through pipes only.
"""

import logging
import os
import pickle
import signal
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from typing import Any

from fastseg.parallel.schedulers import SchedulerLostError, Task, ThreadScheduler, WorkerLostError

_log = logging.getLogger("fastseg")
_MAX_ATTEMPTS = 2  # per task; each retry costs the start-up of a new pool
_WORKER_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # idle BLAS threads spin at start-up
    "PYTHONSAFEPATH": "1",  # files in the working directory must not shadow modules
}


class ProcessScheduler(ThreadScheduler):
    """The workers and the memory budget of `threads`, as processes after `start_processes`."""

    def __init__(self, threads: ThreadScheduler) -> None:
        super().__init__(threads.requested_workers, threads.memory)
        self._pool = _ProcessPool(self.workers)

    def start_processes(self, warm_up: Callable[[], None], wait: bool) -> None:
        """Start the processes, once. Tasks run on threads until `warm_up` has succeeded in one."""
        self._pool.start(warm_up, wait)

    def _call_task(self, function: Task, item: Any) -> Any:
        return self._pool.call(function, item) if self._pool.is_ready else function(item)

    def close(self) -> None:
        self._pool.close()


class _ProcessPool:
    """A loky executor that is replaced whenever the death of a worker breaks it."""

    def __init__(self, worker_count: int) -> None:
        self.is_ready = False
        self._worker_count = worker_count
        self._lock = threading.Lock()
        self._executor: Any = None
        self._parent_pipe: tuple[Any, ...] = ()  # the workers exit at end-of-file
        self._pickled_warm_up = b""

    def start(self, warm_up: Callable[[], None], wait: bool) -> None:
        if self._pickled_warm_up:
            return
        from multiprocessing import Pipe

        import cloudpickle

        self._pickled_warm_up = cloudpickle.dumps(warm_up)
        self._parent_pipe = Pipe(duplex=False)
        try:
            self._executor = self._create_executor()
            probe = self._executor.submit(warm_up)
        except (OSError, AssertionError, NotImplementedError) as error:
            # The system has no semaphores, or this process is daemonic.
            _log.debug("Worker processes cannot start, so tasks stay on threads: %s", error)
            return
        probe.add_done_callback(self._update_readiness)
        if wait:
            self._update_readiness(probe)

    def _update_readiness(self, probe: Any) -> None:
        # `warm_up` fails if the tasks need something that only this process has registered.
        self.is_ready = probe.exception() is None

    def _create_executor(self) -> Any:
        from loky import ProcessPoolExecutor

        return ProcessPoolExecutor(
            self._worker_count,
            initializer=_initialize_worker,
            initargs=(self._parent_pipe[0], self._pickled_warm_up),
            env=_WORKER_ENVIRONMENT,
        )

    def call(self, function: Task, item: Any) -> Any:
        for _ in range(_MAX_ATTEMPTS):
            try:
                with self._lock:
                    if (executor := self._executor) is None:
                        raise SchedulerLostError("The worker processes were shut down.")
                    future = executor.submit(function, item)
                return future.result()
            except pickle.PicklingError:  # such as an array that holds an open HDF5 file
                return function(item)
            except BrokenExecutor:
                with self._lock:
                    if self._executor is executor:
                        executor.shutdown(kill_workers=True)
                        self._executor = self._create_executor()
        return WorkerLostError()

    def close(self) -> None:
        with self._lock:
            executor, self._executor = self._executor, None
        if executor:
            executor.shutdown(kill_workers=True)
        for connection in self._parent_pipe:
            connection.close()


def _initialize_worker(parent_connection: Any, pickled_warm_up: bytes) -> None:
    # Ctrl-C reaches the whole process group, and only the parent handles it. The warm-up is
    # unpickled afterwards, because its imports take most of the start-up time.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=[parent_connection], daemon=True).start()
    with suppress(Exception):  # the parent's probe raises the same error
        pickle.loads(pickled_warm_up)()


def _exit_with_parent(parent_connection: Any) -> None:
    with suppress(EOFError, OSError):
        parent_connection.recv_bytes()
    os._exit(1)
