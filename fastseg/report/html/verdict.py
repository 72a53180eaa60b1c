"""The sentences that open the report: which method is better, and whether that is significant."""

import math

import pandas as pd

from fastseg.metrics.table import find_metric
from fastseg.phrases import format_count, join_words
from fastseg.report.text.model import Record
from fastseg.report.text.numbers import format_number


def describe_comparison(overall: pd.DataFrame, metrics: list[str]) -> list[str]:
    """Describe one method's overall rows of a comparison, led by the first usable of `metrics`."""
    records = {record["metric"]: record for record in overall.to_dict("records")}
    usable = [
        records[name]
        for name in metrics
        if find_metric(name).better and not math.isnan(records[name]["difference"])
    ]
    if not usable:
        return []
    sentences = [_describe_difference(usable[0])]
    titles_by_winner: dict[str | None, list[str]] = {}
    for record in (record for record in usable[1:] if not math.isnan(record["p"])):
        winner = _order_by_mean(record)[0][0] if record["significant"] else None
        titles_by_winner.setdefault(winner, []).append(find_metric(record["metric"]).title)
    for winner, titles in titles_by_winner.items():
        sentences.append(
            f"The difference in {join_words(titles)} is not significant."
            if winner is None
            else f"By {join_words(titles)}, {winner} is significantly better."
        )
    return sentences


def describe_single_method(record: Record) -> list[str]:
    """Describe an overall row of the summary."""
    if math.isnan(record["mean"]):
        return []
    metric = record["metric"]
    interval = _format_interval(record["ci_low"], record["ci_high"], metric)
    details = ", ".join(filter(None, [interval, format_count(record["n"], "case")]))
    mean = _format_value(record["mean"], metric)
    return [f"The {_get_statistic_title(metric)} of {record['method']} is {mean} ({details})."]


def _describe_difference(record: Record) -> str:
    metric = record["metric"]
    definition = find_metric(metric)
    (winner, winner_mean), (loser, loser_mean) = _order_by_mean(record)
    if winner_mean == loser_mean:
        return (
            f"{winner} and {loser} have the same {_get_statistic_title(metric)},"
            f" {_format_value(winner_mean, metric)}."
        )
    # The amount is positive in favor of the winner, whichever direction the metric has.
    low, high = sorted(
        record[name] * math.copysign(1, record["difference"]) for name in ("ci_low", "ci_high")
    )
    details = _format_interval(low, high, metric) or "too few cases for an interval"
    verdict = "is significant" if record["significant"] else "is not significant"
    if math.isnan(p := record["p_holm"]):
        verdict = "has no paired significance test"
    else:
        verdict += " (p < 0.001)" if p < 0.001 else f" (p = {p:.3f})"
    return (
        f"{winner} {'is' if record['significant'] else 'scores'} better than {loser}:"
        f" its {_get_statistic_title(metric)} is {_format_value(abs(record['difference']), metric)}"
        f" {definition.better} ({details}), at {format_number(winner_mean, metric)} against"
        f" {format_number(loser_mean, metric)},"
        f" {'and' if record['significant'] else 'but'} the difference {verdict}"
        f"{f', because {note}' if (note := record['note']) and p <= 0.05 else ''}."
    )


def _order_by_mean(record: Record) -> list[tuple[str, float]]:
    pairs = [(record["method"], record["mean"]), (record["baseline"], record["baseline_mean"])]
    return sorted(pairs, key=lambda pair: find_metric(record["metric"]).sign * pair[1])


def _get_statistic_title(metric: str) -> str:
    definition = find_metric(metric)
    return f"{'pooled' if definition.is_cohort_level else 'mean'} {definition.title}"


def _format_value(value: float, metric: str) -> str:
    return f"{format_number(value, metric)} {find_metric(metric).unit}".strip()


def _format_interval(low: float, high: float, metric: str) -> str:
    if math.isnan(low):
        return ""
    return f"95% CI {format_number(low, metric)} to {format_number(high, metric)}"
