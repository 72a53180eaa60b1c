"""The overlap of the bands just inside each mask's boundary."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from fastseg import kernels
from fastseg.kernels.columns import LABEL, SHELL, START, STOP, VOXELS
from fastseg.measurements.areas import UNIT_WEIGHTS
from fastseg.measurements.contract import BlockData, CaseContext, Measurement
from fastseg.measurements.surface_grid import TOLERANCE_FACTOR, check_surface_memory
from fastseg.parallel.threads import map_in_threads
from fastseg.rle.box import Box
from fastseg.rle.runs import NO_INTERVALS, to_runs

_SLAB_VOXELS = 1 << 20


@dataclass(frozen=True)
class BoundaryBands(Measurement[np.ndarray, np.ndarray]):
    """For each row, the voxels in both masks' bands and the voxels in either."""

    width_mm: float
    requires_surface_grid = True

    def get_margin_mm(self, core: Box, context: CaseContext) -> float:
        return self.width_mm

    def measure_block(self, block: BlockData) -> np.ndarray:
        thread_count = block.thread_count
        check_surface_memory(
            block.padded_box, block.padded_masks, block.memory_bytes / thread_count
        )
        mask_pairs = list(zip(*(table.list_masks() for table in block.padded_masks), strict=True))
        counts = map_in_threads(partial(self._count_band_voxels, block), mask_pairs, thread_count)
        return np.array(counts, np.int64).reshape(-1, 2)

    def _count_band_voxels(self, block: BlockData, masks: tuple[np.ndarray, ...]) -> list[int]:
        grid = block.context.surface_grid
        assert grid is not None
        describe_block = partial(grid.describe_block, block.padded_box, block.padded_ignored)
        bounds = grid.get_point_bounds(block.core)
        overlay = kernels.runs.overlay_runs(*map(to_runs, masks))
        squared_width = (min(self.width_mm, 1e100) * TOLERANCE_FACTOR) ** 2
        search_limit = np.nextafter(squared_width, np.inf)
        both_count = either_count = 0
        for membership in ((1, 0), (0, 1), (1, 1)):
            runs = overlay[(overlay[:, LABEL:] == membership).all(axis=1)]
            slab_indices = np.cumsum(runs[:, STOP] - runs[:, START]) // _SLAB_VOXELS
            boundaries = np.flatnonzero(np.diff(slab_indices)) + 1
            for slab in np.split(runs, boundaries) if len(runs) else ():
                points, patterns, _ = kernels.distances.list_surface(
                    slab, NO_INTERVALS, *describe_block(VOXELS), bounds, UNIT_WEIGHTS
                )
                band_counts = np.zeros(len(patterns), np.int8)
                for side in np.flatnonzero(membership):
                    squared = np.full(len(patterns), np.inf)
                    kernels.distances.approach_surface(
                        masks[side],
                        *describe_block(SHELL),
                        points,
                        grid.spacing,
                        search_limit,
                        squared,
                    )
                    band_counts += squared <= squared_width
                both_count += int(np.count_nonzero(band_counts == 2))
                either_count += int(np.count_nonzero(band_counts))
        return [both_count, either_count]
