"""Charts of lesion detection and of calibration."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fastseg.report.figures.charts import add_method_legend, create_panels
from fastseg.report.figures.drawing import COLORS, MARKERS, truncate_text
from fastseg.stats.rows import Rows

_PLOT_SIZE = 3.5  # inches; three fit a page, and one fits a phone


def plot_detection_by_size(
    counts: pd.DataFrame, bin_names: list[str], rows: Rows, methods: list[int], is_narrow: bool
) -> Figure:
    """Plot `counts`, whose index is (volume bin, method), as bars."""
    bins = counts.index.unique("bin").tolist()
    figure, panels = create_panels([bin_names[index] for index in bins], 2, len(methods), is_narrow)
    bar_height = min(0.8 / len(methods), 0.6)
    for index, method in enumerate(methods):
        selected = counts.reindex([(key, method) for key in bins], fill_value=0)
        matched, totals = selected["matched"], selected["matched"] + selected["missed"]
        y_positions = np.arange(len(bins)) + bar_height * (index - (len(methods) - 1) / 2)
        count_texts = [f"{a:,} of {b:,}" if b else "" for a, b in zip(matched, totals, strict=True)]
        series = [
            (matched / totals.clip(lower=1), count_texts),
            (selected["false"], [f"{count:,}" for count in selected["false"]]),
        ]
        for axes, (widths, texts) in zip(panels, series, strict=True):
            bars = axes.barh(y_positions, widths, bar_height * 0.9, color=COLORS[index])
            axes.bar_label(bars, texts, padding=4, size=8.5)
    panels[0].set(title="Reference lesions detected", xlim=(0, 1.25), xticks=[0, 0.5, 1])
    panels[0].xaxis.set_major_formatter(PercentFormatter(1))
    panels[1].set(title="False lesions", xlim=(0, max(counts["false"].max(), 1) * 1.15))
    panels[1].locator_params(axis="x", integer=True, nbins=5)
    add_method_legend(figure, [rows.methods[method] for method in methods], len(rows.methods))
    return figure


def plot_froc_curves(curves: dict[str, pd.DataFrame], title: str, method_count: int) -> Figure:
    """Plot one label's FROC curve for each method name in `curves`."""
    figure, axes = _create_plot(list(curves), title, method_count)
    limit = max(1, *(curve["false_per_case"].max() for curve in curves.values())) * 1.05
    for color, curve in zip(COLORS, curves.values(), strict=False):
        x, y = curve["false_per_case"].to_numpy(), curve["sensitivity"].to_numpy()
        axes.step(np.append(x, limit), np.append(y, y[-1]), where="post", color=color)
    axes.set(
        xlim=(-limit / 50, limit), xlabel="False lesions per case", ylabel="Lesion sensitivity"
    )
    return figure


def plot_reliability_diagram(
    bins: dict[str, pd.DataFrame], title: str, method_count: int
) -> Figure:
    """Plot one label's observed frequency by predicted probability, for each method in `bins`."""
    figure, axes = _create_plot(list(bins), title, method_count)
    axes.plot([0, 1], [0, 1], color="#8A939C", linewidth=0.8, linestyle="--")
    for color, marker, table in zip(COLORS, MARKERS, bins.values(), strict=False):
        axes.plot(table["mean_probability"], table["mean_target"], color=color, marker=marker, ms=4)
    axes.set(xlim=(-0.02, 1.02), xlabel="Mean predicted probability", ylabel="Observed frequency")
    return figure


def _create_plot(names: list[str], title: str, method_count: int) -> tuple[Figure, Axes]:
    figure = Figure((_PLOT_SIZE, _PLOT_SIZE + 0.4 * (method_count > 1)), layout="constrained")
    axes = figure.add_subplot()
    axes.set(title=truncate_text(title, 28), ylim=(-0.02, 1.02))
    axes.grid()
    add_method_legend(figure, names, method_count)
    return figure, axes
