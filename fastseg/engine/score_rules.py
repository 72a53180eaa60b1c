"""A protocol's rules that replace a row's measured scores."""

import numpy as np

from fastseg.metrics.overlap import compute_dice
from fastseg.metrics.table import find_metric
from fastseg.metrics.tallies import Tally
from fastseg.settings.model import Settings


def apply_min_dice(values: np.ndarray, tally: Tally, settings: Settings) -> None:
    """Give the metrics of `min_dice` their worst value in each row whose Dice is below it."""
    for name, min_dice in settings.min_dice:
        for column, scored_name in enumerate(settings.metrics):
            if scored_name.lower() == name.lower():
                is_below = (compute_dice(tally) < min_dice) & ~np.isnan(values[:, column])
                values[is_below, column] = find_metric(name).worst


def apply_empty_mask_rules(
    values: np.ndarray, tally: Tally, settings: Settings, diagonal_mm: float
) -> None:
    """Apply `infinite_as_diagonal` and `empty_reference_metrics`."""
    if settings.infinite_as_diagonal and np.isfinite(diagonal_mm):
        values[np.isinf(values)] = diagonal_mm
    if settings.empty_reference_metrics is not None:
        is_skipped = [settings.skips_empty_reference(name) for name in settings.metrics]
        values[np.outer(tally.tp + tally.fn == 0, is_skipped)] = np.nan
