"""The surface distances between matched lesions that lie within one box."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastseg.kernels.columns import LABEL, START
from fastseg.measurements.components import StackedGrid
from fastseg.measurements.contract import CaseContext, MaskReader
from fastseg.measurements.distance_histograms import (
    NO_BINS,
    DistanceHistograms,
    compute_histogram_entries,
)
from fastseg.measurements.joined_masks import JoinedMasks
from fastseg.measurements.lesion_matching import find_lesions
from fastseg.measurements.memory_limit import BYTES_PER_MATCHED_RUN
from fastseg.measurements.surface_grid import check_surface_memory
from fastseg.rle.box import Box
from fastseg.rle.masks import LabelKey, MaskTable
from fastseg.rle.runs import MemoryBudgetError

PERCENTILE = 95


class LesionScorer(NamedTuple):
    """The scores of a matched lesion are its HD95, and then its NSD at each tolerance."""

    context: CaseContext
    tolerances_mm: tuple[float, ...]

    def allocate_scores(self, lesion_count: int) -> np.ndarray:
        return np.empty((lesion_count, 1 + len(self.tolerances_mm)))

    def score_entries(
        self, entries: np.ndarray, lesion_count: int, bins: np.ndarray = NO_BINS
    ) -> np.ndarray:
        assert self.context.surface_grid is not None
        histograms = DistanceHistograms.from_entries(entries, np.ones(lesion_count, bool), bins)
        hd95 = histograms.compute_percentile(PERCENTILE, self.context.surface_grid.convention)
        return np.column_stack([hd95, *map(histograms.compute_surface_dice, self.tolerances_mm)])

    def score_masks(
        self,
        masks: Sequence[MaskTable],
        stack: StackedGrid,
        ignored: np.ndarray,
        thread_count: int = 1,
        memory_bytes: float = np.inf,
    ) -> np.ndarray:
        """`masks` have a row for each lesion, on `stack`. `ignored` are on the grid of one row."""
        assert self.context.surface_grid is not None
        grid, box = (
            replace(self.context.surface_grid, shape=stack.shape),
            Box.from_shape(stack.shape),
        )
        ignored = stack.stack_runs([ignored] * (stack.shape[0] // stack.depth))
        entries = compute_histogram_entries(
            grid, box, box, (masks[0], masks[1]), ignored, thread_count, memory_bytes=memory_bytes
        )
        return self.score_entries(entries, len(masks[0].spans))


class LesionGroup(NamedTuple):
    """Lesions that one task finds again within a box."""

    box: Box
    labels: list[LabelKey]
    # For each side, one voxel of each component: an index into `labels`, then z, y and x.
    seeds: Sequence[np.ndarray]
    owners: Sequence[np.ndarray]  # the lesion of each seed, ascending from 0


def measure_group(
    scorer: LesionScorer, memory_bytes: int, task: tuple[MaskReader, LesionGroup]
) -> np.ndarray | None:
    """Return the scores of lesions that the box holds whole, or None if they exceed the budget."""
    try:
        masks, stack, ignored = find_group_masks(*task, memory_bytes)
        check_surface_memory(task[1].box, (masks[0], masks[1]), memory_bytes)
        return scorer.score_masks(masks, stack, ignored, 1, memory_bytes)
    except MemoryBudgetError:
        return None


def find_group_masks(
    reader: MaskReader, group: LesionGroup, memory_bytes: float
) -> tuple[list[MaskTable], StackedGrid, np.ndarray]:
    """Return the first arguments of `LesionScorer.score_masks`."""
    box, rules = group.box, reader.context.lesion_rules
    contents = reader.read_box(box, None, memory_bytes)
    reference, prediction = (
        [ids if rules.instances and ids is not None else masks.get_mask(x) for x in group.labels]
        for masks, ids in zip(contents.masks, contents.id_runs, strict=True)
    )
    if sum(map(len, reference + prediction)) * BYTES_PER_MATCHED_RUN > memory_bytes:
        raise MemoryBudgetError
    stack = StackedGrid(box.shape, len(group.labels), rules.dilation + 1)
    masks, tables = JoinedMasks(reference, prediction, contents.ignored), []
    lesions = np.arange(np.concatenate(group.owners).max() + 1)
    for side, (seeds, owners) in enumerate(zip(group.seeds, group.owners, strict=True)):
        components = find_lesions(masks, stack, rules, side)[0]
        voxels = tuple((seeds[:, 1:] - box.low + stack.border).T)
        positions = np.ravel_multi_index(voxels, stack.shape) + seeds[:, 0] * stack.row_size
        runs = components.runs
        found = runs[runs[:, START].searchsorted(positions, "right") - 1, LABEL]
        tables.append(components.gather_masks(np.stack([owners, found], axis=1), lesions))
    return tables, stack, contents.ignored
