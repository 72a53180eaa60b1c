"""The order of methods and metrics in the report, and the subsets that figures show."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fastseg.errors import FastsegError
from fastseg.metrics.table import find_metric
from fastseg.report.figures import drawing
from fastseg.stats.rows import Rows
from fastseg.stats.subgroups import Group
from fastseg.storage.tables import Results


@dataclass(frozen=True)
class MethodOrder:
    """The order of the methods. `ranking` is None with one method or no rankable score."""

    order: list[int]  # the best first
    baseline: int | None = None
    ranking: pd.DataFrame | None = None
    rules: str = ""
    has_named_baseline: bool = False  # otherwise the baseline is merely the best method


def sort_metrics(rows: Rows) -> list[str]:
    """Return the run's metrics, with Dice, HD95, NSD and their lesion-wise forms first."""
    preferred = ("dice", "hd95", "nsd", "lesion_dice", "lesion_hd95")

    def get_priority(name: str) -> int:
        stem = name.lower().partition("@")[0]
        return (
            preferred.index(stem)
            if stem in preferred
            else len(preferred) + (not find_metric(name).better)
        )

    return sorted(rows.metrics, key=get_priority)


def list_case_metrics(rows: Rows) -> list[str]:
    """Return the sorted metrics that have a value for each case."""
    return [name for name in sort_metrics(rows) if not find_metric(name).is_cohort_level]


def order_methods(results: Results, rows: Rows, cohort: Group, baseline: str | None) -> MethodOrder:
    order, ranking, description = list(range(len(rows.methods))), None, ""
    requested_baseline = None if baseline is None else rows.find_method(baseline)
    is_rankable = [bool(find_metric(name).better) for name in rows.metrics]
    if len(rows.methods) < 2:
        return MethodOrder(order)
    has_pooled_scores = rows.in_cohort.any() and len(list_case_metrics(rows)) < len(rows.metrics)
    if (
        has_pooled_scores
        or np.isfinite(rows.values[:, is_rankable][rows.in_cohort[rows.label]]).any()
    ):
        # Deferred, because importing scipy.stats takes about 1 s.
        from fastseg.stats.ranking import describe_rules, rank_rows, resolve_ranking_rules

        rules = resolve_ranking_rules(results)
        ranking, description = rank_rows(rows, rules, cohort), describe_rules(rules)
        order = [rows.methods.index(name) for name in ranking["method"]]
    named_baselines = [
        index for index, name in enumerate(rows.methods) if name.lower() == "baseline"
    ]
    return MethodOrder(
        order,
        [*named_baselines, *order][0] if requested_baseline is None else requested_baseline,
        ranking,
        description,
        bool(named_baselines) or baseline is not None,
    )


def select_displayed_methods(
    rows: Rows, method_order: MethodOrder, names: str | Sequence[str] | None
) -> list[int]:
    """Return the indices of the methods that figures show, at most one per palette color."""
    max_count = len(drawing.COLORS)
    if names:
        if isinstance(names, str):
            names = [names] if names in rows.methods else list(map(str.strip, names.split(",")))
        if len(names) > max_count:
            raise FastsegError(f"--methods accepts up to {max_count} methods, got {len(names)}.")
        return [rows.find_method(name) for name in dict.fromkeys(names)]
    if len(rows.methods) <= max_count:
        return method_order.order
    return [
        index
        for index in method_order.order
        if index in (*method_order.order[: max_count - 1], method_order.baseline)
    ]
