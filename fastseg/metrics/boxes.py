"""Overlap of axis-aligned boxes. A box is its low corner, then its high corner."""

import numpy as np

from fastseg import kernels
from fastseg.errors import FastsegError
from fastseg.measurements.boxes import BoundingBoxes
from fastseg.metrics.tallies import Tally
from fastseg.volumes.formats.tensors import read_array


def compute_box_iou(tally: Tally, generalized: bool = False) -> np.ndarray:
    values = np.empty(len(tally.tp))
    kernels.boxes.compute_paired_overlaps(
        *map(_to_columns, tally[BoundingBoxes()]), generalized, values
    )
    return values


def compute_box_giou(tally: Tally) -> np.ndarray:
    has_both = tally[BoundingBoxes()].any(axis=2).all(axis=0)
    return np.where(has_both, compute_box_iou(tally, generalized=True), -1.0)


def compute_pairwise_overlap(a: np.ndarray, b: np.ndarray, generalized: bool = False) -> np.ndarray:
    """IoU or GIoU of each row of `a` with each row of `b`, both from `to_boxes`."""
    check_same_ndim(a, b)
    values = np.empty((len(a), len(b)))
    kernels.boxes.compute_all_overlaps(_to_columns(a), _to_columns(b), generalized, values)
    return values


def to_boxes(boxes: object, name: str) -> np.ndarray:
    """One box, several or none, checked, as an (n, 4) or (n, 6) array."""
    try:
        array = np.atleast_2d(np.asarray(read_array(boxes), float))
    except (TypeError, ValueError):
        raise FastsegError(f"{name}: every box needs the same 4 or 6 numbers.") from None
    if array.size == 0:
        return np.empty((0, 6))
    if array.ndim != 2 or array.shape[1] not in (4, 6):
        raise FastsegError(f"{name}: boxes have shape (n, 4) or (n, 6), not {np.shape(array)}.")
    half = array.shape[1] // 2
    is_valid = np.isfinite(array).all(axis=1) & (array[:, :half] <= array[:, half:]).all(axis=1)
    if not is_valid.all():
        raise FastsegError(
            f"{name}: {array[~is_valid][0].tolist()} is not a box. Give its low corner and then"
            " its high corner, not a center or a size."
        )
    return array


def check_same_ndim(a: np.ndarray, b: np.ndarray) -> None:
    if len(a) and len(b) and a.shape[1] != b.shape[1]:
        raise FastsegError("One side's boxes are 2D and the other's are 3D.")


def _to_columns(boxes: np.ndarray) -> np.ndarray:
    """The kernels' layout: one column per box, with a depth of 1 for a 2D one."""
    columns = np.zeros((2, 3, len(boxes)))
    columns[1] = 1
    half = boxes.shape[1] // 2
    columns[:, :half] = boxes.T.reshape(2, half, len(boxes))
    return columns.reshape(6, len(boxes))
