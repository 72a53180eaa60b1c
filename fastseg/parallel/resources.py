"""The cores and memory that this process may really use.

Dask knows both, but importing it takes longer than scoring a pair, and it misses the limits of
nested control groups, which is where batch systems put them.
"""

import ctypes
import functools
import math
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from fastseg.errors import FastsegError
from fastseg.spools import SpooledList

_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# With the libraries, and what the allocator holds back, a process stays under 2 GB.
_WORKING_MEMORY = 1 << 30

# Calls a function on each item, anywhere and in any order, and returns the results in order.
# An optional third argument is a `ResultHandler`.
TaskMapper = Callable[..., list[Any]]
# Receives an item's index and result in the calling thread. Only what it returns is retained.
ResultHandler = Callable[[int, Any], Any]


def retain_result(_index: int, result: Any) -> Any:
    return result


class Checkpoints(Protocol):
    """Saved results of block tasks. Keys are compared by their `repr`."""

    def add_prefix(self, *parts: object) -> "Checkpoints": ...

    def map_unsaved(
        self,
        map_tasks: TaskMapper,
        function: Callable[[Any], Any],
        items: Sequence[Any],
        keys: Sequence[object],
        on_result: ResultHandler,
    ) -> list[Any]:
        """Return each item's saved result, or else compute and save it."""


@dataclass(frozen=True)
class Resources:
    """The memory and parallelism available to one case. No score depends on them."""

    memory: int  # bytes for one task
    threads: int = 1  # for a case that is scored within a single task
    map_tasks: TaskMapper | None = None  # runs the blocks of a large case
    workers: int = 1  # tasks that `map_tasks` runs at once
    threads_per_worker: int = 1  # of `workers`, those that share each remote process
    checkpoints: Checkpoints | None = None
    requested_memory: int | None = None  # bytes of `--memory`, if it was given
    map_on_threads: TaskMapper | None = None  # as `map_tasks`, unless the workers are remote
    spool: SpooledList[Any] | None = None  # for the blocks' results of one pair, on the client

    def add_checkpoint_prefix(self, *parts: object) -> "Resources":
        return replace(self, checkpoints=self.checkpoints and self.checkpoints.add_prefix(*parts))

    def map_resumably(
        self,
        function: Callable[[Any], Any],
        items: Sequence[Any],
        keys: Sequence[object],
        on_result: ResultHandler = retain_result,
    ) -> list[Any]:
        """Call `map_tasks`, except for items whose key has a result from an earlier command."""
        assert self.map_tasks is not None

        def receive_result(index: int, result: Any) -> Any:
            self.release_freed_memory()
            return on_result(index, result)

        self.release_freed_memory()
        # Tasks that all run at once also finish at once, so saving them would only delay the end.
        if self.checkpoints is None or len(items) <= self.workers:
            return self.map_tasks(function, items, receive_result)
        return self.checkpoints.map_unsaved(self.map_tasks, function, items, keys, receive_result)

    def release_freed_memory(self) -> None:
        """glibc keeps what each thread has freed, which is faster, but can double `--memory`."""
        if self.requested_memory and platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)


class BlockwiseRequiredError(Exception):
    """The case is too large for one task: call again from the client, with `map_tasks`."""


def count_usable_cores() -> int:
    """Count the cores that the CPU affinity and the cgroup quotas allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *_read_core_quotas()])


@functools.cache
def get_memory_limit() -> int:
    """Return the smaller of the physical memory and the cgroup limits, in bytes."""
    if not hasattr(os, "sysconf"):
        import psutil

        return psutil.virtual_memory().total
    files = ["memory.max"], ["memory.high"], ["memory.limit_in_bytes"]
    limits = [limit for names in files for (limit,) in _read_limits("memory", names)]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def get_default_memory() -> int:
    """Return the default memory budget for all tasks of one pair, in bytes."""
    return min(_WORKING_MEMORY, get_memory_limit() // 3)


def parse_memory(size: str | float) -> int:
    """Return a byte count from a number, or from text such as `2GB` or `512 MiB`."""
    if isinstance(size, str):
        from dask.utils import parse_bytes

        with suppress(ValueError, OverflowError):
            # A bare `4` or `4096` is ambiguous without a unit.
            if parse_bytes(size) >= (1 if size.strip()[-1:].isalpha() else 10**6):
                return parse_bytes(size)
    elif 1 <= size < math.inf:
        return int(size)
    raise FastsegError(f"Invalid memory size {size!r}. Write it with a unit, as in 2GB.")


@functools.cache
def _read_core_quotas() -> list[int]:
    files = ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    return [
        math.ceil(quota / period) for names in files for quota, period in _read_limits("cpu", names)
    ]


def _read_limits(controller: str, names: list[str]) -> Iterator[list[int]]:
    """Yield the integers in the files `names`, for each cgroup that sets a limit."""
    for group in _iterate_cgroups(controller):
        # No limit reads as "max", as -1, or as no file.
        with suppress(OSError, ValueError):
            numbers = [int(word) for name in names for word in (group / name).read_text().split()]
            if min(numbers) > 0:
                yield numbers


def _iterate_cgroups(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroups (v1 or v2) and of their ancestors."""
    for line in (
        _CGROUP_MEMBERSHIP_FILE.read_text().splitlines() if _CGROUP_MEMBERSHIP_FILE.exists() else []
    ):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / part for part in (group, *group.parents))
