"""Refuses the work that smaller blocks cannot keep within the memory limit."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastseg.errors import MemoryLimitError
from fastseg.measurements.contract import CaseContext, Result
from fastseg.parallel.resources import Resources, get_memory_limit

BYTES_PER_MATCHED_RUN = 400  # at the peak of finding and matching components
BYTES_PER_LABEL = 2000  # at the peak of measuring and scoring it
_MIN_LIMIT_BYTES = 256_000_000  # about the size of the loaded libraries
MERGE_COPY_COUNT = 3  # merging concatenates the blocks' results, and then reduces them
_BYTES_PER_OBJECT = 32


class SpooledPartial(NamedTuple):
    """A partial result in `Resources.spool`."""

    number: int
    required_bytes: int  # for its share of the refinement


def get_case_limit(resources: Resources) -> int:
    """Return the bytes for the work on one case that cannot be split."""
    return max(resources.requested_memory or get_memory_limit() // 2, _MIN_LIMIT_BYTES)


def get_task_limit(resources: Resources) -> int:
    """Return the bytes for a task that is slow to split, which a tiny budget does not lower."""
    return max(resources.memory, _MIN_LIMIT_BYTES // resources.workers)


def check_memory(
    required_bytes: float, subject: str, context: CaseContext, resources: Resources
) -> None:
    if required_bytes > (limit := get_case_limit(resources)):
        raise make_limit_error(
            f"{subject}, of {required_bytes / 1e6:,.0f} MB or more,", context, limit
        )


def make_limit_error(subject: str, context: CaseContext, limit_bytes: int) -> MemoryLimitError:
    return MemoryLimitError(
        f"{context.name}: {subject} exceed the memory limit of {limit_bytes / 1e6:,.0f} MB."
        " Give a larger --memory, or score fewer labels or metrics."
    )


class ResultCounter:
    """Raises MemoryLimitError once the blocks' results are too large to merge."""

    def __init__(self, context: CaseContext, resources: Resources) -> None:
        self._context, self._resources, self._byte_count = context, resources, 0

    def add_result(self, result: Result) -> Result:
        self._byte_count += count_bytes(result)
        required_bytes = MERGE_COPY_COUNT * self._byte_count
        check_memory(required_bytes, "its blocks' results", self._context, self._resources)
        return result


def map_within_limit(
    function: Callable[[Any], Any],
    tasks: Sequence[Any],
    keys: Sequence[object],
    context: CaseContext,
    resources: Resources,
) -> list[Any]:
    """Call `map_resumably`, but stop once its results are too large to merge."""
    counter = ResultCounter(context, resources)
    return resources.map_resumably(function, tasks, keys, lambda _, x: counter.add_result(x))


def count_bytes(value: object) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, SpooledPartial):
        return value.required_bytes // MERGE_COPY_COUNT
    if not isinstance(value, tuple | list | set):
        return _BYTES_PER_OBJECT
    if not isinstance(value, tuple) and isinstance(next(iter(value), 0), int | str):
        return _BYTES_PER_OBJECT * len(value)  # labels
    return sum(map(count_bytes, value))
