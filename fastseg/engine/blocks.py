"""Measures the blocks of a large pair in tasks.

Tasks share nothing and read their own input, so any worker can run or repeat any task.
"""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fastseg.engine.block_planning import bisect_block, is_indivisible, plan_tasks
from fastseg.engine.label_resolver import SortKey
from fastseg.engine.pair import AlignedPair
from fastseg.engine.partial_results import (
    PartialResults,
    get_margin,
    measure_block,
    measure_label_ranges,
    merge_final_results,
    merge_results,
)
from fastseg.measurements.contract import Result
from fastseg.measurements.memory_limit import ResultCounter, count_bytes
from fastseg.measurements.restriction import restrict_to_each
from fastseg.parallel.resources import Resources
from fastseg.parallel.threads import map_in_threads
from fastseg.rle.box import Box
from fastseg.rle.runs import MemoryBudgetError
from fastseg.spools import SpooledList, SpoolFile

_MAX_RESULT_SHARE = 1 / 4  # of the memory budget, after which a task returns


class _TaskOutcome(NamedTuple):
    results: list[PartialResults]
    pending: list[Box]  # halves of blocks that exceed the budget, and blocks that were not begun


def measure_blockwise(pair: AlignedPair, resources: Resources) -> PartialResults:
    with prepare_blocks(pair, resources) as (pair, resources):
        counter = ResultCounter(pair.context, resources)
        return merge_results(pair, map_blocks(pair, resources, counter.add_result), resources)


@contextmanager
def prepare_blocks(
    pair: AlignedPair, resources: Resources
) -> Iterator[tuple[AlignedPair, Resources]]:
    """Decode each sequential file once, into a temporary file from which blocks read."""
    names = [layer.layer.volume.name for layer in pair.layers]
    resources = replace(
        resources.add_checkpoint_prefix(names, pair.measurements), spool=SpooledList()
    )
    if not any(layer.is_sequential for layer in pair.layers):
        yield pair, resources
        return
    # Threads share the temporary file, whereas a process needs a copy of each task's part.
    resources = replace(resources, map_tasks=resources.map_on_threads or resources.map_tasks)
    with tempfile.TemporaryFile(prefix="fastseg-") as file:
        spool_file, count = SpoolFile(file), len(pair.reference)
        layers = map_in_threads(lambda x: x.write_spool(spool_file), pair.layers, resources.workers)
        reference, prediction = tuple(layers[:count]), tuple(layers[count:])
        yield replace(pair, reference=reference, prediction=prediction), resources


def map_blocks(
    pair: AlignedPair,
    resources: Resources,
    on_result: Callable[[PartialResults], Result],
    label_bounds: Sequence[SortKey] = (),
) -> list[Result]:
    """Measure all blocks, and return what `on_result` returns for each of their results.

    `label_bounds` are as in `measure_label_ranges`. A task's unfinished blocks form the next round.
    """

    def receive_result(result: PartialResults) -> Result:
        assert resources.spool is not None
        partials = zip(pair.measurements, result.partials, strict=True)
        retained = [measurement.retain_partial(x, resources.spool) for measurement, x in partials]
        return on_result(result._replace(partials=retained))

    def receive_outcome(_: int, outcome: _TaskOutcome) -> tuple[list[Result], list[Box]]:
        return list(map(receive_result, outcome.results)), outcome.pending

    (pending, thread_count), results = plan_tasks(pair, resources), []
    while pending:
        extents = map(Box.enclose_boxes, pending)
        boxes = [extent.add_margin(get_margin(pair, extent)[1]) for extent in extents]
        corners = list(map(np.array, pending))  # which pickle far faster than boxes
        tasks = list(zip(restrict_to_each(pair, boxes), corners, strict=True))
        measure_task = partial(_measure_task, resources.memory, thread_count, label_bounds)
        keys = [array.tobytes() for array in corners]
        outcomes = resources.map_resumably(measure_task, tasks, keys, receive_outcome)
        results += [result for measured, _ in outcomes for result in measured]
        pending, thread_count = [[core] for _, cores in outcomes for core in cores], 1
    return results


def _measure_task(
    memory_bytes: int,
    thread_count: int,
    label_bounds: Sequence[SortKey],
    task: tuple[AlignedPair, np.ndarray],
) -> _TaskOutcome:
    """`memory_bytes` is for each thread."""
    pair, byte_counts = task[0], list[int]()

    def measure_core(core: Box) -> _TaskOutcome:
        if sum(byte_counts) > thread_count * memory_bytes * _MAX_RESULT_SHARE:
            return _TaskOutcome([], [core])
        budget = math.inf if is_indivisible(pair, core) else memory_bytes
        try:
            if label_bounds:
                results = measure_label_ranges(label_bounds, pair, core, budget)
            else:
                results = [measure_block(pair, core, budget)]
        except MemoryBudgetError:
            return _TaskOutcome([], list(bisect_block(pair, core)))
        byte_counts.append(count_bytes(results))
        return _TaskOutcome(results, [])

    cores = [Box(tuple(low), tuple(high)) for low, high in task[1].tolist()]
    outcomes = map_in_threads(measure_core, cores, thread_count)
    results = [result for outcome in outcomes for result in outcome.results]
    pending = [core for outcome in outcomes for core in outcome.pending]
    return _TaskOutcome(results if label_bounds else merge_final_results(pair, results), pending)
