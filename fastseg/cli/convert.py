"""`fastseg convert`."""

import warnings
from typing import Any

import click

from fastseg.cli.options import (
    GroupedCommand,
    images_option,
    make_grouped_option,
    make_settings_option,
)
from fastseg.cli.scheduling import create_scheduler, scheduler_options
from fastseg.redaction import sanitize_message
from fastseg.settings.model import GEOMETRY_GROUP, OPTIONS_BY_KEYWORD


@click.command("convert", cls=GroupedCommand, short_help="Write a volume or a cohort as OME-Zarr.")
@click.argument("source")
@click.argument("destination")
@click.option(
    "--spacing",
    metavar="MM,MM,MM",
    help="Voxel size to store, in the order of the source's axes.  [default: the source's]",
)
@click.option(
    "--labels",
    metavar="FILE",
    help="Names, regions and the ignore label to store, such as a dataset.json.",
)
@make_settings_option(OPTIONS_BY_KEYWORD["level"])
@images_option
@make_grouped_option(
    GEOMETRY_GROUP,
    "--rt-utils-contours",
    is_flag=True,
    help="Include the pixels that RTSTRUCT contours run through, as rt-utils means them.",
)
@scheduler_options
def command(
    source: str,
    destination: str,
    spacing: str | None,
    labels: str | None,
    level: str | None,
    images: str | None,
    rt_utils_contours: bool,
    **options: Any,
) -> None:
    """Write SOURCE as OME-Zarr, the format that is scored fastest, with its full geometry.

    One volume becomes the store DESTINATION. A directory or a template becomes a directory with one
    store per case. The same command resumes after an interruption, and replaces the stores whose
    source has changed. Nothing else is overwritten.

    \b
      fastseg convert case.nii.gz case.ome.zarr
      fastseg convert gt/ gt_zarr/
      fastseg convert 'gt/{case}/segmentations/{label}.nii.gz' gt_zarr/
    """
    scheduler = create_scheduler(options)

    from fastseg.cohort.conversion import convert_with_scheduler
    from fastseg.cohort.store_conversion import ConversionWarning

    pyramid_level = OPTIONS_BY_KEYWORD["level"].parse_value(level or 0)
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always", ConversionWarning)
        written, kept, problems = convert_with_scheduler(
            scheduler,
            source,
            destination,
            spacing,
            labels,
            pyramid_level,
            images,
            rt_utils_contours,
        )
    for warning in caught_warnings:
        click.echo(sanitize_message(str(warning.message)), err=True)
    for problem in problems:
        click.echo(
            sanitize_message(f"{problem.file}: {problem.cause}. {problem.remedy}."), err=True
        )
    counts = {"written": len(written), "there already": len(kept), "not converted": len(problems)}
    summary = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items() if count)
    click.echo(f"Stores in {destination}: {summary}.")
    if problems:
        raise click.exceptions.Exit(1 if written or kept else 2)
