"""The content of the report's sections on scores, labels, errors and comparisons."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fastseg.measurements.calibration import Calibration
from fastseg.metrics.table import find_metric
from fastseg.phrases import format_list
from fastseg.report.figures import charts, curves
from fastseg.report.figures.drawing import FigureExporter
from fastseg.report.file_names import make_file_stem
from fastseg.report.html import cells, listings, verdict
from fastseg.report.html.ordering import MethodOrder, list_case_metrics, sort_metrics
from fastseg.report.text import tables
from fastseg.report.text.model import Record, Table, group_records
from fastseg.report.text.notes import (
    describe_diagonal_rule,
    describe_missing_intervals,
    describe_pooling,
)
from fastseg.report.text.numbers import format_heading, format_interval, format_number
from fastseg.report.text.rankings import build_ranking_table
from fastseg.stats.pooling import compute_froc_curve, compute_reliability_diagram
from fastseg.stats.rows import ALL, Rows, find_substituted_distances
from fastseg.stats.subgroups import Group, split_into_groups
from fastseg.stats.summary import summarize_rows
from fastseg.storage.tables import Results

_MAX_LABELS = 150  # in figures and tables; above this count, only the worst are shown
_MAX_CURVE_LABELS = 24


def build_overview(rows: Rows, summary: pd.DataFrame, method_order: MethodOrder) -> dict[str, Any]:
    """Build the overview table: one row per method, with each metric's mean and interval."""
    overall = group_records(summary[summary["label"] == ALL].to_dict("records"), "method")
    lines = [overall[(rows.methods[method],)] for method in method_order.order]
    best = tables.find_best_cells(lines, 0, 0)
    notes = describe_diagonal_rule(overall_rows := [row for line in lines for row in line])
    key = rows.metrics.index(sort_metrics(rows)[0])
    key_metric = find_metric(rows.metrics[key])
    poolable = key_metric.is_poolable or (
        key_metric.pooled_function and not key_metric.is_cohort_level
    )
    notes += describe_pooling([line[key] for line in lines])
    marked = cells.list_marked_means(rows)
    notes[:0] = [cells.MARK_NOTE] * any(name == ALL for name, _, _ in marked)

    def format_mean(row: Record) -> str:
        is_marked = (ALL, row["method"], format_heading(row["metric"])) in marked
        return format_number(row["mean"], row["metric"]) + cells.MARK * is_marked

    return {
        "verdict": verdict.describe_single_method(lines[0][key]) if len(lines) == 1 else [],
        "pooled": format_heading(rows.metrics[key]) if poolable else None,
        "metrics": [(format_heading(name), find_metric(name).better) for name in rows.metrics],
        "lines": [
            {
                "method": line[0]["method"],
                "rank": None
                if method_order.ranking is None
                else method_order.ranking["rank"][index],
                "failed_count": int(rows.failed[method_order.order[index]].sum()),
                "pooled": format_number(line[key]["pooled"], rows.metrics[key]),
                "cells": [
                    {
                        "mean": format_mean(row),
                        "interval": format_interval(row["ci_low"], row["ci_high"], row["metric"]),
                        "best": (index, column) in best,
                    }
                    for column, row in enumerate(line)
                ],
            }
            for index, line in enumerate(lines)
        ],
        "has_failures": rows.failed.any(),
        "intervals": any(not np.isnan(row["ci_low"]) for row in overall_rows),
        "notes": notes + describe_missing_intervals(overall_rows),
    }


def _select_displayed_labels(rows: Rows, summary: pd.DataFrame) -> list[int]:
    key = sort_metrics(rows)[0]
    means = summary[(summary["metric"] == key) & (summary["label"] != ALL)].groupby("label")["mean"]
    ordered = means.mean().sort_values(ascending=find_metric(key).better != "lower")
    selected_labels = set(ordered.index[:_MAX_LABELS])
    return [index for index, label in enumerate(rows.labels) if label in selected_labels]


def _filter_table(
    table: pd.DataFrame, rows: Rows, methods: list[int], labels: list[int]
) -> pd.DataFrame:
    """Select the rows of `labels` and the overall rows, sorted in the order of `methods`."""
    positions = {rows.methods[method]: index for index, method in enumerate(methods)}
    label_mask = table["label"].isin([ALL, *(rows.labels[label] for label in labels)])
    table = table[label_mask & table["method"].isin(positions)]
    return table.sort_values("method", key=lambda names: names.map(positions), kind="stable")


def _batch_metrics(metrics: list[str]) -> list[list[str]]:
    return [metrics[start : start + 3] for start in range(0, len(metrics), 3)]


def build_label_section(
    rows: Rows, summary: pd.DataFrame, displayed_methods: list[int], exporter: FigureExporter
) -> dict:
    if not (labels := _select_displayed_labels(rows, summary)):
        return {}
    selected_summary = _filter_table(summary, rows, displayed_methods, labels)
    marked, first_method = cells.list_marked_means(rows), rows.methods[displayed_methods[0]]
    compact_table = tables.build_compact_tables(selected_summary)[0]
    return {
        "labels_shown": len(labels),
        "distributions": [
            exporter.export_responsive(
                f"labels-{index}",
                charts.plot_label_distributions,
                rows,
                displayed_methods,
                labels,
                metrics,
            )
            for index, metrics in enumerate(_batch_metrics(list_case_metrics(rows)), 1)
        ],
        "paper": cells.mark_means(compact_table, marked, first_method),
        "statistics": [
            cells.mark_means(table, marked, first_method)
            for table in tables.build_statistics_tables(selected_summary)
        ],
    }


def build_curve_sections(rows: Rows, methods: list[int], exporter: FigureExporter) -> dict:
    """Draw each cohort label's FROC curve and reliability diagram, if the metrics provide them."""

    def export_curves(name: str, compute: Callable[..., pd.DataFrame], plot: Callable) -> list:
        images, titles = [], rows.get_label_titles()
        for label in np.flatnonzero(rows.in_cohort)[:_MAX_CURVE_LABELS].tolist():
            title = f"label {titles[label]}" if titles[label].isdecimal() else titles[label]
            frames = {rows.methods[method]: compute(rows, method, label) for method in methods}
            figure = plot(frames, title, len(rows.methods))
            images.append((title, exporter.export_figure(make_file_stem(name, title), figure)))
        return images

    metrics, content = list(map(find_metric, rows.metrics)), {}
    if any(metric.reads_detection_map for metric in metrics):
        content["froc_curves"] = export_curves("froc", compute_froc_curve, curves.plot_froc_curves)
    if any(Calibration() in metric.measurements for metric in metrics):
        content["reliability_diagrams"] = export_curves(
            "reliability", compute_reliability_diagram, curves.plot_reliability_diagram
        )
    return content


def build_error_sections(
    results: Results, rows: Rows, displayed_methods: list[int], exporter: FigureExporter
) -> dict:
    """Build the sections on errors by distance, by size, and between labels."""
    content: dict[str, Any] = {"confusions": []}
    sorted_metrics = [(name, find_metric(name)) for name in list_case_metrics(rows)]
    overlap = next((name for name, metric in sorted_metrics if metric.better == "higher"), None)
    distance = next((name for name, metric in sorted_metrics if metric.is_distance), None)
    if overlap and rows.labels:
        content["scatter"] = exporter.export_responsive(
            "size-and-distance",
            charts.plot_overlap_scatter,
            rows,
            displayed_methods,
            overlap,
            distance,
        )
        sizes = split_into_groups(rows, by="size")
        content["sizes"] = build_subgroup_table(rows, sizes, displayed_methods)
    for method in displayed_methods:
        if (fractions := listings.compute_confusion_fractions(results, rows, method)) is not None:
            image = exporter.export_figure(
                make_file_stem("confusions", rows.methods[method]),
                charts.plot_confusions(fractions),
            )
            content["confusions"].append((rows.methods[method], image))
    return content


def build_subgroup_table(rows: Rows, groups: list[Group], methods: list[int]) -> Table:
    row_mask = np.isin(rows.method, methods)
    summary = summarize_rows(rows, [replace(group, rows=group.rows & row_mask) for group in groups])
    table = tables.build_subgroup_table(
        _filter_table(summary[summary["n"] > 0], rows, methods, []), rows.metrics
    )
    is_marked = find_substituted_distances(rows).any(axis=1)
    marked = {
        key
        for group in groups
        for key in cells.list_marked_means(rows.select_rows(group.rows & is_marked), group.name)
    }
    return cells.mark_means(table, marked, rows.methods[methods[0]])


def build_comparison_section(
    results: Results,
    rows: Rows,
    summary: pd.DataFrame,
    cohort: Group,
    method_order: MethodOrder,
    displayed_methods: list[int],
    exporter: FigureExporter,
) -> dict:
    if method_order.baseline is None or not rows.in_cohort.any():
        return {}
    from fastseg.stats.comparison import compare_rows

    baseline, labels = rows.methods[method_order.baseline], _select_displayed_labels(rows, summary)
    comparison, sorted_metrics = compare_rows(rows, baseline, [cohort]), sort_metrics(rows)
    overall = _filter_table(comparison, rows, method_order.order, [])
    # The per-label tests are limited to the displayed methods.
    detail = _filter_table(comparison, rows, displayed_methods, labels)
    detail = detail[(detail["label"] != ALL) & (rows.in_cohort.sum() > 1)]
    # The best method other than the baseline.
    challenger = overall["method"].iloc[0]
    sentences = verdict.describe_comparison(
        overall[overall["method"] == challenger], sorted_metrics
    )
    if method_order.ranking is not None and len(rows.methods) > 2:
        leaders = method_order.ranking["method"][method_order.ranking["rank"] == 1].tolist()
        sentences.append(f"Ranked first of {len(rows.methods)} methods: {format_list(leaders)}.")
    marked_means = cells.list_marked_means(rows)

    def build_test_tables(tests: pd.DataFrame) -> list[Table]:
        test_tables = tables.build_comparison_tables(tests, results) if len(tests) else []
        return [cells.mark_comparison(table, marked_means, baseline) for table in test_tables]

    content: dict[str, Any] = {
        "baseline": baseline,
        "verdict": sentences,
        "differences": [
            exporter.export_responsive(
                f"differences-{index}", charts.plot_paired_differences, overall, metrics
            )
            for index, metrics in enumerate(_batch_metrics(sorted_metrics), 1)
        ],
        "overall_tests": _merge_tables(build_test_tables(overall)),
        "tests": build_test_tables(detail),
        "sentences": [
            f"Each method was compared with {baseline} by two-sided Wilcoxon signed-rank tests,"
            " and p-values were adjusted by Holm's method within each metric, separately for the"
            " overall and the per-label tests.",
            "The tests used each patient's mean difference."
            * (cohort.bootstrap.unit_count < len(rows.cases)),
            method_order.rules,
            "In tests and per-case ranks, a structure that was absent from both the reference and"
            " the prediction was scored as perfect."
            * (not any(map(rows.skips_empty_for, rows.metrics))),
        ],
    }
    if not list_case_metrics(rows):
        content["sentences"] = [method_order.rules]
    if method_order.ranking is not None:
        content["ranking"] = build_ranking_table(method_order.ranking, method_order.rules, results)
        marked = {(m, m, heading) for name, m, heading in marked_means if name == ALL}
        cells.mark_means(content["ranking"], marked, baseline)
        fractions = method_order.ranking.set_index("method").filter(regex=r"^rank_\d+_fraction$")
        if fractions.notna().any(axis=None):
            fractions.columns = fractions.columns.str.replace(r"\D", "", regex=True)
            figure = charts.plot_rank_distribution(fractions)
            content["rank_distribution"] = exporter.export_figure("rank-distribution", figure)
    if len(rows.methods) > len(displayed_methods) and len(labels) > 1:
        selected_summary = summary[summary["metric"] == sorted_metrics[0]]
        means = selected_summary.pivot(index="label", columns="method", values="mean")
        means = means.loc[
            [rows.labels[index] for index in labels], [rows.methods[m] for m in method_order.order]
        ]
        means.index = pd.Index(np.array(rows.get_label_titles(), object)[labels])
        content["grid"] = exporter.export_figure(
            "methods-by-label", charts.plot_method_heatmap(means, sorted_metrics[0])
        )
    return content


def _merge_tables(metric_tables: list[Table]) -> Table:
    """Merge the overall tests of each metric, with the metric in place of the label."""
    first = metric_tables[0]
    return Table(
        "Tests",
        ["metric", *first.header[1:]],
        [
            [table.title.partition(", ")[0], *row[1:]]
            for table in metric_tables
            for row in table.rows
        ],
        first.text_column_count,
        notes=list(dict.fromkeys(note for table in metric_tables for note in table.notes)),
    )
