"""Metrics of the confusion counts. 0 / 0 is 0 here; see `Metric`."""

import numpy as np

from fastseg.metrics.tallies import Tally


def divide_or_default(
    numerator: np.ndarray, denominator: np.ndarray, default: float = 0.0
) -> np.ndarray:
    return np.divide(
        numerator, denominator, out=np.full(np.shape(numerator), default), where=denominator != 0
    )


def compute_dice(tally: Tally) -> np.ndarray:
    return divide_or_default(2 * tally.tp, 2 * tally.tp + tally.fp + tally.fn)


def compute_iou(tally: Tally) -> np.ndarray:
    return divide_or_default(tally.tp, tally.tp + tally.fp + tally.fn)


def compute_precision(tally: Tally) -> np.ndarray:
    return divide_or_default(tally.tp, tally.tp + tally.fp)


def compute_recall(tally: Tally) -> np.ndarray:
    return divide_or_default(tally.tp, tally.tp + tally.fn)


def compute_fbeta(tally: Tally, beta: float) -> np.ndarray:
    weighted_tp = (1 + beta**2) * tally.tp
    return divide_or_default(weighted_tp, weighted_tp + beta**2 * tally.fn + tally.fp)


def compute_tversky(tally: Tally, alpha: float) -> np.ndarray:
    return divide_or_default(tally.tp, tally.tp + alpha * tally.fp + (1 - alpha) * tally.fn)


def compute_specificity(tally: Tally) -> np.ndarray:
    negatives = tally.total - tally.tp - tally.fn
    return divide_or_default(negatives - tally.fp, negatives, default=1.0)


def compute_accuracy(tally: Tally) -> np.ndarray:
    return divide_or_default(
        tally.total - tally.fp - tally.fn, tally.total + np.zeros_like(tally.tp)
    )


def compute_mcc(tally: Tally) -> np.ndarray:
    # In floats: these products overflow 64-bit integers on an ordinary CT.
    tp, fp, fn = (np.asarray(count, float) for count in (tally.tp, tally.fp, tally.fn))
    tn = tally.total - tp - fp - fn
    return divide_or_default(
        tp * tn - fp * fn, np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))
    )


def compute_reference_ml(tally: Tally) -> np.ndarray:
    return (tally.tp + tally.fn) * tally.voxel_mm3 / 1000


def compute_prediction_ml(tally: Tally) -> np.ndarray:
    return (tally.tp + tally.fp) * tally.voxel_mm3 / 1000


def compute_volume_error_ml(tally: Tally) -> np.ndarray:
    return np.abs(tally.fp - tally.fn) * tally.voxel_mm3 / 1000


def compute_rvd(tally: Tally) -> np.ndarray:
    return divide_or_default(tally.fp - tally.fn, tally.tp + tally.fn, default=np.nan)


def compute_volume_similarity(tally: Tally) -> np.ndarray:
    return 1 - divide_or_default(np.abs(tally.fp - tally.fn), 2 * tally.tp + tally.fp + tally.fn)
