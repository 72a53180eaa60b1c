"""A thread pool for work within one pair, whose millisecond tasks are too short for Dask."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


@functools.cache
def _get_pool() -> Executor:
    from concurrent.futures import ThreadPoolExecutor  # cannot load after the main thread returns

    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="fastseg")


if hasattr(os, "register_at_fork"):  # a forked child, such as a data loader, has no threads
    os.register_at_fork(after_in_child=_get_pool.cache_clear)


def try_submit(
    get_pool: Callable[[], Executor], function: Callable[..., Any], *arguments: Any
) -> Future[Any] | None:
    """Submit a call, or return None once the main thread has returned and Python closed pools."""
    try:
        return get_pool().submit(function, *arguments)
    except RuntimeError as error:
        if "shutdown" not in str(error):
            raise
        return None


def map_in_threads(
    function: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> list[Result]:
    """Return `function` of each item, in order. The caller also takes items, so calls may nest."""
    if threads < 2 or len(items) < 2:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    pending_indices = iter(range(len(items)))

    def process_items() -> None:
        try:
            for index in pending_indices:
                results[index] = function(items[index])
        finally:
            for _ in pending_indices:  # after a failure, the other threads start nothing new
                pass

    futures = [try_submit(_get_pool, process_items) for _ in range(min(threads, len(items)) - 1)]
    try:
        process_items()
    finally:
        for future in futures:
            if future and not future.cancel():
                future.result()
    return results
