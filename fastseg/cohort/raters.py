"""Score every pair of raters as the methods of one run."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fastseg.cohort.discovery.pairing import NO_PREDICTION, Case, Cohort
from fastseg.cohort.execution.runner import run_cohort
from fastseg.engine.consensus import is_annotated
from fastseg.engine.structure_names import apply_aliases
from fastseg.errors import FastsegError
from fastseg.parallel.schedulers import Scheduler
from fastseg.settings.model import Settings
from fastseg.storage.batched_tables import concatenate_tables
from fastseg.storage.directories import OVERWRITE_REMEDY
from fastseg.storage.journal import Journal
from fastseg.storage.records import PairScores
from fastseg.storage.schema import TABLE_NAMES
from fastseg.storage.tables import Results
from fastseg.volumes.opening import open_input


def score_rater_pairs(
    cohort: Cohort, settings: Settings, journal: Journal, create_scheduler: Callable[[], Scheduler]
) -> Results:
    """Score each pair on the cases that both have. The methods of `cohort` are the raters."""
    raters = list(cohort.methods)
    if journal.inventory and not set(journal.inventory.get("raters", [None])) <= set(raters):
        raise FastsegError(f"{journal.directory} holds other methods or raters. {OVERWRITE_REMEDY}")
    remedy = "Add it, or give --skip-missing; the case is left out of this rater's pairs"
    problems = [
        problem._replace(cause="this rater has no file for the case", remedy=remedy)
        if problem.cause == NO_PREDICTION
        else problem
        for problem in cohort.problems
    ]
    parts = []
    for index, first in enumerate(raters):
        for second in raters[index + 1 :]:
            method = f"{first} vs {second}"
            cases = [
                replace(case, reference=reference, predictions={method: case.predictions[second]})
                for case in cohort.cases
                if (reference := case.predictions[first]) and case.predictions[second]
            ]
            if cases:
                pair = replace(cohort, methods=(method,), cases=cases, problems=problems)
                scheduler = create_scheduler()
                find_unannotated = partial(_find_unannotated_rows, settings)
                parts.append(
                    run_cohort(
                        pair,
                        settings,
                        journal,
                        scheduler,
                        uses_inventory=False,
                        find_unannotated=find_unannotated,
                    )
                )
    if not parts:
        raise FastsegError("No case has two raters. Check the names with `fastseg check`.")
    journal.save_inventory({"raters": raters} if journal.directory else None)
    return _join_results(parts, raters)


def _find_unannotated_rows(settings: Settings, case: Case, rows: PairScores) -> list[int]:
    """A structure that the second rater lacks is unannotated, as one that the first lacks is."""
    indices = [index for index, status in enumerate(rows.status) if status in ("missed", "absent")]
    if not indices:
        return []
    (source,) = case.predictions.values()
    opened = apply_aliases(open_input(source, level=settings.level), settings)[0]
    return [x for x in indices if not is_annotated(opened, rows.labels[x], rows.names[x])]


def _join_results(parts: list[Results], raters: list[str]) -> Results:
    tables = {name: concatenate_tables([getattr(x, name) for x in parts]) for name in TABLE_NAMES}
    tables["problems"] = tables["problems"].drop_duplicates(ignore_index=True)
    record = parts[0].record | {
        "methods": [method for part in parts for method in part.record["methods"]],
        "notes": list(dict.fromkeys(note for part in parts for note in part.record["notes"])),
        "raters": raters,
    }
    inputs = {key: value for part in parts for key, value in part.in_memory_inputs.items()}
    return Results(**tables, record=record, in_memory_inputs=inputs)
