"""The release check: limits on each label's mean, and on its regression from a baseline."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fastseg.errors import FastsegError
from fastseg.metrics.table import find_metric
from fastseg.phrases import format_list
from fastseg.stats.alignment import AlignedRows, align_rows
from fastseg.stats.bootstrap import compute_grouped_means
from fastseg.stats.case_comparison import require_directions
from fastseg.stats.comparison import compare_rows, compute_gains, find_baseline, round_ties
from fastseg.stats.metadata import Meta
from fastseg.stats.metric_values import parse_metric_values, select_labels
from fastseg.stats.rows import ALL, Rows, override_empty_reference, read_rows, resolve_metric_names
from fastseg.stats.subgroups import split_into_groups
from fastseg.stats.summary import summarize_rows
from fastseg.storage.tables import Results

Limits = str | Sequence[str] | Mapping[str, float]

MAX_REGRESSION, REQUIRE, FAILED_CASES = "max_regression", "require", "failed_cases"
_ESTIMATE_COLUMNS = ("mean", "baseline_mean", "difference", "ci_low", "ci_high")
_COLUMNS = (
    *("method", "baseline", "check", "label", "name", "metric", "limit", "passed", "n"),
    *(*_ESTIMATE_COLUMNS, "worst_cases"),
)
_TOLERANCE = 1e-9  # a mean that equals its limit passes despite rounding errors
_WORST_CASE_COUNT = 3


def check_regression(
    results: Results,
    baseline: str | None = None,
    *,
    max_regression: Limits | None = None,
    require: Limits | None = None,
    method: str | None = None,
    meta: Meta | None = None,
    patient: str | None = None,
    seed: int = 0,
    empty_reference: str | None = None,
) -> pd.DataFrame:
    """Return one row per candidate, check, label and metric. docs/regressions.md has the rules."""
    limits = {
        check: _parse_limits(results, value, check)
        for check, value in ((MAX_REGRESSION, max_regression), (REQUIRE, require))
        if value
    }
    if not limits:
        raise FastsegError("Give --max-regression or --require, with a limit such as dice=0.02.")
    if baseline is None and MAX_REGRESSION in limits:
        raise FastsegError("--max-regression requires --baseline, the method to compare with.")
    metrics = [metric for terms in limits.values() for _, metric, _ in terms]
    rows = read_rows(override_empty_reference(results, empty_reference), metrics)
    baselines = [] if baseline is None else [find_baseline(rows, baseline)]
    candidates = range(len(rows.methods)) if method is None else [rows.find_method(method)]
    if not (candidates := [index for index in candidates if index not in baselines]):
        raise FastsegError(f"--method and --baseline must differ, got {method!r} for both.")
    if not rows.in_cohort.any():
        raise FastsegError("No reference holds a label, so there is no mean to check.")
    (group,) = split_into_groups(rows, meta=meta, patient=patient, seed=seed)
    keys = ["method", "label", "metric"]
    estimates = {REQUIRE: summarize_rows(rows, [group]).set_index(keys)}
    if MAX_REGRESSION in limits:
        comparison = compare_rows(rows, str(baseline), [group]).set_index(keys)
        # The comparison's `n` also counts correctly empty pairs, which are in neither mean.
        case_counts = estimates[REQUIRE]["n"].reindex(comparison.index, fill_value=0)
        estimates[MAX_REGRESSION] = comparison.assign(n=case_counts)
    records = []
    for candidate in candidates:
        names = {"method": rows.methods[candidate], "baseline": baseline or ""}
        for check, terms in limits.items():
            methods = [candidate, *baselines * (check == MAX_REGRESSION)]
            aligned = align_rows(rows, methods, group)
            for record in _check_means(rows, aligned, terms, estimates[check], names["method"]):
                records.append(names | {"check": check} | record)
        failed = rows.failed[candidate] & ~rows.failed[baselines].any(axis=0)
        records.append(names | _check_failed_cases(rows, failed))
    return pd.DataFrame(records, columns=list(_COLUMNS))


def _parse_limits(results: Results, value: Limits, check: str) -> list[tuple[str, str, float]]:
    """Return (label, metric, limit) terms. An empty label stands for every cohort label."""
    flag, terms = "--" + check.replace("_", "-"), {}
    for name, limit in parse_metric_values(value, flag):
        label, _, metric = (part.strip() for part in name.rpartition(":"))
        if not metric:
            raise FastsegError(f"{flag} must name each metric, as in dice={limit:g}.")
        (metric,) = resolve_metric_names(results, [metric])
        require_directions([metric])
        if check == MAX_REGRESSION and limit < 0:
            raise FastsegError(
                f"{flag} is the allowed amount of worsening, so it must be 0 or more for every"
                f" metric, got {name}={limit:g}."
            )
        definition = find_metric(metric)
        # A limit in percent would pass every regression, or fail every method.
        if definition.perfect == 1 or definition.is_cohort_level:
            max_limit = 1 - (definition.worst or 0) * (check == MAX_REGRESSION)
            if limit > max_limit:
                raise FastsegError(
                    f"{flag} takes {metric} as a fraction up to {max_limit:g}, not a percentage,"
                    f" got {limit:g}."
                )
        if (label, metric) in terms:
            raise FastsegError(f"{flag} has two limits for {name}.")
        terms[label, metric] = limit
    return [(label, metric, limit) for (label, metric), limit in terms.items()]


def _check_means(
    rows: Rows,
    aligned: AlignedRows,
    terms: list[tuple[str, str, float]],
    estimates: pd.DataFrame,
    method: str,
) -> Iterator[dict[str, Any]]:
    """Yield a record per label and metric. `aligned` has a second method for a regression."""
    is_paired, overall = aligned.costs.shape[1] == 2, len(rows.labels)
    limits: dict[tuple[str, int], float] = {}
    for label, metric, limit in sorted(terms, key=lambda term: bool(term[0])):
        if label == ALL:
            indices = np.array([overall])
        else:
            label_mask = select_labels(rows, label) if label else rows.in_cohort
            indices = np.flatnonzero(label_mask)
        limits |= {(metric, index): limit for index in indices.tolist()}
    estimates_by_key = estimates.to_dict("index")
    order = np.argsort(aligned.label, kind="stable")
    cells_by_label = np.split(order, np.searchsorted(aligned.label[order], range(1, overall)))
    for (metric, index), limit in limits.items():
        label, name = (rows.labels[index], rows.names[index]) if index < overall else (ALL, "")
        estimate = estimates_by_key.get((method, label, metric), {})
        record = {key: estimate.get(key, np.nan) for key in _ESTIMATE_COLUMNS}
        sign = find_metric(metric).sign
        excess = (
            sign * record["difference"] - limit if is_paired else sign * (record["mean"] - limit)
        )
        cells = cells_by_label[index] if index < overall else order
        yield record | {
            "label": label,
            "name": name,
            "metric": metric,
            "limit": limit,
            "passed": bool(excess <= _TOLERANCE),  # False for a blank mean
            "n": estimate.get("n", 0),
            "worst_cases": _list_worst_cases(rows, aligned, cells, rows.metrics.index(metric)),
        }


def _list_worst_cases(rows: Rows, aligned: AlignedRows, cells: np.ndarray, column: int) -> str:
    """Name the cases with the largest regressions, or without a baseline the worst scores."""
    costs = aligned.costs[cells, :, column]
    if costs.shape[1] == 2:
        costs = round_ties(compute_gains(costs[:, 1:], costs[:, :1]))
        costs[costs <= 0] = np.nan
    case_costs = compute_grouped_means(costs, aligned.case[cells], len(rows.cases))[:, 0]
    worst = np.argsort(-case_costs, kind="stable")[:_WORST_CASE_COUNT]
    return ", ".join(rows.cases[case] for case in worst if not np.isnan(case_costs[case]))


def _check_failed_cases(rows: Rows, case_mask: np.ndarray) -> dict[str, Any]:
    cases = [rows.cases[case] for case in np.flatnonzero(case_mask)]
    return {
        "check": FAILED_CASES,
        "label": ALL,
        "name": "",
        "metric": "",
        "limit": 0.0,
        "passed": not cases,
        "n": len(cases),
        "worst_cases": format_list(cases, 10),
    }
