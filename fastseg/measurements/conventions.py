"""The peers' definitions of a surface distance, as switches of one pipeline."""

from dataclasses import dataclass
from typing import Literal

from fastseg.errors import FastsegError


@dataclass(frozen=True)
class Convention:
    points: Literal["corners", "boundary", "voxels"]
    percentile: Literal["area", "linear"]
    pooled: bool  # the percentile is of both directions together, not the larger of the two
    description: str  # completes "Distances were measured ..."


CONVENTIONS = {
    "deepmind": Convention(
        "corners",
        "area",
        False,
        "between surface elements at voxel corners, weighted by their marching-cubes area;"
        " a percentile is the larger of the two directed percentiles",
    ),
    "monai": Convention(
        "boundary",
        "linear",
        False,
        "between the centers of boundary voxels;"
        " a percentile is the larger of the two directed percentiles",
    ),
    "medpy": Convention(
        "boundary",
        "linear",
        True,
        "between the centers of boundary voxels; a percentile is taken over both directions pooled",
    ),
    "itk": Convention(
        "voxels",
        "linear",
        False,
        "from every foreground voxel to the other mask's nearest voxel;"
        " a percentile is the larger of the two directed percentiles",
    ),
}


def find_convention(name: str) -> Convention:
    if name not in CONVENTIONS:
        raise FastsegError(f"Unknown convention {name!r}. Choose from {', '.join(CONVENTIONS)}.")
    return CONVENTIONS[name]
