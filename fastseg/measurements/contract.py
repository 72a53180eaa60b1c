"""The contract between the engine and each kind of measurement.

The engine reads a block, and a measurement turns it into a partial result with one entry per row.
Partial results of several blocks are refined, merged and finalized. A row is one label of one case,
so a batch of cases on equal grids is one block with more rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from fastseg.measurements.statistics import Histogram
from fastseg.measurements.surface_grid import SurfaceGrid
from fastseg.parallel.resources import Resources
from fastseg.rle.box import Box
from fastseg.rle.masks import LabelKey, LabelMasks, MaskTable
from fastseg.spools import SpooledList
from fastseg.volumes.model import Grid

Partial = TypeVar("Partial")
Result = TypeVar("Result")


class Rows(NamedTuple):
    """The case and the label of each row."""

    case_indices: np.ndarray
    labels: list[LabelKey]

    @classmethod
    def from_labels(cls, labels: list[LabelKey]) -> "Rows":
        return cls(np.zeros(len(labels), np.int64), labels)


@dataclass(frozen=True)
class CaseContext:
    """What is known of a pair before any voxel is read."""

    name: str  # of the reference, for messages
    grid: Grid  # the common grid, with the spacing in use
    reference_box: Box  # smaller than the grid where a resampled prediction widened that
    reference_frame: Box  # holds the reference, at a position in it that no prediction changes
    surface_grid: SurfaceGrid | None  # None without a spacing, or on a sheared grid
    voxel_mm3: float  # NaN without a spacing, like the next two
    diagonal_mm: float
    miss_mm: float  # what an infinite distance counts as
    lesion_rules: Any  # `Settings.lesions`
    has_ignore_label: bool
    tolerances_mm: tuple[float, ...] = ()  # every tolerance that some label has

    @property
    def volume_box(self) -> Box:
        return Box.from_shape(self.grid.shape)


class BlockData(NamedTuple):
    """Both inputs within one block. Masks and runs exclude the ignored voxels."""

    context: CaseContext
    rows: Rows
    core: Box  # the voxels that this block accounts for
    masks: tuple[MaskTable, MaskTable]  # on the grid of `core`, like the next two
    id_runs: tuple[np.ndarray | None, ...]  # of each side that is one label map
    ignored: np.ndarray
    padded_box: Box  # `core` with the largest margin that any measurement requested
    padded_masks: tuple[MaskTable, MaskTable]  # on the grid of `padded_box`, like the next
    padded_ignored: np.ndarray
    probability_sums: Mapping["Measurement", np.ndarray]
    memory_bytes: float
    thread_count: int
    # A detection map's runs on the grid of `core`, labeled with the bits of a float64.
    confidences: Mapping[LabelKey, np.ndarray] = MappingProxyType({})


class MeasuredBlock(NamedTuple):
    """One measurement's partial result for one block."""

    core: Box
    margin_mm: float
    rows: Rows
    row_indices: np.ndarray  # of its rows among those of all blocks
    partial: Any


class MaskReader(Protocol):
    """Reads any part of a pair again. It is picklable, so tasks may carry it."""

    @property
    def context(self) -> CaseContext: ...

    def restrict_to(self, box: Box) -> Self: ...

    def bisect_box(self, box: Box) -> tuple[Box, Box]:
        """Return the halves that are fastest to read."""

    def read_box(self, box: Box, core: None = None, memory_bytes: float = ...) -> Any:
        """Return the `masks`, `id_runs` and `ignored` runs, or raise MemoryBudgetError."""

    def read_masks(
        self, box: Box, with_prediction: bool = True
    ) -> tuple[tuple[LabelMasks, LabelMasks], np.ndarray]:
        """Return both sides' masks and the ignored runs, on the grid of `box`."""


class Measurement(ABC, Generic[Partial, Result]):
    """Subclasses are frozen dataclasses whose fields are the measurement's parameters.

    Equal measurements are taken once. A field with `compare=False` only widens the work, and
    `combine_with` returns the measurement that serves both requests.
    """

    @property
    def requires_surface_grid(self) -> bool:
        """Whether it needs a spacing and perpendicular axes. Its metrics are otherwise blank."""
        return False

    @property
    def depends_on_convention(self) -> bool:
        return False

    def combine_with(self, other: Self) -> Self:
        return self

    def get_margin_mm(self, core: Box, context: CaseContext) -> float | None:
        """Return how far around `core` masks are needed, or None if only `core` is."""
        return None

    @abstractmethod
    def measure_block(self, block: BlockData) -> Partial: ...

    def is_final(self, block: MeasuredBlock) -> bool:
        """Whether the partial result needs no refinement, so that its task may merge it."""
        return type(self).refine_partials is Measurement.refine_partials

    def retain_partial(self, partial: Partial, spool: SpooledList[Any]) -> Any:
        """Return what the client keeps in memory for `refine_partials`; `spool` takes the rest."""
        return partial

    def refine_partials(
        self, blocks: list[MeasuredBlock], reader: MaskReader, resources: Resources
    ) -> list[MeasuredBlock]:
        """Correct partial results that depend on voxels beyond their block's margin."""
        return blocks

    def merge_partials(self, blocks: Sequence[MeasuredBlock], row_count: int) -> Partial:
        """Merge in any order and grouping. By default, arrays add by row."""
        return add_by_row([(block.row_indices, block.partial) for block in blocks], row_count)

    def finalize_result(
        self, merged: Partial, rows: Rows, context: CaseContext, resources: Resources
    ) -> Result:
        return merged  # type: ignore[return-value]

    def get_statistics(self, result: Result) -> Mapping[str, Histogram]:
        """Return the sufficient statistics that a run stores, so that metrics can pool cases."""
        return {}


class ProbabilityMeasurement(Measurement[np.ndarray, Result]):
    """Sums that accumulate during the one pass over a prediction's probabilities."""

    @abstractmethod
    def sum_tile(self, probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the float64 sums over one label's 1D probabilities and its uint8 reference."""

    def measure_block(self, block: BlockData) -> np.ndarray:
        return block.probability_sums[self]


def list_labels(blocks: Sequence[MeasuredBlock]) -> list[LabelKey]:
    """Return the label of each row of the whole pair."""
    key_by_row: dict[int, LabelKey] = {}
    for block in blocks:
        key_by_row.update(zip(block.row_indices.tolist(), block.rows.labels, strict=True))
    return [key_by_row[row] for row in range(len(key_by_row))]


def add_by_row(arrays: Sequence[tuple[np.ndarray, np.ndarray]], row_count: int) -> Any:
    """Add arrays, each given with the indices of its rows."""
    total = np.zeros((row_count, *arrays[0][1].shape[1:]), arrays[0][1].dtype)
    for row_indices, array in arrays:
        total[row_indices] += array
    return total
