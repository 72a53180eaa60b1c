"""summary.csv: each method's scores for each label and overall."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fastseg.metrics.table import find_metric
from fastseg.metrics.tallies import Tally
from fastseg.stats.bootstrap import STATISTICS, RunningSums, compute_statistics
from fastseg.stats.metadata import Meta
from fastseg.stats.pooling import compute_pooled_interval, resample_pooled_values
from fastseg.stats.rows import ALL, IMPLICIT, Rows, override_empty_reference, read_rows
from fastseg.stats.subgroups import Group, split_into_groups
from fastseg.storage.batched_tables import get_string_dtype
from fastseg.storage.tables import STATUSES, Results


def summarize_results(
    results: Results,
    *,
    by: str | None = None,
    meta: Meta | None = None,
    patient: str | None = None,
    metrics: str | Sequence[str] | None = None,
    seed: int = 0,
    empty_reference: str | None = None,
) -> pd.DataFrame:
    """Return one row per method, label and metric; the label `all` holds the macro average.

    `meta` is a table with a row for each case. `by` names one of its columns, or is "size", and
    adds a first column of that name. `patient` names the column whose values are resampled
    instead of cases. `infinite` counts the distances that were taken as the case's diagonal.
    `empty_reference` overrides the run's setting of that name.
    """
    rows = read_rows(override_empty_reference(results, empty_reference), metrics)
    return summarize_rows(
        rows, split_into_groups(rows, by=by, meta=meta, patient=patient, seed=seed)
    )


def summarize_rows(rows: Rows, groups: list[Group], counts_failures: bool = False) -> pd.DataFrame:
    """`counts_failures` adds the column `failed_count`: the method's failed cases in the group."""
    parts = []
    for group in groups:
        for method, is_failed in enumerate(rows.failed):
            columns = summarize_method(rows, group, method, RunningSums())
            if counts_failures:
                failed_count = is_failed[group.cases].sum()
                columns["failed_count"] = np.full(len(columns["metric"]), failed_count)
            parts.append(group.prepend_group_column(columns))
    return stack_columns(parts)


def stack_columns(parts: list[dict]) -> pd.DataFrame:
    """Concatenate `parts` into one table. Each value is an array, or a string to broadcast.

    Each column is removed from `parts` as it is copied, so that the table is never held twice.
    """
    lengths = [len(part["metric"]) for part in parts]
    columns = {}
    for name in list(parts[0]):
        cells = [part.pop(name) for part in parts]
        if isinstance(cells[0], str):
            cells = [np.repeat(np.array(cells, object), lengths)]
        column = cells[0] if len(cells) == 1 else np.concatenate(cells)
        columns[name] = pd.array(column, get_string_dtype()) if column.dtype == object else column
    return pd.DataFrame(columns, copy=False)


def make_label_columns(rows: Rows, label_mask: np.ndarray) -> dict[str, np.ndarray]:
    """Return the `label`, `metric` and `name` columns for the labels in `label_mask`."""
    metric_count = len(rows.metrics)
    return {
        "label": np.array([*rows.labels, ALL], object)[label_mask].repeat(metric_count),
        "metric": np.tile(np.array(rows.metrics, object), label_mask.sum()),
        "name": np.array([*rows.names, ""], object)[label_mask].repeat(metric_count),
    }


def summarize_method(all_rows: Rows, group: Group, method: int, totals: RunningSums) -> dict:
    """The label `all` also covers the labels of earlier calls with the same `totals`."""
    row_mask = group.rows & (all_rows.method == method)
    rows = all_rows if row_mask.all() else all_rows.select_rows(row_mask)
    label_count, metric_count = len(rows.labels), len(rows.metrics)
    statistic_arrays = compute_statistics(
        rows.values, rows.case, rows.label, rows.in_cohort, group.bootstrap, totals
    )
    statistics = dict(zip(STATISTICS, statistic_arrays, strict=True))
    statistics["n"] = statistics["n"].astype(int)
    # In a group of labels, a case's volume counts only for the labels that have a row.
    pooled_rows = rows if group.whole_cases else replace(rows, skips_empty_references=True)
    statistics["pooled"] = _compute_pooled_scores(
        pooled_rows, method, group.cases, statistics["mean"], totals
    )
    if any(find_metric(name).pooled_function for name in rows.metrics):
        _add_pooled_statistics(statistics, all_rows, group, method)
    statuses = np.bincount(
        rows.status * label_count + rows.label, minlength=(IMPLICIT + 1) * label_count
    )
    statuses = statuses.reshape(IMPLICIT + 1, label_count)
    label_mask = np.append(statuses.any(axis=0), True)
    statuses = np.column_stack([statuses, totals.add("statuses", statuses.sum(axis=1))])
    infinite = _sum_by_label(rows, rows.capped.T)
    infinite[:, -1] = totals.add("infinite", infinite[:, -1])
    label_columns = make_label_columns(rows, label_mask)
    selection = slice(None) if label_mask.all() else label_mask  # a slice copies nothing
    return {
        "method": rows.methods[method],
        "label": label_columns["label"],
        "metric": label_columns["metric"],
        **{name: table[selection].ravel() for name, table in statistics.items()},
        **{
            name: statuses[index, label_mask].repeat(metric_count)
            for index, name in enumerate(STATUSES)
        },
        "infinite": infinite.T[label_mask].ravel().astype(int),
        "name": label_columns["name"],
    }


def _add_pooled_statistics(
    statistics: dict[str, np.ndarray], rows: Rows, group: Group, method: int
) -> None:
    """Fill in the metrics that pool sufficient statistics, with their intervals."""
    limits = np.full((2, *statistics["mean"].shape), np.nan)
    statistics["pooled_ci_low"], statistics["pooled_ci_high"] = limits
    for index, name in enumerate(rows.metrics):
        if not (metric := find_metric(name)).pooled_function:
            continue
        values = resample_pooled_values(rows, group, method, name)
        pooled = statistics["pooled"][:, index] = values[:, 0]
        case_counts, (low, high) = compute_pooled_interval(rows, group, method, name, values)
        limits[:, :, index] = np.minimum(low, pooled), np.maximum(high, pooled)
        if metric.is_cohort_level:  # its pooled value is printed, ranked and checked as the mean
            statistics["n"][:, index], statistics["mean"][:, index] = case_counts, pooled
            statistics["ci_low"][:, index], statistics["ci_high"][:, index] = limits[:, :, index]


def _sum_by_label(rows: Rows, columns: np.ndarray) -> np.ndarray:
    """Reduce (columns, rows) to (columns, labels + 1): sums per label, then over cohort labels."""
    sums = np.array([np.bincount(rows.label, column, len(rows.labels)) for column in columns])
    return np.column_stack([sums, sums[:, rows.in_cohort].sum(axis=1)])


def _compute_pooled_scores(
    rows: Rows, method: int, cases: np.ndarray, means: np.ndarray, totals: RunningSums
) -> np.ndarray:
    """Evaluate each metric on the counts summed over cases, weighted by voxel volume if known."""
    voxel_mm3 = np.nan_to_num(rows.voxel_mm3, nan=1.0)
    volumes = rows.voxels[method] * voxel_mm3

    @functools.cache
    def sum_counts(skips_empty: bool) -> np.ndarray:
        excluded = rows.excluded
        if skips_empty and not rows.skips_empty_references:
            excluded = excluded | ~rows.in_reference
        counts = _sum_by_label(rows, rows.counts.T * (voxel_mm3[rows.case] * ~excluded))
        (total,) = _sum_by_label(rows, (volumes[rows.case] * (excluded != skips_empty))[None])
        if not skips_empty:  # a label without a row is correctly empty, and its case counts too
            total = volumes[cases].sum() - total
        total[-1] = total[:-1][rows.in_cohort & ~np.isnan(means[:-1]).all(axis=1)].sum()
        sums = np.vstack([counts, total])
        sums[:, -1] = totals.add(("pooled", skips_empty), sums[:, -1])
        return sums

    has_spacing = np.isfinite(rows.voxel_mm3[cases]).all()
    pooled = np.full(means.shape, np.nan)
    for index, metric in enumerate(map(find_metric, rows.metrics)):
        if metric.is_poolable and (has_spacing or not metric.requires_spacing):
            tp, fp, fn, total = sum_counts(rows.skips_empty_for(rows.metrics[index]))
            # If all counts are 0, use the mean, which follows the run's rule for empty masks.
            value = metric(Tally(tp, fp, fn, total))
            pooled[:, index] = np.where(tp + fp + fn > 0, value, means[:, index])
    return pooled
