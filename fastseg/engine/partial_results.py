"""Takes a pair's measurements on one block, and merges those of many blocks."""

import functools
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fastseg.engine.label_resolver import SortKey
from fastseg.engine.loading.channels import ChannelEvidence
from fastseg.engine.pair import AlignedPair, LayerRuns
from fastseg.errors import InputError
from fastseg.measurements.contract import BlockData, MeasuredBlock, Rows
from fastseg.measurements.conventions import find_convention
from fastseg.measurements.counts import OverlapCounts
from fastseg.measurements.memory_limit import BYTES_PER_LABEL, check_memory
from fastseg.metrics.table import find_metric
from fastseg.metrics.tallies import Tally
from fastseg.parallel.resources import Resources
from fastseg.rle.box import Box
from fastseg.rle.masks import PREDICTION, LabelKey, MaskTable, unite_ids
from fastseg.rle.runs import (
    BYTES_PER_RUN,
    MemoryBudgetError,
    count_voxels,
    fill_box,
    move_runs,
    to_runs,
    unite_intervals,
)
from fastseg.volumes.limits import MAX_LABELS
from fastseg.volumes.model import Triple

StoredIds = tuple[np.ndarray, np.ndarray]  # of each side, ascending
_NO_ROWS = np.empty(0, np.int64)


class PartialResults(NamedTuple):
    """The mergeable results of one or more blocks."""

    core: Box
    margin_mm: float
    rows: Rows
    partials: list[Any]  # one for each of the pair's measurements
    stored_ids: StoredIds
    excluded_count: int  # voxels that are in no count, not even as true negatives
    evidence: tuple[ChannelEvidence, ...]

    def drop_rows(self) -> "PartialResults":
        return self._replace(rows=Rows.from_labels([]), partials=[])


def get_margin(pair: AlignedPair, core: Box) -> tuple[float, Triple]:
    """Return how far around `core` its block is read, in mm and in voxels."""
    context = pair.context
    requests = (measurement.get_margin_mm(core, context) for measurement in pair.measurements)
    if core == context.volume_box:
        return math.inf, (0, 0, 0)
    if not (margins := [mm for mm in requests if mm is not None]):
        return 0.0, (0, 0, 0)
    assert context.surface_grid is not None
    return max(margins), context.surface_grid.get_margin(max(margins))


def measure_block(
    pair: AlignedPair,
    core: Box,
    memory_bytes: float = math.inf,
    thread_count: int = 1,
    reference_cache: dict[int, LayerRuns] | None = None,
) -> PartialResults:
    return read_block(pair, core, memory_bytes, thread_count, reference_cache)[1](slice(None))


def measure_label_ranges(
    bounds: Sequence[SortKey], pair: AlignedPair, core: Box, memory_bytes: float
) -> list[PartialResults]:
    """Return a result for the labels between each two `bounds`. Only its rows are meaningful."""
    labels, measure_rows = read_block(pair, core, memory_bytes)
    indices = [bisect_left(labels, bound, key=pair.resolver.get_sort_key) for bound in bounds]
    return [
        measure_rows(slice(start, stop))._replace(stored_ids=(_NO_ROWS, _NO_ROWS))
        for start, stop in pairwise(indices)
        if start < stop
    ]


def read_block(
    pair: AlignedPair,
    core: Box,
    memory_bytes: float,
    thread_count: int = 1,
    reference_cache: dict[int, LayerRuns] | None = None,
) -> tuple[list[LabelKey], Callable[[slice], PartialResults]]:
    """Return the block's labels in order, and a function that measures a slice of them."""
    context = pair.context
    margin_mm, margin = get_margin(pair, core)
    box = core.add_margin(margin).intersect(context.volume_box) if any(margin) else core
    contents = pair.read_box(box, core, memory_bytes, thread_count, reference_cache)
    reference, prediction = contents.masks
    stored_ids = reference.sort_ids(), prediction.sort_ids()
    _check_label_count(pair, stored_ids)
    # A label that lies only in the margin has no voxel and no surface point in `core`.
    near_core = core.add_margin((1, 1, 1))
    keys = {*reference.list_keys_near(near_core, box), *prediction.list_keys_near(near_core, box)}
    if contents.probabilities:
        keys |= contents.probabilities.nonzero_keys
    run_count = len(reference.intervals) + len(prediction.intervals)
    if len(keys) * BYTES_PER_LABEL + run_count * BYTES_PER_RUN > memory_bytes:
        raise MemoryBudgetError
    id_runs = tuple(x if x is None else move_runs(x, box, core) for x in contents.id_runs)
    ignored = move_runs(contents.ignored, box, core)
    confidences = {key: move_runs(runs, box, core) for key, runs in contents.confidences.items()}

    all_labels = pair.resolver.order_keys(keys)
    sums = contents.probabilities.collect_sums(all_labels) if contents.probabilities else {}

    def measure_rows(rows: slice) -> PartialResults:
        labels = all_labels[rows]
        padded_masks = reference.select_rows(labels), prediction.select_rows(labels)
        masks = tuple(table.move_masks(box, core) for table in padded_masks)
        block = BlockData(
            *(context, Rows.from_labels(labels), core, (masks[0], masks[1]), id_runs, ignored),
            *(box, padded_masks, contents.ignored),
            {measurement: table[rows] for measurement, table in sums.items()},
            *(memory_bytes, thread_count, confidences),
        )
        excluded_count = count_voxels(ignored)
        if context.reference_box.shape != context.grid.shape:
            excluded_count += _count_outside_background(
                context.reference_box, core, masks[PREDICTION]
            )
        partials = [measurement.measure_block(block) for measurement in pair.measurements]
        return PartialResults(
            core, margin_mm, block.rows, partials, stored_ids, excluded_count, contents.evidence
        )

    return all_labels, measure_rows


def merge_final_results(pair: AlignedPair, results: list[PartialResults]) -> list[PartialResults]:
    """Merge the results that need no refinement, so that a task returns fewer."""
    final: list[PartialResults] = []
    others: list[PartialResults] = []
    for result in results:
        blocks = (_select_block(result, x, _NO_ROWS) for x in range(len(pair.measurements)))
        is_final = all(x.is_final(y) for x, y in zip(pair.measurements, blocks, strict=True))
        (final if is_final else others).append(result)
    return [merge_results(pair, final), *others] if len(final) > 1 else results


def _select_block(result: PartialResults, index: int, row_indices: np.ndarray) -> MeasuredBlock:
    partial = result.partials[index]
    return MeasuredBlock(result.core, result.margin_mm, result.rows, row_indices, partial)


def merge_results(
    pair: AlignedPair, results: Sequence[PartialResults], resources: Resources | None = None
) -> PartialResults:
    """With `resources`, the blocks together cover the pair, and are refined first."""
    keys = {key for result in results for key in result.rows.labels}
    labels = sorted(keys, key=pair.resolver.get_sort_key)
    if resources:
        check_label_memory(len(labels), pair, resources)
    row_by_key = {key: row for row, key in enumerate(labels)}
    row_indices = [
        np.array([row_by_key[key] for key in result.rows.labels], np.int64) for result in results
    ]
    partials = []
    for index, measurement in enumerate(pair.measurements):
        blocks = [_select_block(x, index, y) for x, y in zip(results, row_indices, strict=True)]
        if resources:
            blocks = measurement.refine_partials(blocks, pair, resources)
            resources.release_freed_memory()
        partials.append(measurement.merge_partials(blocks, len(labels)))
    reference_ids, prediction_ids = (
        unite_ids([result.stored_ids[side] for result in results]) for side in range(2)
    )
    _check_label_count(pair, (reference_ids, prediction_ids))
    evidence_by_layer = zip(*(result.evidence for result in results), strict=True)
    return PartialResults(
        *(pair.context.volume_box, math.inf, Rows.from_labels(labels), partials),
        (reference_ids, prediction_ids),
        sum(result.excluded_count for result in results),
        tuple(functools.reduce(ChannelEvidence.merge_with, layer) for layer in evidence_by_layer),
    )


def check_label_memory(label_count: int, pair: AlignedPair, resources: Resources) -> None:
    subject = f"the tables of its {label_count:,} labels"
    check_memory(label_count * BYTES_PER_LABEL, subject, pair.context, resources)


def compute_tally(pair: AlignedPair, merged: PartialResults, resources: Resources) -> Tally:
    context, settings = pair.context, pair.settings
    results = {
        measurement: measurement.finalize_result(partial, merged.rows, context, resources)
        for measurement, partial in zip(pair.measurements, merged.partials, strict=True)
    }
    tolerances = None
    if any(find_metric(name).uses_tolerances for name in settings.metrics):
        tolerances = np.array(pair.resolver.get_tolerances(merged.rows.labels), float)
    tp, fp, fn = results[OverlapCounts()].T
    total = context.volume_box.voxel_count - merged.excluded_count
    convention = find_convention(settings.convention)
    return Tally(tp, fp, fn, total, context.voxel_mm3, convention, tolerances, results)


def _count_outside_background(reference_box: Box, core: Box, prediction: MaskTable) -> int:
    """Outside the reference's grid only false positives count, and no true negatives."""
    counted = unite_intervals(
        [fill_box(reference_box, core), *map(to_runs, prediction.list_masks())]
    )
    return core.voxel_count - count_voxels(counted)


def _check_label_count(pair: AlignedPair, stored_ids: StoredIds) -> None:
    for layers, ids in zip((pair.reference, pair.prediction), stored_ids, strict=True):
        if len(ids) > MAX_LABELS:
            raise InputError(
                layers[0].layer.volume.name,
                f"it holds more than the limit of {MAX_LABELS:,} labels",
                "Check that it is a segmentation, and not a scan",
            )
