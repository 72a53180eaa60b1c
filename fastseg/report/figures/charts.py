"""The report's charts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullFormatter

from fastseg.metrics.table import find_metric
from fastseg.report.figures.drawing import (
    COLORS,
    FIGURE_WIDTH,
    MARKERS,
    NARROW_WIDTH,
    truncate_text,
)
from fastseg.report.text.numbers import format_heading, format_number
from fastseg.stats.bootstrap import MIN_UNIT_COUNT
from fastseg.stats.rows import Rows

_MAX_POINTS_PER_BOX = 50  # per box plot; above this count, only outliers are drawn
_MAX_VECTOR_MARKERS = 600  # per artist; more are rasterized to limit the file size
_CELL_TEXT: dict[str, Any] = {"ha": "center", "va": "center", "size": 7.5, "in_layout": False}
_ROW_TEXT: dict[str, Any] = {"ha": "right", "va": "center_baseline", "color": "#1C2530"}
_PERCENT_FORMATTER = FuncFormatter(lambda fraction, _: f"{fraction * 100:.3g}%")
_DECIMAL_FORMATTER = FuncFormatter(lambda value, _: f"{value:,.10g}")


def plot_label_distributions(
    rows: Rows, methods: list[int], labels: list[int], metrics: list[str], is_narrow: bool
) -> Figure:
    """Plot score distributions, with one box per label and method and one panel per metric."""
    titles = [f"label {title}" if title.isdecimal() else title for title in rows.get_label_titles()]
    box_height = 0.8 / len(methods)
    figure, panels = create_panels(
        [titles[label] for label in labels], len(metrics), len(methods), is_narrow
    )
    for style_index, method in enumerate(methods):
        method_rows = np.flatnonzero(rows.method == method)
        method_rows = method_rows[np.argsort(rows.label[method_rows], kind="stable")]
        starts = np.searchsorted(rows.label[method_rows], np.add(labels, [[0], [1]]))
        rows_by_label = [method_rows[start:stop] for start, stop in starts.T]
        y_positions = np.arange(len(labels)) - 0.4 + box_height * (style_index + 0.5)
        for axes, metric in zip(panels, metrics, strict=True):
            column = rows.metrics.index(metric)
            samples = [
                (rows.values[index, column], rows.capped[index, column]) for index in rows_by_label
            ]
            _draw_boxes(axes, samples, y_positions, min(box_height, 0.6), style_index)
    for axes, metric in zip(panels, metrics, strict=True):
        _configure_metric_axis(axes, metric, "x")
        axes.set_title(format_heading(metric))
    add_method_legend(figure, [rows.methods[method] for method in methods], len(rows.methods))
    return figure


def plot_overlap_scatter(
    rows: Rows, methods: list[int], overlap: str, distance: str | None, is_narrow: bool
) -> Figure:
    """Plot `overlap` against `distance` and against reference volume, with one point per row."""
    figure, panels = create_plots(1 + bool(distance), is_narrow)
    scores = rows.values[:, rows.metrics.index(overlap)]
    sizes, unit = rows.compute_reference_sizes()
    for style_index, method in enumerate(methods):
        is_scored = (rows.method == method) & np.isfinite(scores)
        has_size, point_count = is_scored & (sizes > 0), is_scored.sum()
        _draw_points(panels[-1], sizes[has_size], scores[has_size], style_index, point_count)
        _draw_trend(panels[-1], sizes[has_size], scores[has_size], style_index)
        if distance:
            column = rows.metrics.index(distance)
            distances, is_capped = rows.values[:, column], rows.capped[:, column]
            finite, capped = is_scored & ~is_capped, is_scored & is_capped
            _draw_points(panels[0], distances[finite], scores[finite], style_index, point_count)
            _draw_crosses(panels[0], distances[capped], scores[capped], style_index)
    smallest, largest = panels[-1].xaxis.get_data_interval()
    if largest > 10 * smallest:
        panels[-1].set_xscale("log")
        panels[-1].xaxis.set(major_formatter=_DECIMAL_FORMATTER, minor_formatter=NullFormatter())
    panels[-1].set_xlabel(f"Reference volume ({unit})")
    if distance:
        _configure_metric_axis(panels[0], distance, "x")
        panels[0].set_xlabel(format_heading(distance))
    _configure_metric_axis(panels[0], overlap, "y")
    for axes in panels if is_narrow else panels[:1]:
        axes.set_ylabel(format_heading(overlap))
    add_method_legend(figure, [rows.methods[method] for method in methods], len(rows.methods))
    return figure


def plot_paired_differences(overall: pd.DataFrame, metrics: list[str], is_narrow: bool) -> Figure:
    """Plot each method's overall paired difference from the baseline, with its interval."""
    methods = list(overall["method"].unique())
    figure, panels = create_panels(methods, len(metrics), 1, is_narrow)
    for axes, metric in zip(panels, metrics, strict=True):
        method_rows = overall[overall["metric"] == metric].set_index("method").loc[methods]
        y_positions = np.arange(len(method_rows))
        is_significant = method_rows["significant"].to_numpy()
        axes.axvline(0, color="#4A545E", linewidth=0.8)
        axes.hlines(
            y_positions,
            method_rows["ci_low"],
            method_rows["ci_high"],
            color=COLORS[0],
            linewidth=1.6,
        )
        faces = np.where(is_significant, COLORS[0], "white")
        axes.scatter(
            method_rows["difference"], y_positions, 34, faces, edgecolors=COLORS[0], zorder=3
        )
        better = find_metric(metric).better
        axes.set_title(format_heading(metric))
        axes.set_xlabel("difference" + (f" ({better} is better)" if better else ""))
        axes.locator_params(axis="x", nbins=4)
    return figure


def plot_method_heatmap(means: pd.DataFrame, metric: str) -> Figure:
    """Plot a label-by-method heatmap of mean scores. Darker is better."""
    colormap = "Blues_r" if find_metric(metric).better == "lower" else "Blues"
    texts = [[format_number(value, metric) for value in row] for row in means.to_numpy()]
    figure, image = _draw_heatmap(means, texts if means.size <= 500 else [], cmap=colormap)
    _add_colorbar(figure, image, f"Mean {format_heading(metric)}")
    return figure


def plot_rank_distribution(fractions: pd.DataFrame) -> Figure:
    """Plot a method-by-rank heatmap of the fractions of bootstrap resamples."""
    figure, image = _draw_fraction_heatmap(fractions, "Blues", "Share of resamples", vmax=1)
    image.axes.set_xticks(range(len(fractions.columns)), fractions.columns, rotation=0, ha="center")
    image.axes.set_xlabel("Rank")
    return figure


def plot_confusions(fractions: pd.DataFrame) -> Figure:
    """Plot the fraction of each reference label's voxels predicted as each other label."""
    figure, image = _draw_fraction_heatmap(fractions, "Oranges", "Share of the reference's voxels")
    image.axes.set(xlabel="Predicted as", ylabel="Reference")
    return figure


def _draw_fraction_heatmap(
    fractions: pd.DataFrame, colormap: str, title: str, vmax: float | None = None
) -> tuple[Figure, Any]:
    texts = [[f"{s:.0%}" if s >= 0.005 else "" for s in row] for row in fractions.to_numpy()]
    nonzero_fractions = fractions.where(fractions > 0)
    figure, image = _draw_heatmap(nonzero_fractions, texts, cmap=colormap, vmin=0, vmax=vmax)
    _add_colorbar(figure, image, title, format=_PERCENT_FORMATTER)
    return figure, image


def create_plots(panel_count: int, is_narrow: bool) -> tuple[Figure, Any]:
    """Create up to two panels that share their y axis: adjacent, or stacked if `is_narrow`."""
    wide_size = FIGURE_WIDTH * (1 if panel_count > 1 else 0.6), 4.2
    figure = Figure(
        (NARROW_WIDTH, 0.4 + 3 * panel_count) if is_narrow else wide_size, layout="constrained"
    )
    shape = (panel_count, 1) if is_narrow else (1, panel_count)
    panels = figure.subplots(*shape, sharey=True, squeeze=False).ravel()
    for axes in panels:
        axes.grid()
    return figure, panels


def create_panels(
    names: Sequence[str], panel_count: int, boxes_per_row: int, is_narrow: bool
) -> tuple[Figure, Any]:
    """Create panels with one row for each of `names`: adjacent, or stacked if `is_narrow`."""
    row_height = (0.14 + 0.13 * boxes_per_row) * (
        1.5 if len(names) <= 6 else 1 if len(names) <= 40 else 0.7
    )
    shape = (panel_count, 1) if is_narrow else (1, panel_count)
    width = NARROW_WIDTH if is_narrow else min(FIGURE_WIDTH, 2.5 + 3.6 * panel_count)
    height = (0.9 + row_height * len(names)) * shape[0] + 0.3 * (boxes_per_row > 1)
    figure = Figure((width, height), layout="constrained")
    panels = figure.subplots(*shape, squeeze=False).ravel()
    for axes in panels:
        axes.set(ylim=(len(names) - 0.5, -0.5), yticks=[])
        axes.grid(axis="x")
        axes.spines["left"].set_visible(False)
        axes.tick_params(labeltop=len(names) > 25)
        bands = [_make_rectangle(0, 1, index, 1) for index in range(0, len(names), 2)]
        stripes = PolyCollection(bands, color="#F4F6F8", transform=axes.get_yaxis_transform())
        axes.add_collection(stripes, autolim=False).set_zorder(0)
    # Plain text, because each tick label needs six artists, which every layout pass updates.
    for axes in panels if is_narrow else panels[:1]:
        transform, _, _ = axes.get_yaxis_text1_transform(3.5)
        for index, name in enumerate(names):
            text = truncate_text(name, 18 if is_narrow else 32)
            axes.text(0, index, text, transform=transform, **_ROW_TEXT)
    return figure, panels


def _make_rectangle(
    left: float, right: float, middle: float, height: float
) -> list[tuple[float, ...]]:
    top, bottom = middle - height / 2, middle + height / 2
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def _draw_boxes(
    axes: Axes,
    samples: list[tuple[np.ndarray, np.ndarray]],
    y_positions: np.ndarray,
    box_height: float,
    style_index: int,
) -> None:
    """Draw box plots as collections: `boxplot` is slow, as it creates seven artists per box."""
    boxes, whiskers, medians, dots, crosses = [], [], [], [], []
    for (values, capped), y in zip(samples, y_positions, strict=True):
        crosses.append([values[capped], np.full(capped.sum(), y)])
        point_mask = np.isfinite(values) & ~capped
        if len(sample := values[np.isfinite(values)]) >= MIN_UNIT_COUNT:
            low, q1, median, q3, high = np.quantile(sample, [0.05, 0.25, 0.5, 0.75, 0.95])
            # Whiskers end at observed values rather than at interpolated quantiles.
            low, high = sample[sample >= low].min(), sample[sample <= high].max()
            boxes.append(_make_rectangle(q1, q3, y, box_height * 0.8))
            whiskers.append((y, low, high))
            medians.append((median, y - box_height * 0.4, y + box_height * 0.4))
            if len(sample) > _MAX_POINTS_PER_BOX:
                point_mask &= (values < low) | (values > high)
        jitter = (np.arange(point_mask.sum()) * 0.618 + 0.5) % 1 - 0.5
        dots.append([values[point_mask], y + jitter * box_height * 0.55])
    color = COLORS[style_index]
    if boxes:
        axes.hlines(*np.transpose(whiskers), color=color, linewidth=0.8)
        axes.add_collection(PolyCollection(boxes, facecolor=(color, 0.22), edgecolor=color, lw=0.7))
        axes.vlines(*np.transpose(medians), color=color, linewidth=2)
    x, y = np.hstack(dots)
    _draw_points(axes, x, y, style_index, max(len(dot[0]) for dot in dots) * 30)
    x, y = np.hstack(crosses)
    _draw_crosses(axes, x, y, style_index)


def _draw_points(
    axes: Axes, x: np.ndarray, y: np.ndarray, style_index: int, point_count: int
) -> None:
    """Draw markers whose size and opacity decrease with `point_count`."""
    size, alpha = (
        np.interp(np.log10(point_count + 1), [2, 5], ends) for ends in ([5, 1.2], [0.75, 0.1])
    )
    color, rasterized = COLORS[style_index], len(x) > _MAX_VECTOR_MARKERS
    axes.plot(
        x, y, MARKERS[style_index], color=color, ms=size, mew=0, alpha=alpha, rasterized=rasterized
    )


def _draw_crosses(axes: Axes, x: np.ndarray, y: np.ndarray, style_index: int) -> None:
    axes.plot(x, y, "x", color=COLORS[style_index], ms=5, rasterized=len(x) > _MAX_VECTOR_MARKERS)


def _draw_trend(axes: Axes, x: np.ndarray, y: np.ndarray, style_index: int) -> None:
    """Draw a line through the medians of equal-count bins."""
    if (bins := min(len(x) // 25, 10)) >= 3:
        parts = np.array_split(np.argsort(x), bins)
        medians = [[np.median(values[part]) for part in parts] for values in (x, y)]
        axes.plot(*medians, color="white", linewidth=3.4, zorder=3)
        axes.plot(*medians, color=COLORS[style_index], linewidth=1.8, zorder=4)


def _configure_metric_axis(axes: Axes, metric: str, axis_name: str) -> None:
    definition, axis = find_metric(metric), getattr(axes, f"{axis_name}axis")
    low, high = axis.get_data_interval()
    if definition.unit and low >= 0 and high > 20:
        # A missed structure's distance is about 100 times a typical one, and asinh also shows 0.
        axes.set(**{f"{axis_name}scale": "asinh"})
        steps = (1, 3) if high < 500 else (1,)
        ticks = [0, *(step * 10**power for power in range(7) for step in steps)]
        axis.set_ticks([tick for tick in ticks if tick <= high * 1.3])
        axis.set_ticks([], minor=True)
        axis.set_major_formatter(_DECIMAL_FORMATTER)
        axes.set(**{f"{axis_name}lim": (-0.1, high * 1.3)})
    elif definition.better == "higher" and 0 <= low <= high <= 1:
        start = np.floor(low * 10 - 0.5) / 10 if low > 0.3 else 0
        axes.set(**{f"{axis_name}lim": (start - (1 - start) / 40, 1 + (1 - start) / 40)})
    elif definition.unit and 0 <= low <= high:
        axes.set(**{f"{axis_name}lim": np.multiply(high or 1, (-0.025, 1.05))})


def add_method_legend(figure: Figure, names: list[str], method_count: int) -> None:
    """Name the colors of `names`, unless the run's `method_count` is 1."""
    if method_count > 1:
        handles = [Line2D([], [], color=c, marker=m) for c, m in zip(COLORS, MARKERS, strict=True)]
        is_narrow = figure.get_figwidth() <= NARROW_WIDTH
        texts = [truncate_text(name, 18 if is_narrow else 26) for name in names]
        column_count = 2 if is_narrow else len(names)
        figure.legend(handles[: len(names)], texts, loc="outside upper center", ncols=column_count)


def _draw_heatmap(
    values: pd.DataFrame, texts: list[list[str]], **mesh_options: Any
) -> tuple[Figure, Any]:
    row_count, column_count = values.shape
    row_height = 0.42 if row_count <= 6 else 0.26 if row_count <= 40 else 0.18
    size = min(FIGURE_WIDTH, 3.6 + 0.62 * column_count), max(2.8, 1.7 + row_height * row_count)
    figure = Figure(size, layout="constrained")
    axes = figure.subplots()
    edges = np.arange(column_count + 1) - 0.5, np.arange(row_count + 1) - 0.5
    image = axes.pcolormesh(
        *edges, values.to_numpy(float), edgecolor="white", lw=0.5, **mesh_options
    )
    axes.set_facecolor("#F4F6F8")
    axes.invert_yaxis()
    axes.set_yticks(range(row_count), map(truncate_text, values.index))
    names = map(truncate_text, values.columns)
    axes.set_xticks(range(column_count), names, rotation=40, ha="left", rotation_mode="anchor")
    axes.tick_params(length=0, labeltop=True, labelbottom=False, labelcolor="#1C2530")
    axes.xaxis.set_label_position("top")
    axes.spines[:].set_visible(False)
    dark = image.to_rgba(values.to_numpy(float))[..., :3] @ [0.3, 0.6, 0.1] < 0.55
    dark &= values.notna().to_numpy()
    for row_index, row in enumerate(texts):
        for column, text in enumerate(row):
            if text:
                color = "white" if dark[row_index, column] else "#1C2530"
                axes.text(column, row_index, text, color=color, **_CELL_TEXT)
    return figure, image


def _add_colorbar(figure: Figure, image: Any, title: str, **options: Any) -> None:
    shrink = min(1, 3 / figure.get_figheight())
    bar = figure.colorbar(image, label=title, shrink=shrink, anchor=(0, 1), pad=0.02, **options)
    bar.outline.set_visible(False)
