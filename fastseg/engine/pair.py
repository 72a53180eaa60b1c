"""Two aligned inputs, and how one box of them is read as masks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fastseg.engine.cropping import crop_masks
from fastseg.engine.label_resolver import LabelResolver
from fastseg.engine.loading.channels import ChannelEvidence, read_argmax
from fastseg.engine.loading.confidences import read_confidences, threshold_confidences
from fastseg.engine.loading.layers import AlignedLayer
from fastseg.engine.loading.probabilities import (
    ProbabilityAccumulator,
    TileObserver,
    read_thresholded,
)
from fastseg.errors import InputError
from fastseg.kernels.columns import LABEL
from fastseg.measurements.contract import CaseContext, Measurement, ProbabilityMeasurement
from fastseg.measurements.detection_maps import DetectionMaps
from fastseg.parallel.threads import map_in_threads
from fastseg.rle.box import Box
from fastseg.rle.masks import PREDICTION, REFERENCE, KeyResolver, LabelKey, LabelMasks
from fastseg.rle.runs import (
    BYTES_PER_RUN,
    NO_RUNS,
    STORED_ZERO,
    subtract_runs,
    to_runs,
    unite_intervals,
)
from fastseg.settings.model import Settings
from fastseg.volumes.model import ArrayVolume, ChunkedVolume

_DEFAULT_THRESHOLD = 0.5
# Below these sizes, dispatching to a second thread costs more than it saves.
_MIN_THREADED_VOXELS = 1 << 22
_MIN_THREADED_RUNS = 80_000
_MIN_UNEQUAL_BYTES = 1 << 25

# glibc keeps freed memory up to twice the largest block yet freed, 32 MiB at most. Otherwise every
# pair and block would fault the pages of its temporaries in again.
np.empty(31 << 20, np.uint8)


class LayerRuns(NamedTuple):
    runs: list[np.ndarray]  # one array of ids, or one mask for each channel
    evidence: ChannelEvidence
    has_ids: bool
    confidences: Sequence[np.ndarray] = ()  # of a detection map, for each channel


class BoxContents(NamedTuple):
    """Both sides within a box, on its own grid, without the ignored voxels."""

    masks: tuple[LabelMasks, LabelMasks]
    id_runs: tuple[np.ndarray | None, ...]  # of each side that is one label map
    ignored: np.ndarray
    evidence: tuple[ChannelEvidence, ...]  # of the reference's layers, then the prediction's
    probabilities: ProbabilityAccumulator | None
    confidences: Mapping[LabelKey, np.ndarray]  # as `BlockData.confidences`


@dataclass(frozen=True)
class AlignedPair:
    """Two sides on one grid, and what to measure. Files are held as paths, so it pickles small."""

    reference: tuple[AlignedLayer, ...]
    prediction: tuple[AlignedLayer, ...]  # empty for a missing prediction
    resolver: LabelResolver
    settings: Settings
    context: CaseContext
    measurements: tuple[Measurement, ...]
    problems: tuple[InputError, ...] = ()  # that the headers reveal, like the notes
    notes: tuple[str, ...] = ()
    crop_boxes: Mapping[LabelKey, Box] = field(default_factory=dict)  # for `crop_to_reference`

    @property
    def layers(self) -> tuple[AlignedLayer, ...]:
        return self.reference + self.prediction

    def restrict_to(self, box: Box) -> "AlignedPair":
        """Return a copy that lists only the stored chunks needed for `box`."""
        reference, prediction = (
            tuple(layer.restrict_to(box) for layer in side)
            for side in (self.reference, self.prediction)
        )
        return replace(self, reference=reference, prediction=prediction)

    def bisect_box(self, box: Box) -> tuple[Box, Box]:
        """Zarr chunks are read fastest in cubes, and all else in whole planes."""
        if box.shape[0] == 1 or any(
            isinstance(x.layer.volume, ChunkedVolume) or x.transform.order[0] for x in self.layers
        ):
            return box.bisect_longest_axis()
        return box.split_at(0, (box.low[0] + box.high[0]) // 2)

    def list_channel_keys(self, side: int, layer_index: int) -> list[Sequence[LabelKey]]:
        """Return the output labels to which each channel of a layer belongs."""
        aligned = (self.reference, self.prediction)[side][layer_index]
        layer, encoding = aligned.layer, aligned.encoding
        count, labels = layer.volume.channels, self.settings.labels or ()
        resolve_keys = partial(self.resolver.resolve_keys, side, layer_index)
        if encoding.kind == "exclusive":
            return [() if id == encoding.background else resolve_keys(id) for id in range(count)]
        if count == len(labels) and not (layer.structure or layer.cropped):
            return [[label.key] for label in labels]
        return [resolve_keys(channel + 1) for channel in range(count)]

    def read_masks(
        self, box: Box, with_prediction: bool = True
    ) -> tuple[tuple[LabelMasks, LabelMasks], np.ndarray]:
        contents = (self if with_prediction else replace(self, prediction=())).read_box(box)
        return contents.masks, contents.ignored

    def read_box(
        self,
        box: Box,
        core: Box | None = None,
        memory_bytes: float = math.inf,
        thread_count: int = 1,
        reference_cache: dict[int, LayerRuns] | None = None,
    ) -> BoxContents:
        """Read `box`, and sum probabilities over `core` if that is given.

        `reference_cache` keeps the reference's runs for the next prediction.
        """
        cache = {} if reference_cache is None else reference_cache
        layers, reference_count = self.layers, len(self.reference)
        streamed = [x for x in self.measurements if core and isinstance(x, ProbabilityMeasurement)]
        run_budget = memory_bytes / BYTES_PER_RUN
        # Probabilities are summed against the reference's masks, which must be read first.
        indices = range(reference_count if streamed else len(layers))
        unread = [layers[index] for index in indices if index not in cache]
        concurrency = _count_concurrent_layers(unread, box, thread_count)

        def read_layer(index: int, observe_tile: TileObserver | None = None) -> LayerRuns:
            nonlocal run_budget
            # A stream's budget also holds the per-voxel state, so it is not shared.
            budget = run_budget if observe_tile else run_budget / 2
            if index >= reference_count and DetectionMaps() in self.measurements:
                result = self._read_detection_map(layers[index], box, budget, observe_tile)
            else:
                # An argmax takes all threads, since it outlasts the other side's scan.
                divisor = 1 if layers[index].encoding.takes_argmax else concurrency
                result = cache.get(index) or self._read_layer(
                    layers[index], box, budget, thread_count // divisor, observe_tile
                )
            run_budget -= sum(map(len, [*result.runs, *result.confidences]))
            if index < reference_count:
                cache[index] = result
            return result

        results = map_in_threads(read_layer, indices, concurrency)
        ignored, accumulator = self._find_ignored_runs(results[:reference_count]), None
        if core and streamed:
            reference = self._build_masks(REFERENCE, results, ignored, memory_bytes)[0]
            channels = [
                (layer, self.list_channel_keys(PREDICTION, index))
                for index, layer in enumerate(self.prediction)
            ]
            accumulator = ProbabilityAccumulator(
                *(streamed, channels, box, core, reference, ignored, run_budget),
                *(self.context.reference_box, self.settings.threshold or _DEFAULT_THRESHOLD),
            )
            for index in range(len(self.prediction)):
                results.append(
                    read_layer(reference_count + index, accumulator.make_observer(index))
                )
        sides = results[:reference_count], results[reference_count:]
        is_large = sum(len(runs) for result in results for runs in result.runs) > _MIN_THREADED_RUNS
        (reference, reference_runs), (prediction, prediction_runs) = map_in_threads(
            lambda side: self._build_masks(side, sides[side], ignored, memory_bytes / 2),
            (REFERENCE, PREDICTION),
            thread_count if is_large else 1,
        )
        evidence = tuple(result.evidence for result in results)
        id_runs = reference_runs, prediction_runs
        if self.crop_boxes:
            reference, prediction = (
                crop_masks(x, box, self.crop_boxes) for x in (reference, prediction)
            )
        confidences = self._collect_confidences(sides[PREDICTION], ignored)
        masks = reference, prediction
        return BoxContents(masks, id_runs, ignored, evidence, accumulator, confidences)

    def _read_detection_map(
        self, layer: AlignedLayer, box: Box, run_budget: float, observe_tile: TileObserver | None
    ) -> LayerRuns:
        if observe_tile:
            read_thresholded(layer, box, 1, run_budget, observe_tile)
        channels = read_confidences(layer, box, run_budget)
        masks = [
            to_runs(threshold_confidences(runs, self.settings.threshold, layer.layer.volume), id)
            for id, runs in enumerate(channels, 1)
        ]
        return LayerRuns(masks, ChannelEvidence(), False, channels)

    def _collect_confidences(
        self, prediction: list[LayerRuns], ignored: np.ndarray
    ) -> dict[LabelKey, np.ndarray]:
        confidences: dict[LabelKey, np.ndarray] = {}
        for index, layer in enumerate(prediction):
            for channel, runs in enumerate(layer.confidences):
                for key in self.list_channel_keys(PREDICTION, index)[channel]:
                    if key in confidences:
                        raise InputError(
                            self.prediction[index].layer.volume.name,
                            f"it is one of several detection maps for the label {key}",
                            "List one label for each map with --labels",
                        )
                    confidences[key] = subtract_runs(runs, ignored)
        return confidences

    def _read_layer(
        self,
        layer: AlignedLayer,
        box: Box,
        run_budget: float,
        thread_count: int,
        observe_tile: TileObserver | None,
    ) -> LayerRuns:
        if layer.encoding.kind == "ids":
            runs = layer.read_runs(box, run_budget, thread_count)
            return LayerRuns([runs], ChannelEvidence(), True)
        if layer.encoding.takes_argmax:
            runs, evidence = read_argmax(layer, box, run_budget, thread_count)
            if observe_tile:
                read_thresholded(layer, box, 1, run_budget, observe_tile)
            return LayerRuns([runs], evidence, True)
        threshold = self.settings.threshold or _DEFAULT_THRESHOLD
        masks, evidence = read_thresholded(layer, box, threshold, run_budget, observe_tile)
        numbered = enumerate(masks, layer.encoding.kind != "exclusive")
        return LayerRuns(
            [to_runs(runs, id or STORED_ZERO) for id, runs in numbered], evidence, False
        )

    def _build_masks(
        self, side: int, layers: list[LayerRuns], ignored: np.ndarray, memory_bytes: float
    ) -> tuple[LabelMasks, np.ndarray | None]:
        """Return one side's masks, and its runs if it is one label map."""
        sources: list[tuple[np.ndarray, KeyResolver]] = []
        for index, layer in enumerate(layers):
            resolvers: list[KeyResolver] = [partial(self.resolver.resolve_keys, side, index)]
            if not layer.has_ids:
                channel_keys = self.list_channel_keys(side, index)
                resolvers = [partial(_return_keys, keys) for keys in channel_keys]
            kept_runs = [subtract_runs(runs, ignored) for runs in layer.runs]
            sources += zip(kept_runs, resolvers, strict=True)
        is_label_map = len(layers) == 1 and layers[0].has_ids
        return LabelMasks.from_runs(sources, memory_bytes), sources[0][0] if is_label_map else None

    def _find_ignored_runs(self, reference: list[LayerRuns]) -> np.ndarray:
        if not self.context.has_ignore_label:
            return NO_RUNS
        masks = []
        for index, layer in enumerate(reference):
            for runs in layer.runs:
                ids = np.where(runs[:, LABEL] == STORED_ZERO, 0, runs[:, LABEL])
                ignored = [x for x in np.unique(ids).tolist() if self.resolver.is_ignored(index, x)]
                masks.append(runs[np.isin(ids, ignored)])
        return to_runs(unite_intervals(masks))


def _count_concurrent_layers(layers: list[AlignedLayer], box: Box, thread_count: int) -> int:
    """Arrays of very unequal sizes are read in turn, each by all threads."""
    if box.voxel_count <= _MIN_THREADED_VOXELS or len(layers) < 2:
        return 1
    volumes = [layer.layer.volume for layer in layers]
    sizes = [x.array.nbytes for x in volumes if isinstance(x, ArrayVolume)]
    if len(sizes) == len(layers) == 2 and abs(sizes[0] - sizes[1]) > _MIN_UNEQUAL_BYTES:
        return 1
    return min(thread_count, len(layers))


def _return_keys(keys: Sequence[LabelKey], _: int) -> Sequence[LabelKey]:
    return keys
