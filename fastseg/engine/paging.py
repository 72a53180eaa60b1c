"""A pair's scores as a run stores them. Long tables are divided into pages in a temporary file."""

from dataclasses import replace

from fastseg.engine.results import BatchedResult, PairResult, list_background_cell, list_cells
from fastseg.engine.scores import compute_pair_scores, compute_rows
from fastseg.measurements.lesions import Lesions
from fastseg.spools import SpooledList
from fastseg.storage.records import Columns, ConfusionCell, Pages, PairScores, concatenate_rows

_PAGE_LESION_COUNT = 1 << 13
_PAGE_CELL_COUNT = 1 << 16


def compute_paged_scores(result: PairResult | BatchedResult, failure: str = "") -> PairScores:
    """As `compute_pair_scores` with its tables, in memory that does not grow with them."""
    if isinstance(result, PairResult) and _fits_one_page(result):
        return compute_pair_scores(result, failure)
    pair, pending = result.pair, list[PairScores]()
    rows, lesions = SpooledList[PairScores](), SpooledList[Columns]()
    for batch in result.iterate_batches():
        # A run orders names and listed labels by other rules than ids, so they share one page.
        if pending and pair.settings.labels is None and isinstance(batch.rows.labels[0], int):
            rows.append(concatenate_rows(pending))
            pending = []
        pending.append(compute_rows(batch, failure, is_stored=True))
        if matched := batch.tally.results.get(Lesions()):
            lesions.extend(matched.iterate_tables(batch.rows, pair.context, _PAGE_LESION_COUNT))
    rows.append(concatenate_rows(pending))
    confusion = SpooledList[list[ConfusionCell]](
        list_cells(pair, table[start : start + _PAGE_CELL_COUNT])
        for table in result.confusion_tables
        for start in range(0, len(table), _PAGE_CELL_COUNT)
    )
    pages = Pages(rows[1:], lesions, confusion)
    first = rows[0]
    return replace(first, confusion=list_background_cell(result, first.voxel_count), pages=pages)


def _fits_one_page(result: PairResult) -> bool:
    matched = result.tally.results.get(Lesions())
    if matched and len(matched.hd95) > _PAGE_LESION_COUNT:
        return False
    return sum(map(len, result.confusion_tables)) <= _PAGE_CELL_COUNT
