"""Finds the problems that scoring would report, from a cohort's headers or also its voxels.

Both take the steps that scoring takes, so neither can disagree with it.
"""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fastseg.cohort.discovery.links import find_reference_links
from fastseg.cohort.discovery.pairing import Case, Cohort, make_problem
from fastseg.cohort.execution.loop import map_cases
from fastseg.cohort.execution.runner import run_cohort
from fastseg.cohort.images import drop_cases_without_grid
from fastseg.engine.evaluator import CaseEvaluator
from fastseg.errors import InputError
from fastseg.metrics.table import find_metric
from fastseg.parallel.resources import Resources
from fastseg.parallel.schedulers import Scheduler
from fastseg.redaction import redact_secrets
from fastseg.settings.model import LesionRules, Settings
from fastseg.storage.journal import Journal
from fastseg.storage.tables import Problem
from fastseg.volumes.opening import open_input


class CheckResult(NamedTuple):
    problems: list[Problem]
    notes: list[str]
    readable: bool  # whether any reference is readable


def check_cohort(
    cohort: Cohort, settings: Settings, scheduler: Scheduler, *, deep: bool = False
) -> CheckResult:
    cohort = drop_cases_without_grid(cohort, settings)
    case_results = map_cases(partial(_check_headers, settings), cohort.cases, scheduler)
    problems = [
        *cohort.problems,
        *(problem for result in case_results for problem in result.problems),
    ]
    counts = Counter(note for result in case_results for note in result.notes)
    pair_count = len(cohort.cases) * len(cohort.methods)
    notes = [
        f"{note.rstrip('.')} ({n} of {pair_count} pairs)." for note, n in sorted(counts.items())
    ]
    readable = any(result.readable for result in case_results)
    if deep and readable:
        voxel_problems, notes = _check_voxels(cohort, settings, scheduler)
        problems += voxel_problems
    redacted = (Problem(*map(redact_secrets, problem)) for problem in problems)
    return CheckResult(list(dict.fromkeys(redacted)), notes, readable)


def _check_headers(settings: Settings, case: Case, resources: Resources) -> CheckResult:
    try:
        reference = CaseEvaluator(
            open_input(case.reference_source, level=settings.level), settings, resources
        )
        reference.align(None)
    except InputError as error:
        return CheckResult([make_problem("", case.id, error)], [], False)
    result, links = CheckResult([], [], True), find_reference_links(case)
    for method, files in case.predictions.items():
        if files is None:
            continue
        if method in links:
            result.problems.append(make_problem(method, case.id, links[method]))
            continue
        try:
            pair_result = reference.align(open_input(files, level=settings.level))
            errors = list(pair_result.problems)
            result.notes.extend(pair_result.notes)
        except InputError as error:
            errors = [error]
        result.problems.extend(make_problem(method, case.id, error) for error in errors)
    return result


def _check_voxels(
    cohort: Cohort, settings: Settings, scheduler: Scheduler
) -> tuple[list[Problem], list[str]]:
    """Score the cheapest metrics that read the voxels as these settings would."""
    metrics = {name: find_metric(name) for name in settings.metrics}
    soft_metrics = [name for name, metric in metrics.items() if metric.reads_detection_map]
    soft_metrics += [name for name, metric in metrics.items() if metric.reads_probabilities]
    lesions = LesionRules(instances=settings.lesions.instances)
    settings = replace(
        settings, metrics=tuple(soft_metrics[:1] or ["dice"]), lesions=lesions, ranking=None
    )
    with Journal(None, settings) as journal:
        results = run_cohort(cohort, settings, journal, scheduler)
    return [Problem(*row) for row in results.problems.to_numpy().tolist()], results.record["notes"]
