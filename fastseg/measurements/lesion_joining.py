"""Joins the blocks' fragments into lesions, and matches those.

Only a few numbers for each fragment stay in memory. The blocks' results are read one at a time, and
their border runs and intersections are processed in ranges.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fastseg.kernels.columns import LABEL, START
from fastseg.measurements.components import Components, StackedGrid
from fastseg.measurements.contract import CaseContext, MeasuredBlock
from fastseg.measurements.lesion_blocks import BlockLesions
from fastseg.measurements.lesion_fragments import list_intersections, merge_intersections
from fastseg.measurements.lesion_matching import LesionMatches, match_intersections, select_eligible
from fastseg.measurements.memory_limit import check_memory, get_case_limit
from fastseg.parallel.resources import Resources
from fastseg.rle.masks import PREDICTION, REFERENCE
from fastseg.rle.runs import NO_RUNS, to_runs, unite_intervals
from fastseg.spools import SpooledList

BYTES_PER_FRAGMENT = 70  # at the peak of joining and matching, like the next
_BYTES_PER_LINK = 80
_BYTES_PER_RANGE_ROW = 1000  # of the limit, for each border run or intersection in one range
_SAMPLE_STEP = 64
_SIDE = LABEL + 1  # the last column of a table of border runs


class JoinedLesions(NamedTuple):
    matches: LesionMatches
    undilated: Components  # the reference's; as in `matches` unless the blocks have a third side
    stack: StackedGrid
    owners: Sequence[list[np.ndarray]]  # for each block and side, the lesion of each fragment


class FragmentJoiner:
    """Each side's fragments are numbered through all blocks, whose partial results are `parts`."""

    def __init__(
        self,
        blocks: Sequence[MeasuredBlock],
        parts: Sequence[BlockLesions],
        row_count: int,
        context: CaseContext,
        resources: Resources,
    ) -> None:
        self._parts, self._context, self._resources = parts, context, resources
        self._rules = context.lesion_rules
        self._stack = StackedGrid(context.grid.shape, row_count, self._rules.dilation + 1)
        self._range_length = max(get_case_limit(resources) // _BYTES_PER_RANGE_ROW, _SAMPLE_STEP)
        self._has_ids = [fragments.instance_ids is not None for fragments in parts[0].sides]
        self._offsets = [np.zeros(len(self._has_ids), np.int64)]  # of each block's fragments
        # What identifies and orders a fragment's lesion: its id, or its first position.
        self._keys = [SpooledList[np.ndarray]() for _ in self._has_ids]
        self._borders = SpooledList[np.ndarray]()
        for block, part in zip(blocks, parts, strict=True):
            self._add_block(part, block.row_indices * self._stack.row_size)

    def _add_block(self, part: BlockLesions, row_origins: np.ndarray) -> None:
        offsets, borders = self._offsets[-1], []
        for side, fragments in enumerate(part.sides):
            origins, ids = row_origins[fragments.rows], fragments.instance_ids
            self._keys[side].append(origins + fragments.first_positions if ids is None else ids)
            intervals, indices = np.hsplit(fragments.border_claims, [LABEL])
            labels = indices + offsets[side], np.full_like(indices, side)
            borders.append(np.hstack([intervals + origins[indices], *labels]))
        self._offsets.append(np.add(offsets, [len(fragments.rows) for fragments in part.sides]))
        self._borders.append(np.concatenate(borders))
        self._check_memory(0)

    def _check_memory(self, link_count: int) -> None:
        required_bytes = self._offsets[-1].sum() * BYTES_PER_FRAGMENT + link_count * _BYTES_PER_LINK
        check_memory(required_bytes, "the lesions of one label", self._context, self._resources)

    def join_lesions(self) -> JoinedLesions:
        edges, claimed = self._connect_borders()
        sides, lesions = zip(*map(self._group_fragments, range(len(edges)), edges), strict=True)
        claimed = SpooledList(_renumber_pairs(table, lesions) for table in claimed)
        owners = SpooledList(
            [indices[start:stop] for indices, start, stop in zip(lesions, *span, strict=True)]
            for span in pairwise(self._offsets)
        )
        del edges, lesions
        self._resources.release_freed_memory()
        intersections = SpooledList[np.ndarray]()
        for part, indices in zip(self._parts, owners, strict=True):
            intersections.append(_renumber_pairs(part.intersections, indices))
            if self._rules.matching == "dilation":
                claimed.append(_renumber_pairs(part.claimed, indices))
        links = shared = self._merge_links(intersections, sides)
        if self._rules.matching == "dilation":
            links = self._merge_links(claimed, sides)
        reference, prediction = sides[REFERENCE], sides[PREDICTION]
        matches = match_intersections(reference, prediction, shared, links, self._context)
        return JoinedLesions(matches, sides[-1 if len(sides) > 2 else 0], self._stack, owners)

    def _connect_borders(self) -> tuple[list[list[np.ndarray]], Sequence[np.ndarray]]:
        """Return each side's edges between fragments, and the claims that cross a block's face."""
        stack, claimed = self._stack, SpooledList[np.ndarray]()
        edges: list[list[np.ndarray]] = [[] for _ in self._has_ids]

        def get_planes(runs: np.ndarray) -> np.ndarray:
            return runs[:, START] // (stack.shape[1] * stack.shape[2])

        for border in _iterate_ranges(self._borders, get_planes, self._range_length, overlap=1):
            sides = [border[border[:, _SIDE] == side, :_SIDE] for side in range(len(edges))]
            for side, runs in enumerate(sides):
                if self._has_ids[side]:
                    sides[side] = runs[runs[:, START].argsort()]
                else:
                    sides[side], side_edges = _connect_runs(runs, stack, self._rules.connectivity)
                    edges[side].append(side_edges)
            if self._rules.matching == "dilation":
                claimed.append(list_intersections(sides[0], sides[1], stack.row_size))
        return edges, claimed

    def _group_fragments(self, side: int, edges: list[np.ndarray]) -> tuple[Components, np.ndarray]:
        """Return the side's lesions, without runs, and the lesion of each fragment."""
        keys, has_ids = np.concatenate(list(self._keys[side])), self._has_ids[side]
        if any(table.size for table in edges):
            keys = _spread_least_keys(keys, np.hstack(edges))
        keys, lesions = np.unique(keys, return_inverse=True)
        lesions = lesions.astype(np.int32)
        voxel_counts, position_sums = np.zeros_like(keys), np.zeros((len(keys), 3))
        for part, (start, stop) in zip(self._parts, pairwise(self._offsets), strict=True):
            indices = lesions[start[side] : stop[side]]
            np.add.at(voxel_counts, indices, part.sides[side].voxel_counts)
            np.add.at(position_sums, indices, part.sides[side].position_sums)
        rows = np.zeros(len(keys), np.int64) if has_ids else keys // self._stack.row_size
        arguments = NO_RUNS, rows, voxel_counts, position_sums, keys if has_ids else None
        return self._stack.build_components(*arguments), lesions

    def _merge_links(self, tables: Sequence[np.ndarray], sides: Sequence[Components]) -> np.ndarray:
        """Return the intersections that may be matches, as `match_intersections` takes them."""
        (reference, prediction, *_), merged = sides, []
        for table in _iterate_ranges(tables, lambda table: table[:, 0], self._range_length):
            table = merge_intersections(table)
            merged.append(select_eligible(reference, prediction, table, self._rules))
            self._check_memory(sum(map(len, merged)))
        table = np.concatenate(merged)
        del merged
        self._resources.release_freed_memory()
        # In the order of first contact, which breaks ties as it does without blocks.
        return table[:, :-1].take(np.lexsort([table[:, -1], reference.rows[table[:, 0]]]), axis=0)


def _renumber_pairs(table: np.ndarray, lesions: Sequence[np.ndarray]) -> np.ndarray:
    """Replace the fragments in a table of `list_intersections` by their lesions."""
    return np.column_stack([lesions[0][table[:, 0]], lesions[1][table[:, 1]], table[:, 2:]])


def _iterate_ranges(
    tables: Sequence[np.ndarray],
    get_keys: Callable[[np.ndarray], np.ndarray],
    length: int,
    overlap: int = 0,
) -> Iterator[np.ndarray]:
    """Yield about `length` rows at a time: those of a range of keys, and of `overlap` more keys."""
    sample = np.sort(np.concatenate([get_keys(table[::_SAMPLE_STEP]) for table in tables]))
    bounds = np.unique(sample[:: length // _SAMPLE_STEP])[1:].tolist()
    for low, high in pairwise([-1, *bounds, 1 << 62]):
        yield np.concatenate(
            [x[(get_keys(x) >= low) & (get_keys(x) < high + overlap)] for x in tables]
        )


def _connect_runs(
    runs: np.ndarray, stack: StackedGrid, connectivity: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return their union, labeled with fragments, and (2, n) edges between fragments that touch."""
    united, fragments = to_runs(unite_intervals([runs])), runs[:, LABEL]
    fragment_by_group = np.empty(stack.number_components(united, connectivity), np.int64)
    groups = united[united[:, START].searchsorted(runs[:, START], "right") - 1, LABEL]
    fragment_by_group[groups] = fragments
    united[:, LABEL], targets = fragment_by_group[united[:, LABEL]], fragment_by_group[groups]
    codes = np.unique((fragments << 31 | targets)[fragments != targets])
    return united, np.array(np.divmod(codes, 1 << 31), np.int32)


def _spread_least_keys(keys: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return for each node the least key of its connected component."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(edges.shape[1], bool), tuple(edges)), shape=(len(keys), len(keys)))
    count, groups = connected_components(graph, directed=False)
    least_keys = np.full(count, keys.max())
    np.minimum.at(least_keys, groups, keys)
    return least_keys[groups]
