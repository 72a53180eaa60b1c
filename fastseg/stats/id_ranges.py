"""The summary of a run with very many ids, from one range of ids at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise

import numpy as np
import pandas as pd

from fastseg.metrics import averaging
from fastseg.metrics.table import find_metric
from fastseg.stats.bootstrap import RunningSums
from fastseg.stats.rows import ALL, Rows, apply_averaging_rules, read_stored_rows
from fastseg.stats.subgroups import split_into_groups
from fastseg.stats.summary import stack_columns, summarize_method, summarize_results
from fastseg.storage.batched_tables import Table, TableBuilder, list_batches
from fastseg.storage.tables import Results

_RANGE_ID_COUNT = 1 << 14


def summarize_in_ranges(results: Results) -> Table:
    """As `summarize_results`, but only a range of the scores is in memory at a time."""
    is_pooled = any(find_metric(name).pooled_function for name in results.metrics)
    if results.record["settings"]["labels"] or is_pooled:
        return summarize_results(results)
    if len(ranges := _plan_ranges(results.get_batches("scores"))) < 2:
        return summarize_results(results)
    builders = [TableBuilder() for _ in results.record["methods"]]
    totals = [RunningSums() for _ in builders]
    for number, rows in enumerate(_iterate_rows(results, ranges), 1):
        (group,) = split_into_groups(rows)
        for method, builder in enumerate(builders):
            summary = stack_columns([summarize_method(rows, group, method, totals[method])])
            builder.append(summary if number == len(ranges) else summary[summary["label"] != ALL])
    return TableBuilder(chain(*(list_batches(x.get_table()) for x in builders))).get_table()


def _plan_ranges(batches: Sequence[pd.DataFrame]) -> list[tuple[int, int, list[int]]]:
    """Return the first and last id of each range, and the indices of the batches that reach it."""
    ids_by_batch = []
    for batch in batches:
        if batch["label"].dtype.kind != "i":
            return []
        ids_by_batch.append(np.unique(batch["label"].to_numpy()))
    ids = np.unique(np.concatenate(ids_by_batch))
    lows, highs = np.array([x[[0, -1]] for x in ids_by_batch if len(x)]).reshape(-1, 2).T
    edges = [*range(0, len(ids), _RANGE_ID_COUNT), len(ids)]
    spans = ((ids[start], ids[stop - 1]) for start, stop in pairwise(edges))
    return [
        (first, last, np.flatnonzero((lows <= last) & (highs >= first)).tolist())
        for first, last in spans
    ]


def _iterate_rows(results: Results, ranges: list[tuple[int, int, list[int]]]) -> Iterator[Rows]:
    """A first pass finds the two properties of `Rows` that depend on all labels."""
    batches, metrics = results.get_batches("scores"), results.metrics

    def read_ranges() -> Iterator[Rows]:
        for first, last, indices in ranges:
            parts = (batches[index] for index in indices)
            scores = pd.concat(part[part["label"].between(first, last)] for part in parts)
            yield read_stored_rows(results, scores, metrics)

    sums = RunningSums()
    for rows in read_ranges():
        failed = sums.add("failed", rows.failed) > 0
        counts = sums.add("counts", np.array([rows.in_cohort.sum(), rows.in_reference.sum()]))
    enumerable = averaging.can_enumerate(
        len(rows.cases) * int(counts[0]), int(counts[1]) // len(rows.methods)
    )
    for rows in read_ranges():
        yield apply_averaging_rules(replace(rows, failed=failed, enumerable=enumerable), results)
