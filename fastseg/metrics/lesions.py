"""Metrics of matched lesions."""

import functools

import numpy as np

from fastseg.measurements.lesions import Lesions
from fastseg.metrics.overlap import divide_or_default
from fastseg.metrics.tallies import Tally


def sum_lesions(tally: Tally, *names: str) -> np.ndarray:
    """Return the total of these entries of `LesionResults.sums`."""
    sums = tally[Lesions()].sums
    return functools.reduce(np.add, [sums[name] for name in names])


def compute_lesion_precision(tally: Tally) -> np.ndarray:
    return _divide_sums(tally, ["tp"], ["tp", "fp"])


def compute_lesion_recall(tally: Tally) -> np.ndarray:
    return _divide_sums(tally, ["tp"], ["tp", "fn"])


def compute_lesion_f1(tally: Tally) -> np.ndarray:
    return _divide_sums(tally, ["tp", "tp"], ["tp", "tp", "fp", "fn"])


def compute_lesion_dice(tally: Tally) -> np.ndarray:
    return _divide_sums(tally, ["dice"], ["tp", "fp", "fn"])


def compute_lesion_hd95(tally: Tally) -> np.ndarray:
    return divide_or_default(sum_lesions(tally, "hd95"), sum_lesions(tally, "tp", "fp", "fn"))


def request_lesion_nsd(tolerance_mm: float) -> Lesions:
    return Lesions(with_distances=True, tolerances_mm=(tolerance_mm,))


def compute_lesion_nsd(tally: Tally, tolerance_mm: float) -> np.ndarray:
    sums = sum_lesions(tally, f"nsd@{tolerance_mm}")
    return divide_or_default(sums, sum_lesions(tally, "tp", "fp", "fn"), default=1.0)


def compute_lesion_count_error(tally: Tally) -> np.ndarray:
    return sum_lesions(tally, "count_error")


def compute_lesion_fp_ml(tally: Tally) -> np.ndarray:
    return sum_lesions(tally, "fp_voxels") * tally.voxel_mm3 / 1000


def compute_lesion_fn_ml(tally: Tally) -> np.ndarray:
    return sum_lesions(tally, "fn_voxels") * tally.voxel_mm3 / 1000


def compute_pq(tally: Tally) -> np.ndarray:
    return _divide_sums(tally, ["iou", "iou"], ["tp", "tp", "fp", "fn"])


def _divide_sums(tally: Tally, numerator: list[str], denominator: list[str]) -> np.ndarray:
    """The ratio is perfect where neither side has a lesion to score."""
    ratios = divide_or_default(sum_lesions(tally, *numerator), sum_lesions(tally, *denominator))
    return np.where(sum_lesions(tally, "tp", "fp", "fn") > 0, ratios, 1.0)
