"""The steps between opening a pair and aligning it: the scan, aliases and contours."""

from typing import NamedTuple

from fastseg.engine.contours.binary_masks import match_single_structure
from fastseg.engine.contours.grids import rasterize_pair, rasterize_reference
from fastseg.engine.contours.problems import find_pair_problems
from fastseg.engine.label_resolver import LabelResolver
from fastseg.engine.structure_names import apply_aliases
from fastseg.errors import InputError
from fastseg.metrics.table import find_metric
from fastseg.settings.builder import reads_probabilities
from fastseg.settings.model import Settings
from fastseg.volumes.model import Segmentation
from fastseg.volumes.scans import attach_scan


class PreparedPair(NamedTuple):
    reference: Segmentation
    prediction: Segmentation | None
    problems: list[InputError]
    notes: list[str]


class PreparedReference:
    """A reference after the steps that do not depend on a prediction."""

    def __init__(self, reference: Segmentation, settings: Settings) -> None:
        self._settings = settings
        _allow_missing_values(reference, settings, is_prediction=False)
        reference = attach_scan(reference, settings.level)
        reference, self._problems = apply_aliases(reference, settings)
        self.segmentation = rasterize_reference(reference, settings)

    def prepare_pair(self, prediction: Segmentation | None) -> PreparedPair:
        reference, settings = self.segmentation, self._settings
        problems, notes = list(self._problems), list[str]()
        if prediction:
            _allow_missing_values(prediction, settings, is_prediction=True)
            prediction, collisions = apply_aliases(prediction, settings)
            problems += collisions
        sides = rasterize_pair(reference, prediction, settings)
        if reference.scan or any(side and side.layers[0].is_rasterized for side in sides):
            has_label_options = settings.labels is not None or settings.label_overrides
            if sides[1] and not (has_label_options or reads_probabilities(settings)):
                sides = match_single_structure(sides[0], sides[1], notes)
            resolver = LabelResolver(*sides, settings)
            problems += find_pair_problems(*sides, resolver, settings.ignore_geometry, notes)
        return PreparedPair(*sides, problems, notes)


def _allow_missing_values(side: Segmentation, settings: Settings, is_prediction: bool) -> None:
    """Allow the ignore and background ids as missing values, except in probabilities and masks."""
    reads_detection_map = any(find_metric(name).reads_detection_map for name in settings.metrics)
    if is_prediction and (reads_probabilities(settings) or reads_detection_map):
        return
    for layer in side.layers:
        if layer.volume.channels > 1:
            continue
        # In a structure's mask, every non-zero id is foreground, except the reference's ignore id.
        if settings.ignore and not (is_prediction and layer.structure):
            layer.volume.allow_missing_value(settings.ignore)
        if settings.background_id and not (layer.structure or layer.cropped):
            layer.volume.allow_missing_value(settings.background_id)
