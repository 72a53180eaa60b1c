"""Remedies for a grid mismatch that a pyramid level or a channel axis explains."""

import contextlib

from fastseg.errors import InputError
from fastseg.volumes.grid_matching import (
    GridMismatchError,
    match_by_header,
)
from fastseg.volumes.model import (
    Grid,
    Volume,
)

_MAX_PYRAMID_LEVELS = 32


def find_level_remedy(reference: Volume, volume: Volume) -> str:
    """Return how to score pyramids at a level that they share, which resampling would not do."""
    reference_levels, prediction_levels = _list_levels(reference), _list_levels(volume)
    for level in range(1, max(len(reference_levels), len(prediction_levels))):
        # --level applies to both sides, and is ignored by a side that is no pyramid.
        first = reference_levels[level:] if reference.open_level else reference_levels
        second = prediction_levels[level:] if volume.open_level else prediction_levels
        if first and second and _is_same_grid(first[0], second[0]):
            return f"Both sides share a pyramid level: give --level {level}"
        for name, levels, other in (
            (reference.name, reference_levels, prediction_levels),
            (volume.name, prediction_levels, reference_levels),
        ):
            if levels[level:] and _is_same_grid(levels[level], other[0]):
                return (
                    f"Level {level} of {name} has the other side's grid: extract it with "
                    f"fastseg convert --level {level}, and score the result"
                )
    return ""


def _list_levels(volume: Volume) -> list[Grid]:
    if volume.open_level is None:
        return [volume.grid]
    grids = []
    with contextlib.suppress(InputError):  # past the last level
        for level in range(_MAX_PYRAMID_LEVELS):
            grids.append(volume.open_level(level=level).grid)
    return grids or [volume.grid]


def _is_same_grid(target: Grid, source: Grid) -> bool:
    try:
        match_by_header(target, source, cropped=False, resample=False)
    except GridMismatchError:
        return False
    return True


def find_channel_remedy(target: Grid, volume: Volume) -> str:
    """Return a remedy if the shapes would match with another axis as the channel axis."""
    if volume.grid.affine is not None or volume.channels == 1:
        return ""
    expected, actual = ([grid.shape[axis] for axis in grid.axes] for grid in (target, volume.grid))
    if len(actual) == 2 and sorted([volume.channels, *actual]) == sorted(expected):
        return "If its channels are slices, save it with the axes ZYX"
    if actual != expected == [volume.channels, *actual[:-1]]:
        return "Put the channels first, as with numpy.moveaxis(array, -1, 0)"
    return ""
