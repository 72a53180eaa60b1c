"""The tables of a ranking and of its stability."""

import math

import pandas as pd

from fastseg.metrics.table import find_metric
from fastseg.report.text.model import Table
from fastseg.report.text.notes import (
    FAILURE_RANKING_NOTE,
    SMALL_SAMPLE_NOTE,
    describe_infinite_distances,
    describe_pairing,
    describe_unranked_protocol,
)
from fastseg.report.text.numbers import BLANK, format_heading, format_number
from fastseg.stats.bootstrap import RESAMPLE_COUNT
from fastseg.stats.rank_stability import RANK_FRACTION_COLUMN
from fastseg.storage.tables import Results


def build_ranking_table(ranking: pd.DataFrame, rules: str, results: Results) -> Table:
    columns = list(ranking.columns)
    metrics = columns[columns.index("wins") + 1 : columns.index("failed_count")]
    has_score = "score" in columns
    header = [
        "method",
        "rank",
        "95% CI",
        "wins",
        "score" if has_score else "mean rank",
        *map(format_heading, metrics),
        "failed",
    ]
    table = Table(
        "Ranking",
        header,
        [],
        notes=[rules, *describe_unranked_protocol(results), describe_pairing(results)],
    )
    for row in ranking.to_dict("records"):
        stability_cells = [f"{row['rank_low']:.0f} to {row['rank_high']:.0f}", f"{row['wins']:.0%}"]
        table.rows.append(
            [
                row["method"],
                str(row["rank"]),
                *([BLANK] * 2 if math.isnan(row["wins"]) else stability_cells),
                f"{row['score']:.3f}" if has_score else f"{row['mean_rank']:.2f}",
                *(format_number(row[metric], metric) for metric in metrics),
                f"{row['failed_count']:,}",
            ]
        )
    table.notes += describe_infinite_distances(results, metrics)
    if ranking["failed_count"].any() and any(find_metric(m).worst is None for m in metrics):
        table.notes.append(FAILURE_RANKING_NOTE)
    table.notes.append(
        SMALL_SAMPLE_NOTE
        if ranking["wins"].isna().any()
        else f"“Wins” is the share of {RESAMPLE_COUNT:,} bootstrap resamples"
        " in which a method is first; tied methods split a win."
    )
    return table


def build_stability_table(ranking: pd.DataFrame) -> Table | None:
    """Build each method's distribution of ranks; None for one method or without resamples."""
    if len(ranking) < 2 or ranking["wins"].isna().any():
        return None
    ranks = range(1, len(ranking) + 1)
    cells = [
        [row["method"], *(f"{row[RANK_FRACTION_COLUMN.format(rank)]:.0%}" for rank in ranks)]
        for row in ranking.to_dict("records")
    ]
    notes = [f"Each cell is a percentage of {RESAMPLE_COUNT:,} bootstrap resamples."]
    if not math.isnan(tau := ranking["kendall_tau"].iloc[0]):
        notes.append(
            f"Kendall's tau between a resample's ranking and the full one averages {tau:z.2f};"
            " 1 means that the order never changes."
        )
    header = ["method", *(f"rank {rank}" for rank in ranks)]
    return Table("Distribution of ranks", header, cells, notes=notes)
