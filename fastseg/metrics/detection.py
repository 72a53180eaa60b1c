"""Metrics of detection maps, as functions of lesion counts by confidence."""

import numpy as np

from fastseg.measurements import detection_maps
from fastseg.measurements.statistics import PooledSums
from fastseg.metrics.overlap import divide_or_default


def compute_operating_points(sums: PooledSums) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the true and false positive counts by descending key, and the lesion count."""
    tp, fp = (
        np.cumsum(sums.get_histogram(name)[::-1], axis=0)
        for name in (detection_maps.FOUND, detection_maps.FALSE)
    )
    lesions = sums.get_histogram(detection_maps.FOUND) + sums.get_histogram(detection_maps.MISSED)
    return tp, fp, lesions.sum(axis=0)


def compute_lesion_ap(sums: PooledSums) -> np.ndarray:
    tp, fp, lesion_counts = compute_operating_points(sums)
    areas = np.diff(tp, axis=0, prepend=0) * divide_or_default(tp, tp + fp)
    return divide_or_default(areas.sum(axis=0), lesion_counts, np.nan)


def compute_froc_sensitivity(sums: PooledSums, max_false_per_case: float) -> np.ndarray:
    tp, fp, lesion_counts = compute_operating_points(sums)
    is_allowed = divide_or_default(fp, sums.case_counts) <= max_false_per_case
    return divide_or_default((tp * is_allowed).max(axis=0, initial=0), lesion_counts, np.nan)


def compute_case_auroc(sums: PooledSums) -> np.ndarray:
    positives = sums.get_histogram(detection_maps.POSITIVE_CASES)
    negatives = sums.get_histogram(detection_maps.NEGATIVE_CASES)
    positive_counts = positives.sum(axis=0)
    negative_counts = sums.case_counts - positive_counts
    # The negative cases that have no entry have an empty map, and so the score 0.
    unlisted_counts = negative_counts - negatives.sum(axis=0)
    outranked = np.cumsum(negatives, axis=0) - negatives / 2
    outranked += np.outer(np.where(sums.keys > 0, 1, 0.5), unlisted_counts)
    pair_counts = positive_counts * negative_counts
    return divide_or_default((positives * outranked).sum(axis=0), pair_counts, np.nan)
