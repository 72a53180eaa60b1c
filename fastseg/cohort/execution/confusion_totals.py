"""Sums a method's confusion cells over cases and pages, by an external merge sort."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby, islice
from operator import itemgetter

import numpy as np

from fastseg.cohort.discovery.sorting import get_natural_sort_key
from fastseg.rle.masks import LabelKey, unite_ids
from fastseg.spools import SpooledList, SpoolFile
from fastseg.storage.batched_tables import BATCH_ROW_COUNT
from fastseg.storage.records import ConfusionCell, PairScores

_FIRST_NAME_CODE = 1 << 64  # names sort after all ids
_READ_CELL_COUNT = 512  # of each page, that the merge holds at a time


class ConfusionTotals:
    def __init__(self) -> None:
        self._counts: Counter[tuple[LabelKey, LabelKey]] = Counter()
        self._pages: list[Sequence[list[ConfusionCell]]] = []
        self.reference_ids = self.prediction_ids = np.empty(0, np.int64)  # of the batches so far

    def add_pair(self, scores: PairScores) -> None:
        for reference, prediction, voxel_count in scores.confusion:
            self._counts[reference, prediction] += voxel_count
        if scores.pages.confusion:
            self._pages.append(scores.pages.confusion)

    def iterate_batches(self, spellings: Mapping[str, str]) -> Iterator[list[ConfusionCell]]:
        """Yield the sums in order. `spellings` has each name of the method's rows."""
        keys = {key for label_pair in self._counts for key in label_pair}
        spellings = {key: key for key in keys if isinstance(key, str)} | dict(spellings)
        names = sorted(dict.fromkeys(spellings.values()), key=get_natural_sort_key)
        code_by_name = {name: code for code, name in enumerate(names, _FIRST_NAME_CODE)}
        codes: dict[LabelKey, int] = {key: code_by_name[name] for key, name in spellings.items()}
        encode, decode = codes.get, dict(enumerate(names, _FIRST_NAME_CODE)).get

        def sort_cells(cells: Iterable[ConfusionCell]) -> list[ConfusionCell]:
            return sorted([(encode(x, x), encode(y, y), count) for x, y, count in cells])

        spool_file = SpoolFile.create_temporary()
        pages = [
            chain.from_iterable(SpooledList(_split(sort_cells(page), _READ_CELL_COUNT), spool_file))
            for page in chain(*self._pages)
        ]
        unpaged = sort_cells((*label_pair, count) for label_pair, count in self._counts.items())
        sums = (
            (decode(x, x), decode(y, y), sum(map(itemgetter(2), cells)))
            for (x, y), cells in groupby(heapq.merge(unpaged, *pages), itemgetter(0, 1))
        )
        for batch in _split(sums, BATCH_ROW_COUNT):
            self.reference_ids = _add_ids(self.reference_ids, map(itemgetter(0), batch))
            self.prediction_ids = _add_ids(self.prediction_ids, map(itemgetter(1), batch))
            yield batch


def _add_ids(ids: np.ndarray, keys: Iterable[LabelKey]) -> np.ndarray:
    added = sorted(key for key in set(keys) if isinstance(key, int))
    return unite_ids([ids, np.array(added, np.int64)])


def _split(cells: Iterable[ConfusionCell], count: int) -> Iterator[list[ConfusionCell]]:
    cells = iter(cells)
    while batch := list(islice(cells, count)):
        yield batch
