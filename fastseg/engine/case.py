"""One case's rows: every method's prediction against its reference."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fastseg.engine.evaluator import CaseEvaluator
from fastseg.engine.paging import compute_paged_scores
from fastseg.errors import InputError
from fastseg.measurements.confusion import ConfusionCounts
from fastseg.measurements.contract import Measurement
from fastseg.measurements.reference_checksum import ReferenceChecksum
from fastseg.parallel.resources import Resources
from fastseg.settings.model import Settings
from fastseg.storage.records import CaseScores, PairScores
from fastseg.volumes.frames import is_empty_frame
from fastseg.volumes.model import Source
from fastseg.volumes.opening import open_input


def score_case(
    reference: Source,
    predictions: Mapping[str, Source | None],
    settings: Settings,
    resources: Resources,
) -> CaseScores:
    """A prediction that is None is missing. Only the reference's InputError is raised."""
    opened = open_input(reference, level=settings.level, name="reference")
    evaluator = CaseEvaluator(opened, settings, resources)
    pairs, voxel_mm3, diagonal_mm = {}, math.nan, math.nan
    extra: list[Measurement] = [ReferenceChecksum()]
    if not settings.lesions.instances:  # whose ids are no labels
        extra.append(ConfusionCounts())
    for method, source in predictions.items():
        result, errors = None, []
        if source is not None:
            try:
                prediction = open_input(source, level=settings.level, name="prediction")
                result = evaluator.measure_or_batch(prediction, *extra)
            except InputError as error:
                errors.append(InputError(*error.args))  # without its frames, which hold voxels
        failure = "" if result else "invalid" if errors else "missing"
        if not result:
            result = replace(evaluator.measure_or_batch(None, ReferenceChecksum()), problems=errors)
        pairs[method] = compute_paged_scores(result, failure)
        voxel_mm3 = float(np.fmax(voxel_mm3, result.pair.context.voxel_mm3))
        diagonal_mm = float(np.fmax(diagonal_mm, result.pair.context.diagonal_mm))
    if is_empty_frame(opened):
        pairs = {method: _mark_unannotated(scores) for method, scores in pairs.items()}
    voxel_count = max((scores.voxel_count for scores in pairs.values()), default=0)
    return CaseScores(voxel_count, voxel_mm3, diagonal_mm, pairs)


def _mark_unannotated(scores: PairScores) -> PairScores:
    """Nothing was drawn on this frame, so no prediction of it is right or wrong."""
    masked = scores.map_row_pages(
        lambda rows: replace(rows.mask_unannotated_rows(range(len(rows.labels))), annotated=[])
    )
    return replace(masked, confusion=[], pages=masked.pages._replace(confusion=()))


def warm_up(settings: Settings) -> None:
    """Load the kernels that `settings` needs, compiling them if this is the first time."""
    cube = np.pad(np.ones((2, 2, 2), np.uint8), 1)
    minimal = Settings(metrics=settings.metrics, spacing=(1.0,), lesions=settings.lesions)
    score_case(cube, {"": cube}, minimal, Resources(1 << 30))
