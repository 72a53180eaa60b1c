"""Draw planes and projections of two masks as a grid of panels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Patch
from matplotlib.patheffects import withStroke

from fastseg.report.figures.drawing import PICTURE_WIDTH

# Sky blue and orange differ in hue and in lightness for every common kind of color blindness.
_REFERENCE, _PREDICTION, _BOTH = "#56B4E9", "#E69F00", "#D9DEE3"
_FONT_SIZE = 7
_TITLE_HEIGHT, _LEGEND_HEIGHT, _GAP = 0.2, 0.26, 0.04  # inches
_OUTLINED: dict[str, Any] = {
    "color": "white",
    "path_effects": [withStroke(linewidth=1.4, foreground="black")],
}


@dataclass(frozen=True)
class Panel:
    title: str
    letters: str  # the patient's sides at the left and at the top, where they are known
    codes: np.ndarray  # `reference + 2 * prediction`, from the top left
    size: tuple[float, float]  # width and height, in mm
    scan: np.ndarray | None = None
    crossing: tuple[float, float] | None = None  # in mm from the center
    circle: tuple[float, float, float] | None = None  # x, y and radius, in mm from the center
    circle_text: str = ""


def draw_panels(panel_rows: list[list[Panel]], unit: str, is_narrow: bool) -> Figure:
    """Draw one row of panels per method at one scale; `is_narrow` makes each row a column."""
    if is_narrow:
        panel_rows = [list(column) for column in zip(*panel_rows, strict=True)]
    panels = [panel for row in panel_rows for panel in row]
    row_count, column_count = len(panel_rows), len(panel_rows[0])
    width = PICTURE_WIDTH * max(column_count, 1.5) / 3
    width = PICTURE_WIDTH * (0.3 + 0.08 * column_count) if is_narrow else width
    side = (width - _GAP) / column_count - _GAP
    height = row_count * (side + _TITLE_HEIGHT) + _LEGEND_HEIGHT
    figure = Figure((width, height), facecolor="#10151B")
    field_of_view = max(max(panel.size) for panel in panels) * (1.35 if panels[0].circle else 1)
    scans = [panel.scan for panel in panels if panel.scan is not None]
    window = _compute_display_window(scans, [panel.codes for panel in panels]) if scans else None
    for index, panel in enumerate(panels):
        row, column = divmod(index, column_count)
        left, bottom = _GAP + column * (side + _GAP), height - (row + 1) * (side + _TITLE_HEIGHT)
        axes = figure.add_axes((left / width, bottom / height, side / width, side / height))
        _draw_masks(axes, panel, window)
        half = field_of_view / 2
        axes.set(xlim=(-half, half), ylim=(half, -half), xticks=[], yticks=[], facecolor="black")
        axes.spines[:].set_visible(False)
        _annotate_panel(axes, panel, field_of_view, unit)
        if panel.circle:
            _draw_circle(axes, panel.circle, panel.circle_text, field_of_view)
    handles = [Patch(color=_REFERENCE), Patch(color=_PREDICTION), Patch(color=(_BOTH, 0.45), lw=0)]
    names = ["Reference", "Prediction"] if scans else ["Reference only", "Prediction only", "Both"]
    figure.legend(
        handles[: len(names)],
        names,
        loc="lower center",
        ncols=3,
        borderaxespad=0.3,
        columnspacing=1,
        handlelength=1,
        handletextpad=0.4,
        labelcolor="white",
        fontsize=_FONT_SIZE,
    )
    return figure


def _draw_masks(axes: Axes, panel: Panel, window: tuple[float, float] | None) -> None:
    width, height = panel.size
    extent = (-width / 2, width / 2, height / 2, -height / 2)
    opacities = (0.9, 0.9, 0.45)
    if panel.scan is not None:
        # Dimmed a little, so that the outlines stand out on bright tissue too.
        options: dict[str, Any] = {"clim": window, "alpha": 0.8, "interpolation": "bilinear"}
        axes.imshow(panel.scan, "gray", extent=extent, **options)
        opacities = (0.35, 0.35, 0)
    fills = map(to_rgba, (_REFERENCE, _PREDICTION, _BOTH), opacities)
    palette = np.array([(0, 0, 0, 0), *fills])
    axes.imshow(palette[panel.codes], extent=extent, interpolation="nearest")
    for bit, color, line_width in ((1, _REFERENCE, 1.1), (2, _PREDICTION, 0.65)):
        edges = list(_compute_outline(panel.codes & bit > 0, panel.size))
        axes.add_collection(LineCollection(edges, color=color, lw=line_width, capstyle="round"))


def _draw_circle(
    axes: Axes, circle: tuple[float, float, float], text: str, field_of_view: float
) -> None:
    x, y, radius = circle
    radius += field_of_view / 35
    axes.add_patch(Circle((x, y), radius, fill=False, color="white", linewidth=0.8))
    direction = -1 if x > 0 else 1  # toward the center, so that the text stays in the panel
    axes.text(
        x + direction * (radius + field_of_view / 60),
        y,
        text,
        size=_FONT_SIZE,
        weight="bold",
        ha="left" if direction > 0 else "right",
        va="center",
        **_OUTLINED,
    )


def _compute_outline(mask: np.ndarray, size: tuple[float, float]) -> np.ndarray:
    """Return the boundary segments of `mask`, with shape (segments, 2, [x, y])."""
    edges = []
    for axis, direction in ((0, (1, 0)), (1, (0, 1))):
        starts = np.argwhere(np.diff(mask, axis=axis, prepend=False, append=False))[:, ::-1]
        edges.append(np.stack([starts, starts + direction], axis=1))
    return (np.concatenate(edges) / mask.shape[::-1] - 0.5) * size


def _compute_display_window(
    scans: list[np.ndarray], codes: list[np.ndarray]
) -> tuple[float, float]:
    """Return the display range: a soft-tissue window for CT, or else robust intensity limits."""
    values = np.concatenate([scan.ravel() for scan in scans])
    is_finite = np.isfinite(values)
    if not is_finite.any():
        return 0, 1
    inside = values[
        is_finite & (np.concatenate([plane_codes.ravel() for plane_codes in codes]) > 0)
    ]
    low, high = np.percentile(values[is_finite], [0.5, 99.5])
    # Only CT has values far below 0, where fat or air is in view.
    if low < -30 and len(inside) and -120 < np.median(inside) < 200:
        return -160, 240
    return low, high


def _annotate_panel(axes: Axes, panel: Panel, field_of_view: float, unit: str) -> None:
    axes.set_title(panel.title, color="white", weight="normal", size=_FONT_SIZE, pad=4)
    if panel.crossing:
        for line, position in zip((axes.axvline, axes.axhline), panel.crossing, strict=True):
            line(position, color="white", alpha=0.35, linewidth=0.45, linestyle=(0, (2, 4)))
    if panel.letters:
        opposite = panel.letters.translate(str.maketrans("RAS", "LPI"))
        positions = ((0.035, 0.5), (0.5, 0.96), (0.965, 0.5), (0.5, 0.035))
        for letter, (x, y) in zip(panel.letters + opposite, positions, strict=True):
            axes.text(
                x,
                y,
                letter,
                transform=axes.transAxes,
                ha="center",
                va="center",
                weight="bold",
                size=_FONT_SIZE,
                **_OUTLINED,
            )
    power = 10 ** np.floor(np.log10(field_of_view / 4))
    length = max(step * power for step in (1, 2, 5) if step * power <= field_of_view / 4 * 1.001)
    left, bottom = -0.46 * field_of_view, 0.46 * field_of_view
    axes.plot([left, left + length], [bottom] * 2, linewidth=1, solid_capstyle="butt", **_OUTLINED)
    axes.text(left, bottom - field_of_view / 60, f"{length:g} {unit}", size=_FONT_SIZE, **_OUTLINED)
