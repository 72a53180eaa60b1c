"""A structure that is given as contours, and has no voxels until it is rasterized on a grid."""

from collections.abc import Iterator, Sequence

import numpy as np

from fastseg.errors import InputError
from fastseg.volumes.model import Grid, Segmentation, StreamVolume


class ContourVolume(StreamVolume):
    """Closed planar polygons. `grid` is a placeholder without a position."""

    def __init__(
        self,
        name: str,
        contours: Sequence[np.ndarray],
        export_path: str,
        series_uids: frozenset[str],
        is_from_rt_utils: bool,
    ) -> None:
        self.name, self.grid, self.dtype = name, Grid((1, 1, 1)), np.dtype(np.uint8)
        self.points = np.concatenate([np.empty((0, 3)), *contours])  # (n, 3), RAS in mm
        self.point_counts = np.array([len(contour) for contour in contours], np.int64)
        self.export_path = export_path  # the file or directory whose images may be its scan
        self.series_uids = series_uids  # of the images on which it was drawn
        self.is_from_rt_utils = is_from_rt_utils

    def iterate_buffers(self) -> Iterator[np.ndarray]:
        cause = "a structure set has no voxels of its own, which this operation needs"
        raise InputError(self.name, cause, "Convert it first, with fastseg convert and --images")


def list_contour_volumes(segmentation: Segmentation) -> list[ContourVolume]:
    """Return the volumes of a structure set; none for any other input."""
    if not isinstance(segmentation.layers[0].volume, ContourVolume):
        return []
    return [
        layer.volume for layer in segmentation.layers if isinstance(layer.volume, ContourVolume)
    ]
