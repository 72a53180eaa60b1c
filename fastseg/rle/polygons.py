"""Scan conversion of closed planar polygons to runs.

Vertices are rows of (slice, y, x) in continuous indices, with pixel centers at integers.
`point_counts` gives the number of consecutive vertices that form each polygon.
"""

import numpy as np

from fastseg.rle.runs import NO_RUNS, to_runs, unite_intervals
from fastseg.volumes.model import Triple


def fill_polygons(vertices: np.ndarray, point_counts: np.ndarray, shape: Triple) -> np.ndarray:
    """Return the runs of the pixels whose centers are inside, by the even-odd rule per slice.

    Both axes are half-open: a center on a lower edge is inside, and one on an upper edge is not.
    """
    _, height, width = shape
    z, y, x = vertices.T
    successors = list_successors(point_counts)
    # Each edge starts at its lower end, so that both sides of a keyhole round identically.
    indices = np.arange(len(y))
    is_rising = y < y[successors]
    lower = np.where(is_rising, indices, successors)
    upper = np.where(is_rising, successors, indices)
    next_rows = np.ceil(y).clip(0, height).astype(np.int64)
    edges, steps = _enumerate_steps(next_rows[upper] - next_rows[lower])
    lower, upper = lower[edges], upper[edges]
    rows = next_rows[lower] + steps
    crossings = x[lower] + (rows - y[lower]) * (x[upper] - x[lower]) / (y[upper] - y[lower])
    columns = np.ceil(crossings).clip(0, width).astype(np.int64)
    # Each row has an even number of crossings, so consecutive flat indices delimit the inside.
    bounds = np.sort((z[lower].astype(np.int64) * height + rows) * width + columns)
    intervals = bounds.reshape(-1, 2)
    return unite_masks([intervals[intervals[:, 0] < intervals[:, 1]]])


def trace_polygons(vertices: np.ndarray, point_counts: np.ndarray, shape: Triple) -> np.ndarray:
    """Return the runs of the pixels on the edges, as 8-connected lines between integer vertices."""
    deltas = vertices[list_successors(point_counts)] - vertices
    lengths = np.abs(deltas).max(axis=1).clip(1)
    edges, steps = _enumerate_steps(lengths.astype(np.int64))
    pixels = np.rint(vertices[edges] + deltas[edges] * (steps / lengths[edges])[:, None])
    pixels = pixels[((pixels >= 0) & (pixels < shape)).all(axis=1)].astype(np.int64)
    indices = np.ravel_multi_index(tuple(pixels.T), shape)
    return unite_masks([np.stack([indices, indices + 1], axis=1)])


def unite_masks(masks: list[np.ndarray]) -> np.ndarray:
    """Return the union of runs or intervals, as runs of the label 1."""
    intervals = [mask[:, :2] for mask in masks if len(mask)]
    return to_runs(unite_intervals(intervals)) if intervals else NO_RUNS


def list_successors(point_counts: np.ndarray) -> np.ndarray:
    """Return the index of the next vertex of each vertex's polygon."""
    stops = np.cumsum(point_counts)
    successors = np.arange(1, point_counts.sum() + 1)
    successors[stops - 1] = stops - point_counts
    return successors


def _enumerate_steps(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs (i, step) for each step below `counts[i]`, as two arrays."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
