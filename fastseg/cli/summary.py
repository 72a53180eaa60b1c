"""`fastseg summary`."""

import json
from typing import Any

import click

from fastseg.cli.options import make_choice
from fastseg.cli.run_options import (
    by_option,
    empty_reference_option,
    make_output_options,
    resampling_options,
    runs_argument,
)


@click.command(short_help="Tabulate a run: statistics, subgroups, tests.")
@runs_argument
@click.option("--metrics", metavar="NAMES", help="The metrics to include, separated by commas.")
@click.option("--baseline", metavar="METHOD", help="Test the other methods against this one.")
@click.option(
    "--per-case",
    is_flag=True,
    help="List cases and labels, the largest regression from --baseline first."
    " Without --metrics, by the run's first metric.",
)
@by_option
@empty_reference_option
@resampling_options
@make_output_options("nnunet")
@click.option(
    "--layout",
    type=make_choice("long", "wide"),
    default="long",
    show_default=True,
    help="wide has methods as rows and labels as columns, as in a paper.",
)
@click.option("--compact", is_flag=True, help="One table of mean ± SD, with metrics as columns.")
@click.option("--percent", is_flag=True, help="Show Dice and other fractions as percentages.")
@click.option("--decimals", type=int, metavar="N", help="The number of decimal places.")
@click.option("--method", help="The method for --format nnunet, if the run has several.")
def command(
    runs: tuple[str, ...],
    output_format: str | None,
    out: str | None,
    method: str | None,
    **options: Any,
) -> None:
    """Print the statistics of the run directories RUN, for each label and overall.

    Several runs with equal settings are read as one. With --baseline, paired differences and tests
    follow; as CSV or JSON, only they are printed.
    """
    from fastseg.report.text.nnunet import build_nnunet_summary
    from fastseg.report.text.outputs import build_summary_output
    from fastseg.report.text.writing import resolve_destination, write_output
    from fastseg.stats.merging import read_runs

    if output_format != "nnunet":
        if method:
            raise click.UsageError("--method goes with --format nnunet.")
        destination = resolve_destination(output_format, out, options)
        return write_output(build_summary_output(read_runs(runs), **options), destination)
    unsupported = ("baseline", "by", "metrics", "empty_reference", "per_case")
    if any(map(options.get, unsupported)) or options["layout"] == "wide":
        raise click.UsageError(
            "--format nnunet takes no --baseline, --by, --metrics, --empty-reference, --per-case"
            " or --layout."
        )
    destination = resolve_destination("json", out, options)
    text = json.dumps(build_nnunet_summary(read_runs(runs), method), indent=4)
    with destination.open_text() as file:
        return click.echo(text, file)
