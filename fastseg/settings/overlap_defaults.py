"""Without a voxel spacing, the default metrics are the overlap ones."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fastseg.metrics.table import find_metric
from fastseg.settings.model import Settings

NO_SPACING_NOTE = (
    "There is no voxel spacing, so only overlap metrics were computed. For distances, give"
    " --spacing in mm for each axis, or --spacing 1 for voxel units."
)
_DISTANCE_KEYWORDS = ("metrics", "protocol", "tolerances", "convention", "spacing")


def uses_default_metrics(options: Mapping[str, Any]) -> bool:
    """Whether `options` neither select metrics nor imply that distances are expected."""
    return all(options.get(keyword) is None for keyword in _DISTANCE_KEYWORDS)


def select_overlap_metrics(settings: Settings) -> Settings:
    names = (name for name in settings.metrics if not find_metric(name).requires_spacing)
    return replace(settings, metrics=tuple(names))
