"""`fastseg score`."""

from typing import Any

import click

from fastseg.cli.options import GroupedCommand, case_options, images_option, settings_options
from fastseg.cli.scheduling import create_scheduler, scheduler_options
from fastseg.redaction import sanitize_message


@click.command(
    "score", cls=GroupedCommand, short_help="Score predictions against their references."
)
@click.argument("reference")
@click.argument("predictions", nargs=-1)
@click.option(
    "--out",
    "-o",
    metavar="DIR",
    help="The run directory. Cases are saved as they finish, and the same command resumes.",
)
@click.option(
    "--overwrite", is_flag=True, help="Discard the run that --out holds, once this one starts."
)
@case_options
@settings_options
@images_option
@scheduler_options
def command(
    reference: str, predictions: tuple[str, ...], out: str | None, overwrite: bool, **options: Any
) -> None:
    """Score each of PREDICTIONS against REFERENCE.

    Each is a file, a directory, a zip, or a template with {case}, {label}, {slice} and {method};
    REFERENCE may also be a CSV manifest. A prediction is one method, named after its directory or
    as NAME=PATH.

    \b
      fastseg score ref.nii.gz pred.nii.gz
      fastseg score gt/ ours/ baseline/ --labels dataset.json --out run/
      fastseg score 'gt/{case}/seg.nii.gz' 'teams/{method}/{case}.nii.gz' --out run/
    """
    scheduler = create_scheduler(options)

    from fastseg.api.cohort import score_with_scheduler
    from fastseg.report.text.terminal import print_run

    try:
        run, summary = score_with_scheduler(
            scheduler, reference, predictions, out, overwrite, options
        )
    except KeyboardInterrupt as interrupt:
        if out:
            interrupt.add_note(f"Finished cases are saved in {out}; the same command resumes.")
        raise
    print_run(run.results, summary, is_saved=bool(out))
    if out:
        click.echo(sanitize_message(f"The tables are in {out}."), err=True)
    if len(run.problems):
        raise click.exceptions.Exit(1)
