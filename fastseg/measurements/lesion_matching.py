"""Finds each side's lesions, and matches them under `LesionRules`."""

from bisect import bisect_left
from typing import Any, NamedTuple

import numpy as np

from fastseg import kernels
from fastseg.kernels.columns import LABEL, START
from fastseg.measurements.assignment import select_optimal_edges
from fastseg.measurements.components import Components, StackedGrid
from fastseg.measurements.contract import CaseContext
from fastseg.measurements.joined_masks import JoinedMasks
from fastseg.measurements.surface_grid import TOLERANCE_FACTOR
from fastseg.rle.masks import REFERENCE
from fastseg.rle.runs import to_runs


class LesionMatches(NamedTuple):
    reference: Components
    prediction: Components
    links: np.ndarray  # sorted rows of (scored lesion, one of its predicted components)
    scored_indices: np.ndarray  # of the reference's lesions; the next three follow these
    predicted_counts: np.ndarray  # voxels of the linked components
    dice: np.ndarray
    iou: np.ndarray
    false_positive_indices: np.ndarray  # of the prediction's components

    @property
    def is_matched(self) -> np.ndarray:
        return self.predicted_counts > 0

    def select_lesions(self, scored: np.ndarray, false_positives: np.ndarray) -> "LesionMatches":
        """Keep consecutive entries of `scored_indices`, and any of `false_positive_indices`."""
        lesions = self.scored_indices[scored]
        bounds = [lesions[0], lesions[-1] + 1] if len(lesions) else [0, 0]
        links = self.links[slice(*(bisect_left(self.links[:, 0], bound) for bound in bounds))]
        return LesionMatches(
            *(self.reference, self.prediction, links, lesions),
            *(self.predicted_counts[scored], self.dice[scored], self.iou[scored]),
            self.false_positive_indices[false_positives],
        )


def find_lesions(
    masks: JoinedMasks, stack: StackedGrid, rules: Any, side: int
) -> tuple[Components, np.ndarray]:
    """Return one side's lesions, and the runs by which they claim the other side's."""
    runs = claims = stack.stack_runs(masks.prediction if side else masks.reference)
    ids = None
    if side == REFERENCE and rules.matching == "dilation":
        # BraTS 2023: a lesion is whatever one dilated component contains.
        claims = to_runs(stack.dilate_runs(runs, rules.dilation))
        count = stack.number_components(claims, rules.connectivity)
        runs[:, LABEL] = claims[claims[:, START].searchsorted(runs[:, START], "right") - 1, LABEL]
    elif rules.instances:
        ids, runs[:, LABEL] = np.unique(runs[:, LABEL], return_inverse=True)
        count = len(ids)
    else:
        count = stack.number_components(runs, rules.connectivity)
    return stack.describe_components(runs, count, ids), claims


def is_small(components: Components, context: CaseContext) -> np.ndarray:
    """Whether each component is dropped under `min_volume`."""
    limit_mm3 = context.lesion_rules.min_volume * TOLERANCE_FACTOR
    return components.voxel_counts * context.voxel_mm3 <= limit_mm3


def match_lesions(
    reference: Components, claims: np.ndarray, prediction: Components, context: CaseContext
) -> LesionMatches:
    """`reference` and `claims` are the result of `find_lesions`."""
    claimed = intersections = kernels.components.count_intersections(
        reference.runs, prediction.runs
    )
    if context.lesion_rules.matching == "dilation":
        claimed = kernels.components.count_intersections(claims, prediction.runs)
    return match_intersections(reference, prediction, intersections, claimed, context)


def select_eligible(
    reference: Components, prediction: Components, intersections: np.ndarray, rules: Any
) -> np.ndarray:
    """Return the rows of `intersections` that may be matches."""
    if rules.matching in ("overlap", "dilation"):
        return intersections
    is_eligible = _compute_iou(reference, prediction, intersections) >= rules.iou
    return intersections if is_eligible.all() else intersections[is_eligible]


def _compute_iou(reference: Components, prediction: Components, table: np.ndarray) -> np.ndarray:
    lesions, components, shared = table.T[:3]
    return shared / (reference.voxel_counts[lesions] + prediction.voxel_counts[components] - shared)


def match_intersections(
    reference: Components,
    prediction: Components,
    intersections: np.ndarray,
    claimed: np.ndarray,
    context: CaseContext,
) -> LesionMatches:
    """Both tables hold rows of (lesion, predicted component, voxel count)."""
    rules, links = context.lesion_rules, claimed
    is_false_positive = ~is_small(prediction, context)
    if rules.matching == "dilation":
        is_false_positive[:] = True
    elif rules.matching != "overlap":
        eligible = select_eligible(reference, prediction, intersections, rules)
        iou = _compute_iou(reference, prediction, eligible)
        if rules.drop_duplicates:
            is_false_positive[eligible[:, 1]] = False
        if rules.matching == "optimal":
            selected = select_optimal_edges(eligible[:, 0], eligible[:, 1], 1 + iou)
        else:  # the highest IoU first; ties keep the order of `intersections`
            count = max(len(reference.ids), len(prediction.ids))
            order = np.argsort(-iou, kind="stable")
            selected = kernels.components.match_greedily(eligible, order, count)
        links = intersections = eligible[selected]
    lesions, components, _ = links.T
    is_false_positive[components] = False
    is_scored, count = ~is_small(reference, context), len(reference.ids)
    predicted = np.bincount(lesions, prediction.voxel_counts[components], count)[is_scored]
    shared = np.bincount(intersections[:, 0], intersections[:, -1], count)[is_scored]
    total = reference.voxel_counts[is_scored] + predicted
    links = links[is_scored[lesions], :-1]
    return LesionMatches(
        *(reference, prediction, links[np.lexsort(links.T[::-1])], np.flatnonzero(is_scored)),
        *(predicted, 2 * shared / total, shared / (total - shared)),
        np.flatnonzero(is_false_positive),
    )
