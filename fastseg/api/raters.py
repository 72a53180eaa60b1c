"""Compare several raters: their pairwise scores, a STAPLE consensus and NSD tolerances."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import pandas as pd

from fastseg.api.cohort import log_notes, resolve_output_directory, warn_of_problems
from fastseg.api.run import Run
from fastseg.cohort.default_metrics import apply_default_metrics
from fastseg.cohort.discovery.method_names import name_methods
from fastseg.cohort.discovery.pairing import NO_PREDICTION, Case, Cohort, make_problem, pair_files
from fastseg.cohort.execution.loop import map_cases
from fastseg.cohort.images import assign_images
from fastseg.cohort.raters import score_rater_pairs
from fastseg.engine.consensus import estimate_consensus
from fastseg.errors import FastsegError, InputError
from fastseg.measurements.staple import MAX_RATERS
from fastseg.parallel.resources import Resources
from fastseg.parallel.schedulers import ThreadScheduler
from fastseg.report.consensus_volumes import (
    clear_consensus_directory,
    list_earlier_consensus,
    write_consensus,
)
from fastseg.settings.boundary import public_function
from fastseg.settings.builder import make_settings
from fastseg.settings.keywords import PathText, RaterOptions
from fastseg.settings.model import Settings
from fastseg.settings.overlap_defaults import uses_default_metrics
from fastseg.storage.journal import Journal
from fastseg.storage.tables import Problem, Results, write_results, write_table
from fastseg.volumes.model import add_images, normalize_name

_log = logging.getLogger("fastseg")
_STAPLE_COLUMNS = ["case", "label", "name", "rater", "sensitivity", "specificity"]


class RaterComparison(NamedTuple):
    run: Run
    tolerances: pd.DataFrame
    staple: pd.DataFrame
    consensus: list[Path]


class _CaseResult(NamedTuple):
    staple_rows: list[tuple[Any, ...]]
    disagreements: list[tuple[Any, str, float]]  # label, name, mm
    paths: list[Path]


@public_function
def compare_raters(
    raters: Mapping[str, Any] | Sequence[PathText] | PathText,
    *,
    out: PathText | None = None,
    consensus_out: PathText | None = None,
    overwrite: bool = False,
    **options: Unpack[RaterOptions],
) -> RaterComparison:
    """Score every pair of raters, and derive a STAPLE consensus and a tolerance for each label.

    Parameters
    ----------
    raters : sequence, mapping or path
        Two or more raters, each as `score_cohort` takes a method, or a template with `{method}`.
        The first rater defines the cases and the grid.
    out : path, optional
        The run directory, which also receives tolerances.csv and staple.csv.
    consensus_out : path, optional
        The directory that receives the consensus volumes.
    overwrite : bool
        Discard the run in `out`.
    **options
        The options of `score_cohort`, except `client` and `split_frames`.

    Returns
    -------
    RaterComparison
        The `run` whose methods are the pairs, the `tolerances` in mm, the table `staple` of each
        rater's sensitivity and specificity, and the paths of the `consensus` volumes.

    Examples
    --------
    >>> fastseg.compare_raters(["gt", "ours", "baseline"], metrics="dice").run
    Run(methods=['gt vs ours', 'gt vs baseline', 'ours vs baseline'], cases=2, problems=0)
    """
    comparison = run_comparison(raters, out, consensus_out, overwrite, dict(options))
    warn_of_problems(comparison.run)
    return comparison


def run_comparison(
    raters: Any,
    out: PathText | None,
    consensus_out: PathText | None,
    overwrite: bool,
    options: dict[str, Any],
) -> RaterComparison:
    workers, memory, images, skip_missing = (
        options.pop(name, None) for name in ("workers", "memory", "images", "skip_missing")
    )
    settings, sources = make_settings(**options), name_methods(raters)
    _check_request(sources, settings, options.get("client"))
    first = next(iter(sources.values()))
    cohort = assign_images(pair_files(first, sources, output_directory=out), images)
    if skip_missing:
        problems = [problem for problem in cohort.problems if problem.cause != NO_PREDICTION]
        cohort = replace(cohort, problems=problems)
    if uses_default_metrics(options):
        cohort, settings = apply_default_metrics(cohort, settings)
    directory, consensus_directory = (
        None if path is None else resolve_output_directory(path, first, sources, cohort, flag)
        for path, flag in ((out, "--out"), (consensus_out, "--consensus-out"))
    )
    if directory and consensus_directory and directory.is_relative_to(consensus_directory):
        raise FastsegError("--out must be outside --consensus-out.")
    if consensus_directory:
        list_earlier_consensus(consensus_directory)  # refuses other files before any scoring
    create_scheduler = partial(ThreadScheduler, workers, memory)
    with Journal(directory, settings, overwrite) as journal:
        results = score_rater_pairs(cohort, settings, journal, create_scheduler)
        if consensus_directory:
            clear_consensus_directory(consensus_directory)
        has_ids = results.scores["label"].dtype.kind == "i" and settings.background_id == 0
        task = partial(_compare_case, settings, consensus_directory, has_ids)
        case_results = _collect_results(
            cohort, map_cases(task, cohort.cases, create_scheduler()), results
        )
        comparison = RaterComparison(
            Run(results, directory),
            _average_disagreements(case_results),
            pd.DataFrame(
                [row for x in case_results for row in x.staple_rows], None, _STAPLE_COLUMNS
            ),
            [path for result in case_results for path in result.paths],
        )
        if directory:
            with journal.translate_io_errors():
                write_table(comparison.run.summary(), directory / "summary.csv")
                write_table(comparison.tolerances, directory / "tolerances.csv")
                write_table(comparison.staple, directory / "staple.csv")
                write_results(results, directory)
    log_notes(results)
    if comparison.tolerances.empty:
        _log.warning("No tolerance was derived: it needs a spacing, and two raters' surfaces.")
    return comparison


def _check_request(sources: Mapping[str, Any], settings: Settings, client: Any) -> None:
    if not 2 <= len(sources) <= MAX_RATERS:
        raise FastsegError(f"Give 2 to {MAX_RATERS} raters, got {len(sources)}.")
    if settings.lesions.instances:
        raise FastsegError("--instances is not supported: raters number instances differently.")
    labels = (*(settings.labels or ()), *settings.label_overrides)
    if any(label.prediction_ids for label in labels):
        raise FastsegError("--prediction-labels is not supported: all raters need the same ids.")
    if client is not None:
        raise FastsegError("Raters are compared on this machine. Omit client.")


def _compare_case(
    settings: Settings, directory: Path | None, as_label_map: bool, case: Case, resources: Resources
) -> _CaseResult:
    sources = {rater: files for rater, files in case.predictions.items() if files}
    if len(sources) < 2:
        return _CaseResult([], [], [])
    first = next(iter(sources))
    consensus = estimate_consensus(
        {**sources, first: add_images(sources[first], case.images)}, settings, resources
    )
    return _CaseResult(
        [
            (case.id, label.key, label.name, *rates)
            for label in consensus.labels
            for rates in zip(label.raters, *label.estimate[-2:], strict=True)
        ],
        [(label.key, label.name, label.disagreement_mm) for label in consensus.labels],
        write_consensus(consensus, directory, case.id, as_label_map) if directory else [],
    )


def _collect_results(cohort: Cohort, outcomes: list[Any], results: Results) -> list[_CaseResult]:
    """Return the results of the cases, and add a problem to `results` for each other case."""
    problems: list[Problem] = [
        make_problem("consensus", case.id, outcome)
        for case, outcome in zip(cohort.cases, outcomes, strict=True)
        if isinstance(outcome, InputError)
    ]
    if problems:
        added = pd.DataFrame(problems).astype(results.problems.dtypes)
        results.problems = pd.concat([results.problems, added], ignore_index=True)
        results.redact_secrets()
    return [outcome for outcome in outcomes if isinstance(outcome, _CaseResult)]


def _average_disagreements(case_results: list[_CaseResult]) -> pd.DataFrame:
    rows = [row for result in case_results for row in result.disagreements]
    table = pd.DataFrame(rows, columns=["label", "name", "tolerance"]).dropna()
    groups = table.groupby([normalize_name(str(key)) for key in table["label"]], sort=False)
    if table.empty:
        return table.assign(case_count=0)
    return groups.agg(
        label=("label", "first"),
        name=("name", "first"),
        tolerance=("tolerance", "mean"),
        case_count=("tolerance", "size"),
    ).reset_index(drop=True)
