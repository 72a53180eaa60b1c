"""Scores the cases of a batch as one block, whose rows are (case, label).

The cases are stacked and read as one volume, so ids, regions and channels mean what they mean for
one pair. Each label's mask is then split by case, and each measurement is taken once.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fastseg import kernels
from fastseg.engine.evaluator import CaseEvaluator
from fastseg.engine.pair import AlignedPair, BoxContents
from fastseg.engine.partial_results import PartialResults
from fastseg.engine.results import PairResult
from fastseg.engine.scores import compute_pair_scores
from fastseg.measurements.contract import BlockData, Rows
from fastseg.measurements.reference_checksum import ReferenceChecksum
from fastseg.metrics.table import find_metric
from fastseg.parallel.resources import Resources
from fastseg.rle.box import Box
from fastseg.rle.masks import LabelKey, MaskTable
from fastseg.rle.runs import NO_RUNS, STORED_ZERO
from fastseg.settings.model import Settings
from fastseg.storage.records import PairScores
from fastseg.volumes.model import Volume


@dataclass(frozen=True)
class RowChecksums(ReferenceChecksum):
    """A checksum of each row's reference mask, in storage order."""

    def finalize_result(self, merged: np.ndarray, *_: Any) -> Any:
        return merged[:-1]


@dataclass(frozen=True)
class BatchScores:
    """The rows of consecutive cases on one grid. Case n has `offsets[n]:offsets[n + 1]`."""

    rows: PairScores
    offsets: np.ndarray
    voxel_mm3: float
    diagonal_mm: float
    storage_axes: tuple[int, ...]
    row_checksums: np.ndarray
    # For several cases: rows of (case, reference id, predicted id, voxel count), sorted by case,
    # and each side's label for an id.
    confusion: np.ndarray | None = None
    confusion_keys: list[dict[int, LabelKey]] = field(default_factory=list)

    @classmethod
    def from_result(cls, result: PairResult, failure: str = "") -> "BatchScores":
        rows, context = compute_pair_scores(result, failure), result.pair.context
        offsets = np.array([0, len(rows.labels)])
        checksums = np.asarray(result.tally[RowChecksums()])
        return cls(
            rows, offsets, context.voxel_mm3, context.diagonal_mm, context.grid.axes, checksums
        )

    @property
    def case_count(self) -> int:
        return len(self.offsets) - 1

    def select_case(self, index: int) -> PairScores:
        rows = self.rows
        if self.case_count == 1:
            return rows
        span = slice(*self.offsets[index : index + 2])
        return replace(
            rows,
            **{name: getattr(rows, name)[span] for name in _ROW_FIELDS},
            confusion=list(self._iterate_confusion(index)),
        )

    def get_reference_checksums(self, index: int) -> dict[LabelKey, int]:
        """Return the checksum of each reference label of a case. It depends on `storage_axes`."""
        span = slice(*self.offsets[index : index + 2])
        rows = zip(self.rows.labels[span], self.row_checksums[span].tolist(), strict=True)
        return {label: checksum for label, checksum in rows if checksum}

    def _iterate_confusion(self, index: int) -> Iterator[tuple[LabelKey, LabelKey, int]]:
        if self.confusion is not None:
            cells = self.confusion[slice(*self.confusion[:, 0].searchsorted([index, index + 1]))]
            reference_keys, prediction_keys = self.confusion_keys
            remainder = self.rows.voxel_count - int(cells[:, -1].sum())
            for _, reference_id, prediction_id, count in [(0, 0, 0, remainder), *cells.tolist()]:
                yield reference_keys[reference_id], prediction_keys[prediction_id], count


_ROW_FIELDS = ("labels", "names", "status", "counts", "values")


def supports_stacking(settings: Settings) -> bool:
    """Whether the masks of the rows are all that the metrics and the run's tables depend on."""
    if settings.ignore is not None or settings.lesions.instances or settings.binarize:
        return False
    if any(label.crop_to_reference for label in settings.labels or ()):
        return False
    return not any(
        metric.reads_probabilities or metric.is_lesion_wise or metric.pooled_function
        for metric in map(find_metric, settings.metrics)
    )


def score_stack(
    evaluator: CaseEvaluator, first: AlignedPair, stacks: list[Volume], resources: Resources
) -> BatchScores:
    """Score both sides' `stacks`, which have one plane per case, as the pair `first` is scored."""
    reference, prediction = (
        (replace(aligned, layer=replace(aligned.layer, volume=stack)),)
        for aligned, stack in zip(first.layers, stacks, strict=True)
    )
    # Which id is the background can only be checked case by case.
    settings = replace(first.settings, background=first.settings.background or 0)
    pair = replace(first, reference=reference, prediction=prediction, settings=settings)
    stack_box, context = Box.from_shape(stacks[0].grid.shape), pair.context
    case_count, box = stack_box.shape[0], context.volume_box
    contents = pair.read_box(stack_box, None, resources.memory, resources.threads)
    rows, masks = _split_by_case(pair, contents, case_count)
    block = BlockData(
        *(context, rows, box, masks, (None, None), NO_RUNS, box, masks, NO_RUNS, {}),
        *(resources.memory, resources.threads),
    )
    partials = [measurement.measure_block(block) for measurement in pair.measurements]
    stored_ids = contents.masks[0].sort_ids(), contents.masks[1].sort_ids()
    merged = PartialResults(box, 0.0, rows, partials, stored_ids, 0, contents.evidence)
    result = evaluator.finalize_results(pair, merged)
    scores = replace(
        BatchScores.from_result(result),
        offsets=rows.case_indices.searchsorted(np.arange(case_count + 1)),
    )
    if any(runs is None for runs in contents.id_runs):
        return scores
    confusion = kernels.batches.count_id_pairs_by_case(*contents.id_runs, box.voxel_count)
    keys = [
        {id or STORED_ZERO: pair.resolver.get_confusion_key(side, id) for id in ids.tolist()}
        | {0: settings.background_id or 0}
        for side, ids in enumerate(stored_ids)
    ]
    return replace(scores, confusion=confusion, confusion_keys=keys)


def _split_by_case(
    pair: AlignedPair, contents: BoxContents, case_count: int
) -> tuple[Rows, tuple[MaskTable, MaskTable]]:
    """Return the rows in order of case, then label, with their masks on a case's own grid."""
    labels = pair.resolver.order_keys({key for side in contents.masks for key in side.span_by_key})
    case_voxels = pair.context.volume_box.voxel_count
    sides = [
        kernels.batches.split_masks(*masks.select_rows(labels), case_voxels)
        for masks in contents.masks
    ]
    row_codes = np.union1d(sides[0][1], sides[1][1])
    if pair.settings.labels is not None:
        row_codes = np.arange(case_count * len(labels))
    tables = []
    for intervals, codes, spans in sides:
        tables.append(MaskTable(intervals, np.zeros((len(row_codes), 2), np.int64)))
        tables[-1].spans[row_codes.searchsorted(codes)] = spans
    case_indices, label_indices = np.divmod(row_codes, max(len(labels), 1))
    rows = Rows(case_indices, [labels[index] for index in label_indices.tolist()])
    return rows, (tables[0], tables[1])
