"""Rules for failed, absent, spurious and unannotated rows in means, tests and rankings.

They maintain one invariant: a failed prediction, an omitted case or a spurious structure never
improves a result. They read only the properties of `Metric`, and are documented in docs/reports.md.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from fastseg.metrics.table import Metric

FAILED_STATUSES = ("missing", "invalid")
_MAX_ENUMERATED_CELLS = 1 << 21
_MAX_CELLS_PER_STRUCTURE = 32

Key = TypeVar("Key")


class RowMasks(NamedTuple):
    """Boolean arrays that classify rows. They are not mutually exclusive."""

    excluded: np.ndarray  # unannotated, or left out by `empty_reference="skip"`
    absent: np.ndarray  # neither the reference nor the prediction contains the label
    failed: np.ndarray  # the prediction is missing or invalid
    in_reference: np.ndarray


def get_empty_values(
    metrics: Sequence[Metric], status: str, absent: str, infinite_distance: float | None
) -> np.ndarray:
    """Return the stored scores of a row that has no measurements; NaN means undefined."""
    if status in FAILED_STATUSES:
        values = [np.nan if metric.worst is None else metric.worst for metric in metrics]
        return replace_infinity(np.array(values, float), infinite_distance)
    is_perfect = status == "absent" and absent == "perfect"
    return np.array([metric.perfect if is_perfect else np.nan for metric in metrics], float)


def replace_infinity(values: np.ndarray, infinite_distance: float | None) -> np.ndarray:
    if infinite_distance is not None:
        values[np.isinf(values)] = infinite_distance
    return values


def includes_listed_labels(absent: str, has_listed_labels: bool) -> bool:
    """Whether a label that no reference holds is still one of the cohort's labels."""
    return has_listed_labels and absent == "perfect"


def has_instance_ids(reference_counts: Collection[int], absent: str) -> bool:
    """Whether most labels occur in one reference only, given each label's number of references.

    Under `absent="perfect"` every case scores every label, so no cohort is an exception.
    """
    single_count = sum(count == 1 for count in reference_counts)
    return absent != "perfect" and 2 * single_count > len(reference_counts)


def select_failed_labels(
    case_labels: Sequence[Key], cohort_labels: Sequence[Key], instance_ids: bool
) -> Sequence[Key]:
    """Return the labels for which a failed prediction gets the worst scores.

    With instance ids, these are `case_labels`, or one placeholder if that is empty.
    """
    return (case_labels or cohort_labels[:1]) if instance_ids else cohort_labels


def can_enumerate(cell_count: int, structure_count: int) -> bool:
    """Whether a row for every case and label is affordable, given the references' structures.

    With ids that differ by case, `cell_count` grows with the square of the cohort.
    """
    return cell_count <= max(_MAX_ENUMERATED_CELLS, _MAX_CELLS_PER_STRUCTURE * structure_count)


def select_excluded_rows(
    unannotated: np.ndarray, in_reference: np.ndarray, empty_reference: str
) -> np.ndarray:
    return ~in_reference if empty_reference == "skip" else unannotated


def compute_mean_terms(
    metric: Metric,
    values: np.ndarray,
    masks: RowMasks,
    series: np.ndarray,
    diagonal_mm: np.ndarray,
    scores_absent: bool,
) -> np.ndarray:
    """Return each row's term in the mean of its `series`, the code of its (method, label).

    `diagonal_mm` is NaN for a case without a spacing.
    `scores_absent` says that correctly empty labels are in this mean, at the perfect value.
    """
    if metric.is_distance:  # a protocol's `infinite_distance` can be less than a real distance
        values = np.where(masks.failed & (values < diagonal_mm), diagonal_mm, values)
    values = np.where(masks.excluded, np.nan, values)
    if scores_absent:
        measurable = np.isfinite(diagonal_mm) if metric.requires_spacing else True
        # A failed row without a worst value is that of an empty prediction.
        empty = (masks.absent | masks.failed) & ~masks.in_reference & ~masks.excluded
        values[empty & measurable & np.isnan(values)] = metric.perfect
    elif metric.better:
        optional = ~masks.in_reference & ~np.isnan(values)
        if optional.any():
            values = metric.sign * _raise_to_mean(metric.sign * values, optional, series)
    return values


def _raise_to_mean(costs: np.ndarray, optional: np.ndarray, series: np.ndarray) -> np.ndarray:
    """Raise each `optional` cost that is below its series' mean to that mean.

    Such a row exists only for a spurious label or a failed prediction, so it must not lower
    the mean, as the diagonal of a small scan or a lesion below the size limit would.
    """
    included, length = ~np.isnan(costs), series.max() + 1
    while True:
        with np.errstate(invalid="ignore"):
            sums = np.bincount(series, np.where(included, costs, 0), length)
            means = (sums / np.bincount(series, included, length))[series]
        below = optional & included & (costs < means - 1e-9)
        if not below.any():
            return np.where(optional & ~included, means, costs)
        included &= ~below


def compute_paired_costs(
    metric: Metric, values: np.ndarray, masks: RowMasks, diagonal_mm: np.ndarray
) -> np.ndarray:
    """Return (cells, methods) costs for tests and ranks: lower is better, NaN for all or none.

    A correctly empty label is perfect. NaN becomes the worst value if another method has a score,
    and a failed prediction is never better than a valid one.
    """
    is_nan = np.isnan(values)
    is_valid = ~masks.absent & ~masks.failed
    # If no valid prediction was measurable (a sheared grid), failed ones get no score either.
    unmeasured = is_valid.any(axis=1) & (is_nan | ~is_valid).all(axis=1)
    costs = metric.sign * np.where(masks.absent, metric.perfect, values)
    if metric.better:
        worst: np.ndarray | float = np.inf if metric.worst is None else metric.sign * metric.worst
        if metric.is_distance:
            worst = np.where(np.isnan(diagonal_mm), np.inf, diagonal_mm)[:, None]
        costs = np.where(np.isnan(costs), worst, costs)
        highest = costs.max(axis=1, keepdims=True)
        ranks_last = (costs < highest) | (metric.worst is None)
        costs = np.where(masks.failed & ~masks.absent & ranks_last, np.inf, costs)
        # With instance ids, a failed prediction has no row for another case's label.
        costs = np.where(masks.failed & masks.absent, highest, costs)
    costs[unmeasured | masks.excluded.any(axis=1) | np.isnan(costs).any(axis=1)] = np.nan
    return costs


def get_failure_tiers(metric: Metric, failed_counts: np.ndarray) -> np.ndarray:
    """Return each method's primary sort key: a lower tier ranks first regardless of score."""
    return failed_counts * (metric.worst is None)
