"""Each method's difference from a baseline, for every case and label."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fastseg.errors import FastsegError
from fastseg.metrics.table import find_metric
from fastseg.stats.alignment import AlignedRows, align_rows
from fastseg.stats.comparison import find_baseline, round_ties, subtract_scores
from fastseg.stats.rows import ABSENT, Rows
from fastseg.stats.subgroups import Group
from fastseg.stats.summary import stack_columns
from fastseg.storage.tables import STATUSES


def compare_cases(
    rows: Rows, baseline: str, groups: list[Group], metrics: Sequence[str] | None = None
) -> pd.DataFrame:
    """Return one row per other method, case, label and metric, the largest regression first.

    `metrics` defaults to `rows.metrics`, and each metric's rows are consecutive. The values are
    those of the paired tests. `regression` is `difference` with the sign that makes it positive
    where the method is worse. A label that is correctly empty for both methods has no row.
    """
    baseline_index, metrics = find_baseline(rows, baseline), list(metrics or rows.metrics)
    require_directions(metrics)
    for name in metrics:
        if find_metric(name).is_cohort_level:
            raise FastsegError(
                f"{name} has only a pooled score, so it cannot compare single cases."
            )
    parts, metric_indices = [], []
    for group in groups:
        for method in range(len(rows.methods)):
            if method == baseline_index:
                continue
            aligned = align_rows(rows, [method, baseline_index], group)
            for index, metric in enumerate(metrics):
                columns = _compare_cells(rows, aligned, metric)
                names = {"method": rows.methods[method], "baseline": baseline}
                parts.append(group.prepend_group_column(names | columns))
                metric_indices.append(np.full(len(columns["metric"]), index))
    table = stack_columns(parts)
    order = np.lexsort((-table["regression"].to_numpy(), np.concatenate(metric_indices)))
    return table.take(order).reset_index(drop=True)


def require_directions(metrics: Sequence[str]) -> None:
    for name in metrics:
        if not find_metric(name).better:
            raise FastsegError(
                f"{name} cannot show a regression: neither higher nor lower values are better."
            )


def _compare_cells(rows: Rows, aligned: AlignedRows, metric: str) -> dict[str, np.ndarray]:
    column, sign = rows.metrics.index(metric), find_metric(metric).sign
    cell_mask = ~np.isnan(aligned.costs[:, 0, column]) & (aligned.status != ABSENT).any(axis=1)
    costs = aligned.costs[cell_mask, :, column]
    # An infinite cost only orders a failed prediction last; its stored score is more informative.
    values = np.where(np.isinf(costs), aligned.values[cell_mask, :, column], sign * costs) + 0.0
    statuses = np.array(STATUSES, object)[aligned.status[cell_mask]]
    label = aligned.label[cell_mask]
    return {
        "case": np.array(rows.cases, object)[aligned.case[cell_mask]],
        "label": np.array(rows.labels, object)[label],
        "name": np.array(rows.names, object)[label],
        "metric": np.array([metric], object).repeat(len(label)),
        "value": values[:, 0],
        "baseline_value": values[:, 1],
        "difference": subtract_scores(values[:, 0], values[:, 1]),
        "regression": round_ties(subtract_scores(costs[:, 0], costs[:, 1])),
        "status": statuses[:, 0],
        "baseline_status": statuses[:, 1],
    }
