"""Each row's bounding box on both sides."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastseg import kernels
from fastseg.measurements.contract import BlockData, MeasuredBlock, Measurement


@dataclass(frozen=True)
class BoundingBoxes(Measurement[np.ndarray, np.ndarray]):
    """An array (side, row, 6) of the low corner, then the high one; zeros for an empty mask."""

    def measure_block(self, block: BlockData) -> np.ndarray:
        shape, origin = block.core.shape, block.core.low
        return np.stack(
            [kernels.runs.compute_bounding_boxes(*table, shape, origin) for table in block.masks]
        )

    def merge_partials(self, blocks: Sequence[MeasuredBlock], row_count: int) -> np.ndarray:
        merged = np.zeros((2, row_count, 6), np.int64)
        for block in blocks:
            old, new = merged[:, block.row_indices], block.partial
            hull = np.dstack([np.minimum(old, new)[..., :3], np.maximum(old, new)[..., 3:]])
            has_both = old.any(axis=-1, keepdims=True) & new.any(axis=-1, keepdims=True)
            merged[:, block.row_indices] = np.where(has_both, hull, old + new)
        return merged
