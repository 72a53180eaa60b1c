"""The report's section on the cases that got worse than the baseline."""

from typing import Any

import pandas as pd

from fastseg.metrics.table import find_metric
from fastseg.report.figures.pictures import PictureRenderer
from fastseg.report.html.cells import MARK, MARK_NOTE
from fastseg.report.text.model import Record, Table, get_label_title
from fastseg.report.text.notes import describe_failed_regressions
from fastseg.report.text.numbers import format_heading, format_number
from fastseg.stats.rows import Rows
from fastseg.stats.subgroups import Group

_MAX_LISTED_REGRESSIONS = 200


def build_regression_section(
    rows: Rows,
    cohort: Group,
    baseline: int,
    methods: list[int],
    metric: str,
    renderer: PictureRenderer,
    picture_count: int,
) -> dict[str, Any]:
    """List the largest regressions of `methods` by `metric`, and draw `picture_count` of them."""
    from fastseg.stats.case_comparison import compare_cases  # imports scipy.stats

    table = compare_cases(rows, rows.methods[baseline], [cohort], [metric])
    names = [rows.methods[method] for method in methods if method != baseline]
    table = table[table["method"].isin(names) & (table["regression"] > 0)]
    records = table.head(_MAX_LISTED_REGRESSIONS).to_dict("records")
    drawn_rows = [row for record in records[:picture_count] for row in _find_rows(rows, record)]
    return {
        "metric": find_metric(metric).title,
        "counts": [(name, table["case"][table["method"] == name].nunique()) for name in names],
        "table": _build_table(records, metric, table),
        "pictures": [renderer.draw_row(row, baseline) for row in drawn_rows],
    }


def _find_rows(rows: Rows, record: Record) -> list[int]:
    """Return the row of `record` in a list, which is empty if that row has no error to draw."""
    row_indices = rows.find_rows(
        rows.methods.index(record["method"]),
        rows.cases.index(record["case"]),
        rows.labels.index(record["label"]),
    )
    return row_indices[rows.counts[row_indices, 1:].any(axis=1)].tolist()


def _build_table(records: list[Record], metric: str, regressions: pd.DataFrame) -> Table:
    def format_score(value: float, status: str) -> str:
        is_substituted = find_metric(metric).is_distance and status not in ("ok", "absent")
        return format_number(value, metric) + MARK * is_substituted

    cells = [
        [
            record["case"],
            get_label_title(record),
            record["method"],
            record["status"],
            format_score(record["baseline_value"], record["baseline_status"]),
            format_score(record["value"], record["status"]),
            format_number(record["difference"], metric, "+"),
        ]
        for record in records
    ]
    heading = format_heading(metric)
    header = ["case", "label", "method", "status", "baseline", heading, "difference"]
    table = Table(heading, header, cells, 4, notes=describe_failed_regressions(records))
    table.notes += [MARK_NOTE] * any(MARK in cell for row in cells for cell in row[4:])
    if len(records) < len(regressions):
        table.notes.append(
            f"The largest {len(records):,} of {len(regressions):,};"
            " fastseg summary --per-case lists all."
        )
    return table
