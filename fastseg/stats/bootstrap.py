"""Means, quartiles and bootstrap intervals of scores, per label and over labels.

Every cohort run uses this module, so it avoids the slow import of `scipy.stats`, and computes a
bootstrap as one product of a matrix of resampling weights with a matrix of scores.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np

RESAMPLE_COUNT = 1000
# The range of fewer than 5 values contains the population median with probability below 95%.
MIN_UNIT_COUNT = 5
STATISTICS = ("n", "mean", "sd", "median", "q1", "q3", "ci_low", "ci_high")
_MAX_BATCH_CELLS = 1 << 21  # per intermediate matrix
_INFINITY_SENTINEL = 1e300  # np.quantile returns NaN when it interpolates with an infinity

_Adder = Callable[[np.ndarray], np.ndarray]  # adds the sums of earlier ranges of labels


class RunningSums:
    """Carries the sums over labels from one range of labels to the next."""

    def __init__(self) -> None:
        self._sums: dict[object, np.ndarray] = {}

    def add(self, name: object, values: np.ndarray) -> np.ndarray:
        """Return the sum of all `values` so far that have this name."""
        self._sums[name] = self._sums.get(name, 0) + values
        return self._sums[name]


class Bootstrap:
    """Seeded resamples of units. A unit is a case, or a patient with all of their cases."""

    def __init__(self, unit_of_case: np.ndarray, case_mask: np.ndarray, seed: int) -> None:
        """`case_mask` selects the cases of the group that is resampled."""
        unique_units, codes = np.unique(unit_of_case[case_mask], return_inverse=True)
        self.unit_of_case = np.zeros(len(unit_of_case), int)
        self.unit_of_case[case_mask] = codes
        self.unit_count = len(unique_units)
        self.seed = seed

    @cached_property
    def _draw_counts(self) -> np.ndarray:
        """The number of draws of each unit, with shape (units, resamples)."""
        rng = np.random.default_rng(self.seed)
        draws = np.empty((RESAMPLE_COUNT, self.unit_count), np.uint8)
        for batch in np.array_split(draws, min(RESAMPLE_COUNT, 1 + draws.size // 50_000)):
            unit_indices = rng.integers(self.unit_count, size=batch.shape, dtype=np.int32)
            unit_indices += np.arange(len(batch), dtype=np.int32)[:, None] * self.unit_count
            batch[:] = np.bincount(unit_indices.ravel(), minlength=batch.size).reshape(batch.shape)
        return np.ascontiguousarray(draws.T)

    def count_units(self, present: np.ndarray, cases: np.ndarray) -> np.ndarray:
        """Count the units that have a value in each row of the (columns, cases) mask `present`."""
        if not len(cases):
            return np.zeros(len(present), int)
        order = np.argsort(self.unit_of_case[cases], kind="stable")
        starts = np.flatnonzero(np.diff(self.unit_of_case[cases[order]], prepend=-1))
        if len(starts) < len(cases):
            present = np.logical_or.reduceat(present[:, order], starts, axis=1)
        return present.sum(axis=1)

    def resample_means(self, matrix: np.ndarray, cases: np.ndarray) -> np.ndarray:
        """Return (columns, resamples) means of a (columns, cases) matrix; NaN without values."""
        finite = np.isfinite(matrix)
        # Sums of deviations give a constant column exactly its value in every resample.
        row_means = compute_mean(np.where(finite, matrix, np.nan), axis=1)[:, None]
        means = self.resample_sums(np.where(finite, matrix - row_means, 0), cases)
        with np.errstate(invalid="ignore"):
            means /= self._resample_counts(finite, cases)
        means += row_means
        for infinity in np.unique(matrix[np.isinf(matrix)])[::-1]:
            means[self._resample_counts(matrix == infinity, cases) > 0] = infinity
        return means

    def _resample_counts(self, mask: np.ndarray, cases: np.ndarray) -> np.ndarray:
        """Return the resampled sums of a boolean matrix, computing equal adjacent rows once."""
        differs_from_previous = np.append(True, (mask[1:] != mask[:-1]).any(axis=1))
        return self.resample_sums(mask[differs_from_previous].astype(float), cases)[
            np.cumsum(differs_from_previous) - 1
        ]

    def resample_sums(self, matrix: np.ndarray, cases: np.ndarray) -> np.ndarray:
        """Return the (columns, resamples) sums of a (columns, cases) matrix."""
        sums = np.zeros((len(matrix), RESAMPLE_COUNT))
        for start in range(0, len(cases), 1024):
            batch = slice(start, start + 1024)
            sums += matrix[:, batch] @ self.get_case_weights(cases[batch]).astype(float)
        return sums

    def get_case_weights(self, cases: np.ndarray) -> np.ndarray:
        """Return the (cases, resamples) number of draws of each case, as uint8."""
        return self._draw_counts[self.unit_of_case[cases]]


def compute_mean(values: np.ndarray, axis: int = 0) -> np.ndarray:
    """Return the mean ignoring NaN; NaN, without a warning, if all values are NaN."""
    present = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        return np.where(present, values, 0).sum(axis) / present.sum(axis)


def compute_quantiles(matrix: np.ndarray, probabilities: list[float]) -> np.ndarray:
    """Return the (probabilities, rows) quantiles of each row, ignoring NaN.

    Rows with equal value counts share one call, because `np.nanquantile` loops over rows in Python.
    """
    ordered = np.sort(matrix.clip(-_INFINITY_SENTINEL, _INFINITY_SENTINEL), axis=1)
    counts = np.count_nonzero(~np.isnan(matrix), axis=1)
    quantiles = np.full((len(probabilities), len(matrix)), np.nan)
    for count in np.unique(counts[counts > 0]):
        quantiles[:, counts == count] = np.quantile(
            ordered[counts == count, :count], probabilities, axis=1, overwrite_input=True
        )
    return np.where(
        np.abs(quantiles) > _INFINITY_SENTINEL**0.5, np.copysign(np.inf, quantiles), quantiles
    )


def compute_interval(resampled: np.ndarray, unit_counts: np.ndarray) -> np.ndarray:
    """Return Hesterberg's expanded 95% percentile interval of each row, as ([low, high], rows).

    The plain 2.5% and 97.5% quantiles are too narrow for a small cohort, like a z interval.
    """
    from scipy.special import ndtr, stdtrit  # deferred: a single pair needs no interval

    limits = np.full((2, len(resampled)), np.nan)
    for n in np.unique(unit_counts[unit_counts >= MIN_UNIT_COUNT]):
        tail = ndtr(stdtrit(n - 1, 0.025) * np.sqrt(n / (n - 1)))
        limits[:, unit_counts == n] = compute_quantiles(
            resampled[unit_counts == n], [tail, 1 - tail]
        )
    return limits


def iterate_label_matrices(
    values: np.ndarray, case: np.ndarray, label: np.ndarray, bootstrap: Bootstrap
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield (labels, cases, matrix) per batch of labels; the shape is (labels * columns, cases)."""
    column_count = values.shape[1]
    batch_size = max(
        1, _MAX_BATCH_CELLS // (column_count * max(len(bootstrap.unit_of_case), RESAMPLE_COUNT))
    )
    order = np.argsort(label // batch_size, kind="stable")
    for row_indices in np.split(order, np.flatnonzero(np.diff(label[order] // batch_size)) + 1):
        if len(row_indices):
            (labels, row) = _factorize_codes(label[row_indices])
            (cases, column) = _factorize_codes(case[row_indices])
            matrix = np.full((len(labels), column_count, len(cases)), np.nan)
            matrix[row, :, column] = values[row_indices]
            yield labels, cases, matrix.reshape(-1, len(cases))


def compute_grouped_means(
    values: np.ndarray, codes: np.ndarray, count: int, add_earlier: _Adder = np.asarray
) -> np.ndarray:
    """Return the (count, columns) means of the rows of `values`, grouped by `codes`."""
    sums = np.empty((2, count, values.shape[1]))
    row_counts = np.bincount(codes, minlength=count)
    for index, column in enumerate(values.T):
        is_nan = np.isnan(column)
        sums[0, :, index] = np.bincount(codes, np.where(is_nan, 0, column), count)
        sums[1, :, index] = row_counts - np.bincount(codes[is_nan], minlength=count)
    return compute_macro_mean(add_earlier(sums))


def compute_label_means(
    values: np.ndarray, label: np.ndarray, in_cohort: np.ndarray, add_earlier: _Adder = np.asarray
) -> np.ndarray:
    """Return (labels + 1, columns): each label's mean, then their mean over `in_cohort`."""
    means = compute_grouped_means(values, label, len(in_cohort))
    codes = np.zeros(in_cohort.sum(), int)
    return np.vstack([means, compute_grouped_means(means[in_cohort], codes, 1, add_earlier)])


def compute_statistics(
    values: np.ndarray,
    case: np.ndarray,
    label: np.ndarray,
    in_cohort: np.ndarray,
    bootstrap: Bootstrap,
    totals: RunningSums,
) -> np.ndarray:
    """Return (STATISTICS, labels + 1, columns) statistics of (rows, columns) `values`.

    The last label is `all`. Its mean and interval are those of the macro average over the labels
    `in_cohort`. Its other statistics are those of each case's mean over these labels. It also
    covers the labels of earlier calls with the same `totals`.
    """
    column_count = values.shape[1]
    table = np.full((len(STATISTICS), len(in_cohort) + 1, column_count), np.nan)
    table[0] = 0
    has_interval = bootstrap.unit_count >= MIN_UNIT_COUNT
    macro_sums = np.zeros((2, column_count, RESAMPLE_COUNT))
    for label_indices, cases, matrix in iterate_label_matrices(values, case, label, bootstrap):
        table[:6, label_indices] = _compute_row_statistics(matrix).reshape(6, -1, column_count)
        if has_interval:
            means = bootstrap.resample_means(matrix, cases)
            limits = compute_interval(means, bootstrap.count_units(~np.isnan(matrix), cases))
            table[6:, label_indices] = limits.reshape(2, -1, column_count)
            means[~in_cohort[label_indices].repeat(column_count)] = np.nan
            macro_sums += sum_over_labels(means, column_count)
    cohort_rows = slice(None) if in_cohort.all() else in_cohort[label]
    case_means = compute_grouped_means(
        values[cohort_rows],
        case[cohort_rows],
        len(bootstrap.unit_of_case),
        partial(totals.add, "cases"),
    ).T
    table[:6, -1] = _compute_row_statistics(case_means)
    table[1] = compute_label_means(values, label, in_cohort, partial(totals.add, "labels"))
    if has_interval:
        unit_counts = bootstrap.count_units(~np.isnan(case_means), np.arange(case_means.shape[1]))
        macro_means = compute_macro_mean(totals.add("resamples", macro_sums))
        table[6:, -1] = compute_interval(macro_means, unit_counts)
    # Rounding, or many rare labels that most resamples lack, can leave the mean outside.
    table[6], table[7] = np.minimum(table[6], table[1]), np.maximum(table[7], table[1])
    return table


def sum_over_labels(means: np.ndarray, column_count: int) -> np.ndarray:
    """Reduce (labels * columns, n) `means` to ([sum, count], columns, n), ignoring NaN."""
    means = means.reshape(-1, column_count, means.shape[1])
    with np.errstate(invalid="ignore"):
        return np.stack([np.nansum(means, axis=0), (~np.isnan(means)).sum(axis=0)])


def compute_macro_mean(sums: np.ndarray) -> np.ndarray:
    """Return the mean over labels, given the result of `sum_over_labels`."""
    with np.errstate(invalid="ignore"):
        return sums[0] / sums[1]


def _compute_row_statistics(matrix: np.ndarray) -> np.ndarray:
    """Return the count, mean, standard deviation, median and quartiles of each row."""
    present = ~np.isnan(matrix)
    n, row_means = present.sum(axis=1), compute_mean(matrix, axis=1)
    with np.errstate(invalid="ignore"):
        squares = (np.where(present, matrix - row_means[:, None], 0) ** 2).sum(axis=1)
    sd = np.where(n > 1, np.sqrt(squares / np.maximum(n - 1, 1)), np.nan)
    return np.vstack([n, row_means, sd, compute_quantiles(matrix, [0.5, 0.25, 0.75])])


def _factorize_codes(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute `np.unique(codes, return_inverse=True)` for small integers, without sorting."""
    is_used = np.bincount(codes) > 0
    return np.flatnonzero(is_used), (np.cumsum(is_used) - 1)[codes]
