"""Connected components of all rows at once, whose volumes are stacked along z into one."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastseg import kernels
from fastseg.errors import FastsegError
from fastseg.kernels.columns import LABEL
from fastseg.rle.masks import MaskTable
from fastseg.rle.runs import NO_RUNS, translate_runs, unite_intervals
from fastseg.volumes.model import Triple

# The number of axes along which two adjacent voxels may differ.
_ADJACENT_AXIS_COUNTS = {6: 1, 18: 2, 26: 3}


class Components(NamedTuple):
    """One side's components or instances, row after row."""

    runs: np.ndarray  # on the stacked grid, labeled with component indices
    rows: np.ndarray
    ids: np.ndarray  # as lesions.csv shows them
    voxel_counts: np.ndarray
    centers: np.ndarray

    def gather_masks(self, links: np.ndarray, owners: np.ndarray) -> MaskTable:
        """Return each owner's union of components. `links` holds sorted (owner, component) rows."""
        link_owners, components = links.T
        indices = self.runs[:, LABEL]
        sizes = np.bincount(indices, minlength=len(self.ids))
        ends, lengths = np.cumsum(sizes)[components], sizes[components]
        positions = np.arange(lengths.sum()) + np.repeat(ends - np.cumsum(lengths), lengths)
        selected = indices.argsort(kind="stable")[positions]
        run_owners = np.repeat(link_owners, lengths)
        if len(links) > len(owners):
            selected = selected[np.argsort(run_owners * len(indices) + selected, kind="stable")]
        bounds = [run_owners.searchsorted(owners), run_owners.searchsorted(owners, "right")]
        return MaskTable(self.runs.take(selected, axis=0), np.stack(bounds, axis=1))


class StackedGrid:
    """Each row's volume has a border, so that no neighbor or dilation reaches another row."""

    def __init__(self, volume_shape: Triple, row_count: int, border: int = 1) -> None:
        self.volume_shape, self.border = volume_shape, border
        self.depth, height, width = (size + 2 * border for size in volume_shape)
        self.shape = (self.depth * row_count, height, width)
        self.row_size = self.depth * height * width
        if max(self.shape) >= 2**31 or self.shape[0] * height * width >= 2**62:
            raise FastsegError(
                f"{row_count:,} labels are too many for connected components on a volume of"
                f" shape {volume_shape}. Select fewer with --labels."
            )

    def stack_runs(self, runs_by_row: Sequence[np.ndarray]) -> np.ndarray:
        border = self.border
        moved = [
            translate_runs(runs, self.volume_shape, (z, border, border), self.shape)
            for runs, z in zip(runs_by_row, itertools.count(border, self.depth))
        ]
        return moved[0] if len(moved) == 1 else np.concatenate([NO_RUNS, *moved])

    def unstack_runs(self, runs: np.ndarray) -> np.ndarray:
        """Return the runs of the first row on the volume's own grid."""
        return translate_runs(runs, self.shape, (-self.border,) * 3, self.volume_shape)

    def number_components(self, runs: np.ndarray, connectivity: int) -> int:
        """Label stacked runs in place with their component's index, and return the count."""
        return kernels.components.number_components(runs, self._list_earlier_lines(connectivity))

    def describe_components(
        self, runs: np.ndarray, count: int, ids: np.ndarray | None = None
    ) -> Components:
        """Without `ids`, components are numbered from 1 within each row."""
        return self.build_components(runs, *self.sum_positions(runs, count), ids)

    def sum_positions(
        self, runs: np.ndarray, count: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each component's row, voxel count and sum of coordinates within its row."""
        sums = kernels.components.sum_positions(runs, count, self.shape)
        voxel_counts, position_sums = sums[:, 0], sums[:, 1:]
        rows = (position_sums[:, 0] / voxel_counts).astype(np.int64) // self.depth
        position_sums[:, 0] -= rows * self.depth * voxel_counts
        return rows, voxel_counts.astype(np.int64), position_sums

    def build_components(
        self,
        runs: np.ndarray,
        rows: np.ndarray,
        voxel_counts: np.ndarray,
        position_sums: np.ndarray,
        ids: np.ndarray | None,
    ) -> Components:
        """`position_sums` is overwritten."""
        if ids is None:
            ids = np.arange(1, len(rows) + 1) - rows.searchsorted(rows)
        centers = np.divide(position_sums, voxel_counts[:, None], out=position_sums)
        centers -= self.border
        return Components(runs, rows, ids, voxel_counts, centers)

    def locate_voxels(self, positions: np.ndarray) -> np.ndarray:
        """Convert flat indices within one row to (n, 3) indices of the volume."""
        return np.column_stack(np.unravel_index(positions, self.shape)) - self.border

    def dilate_runs(self, runs: np.ndarray, iterations: int) -> np.ndarray:
        """Return the intervals after dilation by the 18-neighbor element."""
        lines = self._list_earlier_lines(18).tolist()
        lines += [(-step, radius) for step, radius in lines] + [(0, 1)]
        shifts = np.array([(step - radius, step + radius) for step, radius in lines])
        intervals = unite_intervals([runs])  # touching instances are adjacent runs
        for _ in range(iterations):
            intervals = unite_intervals([(intervals + shifts[:, None]).reshape(-1, 2)])
        return intervals

    def _list_earlier_lines(self, connectivity: int) -> np.ndarray:
        """Return the flat step back to each adjacent line of voxels, and its radius along x."""
        _, height, width = self.shape
        axis_count = _ADJACENT_AXIS_COUNTS[connectivity]
        return np.array(
            [
                ((z * height + y) * width, min(axis_count - z - abs(y), 1))
                for z, y in [(0, 1), (1, -1), (1, 0), (1, 1)]
                if z + abs(y) <= axis_count
            ]
        )
