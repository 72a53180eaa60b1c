"""Notes on failed and excluded cases, which accompany every table of a run."""

from collections import Counter, defaultdict

import numpy as np

from fastseg.metrics.averaging import FAILED_STATUSES
from fastseg.phrases import format_count, format_list
from fastseg.stats.rows import UNANNOTATED, Rows
from fastseg.storage.tables import STATUSES, Results


def find_dropped_cases(results: Results) -> list[str]:
    """Return the cases that were excluded because their reference is unusable."""
    problems, scored_cases = results.problems, {"", *results.cases["case"].unique()}
    reference_problem_cases = dict.fromkeys(problems["case"][problems["method"] == ""])
    return [case for case in reference_problem_cases if case not in scored_cases]


def describe_caveats(results: Results, rows: Rows) -> list[str]:
    return describe_failures(results) + describe_exclusions(rows)


def count_failed_cases(results: Results) -> dict[str, Counter[str]]:
    """Return the number of cases with each failed status, by method."""
    failures: dict[tuple[str, ...], None] = {}
    for scores in results.get_batches("scores"):
        failed = scores.loc[scores["status"].isin(FAILED_STATUSES), ["method", "case", "status"]]
        failures |= dict.fromkeys(map(tuple, failed.drop_duplicates().to_numpy().tolist()))
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for method, _, status in failures:
        counts[method][status] += 1
    return counts


def describe_failures(results: Results) -> list[str]:
    """Return sentences that describe failed predictions, dropped cases and other problems."""
    sentences = []
    if counts := count_failed_cases(results):
        methods = [f"{method} ({_format_status_counts(counts[method])})" for method in counts]
        cases = format_count(results.cases["case"].nunique(), "case")
        sentences.append(f"Failed predictions, of {cases}: {format_list(methods, 30)}.")
    if dropped := find_dropped_cases(results):
        sentences.append(
            f"An unusable reference left out {format_count(len(dropped), 'case')}:"
            f" {format_list(dropped)}."
        )
    if len(results.problems):
        sentences.append(
            f"The run has {format_count(len(results.problems), 'problem')} with its inputs."
        )
    if results.record["settings"].get("empty_reference") == "skip":
        sentences.append("A label is left out of each case whose reference lacks it.")
    return sentences


def _format_status_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{counts[name]:,} {name}" for name in FAILED_STATUSES if counts[name])


def describe_exclusions(rows: Rows) -> list[str]:
    """Return sentences that describe the rows excluded from overall means."""
    sentences, titles = [], rows.get_label_titles()
    spurious = np.unique(rows.label[rows.status == STATUSES.index("spurious")])
    if spurious_titles := [titles[label] for label in spurious[~rows.in_cohort[spurious]]]:
        sentences.append(
            "Predicted labels that no reference holds enter no overall mean, test or ranking:"
            f" {format_list(spurious_titles)}."
        )
    cells = (rows.case * len(rows.labels) + rows.label)[rows.status == UNANNOTATED]
    if count := len(np.unique(cells)):
        sentences.append(f"Unannotated structures ({count:,}) have no score.")
    return sentences
