"""`fastseg report`."""

from pathlib import Path
from typing import Any

import click

from fastseg.cli.run_options import (
    by_option,
    empty_reference_option,
    resampling_options,
    runs_argument,
)


@click.command(short_help="Write a run's HTML report, with its worst cases.")
@runs_argument
@click.option("--out", metavar="FILE", help="[default: report.html in the last RUN]")
@click.option(
    "--images",
    metavar="DIRECTORY|TEMPLATE",
    help="Draw the worst cases over these scans. Without it the report holds no scan pixels.",
)
@click.option(
    "--worst",
    type=click.IntRange(0, 100),
    default=6,
    show_default=True,
    help="The number of worst cases to draw.",
)
@click.option(
    "--worst-by", metavar="METRIC", help="The metric that selects the worst cases.  [default: dice]"
)
@click.option(
    "--baseline", metavar="METHOD", help="The method to test against.  [default: the best]"
)
@click.option(
    "--methods",
    metavar="NAMES",
    help="Up to four methods to show in detail, separated by commas."
    "  [default: the best and the baseline]",
)
@by_option
@empty_reference_option
@resampling_options
@click.option("--figures", metavar="DIRECTORY", help="Also save each figure there, as PDF and PNG.")
def command(runs: tuple[str, ...], out: str | None, **options: Any) -> None:
    """Write the report of the run directories RUN: one HTML file that works offline."""
    from fastseg.report.html.page import write_report
    from fastseg.stats.merging import read_runs

    click.echo(write_report(read_runs(runs), out or Path(runs[-1], "report.html"), **options))
