"""Score a cohort into a run."""

import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union, Unpack

from fastseg.api.run import Run
from fastseg.cohort.default_metrics import apply_default_metrics
from fastseg.cohort.discovery.pairing import Cohort, pair_files
from fastseg.cohort.discovery.selection import skip_missing_cases, split_into_frames
from fastseg.errors import FastsegError
from fastseg.parallel.schedulers import Scheduler
from fastseg.parallel.selection import select_scheduler
from fastseg.redaction import sanitize_message
from fastseg.settings.boundary import public_function, translate_flags
from fastseg.settings.builder import make_settings, reads_probabilities
from fastseg.settings.keywords import (
    CohortOptions,
    PathText,
)
from fastseg.settings.overlap_defaults import uses_default_metrics
from fastseg.storage.batched_tables import Table
from fastseg.storage.directories import parse_output_directory
from fastseg.storage.journal import Journal
from fastseg.storage.tables import Results, write_results, write_table

if TYPE_CHECKING:
    import pandas as pd

Predictions = Mapping[Any, Any] | Sequence[Any] | PathText
References = Union[Predictions, "pd.DataFrame"]
_log = logging.getLogger("fastseg")
_MAX_LOGGED_NOTES = 10


@public_function
def score_cohort(
    reference: References,
    predictions: Predictions = (),
    *,
    out: PathText | None = None,
    overwrite: bool = False,
    **options: Unpack[CohortOptions],
) -> Run:
    """Score every case of a cohort for each method.

    An invalid input does not raise: it is a row of `Run.problems`, and a warning counts those rows.

    Parameters
    ----------
    reference : path, mapping, list or pandas.DataFrame
        A file, a directory, a zip, a template such as `gt/{case}/seg.nii.gz`, a manifest as a CSV
        file or a DataFrame, a list of cases, or a mapping from case ids to any inputs of `score`.
    predictions : path, sequence or mapping
        The same for one method, or for several methods by name or in a sequence of paths.
    out : path, optional
        The run directory. Results are saved as they finish, and the same call resumes the run.
    overwrite : bool
        Discard the run in `out` once the first new result is ready.
    skip_missing : bool
        Leave out the cases that no method has predicted.
    split_frames : bool
        Make each time point of a 4D input a case, with the input as its patient.
    client : distributed.Client, optional
        A Dask client whose workers can read the same paths.
    workers : int, optional
        The number of cores to use without a client. By default, all available cores.
    memory : int or str, optional
        Bytes, or a size such as "2GB": the local total, or the limit per worker with a client.
    **options
        `metrics`, `labels`, `protocol`, `convention`, `spacing` and the other options of `score`.

    Raises
    ------
    ExecutionError
        After the other cases are saved, if a case failed for a reason other than its input.

    Examples
    --------
    >>> fastseg.score_cohort("gt", {"new": "ours", "old": "baseline"}, metrics="dice")
    Run(methods=['new', 'old'], cases=2, problems=0)
    """
    keywords: dict[str, Any] = dict(options)
    workers, memory, client = (keywords.pop(name, None) for name in ("workers", "memory", "client"))
    scheduler = select_scheduler(workers, memory, client)
    run = score_with_scheduler(scheduler, reference, predictions, out, overwrite, keywords)[0]
    warn_of_problems(run)
    return run


def warn_of_problems(run: Run) -> None:
    if len(run.problems):
        warnings.warn(_describe_problems(run), stacklevel=4)


def _describe_problems(run: Run) -> str:
    from fastseg.report.text.caveats import count_failed_cases

    failed_count = sum(counts.total() for counts in count_failed_cases(run.results).values())
    reference_problems = run.problems[run.problems["method"] == ""]
    dropped_count = len(set(reference_problems["case"]) - set(run.cases["case"]) - {""})
    counts = {
        "Missing or invalid predictions, which get the worst scores": failed_count,
        "Cases that were left out because of their reference": dropped_count,
        "Rows in Run.problems": len(run.problems),
    }
    file, cause = run.problems.iloc[0][["file", "cause"]]
    summary = " ".join(f"{title}: {count}." for title, count in counts.items() if count)
    return sanitize_message(f"{summary} The first is {file}: {translate_flags(cause, [file])}.")


def score_with_scheduler(
    scheduler: Scheduler,
    reference: References,
    predictions: Predictions,
    out: PathText | None,
    overwrite: bool,
    options: dict[str, Any],
) -> tuple[Run, Table]:
    """Return the run and its summary. All arguments are validated before any file is created."""
    options = dict(options)
    skip_missing, split_frames = (
        options.pop(key, False) for key in ("skip_missing", "split_frames")
    )
    images = options.pop("images", None)
    settings = make_settings(**options)
    cohort = pair_files(
        reference, predictions, probabilities=reads_probabilities(settings), output_directory=out
    )

    from fastseg.cohort.images import assign_images

    cohort = assign_images(cohort, images)
    directory = (
        None if out is None else resolve_output_directory(out, reference, predictions, cohort)
    )
    if uses_default_metrics(options):
        cohort, settings = apply_default_metrics(cohort, settings)
    if split_frames:
        cohort = split_into_frames(cohort)

    from fastseg.cohort.execution.runner import run_cohort
    from fastseg.stats.id_ranges import summarize_in_ranges

    with Journal(directory, settings, overwrite) as journal:
        if skip_missing:
            cohort = skip_missing_cases(cohort, journal.inventory)
        if len(cohort.cases) > 1:
            _log.info("Paired %d cases %s.", len(cohort.cases), cohort.rule)
        run = Run(run_cohort(cohort, settings, journal, scheduler), directory)
        summary = summarize_in_ranges(run.results)
        if directory:
            with journal.translate_io_errors():
                write_table(summary, directory / "summary.csv")
                write_results(run.results, directory)
    log_notes(run.results)
    return run, summary


def log_notes(results: Results) -> None:
    notes = results.record["notes"]
    for note in notes[:_MAX_LOGGED_NOTES]:
        _log.warning("Note: %s", translate_flags(note))
    if len(notes) > _MAX_LOGGED_NOTES:
        _log.warning("%d more notes are in run.json.", len(notes) - _MAX_LOGGED_NOTES)


def resolve_output_directory(
    out: PathText, reference: Any, predictions: Any, cohort: Cohort, flag: str = "--out"
) -> Path:
    """Return the absolute path of `out`. Raise if it is a URL or lies inside an input."""
    directory = parse_output_directory(out, flag).absolute()
    if isinstance(predictions, Mapping):
        predictions = list(predictions.values())
    paths = [reference, *(predictions if isinstance(predictions, list | tuple) else [predictions])]
    paths = [path for path in paths if isinstance(path, str | os.PathLike)]
    paths += [os.fspath(path).partition("=")[2] for path in paths]  # from NAME=PATH
    input_paths = {os.path.realpath(os.path.expanduser(path)) for path in paths if path}
    for case in cohort.cases:
        for files in (case.reference, case.images, *case.predictions.values()):
            input_paths.update(files.values() if isinstance(files, dict) else [files or ""])
    for path in (Path(os.path.abspath(directory)), directory.resolve()):
        for ancestor in map(str, (path, *path.parents)):
            if ancestor in input_paths:
                raise FastsegError(
                    f"{flag} must be outside the inputs, but {out} lies in the input {ancestor}."
                    " fastseg never writes to its inputs."
                )
    return directory
