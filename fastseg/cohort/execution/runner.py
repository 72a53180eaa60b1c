"""Scores a cohort's cases on a scheduler, saving each as it finishes."""

import logging
from dataclasses import replace
from functools import partial

from fastseg.cohort.case_metadata import add_case_metadata
from fastseg.cohort.discovery.pairing import Case, Cohort
from fastseg.cohort.discovery.sorting import get_natural_sort_key
from fastseg.cohort.execution.assembly import UnannotatedFinder, assemble_results
from fastseg.cohort.execution.fingerprints import (
    CaseFingerprints,
    compute_pair_key,
    read_fingerprints,
)
from fastseg.cohort.execution.loop import run_cases
from fastseg.cohort.execution.progress import Progress
from fastseg.cohort.execution.retention import build_inventory, retain_methods
from fastseg.cohort.execution.tasks import (
    CaseTaskResult,
    score_case_isolating_errors,
    warm_up_worker,
)
from fastseg.cohort.images import drop_cases_without_grid
from fastseg.errors import ExecutionError, FastsegError, InputError
from fastseg.parallel.schedulers import Scheduler
from fastseg.settings.model import Settings
from fastseg.storage.checkpoints import remove_checkpoints
from fastseg.storage.journal import Journal
from fastseg.storage.tables import Problem, Results, write_table
from fastseg.volumes.opening import FORMATS

_log = logging.getLogger("fastseg")
_MAX_FAILURES_SHOWN = 20


def run_cohort(
    cohort: Cohort,
    settings: Settings,
    journal: Journal,
    scheduler: Scheduler,
    uses_inventory: bool = True,
    find_unannotated: UnannotatedFinder | None = None,
) -> Results:
    """Score the pairs that the journal lacks, and return the tables of the whole cohort.

    Without `uses_inventory`, the cohort is one part of a run, and earlier methods are not added.
    """
    saved = journal.read_fingerprints()
    retained: dict[str, CaseFingerprints] = {}
    if uses_inventory:
        cohort, retained = retain_methods(cohort, settings, journal, saved)
    cohort = drop_cases_without_grid(cohort, settings)
    keys = [[compute_pair_key(case, method) for method in cohort.methods] for case in cohort.cases]
    fingerprints: dict[str, CaseFingerprints] = {}
    pending = []
    for case, case_keys in zip(cohort.cases, keys, strict=True):
        if case.id in retained or any(key in saved for key in case_keys):
            case, fingerprints[case.id] = _drop_saved_pairs(
                case, case_keys, saved, retained.get(case.id)
            )
        if case.predictions:
            pending.append(case)
    reused_count = sum(map(len, keys)) - sum(len(case.predictions) for case in pending)
    if reused_count:
        _log.info(
            "Resuming: %d of %d results are saved already.", reused_count, sum(map(len, keys))
        )
    errors_by_case: dict[str, InputError] = {}
    failures: list[Problem] = []
    progress = Progress(len(cohort.cases), len(cohort.cases) - len(pending))

    def save_results(completed: list[tuple[Case, CaseTaskResult]]) -> None:
        journal.save(record for _, result in completed for record in result.records)
        for case, result in completed:
            progress.failed_count += result.is_failed
            failures.extend(result.failures)
            if result.reference_error:
                errors_by_case[case.id] = result.reference_error
            if current := result.fingerprints:
                predictions = fingerprints.get(case.id, current).predictions | current.predictions
                fingerprints[case.id] = CaseFingerprints(current.reference, predictions)

    try:
        if pending:
            run_cases(
                partial(score_case_isolating_errors, settings, journal.directory),
                pending,
                scheduler,
                save_results,
                progress,
                partial(warm_up_worker, settings, list(FORMATS)),
                # A case may have killed the previous command while it ran on a thread.
                require_processes=journal.was_unfinished,
            )
    except BaseException:
        if not journal.protects_old_run:
            journal.mark_unfinished()  # the old tables are out of date
        raise
    if failures:
        raise _record_failures(failures, journal)
    if journal.directory:
        with journal.translate_io_errors():
            remove_checkpoints(journal.directory)
    if len(errors_by_case) == len(cohort.cases):
        suffix = " No other reference could be scored either." if len(keys) > 1 else ""
        raise FastsegError(f"{errors_by_case[cohort.cases[0].id]}{suffix}")
    results = assemble_results(cohort, settings, errors_by_case, keys, journal, find_unannotated)
    add_case_metadata(results, cohort)
    if journal.directory and uses_inventory:
        journal.save_inventory(build_inventory(cohort, fingerprints))
    return results


def _drop_saved_pairs(
    case: Case,
    keys: list[bytes],
    saved: dict[bytes, tuple[bytes, bool]],
    retained: CaseFingerprints | None,
) -> tuple[Case, CaseFingerprints]:
    """Return the case with only the methods that must be scored, and the fingerprints of all."""
    retained_predictions = retained.predictions if retained else {}
    named = {
        method: files
        for method, files in case.predictions.items()
        if method not in retained_predictions
    }
    fingerprints = read_fingerprints(replace(case, predictions=named))
    predictions = {
        method: files
        for (method, files), key in zip(case.predictions.items(), keys, strict=True)
        if method in named and saved.get(key) != (fingerprints.combine(method), True)
    }
    fingerprints.predictions.update(retained_predictions)
    return replace(case, predictions=predictions), fingerprints


def _record_failures(failures: list[Problem], journal: Journal) -> ExecutionError:
    """Write problems.csv, leave the run unfinished, and return the error that names the cases."""
    import pandas as pd

    failures.sort(key=lambda failure: (get_natural_sort_key(failure.case), failure.method))
    case_count = len({failure.case for failure in failures})
    lines = [f"The run is unfinished: {case_count} of its cases could not be scored."]
    for method, case, file, cause, remedy in failures[:_MAX_FAILURES_SHOWN]:
        lines.append(f"  {', '.join(filter(None, (method, case)))}: {file}: {cause}. {remedy}.")
    if len(failures) > _MAX_FAILURES_SHOWN:
        lines.append(f"  and {len(failures) - _MAX_FAILURES_SHOWN} more.")
    if journal.protects_old_run:
        lines.append(f"No result was saved, so the old run in {journal.directory} is unchanged.")
    elif journal.directory:
        journal.mark_unfinished()
        with journal.translate_io_errors():
            write_table(pd.DataFrame(failures, dtype=object), journal.directory / "problems.csv")
        lines.append(
            f"problems.csv lists them. The other results are saved in {journal.directory}, and the"
            " same command resumes."
        )
    return ExecutionError("\n".join(lines))
