"""The distances of lesions that were matched across blocks, each within its bounding box."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fastseg.measurements.contract import MaskReader, MeasuredBlock
from fastseg.measurements.large_lesions import measure_large_lesion
from fastseg.measurements.lesion_blocks import BlockLesions
from fastseg.measurements.lesion_joining import JoinedLesions
from fastseg.measurements.lesion_surfaces import LesionGroup, LesionScorer, measure_group
from fastseg.measurements.memory_limit import BYTES_PER_MATCHED_RUN, get_case_limit, get_task_limit
from fastseg.measurements.restriction import restrict_to_each
from fastseg.parallel.resources import Resources
from fastseg.rle.box import Box
from fastseg.rle.masks import PREDICTION, REFERENCE, LabelKey
from fastseg.volumes.digests import compute_digest

_IGNORED_MARGIN = (2, 2, 2)  # voxels around a lesion in which ignored ones affect its surface
_BYTES_PER_PLANNED_LESION = 2000  # of the limit


class _Plan(NamedTuple):
    """Consecutive matched lesions. The seeds are as those of `LesionGroup`."""

    links: np.ndarray  # as in `LesionMatches`
    seeds: tuple[np.ndarray, np.ndarray]  # of each lesion, and of each link's predicted component
    link_offsets: np.ndarray  # of each lesion's links
    boxes: np.ndarray  # of each lesion with its predicted components


class MatchMeasurer:
    """`parts` are the partial results of `blocks`, from which `joined` was made."""

    def __init__(
        self,
        joined: JoinedLesions,
        blocks: Sequence[MeasuredBlock],
        parts: Sequence[BlockLesions],
        labels: list[LabelKey],
        reader: MaskReader,
        resources: Resources,
    ) -> None:
        self._joined, self._blocks, self._parts, self._labels = joined, blocks, parts, labels
        self._reader, self._resources = reader, resources
        self._cores = np.array([block.core for block in blocks])
        self._densities = np.divide(
            [part.run_count for part in parts], [block.core.voxel_count for block in blocks]
        )

    def measure_matches(self, scorer: LesionScorer) -> np.ndarray:
        """Return the scores of each matched lesion."""
        links = self._joined.matches.links
        starts = np.flatnonzero(np.diff(links[:, 0], prepend=-1))
        step = max(get_case_limit(self._resources) // _BYTES_PER_PLANNED_LESION, 1)
        parts = np.split(links, starts[step::step]) if len(links) else []
        scores = [self._measure_plan(self._plan_lesions(part), scorer) for part in parts]
        return np.concatenate([scorer.allocate_scores(0), *scores])

    def _plan_lesions(self, links: np.ndarray) -> _Plan:
        lesions, starts = np.unique(links[:, 0], return_index=True)
        components, linked = np.unique(links[:, 1], return_inverse=True)
        seeds, boxes = self._locate_lesions(REFERENCE, lesions)
        predicted_seeds, predicted = (
            x[linked] for x in self._locate_lesions(PREDICTION, components)
        )
        np.minimum(boxes[:, :3], np.minimum.reduceat(predicted[:, :3], starts), out=boxes[:, :3])
        np.maximum(boxes[:, 3:], np.maximum.reduceat(predicted[:, 3:], starts), out=boxes[:, 3:])
        return _Plan(links, (seeds, predicted_seeds), np.append(starts, len(links)), boxes)

    def _locate_lesions(self, side: int, lesions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the seeds and the bounding boxes of these ascending lesions."""
        seeds = np.empty((len(lesions), 4), np.int64)
        boxes = np.tile([*self._reader.context.grid.shape, 0, 0, 0], (len(lesions), 1))
        for _, indices, fragment_seeds, fragment_boxes in self._find_fragments(side, lesions):
            seeds[indices] = fragment_seeds
            np.minimum.at(boxes[:, :3], indices, fragment_boxes[:, :3])
            np.maximum.at(boxes[:, 3:], indices, fragment_boxes[:, 3:])
        return seeds, boxes

    def _find_fragments(
        self, side: int, lesions: np.ndarray
    ) -> Iterator[tuple[Box, np.ndarray, np.ndarray, np.ndarray]]:
        """Yield each core with fragments of `lesions`: their lesions' indices, seeds and boxes."""
        for number, block in enumerate(self._blocks):
            owners = self._joined.owners[number][side]
            indices = lesions.searchsorted(owners).clip(max=len(lesions) - 1)
            if (is_member := lesions[indices] == owners).any():
                fragments = self._parts[number].sides[side]
                rows = block.row_indices[fragments.rows[is_member]]
                voxels = self._joined.stack.locate_voxels(fragments.seed_positions[is_member])
                seeds = np.column_stack([rows, voxels])
                yield block.core, indices[is_member], seeds, fragments.boxes[is_member]

    def _measure_plan(self, plan: _Plan, scorer: LesionScorer) -> np.ndarray:
        """The plan assumes that each block's runs are spread evenly, so a task may still fail."""
        resources, members = self._resources, np.arange(len(plan.boxes))
        scores = scorer.allocate_scores(len(members))
        pending = list(
            _group_boxes(plan.boxes, members, self._cores, self._densities, resources.memory)
        )
        while pending:
            groups = [self._make_group(plan, members) for members in pending]
            readers = restrict_to_each(self._reader, [group.box for group in groups])
            keys = [
                (x.box, x.labels, compute_digest(*(y.tobytes() for y in (*x.seeds, *x.owners))))
                for x in groups
            ]
            tasks = list(zip(readers, groups, strict=True))
            results = resources.map_resumably(
                partial(measure_group, scorer, get_task_limit(resources)), tasks, keys
            )
            finished, pending = zip(pending, results, strict=True), []
            for members, result in finished:
                if result is not None:
                    scores[members] = result
                elif len(members) > 1:
                    pending += _bisect_members(plan.boxes, members)
                else:
                    scores[members] = self._measure_large_lesion(plan, members[0], scorer)
        return scores

    def _make_group(self, plan: _Plan, members: np.ndarray) -> LesionGroup:
        starts, counts = plan.link_offsets[members], np.diff(plan.link_offsets)[members]
        linked = np.arange(counts.sum()) + np.repeat(starts + counts - counts.cumsum(), counts)
        seeds, owners = (plan.seeds[0][members], plan.seeds[1][linked]), np.arange(len(members))
        rows = np.unique(seeds[REFERENCE][:, 0])
        for table in seeds:
            table[:, 0] = rows.searchsorted(table[:, 0])
        box = Box.enclose_boxes(plan.boxes[members]).add_margin(_IGNORED_MARGIN)
        return LesionGroup(
            box.intersect(self._reader.context.volume_box),
            [self._labels[row] for row in rows.tolist()],
            seeds,
            (owners, owners.repeat(counts)),
        )

    def _measure_large_lesion(self, plan: _Plan, member: int, scorer: LesionScorer) -> np.ndarray:
        links = plan.links[slice(*plan.link_offsets[member : member + 2])]
        seeds_by_core: dict[Box, list[np.ndarray]] = {}
        for side, lesions in enumerate((links[:1, 0], links[:, 1])):
            for core, _, seeds, _ in self._find_fragments(side, lesions):
                seeds_by_core.setdefault(core, [seeds[:0], seeds[:0]])[side] = seeds * [0, 1, 1, 1]
        labels = [self._labels[plan.seeds[REFERENCE][member, 0]]]
        parts = [
            LesionGroup(core, labels, seeds, [np.zeros(len(x), np.int64) for x in seeds])
            for core, seeds in seeds_by_core.items()
        ]
        resources = self._resources.add_checkpoint_prefix(labels, links[0].tolist())
        box = Box.enclose_boxes(plan.boxes[member])
        return measure_large_lesion(parts, box, scorer, self._reader, resources)


def _group_boxes(
    boxes: np.ndarray,
    members: np.ndarray,
    cores: np.ndarray,
    densities: np.ndarray,
    memory_bytes: int,
) -> Iterator[np.ndarray]:
    """Bisect `members` until each group's box fits in memory.

    `densities` are the runs per voxel of the blocks `cores`.
    """
    box = Box.enclose_boxes(boxes[members])
    shared = (np.minimum(cores[:, 1], box.high) - np.maximum(cores[:, 0], box.low)).clip(0).prod(1)
    cores, densities, shared = cores[shared > 0], densities[shared > 0], shared[shared > 0]
    byte_count = float(shared @ densities) * BYTES_PER_MATCHED_RUN
    is_block_sized = box.voxel_count <= (cores[:, 1] - cores[:, 0]).prod(axis=1).max()
    if len(members) == 1 or (byte_count <= memory_bytes and is_block_sized):
        yield members
        return
    for half in _bisect_members(boxes, members):
        yield from _group_boxes(boxes, half, cores, densities, memory_bytes)


def _bisect_members(boxes: np.ndarray, members: np.ndarray) -> list[np.ndarray]:
    """A split by one of the six faces also separates the few large boxes from the small ones."""
    faces = boxes[members]
    order = faces[:, np.ptp(faces, axis=0).argmax()].argsort(kind="stable")
    return np.array_split(members[order], 2)
