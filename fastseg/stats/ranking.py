"""Rankings of methods, with their bootstrap stability."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from fastseg.errors import FastsegError
from fastseg.metrics.table import find_metric
from fastseg.phrases import join_words
from fastseg.settings.model import CASE_SCHEMES, RANKING_SCHEMES, Ranking
from fastseg.settings.validation import validate_ranking
from fastseg.stats.alignment import AlignedRows, align_rows
from fastseg.stats.bootstrap import MIN_UNIT_COUNT
from fastseg.stats.metric_values import parse_metric_values, select_labels
from fastseg.stats.rank_stability import compute_rank_distribution, compute_rank_intervals
from fastseg.stats.ranking_schemes import DECIMALS, MetricScores, convert_to_costs, rank_costs
from fastseg.stats.rows import ALL, Rows, resolve_metric_names
from fastseg.stats.subgroups import Group
from fastseg.storage.tables import Results

Weights = str | Sequence[float] | Mapping[str, float]

_DESCRIPTIONS = {
    "mean-then-rank": "Methods were ranked by their {overall} of {metrics}",
    "rank-then-mean": "Methods were ranked within each case and label by {metrics}",
    "by-label": "Methods were ranked within each label by their {per_label} of {metrics}",
    "significance": "Methods were ranked by the fraction of the others that they beat on {metrics}"
    " in one-sided Wilcoxon signed-rank tests at p ≤ 0.05",
    "mean-score": "Methods were ranked by their {overall} of {metrics}",
}
_RANK_FUNCTIONS = {
    "mean-then-rank": MetricScores.rank_overall_scores,
    "rank-then-mean": MetricScores.average_case_ranks,
    "by-label": MetricScores.average_label_ranks,
}


def resolve_ranking_rules(
    results: Results,
    metrics: str | Sequence[str] | None = None,
    scheme: str | None = None,
    tie_break: str | tuple[str, str] | None = None,
    weights: Weights | None = None,
    pooled: bool | None = None,
) -> Ranking:
    """Resolve the rules: arguments override the protocol, which overrides the defaults."""
    protocol_rules = _get_protocol_rules(results)
    if (scheme := scheme or protocol_rules.get("scheme", Ranking.scheme)) not in RANKING_SCHEMES:
        raise FastsegError(f"--scheme must be one of {', '.join(RANKING_SCHEMES)}, got {scheme!r}.")
    compares_cases = scheme in CASE_SCHEMES
    if pooled is None:
        pooled = protocol_rules.get("pooled", False) and not compares_cases
    terms = [] if weights is None else parse_metric_values(weights, "--weights")
    named_metrics = [name for name, _ in terms if name]
    rankable_metrics = [name for name in results.metrics if find_metric(name).better]
    default_metrics = [
        name
        for name, metric in zip(rankable_metrics, map(find_metric, rankable_metrics), strict=True)
        if (not pooled or metric.is_poolable or metric.pooled_function)
        and not (compares_cases and metric.is_cohort_level)
    ]
    selected_metrics = resolve_metric_names(
        results, metrics or named_metrics or protocol_rules.get("metrics") or default_metrics
    )
    if weights is None and protocol_rules.get("weights"):
        terms = list(zip(protocol_rules["metrics"], protocol_rules["weights"], strict=True))
        terms = [term for term in terms if term[0] in selected_metrics]
        terms = terms if len(terms) == len(selected_metrics) else []
    if any(name for name, _ in terms):
        by_name = {name.lower(): weight for name, weight in terms}
        if sorted(name.lower() for name, _ in terms) != sorted(map(str.lower, selected_metrics)):
            raise FastsegError(
                f"--weights must name each of the metrics {', '.join(selected_metrics)} once,"
                f" got {weights!r}."
            )
        terms = [(name, by_name[name.lower()]) for name in selected_metrics]
    tie_breaker = None
    if requested_tie_break := tie_break or protocol_rules.get("tie_break"):
        label, metric = (
            requested_tie_break.rpartition(":")[::2]
            if isinstance(requested_tie_break, str)
            else requested_tie_break
        )
        tie_breaker = str(label) or ALL, resolve_metric_names(results, [metric])[0]
    for name in [*selected_metrics, *(tie_breaker or ())[1:]]:
        if name not in rankable_metrics:
            raise FastsegError(
                f"{name} cannot rank methods: the metric defines no ranking direction."
            )
    weight_values = tuple(weight for _, weight in terms)
    rules = Ranking(scheme, tuple(selected_metrics), tie_breaker, weight_values, bool(pooled))
    validate_ranking(rules)
    return rules


def _get_protocol_rules(results: Results) -> dict[str, Any]:
    """Return the stored `[ranking]` table; it is empty if the run has none."""
    rules = results.record["settings"].get("ranking") or {}
    return {} if rules.get("scheme") == "none" else rules


def describe_rules(rules: Ranking) -> str:
    titles = [find_metric(name).title for name in rules.metrics]
    for index, weight in enumerate(rules.weights):
        titles[index] += f" (weight {weight:g})"
    is_cohort_level = [find_metric(name).is_cohort_level for name in rules.metrics]
    pooled = rules.pooled or all(is_cohort_level)
    text = _DESCRIPTIONS[rules.scheme].format(
        metrics=("each of " * (len(titles) > 1)) + join_words(titles),
        overall="pooled score, averaged over labels," if pooled else "mean over cases and labels",
        per_label="pooled score" if pooled else "mean",
    )
    if len(titles) > 1 or rules.scheme in ("rank-then-mean", "by-label"):
        text += f", and those {'ranks' if rules.scheme in _RANK_FUNCTIONS else 'scores'}"
        text += " were averaged"
    text += f" ({rules.scheme})."
    if rules.tie_break:
        label, metric = rules.tie_break
        scope = "over all labels" if label == ALL else f"of {label}"
        text += f" Ties were broken by the mean {find_metric(metric).title} {scope}."
    return text


def rank_rows(rows: Rows, rules: Ranking, group: Group) -> pd.DataFrame:
    """Return one row per method, best first. docs/rankings.md defines the columns."""
    aligned = align_rows(rows, list(range(len(rows.methods))), group)
    all_scores = [
        MetricScores(rows, aligned, group, rows.metrics.index(name), rules.pooled)
        for name in rules.metrics
    ]
    is_scored = [scores.find_scored_labels().any() for scores in all_scores]
    if not any(is_scored):
        raise FastsegError("This run has no scores by which to rank its methods.")
    weights = np.array(rules.weights or [1.0] * len(all_scores))[is_scored]
    scored = [scores for scores, keep in zip(all_scores, is_scored, strict=True) if keep]
    mean_ranks, score_column = _apply_scheme(rules.scheme, scored, weights / weights.max())
    sort_keys = rankdata(mean_ranks, "min", axis=0) * (len(rows.methods) + 1)
    if rules.tie_break:
        label, metric = rules.tie_break
        tie_break_scores = replace(
            scored[0],
            aligned=_select_label(rows, aligned, label),
            column=rows.metrics.index(metric),
            requests_pooling=False,
        )
        sort_keys = sort_keys + tie_break_scores.rank_overall_scores()
    ranks = rankdata(sort_keys, "min", axis=0)
    table = {"method": rows.methods, "rank": ranks[:, 0].astype(int), "mean_rank": mean_ranks[:, 0]}
    table |= compute_rank_intervals(ranks, group.bootstrap.unit_count)
    for name, scores in zip(rules.metrics, all_scores, strict=True):
        table[name] = scores.compute_observed_scores()
    table["failed_count"] = rows.failed[:, group.cases].sum(axis=1)
    table |= score_column
    distribution = compute_rank_distribution(ranks)
    has_resamples = group.bootstrap.unit_count >= MIN_UNIT_COUNT
    table |= distribution if has_resamples else dict.fromkeys(distribution, np.nan)
    return pd.DataFrame(table).sort_values("rank", kind="stable", ignore_index=True)


def _apply_scheme(
    scheme: str, metric_scores: list[MetricScores], weights: np.ndarray
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the (methods, 1 + resamples) mean ranks, and the column `score` if there is one."""
    if scheme in _RANK_FUNCTIONS:
        ranks = list(map(_RANK_FUNCTIONS[scheme], metric_scores))
        return np.average(ranks, axis=0, weights=weights).round(DECIMALS), {}
    if scheme == "significance":
        fractions = [scores.compute_win_fractions() for scores in metric_scores]
        score = np.average(fractions, axis=0, weights=weights)
        costs, tiers = -score, np.zeros(len(score))
    else:
        overall = [scores.compute_overall_scores() for scores in metric_scores]
        score = np.average(overall, axis=0, weights=weights)
        costs = convert_to_costs(score, metric_scores[0].metric)
        tiers = np.max([scores.tiers for scores in metric_scores], axis=0)
    return rank_costs(costs, tiers).astype(float), {"score": score[:, 0]}


def _select_label(rows: Rows, aligned: AlignedRows, label: str) -> AlignedRows:
    if label == ALL:
        return aligned
    cell_mask = select_labels(rows, label)[aligned.label]
    return AlignedRows(*(array[cell_mask] for array in vars(aligned).values()))
