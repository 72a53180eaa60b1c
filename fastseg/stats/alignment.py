"""Align the rows of several methods on (case, label), for comparisons and rankings."""

from dataclasses import dataclass

import numpy as np

from fastseg.metrics.averaging import RowMasks, compute_paired_costs
from fastseg.metrics.table import find_metric
from fastseg.stats.rows import ABSENT, IMPLICIT, UNANNOTATED, Rows
from fastseg.stats.subgroups import Group


@dataclass(frozen=True)
class AlignedRows:
    """The values of several methods in one cell per (case, cohort label)."""

    case: np.ndarray
    label: np.ndarray
    values: np.ndarray  # (cells, methods, metrics), as they enter each method's own mean
    costs: np.ndarray  # same shape; lower is better; NaN for all methods of a cell or for none
    status: np.ndarray  # (cells, methods); indexes STATUSES, and is ABSENT where there is no row


def align_rows(rows: Rows, methods: list[int], group: Group) -> AlignedRows:
    """Align the rows of `group`, with one column for each index in `methods`."""
    method_columns = np.full(len(rows.methods), -1)
    method_columns[methods] = range(len(methods))
    rows = rows.select_rows(
        group.rows & (method_columns[rows.method] >= 0) & rows.in_cohort[rows.label]
    )
    label_count = max(len(rows.labels), 1)
    row_keys = rows.case * label_count + rows.label
    if rows.enumerable and group.whole_cases and not rows.skips_empty_references:
        starts = np.flatnonzero(group.cases) * label_count
        keys = np.add.outer(starts, np.flatnonzero(rows.in_cohort)).ravel()
    else:
        keys = np.unique(row_keys)
    case, label = np.divmod(keys, label_count)
    cells = np.searchsorted(keys, row_keys), method_columns[rows.method]
    values = np.full((len(keys), len(methods), len(rows.metrics)), np.nan)
    values[cells] = rows.values
    masks = RowMasks(*np.zeros((len(RowMasks._fields), len(keys), len(methods)), bool))
    masks.absent[:], masks.failed[:] = True, rows.failed[methods].T[case]
    is_scored = rows.is_scored[methods].T[case]
    masks.excluded[:] = ~is_scored
    for mask, row_mask in zip(masks, rows.get_masks(), strict=True):
        mask[cells] = row_mask
    costs = np.empty_like(values)
    for index, name in enumerate(rows.metrics):
        metric = find_metric(name)
        excluded = masks.excluded | metric.is_cohort_level  # it has no value for a single case
        if rows.skips_empty_for(name):
            excluded |= ~masks.in_reference
        costs[:, :, index] = compute_paired_costs(
            metric, values[:, :, index], masks._replace(excluded=excluded), rows.diagonal_mm[case]
        )
    status = np.where(is_scored, ABSENT, UNANNOTATED).astype(np.int8)
    status[cells] = np.where(rows.status == IMPLICIT, ABSENT, rows.status)
    return AlignedRows(case, label, values, costs, status)
