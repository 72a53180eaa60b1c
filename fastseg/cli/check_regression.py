"""`fastseg check-regression`."""

from typing import Any

import click

from fastseg.cli.run_options import (
    empty_reference_option,
    make_output_options,
    resampling_options,
    runs_argument,
)

FAILURE_EXIT_STATUS = 3


@click.command(short_help="Fail if a method is worse than a baseline or a limit; for CI.")
@runs_argument
@click.option("--baseline", metavar="METHOD", help="The method to compare with.")
@click.option(
    "--max-regression",
    metavar="[LABEL:]METRIC=N,...",
    multiple=True,
    help="How much worse than the baseline's each label's mean may be, such as dice=0.02,hd95=1.",
)
@click.option(
    "--require",
    metavar="[LABEL:]METRIC=N,...",
    multiple=True,
    help="The worst acceptable mean of each label, such as dice=0.8,hd95=10.",
)
@click.option("--method", help="The method to check.  [default: all but the baseline]")
@empty_reference_option
@resampling_options
@make_output_options()
def command(
    runs: tuple[str, ...], output_format: str | None, out: str | None, **options: Any
) -> None:
    """Check each label's mean in the run directories RUN against limits.

    The exit status is 3 if a mean is worse than its limit or blank, or if a case failed for the
    checked method but not for the baseline. It is 0 if every check passed.
    """
    from fastseg.report.text.outputs import build_check_output
    from fastseg.report.text.writing import resolve_destination, write_output
    from fastseg.stats.merging import read_runs

    destination = resolve_destination(output_format, out, options)
    output = build_check_output(read_runs(runs), **options)
    write_output(output, destination)
    if failed_count := int((~output.frame["passed"]).sum()):
        if destination.path:
            click.echo(f"Failed checks: {failed_count:,}. See {destination.path}.", err=True)
        raise click.exceptions.Exit(FAILURE_EXIT_STATUS)
