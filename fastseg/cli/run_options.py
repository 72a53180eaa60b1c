"""The options of the commands that read run directories."""

import click

from fastseg.cli.options import Decorator, combine_options, make_choice

FORMATS = ["table", "csv", "markdown", "latex", "json"]  # those that can go to standard output

runs_argument = click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=click.Path())
by_option = click.option(
    "--by",
    metavar="COLUMN",
    help="Make subgroups by a template field, a column of --meta, or structure volume (`size`).",
)
empty_reference_option = click.option(
    "--empty-reference",
    type=make_choice("score", "skip"),
    help="Whether a label that a case's reference lacks is counted.  [default: the run's]",
)
resampling_options = combine_options(
    click.option("--meta", metavar="FILE", help="A CSV table with a row for each case."),
    click.option(
        "--patient",
        metavar="COLUMN",
        help="Resample patients, named by a template field or a column of --meta, not cases.",
    ),
    click.option("--seed", default=0, show_default=True, help="The bootstrap's seed."),
)


def make_output_options(*extra_formats: str) -> Decorator:
    return combine_options(
        click.option(
            "--format",
            "output_format",
            type=make_choice(*FORMATS, "xlsx", *extra_formats),
            help="[default: by the extension of --out, or table]",
        ),
        click.option("--out", metavar="FILE", help="Write to this file; xlsx requires it."),
    )
