"""A pair's masks and the distance of each surface voxel, for pictures and exported volumes."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from fastseg import kernels
from fastseg.engine.queries import MISSING_PREDICTION, evaluate_pair
from fastseg.kernels import columns
from fastseg.measurements.boxes import BoundingBoxes
from fastseg.measurements.contract import CaseContext
from fastseg.measurements.counts import OverlapCounts
from fastseg.metrics.table import find_metric
from fastseg.rle.box import Box
from fastseg.rle.masks import LabelKey, LabelMasks
from fastseg.settings.model import Settings
from fastseg.volumes.model import Source, normalize_name

_BOX_MARGIN = (3, 3, 3)  # keeps every surface point away from the cut faces of the box


@dataclass(frozen=True)
class PairMasks:
    """The masks of some labels within `box`, without the ignored voxels.

    A `label` argument is any spelling of a label; a label that neither side holds is empty.
    """

    context: CaseContext
    box: Box
    sides: tuple[LabelMasks, LabelMasks]
    ignored: np.ndarray
    keys: dict[str, LabelKey]  # by normalized spelling
    counts: dict[LabelKey, list[int]]  # tp, fp, fn

    def get_counts(self, label: LabelKey) -> list[int]:
        return self.counts.get(self._get_key(label), [0, 0, 0])

    def get_mask(self, side: int, label: LabelKey) -> np.ndarray:
        return self.sides[side].get_mask(self._get_key(label))

    def measure_distances(self, side: int, label: LabelKey) -> tuple[np.ndarray, np.ndarray]:
        """Return (n, 3) grid indices of one side's surface voxels, and their distances in mm.

        Points at distance 0 are omitted. A point at a voxel corner is assigned to each voxel of the
        mask that touches it, so indices repeat. The largest distance is the directed HD.
        """
        grid = self.context.surface_grid
        mask, other_mask = self.get_mask(side, label), self.get_mask(1 - side, label)
        if grid is None or not len(mask):
            return np.empty((0, 3), np.int64), np.empty(0)
        block = grid.describe_block(self.box, self.ignored)
        point_words, patterns, _ = kernels.distances.list_surface(
            mask, other_mask, *block, grid.get_point_bounds(self.box), grid.pattern_weights
        )
        squared = np.full(len(patterns), np.inf)
        if len(other_mask):
            kernels.distances.approach_surface(
                other_mask, *block, point_words, grid.spacing, np.inf, squared
            )
        points = _unpack_points(point_words)
        distances = np.sqrt(squared[: len(points)])
        if grid.point_kind != columns.CORNERS:
            return points, distances
        voxels, values = [], []
        for offset in itertools.product(range(grid.ndim - 1), (0, 1), (0, 1)):
            is_inside = self._compute_membership(points - offset, mask)
            voxels.append(points[is_inside] - offset)
            values.append(distances[is_inside])
        return np.concatenate(voxels), np.concatenate(values)

    def _get_key(self, label: LabelKey) -> LabelKey:
        return self.keys.get(normalize_name(str(label)), label)

    def _compute_membership(self, voxels: np.ndarray, mask: np.ndarray) -> np.ndarray:
        local = voxels - self.box.low
        flat_indices = np.ravel_multi_index(tuple(local.T), self.box.shape, mode="clip")
        is_in_box = ((local >= 0) & (local < self.box.shape)).all(axis=1)
        return is_in_box & (mask.ravel().searchsorted(flat_indices, "right") % 2 == 1)


def read_pair_masks(
    reference: Source, prediction: Source | None, settings: Settings, labels: Collection[LabelKey]
) -> PairMasks:
    """Read `labels` as `settings` scored them. A `prediction` of None is empty."""
    # One metric of each kind keeps the interpretation of channels that the scores had, and nsd@0
    # provides the surface grid without a search.
    kinds = {find_metric(name).reads_probabilities for name in settings.metrics}
    metrics = [name for kind in kinds for name in (["soft_dice"] if kind else ["dice", "nsd@0"])]
    metrics += [name for name in settings.metrics if find_metric(name).reads_detection_map][:1]
    settings = replace(settings, metrics=tuple(metrics))
    prediction = MISSING_PREDICTION if prediction is None else prediction
    result = evaluate_pair(reference, prediction, settings, BoundingBoxes())
    context, spellings = result.pair.context, {normalize_name(str(label)) for label in labels}
    keys = {normalize_name(str(key)): key for key in result.rows.labels}
    is_selected = [normalize_name(str(key)) in spellings for key in result.rows.labels]
    boxes = result.tally[BoundingBoxes()][:, np.array(is_selected, bool)].reshape(-1, 6)
    box = Box.enclose_boxes(boxes[boxes.any(axis=1)]) if boxes.any() else Box.from_shape((1, 1, 1))
    box = box.add_margin(_BOX_MARGIN).intersect(context.volume_box)
    counts = dict(zip(result.rows.labels, result.tally[OverlapCounts()].tolist(), strict=True))
    return PairMasks(context, box, *result.pair.read_masks(box), keys, counts)


def _unpack_points(point_words: np.ndarray) -> np.ndarray:
    """Convert rows of 64 packed points to (n, 3) indices, in the order of their distances."""
    words = point_words[:, columns.POINT_BITS].astype("<i8")
    bits = np.unpackbits(words.view(np.uint8), bitorder="little").reshape(-1, 64)
    word_indices, bit_indices = np.nonzero(bits)
    points = point_words[:, [columns.POINT_Z, columns.POINT_Y, columns.POINT_WORD]][word_indices]
    points[:, 2] = 64 * points[:, 2] + bit_indices
    return points
