"""Annotations of table cells: the mark of a substituted distance, and the first sort direction."""

import numpy as np

from fastseg.metrics.table import find_metric
from fastseg.report.text.model import Table
from fastseg.report.text.numbers import format_heading, format_number
from fastseg.stats.rows import ALL, Rows, find_substituted_distances

MARK = "†"
MARK_NOTE = (
    f"{MARK} A substituted distance, or a mean that includes one: a mask is empty, so the true"
    " distance is infinite."
)
_SCORE_HEADINGS = ("mean", "median", "pooled", "95% CI", "quartiles", "baseline", "difference")
_HIGHER_IS_BETTER_HEADINGS = ("ok", "matched", "wins", "detected", "precision", "p", "p (Holm)")


def list_row_scores(rows: Rows, row: int) -> list[tuple[str, str]]:
    """Return (heading, marked value) for each metric that has a value in `row`."""
    marks = find_substituted_distances(rows.select_rows(np.array([row])))[0]
    return [
        (format_heading(name), format_number(value, name) + MARK * bool(is_marked))
        for name, value, is_marked in zip(rows.metrics, rows.values[row], marks, strict=True)
        if not np.isnan(value)
    ]


def list_marked_means(rows: Rows, group_name: str = ALL) -> set[tuple[str, str, str]]:
    """Return (label title or `group_name`, method, heading) of each mean with a substitution."""
    row_indices, columns = np.nonzero(find_substituted_distances(rows))
    keys = np.column_stack([rows.label[row_indices], rows.method[row_indices], columns])
    titles, headings = rows.get_label_titles(), list(map(format_heading, rows.metrics))
    return {
        (name, rows.methods[method], headings[column])
        for label, method, column in np.unique(keys, axis=0).tolist()
        for name in [titles[label]] * (group_name == ALL)
        + [group_name] * int(rows.in_cohort[label])
    }


def mark_means(table: Table, marked: set[tuple[str, str, str]], default_method: str) -> Table:
    """Mark the cells of `marked` in a table whose first column holds labels or groups."""
    method_column = table.header.index("method") if "method" in table.header else None
    for row in table.rows:
        method = default_method if method_column is None else row[method_column]
        for column, heading in enumerate(table.header):
            if (row[0], method, table.title if heading == "mean" else heading) in marked:
                value, separator, spread = row[column].partition(" ")
                row[column] = value + MARK + separator + spread
                table.notes += [MARK_NOTE] * (MARK_NOTE not in table.notes)
    return table


def mark_comparison(table: Table, marked: set[tuple[str, str, str]], baseline: str) -> Table:
    """Mark both means in each row of a table from `build_comparison_tables`."""
    heading = table.title.removesuffix(f", against {baseline}")
    for row in table.rows:
        for name, method in (("mean", row[1]), ("baseline", baseline)):
            if (row[0], method, heading) in marked:
                row[table.header.index(name)] += MARK
                table.notes += [MARK_NOTE] * (MARK_NOTE not in table.notes)
    return table


def get_first_direction(heading: str, table_title: str, metrics: list[str]) -> int:
    """Return 1 if ascending order puts the worst value of a numeric column first, or else -1."""
    better_by_heading = {format_heading(name): find_metric(name).better for name in metrics}
    if heading in _SCORE_HEADINGS:
        heading = table_title.partition(", ")[0]
    is_higher_better = better_by_heading.get(heading) == "higher"
    return 1 if is_higher_better or heading in _HIGHER_IS_BETTER_HEADINGS else -1
