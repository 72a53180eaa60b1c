"""Measures a pair whose labels together exceed the memory limit, a batch of labels at a time.

A first pass over the blocks finds the ids, and takes the measurements that belong to no label. A
second one measures each block separately for each range of labels, and writes the results to a
temporary file. As many ranges as fit in memory are then refined and merged together.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from fastseg.engine.blocks import map_blocks, prepare_blocks
from fastseg.engine.diagnostics import RowFindings, check_interpretation, find_problems
from fastseg.engine.label_resolver import SortKey
from fastseg.engine.pair import AlignedPair
from fastseg.engine.partial_results import (
    PartialResults,
    check_label_memory,
    compute_tally,
    merge_results,
)
from fastseg.engine.results import BatchedResult
from fastseg.errors import MemoryLimitError
from fastseg.measurements.confusion import ConfusionCounts
from fastseg.measurements.contract import Measurement, Rows
from fastseg.measurements.memory_limit import (
    BYTES_PER_LABEL,
    MERGE_COPY_COUNT,
    ResultCounter,
    count_bytes,
    get_case_limit,
)
from fastseg.measurements.reference_checksum import ReferenceChecksum, add_checksums
from fastseg.metrics.tallies import Tally
from fastseg.parallel.resources import Resources
from fastseg.rle.masks import LabelKey, unite_ids
from fastseg.spools import LazyList, SpooledList, SpoolFile

_FIRST_BOUND, _LAST_BOUND = (-math.inf,), (math.inf,)
_MIN_RANGE_COUNT = 32
_MAX_RANGE_LABELS = 8192
_MAX_BATCH_SHARE = 1 / 2  # of the limit; the rest is for the tasks that refine the batch
_MAX_UNMERGED_BLOCKS = 32


def measure_label_batches(pair: AlignedPair, resources: Resources) -> BatchedResult:
    check_label_memory(len(pair.settings.labels or ()), pair, resources)  # every block has these
    findings, notes = RowFindings(), list(pair.notes)
    spool = SpooledList[tuple[Rows, Tally, list[Any]]]()
    with prepare_blocks(pair, resources) as (prepared, resources):
        survey = _Survey(prepared, resources)
        batcher = _LabelBatcher(survey, resources)
        for rows, tally in batcher.measure_ranges(survey.choose_label_bounds()):
            findings = findings.add_rows(pair, rows.labels, tally)
            # A user's measurement need not be picklable, so only the results are written.
            spool.append((rows, replace(tally, results={}), list(tally.results.values())))

    def read_batch(index: int) -> tuple[Rows, Tally]:
        rows, tally, values = spool[index]
        results = dict(zip(survey.pair.measurements, values, strict=True))
        return rows, replace(tally, results=results | survey.results)

    batches = LazyList(read_batch, range(len(spool)))
    problems = [*pair.problems, *find_problems(pair, survey.totals.stored_ids, findings, notes)]
    return BatchedResult(pair, batches, survey.confusion_tables, problems, notes)


class _Survey:
    """The first pass, and the pair without the measurements that it has taken."""

    def __init__(self, pair: AlignedPair, resources: Resources) -> None:
        taken = tuple(x for x in pair.measurements if x in (ConfusionCounts(), ReferenceChecksum()))
        self.pair = replace(
            pair, measurements=tuple(x for x in pair.measurements if x not in taken)
        )
        self.results: dict[Measurement, Any] = {}
        self.confusion_tables: SpooledList[np.ndarray] = SpooledList()
        self._taken, self._resources, self._names = taken, resources, set[LabelKey]()
        self._blocks: list[PartialResults] = []
        resources = resources.add_checkpoint_prefix("survey")
        map_blocks(replace(pair, measurements=taken), resources, self._add_block)
        self.totals = self._merge_blocks()  # without rows

    def _add_block(self, block: PartialResults) -> None:
        self._names.update(key for key in block.rows.labels if isinstance(key, str))
        for measurement, partial in zip(self._taken, block.partials, strict=True):
            if measurement == ReferenceChecksum():
                arguments = partial, block.rows, self.pair.context, self._resources
                previous = self.results.get(measurement, "0")
                self.results[measurement] = add_checksums(
                    previous, measurement.finalize_result(*arguments)
                )
            elif partial is not None:
                self.confusion_tables.append(partial)
        self._blocks.append(block.drop_rows())
        if len(self._blocks) > _MAX_UNMERGED_BLOCKS:
            self._blocks = [self._merge_blocks()]

    def _merge_blocks(self) -> PartialResults:
        return merge_results(replace(self.pair, measurements=()), self._blocks)

    def choose_label_bounds(self) -> list[SortKey]:
        resolver = self.pair.resolver
        labels = _sample_labels(resolver.order_keys(self._names))
        if self.pair.settings.labels is None:
            labels += _sample_labels(unite_ids(self.totals.stored_ids)).tolist()
        return [_FIRST_BOUND, *sorted(set(map(resolver.get_sort_key, labels)))[1:], _LAST_BOUND]


def _sample_labels(labels: Any) -> Any:
    """Return the first label of each range."""
    return labels[:: min(len(labels) // _MIN_RANGE_COUNT + 1, _MAX_RANGE_LABELS)]


@dataclass
class _LabelRange:
    low: SortKey
    high: SortKey
    blocks: SpooledList[PartialResults]
    byte_count: int = 0  # of all its blocks, like the next
    row_count: int = 0

    @property
    def required_bytes(self) -> int:
        """The memory for merging and scoring it."""
        label_count = min(self.row_count, _MAX_RANGE_LABELS)
        return MERGE_COPY_COUNT * self.byte_count + label_count * BYTES_PER_LABEL


class _LabelBatcher:
    def __init__(self, survey: _Survey, resources: Resources) -> None:
        self._pair, self._totals, self._resources = survey.pair, survey.totals, resources

    def measure_ranges(self, bounds: Sequence[SortKey]) -> Iterator[tuple[Rows, Tally]]:
        """Yield the batches of the labels from the first of `bounds` to before the last."""
        max_bytes = get_case_limit(self._resources) * _MAX_BATCH_SHARE
        batch: list[_LabelRange] = []
        for label_range in self._spool_ranges(bounds):
            if batch and sum(x.required_bytes for x in (*batch, label_range)) > max_bytes:
                yield from self._merge_or_split(batch)
                batch = []
            batch.append(label_range)
        yield from self._merge_or_split(batch)

    def _spool_ranges(self, bounds: Sequence[SortKey]) -> list[_LabelRange]:
        pair, resources = self._pair, self._resources.add_checkpoint_prefix(bounds)
        spool_file = SpoolFile.create_temporary()
        ranges = [_LabelRange(*span, SpooledList((), spool_file)) for span in pairwise(bounds)]
        counters: dict[LabelKey, ResultCounter] = defaultdict(
            lambda: ResultCounter(pair.context, resources)
        )

        def spool_block(block: PartialResults) -> None:
            labels = block.rows.labels
            if len(labels) == 1:  # one label cannot be split, so its refusal need not wait
                counters[labels[0]].add_result(block)
            index = bisect_right(bounds, pair.resolver.get_sort_key(labels[0])) - 1
            ranges[index].blocks.append(block)
            ranges[index].byte_count += count_bytes(block)
            ranges[index].row_count += len(labels)

        map_blocks(pair, resources, spool_block, bounds)
        return [label_range for label_range in ranges if label_range.blocks]

    def _merge_or_split(self, batch: list[_LabelRange]) -> Iterator[tuple[Rows, Tally]]:
        """The refinement of a batch can exceed the limit, although its blocks' results do not."""
        try:
            yield self._merge_batch(batch)
            return
        except MemoryLimitError:
            keys = {key for block in batch[0].blocks for key in block.rows.labels}
            if len(batch) == len(keys) == 1:
                raise
        if len(batch) > 1:
            yield from self._merge_or_split(batch[: len(batch) // 2])
            yield from self._merge_or_split(batch[len(batch) // 2 :])
        else:
            bounds = _sample_labels(sorted(map(self._pair.resolver.get_sort_key, keys)))
            yield from self.measure_ranges([*bounds, batch[0].high])

    def _merge_batch(self, batch: list[_LabelRange]) -> tuple[Rows, Tally]:
        pair = self._pair
        resources = self._resources.add_checkpoint_prefix(batch[0].low, batch[-1].high)
        counter = ResultCounter(pair.context, resources)
        blocks = [counter.add_result(block) for each in batch for block in each.blocks]
        blocks.sort(key=lambda block: block.core)  # they arrived in any order
        merged = merge_results(pair, blocks, resources)
        del blocks
        merged = self._totals._replace(rows=merged.rows, partials=merged.partials)
        check_interpretation(pair, merged)
        return merged.rows, compute_tally(pair, merged, resources)
