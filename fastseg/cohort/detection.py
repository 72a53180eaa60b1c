"""Average precision over a cohort, as COCO defines it, for boxes and for instance masks."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastseg.errors import FastsegError
from fastseg.metrics.boxes import check_same_ndim, compute_pairwise_overlap
from fastseg.volumes.model import Source

COCO = tuple(np.linspace(0.5, 0.95, 10).tolist())
_RECALLS = np.linspace(0, 1, 101)
_BOX_BATCH_SIZE = 128


class Detections(NamedTuple):
    """One case's objects, and the IoU of each reference and prediction that overlap."""

    reference_classes: list[Hashable]
    prediction_classes: list[Hashable]
    confidences: np.ndarray
    references: np.ndarray  # this and the next two have an entry for each pair
    predictions: np.ndarray
    ious: np.ndarray


class Precision(NamedTuple):
    """One class's result."""

    references: int
    predictions: int
    average: np.ndarray  # AP at each IoU; NaN without a reference


def detect_boxes(
    reference: np.ndarray,
    prediction: np.ndarray,
    confidences: np.ndarray,
    reference_classes: list[Hashable],
    prediction_classes: list[Hashable],
) -> Detections:
    check_same_ndim(reference, prediction)
    pairs = [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]
    # Neighbors along one axis overlap few references, so crowded cases avoid most pairs.
    order = np.argsort(prediction[:, 0])
    half = reference.shape[1] // 2
    lows, highs = reference[:, 0].copy(), reference[:, half].copy()
    for start in range(0, len(order) if len(reference) else 0, _BOX_BATCH_SIZE):
        group = order[start : start + _BOX_BATCH_SIZE]
        boxes = prediction[group]
        near = np.flatnonzero((lows < boxes[:, half].max()) & (highs > boxes[0, 0]))
        ious = compute_pairwise_overlap(reference[near], boxes)
        rows, columns = np.nonzero(ious > 0)
        pairs.append((near[rows], group[columns], ious[rows, columns]))
    joined = map(np.concatenate, zip(*pairs, strict=True))
    return Detections(reference_classes, prediction_classes, confidences, *joined)


def detect_masks(
    reference: Source,
    prediction: Source | None,
    confidences: Mapping[int, float],
    reference_classes: Mapping[int, Hashable] | None,
    prediction_classes: Mapping[int, Hashable] | None,
    name: str,
) -> Detections:
    """Compare two volumes of instance ids. Without a prediction, every reference is missed."""
    from fastseg.engine.queries import count_overlaps

    *sides, voxels = count_overlaps(reference, reference if prediction is None else prediction)
    if prediction is None:
        sides[1] = np.zeros_like(sides[1])
    is_overlap = (sides[0] != 0) & (sides[1] != 0)
    ids, indices, sizes = [], [], []
    for side in sides:
        unique_ids, inverse = np.unique(side[side != 0], return_inverse=True)
        ids.append(unique_ids.tolist())
        indices.append(np.searchsorted(unique_ids, side[is_overlap]))
        sizes.append(np.bincount(inverse, voxels[side != 0])[indices[-1]])
    return Detections(
        _look_up_instances(ids[0], reference_classes, name, "reference instance {} has no class"),
        _look_up_instances(ids[1], prediction_classes, name, "predicted instance {} has no class"),
        np.array(
            _look_up_instances(ids[1], confidences, name, "predicted instance {} has no confidence")
        ),
        indices[0],
        indices[1],
        voxels[is_overlap] / (sizes[0] + sizes[1] - voxels[is_overlap]),
    )


def _look_up_instances(
    ids: list[int], table: Mapping[int, Any] | None, name: str, message: str
) -> list[Any]:
    if table is None:
        return [None] * len(ids)
    # A tensor hashes by identity, so equal ids or classes would not match.
    values = {to_scalar(key): to_scalar(value) for key, value in table.items()}
    try:
        return [values[instance] for instance in ids]
    except KeyError as error:
        raise FastsegError(f"{name}: {message.format(error)}. Every id needs one.") from None


def to_scalar(value: Any) -> Any:
    """Convert an array or tensor with one element to a Python scalar."""
    return value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value


def check_thresholds(iou: float | Sequence[float]) -> np.ndarray:
    thresholds = np.ravel(iou)
    numeric = thresholds.dtype.kind in "iuf" and len(thresholds)
    if not numeric or not ((thresholds > 0) & (thresholds <= 1)).all():
        raise FastsegError(f"An IoU threshold must be above 0 and at most 1, got {iou!r}.")
    # Through its decimal form, since an IoU of exactly 0.6 is below 0.6 in float32.
    return thresholds.astype(str).astype(float)


def compute_precisions(
    cases: Sequence[Detections], thresholds: np.ndarray, max_detections: int | None = None
) -> dict[Hashable, Precision]:
    """Each class's AP. Equal confidences keep the order of the cases and of their objects."""
    from fastseg.kernels.components import match_greedily

    limit = to_scalar(max_detections)
    if limit is not None and not (isinstance(limit, int | float) and limit >= 1):
        raise FastsegError(f"max_detections must be a number of at least 1, got {limit!r}.")
    codes: dict[Hashable, int] = {}
    reference_codes = _encode_classes([case.reference_classes for case in cases], codes)
    prediction_codes = _encode_classes([case.prediction_classes for case in cases], codes)
    if None in codes and len(codes) > 1:
        raise FastsegError("Only one side has classes. Give them for both, or for neither.")
    if any(name != name for name in codes):
        raise FastsegError("A class is NaN. Give every object a class.")
    is_text = np.array([isinstance(name, str) for name in codes], bool)
    kinds = [np.unique(is_text[side]).tolist() for side in (reference_codes, prediction_codes)]
    if sorted(kinds) == [[False], [True]]:
        raise FastsegError("The classes are text on one side only. Give both sides the same type.")
    confidences = np.concatenate([case.confidences for case in cases])
    counts = [len(case.confidences) for case in cases]
    order = np.argsort(-confidences, kind="stable")
    if max_detections:
        groups = np.repeat(np.arange(len(cases)), counts) * len(codes) + prediction_codes
        order = order[_compute_group_indices(groups[order]) < max_detections]
    rank = np.full(len(prediction_codes), -1)
    rank[order] = np.arange(len(order))

    references, predictions, ious = _concatenate_pairs(cases)
    # The most confident prediction chooses first; of equal IoUs, COCO takes the last reference.
    pair_order = np.lexsort((-references, -ious, rank[predictions]))
    is_same_class = reference_codes[references] == prediction_codes[predictions]
    pair_order = pair_order[(is_same_class & (rank[predictions] >= 0))[pair_order]]
    matched = np.zeros((len(thresholds), len(prediction_codes)), bool)
    pairs, count = (
        np.column_stack([references, predictions]),
        max(len(reference_codes), len(prediction_codes)),
    )
    for row, threshold in zip(matched, thresholds, strict=True):
        candidates = pair_order[ious[pair_order] >= min(threshold, 1 - 1e-10)]
        row[predictions[match_greedily(pairs, candidates, count)]] = True

    results = {}
    for name, code in codes.items():
        hits = matched[:, order[prediction_codes[order] == code]]
        total = int(np.sum(reference_codes == code))
        areas = [_compute_average_precision(row, total) if total else math.nan for row in hits]
        results[name] = Precision(total, hits.shape[1], np.array(areas))
    return results


def average_over_classes(results: Mapping[Hashable, Precision], threshold_count: int) -> Precision:
    """The mean of the classes that have a reference."""
    scored = [result.average for result in results.values() if result.references]
    return Precision(
        sum(result.references for result in results.values()),
        sum(result.predictions for result in results.values()),
        np.mean(scored, axis=0) if scored else np.full(threshold_count, math.nan),
    )


def _encode_classes(classes: list[list[Hashable]], codes: dict[Hashable, int]) -> np.ndarray:
    return np.array([codes.setdefault(c, len(codes)) for case in classes for c in case], np.int64)


def _concatenate_pairs(cases: Sequence[Detections]) -> list[np.ndarray]:
    """Concatenate the pairs of all cases, with cohort-wide object indices."""
    pairs, references, predictions = [], 0, 0
    for case in cases:
        pairs.append((case.references + references, case.predictions + predictions, case.ious))
        references += len(case.reference_classes)
        predictions += len(case.prediction_classes)
    return [np.concatenate(column) for column in zip(*pairs, strict=True)]


def _compute_group_indices(groups: np.ndarray) -> np.ndarray:
    """Return each entry's index within its group."""
    order = np.argsort(groups, kind="stable")
    indices = np.empty_like(order)
    indices[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return indices


def _compute_average_precision(hits: np.ndarray, references: int) -> float:
    """The mean, over 101 recalls, of the best precision at that recall or beyond."""
    true_positives = np.cumsum(hits)
    precision = np.append(true_positives / np.arange(1, len(hits) + 1), 0)
    best = np.maximum.accumulate(precision[::-1])[::-1]
    return float(best[np.searchsorted(true_positives / references, _RECALLS)].mean())
