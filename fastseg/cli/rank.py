"""`fastseg rank`."""

from typing import Any

import click

from fastseg.cli.options import make_choice
from fastseg.cli.run_options import (
    empty_reference_option,
    make_output_options,
    resampling_options,
    runs_argument,
)
from fastseg.settings.model import RANKING_SCHEMES


@click.command(short_help="Rank a run's methods.")
@runs_argument
@click.option(
    "--metrics",
    metavar="NAMES",
    help="The metrics, separated by commas.  [default: the protocol's, or all]",
)
@click.option(
    "--scheme",
    type=make_choice(*RANKING_SCHEMES),
    help="How scores become ranks: mean-then-rank ranks each metric's mean, and rank-then-mean"
    " averages the ranks within each case.  [default: the protocol's, or mean-then-rank]",
)
@click.option(
    "--weights",
    metavar="[METRIC=]N,...",
    help="A weight for each metric, such as dice=2,hd95=1.  [default: the protocol's, or equal]",
)
@click.option(
    "--pooled/--no-pooled",
    default=None,
    help="Use each label's pooled score instead of its mean.  [default: the protocol's, or no]",
)
@click.option(
    "--tie-break",
    metavar="[LABEL:]METRIC",
    help="The mean that decides a tie, such as tumor:dice.  [default: the protocol's, or none]",
)
@empty_reference_option
@resampling_options
@make_output_options()
def command(
    runs: tuple[str, ...], output_format: str | None, out: str | None, **options: Any
) -> None:
    """Rank the methods of the run directories RUN, with the ranks' bootstrap stability."""
    from fastseg.report.text.outputs import build_ranking_output
    from fastseg.report.text.writing import resolve_destination, write_output
    from fastseg.stats.merging import read_runs

    destination = resolve_destination(output_format, out, options)
    write_output(build_ranking_output(read_runs(runs), **options), destination)
