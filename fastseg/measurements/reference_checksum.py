"""A checksum of the reference's masks, which reveals a correction that keeps every voxel count."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastseg.kernels.columns import START, STOP
from fastseg.measurements.contract import (
    BlockData,
    CaseContext,
    MeasuredBlock,
    Measurement,
    Rows,
    add_by_row,
)
from fastseg.parallel.resources import Resources
from fastseg.rle.masks import REFERENCE, LabelKey, MaskTable
from fastseg.rle.runs import move_runs
from fastseg.volumes.digests import compute_digest
from fastseg.volumes.model import normalize_name

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_IGNORED_CODE = 2**63 - 1


@dataclass(frozen=True)
class ReferenceChecksum(Measurement[np.ndarray, str]):
    """A partial result has one sum for each row, and a last one for the ignored voxels.

    Runs store the result, so its definition is fixed.
    """

    def measure_block(self, block: BlockData) -> np.ndarray:
        core, box = block.core, block.context.reference_frame
        sums = _sum_intervals(block.masks[REFERENCE].move_masks(core, box))
        ignored = _hash_integers(move_runs(block.ignored, core, box).view(np.uint64))
        return np.append(sums, (ignored[:, STOP] - ignored[:, START]).sum())

    def merge_partials(self, blocks: Sequence[MeasuredBlock], row_count: int) -> np.ndarray:
        arrays = [(np.append(block.row_indices, row_count), block.partial) for block in blocks]
        return add_by_row(arrays, row_count + 1)

    def finalize_result(
        self, merged: np.ndarray, rows: Rows, context: CaseContext, resources: Resources
    ) -> str:
        codes = np.array([*map(_encode_key, rows.labels), _IGNORED_CODE], np.uint64)
        return f"{(merged * (_hash_integers(codes) << np.uint64(1) | np.uint64(1))).sum():016x}"


def add_checksums(first: str, second: str) -> str:
    """Return the checksum of two blocks together."""
    return f"{(int(first, 16) + int(second, 16)) % 2**64:016x}"


def _encode_key(key: LabelKey) -> int:
    if isinstance(key, int) or key.isdecimal():
        return int(key) % 2**64
    return int.from_bytes(compute_digest(normalize_name(key), size=8))


def _hash_integers(values: np.ndarray) -> np.ndarray:
    """Mix the bits twice. After one round, small shifts in opposite directions can cancel."""
    hashes = values * _MULTIPLIER
    for _ in range(2):
        hashes ^= hashes >> np.uint64(31)
        hashes *= _MULTIPLIER
    return hashes


def _sum_intervals(table: MaskTable) -> np.ndarray:
    """Sum hash(stop) - hash(start) by row. The terms of a point that splits an interval cancel."""
    hashes = _hash_integers(table.intervals.view(np.uint64))
    sums = np.zeros(len(hashes) + 1, np.uint64)
    np.cumsum(hashes[:, STOP] - hashes[:, START], out=sums[1:])
    return sums[table.spans[:, STOP]] - sums[table.spans[:, START]]
