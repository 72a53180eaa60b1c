"""The shared Matplotlib style, and the export of figures to data URLs and files."""

import base64
import io
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure

from fastseg.redaction import escape_control_characters

# From Okabe and Ito's palette, which stays distinct under the common kinds of color blindness.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7")
MARKERS = ("o", "s", "^", "D")
FIGURE_WIDTH = 11.0  # inches; at this size, text in a figure is about as large as the page's
NARROW_WIDTH = 4.1  # inches; the same on a phone
PICTURE_WIDTH = 7.2  # inches: two columns of a journal

_PRINT_DPI = 300
_MAX_SVG_PIXELS = 1_800_000
_PIXELS_PER_INCH = {"svg": 100, "png": 100 * FIGURE_WIDTH / PICTURE_WIDTH}
_INDEX_NAME = ".fastseg-figures"  # lists the files that the last report saved in a directory
_UNINDEXED_NAME = re.compile(r"worst-[0-9]+\.(pdf|png)")  # saved by version 0.1

_STYLE: dict[str, Any] = {
    "font.size": 9.5,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "text.parse_math": False,  # `$` in a name is literal
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8A939C",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.axisbelow": True,
    "grid.color": "#E4E8EC",
    "xtick.color": "#4A545E",
    "ytick.color": "#4A545E",
    "ytick.labelcolor": "#1C2530",
    "legend.frameon": False,
    "figure.constrained_layout.wspace": 0.04,
    "svg.fonttype": "none",  # the browser's fonts cover every script
    "svg.hashsalt": "fastseg",
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
}
# rcParams and warning filters are global: overlapping contexts would restore each other's values.
_STYLE_LOCK = threading.RLock()


@dataclass(frozen=True)
class Image:
    name: str  # the download's file name
    url: str
    width: int  # pixels on the page
    narrow_url: str | None = None  # the same content, laid out for a phone


class FigureExporter:
    """Encodes figures as data URLs, and saves PDF and PNG copies if `output_directory` is set."""

    def __init__(self, output_directory: Path | None) -> None:
        self.output_directory = output_directory
        self._saved_names: list[str] = []
        if output_directory:
            output_directory.mkdir(parents=True, exist_ok=True)

    def export_figure(self, name: str, figure: Figure, format: str = "svg") -> Image:
        _freeze_layout(figure)
        if self.output_directory:
            for extension, date_key in {"pdf": "CreationDate", "png": "Date"}.items():
                self._saved_names.append(f"{name}.{extension}")
                path = self.output_directory / self._saved_names[-1]
                figure.savefig(path, dpi=_PRINT_DPI, metadata={date_key: None})
        width = round(figure.get_figwidth() * _PIXELS_PER_INCH[format])
        return Image(f"{name}.{format}", _encode_figure(figure, format), width)

    def export_responsive(
        self, name: str, draw: Callable[..., Figure], *arguments: Any, format: str = "svg"
    ) -> Image:
        """Export `draw(*arguments, is_narrow=...)` in both layouts."""
        image = self.export_figure(name, draw(*arguments, is_narrow=False), format)
        narrow_figure = draw(*arguments, is_narrow=True)
        _freeze_layout(narrow_figure)
        return replace(image, narrow_url=_encode_figure(narrow_figure, format))

    def remove_stale_figures(self) -> None:
        """Remove the files that an earlier report saved and this one did not."""
        if not self.output_directory:
            return
        index_path = self.output_directory / _INDEX_NAME
        previous_names = index_path.read_text("utf-8").split("\n") if index_path.exists() else []
        for path in self.output_directory.iterdir():
            is_generated = path.name in previous_names or _UNINDEXED_NAME.fullmatch(path.name)
            if is_generated and path.name not in self._saved_names:
                path.unlink()
        index_path.write_text("\n".join(self._saved_names), "utf-8")


def _freeze_layout(figure: Figure) -> None:
    """Lay out `figure` and remove its layout engine, with which `savefig` would draw it twice."""
    if engine := figure.get_layout_engine():
        engine.execute(figure)
        figure.set_layout_engine(None)


def _encode_figure(figure: Figure, format: str) -> str:
    """Return `figure` as a data URL, and clear it."""
    buffer = io.BytesIO()
    # In an SVG file the resolution applies only to dense point clouds, which compress poorly.
    svg_dpi = min(150, (_MAX_SVG_PIXELS / figure.get_size_inches().prod()) ** 0.5)
    dpi = _PRINT_DPI if format == "png" else svg_dpi
    figure.savefig(buffer, format=format, dpi=dpi, metadata={"Date": None})
    figure.clear()  # reference cycles would keep its data until a full garbage collection
    media_subtype = {"svg": "svg+xml", "png": "png"}[format]
    return f"data:image/{media_subtype};base64,{base64.b64encode(buffer.getvalue()).decode()}"


@contextmanager
def apply_style() -> Iterator[None]:
    with _STYLE_LOCK, matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def truncate_text(text: str, limit: int = 32) -> str:
    """Truncate `text` in the middle to `limit` characters; names often differ only at the end."""
    text = escape_control_characters(text)
    return text if len(text) <= limit else f"{text[: limit - 11]}…{text[-10:]}"
