"""The wide layout: one row per method, and one column per label."""

from collections import Counter

import pandas as pd

from fastseg.metrics.table import find_metric
from fastseg.report.text import tables
from fastseg.report.text.model import (
    Record,
    Table,
    format_group_suffix,
    group_records,
    list_group_columns,
)
from fastseg.report.text.notes import describe_diagonal_rule, describe_failure_rule
from fastseg.report.text.numbers import NumberFormat
from fastseg.stats.rows import ALL, Rows
from fastseg.storage.batched_tables import get_string_dtype

BETTER_MARK, WORSE_MARK = "*", "†"
_BLANK_RECORD = {"mean": float("nan"), "sd": float("nan"), "failed_count": 0}


def build_wide_tables(
    rows: Rows, summary: pd.DataFrame, comparison: pd.DataFrame | None, numbers: NumberFormat
) -> tuple[list[Table], pd.DataFrame, set[tuple[int, int]]]:
    """Return one table per subgroup and metric, their rows as a DataFrame, and its bold cells."""
    group_columns = list_group_columns(summary.columns)
    key_columns = [*group_columns, "metric"]
    titles = _get_column_titles(rows, ["method", *key_columns])
    marks = {} if comparison is None else _find_marks(comparison)
    output_tables, bold_cells = [], set()
    frame_rows: list[list[str]] = []
    for keys, records in group_records(summary.to_dict("records"), *key_columns).items():
        metric, by_cell = keys[-1], {(row["method"], row["label"]): row for row in records}
        blank = _BLANK_RECORD | {"metric": metric}
        grid = [[by_cell.get((m, label), blank) for label in titles] for m in rows.methods]
        cells = [
            [
                method,
                *(
                    numbers.format_mean_and_sd(row) + marks.get((*keys, method, label), "")
                    for label, row in zip(titles, line, strict=True)
                ),
            ]
            for method, line in zip(rows.methods, grid, strict=True)
        ]
        suffix = format_group_suffix(group_columns, keys)
        is_pooled = find_metric(metric).is_cohort_level
        table = Table(
            f"{numbers.format_heading(metric)}, {'pooled' if is_pooled else 'mean ± SD'}{suffix}",
            ["method", *titles.values()],
            cells,
            bold_cells=tables.find_best_cells(grid, 0, 1),
            notes=describe_failure_rule(records)
            if is_pooled
            else _describe_table(records, comparison),
            is_wide=True,
        )
        if table.bold_cells:
            table.notes.insert(0, "The best value of each column is bold.")
        output_tables.append(table)
        bold_cells |= {(len(frame_rows) + r, len(keys) + c) for r, c in table.bold_cells}
        frame_rows += [[*keys[:-1], line[0], metric, *line[1:]] for line in cells]
    columns = [*group_columns, "method", "metric", *titles.values()]
    frame = pd.DataFrame(frame_rows, columns=columns, dtype=get_string_dtype())
    return output_tables, frame, bold_cells


def _get_column_titles(rows: Rows, reserved: list[str]) -> dict[str, str]:
    """Return a unique title for each cohort label and for `all`."""
    titles = zip(rows.labels, rows.get_label_titles(), rows.in_cohort, strict=True)
    by_label = {label: title for label, title, in_cohort in titles if in_cohort}
    counts = Counter([*by_label.values(), *reserved])
    return {
        label: title if counts[title] == 1 else f"{title} ({label})"
        for label, title in by_label.items()
    } | {ALL: ALL}


def _find_marks(comparison: pd.DataFrame) -> dict[tuple[str, ...], str]:
    """Return the mark of each significant (subgroup, metric, method, label)."""
    key_columns = [*list_group_columns(comparison.columns), "metric", "method", "label"]
    return {
        tuple(row[column] for column in key_columns): WORSE_MARK
        if (metric := find_metric(row["metric"])).better and metric.sign * row["difference"] > 0
        else BETTER_MARK
        for row in comparison[comparison["significant"]].to_dict("records")
    }


def _describe_table(records: list[Record], comparison: pd.DataFrame | None) -> list[str]:
    notes = ["“all” is the mean of the labels' means; its SD is over each case's mean."]
    if comparison is not None:
        is_directed = find_metric(records[0]["metric"]).better
        marks = (
            f"{BETTER_MARK} marks a significantly better and {WORSE_MARK} a significantly worse"
            " result than"
            if is_directed
            else f"{BETTER_MARK} marks a significant difference from"
        )
        notes.append(
            f"{marks} {comparison['baseline'].iloc[0]} (two-sided Wilcoxon signed-rank test,"
            " Holm-corrected p ≤ 0.05)."
        )
    return notes + describe_diagonal_rule(records) + describe_failure_rule(records)
