"""A measured pair: whole, or in batches of labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fastseg.engine.pair import AlignedPair
from fastseg.errors import InputError
from fastseg.measurements.confusion import ConfusionCounts
from fastseg.measurements.contract import Rows
from fastseg.metrics.tallies import Tally
from fastseg.rle.masks import PREDICTION, REFERENCE, LabelKey
from fastseg.rle.runs import STORED_ZERO
from fastseg.storage.records import ConfusionCell


@dataclass(frozen=True)
class PairResult:
    pair: AlignedPair
    rows: Rows
    tally: Tally
    problems: list[InputError]
    notes: list[str]

    @property
    def confusion_tables(self) -> Sequence[np.ndarray]:
        table = self.tally.results.get(ConfusionCounts())
        return [] if table is None or self.pair.settings.lesions.instances else [table]

    def iterate_batches(self) -> Iterator["PairResult"]:
        yield self

    def list_confusion(self) -> list[ConfusionCell]:
        """Return (reference label, predicted label, voxel count), the background's own first."""
        cells = [cell for x in self.confusion_tables for cell in list_cells(self.pair, x)]
        return list_background_cell(self, int(self.tally.total)) + cells


@dataclass(frozen=True)
class BatchedResult:
    """A pair whose rows do not fit in memory together. Its sequences are in temporary files."""

    pair: AlignedPair
    batches: Sequence[tuple[Rows, Tally]]  # in the order of the labels
    confusion_tables: Sequence[np.ndarray]  # whose sum is the pair's `ConfusionCounts`
    problems: list[InputError]
    notes: list[str]

    def iterate_batches(self) -> Iterator[PairResult]:
        for rows, tally in self.batches:
            yield PairResult(self.pair, rows, tally, self.problems, self.notes)


def list_cells(pair: AlignedPair, table: np.ndarray) -> list[ConfusionCell]:
    """Return the rows of a table of `ConfusionCounts` in order, with labels instead of ids."""
    background = pair.settings.background_id or 0

    def get_key(side: int, id: int) -> LabelKey:
        stored_id = 0 if id == STORED_ZERO else id
        return pair.resolver.get_confusion_key(side, stored_id) if id else background

    columns = table[np.lexsort(table.T[::-1])].T.tolist()
    return [
        (get_key(REFERENCE, reference_id), get_key(PREDICTION, prediction_id), voxel_count)
        for reference_id, prediction_id, voxel_count in zip(*columns, strict=True)
    ]


def list_background_cell(result: PairResult | BatchedResult, total: int) -> list[ConfusionCell]:
    """Return the cell that `ConfusionCounts` omits, or nothing if the pair has no such table."""
    background = result.pair.settings.background_id or 0
    counts = [int(table[:, -1].sum()) for table in result.confusion_tables]
    return [(background, background, total - sum(counts))] if counts else []
