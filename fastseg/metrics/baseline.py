"""Dice, HD95, ASSD and NSD in plain NumPy and SciPy, as the baseline of the benchmarks.

It crops each label to its bounding box, skips points that both surfaces share, and queries k-d
trees on every core. It shares only the table of marching-cubes areas with the engine.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from fastseg.measurements.areas import LOW_WEIGHT_BITS, compute_area_weights
from fastseg.measurements.conventions import Convention, find_convention
from fastseg.measurements.surface_grid import TOLERANCE_FACTOR

BASELINE_METRICS = ["dice", "hd95", "assd", "nsd@2"]
_TOLERANCE_MM = 2 * TOLERANCE_FACTOR


def score_label_maps(
    reference: np.ndarray,
    prediction: np.ndarray,
    label_count: int,
    spacing: Sequence[float] | None,
    convention: str,
) -> np.ndarray:
    """Return `BASELINE_METRICS` for the ids 1 to `label_count`; without `spacing`, only Dice."""
    rows = []
    for masks in iterate_cropped_masks(reference, prediction, label_count):
        counts = [np.count_nonzero(mask) for mask in masks]
        row: list[float] = [2 * np.count_nonzero(masks[0] & masks[1]) / sum(counts)]
        if spacing is not None:
            is_measurable, rules = all(counts), find_convention(convention)
            row += _score_surfaces(masks, spacing, rules) if is_measurable else [np.inf, np.inf, 0]
        rows.append(row)
    return np.array(rows)


def iterate_cropped_masks(
    reference: np.ndarray, prediction: np.ndarray, label_count: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each label's masks in their bounding box, which one pass over each volume finds."""
    boxes = (ndimage.find_objects(side, label_count) for side in (reference, prediction))
    for label, pair in enumerate(zip(*boxes, strict=True), 1):
        box = tuple(
            slice(min(span.start for span in spans), max(span.stop for span in spans))
            for spans in zip(*filter(None, pair), strict=True)
        )
        yield reference[box] == label, prediction[box] == label


def _score_surfaces(
    masks: Sequence[np.ndarray], spacing: Sequence[float], convention: Convention
) -> list[float]:
    surfaces = [_extract_surface(mask, spacing, convention) for mask in masks]
    directed = []
    for (source, weights), (target, _) in surfaces, surfaces[::-1]:
        tree = KDTree(np.argwhere(target) * spacing, balanced_tree=False, compact_nodes=False)
        distances, is_distant = np.zeros(len(weights)), ~target[source]
        distances[is_distant] = tree.query(np.argwhere(source & ~target) * spacing, workers=-1)[0]
        directed.append((distances, weights))
    distances, weights = map(np.concatenate, zip(*directed, strict=True))
    samples = [(distances, weights)] if convention.pooled else directed
    return [
        max(_compute_percentile(*sample, convention) for sample in samples),
        np.average(distances, weights=weights),
        np.average(distances <= _TOLERANCE_MM, weights=weights),
    ]


def _compute_percentile(
    distances: np.ndarray, weights: np.ndarray, convention: Convention
) -> float:
    if convention.percentile == "linear":
        return float(np.percentile(distances, 95))
    order = distances.argsort()
    return distances[order[np.cumsum(weights[order]).searchsorted((0.95 - 1e-12) * weights.sum())]]


def _extract_surface(
    mask: np.ndarray, spacing: Sequence[float], convention: Convention
) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the surface points, and their weights in C order."""
    padded = np.pad(mask, 1)
    if convention.points != "corners":
        interior = mask & (convention.points == "boundary")
        for axis, shift in itertools.product(range(mask.ndim), (slice(2, None), slice(None, -2))):
            interior &= padded[
                tuple(shift if i == axis else slice(1, -1) for i in range(mask.ndim))
            ]
        return mask ^ interior, np.ones(np.count_nonzero(mask ^ interior))
    patterns = padded.view(np.uint8)
    for step, axis in enumerate(reversed(range(mask.ndim))):
        patterns = np.moveaxis(patterns, axis, 0)
        patterns = np.moveaxis(patterns[:-1] + patterns[1:] * np.uint8(1 << (1 << step)), 0, axis)
    points = (patterns != 0) & (patterns != (1 << 2**mask.ndim) - 1)
    areas = compute_area_weights((1.0, *spacing)[-3:], mask.ndim) @ [2.0**LOW_WEIGHT_BITS, 1]
    return points, areas[patterns[points]]
