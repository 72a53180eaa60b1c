"""The distances of a lesion whose bounding box exceeds a task's memory.

Its runs are collected from the blocks into a temporary file, and are then measured in blocks as the
masks of a label are.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from fastseg.measurements.contract import BlockData, CaseContext, MaskReader, MeasuredBlock, Rows
from fastseg.measurements.distances import SurfaceDistances
from fastseg.measurements.lesion_surfaces import (
    PERCENTILE,
    LesionGroup,
    LesionScorer,
    find_group_masks,
)
from fastseg.measurements.memory_limit import map_within_limit
from fastseg.measurements.restriction import restrict_to_each
from fastseg.parallel.resources import Resources
from fastseg.rle.box import Box
from fastseg.rle.masks import LabelMasks
from fastseg.rle.runs import (
    BYTES_PER_RUN,
    NO_RUNS,
    MemoryBudgetError,
    move_runs,
    unite_intervals,
)
from fastseg.spools import SpooledList, SpoolFile

_KEY = "lesion"
_MIN_SPLIT_LENGTH = 20  # the halves of a shorter block would be mostly margin
_TASKS_PER_WORKER = 4


class _Contents(NamedTuple):
    masks: tuple[LabelMasks, LabelMasks]
    ignored: np.ndarray


@dataclass(frozen=True)
class _LesionReader:
    """A `MaskReader` whose only label is the lesion."""

    source: MaskReader  # for the ignored voxels
    parts: list[tuple[Box, Sequence[np.ndarray]]]  # each block's box, and each side's runs in it

    @property
    def context(self) -> CaseContext:
        return self.source.context

    def restrict_to(self, box: Box) -> Self:
        parts = [part for part in self.parts if part[0].intersect(box).voxel_count]
        return replace(self, source=self.source.restrict_to(box), parts=parts)

    def bisect_box(self, box: Box) -> tuple[Box, Box]:
        return box.bisect_longest_axis()

    def read_box(self, box: Box, core: None = None, memory_bytes: float = math.inf) -> _Contents:
        sides = [[NO_RUNS], [NO_RUNS]]
        for part_box, masks in self.parts:
            for side, runs in enumerate(masks if part_box.intersect(box).voxel_count else ()):
                sides[side].append(move_runs(runs, part_box, box))
                if (memory_bytes := memory_bytes - BYTES_PER_RUN * len(sides[side][-1])) < 0:
                    raise MemoryBudgetError
        reference, prediction = (
            LabelMasks(mask, {_KEY: (0, len(mask))}, []) for mask in map(unite_intervals, sides)
        )
        ignored = NO_RUNS
        if self.context.has_ignore_label:
            ignored = self.source.read_masks(box, with_prediction=False)[1]
        return _Contents((reference, prediction), ignored)

    def read_masks(self, box: Box, with_prediction: bool = True) -> _Contents:
        return self.read_box(box)


def measure_large_lesion(
    parts: list[LesionGroup],
    box: Box,
    scorer: LesionScorer,
    source: MaskReader,
    resources: Resources,
) -> np.ndarray:
    """Return its scores. `parts` are its fragments in each block, and `box` encloses them."""
    spool_file, cores = SpoolFile.create_temporary(), [part.box for part in parts]
    masks = resources.map_resumably(
        _read_part,
        list(zip(restrict_to_each(source, cores), parts, strict=True)),
        [("runs", core) for core in cores],
        lambda _, sides: SpooledList(sides, spool_file),
    )
    reader = _LesionReader(source, list(zip(cores, masks, strict=True)))
    measurement = SurfaceDistances(percentiles=(PERCENTILE,), tolerances_mm=scorer.tolerances_mm)
    cores = [box.add_margin((1, 1, 1)).intersect(source.context.volume_box)]  # with its corners
    while (
        len(cores) < _TASKS_PER_WORKER * resources.workers
        and max(cores[0].shape) > _MIN_SPLIT_LENGTH
    ):
        cores = [half for core in cores for half in core.bisect_longest_axis()]
    tasks = [(reader.restrict_to(_pad_core(measurement, reader, x)[1]), x) for x in cores]
    measure_task = partial(_measure_task, measurement, resources.memory)
    results = map_within_limit(measure_task, tasks, cores, source.context, resources)
    blocks = measurement.refine_partials([x for part in results for x in part], reader, resources)
    merged = measurement.merge_partials(blocks, 1)
    return scorer.score_entries(merged.entries, 1, merged.bins)


def _read_part(task: tuple[MaskReader, LesionGroup]) -> list[np.ndarray]:
    """The block's lesions were found within the budget before."""
    masks, stack, _ = find_group_masks(*task, math.inf)
    return [stack.unstack_runs(table.get_mask(0)) for table in masks]


def _pad_core(measurement: SurfaceDistances, reader: MaskReader, core: Box) -> tuple[float, Box]:
    context = reader.context
    assert context.surface_grid is not None
    margin_mm = measurement.get_margin_mm(core, context)
    box = core.add_margin(context.surface_grid.get_margin(margin_mm)).intersect(context.volume_box)
    return (math.inf if core == context.volume_box else margin_mm), box


def _measure_task(
    measurement: SurfaceDistances, memory_bytes: int, task: tuple[MaskReader, Box]
) -> list[MeasuredBlock]:
    """Bisect the task's box until its parts fit in `memory_bytes`, and measure each."""
    reader, pending, blocks = task[0], [task[1]], []
    while pending:
        core = pending.pop()
        # Half is for the runs, and half for the surfaces.
        budget = memory_bytes / 2 if max(core.shape) > _MIN_SPLIT_LENGTH else math.inf
        try:
            blocks += _measure_core(measurement, reader, core, budget)
        except MemoryBudgetError:
            pending += core.bisect_longest_axis()
    return blocks


def _measure_core(
    measurement: SurfaceDistances, reader: MaskReader, core: Box, memory_bytes: float
) -> list[MeasuredBlock]:
    """Return nothing if the lesion is not near `core`."""
    (margin_mm, box), rows = _pad_core(measurement, reader, core), Rows.from_labels([_KEY])
    sides, ignored = reader.read_box(box, None, memory_bytes)
    padded = sides[0].select_rows(rows.labels), sides[1].select_rows(rows.labels)
    if not any(len(table.intervals) for table in padded):
        return []
    masks = padded[0].move_masks(box, core), padded[1].move_masks(box, core)
    block = BlockData(
        *(reader.context, rows, core, masks, (None, None), move_runs(ignored, box, core)),
        *(box, padded, ignored, {}, memory_bytes, 1),
    )
    result = measurement.measure_block(block)
    return [MeasuredBlock(core, margin_mm, rows, np.zeros(1, np.int64), result)]
