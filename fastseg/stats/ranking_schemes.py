"""The ranking schemes. Each returns (methods, 1 + resamples) values; column 0 is observed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
from scipy.special import ndtr
from scipy.stats import rankdata

from fastseg.metrics.averaging import get_failure_tiers
from fastseg.metrics.table import Metric, find_metric
from fastseg.metrics.tallies import Tally
from fastseg.stats.alignment import AlignedRows
from fastseg.stats.bootstrap import (
    MIN_UNIT_COUNT,
    RESAMPLE_COUNT,
    Bootstrap,
    compute_grouped_means,
    compute_label_means,
    compute_macro_mean,
    compute_mean,
    iterate_label_matrices,
    sum_over_labels,
)
from fastseg.stats.comparison import (
    ALPHA,
    compute_gains,
    compute_signed_ranks,
    compute_wilcoxon_p,
    round_ties,
)
from fastseg.stats.pooling import resample_pooled_values
from fastseg.stats.rows import Rows
from fastseg.stats.subgroups import Group

DECIMALS = 10  # values are rounded to this precision, so that summation order breaks no tie
_MIN_NONZERO_COUNT = 5  # with fewer differences, the exact one-sided p is at least 1/16


@dataclass(frozen=True)
class MetricScores:
    """The scores of all methods on one metric, over the labels in `aligned`."""

    rows: Rows
    aligned: AlignedRows
    group: Group
    column: int  # indexes `rows.metrics`
    requests_pooling: bool

    @property
    def pooled(self) -> bool:
        """Whether a label's score is pooled instead of averaged over cases."""
        return self.requests_pooling or self.metric.is_cohort_level

    @property
    def metric(self) -> Metric:
        return find_metric(self.rows.metrics[self.column])

    @property
    def tiers(self) -> np.ndarray:
        failed_counts = self.rows.failed[:, self.group.cases].sum(axis=1)
        # A pooled score has no worst value: an empty prediction can pool better than a wrong one.
        return failed_counts if self.pooled else get_failure_tiers(self.metric, failed_counts)

    def find_scored_labels(self) -> np.ndarray:
        """Return a mask of the labels on which the methods can be compared."""
        if self.metric.is_cohort_level:
            is_aligned = np.bincount(self.aligned.label, minlength=len(self.rows.labels)) > 0
            return is_aligned & ~np.isnan(self._pooled_statistics[:, :, 0]).all(axis=1)
        is_scored = ~np.isnan(self.aligned.costs[:, 0, self.column])
        return np.bincount(self.aligned.label[is_scored], minlength=len(self.rows.labels)) > 0

    def compute_overall_scores(self) -> np.ndarray:
        """Return the mean of the labels' scores."""
        if not self.pooled:
            return self._average_over_labels(self.aligned.values[:, :, self.column])
        return compute_mean(self._compute_pooled_scores()[1])

    def compute_observed_scores(self) -> np.ndarray:
        """Return column 0 of `compute_overall_scores`."""
        if self.pooled:
            return self.compute_overall_scores()[:, 0]
        values = self.aligned.values[:, :, self.column]
        return compute_label_means(values, self.aligned.label, self.rows.in_cohort)[-1]

    def rank_overall_scores(self) -> np.ndarray:
        costs = convert_to_costs(self.compute_overall_scores(), self.metric)
        if not self.find_scored_labels().any():
            costs[:] = 0
        return rank_costs(costs, self.tiers)

    def average_case_ranks(self) -> np.ndarray:
        """Return the means of the ranks within each case and label."""
        ranks = rank_costs(self.aligned.costs[:, :, self.column].T, self.tiers).T
        return np.nan_to_num(self._average_over_labels(ranks))

    def average_label_ranks(self) -> np.ndarray:
        """Return the means of the ranks of each label's score."""
        metric, tiers, is_scored = self.metric, self.tiers, self.find_scored_labels()
        batches = [self._compute_pooled_scores()] if self.pooled else self._iterate_label_means()
        rank_sums = np.zeros((len(tiers), 1 + RESAMPLE_COUNT))
        for labels, batch in batches:
            for scores in batch[is_scored[labels]]:
                if metric.worst is not None:  # so that a failure cannot outrank a blank mean
                    scores[np.isnan(scores[:, 0])] = metric.worst
                rank_sums += rank_costs(convert_to_costs(scores, metric), tiers)
        return rank_sums / is_scored.sum()

    def compute_win_fractions(self) -> np.ndarray:
        """Return the fraction of the other methods that each beats in a one-sided test."""
        tiers, bootstrap = self.tiers, self.group.bootstrap
        costs, case_count = self.aligned.costs[:, :, self.column], len(self.rows.cases)
        win_counts = np.zeros((len(tiers), 1 + RESAMPLE_COUNT))
        for first, second in combinations(range(len(tiers)), 2):
            if tiers[first] != tiers[second]:
                win_counts[first if tiers[first] < tiers[second] else second] += 1
                continue
            gains = compute_gains(costs[:, [first]], costs[:, [second]])
            case_gains = compute_grouped_means(gains, self.aligned.case, case_count)
            winners = _find_winners(round_ties(case_gains), bootstrap)
            win_counts[first] += winners > 0
            win_counts[second] += winners < 0
        return win_counts / max(len(tiers) - 1, 1)

    def _average_over_labels(self, values: np.ndarray) -> np.ndarray:
        """Reduce (cells, methods) `values` to macro averages."""
        aligned, method_count, bootstrap = self.aligned, values.shape[1], self.group.bootstrap
        sums = np.zeros((2, method_count, RESAMPLE_COUNT))
        if bootstrap.unit_count >= MIN_UNIT_COUNT:
            for _, cases, matrix in iterate_label_matrices(
                values, aligned.case, aligned.label, bootstrap
            ):
                sums += sum_over_labels(bootstrap.resample_means(matrix, cases), method_count)
        observed = compute_label_means(values, aligned.label, self.rows.in_cohort)[-1]
        return np.column_stack([observed, compute_macro_mean(sums)])

    def _iterate_label_means(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield batches of label indices, with their (labels, methods, 1 + resamples) means."""
        aligned, bootstrap = self.aligned, self.group.bootstrap
        for labels, cases, matrix in iterate_label_matrices(
            aligned.values[:, :, self.column], aligned.case, aligned.label, bootstrap
        ):
            means = np.column_stack(
                [compute_mean(matrix, axis=1), bootstrap.resample_means(matrix, cases)]
            )
            yield labels, means.reshape(len(labels), -1, 1 + RESAMPLE_COUNT)

    @cached_property
    def _pooled_statistics(self) -> np.ndarray:
        """The (labels, methods, 1 + resamples) scores of a metric with a `pooled_function`."""
        name, methods = self.rows.metrics[self.column], range(len(self.rows.methods))
        scores = [resample_pooled_values(self.rows, self.group, method, name) for method in methods]
        return np.stack(scores, axis=1)[:-1]

    def _compute_pooled_scores(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the scored labels' indices, and their (labels, methods, 1 + resamples) scores."""
        labels = np.flatnonzero(self.find_scored_labels())
        if self.metric.pooled_function:
            return labels, self._pooled_statistics[labels]
        rows, bootstrap, method_count = self.rows, self.group.bootstrap, len(self.rows.methods)
        rows = rows.select_rows(self.group.rows & self.find_scored_labels()[rows.label])
        voxel_mm3 = np.nan_to_num(rows.voxel_mm3, nan=1.0)
        volumes = rows.voxels * voxel_mm3
        skips_empty = rows.skips_empty_for(rows.metrics[self.column])
        excluded = rows.excluded | (skips_empty & ~rows.in_reference)
        # Each row holds its own method's TP, FP, FN and scan volume. Scan volumes are those of
        # the included rows if empty references are skipped, and otherwise of the excluded ones.
        terms = np.column_stack(
            [
                rows.counts * (voxel_mm3[rows.case] * ~excluded)[:, None],
                volumes[rows.method, rows.case] * (excluded != skips_empty),
            ]
        )
        all_cases = np.flatnonzero(self.group.cases)
        cohort_volumes = _sum_over_cases(volumes[:, all_cases], all_cases, bootstrap)
        scores = np.full(
            (len(labels), method_count, 1 + RESAMPLE_COUNT), self.metric.perfect, float
        )
        for method in range(method_count):
            row_mask = rows.method == method
            for batch, cases, matrix in iterate_label_matrices(
                terms[row_mask], rows.case[row_mask], rows.label[row_mask], bootstrap
            ):
                sums = _sum_over_cases(np.nan_to_num(matrix), cases, bootstrap)
                tp, fp, fn, total = sums.reshape(len(batch), 4, -1).swapaxes(0, 1)
                total = total if skips_empty else cohort_volumes[method] - total
                tally = Tally(tp.ravel(), fp.ravel(), fn.ravel(), total.ravel())
                values = self.metric(tally).reshape(tp.shape)
                scores[np.searchsorted(labels, batch), method] = np.where(
                    tp + fp + fn > 0, values, self.metric.perfect
                )
        return labels, scores


def convert_to_costs(scores: np.ndarray, metric: Metric) -> np.ndarray:
    """A NaN score ranks last, but a resample in which a method has no score is a tie."""
    costs = metric.sign * scores
    costs[np.isnan(costs[:, 0])] = np.inf
    costs[:, np.isnan(costs).any(axis=0)] = 0
    return costs


def rank_costs(costs: np.ndarray, tiers: np.ndarray) -> np.ndarray:
    """Rank the methods, along the first axis, by tier and then by cost."""
    ranks = rankdata(costs.round(DECIMALS), "min", axis=0)
    if tiers.any():
        ranks = rankdata(ranks + tiers[:, None] * len(tiers), "min", axis=0)
    return ranks


def _sum_over_cases(matrix: np.ndarray, cases: np.ndarray, bootstrap: Bootstrap) -> np.ndarray:
    return np.column_stack([matrix.sum(axis=1), bootstrap.resample_sums(matrix, cases)])


def _find_winners(case_gains: np.ndarray, bootstrap: Bootstrap) -> np.ndarray:
    """Return 1 or -1 where the (cases, 1) gains are significantly positive or negative, else 0."""
    cases = np.flatnonzero(~np.isnan(case_gains[:, 0]))
    _, first_indices, units = np.unique(
        bootstrap.unit_of_case[cases], return_index=True, return_inverse=True
    )
    gains = round_ties(compute_grouped_means(case_gains[cases], units, len(first_indices))).T
    winners = np.zeros(1 + RESAMPLE_COUNT)
    if np.count_nonzero(gains):
        # The null distribution is symmetric, so the one-sided p is half of the two-sided one.
        is_significant = compute_wilcoxon_p(gains)[0] / 2 <= ALPHA
        winners[0] = np.sign(compute_signed_ranks(gains).sum()) * is_significant
        draw_counts = bootstrap.get_case_weights(cases[first_indices])
        z = compute_resampled_z(gains[0], draw_counts)
        is_testable = draw_counts[gains[0] != 0].sum(axis=0) >= _MIN_NONZERO_COUNT
        winners[1:] = np.sign(z) * (is_testable & (ndtr(-np.abs(z)) <= ALPHA))
    return winners


def compute_resampled_z(gains: np.ndarray, draw_counts: np.ndarray) -> np.ndarray:
    """Return the signed-rank z of each resample, given the (gains, resamples) `draw_counts`.

    The gains are sorted once. A resample's midranks then follow from its cumulative counts.
    """
    order = np.argsort(np.abs(gains))[np.count_nonzero(gains == 0) :]
    starts = np.flatnonzero(np.diff(np.abs(gains[order]), prepend=-1))
    z_batches = []
    for batch in np.array_split(draw_counts[order], 1 + draw_counts.size // 500_000, axis=1):
        counts, signed_counts = (
            np.add.reduceat(batch * factor, starts)
            for factor in (1.0, np.sign(gains[order])[:, None])
        )
        midranks = counts.cumsum(axis=0) - (counts - 1) / 2
        variances = (counts * midranks**2).sum(axis=0)
        z_batches.append((signed_counts * midranks).sum(axis=0) / np.sqrt(variances.clip(1)))
    return np.concatenate(z_batches)
