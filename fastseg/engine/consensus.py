"""One case's STAPLE consensus and rater disagreement, for each label."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from fastseg.engine.evaluator import CaseEvaluator
from fastseg.errors import InputError
from fastseg.measurements.contract import CaseContext
from fastseg.measurements.rater_tolerance import measure_disagreement
from fastseg.measurements.staple import StapleEstimate, estimate_staple
from fastseg.parallel.resources import Resources
from fastseg.rle.masks import LabelKey
from fastseg.rle.runs import NO_INTERVALS, count_voxels
from fastseg.settings.model import LesionRules, Settings
from fastseg.volumes.model import Segmentation, Source, normalize_name
from fastseg.volumes.opening import open_input


class LabelConsensus(NamedTuple):
    key: LabelKey
    name: str
    raters: list[str]  # those who annotated the label
    estimate: StapleEstimate
    disagreement_mm: float  # the mean over pairs of raters; NaN if no pair has two surfaces


class CaseConsensus(NamedTuple):
    context: CaseContext
    ignored: np.ndarray  # by the first rater
    ignore_id: int | None
    labels: list[LabelConsensus]


def estimate_consensus(
    sources: Mapping[str, Source], settings: Settings, resources: Resources
) -> CaseConsensus:
    """Estimate on the first rater's grid. A label needs two raters who annotated it."""
    # nsd@0 provides the surface grid without a search.
    settings = replace(settings, metrics=("dice", "nsd@0"), lesions=LesionRules())
    if settings.labels:  # a consensus is cropped when a method is scored against it
        uncropped = (replace(label, crop_to_reference=None) for label in settings.labels)
        settings = replace(settings, labels=tuple(uncropped))
    opened = {rater: open_input(source, level=settings.level) for rater, source in sources.items()}
    first, *others = opened
    evaluator = CaseEvaluator(opened[first], settings, resources)
    results = {rater: evaluator.measure(opened[rater]) for rater in others}
    context = results[others[0]].pair.context
    titles: dict[str, tuple[LabelKey, str]] = {}
    masks: dict[str, dict[str, np.ndarray]] = {rater: {} for rater in opened}
    for rater, result in results.items():
        _check_same_grid(context, result.pair.context, opened[rater].name)
        sides, ignored = result.pair.read_masks(context.volume_box)
        keys = result.rows.labels
        for key, name in zip(keys, result.pair.resolver.get_names(keys), strict=True):
            spelling = normalize_name(str(key))
            titles.setdefault(spelling, (key, name))
            for side, owner in enumerate((first, rater)):
                mask = sides[side].get_mask(key)
                if len(mask) or is_annotated(opened[owner], key, name):
                    masks[owner][spelling] = mask
    labels, grid = [], context.surface_grid
    voxel_count = context.volume_box.voxel_count - count_voxels(ignored)
    for spelling, (key, name) in titles.items():
        votes = {
            rater: masks[rater].get(spelling, NO_INTERVALS)
            for rater in opened
            if spelling in masks[rater] or is_annotated(opened[rater], key, name)
        }
        if len(votes) < 2:
            continue
        pairs = combinations(votes.values(), 2)
        distances = np.array([measure_disagreement(grid, *pair, ignored) for pair in pairs if grid])
        distances = distances[~np.isnan(distances)]
        estimate = estimate_staple(list(votes.values()), voxel_count)
        mean_mm = float(distances.mean()) if len(distances) else np.nan
        labels.append(LabelConsensus(key, name, list(votes), estimate, mean_mm))
    return CaseConsensus(context, ignored, result.pair.settings.ignore, labels)


def is_annotated(segmentation: Segmentation, key: LabelKey, name: str) -> bool:
    """A label map annotates every label. Structures annotate those with a file or a segment."""
    spellings = {normalize_name(str(key)), normalize_name(name)} - {""}
    return not segmentation.by_name or any(
        normalize_name(stored) in spellings
        for layer in segmentation.layers
        for stored in (layer.structure or "", *layer.names.values())
        if layer.is_annotated
    )


def _check_same_grid(expected: CaseContext, actual: CaseContext, name: str) -> None:
    if (expected.volume_box, expected.reference_box) != (actual.volume_box, actual.reference_box):
        raise InputError(
            name,
            "it extends the first rater's grid differently from the other raters, so the case has"
            " no consensus",
            "Give --images, or put first a rater whose file covers the whole scan",
        )
