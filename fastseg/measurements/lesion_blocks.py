"""Describes the lesions within one block of a pair."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastseg.kernels.columns import LABEL, START
from fastseg.measurements.components import StackedGrid
from fastseg.measurements.contract import (
    BlockData,
    CaseContext,
)
from fastseg.measurements.joined_masks import JoinedMasks, collect_masks
from fastseg.measurements.lesion_fragments import (
    Fragments,
    find_fragments,
    list_intersections,
)
from fastseg.measurements.memory_limit import (
    BYTES_PER_MATCHED_RUN,
)
from fastseg.rle.box import Box
from fastseg.rle.masks import PREDICTION, REFERENCE
from fastseg.rle.runs import NO_RUNS, MemoryBudgetError, unite_intervals


class BlockLesions(NamedTuple):
    # The reference, the prediction and, if requested, the reference without dilation.
    sides: list[Fragments]
    intersections: np.ndarray  # as `list_intersections` returns them, like the next
    claimed: np.ndarray  # of the reference's claims and the prediction
    run_count: int
    confidences: np.ndarray  # the greatest of each predicted fragment, for a detection map


def remove_dilation(rules: Any) -> Any:
    return replace(rules, matching="overlap", dilation=0)


def collect_lesion_masks(block: BlockData, has_confidences: bool = False) -> JoinedMasks:
    """Return each row's runs, labeled with their instance ids or confidences if they have any."""
    labels, has_ids = block.rows.labels, block.context.lesion_rules.instances
    reference, prediction = (
        [runs] * len(labels) if has_ids and runs is not None else masks.list_masks()
        for masks, runs in zip(block.masks, block.id_runs, strict=True)
    )
    if has_confidences:
        prediction = [block.confidences.get(key, NO_RUNS) for key in labels]
    if sum(map(len, reference + prediction)) * BYTES_PER_MATCHED_RUN > block.memory_bytes:
        raise MemoryBudgetError
    return collect_masks(block, reference, prediction)


def describe_block(
    masks: JoinedMasks,
    context: CaseContext,
    core: Box,
    with_undilated: bool = False,
    has_confidences: bool = False,
) -> BlockLesions:
    """With `has_confidences`, the prediction's runs are labeled as `BlockData.confidences` are."""
    rules = predicted_rules = context.lesion_rules
    stack = StackedGrid(context.grid.shape, len(masks.reference), rules.dilation + 1)
    confidence_runs = NO_RUNS
    if has_confidences:
        confidence_runs = stack.stack_runs(masks.prediction)
        predicted_rules = replace(rules, instances=False)
        masks = masks._replace(prediction=[unite_intervals([runs]) for runs in masks.prediction])
    reference, runs, claims = find_fragments(masks, stack, rules, REFERENCE, core)
    prediction, predicted_runs, _ = find_fragments(masks, stack, predicted_rules, PREDICTION, core)
    sides = [reference, prediction]
    if with_undilated:
        sides.append(find_fragments(masks, stack, remove_dilation(rules), REFERENCE, core)[0])
    claimed = intersections = list_intersections(runs, predicted_runs, stack.row_size)
    if claims is not runs:
        claimed = list_intersections(claims, predicted_runs, stack.row_size)
    owners = predicted_runs[:, START].searchsorted(confidence_runs[:, START], "right") - 1
    confidences = np.zeros(len(prediction.rows) * has_confidences)
    np.maximum.at(confidences, predicted_runs[owners, LABEL], confidence_runs[:, LABEL].view(float))
    return BlockLesions(sides, intersections, claimed, len(runs) + len(predicted_runs), confidences)
