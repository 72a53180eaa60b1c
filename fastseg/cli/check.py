"""`fastseg check`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from fastseg.cli.options import (
    GroupedCommand,
    case_options,
    images_option,
    make_memory_option,
    settings_options,
    workers_option,
)
from fastseg.phrases import format_count
from fastseg.redaction import escape_control_characters, redact_secrets

if TYPE_CHECKING:
    from fastseg.cohort.discovery.file_index import Files
    from fastseg.cohort.discovery.pairing import Cohort
    from fastseg.storage.tables import Problem

_MAX_PRINTED_CASES = 3


@click.command(
    "check", cls=GroupedCommand, short_help="Show the pairing and any problems, without scoring."
)
@click.argument("reference")
@click.argument("predictions", nargs=-1)
@click.option("--deep", is_flag=True, help="Decode every voxel too, and compare the label sets.")
@click.option("--list", "list_all_cases", is_flag=True, help="Show the files of every case.")
@case_options
@settings_options
@images_option
@workers_option
@make_memory_option("Working memory for --deep, such as 2GB.")
def command(
    reference: str, predictions: tuple[str, ...], deep: bool, list_all_cases: bool, **options: Any
) -> None:
    """Show how PREDICTIONS pair with REFERENCE, and every problem that their headers reveal.

    It takes the arguments and scoring options of `fastseg score`, and writes nothing.
    """
    from fastseg.cohort.check import check_cohort
    from fastseg.cohort.default_metrics import apply_default_metrics
    from fastseg.cohort.discovery.pairing import pair_files
    from fastseg.cohort.discovery.selection import skip_missing_cases, split_into_frames
    from fastseg.cohort.images import assign_images
    from fastseg.parallel.schedulers import ThreadScheduler
    from fastseg.settings.builder import make_settings, reads_probabilities
    from fastseg.settings.overlap_defaults import uses_default_metrics

    scheduler = ThreadScheduler(options.pop("workers"), options.pop("memory"))
    skip_missing, split_frames = options.pop("skip_missing"), options.pop("split_frames")
    images = options.pop("images")
    settings = make_settings(**options)
    cohort = pair_files(reference, predictions, probabilities=reads_probabilities(settings))
    cohort = assign_images(cohort, images)
    if uses_default_metrics(options):
        cohort, settings = apply_default_metrics(cohort, settings)
    cohort = split_into_frames(cohort) if split_frames else cohort
    cohort = skip_missing_cases(cohort) if skip_missing else cohort
    click.echo("\n".join(map(escape_control_characters, _format_pairing(cohort, list_all_cases))))
    problems, notes, has_readable_reference = check_cohort(cohort, settings, scheduler, deep=deep)
    for note in dict.fromkeys((*cohort.notes, *notes)):
        click.echo(escape_control_characters(f"Note: {redact_secrets(note)}"), err=True)
    click.echo("\n".join(map(escape_control_characters, _format_problems(problems))))
    verdict = format_count(len(problems), "problem") if problems else "No problems"
    scope = "" if deep else " in the headers; --deep also checks the voxels"
    click.secho(f"{verdict}{scope}.", fg="red" if problems else "green", bold=True)
    if problems:
        raise click.exceptions.Exit(1 if has_readable_reference else 2)


def _format_pairing(cohort: Cohort, list_all_cases: bool) -> Iterator[str]:

    cases, methods = cohort.cases, cohort.methods
    counts = f"{format_count(len(cases), 'case')} and {format_count(len(methods), 'method')}"
    yield f"{counts}, paired {cohort.rule}."
    width = max(map(len, ["reference", *methods]))
    for method in methods:
        prediction_count = sum(case.predictions[method] is not None for case in cases)
        yield f"  {method:{width}}  {prediction_count} of {len(cases)} predictions"
    printed_cases = (
        cases if list_all_cases else cases[: _MAX_PRINTED_CASES if len(methods) <= 3 else 1]
    )
    yield ""
    for case in printed_cases:
        yield case.id
        images = [("images", case.images)] if case.images else []
        for name, files in [("reference", case.reference), *images, *case.predictions.items()]:
            yield f"  {name:{width}}  {_format_files(files)}"
    if len(printed_cases) < len(cases):
        yield f"and {len(cases) - len(printed_cases)} more, which --list shows."


def _format_files(files: Files | None) -> str:
    if isinstance(files, dict):
        first, *others = map(redact_secrets, files.values())
        return f"{first} and {len(others)} more" if others else first
    return redact_secrets(files or "missing")


def _format_problems(problems: list[Problem]) -> Iterator[str]:
    """Yield each cause and its remedy once, followed by the files that it affects."""
    from fastseg.cohort.discovery.sorting import get_natural_sort_key

    groups: dict[tuple[str, str], list[Problem]] = {}
    for problem in sorted(
        problems, key=lambda problem: get_natural_sort_key(f"{problem.case}\0{problem.method}")
    ):
        groups.setdefault((problem.cause, problem.remedy), []).append(problem)
    yield ""
    for (cause, remedy), group in groups.items():
        yield f"Problem: {cause}. {remedy}."
        for method, case, file, _, _ in group:
            subject = ", ".join(filter(None, (method, case)))
            yield f"  {subject}: {file}" if subject else f"  {file}"
        yield ""
