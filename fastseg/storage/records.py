"""The scores of a case, as the engine returns them and the journal stores them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np

from fastseg.errors import InputError
from fastseg.spools import SpooledList

Columns = dict[str, list[Any]]
# A reference label, a predicted label and their shared voxels; 0 is the background.
ConfusionCell = tuple[int | str, int | str, int]


class Pages(NamedTuple):
    """The rest of the tables of a `PairScores` that may exceed memory. Each is read on access."""

    rows: Sequence["PairScores"] = ()  # each begins with an id, above those of all earlier rows
    lesions: Sequence[Columns] = ()
    confusion: Sequence[list[ConfusionCell]] = ()  # unordered, and cells may repeat


@dataclass(frozen=True)
class PairScores:
    """One prediction's rows. Every list and array has an entry for each label."""

    labels: list[int | str]
    names: list[str]
    status: list[str]
    counts: np.ndarray  # int64: tp, fp, fn
    values: np.ndarray  # float64, one column per metric; NaN is blank
    lesions: Columns = field(default_factory=dict)  # of lesions.csv
    confusion: list[ConfusionCell] = field(default_factory=list)
    problems: list[InputError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The structures that the reference has a file or segment for; None for a label map.
    annotated: list[int | str] | None = None
    failure: str = ""  # "missing" or "invalid", which no row shows where the reference is empty
    voxel_count: int = 0  # without the ignored ones; a cropped reference's grid varies by pair
    statistics: Columns = field(default_factory=dict)  # of statistics.csv
    reference_checksum: str = ""  # of its grid, then a colon and that of its masks; may be unknown
    pages: Pages = field(default_factory=Pages)

    def iterate_row_pages(self) -> Iterator["PairScores"]:
        return chain([self], self.pages.rows)

    def map_row_pages(self, function: Callable[["PairScores"], "PairScores"]) -> "PairScores":
        pages = self.pages._replace(rows=SpooledList(map(function, self.pages.rows)))
        return replace(function(self), pages=pages)

    def mask_unannotated_rows(self, indices: Sequence[int]) -> Self:
        """Return a copy in which these rows are `unannotated`, without scores or counts."""
        if not indices:
            return self
        counts, values, status = self.counts.copy(), self.values.copy(), list(self.status)
        counts[indices], values[indices] = 0, np.nan
        for index in indices:
            status[index] = "unannotated"
        return replace(self, counts=counts, values=values, status=status)


def concatenate_rows(parts: Sequence[PairScores]) -> PairScores:
    """Join the rows and the statistics of one pair's batches of labels."""
    if len(parts) == 1:
        return parts[0]
    columns: dict[str, Any] = {
        name: list(chain.from_iterable(getattr(part, name) for part in parts))
        for name in ("labels", "names", "status")
    }
    for name in ("counts", "values"):
        columns[name] = np.concatenate([getattr(part, name) for part in parts])
    tables = [part.statistics for part in parts if part.statistics]
    statistics = {name: [x for table in tables for x in table[name]] for name in chain(*tables[:1])}
    return replace(parts[0], statistics=statistics, **columns)


@dataclass(frozen=True)
class CaseScores:
    voxels: int  # without the ignored ones
    voxel_mm3: float  # mm² in 2D; NaN without a spacing
    diagonal_mm: float  # NaN without a spacing
    pairs: dict[str, PairScores]  # by method
