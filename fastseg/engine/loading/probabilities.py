"""Probabilities that are judged channel by channel: thresholded masks, and streamed sums.

The reference's runs are converted to the probabilities' grid, since runs are far cheaper to
reorient than voxels.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from fastseg import kernels
from fastseg.engine.loading.channels import (
    TILE_VOXELS,
    ChannelAccumulator,
    ChannelEvidence,
    get_float_dtype,
    is_device_volume,
    iterate_tiles,
)
from fastseg.engine.loading.layers import AlignedLayer
from fastseg.engine.loading.scanning import scan_buffers
from fastseg.engine.loading.tensors import compute_device_evidence, iterate_device_masks
from fastseg.kernels.columns import START, STOP
from fastseg.measurements.contract import Measurement, ProbabilityMeasurement
from fastseg.measurements.probability_sums import check_probabilities
from fastseg.rle.box import Box
from fastseg.rle.masks import LabelKey, LabelMasks
from fastseg.rle.runs import (
    BYTES_PER_RUN,
    NO_RUNS,
    MemoryBudgetError,
    RunAccumulator,
    count_voxels,
    fill_box,
    invert_runs,
    subtract_runs,
    to_runs,
)

TileObserver = Callable[[int, int, np.ndarray], None]  # takes the channel, offset and values
_Intervals = tuple[np.ndarray, np.ndarray]  # contiguous starts and stops


def read_thresholded(
    layer: AlignedLayer,
    box: Box,
    threshold: float,
    run_budget: float,
    observe_tile: TileObserver | None = None,
) -> tuple[list[np.ndarray], ChannelEvidence]:
    """Return each channel's runs at or above `threshold`, on the grid of `box`."""
    volume, source = layer.layer.volume, layer.get_source_box(box)
    totals, evidence = None, ChannelEvidence()
    device_masks = None
    if is_device_volume(volume) and source.voxel_count and not observe_tile:
        device_masks = iterate_device_masks(volume, source, threshold, layer.encoding.needs_sigmoid)
        if layer.encoding.is_inferred:
            evidence = ChannelEvidence(*compute_device_evidence(volume, source))
    elif layer.encoding.is_inferred:
        totals = ChannelAccumulator(volume, source, run_budget, with_argmax=False)

    def threshold_tiles(tiles: Iterator[tuple[int, int, np.ndarray]]) -> Iterator[np.ndarray]:
        for channel, offset, tile in tiles:
            check_probabilities(tile, volume.name)
            if totals:
                totals.add_tile(channel, offset, tile)
            if observe_tile:
                observe_tile(channel, offset, tile)
            if layer.encoding.kind == "exclusive" and channel == layer.encoding.background:
                continue  # it belongs to no label
            # Probabilities sort as their bits do, and NumPy is slow to compare float16.
            bits = f"i{tile.itemsize}"
            minimum = int(np.array(threshold, tile.dtype).view(bits))
            yield (tile.view(bits) >= max(minimum, 1)).view(np.uint8)

    masks = [NO_RUNS] * volume.channels
    channel_tiles = itertools.groupby(iterate_tiles(layer, source), lambda tile: tile[0])
    channel_buffers: Iterator[Iterable[np.ndarray]] = (
        ([mask] for mask in device_masks)
        if device_masks
        else (threshold_tiles(tiles) for _, tiles in channel_tiles)
    )
    for channel, buffers in enumerate(channel_buffers):
        runs = RunAccumulator(source, run_budget)
        for batch in scan_buffers(buffers):
            runs.add_runs(batch, source)
        masks[channel] = layer.transform_runs(runs.collect_runs(), source, box, run_budget)
        run_budget -= len(masks[channel])
    return masks, totals.get_evidence() if totals else evidence


class ProbabilityAccumulator:
    """Each label's sums over `core`. `reference` and `ignored` are on the grid of `box`."""

    def __init__(
        self,
        measurements: Sequence[ProbabilityMeasurement],
        layers: Sequence[tuple[AlignedLayer, list[Sequence[LabelKey]]]],
        box: Box,
        core: Box,
        reference: LabelMasks,
        ignored: np.ndarray,
        run_budget: float,
        reference_box: Box,
        threshold: float,
    ) -> None:
        """`layers` has each prediction layer with the labels of each of its channels.

        Outside `reference_box`, only the probabilities that reach `threshold` count.
        """
        self.nonzero_keys: set[LabelKey] = set()
        self._measurements, self._layers, self._box = measurements, layers, box
        self._reference, self._run_budget = reference, run_budget
        self._core, self._inside, self._threshold = core, core.intersect(reference_box), threshold
        counted = subtract_runs(fill_box(self._inside, box), ignored)
        self._voxel_count, self._excluded = count_voxels(counted), invert_runs(counted, box)
        self._sums: dict[tuple[Measurement, LabelKey], np.ndarray | float] = defaultdict(float)
        self._summed_counts: dict[LabelKey, np.ndarray] = defaultdict(lambda: np.zeros(2))
        # A region's channels must be added, and a resampled channel moved, before summation.
        dtypes: dict[LabelKey, list[np.dtype]] = defaultdict(list)
        for layer, channel_keys in layers:
            for key in itertools.chain(*channel_keys):
                weight = 1 if layer.transform.resample is None else 2
                dtypes[key] += [get_float_dtype(layer.layer.volume)] * weight
        dense = {key: np.result_type(*each) for key, each in dtypes.items() if len(each) > 1}
        sizes = [dtype.itemsize for dtype in dense.values()]
        boxes = [box, *(layer.get_source_box(box) for layer, _ in layers)]
        voxel_bytes = sum(sizes) + 2 * max(sizes, default=0)
        if voxel_bytes * max(each.voxel_count for each in boxes) > run_budget * BYTES_PER_RUN:
            raise MemoryBudgetError
        self._dense = {key: np.zeros(box.shape, dtype) for key, dtype in dense.items()}

    def make_observer(self, layer_index: int) -> TileObserver:
        layer, channel_keys = self._layers[layer_index]
        source, keys = layer.get_source_box(self._box), set(itertools.chain(*channel_keys))

        def convert_runs(runs: np.ndarray) -> _Intervals:
            return _split_columns(layer.transform_runs_back(runs, self._box, self._run_budget))

        targets = {key: convert_runs(self._get_target(key)) for key in keys - self._dense.keys()}
        excluded = convert_runs(self._excluded if targets else NO_RUNS)
        has_dense_keys = len(targets) < len(keys)
        values = np.empty(source.voxel_count * has_dense_keys, get_float_dtype(layer.layer.volume))

        def observe_tile(channel: int, offset: int, tile: np.ndarray) -> None:
            for key in channel_keys[channel]:
                if key not in self.nonzero_keys and tile.any():
                    self.nonzero_keys.add(key)
                if key in targets:
                    self._add_tile(key, tile, offset, targets[key], excluded)
                    continue
                values[offset : offset + len(tile)] = tile
                if offset + len(tile) == len(values):
                    self._dense[key] += layer.transform_array(
                        values.reshape(source.shape), self._box
                    )

        return observe_tile

    def collect_sums(self, labels: list[LabelKey]) -> dict[Measurement, np.ndarray]:
        """Return each measurement's sums, with one row per label. Call it once, after reading."""
        for key, total in self._dense.items():
            values = np.minimum(total, 1, out=total).reshape(-1)
            intervals = _split_columns(self._get_target(key)), _split_columns(self._excluded)
            for offset in range(0, len(values), TILE_VOXELS):
                self._add_tile(key, values[offset : offset + TILE_VOXELS], offset, *intervals)
            if self._inside != self._core:
                self._add_outside_foreground(key, total)
        # The probability is 0 outside a cropped layer, and for a label without a channel.
        remaining = np.zeros((len(labels), 2))
        for row, key in enumerate(labels):
            foreground = count_voxels(subtract_runs(self._get_target(key), self._excluded))
            remaining[row] = (self._voxel_count - foreground, foreground) - self._summed_counts[key]
        sums: dict[Measurement, np.ndarray] = {}
        for measurement in self._measurements:
            at_zero = [measurement.sum_tile(np.zeros(1), np.full(1, t, np.uint8)) for t in (0, 1)]
            sums[measurement] = remaining @ at_zero
            for row, key in enumerate(labels):
                sums[measurement][row] += self._sums[measurement, key]
        return sums

    def _add_outside_foreground(self, key: LabelKey, values: np.ndarray) -> None:
        """Only a resampled prediction reaches outside the reference's grid, so it is dense."""
        values = values[self._core.get_slices_in(self._box)]
        is_counted = values >= values.dtype.type(self._threshold)
        is_counted[self._inside.get_slices_in(self._core)] = False
        if len(counted := values[is_counted]):
            targets = np.zeros(len(counted), np.uint8)
            for measurement in self._measurements:
                self._sums[measurement, key] += measurement.sum_tile(counted, targets)

    def _get_target(self, key: LabelKey) -> np.ndarray:
        return to_runs(self._reference.get_mask(key))

    def _add_tile(
        self, key: LabelKey, tile: np.ndarray, offset: int, target: _Intervals, excluded: _Intervals
    ) -> None:
        targets = np.empty(len(tile), np.uint8)
        kept: np.ndarray | slice = slice(None)
        if len(excluded[0]):
            kernels.soft.mark_intervals(*excluded, offset, targets)
            kept = targets == 0 if targets.any() else kept
        kernels.soft.mark_intervals(*target, offset, targets)
        tile, targets = tile[kept], targets[kept]
        foreground = np.count_nonzero(targets)
        self._summed_counts[key] += len(targets) - foreground, foreground
        for measurement in self._measurements:
            self._sums[measurement, key] += measurement.sum_tile(tile, targets)


def _split_columns(runs: np.ndarray) -> _Intervals:
    return runs[:, START].copy(), runs[:, STOP].copy()
