"""`fastseg compare-raters`."""

from typing import Any

import click

from fastseg.cli.options import (
    GroupedCommand,
    images_option,
    make_memory_option,
    settings_options,
    workers_option,
)
from fastseg.redaction import sanitize_message


@click.command(
    "compare-raters",
    cls=GroupedCommand,
    short_help="Score all pairs of raters, with a consensus and tolerances.",
)
@click.argument("raters", nargs=-1, required=True)
@click.option(
    "--out", "-o", metavar="DIR", help="The run directory, which also receives tolerances.csv."
)
@click.option("--consensus-out", metavar="DIR", help="Write the STAPLE consensus volumes there.")
@click.option("--overwrite", is_flag=True, help="Discard the run that --out holds.")
@click.option("--skip-missing", is_flag=True, help="Accept that some raters lack some cases.")
@images_option
@settings_options
@workers_option
@make_memory_option("Working memory, such as 2GB.")
def command(
    raters: tuple[str, ...],
    out: str | None,
    consensus_out: str | None,
    overwrite: bool,
    **options: Any,
) -> None:
    """Score every pair of RATERS, and derive a consensus and an NSD tolerance for each label.

    Each rater is a file, a directory or a template, optionally named as NAME=PATH.

    \b
      fastseg compare-raters rater1/ rater2/ rater3/ --out run/ --consensus-out staple/
    """
    from fastseg.api.raters import run_comparison
    from fastseg.report.text.model import Table
    from fastseg.report.text.terminal import print_run, print_tables

    run, tolerances, _, _ = run_comparison(raters, out, consensus_out, overwrite, options)
    rows = [
        [name or str(label), f"{tolerance:.2f}", str(case_count)]
        for label, name, tolerance, case_count in tolerances.to_numpy().tolist()
    ]
    if rows:
        print_tables([Table("Tolerances from the raters", ["label", "mm", "cases"], rows)])
    print_run(run.results, run.summary(), is_saved=bool(out))
    for title, directory in (("tables", out), ("consensus volumes", consensus_out)):
        if directory:
            click.echo(sanitize_message(f"The {title} are in {directory}."), err=True)
    if len(run.problems):
        raise click.exceptions.Exit(1)
