"""What `summary`, `rank` and `check-regression` output, independent of the format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from fastseg.errors import FastsegError
from fastseg.metrics.table import find_metric
from fastseg.report.text import tables
from fastseg.report.text.caveats import describe_caveats
from fastseg.report.text.model import Table
from fastseg.report.text.notes import (
    describe_infinite_distances,
    describe_protocol_distances,
    describe_unranked_protocol,
)
from fastseg.report.text.numbers import NumberFormat
from fastseg.stats.metadata import Meta
from fastseg.stats.rows import override_empty_reference, read_rows
from fastseg.stats.subgroups import split_into_groups
from fastseg.stats.summary import summarize_rows
from fastseg.storage.tables import Results

# The functions import the tests and rankings when needed, because `scipy.stats` loads slowly.


@dataclass
class Output:
    name: str
    frame: pd.DataFrame  # for Python, CSV and JSON, and the first worksheet
    build_tables: Callable[[], list[Table]]  # for the text formats
    caveats: list[str]  # accompany every format
    build_extra_sheets: Callable[[], dict[str, pd.DataFrame]] = dict
    bold_cells: set[tuple[int, int]] = field(default_factory=set)  # of `frame`


def build_summary_output(
    results: Results,
    *,
    metrics: str | Sequence[str] | None = None,
    baseline: str | None = None,
    per_case: bool = False,
    layout: str = "long",
    compact: bool = False,
    percent: bool = False,
    decimals: int | None = None,
    by: str | None = None,
    meta: Meta | None = None,
    patient: str | None = None,
    seed: int = 0,
    empty_reference: str | None = None,
) -> Output:
    if layout not in ("long", "wide"):
        raise FastsegError(f"--layout must be long or wide, got {layout!r}.")
    if sum(map(bool, (layout == "wide", compact, per_case))) > 1:
        raise FastsegError("Choose one of --layout wide, --compact and --per-case.")
    if per_case and baseline is None:
        raise FastsegError("--per-case requires --baseline, the method to compare with.")
    numbers = NumberFormat(percent, decimals)
    results = override_empty_reference(results, empty_reference)
    if per_case and not metrics:
        definitions = zip(results.metrics, map(find_metric, results.metrics), strict=True)
        metrics = [name for name, m in definitions if m.better and not m.is_cohort_level][:1]
    rows = read_rows(results, metrics)
    caveats = describe_caveats(results, rows)
    groups = split_into_groups(rows, by=by, meta=meta, patient=patient, seed=seed)
    comparison = None
    if baseline is not None and per_case:
        from fastseg.report.text.regressions import build_case_tables
        from fastseg.stats.case_comparison import compare_cases

        cases = compare_cases(rows, baseline, groups)
        caveats += describe_infinite_distances(results, rows.metrics)
        return Output("cases", cases, lambda: build_case_tables(cases, baseline, numbers), caveats)
    caveats += describe_protocol_distances(results, rows)
    if baseline is not None:
        from fastseg.stats.comparison import compare_rows

        comparison = compare_rows(rows, baseline, groups)
    if layout == "wide":
        from fastseg.report.text.wide import build_wide_tables

        wide_tables, frame, bold_cells = build_wide_tables(
            rows, summarize_rows(rows, groups, counts_failures=True), comparison, numbers
        )
        notes = dict.fromkeys(note for table in wide_tables for note in table.notes)
        legend = {"legend": pd.DataFrame({"note": list(notes)})}
        return Output("summary", frame, lambda: wide_tables, caveats, lambda: legend, bold_cells)
    build = tables.build_compact_tables if compact else tables.build_statistics_tables
    if comparison is None:
        summary = summarize_rows(rows, groups, counts_failures=True)
        frame = summary.drop(columns="failed_count")
        return Output("summary", frame, lambda: build(summary, numbers), caveats)
    return Output(
        "comparison",
        comparison,
        lambda: [
            *build(summarize_rows(rows, groups, counts_failures=True), numbers),
            *tables.build_comparison_tables(comparison, results, numbers),
        ],
        caveats,
        lambda: {"summary": summarize_rows(rows, groups)},
    )


def build_ranking_output(
    results: Results,
    *,
    meta: Meta | None = None,
    patient: str | None = None,
    seed: int = 0,
    empty_reference: str | None = None,
    **rule_options: Any,
) -> Output:
    from fastseg.report.text.rankings import build_ranking_table, build_stability_table
    from fastseg.stats.ranking import describe_rules, rank_rows, resolve_ranking_rules

    results = override_empty_reference(results, empty_reference)
    rules = resolve_ranking_rules(results, **rule_options)
    rows = read_rows(results, [*rules.metrics, *(rules.tie_break or ())[1:]])
    (cohort,) = split_into_groups(rows, meta=meta, patient=patient, seed=seed)
    ranking, caveats = rank_rows(rows, rules, cohort), describe_caveats(results, rows)
    if rules.pooled and ranking["failed_count"].any():
        caveats.append("On pooled scores, a method ranks after every method with fewer failures.")
    table = build_ranking_table(ranking, describe_rules(rules), results)
    return Output(
        "ranking",
        ranking,
        lambda: [table, *filter(None, [build_stability_table(ranking)])],
        describe_unranked_protocol(results) + caveats,
    )


def build_check_output(
    results: Results, baseline: str | None, empty_reference: str | None = None, **options: Any
) -> Output:
    from fastseg.report.text.regressions import build_check_tables
    from fastseg.stats.regression_check import check_regression

    results = override_empty_reference(results, empty_reference)
    checks = check_regression(results, baseline, **options)
    caveats = describe_caveats(results, read_rows(results, results.metrics[:1]))
    return Output("checks", checks, lambda: build_check_tables(checks), caveats)
