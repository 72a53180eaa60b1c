"""Keeps the methods of a finished run when a later command names only others.

The journal stores an inventory of the last finished command, as JSON:

| Key | Value |
|---|---|
| references | For each case, its redacted files |
| methods | For each method and each predicted case, its redacted files and their fingerprint |
| metadata | For each case that has template fields, each method's; absent in older runs |
| problems | The pairing problems, as rows of problems.csv |

A comparison of raters stores only their names, under the key `raters`.
"""

import logging
import os
import re
from dataclasses import replace
from typing import Any, NoReturn

from fastseg.cohort.discovery.file_index import Files, get_first_path
from fastseg.cohort.discovery.pairing import Case, Cohort
from fastseg.cohort.execution.fingerprints import (
    CaseFingerprints,
    compute_pair_key,
    read_fingerprint,
    read_reference_fingerprint,
    redact_files,
)
from fastseg.engine.queries import MISSING_PREDICTION, evaluate_pair
from fastseg.errors import FastsegError, InputError
from fastseg.redaction import REDACTED, redact_secrets, remove_credentials
from fastseg.settings.model import Settings
from fastseg.storage.directories import OVERWRITE_REMEDY
from fastseg.storage.journal import Journal
from fastseg.storage.tables import Problem
from fastseg.volumes.opening import split_extension

_log = logging.getLogger("fastseg")


def build_inventory(cohort: Cohort, fingerprints: dict[str, CaseFingerprints]) -> dict[str, Any]:
    return {
        "references": {case.id: redact_files(case.reference) for case in cohort.cases},
        "methods": {
            method: {
                case.id: [redact_files(files), fingerprints[case.id].predictions[method]]
                for case in cohort.cases
                if (files := case.predictions[method])
            }
            for method in cohort.methods
        },
        "metadata": {case.id: case.metadata for case in cohort.cases if case.metadata},
        "problems": [list(map(redact_secrets, problem)) for problem in cohort.problems],
    }


def retain_methods(
    cohort: Cohort, settings: Settings, journal: Journal, saved: dict[bytes, tuple[bytes, bool]]
) -> tuple[Cohort, dict[str, CaseFingerprints]]:
    """Add the stored methods that `cohort` lacks, or refuse a command that would lose results.

    Also returns, by case, the fingerprints of the added pairs whose saved results still hold. Their
    prediction files are never read again: they may be gone, or hold another method by now.
    """
    inventory = journal.inventory
    if inventory is None:
        return cohort, {}
    if "raters" in inventory:
        _raise_conflict(journal, "a comparison of raters")
    methods = [method for method in inventory["methods"] if method not in cohort.methods]
    _check_dropped_cases(cohort, journal, methods)
    _check_reused_names(cohort, journal)
    if not methods:
        return cohort, {}
    order = tuple(dict.fromkeys([*inventory["methods"], *cohort.methods]))
    problems = [Problem(*row) for row in inventory["problems"] if row[0] in methods]
    cases, retained = [], {}
    for case in cohort.cases:
        stored_fields = inventory.get("metadata", {}).get(case.id, {})
        case = replace(
            case,
            predictions={name: case.predictions.get(name) for name in order},
            metadata={k: v for k, v in stored_fields.items() if k in methods} | case.metadata,
        )
        cases.append(case)
        fingerprints = retained[case.id] = CaseFingerprints(read_reference_fingerprint(case), {})
        for method in methods:
            files, fingerprints.predictions[method] = inventory["methods"][method].get(
                case.id, (None, None)
            )
            case.predictions[method] = files
            if saved.get(compute_pair_key(case, method), [None])[0] == fingerprints.combine(method):
                continue
            fingerprint = fingerprints.predictions[method]
            if files and (_is_redacted(files) or read_fingerprint(files) != fingerprint):
                if not _is_usable_reference(case, settings):
                    continue  # the case is left out, so it needs no result
                _raise_conflict(
                    journal,
                    f"the method {method}, whose result for {case.id} is out of date (the"
                    " reference, the journal or fastseg's version changed) and whose prediction"
                    f" {get_first_path(files)} is gone or changed. Add {method}=PATH to score"
                    " it again",
                )
            del fingerprints.predictions[method]
            if case.id not in inventory["references"]:
                cause = "it has no prediction: the case was added after this method was scored"
                remedy = f"Add {method}=PATH to the command; until then it has the worst scores"
                problems.append(
                    Problem(method, case.id, get_first_path(case.reference), cause, remedy)
                )
    _log.info("Keeping %s from the earlier run.", ", ".join(methods))
    return replace(
        cohort, methods=order, cases=cases, problems=problems + cohort.problems
    ), retained


def _is_usable_reference(case: Case, settings: Settings) -> bool:
    try:
        evaluate_pair(case.reference_source, MISSING_PREDICTION, settings)
    except InputError:
        return False
    return True


def _is_redacted(files: Files) -> bool:
    return "://" in str(files) and REDACTED in str(files)


def _check_dropped_cases(cohort: Cohort, journal: Journal, retained_methods: list[str]) -> None:
    stored, current = journal.inventory["references"], {case.id for case in cohort.cases}
    dropped = [case for case in stored if case not in current]
    if not dropped:
        return
    summary = f"{len(dropped)} cases that these references lack, such as {dropped[0]}"
    if len(dropped) == len(stored):
        _raise_conflict(journal, summary)
    if retained_methods:
        names = ", ".join(retained_methods)
        _raise_conflict(
            journal, f"results of {names} for {summary}. Name every method to drop those cases"
        )
    _log.warning("The earlier run had %s. They leave the tables.", summary)


def _check_reused_names(cohort: Cohort, journal: Journal) -> None:
    """`a/pred` and `b/pred` are both called `pred`, which does not make them one method."""
    references = journal.inventory["references"]
    if all(references.get(case.id) != redact_files(case.reference) for case in cohort.cases):
        return  # the whole project was moved
    for method in cohort.methods:
        stored = journal.inventory["methods"].get(method, {})
        old = {_get_base_path(files, method) for files, _ in stored.values()}
        new = {
            _get_base_path(files, method) for c in cohort.cases if (files := c.predictions[method])
        }
        if old and new and old.isdisjoint(new):
            if method not in cohort.named_methods:
                _raise_conflict(
                    journal,
                    f"another method called {method}, from {min(old)}. Write NAME=PATH with a new"
                    f" name to keep both, or {method}=PATH to replace it",
                )
            _log.warning("%s is now read from %s, and replaces %s.", method, min(new), min(old))


def _get_base_path(files: Files, method: str) -> str:
    """Return the location without its extension; for structures, that of their directory."""
    path = remove_credentials(get_first_path(files))
    # A method that is named after its zip is the same one when the paths inside the zip change.
    name = re.escape(method)
    if archive := re.match(rf"(.*/{name}(?i:\.zip))/(?!.*/{name}/)", path):
        return archive[1]
    if isinstance(files, dict):
        return os.path.dirname(path)
    return (split_extension(path) or [path])[0]


def _raise_conflict(journal: Journal, content: str) -> NoReturn:
    raise FastsegError(f"{journal.directory} holds {content}. {OVERWRITE_REMEDY}")
