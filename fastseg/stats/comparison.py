"""Paired comparisons of each method with a baseline."""

import numpy as np
import pandas as pd
from scipy import stats

from fastseg.errors import FastsegError
from fastseg.metrics.averaging import get_failure_tiers
from fastseg.metrics.table import find_metric
from fastseg.stats.alignment import AlignedRows, align_rows
from fastseg.stats.bootstrap import (
    MIN_UNIT_COUNT,
    RESAMPLE_COUNT,
    Bootstrap,
    compute_grouped_means,
    compute_interval,
    compute_label_means,
    compute_macro_mean,
    iterate_label_matrices,
    sum_over_labels,
)
from fastseg.stats.pooling import compute_pooled_interval, resample_pooled_values
from fastseg.stats.rows import ALL, Rows
from fastseg.stats.subgroups import Group
from fastseg.stats.summary import make_label_columns, stack_columns

_MAX_PERMUTATION_SAMPLE_SIZE = 13  # SciPy's largest sample for an exact permutation test with ties
ALPHA = 0.05
_TIE_TOLERANCE = 1e-12  # smaller differences are rounding errors
_MAX_GAIN = 1e100  # replaces infinity, so that opposite infinities cancel in a mean
OPPOSITE_DIRECTIONS = "the test and the difference of the means do not favor the same method"
MORE_FAILURES = "the method that looks better has more failed cases"


def find_baseline(rows: Rows, baseline: str) -> int:
    """Return the index of `baseline`. Raise if the run has no other method."""
    baseline_index = rows.find_method(baseline)
    if len(rows.methods) < 2:
        raise FastsegError(
            f"A comparison needs at least 2 methods, but {baseline!r} is this run's only method."
            " Score all methods in one run, or give several run directories."
        )
    return baseline_index


def compare_rows(rows: Rows, baseline: str, groups: list[Group]) -> pd.DataFrame:
    """Return one row per other method, label and metric.

    `difference` is the method's mean minus the baseline's, with a paired bootstrap interval. `p`
    is Wilcoxon's signed-rank test, and `p_holm` is corrected over all tests of one metric,
    those of the label `all` apart from the others. `significant` needs `p_holm` <= 0.05 and an
    empty `note`, which says where the test and `difference` disagree.
    """
    baseline_index = find_baseline(rows, baseline)
    table = stack_columns(
        [
            group.prepend_group_column(_compare_method(rows, group, method, baseline_index))
            for group in groups
            for method in range(len(rows.methods))
            if method != baseline_index
        ]
    )
    adjusted_p = table.groupby(["metric", table["label"] == ALL])["p"].transform(
        lambda p: adjust_holm(p.to_numpy())
    )
    table["p_holm"] = adjusted_p
    table["significant"] = (adjusted_p <= ALPHA) & (table["note"] == "")
    if (undirected := table["metric"].map(lambda name: not find_metric(name).better)).any():
        for column in ("win_count", "loss_count"):
            table[column] = table[column].astype("Int64").mask(undirected)
    return table


def adjust_holm(p: np.ndarray) -> np.ndarray:
    """Apply Holm's step-down adjustment to `p`. NaN does not count as a test."""
    order = np.argsort(p)[: (~np.isnan(p)).sum()]
    adjusted = np.full(len(p), np.nan)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)


def compute_wilcoxon_p(differences: np.ndarray) -> np.ndarray:
    """Return the signed-rank p-value of each row, ignoring NaN; 1 if all differences are 0."""
    p = np.full(len(differences), np.nan)
    # SciPy selects one algorithm per call, so rows are batched by sample size and ties.
    batches: dict[tuple[int, bool], dict[int, np.ndarray]] = {}
    for index, row in enumerate(differences):
        sample = row[~np.isnan(row)]
        if not sample.any():
            p[index] = 1 if len(sample) else np.nan
            continue
        tied = not sample.all() or len(np.unique(np.abs(sample))) < len(sample)
        batches.setdefault((len(sample), tied), {})[index] = sample
    for (size, tied), samples in batches.items():
        batch = np.array(list(samples.values()))
        needs_permutation = tied and size <= _MAX_PERMUTATION_SAMPLE_SIZE
        p[list(samples)] = (
            _compute_permutation_p(batch)
            if needs_permutation
            else stats.wilcoxon(batch, axis=1).pvalue
        )
    return p


def _compute_permutation_p(batch: np.ndarray) -> np.ndarray:
    """Compute the exact test with ties as a matrix product; SciPy takes up to 1 s per row."""
    size = batch.shape[1]
    ranks = compute_signed_ranks(batch)
    signs = 1.0 - 2 * (np.arange(2**size) >> np.arange(size)[:, None] & 1)
    observed = np.abs(ranks.sum(axis=1, keepdims=True))
    return (np.abs(ranks @ signs) >= observed).mean(axis=1)


def compute_signed_ranks(differences: np.ndarray) -> np.ndarray:
    """Return the signed ranks within each row; 0 for zeros and NaN, which are sorted last."""
    signs = np.sign(np.nan_to_num(differences))
    return signs * stats.rankdata(np.where(signs == 0, np.inf, np.abs(differences)), axis=1)


def _compare_method(rows: Rows, group: Group, method: int, baseline_index: int) -> dict:
    aligned = align_rows(rows, [method, baseline_index], group)
    metrics = list(map(find_metric, rows.metrics))
    mean, baseline_mean = (
        compute_label_means(aligned.values[:, column], aligned.label, rows.in_cohort)
        for column in (0, 1)
    )
    low, high = _compute_intervals(aligned, len(rows.labels), group.bootstrap)
    pooled_counts = np.zeros(mean.shape, int)
    for index in np.flatnonzero([metric.is_cohort_level for metric in metrics]):
        columns = _compare_pooled_scores(rows, group, method, baseline_index, rows.metrics[index])
        for table, column in zip(
            (pooled_counts, mean, baseline_mean, low, high), columns, strict=True
        ):
            table[:, index] = column
    difference = subtract_scores(mean, baseline_mean)
    p, rank_sum, *counts = _test_pairs(aligned, len(rows.labels), group.bootstrap)
    win_count, tie_count, loss_count = (count.astype(int) for count in counts)
    gain = round_ties(difference * [-metric.sign for metric in metrics])
    failed_counts = rows.failed[[method, baseline_index]][:, group.cases].sum(axis=1)
    tiers = np.array([get_failure_tiers(metric, failed_counts) for metric in metrics])
    note = np.full(p.shape, "", object)
    extra_failures = (tiers[:, 0] - tiers[:, 1]) * [bool(metric.better) for metric in metrics]
    note[np.sign(gain) * extra_failures > 0] = MORE_FAILURES
    agreement = np.sign(gain) * np.sign(rank_sum)
    note[(agreement < 0) | (~(agreement > 0) & (p <= ALPHA))] = OPPOSITE_DIRECTIONS
    n = win_count + tie_count + loss_count + pooled_counts
    label_mask = np.append((n.any(axis=1) | ~np.isnan(difference).all(axis=1))[:-1], True)
    label_columns = make_label_columns(rows, label_mask)
    estimates = {
        "n": n,
        "mean": mean,
        "baseline_mean": baseline_mean,
        "difference": difference,
        # Rounding, or rare labels that most resamples lack, can put the estimate out of range.
        "ci_low": np.minimum(low, difference),
        "ci_high": np.maximum(high, difference),
        "p": p,
        "p_holm": p,  # `compare_rows` replaces this column and `significant`
    }
    outcomes = {
        "win_count": win_count,
        "tie_count": tie_count,
        "loss_count": loss_count,
        "significant": p <= ALPHA,
        "note": note,
        "failed_count": np.full(p.shape, failed_counts[0]),
        "baseline_failed_count": np.full(p.shape, failed_counts[1]),
    }
    return {
        "method": rows.methods[method],
        "baseline": rows.methods[baseline_index],
        "label": label_columns["label"],
        "metric": label_columns["metric"],
        **{name: table[label_mask].ravel() for name, table in estimates.items()},
        "name": label_columns["name"],
        **{name: table[label_mask].ravel() for name, table in outcomes.items()},
    }


def _compare_pooled_scores(
    rows: Rows, group: Group, method: int, baseline_index: int, metric: str
) -> tuple[np.ndarray, ...]:
    """Return n, both scores and the paired interval of a cohort-level metric, per label."""
    scores, baseline_scores = (
        resample_pooled_values(rows, group, index, metric) for index in (method, baseline_index)
    )
    differences = subtract_scores(scores, baseline_scores)
    n, limits = compute_pooled_interval(rows, group, method, metric, differences)
    return n * np.append(rows.in_cohort, True), scores[:, 0], baseline_scores[:, 0], *limits


def subtract_scores(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return `first - second`, with 0 for equal infinities."""
    return np.subtract(first, second, out=np.zeros_like(first), where=first != second)


def compute_gains(costs: np.ndarray, baseline_costs: np.ndarray) -> np.ndarray:
    """Return finite differences that are positive where `costs` is better."""
    return subtract_scores(baseline_costs, costs).clip(-_MAX_GAIN, _MAX_GAIN)


def round_ties(gains: np.ndarray) -> np.ndarray:
    return np.where(np.abs(gains) < _TIE_TOLERANCE, 0, gains)


def _compute_intervals(aligned: AlignedRows, label_count: int, bootstrap: Bootstrap) -> np.ndarray:
    """Return ([low, high], labels + 1, metrics) limits; both methods use the same resamples."""
    metric_count = aligned.values.shape[2]
    limits = np.full((2, label_count + 1, metric_count), np.nan)
    if bootstrap.unit_count < MIN_UNIT_COUNT:
        return limits
    values = aligned.values.reshape(-1, 2 * metric_count)
    macro_sums = np.zeros((2, 2 * metric_count, RESAMPLE_COUNT))
    for label_indices, cases, matrix in iterate_label_matrices(
        values, aligned.case, aligned.label, bootstrap
    ):
        means = bootstrap.resample_means(matrix, cases)
        macro_sums += sum_over_labels(means, 2 * metric_count)
        method_means = (
            means.reshape(-1, 2, metric_count, RESAMPLE_COUNT)
            .swapaxes(0, 1)
            .reshape(2, -1, RESAMPLE_COUNT)
        )
        unit_counts = (
            bootstrap.count_units(~np.isnan(matrix), cases).reshape(-1, 2, metric_count).min(axis=1)
        )
        limits[:, label_indices] = compute_interval(
            subtract_scores(*method_means), unit_counts.ravel()
        ).reshape(2, -1, metric_count)
    case_means = compute_grouped_means(values, aligned.case, len(bootstrap.unit_of_case)).T
    unit_counts = bootstrap.count_units(~np.isnan(case_means), np.arange(case_means.shape[1]))
    overall = subtract_scores(
        *compute_macro_mean(macro_sums).reshape(2, metric_count, RESAMPLE_COUNT)
    )
    limits[:, -1] = compute_interval(overall, unit_counts.reshape(2, metric_count).min(axis=0))
    return limits


def _test_pairs(aligned: AlignedRows, label_count: int, bootstrap: Bootstrap) -> np.ndarray:
    """Return an array of shape ([p, signed rank sum, wins, ties, losses], labels + 1, metrics)."""
    gains = compute_gains(aligned.costs[:, 0], aligned.costs[:, 1])
    table = np.zeros((5, label_count + 1, gains.shape[1]))
    table[0] = np.nan
    for label_indices, cases, matrix in iterate_label_matrices(
        gains, aligned.case, aligned.label, bootstrap
    ):
        table[:, label_indices] = _test_gains(matrix, cases, bootstrap).reshape(
            5, len(label_indices), -1
        )
    cases = np.arange(len(bootstrap.unit_of_case))
    table[:, -1] = _test_gains(
        compute_grouped_means(gains, aligned.case, len(cases)).T, cases, bootstrap
    )
    return table


def _test_gains(gains: np.ndarray, cases: np.ndarray, bootstrap: Bootstrap) -> np.ndarray:
    gains = round_ties(gains)
    # The cases of one patient are not independent, so the test uses their mean.
    unit_gains = round_ties(
        compute_grouped_means(
            gains.T, bootstrap.unit_of_case[cases], max(bootstrap.unit_count, 1)
        ).T
    )
    counts = [outcome.sum(axis=1) for outcome in (gains > 0, gains == 0, gains < 0)]
    return np.array(
        [compute_wilcoxon_p(unit_gains), compute_signed_ranks(unit_gains).sum(axis=1), *counts]
    )
