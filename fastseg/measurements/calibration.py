"""Each row's sums in equal bins of probability, from which calibration errors follow."""

from dataclasses import dataclass

import numpy as np

from fastseg import kernels
from fastseg.measurements.contract import ProbabilityMeasurement
from fastseg.measurements.probability_sums import to_kernel_input
from fastseg.measurements.statistics import Histogram

BIN_COUNT = 20
BIN_STATISTICS = ("voxel_count", "probability_sum", "target_sum")  # keyed by the bin's index
SQUARED_ERROR = "squared_error_sum"  # over all bins, with the key 0


@dataclass(frozen=True)
class Calibration(ProbabilityMeasurement[np.ndarray]):
    """A row holds `BIN_COUNT` values for each of `BIN_STATISTICS`, then `SQUARED_ERROR`."""

    def sum_tile(self, probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
        sums, values = np.zeros(len(BIN_STATISTICS) * BIN_COUNT + 1), to_kernel_input(probabilities)
        add_bin_sums = kernels.calibration.get_bin_sums_kernel(values.dtype)
        sums[-1] = add_bin_sums(values, targets, sums[:-1].reshape(-1, BIN_COUNT))
        return sums

    def get_statistics(self, result: np.ndarray) -> dict[str, Histogram]:
        parts = np.split(result, range(BIN_COUNT, result.shape[1], BIN_COUNT), axis=1)
        return {
            name: Histogram(row_indices, bins, sums[row_indices, bins])
            for name, sums in zip((*BIN_STATISTICS, SQUARED_ERROR), parts, strict=True)
            for row_indices, bins in [np.nonzero(sums)]
        }
