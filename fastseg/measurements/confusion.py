"""Voxel counts for each pair of a reference id and a predicted id."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from fastseg import kernels
from fastseg.kernels.columns import START, STOP
from fastseg.measurements.contract import BlockData, MeasuredBlock, Measurement

_BATCH_SIZE = 1 << 16  # runs of each side at once, so that the temporary arrays stay small


@dataclass(frozen=True)
class ConfusionCounts(Measurement[np.ndarray | None, np.ndarray | None]):
    """Rows of (reference id, predicted id, voxel count); None unless both sides are label maps."""

    def measure_block(self, block: BlockData) -> np.ndarray | None:
        if any(runs is None for runs in block.id_runs):
            return None
        sides: Any = block.id_runs
        cuts = np.concatenate([runs[_BATCH_SIZE::_BATCH_SIZE, START] for runs in sides])
        if not len(cuts):
            return kernels.runs.count_id_pairs(kernels.runs.overlay_runs(*sides))
        spans = pairwise([0, *np.unique(cuts).tolist(), kernels.runs.END])
        return _merge_tables([_count_span(sides, *span) for span in spans])

    def merge_partials(self, blocks: Sequence[MeasuredBlock], row_count: int) -> np.ndarray | None:
        if blocks[0].partial is None:
            return None
        return _merge_tables([block.partial for block in blocks])


def _count_span(sides: Sequence[np.ndarray], start: int, stop: int) -> np.ndarray:
    """Count the voxels from the flat index `start` to before `stop`."""

    def select_span(runs: np.ndarray) -> np.ndarray:
        return runs[bisect_right(runs[:, STOP], start) : bisect_left(runs[:, START], stop)]

    overlay = select_span(kernels.runs.overlay_runs(*map(select_span, sides)))
    if len(overlay):
        overlay[0, START] = max(overlay[0, START], start)
        overlay[-1, STOP] = min(overlay[-1, STOP], stop)
    return kernels.runs.count_id_pairs(overlay)


def _merge_tables(tables: list[np.ndarray]) -> np.ndarray:
    if len(tables) == 1:
        return tables[0]
    first_ids, second_ids, counts = np.concatenate(tables).T
    overlay = np.column_stack([np.zeros_like(counts), counts, first_ids, second_ids])
    return kernels.runs.count_id_pairs(overlay)
