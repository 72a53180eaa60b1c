"""Reads a detection map as runs whose label is the bit pattern of a float64 confidence.

Runs are reoriented, resampled and cropped without regard to their labels' meaning.
"""

import numpy as np

from fastseg.engine.loading.channels import iterate_tiles
from fastseg.engine.loading.layers import AlignedLayer
from fastseg.errors import InputError
from fastseg.kernels.columns import LABEL
from fastseg.measurements.probability_sums import to_floats
from fastseg.rle.box import Box
from fastseg.rle.runs import RunAccumulator, to_runs, unite_intervals
from fastseg.volumes.model import Volume


def read_confidences(layer: AlignedLayer, box: Box, run_budget: float) -> list[np.ndarray]:
    """Return each channel's runs of non-zero values, on the grid of `box`."""
    volume, source = layer.layer.volume, layer.get_source_box(box)
    channels = [
        RunAccumulator(source, run_budget / volume.channels) for _ in range(volume.channels)
    ]
    for channel, offset, tile in iterate_tiles(layer, source):
        if not (is_nonzero := tile != 0).any():
            continue
        indices = np.flatnonzero(is_nonzero)
        values = tile[indices].astype(np.float64)
        if not (is_valid := (values > 0) & (values < np.inf)).all():
            raise InputError(
                volume.name,
                f"it holds {values[~is_valid][0]:g}, but a detection map's confidences are finite"
                " and not negative",
                "Save each candidate's confidence in its voxels, and 0 elsewhere",
            )
        is_break = (np.diff(indices) > 1) | (values[1:] != values[:-1])
        is_first, is_last = np.append(True, is_break), np.append(is_break, True)
        intervals = np.stack([indices[is_first], indices[is_last] + 1], axis=1) + offset
        channels[channel].add_runs(to_runs(intervals, values[is_first].view(np.int64)), source)
    return [layer.transform_runs(each.collect_runs(), source, box, run_budget) for each in channels]


def threshold_confidences(runs: np.ndarray, threshold: float | None, volume: Volume) -> np.ndarray:
    """Return the intervals at or above `threshold`, or all of them if it is None."""
    # Rounded as the values were, so that a stored 0.7 reaches the threshold 0.7 in any width.
    minimum = float(to_floats(np.zeros(1, volume.dtype), volume.scale).dtype.type(threshold or 0))
    return unite_intervals([runs[runs[:, LABEL].view(np.float64) >= minimum]])
