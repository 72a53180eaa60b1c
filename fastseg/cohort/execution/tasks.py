"""Scores one case of a cohort, and attributes each error to an input or to the execution."""

import logging
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from fastseg import __version__
from fastseg.cohort.discovery.file_index import Files, get_first_path
from fastseg.cohort.discovery.links import find_reference_links, make_tree_scanner
from fastseg.cohort.discovery.pairing import Case
from fastseg.cohort.execution.fingerprints import (
    CaseFingerprints,
    compute_pair_key,
    find_changed_files,
    read_fingerprints,
)
from fastseg.cohort.execution.loop import CaseExecutor
from fastseg.engine import case as engine
from fastseg.errors import ExecutionError, FastsegError, InputError
from fastseg.parallel.resources import BlockwiseRequiredError, Resources
from fastseg.parallel.schedulers import SchedulerLostError, WalltimeExceededError, WorkerLostError
from fastseg.redaction import redact_secrets
from fastseg.settings.model import Settings
from fastseg.storage.checkpoints import open_checkpoints
from fastseg.storage.journal import JournalRecord, encode_record
from fastseg.storage.records import CaseScores, PairScores
from fastseg.storage.schema import settings_to_json
from fastseg.storage.tables import Problem
from fastseg.volumes.model import Source, add_images
from fastseg.volumes.opening import FORMATS

Predictions = Mapping[str, Files | None]
ScoreFiles = Callable[[Files, Predictions], CaseScores]

_log = logging.getLogger("fastseg")
_MAX_ATTEMPTS = 3  # for a case whose files change while they are read


@dataclass(frozen=True)
class CaseTaskResult:
    records: list[JournalRecord] = field(default_factory=list)  # for each method that has a result
    reference_error: InputError | None = None  # which excludes the case
    failures: list[Problem] = field(default_factory=list)  # of the execution, not of an input
    fingerprints: CaseFingerprints | None = None
    failed_methods: list[str] = field(default_factory=list)  # with a missing or invalid prediction

    @property
    def is_failed(self) -> bool:
        return bool(self.reference_error or self.failures or self.failed_methods)


def check_worker_formats(client_formats: list[str]) -> None:
    if missing_formats := sorted(set(client_formats) - set(FORMATS)):
        raise ImportError(f"its workers lack the formats {missing_formats}")


def warm_up_worker(settings: Settings, client_formats: list[str]) -> None:
    """Load the kernels. Fails if the worker lacks a metric or format that the client registered."""
    check_worker_formats(client_formats)
    engine.warm_up(settings)


def _score_files(
    reference: Source,
    predictions: Predictions,
    settings: Settings,
    directory: Path | None,
    fingerprints: CaseFingerprints,
    resources: Resources,
) -> CaseScores:
    """A case that is scored in blocks saves them in `directory`, if its files have fingerprints."""
    known = (fingerprints.predictions[method] for method, files in predictions.items() if files)
    if not (resources.map_tasks and directory and fingerprints.reference and all(known)):
        return engine.score_case(reference, predictions, settings, resources)
    identity = __version__, settings_to_json(settings), fingerprints, list(predictions)
    with open_checkpoints(directory, *identity) as checkpoints:
        resources = replace(resources, checkpoints=checkpoints)
        return engine.score_case(reference, predictions, settings, resources)


def score_case_isolating_errors(
    settings: Settings, directory: Path | None, case: Case, executor: CaseExecutor
) -> CaseTaskResult:
    """Score a case, and score it again if one of its files changed meanwhile."""

    def score_files(reference: Files, predictions: Predictions) -> CaseScores:
        source = add_images(reference, case.images)
        return executor.execute(
            partial(_score_files, source, predictions, settings, directory, fingerprints)
        )

    changed_path = ""
    for _ in range(_MAX_ATTEMPTS):
        scanner = make_tree_scanner(case, executor.map_tasks)
        fingerprints, links = read_fingerprints(case, scanner), find_reference_links(case, scanner)
        result = _score_once(case, fingerprints, links, score_files)
        changed = find_changed_files(case, fingerprints, executor.map_tasks)
        if changed is None:
            return result
        changed_path = get_first_path(changed)
    error = ExecutionError(f"it changed while it was read, {_MAX_ATTEMPTS} times in a row")
    return CaseTaskResult(failures=[_describe_failure("", case, changed_path, error)])


def _score_once(
    case: Case,
    fingerprints: CaseFingerprints,
    links: dict[str, InputError],
    score_files: ScoreFiles,
) -> CaseTaskResult:
    """After an error, score the reference and each prediction alone to find the failing file."""
    result = CaseTaskResult(fingerprints=fingerprints)
    predictions = {**case.predictions, **dict.fromkeys(links)}
    scores = _try_scoring(score_files, case.reference, predictions)
    must_isolate = isinstance(scores, Exception) and not isinstance(scores, InputError)
    if must_isolate:
        scores = _try_scoring(score_files, case.reference, dict.fromkeys(predictions))
    if isinstance(scores, Exception):
        if error := _get_input_error(scores, case.reference):
            return replace(result, reference_error=error)
        return replace(result, failures=[_describe_failure("", case, case.reference, scores)])
    for method, files in predictions.items():
        case_scores, problem = scores, links.get(method)
        if must_isolate and files is not None:
            isolated = _try_scoring(score_files, case.reference, {method: files})
            if not isinstance(isolated, Exception):
                case_scores = isolated
            elif (problem := _get_input_error(isolated, files)) is None:
                result.failures.append(_describe_failure(method, case, files, isolated))
                continue
        pair = case_scores.pairs[method]
        if problem:
            pair = pair.map_row_pages(partial(_mark_invalid, problem))
        if pair.failure:
            result.failed_methods.append(method)
        reusable = bool(
            fingerprints.reference and fingerprints.predictions[method] and not pair.problems
        )
        key, fingerprint = compute_pair_key(case, method), fingerprints.combine(method)
        result.records.append(encode_record(key, fingerprint, reusable, case_scores, pair))
    return result


def _mark_invalid(problem: InputError, rows: PairScores) -> PairScores:
    statuses = ["invalid" if status == "missing" else status for status in rows.status]
    return replace(rows, status=statuses, failure="invalid", problems=[problem])


def _try_scoring(
    score_files: ScoreFiles, reference: Files, predictions: Predictions
) -> CaseScores | Exception:
    try:
        return score_files(reference, predictions)
    except (BlockwiseRequiredError, SchedulerLostError):
        raise
    except Exception as error:
        if _log.isEnabledFor(logging.DEBUG):  # as text: `exc_info` would bypass the redaction
            _log.debug("Scoring against %s failed.\n%s", reference, traceback.format_exc())
        return error.with_traceback(None)  # its frames hold the case's arrays


def _get_input_error(error: Exception, files: Files) -> InputError | None:
    """Return `error` as an InputError, or None if the input did not cause it."""
    if isinstance(error, InputError):
        return error
    if isinstance(error, FastsegError) and not isinstance(error, ExecutionError):
        cause = str(error).rstrip(".")
        return InputError(get_first_path(files), cause, "Change the options or the file")
    return None


def _describe_failure(method: str, case: Case, files: Files, error: Exception) -> Problem:
    path, detail = get_first_path(files), f"{type(error).__name__}: {error}"
    if isinstance(error, ExecutionError):
        cause, remedy = str(error).rstrip("."), "Run the same command again once this is resolved"
    elif isinstance(error, WalltimeExceededError):
        cause, remedy = error.cause, error.remedy
    elif isinstance(error, WorkerLostError):
        cause = "scoring it killed its worker each time, even with no other case running"
        consequence = "count it as missing" if method else "leave its case out"
        remedy = f"Give the workers more memory, or move the file away to {consequence}"
    elif isinstance(error, MemoryError):
        cause = "scoring it ran out of memory"
        remedy = "Lower --workers or --memory, or use a machine with more memory"
    elif isinstance(error, OSError):
        cause, remedy = f"reading it failed ({detail})", "Check the storage and the network"
    else:
        cause = f"scoring it failed unexpectedly ({detail})"
        remedy = "Report this as a bug in fastseg; to finish without the file, move it away"
    return Problem(method, case.id, redact_secrets(path), redact_secrets(cause, path), remedy)
