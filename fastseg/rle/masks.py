"""One side's masks within a box, each as sorted intervals of flat voxel indices."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, compress, pairwise
from typing import NamedTuple

import numpy as np

from fastseg import kernels
from fastseg.kernels.columns import LABEL
from fastseg.rle.box import Box
from fastseg.rle.runs import (
    NO_INTERVALS,
    STORED_ZERO,
    MemoryBudgetError,
    translate_spans,
    unite_intervals,
)

LabelKey = int | str  # an output label's id or name
KeyResolver = Callable[[int], Sequence[LabelKey]]  # the output labels to which an id belongs
REFERENCE, PREDICTION = 0, 1  # indices of the two sides
_MIN_FILTERED_KEYS = 32
_NO_IDS = np.empty(0, np.int64)
_BYTES_PER_ID = 400  # of the Python objects that index its mask


class MaskTable(NamedTuple):
    """One mask per row, as kernels take them. A row's mask is a span of `intervals`."""

    intervals: np.ndarray
    spans: np.ndarray  # (rows, 2)

    def get_mask(self, row: int) -> np.ndarray:
        return self.intervals[self.spans[row, 0] : self.spans[row, 1]]

    def count_intervals(self) -> np.ndarray:
        return self.spans[:, 1] - self.spans[:, 0]

    def list_masks(self) -> list[np.ndarray]:
        return [self.intervals[start:stop] for start, stop in self.spans.tolist()]

    @classmethod
    def from_masks(cls, masks: Sequence[np.ndarray]) -> "MaskTable":
        offsets = np.cumsum([0, *map(len, masks)])
        intervals = np.concatenate([NO_INTERVALS, *(mask[:, :LABEL] for mask in masks)])
        return cls(intervals, np.stack([offsets[:-1], offsets[1:]], axis=1))

    def move_masks(self, source: Box, target: Box) -> "MaskTable":
        if source == target:
            return self
        offset = source.get_offset_in(target)
        return MaskTable(*translate_spans(*self, source.shape, offset, target.shape, 2))


class LabelMasks(NamedTuple):
    """Masks by output label."""

    intervals: np.ndarray
    span_by_key: dict[LabelKey, tuple[int, int]]  # only of masks that are not empty
    ids: Sequence[np.ndarray]  # every id that each layer stores, scored or not

    @classmethod
    def from_runs(
        cls, layers: Sequence[tuple[np.ndarray, KeyResolver]], memory_bytes: float = math.inf
    ) -> "LabelMasks":
        """Group each layer's runs by label. A label with several ids or layers is their union."""
        arrays, interval_count, stored_ids = [], 0, [_NO_IDS]
        span_by_key: dict[LabelKey, tuple[int, int]] = {}
        further_spans: dict[LabelKey, list[tuple[int, int]]] = defaultdict(list)
        for runs, resolve_keys in layers:
            arrays.append(np.empty((len(runs), 2), np.int64))
            ids, offsets = kernels.runs.group_by_label(runs, arrays[-1])
            if (memory_bytes := memory_bytes - len(ids) * _BYTES_PER_ID) < 0:
                raise MemoryBudgetError
            stored_ids.append(ids * (ids != STORED_ZERO))
            spans = pairwise((offsets + interval_count).tolist())
            for id, span in zip(stored_ids[-1].tolist(), spans, strict=True):
                for key in resolve_keys(id):
                    if span_by_key.setdefault(key, span) is not span:
                        further_spans[key].append(span)
            interval_count += len(runs)
        arrays = [_concatenate_intervals(arrays)]
        for key, others in further_spans.items():
            masks = [arrays[0][start:stop] for start, stop in (span_by_key[key], *others)]
            arrays.append(unite_intervals(masks))
            span_by_key[key] = interval_count, interval_count + len(arrays[-1])
            interval_count += len(arrays[-1])
        return cls(_concatenate_intervals(arrays), span_by_key, stored_ids)

    def get_mask(self, key: LabelKey) -> np.ndarray:
        return self.intervals[slice(*self.span_by_key.get(key, (0, 0)))]

    def sort_ids(self) -> np.ndarray:
        return unite_ids(self.ids)

    def list_keys_near(self, region: Box, box: Box) -> Iterable[LabelKey]:
        """Return at least the keys with a voxel in `region`. The masks are on the grid of `box`."""
        if len(self.span_by_key) < _MIN_FILTERED_KEYS or region.intersect(box) == box:
            return self.span_by_key
        spans = np.fromiter(chain.from_iterable(self.span_by_key.values()), np.int64).reshape(-1, 2)
        bounds = kernels.runs.compute_bounding_boxes(self.intervals, spans, box.shape, box.low)
        is_near = ((bounds[:, :3] < region.high) & (bounds[:, 3:] > region.low)).all(axis=1)
        return compress(self.span_by_key, is_near.tolist())

    def select_rows(self, keys: Sequence[LabelKey]) -> MaskTable:
        spans = [self.span_by_key.get(key, (0, 0)) for key in keys]
        return MaskTable(self.intervals, np.array(spans, np.int64).reshape(-1, 2))


def unite_ids(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Return the distinct ids, ascending. `np.unique` would hash them, which is far slower."""
    ids = np.sort(np.concatenate(arrays))
    is_first = np.ones(len(ids), bool)
    is_first[1:] = ids[1:] != ids[:-1]
    return ids[is_first]


def _concatenate_intervals(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate([NO_INTERVALS, *arrays])
