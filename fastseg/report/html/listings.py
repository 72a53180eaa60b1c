"""Tables of failures, label confusions and cases for the HTML report."""

from typing import Any

import numpy as np
import pandas as pd

from fastseg.cohort.discovery.sorting import get_natural_sort_key
from fastseg.metrics.averaging import FAILED_STATUSES
from fastseg.metrics.table import find_metric
from fastseg.phrases import format_list
from fastseg.report.text.model import Table
from fastseg.report.text.numbers import format_heading, get_decimals
from fastseg.stats.bootstrap import compute_grouped_means
from fastseg.stats.rows import FAILED, IMPLICIT, Rows, find_substituted_distances
from fastseg.storage.tables import STATUSES, Results

_MAX_CONFUSED_LABELS = 24  # labels in the figure
_MAX_CELLS = 1_200_000  # of the table of cases: about 7 MB
_MISS_STATUSES = [STATUSES.index("missed"), STATUSES.index("spurious")]


def count_failures(rows: Rows) -> dict[str, int]:
    """Count missing and invalid predictions, and missed and spurious structures."""
    pair_index = rows.case * len(rows.methods) + rows.method
    counts = {STATUSES[code]: len(np.unique(pair_index[rows.status == code])) for code in FAILED}
    return counts | {STATUSES[code]: int((rows.status == code).sum()) for code in _MISS_STATUSES}


def build_problems_table(results: Results) -> Table:
    cells = [
        [
            row["case"],
            row["method"],
            f"{row['file']}: " * bool(row["file"]) + row["cause"],
            row["remedy"],
        ]
        for row in results.problems.to_dict("records")
    ]
    return Table("Problems", ["case", "method", "cause", "remedy"], cells, 4)


def build_misses_table(rows: Rows) -> Table:
    """Build a table of each method's missed and spurious labels, most frequent first."""
    misses, titles = rows.select_rows(np.isin(rows.status, _MISS_STATUSES)), rows.get_label_titles()
    frame = pd.DataFrame({"label": misses.label, "method": misses.method, "status": misses.status})
    groups: dict[Any, Any] = frame.groupby(list(frame.columns)).indices
    cells = [
        [
            titles[label],
            rows.methods[method],
            STATUSES[status],
            format_list([rows.cases[case] for case in misses.case[row_indices]], 4),
            f"{len(row_indices):,}",
        ]
        for (label, method, status), row_indices in sorted(
            groups.items(), key=lambda item: -len(item[1])
        )
    ]
    return Table("Missed and spurious", ["label", "method", "status", "cases", "count"], cells, 4)


def compute_confusion_fractions(results: Results, rows: Rows, method: int) -> pd.DataFrame | None:
    """Return the fraction of each reference label's voxels predicted as each other label.

    Only the most confused labels are included. Return None if all errors involve the background.
    """
    label_columns = ["reference", "prediction"]
    setting = results.record["settings"].get("background")
    background = str(setting if isinstance(setting, int) else 0)
    table = results.confusion[results.confusion["method"] == rows.methods[method]]
    table = table.astype(dict.fromkeys(label_columns, object))
    table[label_columns] = table[label_columns].map(str)
    table["fraction"] = table["voxels"] / table.groupby("reference")["voxels"].transform("sum")
    errors = table[(table["reference"] != table["prediction"]) & (table["reference"] != background)]
    confusions = errors[errors["prediction"] != background].sort_values("fraction", ascending=False)
    if confusions.empty:
        return None
    selected_labels = pd.unique(confusions[label_columns].to_numpy().ravel())[:_MAX_CONFUSED_LABELS]
    confusions = confusions[
        confusions["reference"].isin(selected_labels)
        & confusions["prediction"].isin(selected_labels)
    ]
    reference_labels, predicted_labels = (
        sorted(set(confusions[name]), key=get_natural_sort_key) for name in label_columns
    )
    errors = errors[
        errors["reference"].isin(reference_labels)
        & errors["prediction"].isin([*predicted_labels, background])
    ]
    matrix = errors.pivot(index="reference", columns="prediction", values="fraction")
    matrix = matrix.reindex(index=reference_labels, columns=[*predicted_labels, background])
    # Ids that are only members of a region have no title, and are shown as numbers.
    titles = dict(zip(rows.labels, rows.get_label_titles(), strict=True))
    titles.setdefault(background, "background")
    return matrix.fillna(0).rename(index=titles, columns=titles)


def build_case_data(rows: Rows, key: str) -> dict[str, Any]:
    """Build the case table for the page's script, sorted worst first by the metric `key`.

    Its columns are method, case, label (-1 for the mean over labels), status, and the scores.
    """
    max_row_count = _MAX_CELLS // (4 + len(rows.metrics))
    pair_index = rows.case * len(rows.methods) + rows.method
    pair_count = len(rows.cases) * len(rows.methods)
    counts_by_status = [
        np.bincount(pair_index[rows.status == code], minlength=pair_count)
        for code in range(len(STATUSES))
    ]
    states, state = np.unique(np.transpose(counts_by_status), axis=0, return_inverse=True)
    case, method = np.divmod(np.arange(pair_count), len(rows.methods))
    cohort_rows = rows.in_cohort[rows.label]
    means = compute_grouped_means(rows.values[cohort_rows], pair_index[cohort_rows], pair_count)
    is_marked = find_substituted_distances(rows)
    marked_means = (
        compute_grouped_means(is_marked[cohort_rows] * 1.0, pair_index[cohort_rows], pair_count) > 0
    )
    sign, key_column = -find_metric(key).sign, rows.metrics.index(key)
    label_rows = np.flatnonzero((rows.status != IMPLICIT) & (len(rows.labels) > 1))
    label_row_count = len(label_rows)
    if label_row_count > (quota := max(max_row_count - pair_count, 0)):
        # Each label keeps its worst rows.
        labels = rows.label[label_rows]
        order = np.lexsort((sign * rows.values[label_rows, key_column], labels))
        ranks = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
        label_rows = label_rows[order[ranks < quota // len(rows.labels)]]
    selected = rows.select_rows(label_rows)
    table_rows = np.vstack(
        [
            np.column_stack([method, case, np.full(pair_count, -1), state + len(STATUSES), means]),
            np.column_stack(
                [selected.method, selected.case, selected.label, selected.status, selected.values]
            ),
        ]
    )
    order = np.argsort(sign * table_rows[:, 4 + key_column], kind="stable")[:max_row_count]
    table_rows, marks = table_rows[order], np.vstack([marked_means, is_marked[label_rows]])[order]
    decimals = [get_decimals(name) for name in rows.metrics]
    # Store integer multiples of the last displayed digit, which makes the JSON a third smaller.
    scaled = (table_rows * 10.0 ** np.array([0, 0, 0, 0, *decimals])).round()
    return {
        "methods": rows.methods,
        "cases": rows.cases,
        "labels": rows.get_label_titles() if len(label_rows) else [],
        "statuses": [
            *STATUSES,
            *(_describe_statuses(counts, len(rows.labels)) for counts in states),
        ],
        "metrics": [format_heading(name) for name in rows.metrics],
        "digits": decimals,
        "order": [4 + rows.metrics.index(key), sign],
        "directions": [1 if find_metric(name).better == "higher" else -1 for name in rows.metrics],
        "marked": [np.flatnonzero(column).tolist() for column in marks.T],
        "has_all_label_rows": len(label_rows) == label_row_count,
        "is_complete": pair_count <= max_row_count,
        "columns": [
            [
                int(value) if finite else None
                for value, finite in zip(column.tolist(), np.isfinite(column), strict=True)
            ]
            for column in scaled.T
        ],
    }


def _describe_statuses(counts: np.ndarray, label_count: int) -> str:
    """Describe one prediction's status counts, as in "2 missed, 1 spurious"."""
    status_counts = {status: count for status, count in zip(STATUSES, counts, strict=True) if count}
    failures = {
        status: count for status, count in status_counts.items() if status not in ("ok", "absent")
    }
    if not failures:
        return "ok" if "ok" in status_counts else "absent"
    if label_count == 1 or not status_counts.keys().isdisjoint(FAILED_STATUSES):
        return next(iter(failures))
    return ", ".join(f"{count} {status}" for status, count in failures.items())
