"""The README's chart: each program's time for the surface metrics, on the same pairs."""

from pathlib import Path
from statistics import geometric_mean

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.saving import format_number
from bench.tables import Record, list_peers

_PANELS = {
    "deepmind": "Surface elements (deepmind, the default)",
    "monai": "Boundary voxels (monai)",
}
_FASTSEG_COLOR, _PEER_COLOR = "#0969da", "#b6bfc9"
_TEXT_COLOR, _SECONDARY_TEXT_COLOR = "#1f2328", "#59636e"
_STYLE = {"svg.hashsalt": "fastseg", "font.size": 10, "text.color": _TEXT_COLOR}


def draw_chart(jobs: dict[str, list[Record]], path: Path) -> bool:
    """Draw the real pairs, or else the generated ones. Return False if there are no records."""
    kind = "real" if any(job.startswith("Surface metrics, real") for job in jobs) else "generated"
    panels = {
        title: records
        for convention, title in _PANELS.items()
        if (records := jobs.get(f"Surface metrics, {kind} pairs, {convention}"))
    }
    if not panels:
        return False
    times = {title: _compute_mean_times(records) for title, records in panels.items()}
    rows = sum(len(panel_times) + 1.5 for panel_times in times.values())
    with matplotlib.rc_context(_STYLE):
        height = 0.95 + 0.29 * rows
        figure = Figure(figsize=(8.2, height))
        _draw_bars(figure.add_axes((0.2, 0.12 / height, 0.78, 0.29 * rows / height)), times, rows)
        records = next(iter(panels.values()))
        machine = ",".join(records[0]["machine"]["hardware"].split(",")[:2])
        title = "Dice, HD95, ASSD and NSD for every label of a pair"
        detail = f"Geometric mean over {len(records)} {kind} pairs, CPU against CPU. {machine}."
        figure.text(0.025, 1 - 0.38 / height, title, size=13.5, weight="bold")
        figure.text(0.025, 1 - 0.64 / height, detail, size=9, color=_SECONDARY_TEXT_COLOR)
        figure.savefig(path, metadata={"Date": None})
    return True


def _compute_mean_times(records: list[Record]) -> dict[str, float]:
    """Return the mean milliseconds of each program that ran on every pair."""
    times = {
        name: 1e3 * geometric_mean(record["timings"][name]["median"] for record in records)
        for name in ("fastseg", *list_peers(records))
        if all(name in record["timings"] for record in records)
    }
    return dict(sorted(times.items(), key=lambda item: item[1]))


def _draw_bars(axes: Axes, panels: dict[str, dict[str, float]], rows: float) -> None:
    longest = max(max(times.values()) for times in panels.values())
    axes.set(xlim=(0, 1.45 * longest), ylim=(rows - 0.5, -0.5))
    axes.set_axis_off()
    row = 0.3
    for title, times in panels.items():
        axes.text(0, row, title, va="center", size=9, color=_SECONDARY_TEXT_COLOR)
        for name, time in times.items():
            row += 1
            is_fastseg = name == "fastseg"
            style = (
                {"va": "center", "weight": "bold", "color": _FASTSEG_COLOR}
                if is_fastseg
                else {"va": "center"}
            )
            ratio = "" if is_fastseg else f"   {format_number(time / times['fastseg'])}× as long"
            axes.barh(row, time, height=0.68, color=_FASTSEG_COLOR if is_fastseg else _PEER_COLOR)
            axes.text(-0.015 * longest, row, name, ha="right", **style)
            axes.text(time + 0.015 * longest, row, f"{format_number(time)} ms{ratio}", **style)
        row += 1.5
