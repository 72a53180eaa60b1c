"""Build the tables of summaries and comparisons."""

import math

import numpy as np
import pandas as pd

from fastseg.cohort.discovery.sorting import get_natural_sort_key
from fastseg.metrics.averaging import get_failure_tiers
from fastseg.metrics.table import find_metric
from fastseg.report.text.model import (
    Record,
    Table,
    format_group_suffix,
    get_label_title,
    group_records,
    list_group_columns,
)
from fastseg.report.text.notes import (
    WILCOXON_NOTE,
    describe_diagonal_rule,
    describe_disagreements,
    describe_failure_rule,
    describe_infinite_distances,
    describe_missing_intervals,
    describe_pairing,
    describe_pooling,
)
from fastseg.report.text.numbers import (
    BLANK,
    DEFAULT_FORMAT,
    NumberFormat,
    format_heading,
    format_interval,
    format_number,
)
from fastseg.stats.rows import ALL
from fastseg.storage.tables import STATUSES, Results

_COUNT_COLUMNS = ("win_count", "tie_count", "loss_count")


def _format_p_value(p: float) -> str:
    return BLANK if math.isnan(p) else "<0.001" if p < 0.001 else f"{p:.3f}"


def build_statistics_tables(
    summary: pd.DataFrame, numbers: NumberFormat = DEFAULT_FORMAT
) -> list[Table]:
    """Build one table of all statistics per metric, with one row per label and method."""
    keys = list_group_columns(summary.columns) + ["method"] * (summary["method"].nunique() > 1)
    order = list(summary["label"].unique())
    if summary.columns[0] != "method":  # each subgroup contains only a subset of the labels
        order.sort(key=get_natural_sort_key)
    labels = {label: index for index, label in enumerate(order)} | {ALL: len(order)}
    statuses = [status for status in STATUSES if status == "ok" or summary[status].any()]
    tables = []
    for (metric,), rows in group_records(summary.to_dict("records"), "metric").items():
        rows.sort(key=lambda row: labels[row["label"]])
        definition = find_metric(metric)
        # A cohort-level metric has its pooled score and interval in the columns of the mean.
        has_pooled_interval = bool(definition.pooled_function) and not definition.is_cohort_level
        pooled = ["pooled"] * (definition.is_poolable or has_pooled_interval)
        header = ["label", *keys, "n", "pooled" if definition.is_cohort_level else "mean"]
        header += ["SD", "95% CI", "median", "quartiles", *pooled]
        header += ["95% CI"] * has_pooled_interval + statuses
        cells = [
            [
                get_label_title(row),
                *(row[key] for key in keys),
                f"{row['n']:,}",
                *(numbers.format_number(row[name], metric) for name in ("mean", "sd")),
                numbers.format_interval(row["ci_low"], row["ci_high"], metric),
                numbers.format_number(row["median"], metric),
                numbers.format_interval(row["q1"], row["q3"], metric),
                *(numbers.format_number(row[name], metric) for name in pooled),
                *(
                    [numbers.format_interval(row["pooled_ci_low"], row["pooled_ci_high"], metric)]
                    if has_pooled_interval
                    else []
                ),
                *(f"{row[status]:,}" for status in statuses),
            ]
            for row in rows
        ]
        notes = [
            *describe_diagonal_rule(rows),
            *describe_missing_intervals(rows),
            *describe_pooling(rows),
            *describe_failure_rule(rows),
        ]
        title = numbers.format_heading(metric)
        tables.append(Table(title, header, cells, 1 + len(keys), notes=notes))
    tables[-1].notes.append(
        "In the row “all”, the mean and its interval are of the labels' means; n, SD, median and"
        " quartiles are of each case's mean over its labels."
    )
    return tables


def build_compact_tables(
    summary: pd.DataFrame, numbers: NumberFormat = DEFAULT_FORMAT
) -> list[Table]:
    """Build mean ± SD tables with one column per metric; the best method's value is bold."""
    tables, group_columns = [], list_group_columns(summary.columns)
    method_columns = ["method"] * (summary["method"].nunique() > 1)
    headings = map(numbers.format_heading, summary["metric"].unique())
    header = ["label", *method_columns, "n", *headings]
    for names, rows in group_records(summary.to_dict("records"), *group_columns).items():
        title = "Mean ± SD" + format_group_suffix(group_columns, names)
        notes = describe_diagonal_rule(rows) + describe_failure_rule(rows)
        table = Table(title, header, [], 1 + len(method_columns), notes=notes)
        rows.sort(key=lambda row: row["label"] == ALL)
        for label_rows in group_records(rows, "label").values():
            record_groups = list(group_records(label_rows, "method").values())
            table.bold_cells |= find_best_cells(
                record_groups, len(table.rows), 2 + len(method_columns)
            )
            table.rows += [
                [
                    get_label_title(records[0]),
                    *(records[0][column] for column in method_columns),
                    _format_sample_size(records),
                    *map(numbers.format_mean_and_sd, records),
                ]
                for records in record_groups
            ]
        tables.append(table)
    return tables


def build_comparison_tables(
    comparison: pd.DataFrame, results: Results, numbers: NumberFormat = DEFAULT_FORMAT
) -> list[Table]:
    """Build one table per metric; differences that are significant after correction are bold."""
    keys = [*list_group_columns(comparison.columns), "method"]
    header = ["label", *keys, "n", "mean", "baseline", "difference", "95% CI", "p", "p (Holm)"]
    header += ["wins", "ties", "losses", "significant"]
    tables = []
    for (metric,), rows in group_records(comparison.to_dict("records"), "metric").items():
        cells = [
            [
                get_label_title(row),
                *(row[key] for key in keys),
                f"{row['n']:,}",
                *(numbers.format_number(row[name], metric) for name in ("mean", "baseline_mean")),
                numbers.format_number(row["difference"], metric, "+"),
                numbers.format_interval(row["ci_low"], row["ci_high"], metric),
                *(_format_p_value(row[name]) for name in ("p", "p_holm")),
                *(BLANK if pd.isna(row[name]) else f"{row[name]:,}" for name in _COUNT_COLUMNS),
                "yes" if row["significant"] else "no (see note)" if row["note"] else "no",
            ]
            for row in rows
        ]
        bold_cells = {
            (index, len(header) - 1) for index, row in enumerate(rows) if row["significant"]
        }
        title = f"{numbers.format_heading(metric)}, against {rows[0]['baseline']}"
        notes = describe_missing_intervals(rows) + describe_infinite_distances(results, [metric])
        notes += describe_disagreements(rows)
        tables.append(Table(title, header, cells, 1 + len(keys), bold_cells, notes))
    tables[-1].notes += [WILCOXON_NOTE, describe_pairing(results)]
    return tables


def build_subgroup_table(overall: pd.DataFrame, metrics: list[str]) -> Table:
    """Build a table of each subgroup's macro average and interval from the `all` rows."""
    column, rows = overall.columns[0], overall.sort_index().to_dict("records")
    keys = [column, *["method"] * (overall["method"].nunique() > 1)]
    header = [*keys, "cases", *map(format_heading, metrics)]
    table = Table(f"By {column}", header, [], len(keys), notes=describe_missing_intervals(rows))
    for names, records in group_records(rows, *keys).items():
        cells = {row["metric"]: _format_mean_and_interval(row) for row in records}
        table.rows.append(
            [
                *names,
                _format_sample_size(records),
                *(cells.get(metric, BLANK) for metric in metrics),
            ]
        )
    return table


def build_overall_table(rows: list[Record]) -> Table:
    """Build a table of one method's `all` rows, with one row per metric."""
    cells = [
        [
            format_heading(row["metric"]),
            format_number(row["mean"], row["metric"]),
            format_interval(row["ci_low"], row["ci_high"], row["metric"]),
            *(format_number(row[name], row["metric"]) for name in ("sd", "median", "pooled")),
        ]
        for row in rows
    ]
    header = ["metric", "mean", "95% CI", "SD", "median", "pooled"]
    return Table("Over all labels", header, cells, notes=describe_pooling(rows))


def build_means_table(title: str, record_groups: list[list[Record]], key: str) -> Table:
    """Build a table of means and failure counts, with one row per label or method (`key`)."""
    failures = [s for s in STATUSES[1:] if any(records[0][s] for records in record_groups)]
    header = [key, "n", *(format_heading(row["metric"]) for row in record_groups[0]), *failures]
    cells = [
        [
            get_label_title(records[0]) if key == "label" else records[0][key],
            _format_sample_size(records),
            *(format_number(row["mean"], row["metric"]) for row in records),
            *(f"{records[0][status]:,}" if records[0][status] else "" for status in failures),
        ]
        for records in record_groups
    ]
    return Table(
        title,
        header,
        cells,
        bold_cells=find_best_cells(record_groups, 0, 2) if key == "method" else set(),
    )


def _format_mean_and_interval(row: Record) -> str:
    interval = format_interval(row["ci_low"], row["ci_high"], row["metric"])
    return f"{format_number(row['mean'], row['metric'])} {interval}".removesuffix(f" {BLANK}")


def _format_sample_size(records: list[Record]) -> str:
    return f"{max(row['n'] for row in records):,}"


def find_best_cells(
    record_groups: list[list[Record]], row_offset: int, column_offset: int
) -> set[tuple[int, int]]:
    """Return the (row, column) of each metric's best mean, unless all methods are tied."""
    cells = set()
    for column, rows in enumerate(zip(*record_groups, strict=True)):
        metric = find_metric(rows[0]["metric"])
        tiers = get_failure_tiers(metric, np.array([row["failed_count"] for row in rows]))
        costs = {
            index: (tier, round(metric.sign * row["mean"], 10))
            for index, (row, tier) in enumerate(zip(rows, tiers, strict=True))
            if not math.isnan(row["mean"])
        }
        if metric.better and len(set(costs.values())) > 1:
            best = min(costs.values())
            cells |= {
                (row_offset + index, column_offset + column)
                for index in costs
                if costs[index] == best
            }
    return cells
