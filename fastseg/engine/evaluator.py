"""From two opened inputs to one tally: interpret, align, measure and check them."""

import functools
import math
from contextlib import suppress
from dataclasses import replace

from fastseg.engine.alignment import Alignment, align_layers, is_cropped
from fastseg.engine.block_planning import requires_blocks
from fastseg.engine.blocks import measure_blockwise
from fastseg.engine.cropping import find_crop_boxes
from fastseg.engine.diagnostics import RowFindings, check_interpretation, find_problems
from fastseg.engine.interpretation import apply_stored_labels, interpret_layer, resolve_axes
from fastseg.engine.label_batches import measure_label_batches
from fastseg.engine.label_resolver import LabelResolver
from fastseg.engine.loading.layers import AlignedLayer
from fastseg.engine.pair import AlignedPair, LayerRuns
from fastseg.engine.partial_results import PartialResults, compute_tally, measure_block
from fastseg.engine.preparation import PreparedReference
from fastseg.engine.results import BatchedResult, PairResult
from fastseg.errors import InputError, MemoryLimitError
from fastseg.measurements.boxes import BoundingBoxes
from fastseg.measurements.contract import CaseContext, Measurement
from fastseg.measurements.conventions import find_convention
from fastseg.measurements.counts import OverlapCounts
from fastseg.measurements.surface_grid import SurfaceGrid
from fastseg.metrics.table import find_metric
from fastseg.parallel.resources import BlockwiseRequiredError, Resources
from fastseg.rle.box import Box
from fastseg.rle.masks import REFERENCE, LabelKey
from fastseg.rle.runs import MemoryBudgetError
from fastseg.settings.model import Settings
from fastseg.volumes.geometry import find_shear_problem
from fastseg.volumes.model import GridTransform, Segmentation, Volume, to_triple
from fastseg.volumes.palettes import check_palettes
from fastseg.volumes.slices import check_slice_numbers

CROPPED_DIAGONAL_MM = 2500.0  # longer than any scan; a crop's own diagonal would reward a miss
_CROPPED_FRAME_MARGIN = (1 << 16,) * 3

Spacing = tuple[float, float, float]


class MissingSpacingError(InputError):
    """A metric is in physical units, and the voxel size is unknown."""

    @classmethod
    def for_volume(cls, volume: Volume) -> "MissingSpacingError":
        cause = "it has no voxel spacing, which distances and volumes need"
        remedy = "Give --spacing in mm for each axis, or --spacing 1 for voxel units"
        return cls(volume.name, cause, remedy)


class CaseEvaluator:
    """Measures predictions against one reference, which is read once for all of them."""

    def __init__(
        self,
        reference: Segmentation,
        settings: Settings,
        resources: Resources,
        may_borrow_spacing: bool = False,
    ) -> None:
        """In a cohort no spacing is borrowed from a prediction, since methods could disagree."""
        self._settings = apply_stored_labels(reference, settings)
        self._reference, self._resources = PreparedReference(reference, self._settings), resources
        self._may_borrow_spacing = may_borrow_spacing
        self._metrics = [find_metric(name) for name in settings.metrics]
        self._cache_key: object = None
        self._cached_layers: tuple[AlignedLayer, ...] = ()
        self._cached_runs: dict[int, LayerRuns] = {}

    def align(self, prediction: Segmentation | None, *extra: Measurement) -> AlignedPair:
        """Interpret both sides and put them on one grid, as far as possible from their headers."""
        settings = self._settings
        prepared = self._reference.prepare_pair(prediction)
        prediction = prepared.prediction
        reference = resolve_axes(prepared.reference, prediction, settings)
        if prediction:
            prediction = resolve_axes(prediction, prepared.reference, settings)
            check_palettes(reference, prediction)
            check_slice_numbers(reference, prediction)
        sides = [reference, prediction] if prediction else [reference]
        for side in sides:
            if settings.lesions.instances and len(side.layers) > 1:
                cause = "it has several layers or files, but instances are the ids of one volume"
                raise InputError(side.name, cause, "Merge them into one volume of instance ids")
        alignment = align_layers(reference, prediction, settings)
        transforms, count = alignment.transforms, len(reference.layers)
        cache_key = (
            alignment.grid_volume.grid.shape,
            transforms[:count],
            reference is self._reference.segmentation or object(),
        )
        if cache_key != self._cache_key:
            self._cached_layers = self._interpret_side(reference, transforms[:count], False)
            self._cache_key, self._cached_runs = cache_key, {}
        predicted = self._interpret_side(prediction, transforms[count:], True) if prediction else ()
        resolver = LabelResolver(reference, prediction, settings)
        context, problems = self._build_context(reference, predicted, alignment, resolver)
        measurements = _plan_measurements(
            settings.metrics, extra, bool(context.surface_grid), repr(extra)
        )
        notes = [*(note for side in sides for note in side.notes), *prepared.notes, *resolver.notes]
        notes += [transform.note for transform in transforms if transform.note]
        return AlignedPair(
            *(self._cached_layers, predicted, resolver, settings, context, measurements),
            problems=(*prepared.problems, *resolver.problems, *problems),
            notes=tuple(dict.fromkeys(notes)),
        )

    def measure(self, prediction: Segmentation | None, *extra: Measurement) -> PairResult:
        """Take the metrics' measurements, and `extra`. None is measured as an empty prediction."""
        pair = self._align_and_crop(prediction, extra)
        return self.finalize_results(pair, self._measure_partials(pair))

    def measure_or_batch(
        self, prediction: Segmentation | None, *extra: Measurement
    ) -> PairResult | BatchedResult:
        """As `measure`, but in batches of labels if all together exceed the memory limit."""
        pair = self._align_and_crop(prediction, extra)
        with suppress(MemoryLimitError):
            return self.finalize_results(pair, self._measure_partials(pair))
        if self._resources.map_tasks is None:
            raise BlockwiseRequiredError
        return measure_label_batches(pair, self._resources)

    def finalize_results(self, pair: AlignedPair, merged: PartialResults) -> PairResult:
        check_interpretation(pair, merged)
        tally, notes = compute_tally(pair, merged, self._resources), list(pair.notes)
        findings = RowFindings().add_rows(pair, merged.rows.labels, tally)
        problems = [*pair.problems, *find_problems(pair, merged.stored_ids, findings, notes)]
        return PairResult(pair, merged.rows, tally, problems, notes)

    def _align_and_crop(
        self, prediction: Segmentation | None, extra: tuple[Measurement, ...]
    ) -> AlignedPair:
        pair = self.align(prediction, *extra)
        if any(label.crop_to_reference for label in pair.settings.labels or ()):
            pair = replace(pair, crop_boxes=self._find_crop_boxes(pair))
        return pair

    def _find_crop_boxes(self, pair: AlignedPair) -> dict[LabelKey, Box]:
        """A label's slices depend on the whole reference, so they take a pass of their own."""
        boxes = BoundingBoxes()
        merged = self._measure_partials(replace(pair, prediction=(), measurements=(boxes,)))
        bounds = boxes.finalize_result(
            merged.partials[0], merged.rows, pair.context, self._resources
        )
        return find_crop_boxes(
            pair.settings, pair.context.grid, merged.rows.labels, bounds[REFERENCE]
        )

    def _interpret_side(
        self, side: Segmentation, transforms: tuple[GridTransform, ...], is_prediction: bool
    ) -> tuple[AlignedLayer, ...]:
        interpreted = (interpret_layer(x, self._settings, is_prediction) for x in side.layers)
        return tuple(
            AlignedLayer.from_layer(layer, transform, encoding)
            for (layer, encoding), transform in zip(interpreted, transforms, strict=True)
        )

    def _build_context(
        self,
        reference: Segmentation,
        prediction: tuple[AlignedLayer, ...],
        alignment: Alignment,
        resolver: LabelResolver,
    ) -> tuple[CaseContext, list[InputError]]:
        """Also return the reasons for which some metrics cannot be measured."""
        settings, metrics, volume = self._settings, self._metrics, alignment.grid_volume
        spacing = _choose_spacing(volume, prediction if self._may_borrow_spacing else (), settings)
        ndim, grid = 2 if alignment.is_planar else 3, volume.grid
        surface_grid, voxel_mm3, diagonal_mm = None, math.nan, math.nan
        problems: list[InputError] = []
        if spacing is None:
            if settings.lesions.min_volume and any(metric.is_lesion_wise for metric in metrics):
                raise MissingSpacingError.for_volume(volume)
            if any(metric.requires_spacing for metric in metrics):
                problems.append(MissingSpacingError.for_volume(volume))
        else:
            voxel_mm3 = math.prod(spacing[3 - grid.ndim :])
            extent = zip(alignment.reference_box.shape, spacing, strict=True)
            diagonal_mm = math.hypot(*[size * step for size, step in extent][-ndim:])
            diagonal_mm = CROPPED_DIAGONAL_MM if is_cropped(reference) else diagonal_mm
            if any(metric.requires_surface_grid for metric in metrics):
                if problem := find_shear_problem(volume):
                    problems.append(problem)
                else:
                    convention = find_convention(settings.convention)
                    surface_grid = SurfaceGrid(grid.shape, spacing, ndim, convention)
        labels = settings.labels or settings.label_overrides
        frame, origin = alignment.reference_box, alignment.transforms[0].offset
        if is_cropped(reference):  # the grid was widened to hold the prediction
            frame = Box(origin, origin).add_margin(_CROPPED_FRAME_MARGIN)
        context = CaseContext(
            volume.name,
            grid if spacing == grid.spacing else replace(grid, spacing=spacing),
            alignment.reference_box,
            frame,
            surface_grid,
            voxel_mm3,
            diagonal_mm,
            settings.infinite_distance or diagonal_mm,
            settings.lesions,
            resolver.has_ignore_label,
            tuple({label.tolerance for label in labels if label.tolerance is not None}),
        )
        return context, problems

    def _measure_partials(self, pair: AlignedPair) -> PartialResults:
        resources = self._resources
        if not requires_blocks(pair, resources):
            try:
                return measure_block(
                    pair,
                    pair.context.volume_box,
                    resources.memory,
                    resources.threads,
                    self._cached_runs,
                )
            except MemoryBudgetError:
                self._cached_runs.clear()
        if resources.map_tasks is None:
            raise BlockwiseRequiredError
        return measure_blockwise(pair, resources)


@functools.lru_cache(maxsize=64)
def _plan_measurements(
    metric_names: tuple[str, ...],
    extra: tuple[Measurement, ...],
    has_surface_grid: bool,
    _cache_key: str,
) -> tuple[Measurement, ...]:
    """Return each distinct measurement once, with `OverlapCounts` first.

    `_cache_key` distinguishes `extra` measurements that compare equal but request different work.
    """
    requested = (each for name in metric_names for each in find_metric(name).measurements)
    planned: dict[Measurement, Measurement] = {}
    for measurement in (OverlapCounts(), *requested, *extra):
        if has_surface_grid or not measurement.requires_surface_grid:
            planned[measurement] = planned.get(measurement, measurement).combine_with(measurement)
    return tuple(planned.values())


def _choose_spacing(
    volume: Volume, prediction: tuple[AlignedLayer, ...], settings: Settings
) -> Spacing | None:
    """Return the spacing of `settings`, or else the reference's, or else that of `prediction`."""
    grid, requested = volume.grid, settings.spacing
    spacing = grid.spacing
    if requested is not None:
        if len(requested) not in (1, grid.ndim):
            cause = f"it has {grid.ndim} axes, but the spacing has {len(requested)} values"
            raise InputError(volume.name, cause, "Give one value for each axis, or one for all")
        steps = dict(zip(grid.axes, requested * grid.ndim, strict=False))
        spacing = float(steps.get(0, 1)), float(steps.get(1, 1)), float(steps.get(2, 1))
    elif not spacing and prediction and (borrowed := prediction[0].layer.volume.grid.spacing):
        spacing = to_triple(borrowed[axis] for axis in prediction[0].transform.order)
    if spacing and not 1e-12 <= min(spacing) <= max(spacing) <= 1e12:
        cause = f"its voxel spacing, {spacing}, is not between 1e-12 and 1e12 mm"
        raise InputError(volume.name, cause, "Correct its header, or give --spacing")
    return spacing
