"""Each row's true positives, false positives and false negatives."""

from dataclasses import dataclass

import numpy as np

from fastseg import kernels
from fastseg.measurements.contract import BlockData, Measurement
from fastseg.parallel.threads import map_in_threads

_MIN_THREADED_INTERVALS = 100_000  # below this, dispatch costs more than it saves


@dataclass(frozen=True)
class OverlapCounts(Measurement[np.ndarray, np.ndarray]):
    def measure_block(self, block: BlockData) -> np.ndarray:
        (reference, reference_spans), (prediction, prediction_spans) = block.masks

        def count_rows(rows: slice) -> np.ndarray:
            return kernels.runs.count_overlap(
                reference, reference_spans[rows], prediction, prediction_spans[rows]
            )

        if block.thread_count < 2 or len(reference) + len(prediction) < _MIN_THREADED_INTERVALS:
            return count_rows(slice(None))
        step = len(reference_spans) // (2 * block.thread_count) + 1
        parts = [slice(start, start + step) for start in range(0, len(reference_spans) + 1, step)]
        return np.vstack(map_in_threads(count_rows, parts, block.thread_count))
