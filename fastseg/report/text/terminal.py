"""Render tables on a terminal, including the summary at the end of a run."""

import shutil
import sys
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO

import click
import numpy as np
from rich.cells import cell_len

from fastseg.metrics.table import find_metric
from fastseg.phrases import format_count
from fastseg.redaction import escape_control_characters
from fastseg.report.text import tables
from fastseg.report.text.caveats import count_failed_cases, describe_failures
from fastseg.report.text.model import Record, Table, group_records
from fastseg.report.text.notes import describe_diagonal_rule
from fastseg.stats.rows import ALL
from fastseg.storage import batched_tables
from fastseg.storage.tables import STATUSES, Results

_MAX_DETAILED_METHODS = 3
_MAX_LABELS = 400  # a longer table is truncated to _TRUNCATED_LABEL_COUNT rows
_TRUNCATED_LABEL_COUNT = 20
_MAX_PRINTED_PROBLEMS = 20
_COLUMN_SEPARATOR = "  "


def print_run(results: Results, summary: batched_tables.Table, is_saved: bool) -> None:
    """Print the summary, and then the problems, so that they end the output."""
    print_summary(results, summary)
    if problem_count := len(results.problems):
        click.secho(f"\n{format_count(problem_count, 'problem')}:", err=True, fg="red", bold=True)
    groups = group_records(results.problems.to_dict("records"), "method", "cause", "remedy")
    printed_groups = list(groups.values())[: _MAX_PRINTED_PROBLEMS if is_saved else None]
    for first, *others in printed_groups:
        subject = ", ".join(filter(None, (first["method"], first["case"])))
        suffix = f" (and {len(others)} more)" if others else ""
        location = ": ".join(filter(None, (subject, first["file"] + suffix)))
        line = f"  {location}: {first['cause']}. {first['remedy']}."
        click.echo(escape_control_characters(line), err=True)
    if len(printed_groups) < problem_count:
        click.echo(
            "problems.csv lists them all." if is_saved else "--out saves them all.", err=True
        )


def print_summary(results: Results, summary: batched_tables.Table) -> None:
    """Print the means per label, followed by the overall scores."""
    rows, label_counts = _select_shown_rows(summary, len(results.metrics))
    case_count, methods = results.cases["case"].nunique(), group_records(rows, "method")
    overall = [
        [row for row in method_rows if row["label"] == ALL] for method_rows in methods.values()
    ]
    output_tables = [
        _build_label_table(method, method_rows, case_count, label_counts[method])
        for (method,), method_rows in methods.items()
        if len(methods) <= _MAX_DETAILED_METHODS
    ]
    if len(methods) > 1:
        failed_counts = count_failed_cases(results)
        for row in rows:
            row["failed_count"] = failed_counts[row["method"]].total()
        title = f"Mean over labels, {format_count(case_count, 'case')}"
        output_tables.append(tables.build_means_table(title, overall, "method"))
    elif case_count > 1:
        output_tables.append(tables.build_overall_table(overall[0]))
    settings = results.record["settings"]
    if any(find_metric(name).depends_on_convention for name in settings["metrics"]):
        output_tables[-1].notes.append(
            f"Surface distances follow the {settings['convention']} convention."
        )
    output_tables[-1].notes += describe_diagonal_rule(rows) + describe_failures(results)
    print_tables(output_tables)


def _select_shown_rows(
    summary: batched_tables.Table, metric_count: int
) -> tuple[list[Record], dict[str, int]]:
    """Also return each method's number of labels. Its overall rows are its last."""
    row_counts = Counter[str]()
    rows_by_method: dict[str, list[Record]] = defaultdict(list)
    for batch in batched_tables.list_batches(summary):
        for method, table in batch.groupby("method", sort=False):
            numbers = row_counts[str(method)] + np.arange(len(table))
            is_kept = (numbers < _MAX_LABELS * metric_count) | (table["label"] == ALL)
            rows_by_method[str(method)] += table[is_kept].to_dict("records")
            row_counts[str(method)] += len(table)
    label_counts = {method: count // metric_count - 1 for method, count in row_counts.items()}
    for method, rows in rows_by_method.items():
        if label_counts[method] > _MAX_LABELS:
            del rows[_TRUNCATED_LABEL_COUNT * metric_count : -metric_count]
    return list(chain(*rows_by_method.values())), label_counts


def print_tables(output_tables: Iterable[Table], file: IO[str] | None = None) -> None:
    """Print to `file`, by default standard output."""
    file = file or sys.stdout
    width = shutil.get_terminal_size().columns if file.isatty() else sys.maxsize
    text = "\n\n".join("\n".join(_render_table(table, width)) for table in output_tables)
    encoding = getattr(file, "encoding", None) or "utf-8"
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding), file)


def _build_label_table(method: str, rows: list[Record], case_count: int, label_count: int) -> Table:
    *lines, overall = group_records(rows, "label").values()
    title = f"{method}: {format_count(case_count, 'case')}, {format_count(label_count, 'label')}"
    record_groups = lines + ([overall] if len(lines) != 1 else [])
    table = tables.build_means_table(
        title if case_count == 1 else f"{title}, means", record_groups, "label"
    )
    if case_count == 1:
        _convert_to_single_case(table, record_groups)
    if label_count > _MAX_LABELS:
        table.notes.append(
            f"The first {_TRUNCATED_LABEL_COUNT} labels are shown; summary.csv has all."
        )
    return table


def _convert_to_single_case(table: Table, lines: list[list[Record]]) -> None:
    """Convert `table` for a single case: add each label's status, and show infinite distances."""
    metrics = slice(2, 2 + len(lines[0]))
    table.header, table.text_column_count = ["label", "status", *table.header[metrics]], 2
    for row_index, records in enumerate(lines):
        status, cells = "", table.rows[row_index][metrics]
        if records[0]["label"] != ALL:
            status = next(status for status in STATUSES if records[0][status])
            cells = ["inf" if row["infinite"] else c for row, c in zip(records, cells, strict=True)]
        table.rows[row_index] = [table.rows[row_index][0], status, *cells]


def _render_table(table: Table, width: int) -> Iterator[str]:
    """Yield the lines of `table`. Laying out a `rich.Table` can take longer than scoring."""
    cells = [
        [escape_control_characters(cell) for cell in row] for row in (table.header, *table.rows)
    ]
    widths = table.compute_column_widths()

    def format_cell(text: str, row_index: int, column: int) -> str:
        padding = " " * (widths[column] - cell_len(text))
        text = text + padding if column < table.text_column_count else padding + text
        return click.style(text, bold=True) if (row_index, column) in table.bold_cells else text

    yield click.style(escape_control_characters(table.title), bold=True)
    for index, columns in enumerate(table.split_columns(width) if table.rows else ()):
        if index:
            yield ""
        for row_index, row in enumerate(cells, -1):
            padded = (format_cell(row[column], row_index, column) for column in columns)
            yield _COLUMN_SEPARATOR.join(padded).rstrip()
            if row_index < 0:
                yield _COLUMN_SEPARATOR.join("-" * widths[column] for column in columns)
    for note in table.notes:
        yield from textwrap.wrap(escape_control_characters(note), min(width, 100))
