"""The notes below tables, and the conditions under which each applies."""

import math

from fastseg.metrics.table import find_metric
from fastseg.phrases import format_list, join_words
from fastseg.report.text.model import Record, get_label_title, group_records
from fastseg.stats.bootstrap import MIN_UNIT_COUNT
from fastseg.stats.rows import Rows, find_substituted_distances
from fastseg.storage.tables import Results

POOLING_NOTE = (
    "In a pooled score, a missing or invalid prediction counts as an empty one, which can pool"
    " better than a large wrong one. Compare such methods by their means."
)
SMALL_SAMPLE_NOTE = (
    f"An interval needs at least {MIN_UNIT_COUNT} cases, or patients where those are given."
)
PAIRING_NOTE = (
    "Tests and per-case ranks use every case and label of the cohort; there, a correctly empty"
    " label counts as perfect."
)
FAILURE_RANKING_NOTE = (
    "A failed prediction has no worst count or volume, and counts as an empty one. Where such"
    " a metric ranks methods, a method comes after every method with fewer failed cases."
)
FAILED_REGRESSION_NOTE = (
    "A missing or invalid prediction comes first where its score would not show the failure."
)
WILCOXON_NOTE = (
    "p is from the two-sided Wilcoxon signed-rank test; Holm's correction is over all tests of"
    " one metric, the overall tests apart from those of labels."
)
DIAGONAL_NOTE = (
    "An infinite distance (a structure missed or invented, or a prediction missing or invalid)"
    " counts as the diagonal of its scan, or as 2,500 mm if the reference is cropped."
)


def describe_pairing(results: Results) -> str:
    settings = results.record["settings"]
    if settings.get("empty_reference") == "skip":
        return "Tests and per-case ranks use the labels that each case's reference contains."
    if (names := settings.get("empty_reference_metrics")) is None:
        return PAIRING_NOTE
    titles = f"{join_words([find_metric(n).title for n in names])} only" if names else "no metric"
    return f"In tests and per-case ranks, a label that the reference lacks counts for {titles}."


def describe_diagonal_rule(rows: list[Record]) -> list[str]:
    return [DIAGONAL_NOTE] * any(row["infinite"] for row in rows)


def describe_infinite_distances(results: Results, metrics: list[str]) -> list[str]:
    fixed_mm = results.record["settings"]["infinite_distance"]
    note = (
        f"An infinite distance counts as {fixed_mm:g} mm, or for a missing or invalid prediction"
        " as the scan's diagonal if that is longer."
        if fixed_mm
        else DIAGONAL_NOTE
    )
    return [note] * any(find_metric(metric).is_distance for metric in metrics)


def describe_protocol_distances(results: Results, rows: Rows) -> list[str]:
    """Describe distances that scoring replaced, which the summary's `infinite` does not count."""
    settings = results.record["settings"]
    is_replaced = settings["infinite_distance"] or settings.get("infinite_as_diagonal")
    applies = is_replaced and find_substituted_distances(rows).any()
    return describe_infinite_distances(results, rows.metrics) if applies else []


def describe_unranked_protocol(results: Results) -> list[str]:
    settings = results.record["settings"]
    note = f"The protocol {settings['protocol']} defines no ranking, so this one is not official."
    return [note] * ((settings["ranking"] or {}).get("scheme") == "none")


def describe_pooling(rows: list[Record]) -> list[str]:
    failed = (row for row in rows if row["missing"] or row["invalid"])
    return [POOLING_NOTE] * any(find_metric(row["metric"]).is_poolable for row in failed)


def describe_missing_intervals(rows: list[Record]) -> list[str]:
    return [SMALL_SAMPLE_NOTE] * any(row["n"] and math.isnan(row["ci_low"]) for row in rows)


def describe_failure_rule(rows: list[Record]) -> list[str]:
    failed = (row for row in rows if row["missing"] or row["invalid"])
    return [FAILURE_RANKING_NOTE] * any(find_metric(row["metric"]).worst is None for row in failed)


def describe_failed_regressions(rows: list[Record]) -> list[str]:
    return [FAILED_REGRESSION_NOTE] * any(math.isinf(row["regression"]) for row in rows)


def describe_disagreements(rows: list[Record]) -> list[str]:
    return [
        "For {}, {}.".format(
            format_list([f"{row['method']} ({get_label_title(row)})" for row in note_rows], 10),
            note,
        )
        for (note,), note_rows in group_records(rows, "note").items()
        if note
    ]
