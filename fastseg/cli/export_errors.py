"""`fastseg export-errors`."""

from typing import Any

import click


@click.command(short_help="Write one case's errors as volumes, to open over its scan.")
@click.argument("run", type=click.Path())
@click.argument("case")
@click.option("--out", required=True, metavar="DIRECTORY", help="The directory for the files.")
@click.option("--method", metavar="NAME", help="The method. It is required if the run has several.")
@click.option(
    "--labels", metavar="LABELS", help="Label ids or names, separated by commas.  [default: all]"
)
def command(run: str, case: str, out: str, **options: Any) -> None:
    """Write the false positives, false negatives and surface distances of CASE in the run RUN.

    The volumes are NIfTI files on the reference's grid, with color tables for 3D Slicer and
    ITK-SNAP.
    """
    from fastseg.report.error_volumes import export_errors
    from fastseg.storage.tables import read_results

    for path in export_errors(read_results(run), case, out, **options):
        click.echo(path)
