"""A run and its report as HTML for Jupyter notebooks."""

import tempfile
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from fastseg.settings.boundary import translate_flags
from fastseg.stats.summary import summarize_results
from fastseg.storage.tables import Results

_MAX_ROWS = 50


@dataclass(frozen=True)
class InlineReport:
    """The report in a frame, which keeps its styles and scripts apart from the notebook's."""

    html: str = field(repr=False)

    def _repr_html_(self) -> str:
        return (
            f'<iframe title="fastseg report" srcdoc="{escape(self.html)}"'
            ' sandbox="allow-scripts allow-downloads"'
            ' style="width: 100%; height: 800px; border: 0"></iframe>'
        )


def render_report(results: Results, **options: Any) -> InlineReport:
    from fastseg.report.html.page import write_report

    with tempfile.TemporaryDirectory() as directory:
        path = write_report(results, Path(directory, "report.html"), **options)
        return InlineReport(path.read_text(encoding="utf-8"))


def format_run(title: str, results: Results) -> str:
    """Return the mean of each metric for each method and label, then the notes and problems."""
    summary = summarize_results(results)
    keys = ["method", "label", "name"]
    means = summary.pivot_table("mean", keys, "metric", sort=False, observed=True)
    means = means.reindex(columns=results.metrics).rename_axis(columns=None).reset_index()
    parts = [f"<p><b>{escape(title)}</b></p>", "<p>Means over cases</p>", _format_table(means)]
    notes = results.record["notes"][:_MAX_ROWS]
    parts += [f"<p>Note: {escape(translate_flags(note))}</p>" for note in notes]
    problems = results.problems
    if len(problems):
        problems = problems.assign(remedy=problems["remedy"].map(translate_flags))
        parts += [f"<p><b>Problems: {len(problems)}</b></p>", _format_table(problems)]
    # These classes stop MathJax from typesetting a name that contains dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _format_table(table: pd.DataFrame) -> str:
    return table.to_html(index=False, max_rows=_MAX_ROWS, na_rep="", float_format="{:.3f}".format)
