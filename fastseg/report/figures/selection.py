"""Select the rows that the report pictures."""

import math

import numpy as np

from fastseg.errors import FastsegError
from fastseg.metrics import overlap
from fastseg.metrics.table import find_metric
from fastseg.metrics.tallies import Tally
from fastseg.stats.rows import Rows
from fastseg.storage.tables import STATUSES

_DRAWABLE_STATUSES = [STATUSES.index(status) for status in ("ok", "missed", "spurious")]


def select_worst_rows(rows: Rows, methods: list[int], metric: str | None, count: int) -> list[int]:
    """Select `count` worst rows, divided evenly so that one weak method cannot supply them all.

    The row with the largest measured distance is always included, unless `count` is 0.
    """
    selected_rows: list[int] = []
    for position, method in enumerate(methods):
        quota = math.ceil((count - len(selected_rows)) / (len(methods) - position))
        selected_rows += find_worst_rows(rows, method, metric, max(quota, 0))
    farthest_row = _find_farthest_row(rows, methods) if count else None
    if farthest_row is not None and farthest_row not in selected_rows:
        same_method = np.flatnonzero(rows.method[selected_rows] == rows.method[farthest_row])
        if len(selected_rows) == count and len(same_method) > 1:
            selected_rows[same_method[-1]] = farthest_row
        else:
            selected_rows.append(farthest_row)
    return selected_rows


def find_worst_rows(rows: Rows, method: int, metric: str | None, count: int) -> list[int]:
    """Return the worst row of each of the worst cases, by `metric` or else by Dice.

    Missed and spurious structures all score equally, so they fill at most half of `count` if there
    are enough other rows. Ties are ordered by error volume.
    """
    tp, fp, fn = rows.counts.T
    if metric is None:
        sort_scores = overlap.compute_dice(Tally(tp, fp, fn, 0))
    elif find_metric(metric).is_cohort_level:
        raise FastsegError(f"--worst-by {metric} is invalid: the metric has no value for a case.")
    elif find_metric(metric).better:
        sort_scores = -find_metric(metric).sign * rows.values[:, rows.metrics.index(metric)]
    else:
        raise FastsegError(
            f"--worst-by {metric} is invalid: the metric defines no ranking direction."
        )
    error_volume = (fp + fn) * np.nan_to_num(rows.voxel_mm3, nan=1.0)[rows.case]
    drawable = np.isin(rows.status, _DRAWABLE_STATUSES) & ~rows.excluded & (error_volume > 0)
    candidates = np.flatnonzero((rows.method == method) & drawable)
    candidates = candidates[np.lexsort((-error_volume[candidates], sort_scores[candidates]))]
    failed = rows.status[candidates] != STATUSES.index("ok")
    failures = _select_distinct_rows(rows, candidates[failed], count)
    overlaps = _select_distinct_rows(
        rows, candidates[~failed], count - min(len(failures), (count + 1) // 2)
    )
    selected_rows = [*failures[: count - len(overlaps)], *overlaps]
    return sorted(selected_rows, key=lambda row: (sort_scores[row], -error_volume[row]))


def _find_farthest_row(rows: Rows, methods: list[int]) -> int | None:
    """Return the row with the largest distance that was measured rather than substituted."""
    is_distance = [find_metric(name).is_distance for name in rows.metrics]
    values = np.where(rows.capped[:, is_distance], 0, np.nan_to_num(rows.values[:, is_distance]))
    is_measured = (rows.status == STATUSES.index("ok")) & rows.counts[:, 1:].any(axis=1)
    distances = values.max(axis=1, initial=0) * (is_measured & np.isin(rows.method, methods))
    return int(distances.argmax()) if distances.any() else None


def _select_distinct_rows(rows: Rows, ordered: np.ndarray, count: int) -> list[int]:
    """Return the first `count` rows, preferring distinct cases and then distinct labels."""
    selected_rows: list[int] = []
    for keys in (rows.case, rows.case * len(rows.labels) + rows.label):
        first_indices = np.sort(np.unique(keys[ordered], return_index=True)[1])
        selected_rows += [
            row for row in ordered[first_indices[:count]].tolist() if row not in selected_rows
        ]
    return selected_rows[:count]
