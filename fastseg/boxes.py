"""Overlap of boxes, and the average precision of detections.

A box is its low corner, then its high corner: 4 numbers in 2D and 6 in 3D. Its size along an axis
is high - low, so the voxels `[2:5]` span 2 to 5.
"""

import math
from collections.abc import Hashable, Mapping, Sequence, Sized
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from fastseg.cohort import detection
from fastseg.cohort.detection import COCO
from fastseg.errors import FastsegError
from fastseg.metrics.boxes import compute_pairwise_overlap, to_boxes
from fastseg.settings.boundary import public_function
from fastseg.volumes.formats.tensors import read_array

__all__ = ["COCO", "average_precision", "giou", "iou", "mask_average_precision"]


@public_function
def iou(a: ArrayLike, b: ArrayLike) -> Any:
    """Compute the pairwise intersection over union of boxes. Two empty boxes have IoU 0.

    Parameters
    ----------
    a, b : array_like
        n and m boxes, each with 4 or 6 coordinates.

    Returns
    -------
    numpy.ndarray or float
        Shape (n, m). An argument that is a single box contributes no axis.

    Examples
    --------
    >>> fastseg.boxes.iou([0, 0, 2, 2], [[0, 0, 2, 1], [5, 5, 6, 6]]).tolist()
    [0.5, 0.0]
    """
    return _compute_overlap(a, b, generalized=False)


@public_function
def giou(a: ArrayLike, b: ArrayLike) -> Any:
    """Compute the pairwise generalized IoU of boxes (Rezatofighi et al., 2019).

    It is the IoU minus the fraction of the enclosing box that neither box covers.

    Parameters
    ----------
    a, b : array_like
        As for `iou`.

    Returns
    -------
    numpy.ndarray or float

    Examples
    --------
    >>> float(fastseg.boxes.giou([0, 0, 1, 1], [3, 0, 4, 1]))
    -0.5
    """
    return _compute_overlap(a, b, generalized=True)


@public_function
def average_precision(
    references: Any,
    predictions: Any,
    confidences: Any,
    *,
    iou: float | Sequence[float] = 0.5,
    reference_classes: Any = None,
    prediction_classes: Any = None,
    average: Literal["macro"] | None = "macro",
    max_detections: int | None = None,
) -> float | dict[Hashable, float]:
    """Compute COCO's average precision of boxes: the mean precision at 101 recall levels.

    Parameters
    ----------
    references, predictions : sequence
        A list with each case's boxes, or the boxes of one case. Cases are pooled.
    confidences, reference_classes, prediction_classes : sequence
        One value per box, in the same layout. The classes are optional.
    iou : float or sequence of float
        The minimum IoU of a match. Several are averaged: `iou=COCO` gives mAP@[.5:.95].
    average : {"macro", None}
        The mean over the classes that have a reference, or one value per class.
    max_detections : int, optional
        The number of most confident predictions to keep per case and class. COCO keeps 100.

    Returns
    -------
    float or dict
        A dict by class if `average` is None. AP is NaN if there is no reference.

    Examples
    --------
    >>> fastseg.boxes.average_precision([[0, 0, 2, 2]], [[5, 5, 6, 6], [0, 0, 2, 2]], [0.9, 0.8])
    0.5
    """
    thresholds = detection.check_thresholds(iou)
    if isinstance(confidences, Mapping) or not hasattr(confidences, "__len__"):
        raise FastsegError("confidences must be a sequence, with one entry per box or per case.")
    is_single_case = np.ndim(next(iter(confidences), 0)) == 0
    columns = references, predictions, confidences, reference_classes, prediction_classes
    cases = []
    for name, (reference, prediction, scores, *classes) in _split_cases(
        columns, is_single_case
    ).items():
        reference, prediction = (
            to_boxes(reference, f"{name}, reference"),
            to_boxes(prediction, f"{name}, prediction"),
        )
        scores = _validate_box_values(scores, prediction, f"{name}: the confidences")
        classes = [
            _validate_box_values(values, boxes, f"{name}: the classes")
            for values, boxes in zip(classes, (reference, prediction), strict=True)
        ]
        cases.append(
            detection.detect_boxes(
                reference, prediction, _validate_confidences(scores, name), *classes
            )
        )
    return _compute_average_precision(cases, thresholds, average, max_detections)


@public_function
def mask_average_precision(
    references: Any,
    predictions: Any,
    confidences: Mapping[int, float] | Sequence[Mapping[int, float]],
    *,
    iou: float | Sequence[float] = 0.5,
    reference_classes: Any = None,
    prediction_classes: Any = None,
    average: Literal["macro"] | None = "macro",
    max_detections: int | None = None,
) -> float | dict[Hashable, float]:
    """Compute COCO's average precision of instance masks.

    Parameters
    ----------
    references, predictions : sequence
        A list with each case's volume of instance ids, as an array or a path, or the volume of
        one case. A prediction of None has no detections.
    confidences, reference_classes, prediction_classes : mapping or sequence of mappings
        For each case, a mapping from instance id to value. The classes are optional.
    iou, average, max_detections
        As for `average_precision`.

    Returns
    -------
    float or dict
        A dict by class if `average` is None. AP is NaN if there is no reference.

    Examples
    --------
    >>> instances = np.array([[1, 1, 0, 2]])
    >>> fastseg.boxes.mask_average_precision(instances, instances, {1: 0.9, 2: 0.4})
    1.0
    """
    thresholds = detection.check_thresholds(iou)
    columns = references, predictions, confidences, reference_classes, prediction_classes
    cases = []
    is_single_case = isinstance(confidences, Mapping)
    if is_single_case and any(map(_is_case_list, (references, predictions))):
        raise FastsegError("A list of volumes needs a list of confidences, one mapping per case.")
    for name, case in _split_cases(columns, is_single_case).items():
        reference, prediction, scores, case_reference_classes, case_prediction_classes = case
        tables = [scores, *(classes for classes in case[3:] if classes is not None)]
        if not all(isinstance(table, Mapping) for table in tables):
            raise FastsegError(
                f"{name}: confidences and classes must be mappings, such as {{1: 0.9}}."
            )
        values = _validate_confidences(list(scores.values()), name)
        scores = dict(zip(scores, values, strict=True))
        cases.append(
            detection.detect_masks(
                reference, prediction, scores, case_reference_classes, case_prediction_classes, name
            )
        )
    return _compute_average_precision(cases, thresholds, average, max_detections)


def _compute_overlap(a: ArrayLike, b: ArrayLike, generalized: bool) -> Any:
    values = compute_pairwise_overlap(to_boxes(a, "a"), to_boxes(b, "b"), generalized)
    rows, columns = (0 if np.shape(side) in ((4,), (6,)) else slice(None) for side in (a, b))
    return values[rows, columns]


def _is_case_list(source: Any) -> bool:
    """Whether `source` lists images, which NumPy would stack as the slices of one volume."""
    return isinstance(source, list | tuple) and any(getattr(x, "ndim", 0) > 1 for x in source)


def _split_cases(columns: tuple[Any, ...], is_single_case: bool) -> dict[str, tuple[Any, ...]]:
    """Return each case's entry of every column, keyed by the case's name in messages."""
    if is_single_case:
        return {"The case": columns}
    given = [column for column in columns if column is not None]
    if any(isinstance(column, Mapping) or not isinstance(column, Sized) for column in given):
        raise FastsegError("With several cases, every argument must be a list of one per case.")
    lengths = list(map(len, given))
    if len(set(lengths)) > 1 or not lengths[0]:
        raise FastsegError(
            f"Expected one entry for each case in every list, got lengths {lengths}."
        )
    filled = ([None] * lengths[0] if column is None else column for column in columns)
    return {f"Case {index}": case for index, case in enumerate(zip(*filled, strict=True))}


def _validate_box_values(values: Any, boxes: np.ndarray, name: str) -> list[Any]:
    if values is None:
        return [None] * len(boxes)
    # As objects, since NumPy converts the numbers in a list with text to text.
    is_list = isinstance(values, list | tuple)
    array = (
        np.array(list(map(detection.to_scalar, values)), object) if is_list else read_array(values)
    )
    if array.size != len(boxes):
        raise FastsegError(f"{name} need one value for each of the {len(boxes)} boxes.")
    return array.ravel().tolist()


def _validate_confidences(confidences: list[Any], name: str) -> np.ndarray:
    values = list(map(detection.to_scalar, confidences))
    if not all(isinstance(value, int | float) and math.isfinite(value) for value in values):
        raise FastsegError(f"{name}: every confidence must be a finite number.")
    return np.array(values, float)


def _compute_average_precision(
    cases: list[detection.Detections],
    thresholds: np.ndarray,
    average: str | None,
    max_detections: int | None,
) -> float | dict[Hashable, float]:
    if average not in ("macro", None):
        raise FastsegError(f"average must be 'macro' or None, got {average!r}.")
    results = detection.compute_precisions(cases, thresholds, max_detections)
    if average is None:
        return {name: float(result.average.mean()) for name, result in results.items()}
    return float(detection.average_over_classes(results, len(thresholds)).average.mean())
