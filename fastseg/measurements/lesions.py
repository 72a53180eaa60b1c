"""Finds each row's lesions, matches them and scores each match."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastseg.measurements.components import Components, StackedGrid
from fastseg.measurements.contract import (
    BlockData,
    CaseContext,
    MaskReader,
    MeasuredBlock,
    Measurement,
    Rows,
    list_labels,
)
from fastseg.measurements.joined_masks import JoinedMasks
from fastseg.measurements.lesion_blocks import (
    collect_lesion_masks,
    describe_block,
    remove_dilation,
)
from fastseg.measurements.lesion_distances import MatchMeasurer
from fastseg.measurements.lesion_joining import BYTES_PER_FRAGMENT, FragmentJoiner
from fastseg.measurements.lesion_matching import (
    LesionMatches,
    find_lesions,
    is_small,
    match_lesions,
)
from fastseg.measurements.lesion_surfaces import LesionScorer
from fastseg.measurements.memory_limit import SpooledPartial
from fastseg.parallel.resources import Resources
from fastseg.parallel.threads import map_in_threads
from fastseg.rle.masks import PREDICTION, REFERENCE, MaskTable
from fastseg.spools import LazyList, SpooledList

_MIN_THREADED_RUNS = 5000
_STATUSES = np.array(["missed", "matched", "spurious"], object)


class MatchedLesions(NamedTuple):
    matches: LesionMatches
    undilated: Components  # the reference's, if requested
    distance_scores: np.ndarray | None  # of the matched lesions, as `LesionScorer` returns them


class LesionResults(NamedTuple):
    matches: LesionMatches
    hd95: np.ndarray  # of the scored lesions, then of the false positives
    # By row: the counts `tp`, `fp` and `fn`; the sums of `dice`, `iou` and `hd95`; `fp_voxels` and
    # `fn_voxels`; and, if requested, `count_error` and each `nsd@TOLERANCE`.
    sums: dict[str, np.ndarray]

    def iterate_tables(
        self, rows: Rows, context: CaseContext, max_length: int
    ) -> Iterator[dict[str, list[Any]]]:
        """Yield the rows of `build_table` in parts of at most `max_length` lesions."""
        matches, scored_count = self.matches, len(self.matches.scored_indices)
        row_indices = np.append(
            matches.reference.rows[matches.scored_indices],
            matches.prediction.rows[matches.false_positive_indices],
        )
        order = row_indices.argsort(kind="stable")
        for start in range(0, max(len(order), 1), max_length):
            indices = np.sort(order[start : start + max_length])
            scored, others = np.split(indices, [indices.searchsorted(scored_count)])
            part = self._replace(
                matches=matches.select_lesions(scored, others - scored_count),
                hd95=self.hd95[indices],
            )
            yield part.build_table(rows, context)

    def build_table(self, rows: Rows, context: CaseContext) -> dict[str, list[Any]]:
        """Return the columns of lesions.csv."""
        matches = self.matches
        reference, prediction = matches.reference, matches.prediction
        scored, false_positives = matches.scored_indices, matches.false_positive_indices

        def join_sides(reference_values: np.ndarray, prediction_values: np.ndarray) -> np.ndarray:
            return np.concatenate([reference_values[scored], prediction_values[false_positives]])

        linked_ids = np.full(len(scored), "", object)
        lesions, components = scored.searchsorted(matches.links[:, 0]), matches.links[:, 1]
        pairs = zip(lesions.tolist(), prediction.ids[components].tolist(), strict=True)
        for lesion, group in itertools.groupby(pairs, key=lambda pair: pair[0]):
            linked_ids[lesion] = " ".join([str(id) for _, id in group])
        zeros, row_indices = (
            np.zeros_like(false_positives),
            join_sides(reference.rows, prediction.rows),
        )
        predicted_counts = matches.predicted_counts.astype(np.int64)
        columns = {
            "label": np.array(rows.labels, object)[row_indices],
            "lesion": join_sides(reference.ids, prediction.ids),
            "status": _STATUSES[np.hstack([matches.is_matched, zeros + 2])],
            "match": np.hstack([linked_ids, np.full(len(zeros), "", object)]),
            "reference_voxels": np.hstack([reference.voxel_counts[scored], zeros]),
            "prediction_voxels": np.hstack(
                [predicted_counts, prediction.voxel_counts[false_positives]]
            ),
            "volume_mm3": join_sides(reference.voxel_counts, prediction.voxel_counts)
            * context.voxel_mm3,
            **_locate_centers(join_sides(reference.centers, prediction.centers), context),
            "dice": np.hstack([matches.dice, zeros]),
            "iou": np.hstack([matches.iou, zeros]),
            "hd95": self.hd95,
        }
        order = row_indices.argsort(kind="stable")
        return {name: column[order].tolist() for name, column in columns.items()}


@dataclass(frozen=True)
class Lesions(Measurement[Any, LesionResults]):
    with_distances: bool = field(default=False, compare=False)
    with_count_error: bool = field(default=False, compare=False)
    tolerances_mm: tuple[float, ...] = field(default=(), compare=False)  # of NSD

    @property
    def requires_surface_grid(self) -> bool:
        return self.with_distances

    @property
    def depends_on_convention(self) -> bool:
        return self.with_distances

    def combine_with(self, other: "Lesions") -> "Lesions":
        return Lesions(
            self.with_distances or other.with_distances,
            self.with_count_error or other.with_count_error,
            tuple(sorted({*self.tolerances_mm, *other.tolerances_mm})),
        )

    def measure_block(self, block: BlockData) -> Any:
        masks, context = collect_lesion_masks(block), block.context
        if block.core == context.volume_box:
            return masks
        with_undilated = self.with_count_error and context.lesion_rules.dilation > 0
        return describe_block(masks, context, block.core, with_undilated)

    def retain_partial(self, partial: Any, spool: SpooledList[Any]) -> Any:
        if isinstance(partial, JoinedMasks):
            return partial
        spool.append(partial)
        fragment_count = sum(len(fragments.rows) for fragments in partial.sides)
        return SpooledPartial(len(spool) - 1, fragment_count * BYTES_PER_FRAGMENT)

    def refine_partials(
        self, blocks: list[MeasuredBlock], reader: MaskReader, resources: Resources
    ) -> list[MeasuredBlock]:
        if isinstance(blocks[0].partial, JoinedMasks):
            return blocks
        assert resources.spool is not None
        parts = LazyList(resources.spool.__getitem__, [block.partial.number for block in blocks])
        labels, context, scores = list_labels(blocks), reader.context, None
        joined = FragmentJoiner(blocks, parts, len(labels), context, resources).join_lesions()
        if self.with_distances:
            measurer = MatchMeasurer(joined, blocks, parts, labels, reader, resources)
            scores = measurer.measure_matches(LesionScorer(context, self.tolerances_mm))
        matched = MatchedLesions(joined.matches, joined.undilated, scores)
        return [blocks[0]._replace(partial=matched)]

    def merge_partials(self, blocks: Sequence[MeasuredBlock], row_count: int) -> Any:
        return blocks[0].partial

    def finalize_result(
        self,
        merged: JoinedMasks | MatchedLesions,
        rows: Rows,
        context: CaseContext,
        resources: Resources,
    ) -> LesionResults:
        if isinstance(merged, JoinedMasks):
            merged = self._match_masks(merged, context, resources)
        (matches, undilated, scores), row_count = merged, len(rows.labels)
        hd95 = np.full(len(matches.scored_indices) + len(matches.false_positive_indices), np.nan)
        if scores is not None:
            hd95[:] = context.miss_mm
            hd95[np.flatnonzero(matches.is_matched)] = scores[:, 0]
        sums = _sum_by_row(matches, hd95, row_count)
        if scores is not None:
            matched_rows = matches.reference.rows[matches.scored_indices[matches.is_matched]]
            for tolerance_mm, values in zip(self.tolerances_mm, scores.T[1:], strict=True):
                sums[f"nsd@{tolerance_mm}"] = np.bincount(matched_rows, values, row_count)
        if self.with_count_error:
            reference_counts, prediction_counts = (
                np.bincount(side.rows, ~is_small(side, context), row_count)
                for side in (undilated, matches.prediction)
            )
            sums["count_error"] = np.abs(reference_counts - prediction_counts)
        return LesionResults(matches, hd95, sums)

    def _match_masks(
        self, masks: JoinedMasks, context: CaseContext, resources: Resources
    ) -> MatchedLesions:
        rules, row_count = context.lesion_rules, len(masks.reference)
        stack = StackedGrid(context.grid.shape, row_count, rules.dilation + 1)
        is_large = sum(map(len, masks.reference + masks.prediction)) > _MIN_THREADED_RUNS
        thread_count = resources.threads if is_large else 1
        (reference, claims), (prediction, _) = map_in_threads(
            partial(find_lesions, masks, stack, rules), (REFERENCE, PREDICTION), thread_count
        )
        matches, scores = match_lesions(reference, claims, prediction, context), None
        if self.with_distances:
            scorer = LesionScorer(context, self.tolerances_mm)
            scores = scorer.score_masks(
                _gather_matches(matches), stack, masks.ignored, thread_count
            )
        if self.with_count_error and rules.dilation:  # such a lesion may have several components
            reference = find_lesions(masks, stack, remove_dilation(rules), REFERENCE)[0]
        return MatchedLesions(matches, reference, scores)


def _gather_matches(matches: LesionMatches) -> list[MaskTable]:
    """Return each matched lesion's mask, and the union of its predicted components."""
    owners = matches.scored_indices[matches.is_matched]
    return [
        matches.reference.gather_masks(np.stack([owners, owners], axis=1), owners),
        matches.prediction.gather_masks(matches.links, owners),
    ]


def _sum_by_row(matches: LesionMatches, hd95: np.ndarray, row_count: int) -> dict[str, np.ndarray]:
    rows = matches.reference.rows[matches.scored_indices]
    false_rows = matches.prediction.rows[matches.false_positive_indices]
    is_matched = matches.is_matched
    columns = {"tp": is_matched, "fn": ~is_matched, "dice": matches.dice, "iou": matches.iou}
    sums = {name: np.bincount(rows, values, row_count) for name, values in columns.items()}
    sums["fp"] = np.bincount(false_rows, minlength=row_count)
    missed_sizes = matches.reference.voxel_counts[matches.scored_indices] * ~is_matched
    false_sizes = matches.prediction.voxel_counts[matches.false_positive_indices]
    sums["fn_voxels"] = np.bincount(rows, missed_sizes, row_count)
    sums["fp_voxels"] = np.bincount(false_rows, false_sizes, row_count)
    distances = np.bincount(np.concatenate([rows, false_rows]), hd95, row_count)
    # Without any match the distance is infinite, as it is for a missed label.
    sums["hd95"] = np.where((sums["tp"] == 0) & (distances > 0), np.inf, distances)
    return sums


def _locate_centers(centers: np.ndarray, context: CaseContext) -> dict[str, Any]:
    """Return centers as indices of the reference's array, and in RAS mm where that is known."""
    grid = context.grid
    indices, positions = np.full((2, 3, len(centers)), np.nan)
    indices[: grid.ndim] = (centers - context.reference_box.low).T[list(grid.axes)]
    if grid.affine is not None:
        # The rounding of a matrix product would depend on the number of lesions.
        positions = sum(grid.affine[:3, [axis]] * centers[:, axis] for axis in range(3))
        positions = positions + grid.affine[:3, 3:]
    return dict(zip(("i", "j", "k", "x_mm", "y_mm", "z_mm"), (*indices, *positions), strict=True))
