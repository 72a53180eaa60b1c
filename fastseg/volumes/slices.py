"""2D images, stacked into a volume in the order of their slice numbers."""

import os
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from fastseg.errors import InputError
from fastseg.volumes.derived import DerivedVolume
from fastseg.volumes.limits import MAX_FILE_BYTES, check_limit
from fastseg.volumes.locations import parse_slice_key
from fastseg.volumes.model import Grid, Layer, Segmentation, StreamVolume, Volume


class SliceStack(DerivedVolume, StreamVolume):
    """It has no spacing, because no slice states the distance to the next one."""

    def __init__(self, slices: dict[int, StreamVolume]) -> None:
        numbers = sorted(slices)
        self._slices = [slices[number] for number in numbers]
        first = self._slices[0]
        super().__init__(first, os.path.dirname(first.name))
        palettes = [volume.palette for volume in self._slices if volume.palette is not None]
        self.palette = max(palettes, key=len, default=None)
        for volume in self._slices:
            _check_slice(volume, first, self.palette)
        self.dtype = np.result_type(*{volume.dtype for volume in self._slices})
        if any(volume.picture == "lossy" for volume in self._slices):
            self.picture = "lossy"
        grid = first.grid
        plane_axes = tuple(axis for axis in grid.axes if axis)
        self.grid = Grid(
            (len(numbers), *grid.shape[1:]),
            (*plane_axes, 0) if grid.axes == grid.xyz else (0, *plane_axes),
            xyz=(*grid.xyz[:2], 0) if grid.xyz else None,
        )
        size = self.grid.voxels * self.dtype.itemsize
        check_limit(size, MAX_FILE_BYTES, "bytes of voxels", self.name)
        if len({high - low for low, high in pairwise(numbers)}) > 1:
            low, high = max(pairwise(numbers), key=lambda pair: pair[1] - pair[0])
            self.distance_problem = (
                f"its slice numbers are unevenly spaced ({high} follows {low}), so distances"
                " between slices are unknown",
                "Add the missing slices, or use overlap metrics",
            )

    def iterate_buffers(self) -> Iterator[np.ndarray]:
        for volume in self._slices:
            for buffer in volume.iterate_buffers():
                yield buffer.astype(self.dtype, copy=False)


def stack_slices(
    sources: Mapping[str, Any], open_slice: Callable[[Any], Segmentation]
) -> Segmentation:
    """Stack the files of a mapping whose keys come from `format_slice_key`."""
    slices_by_structure: dict[str, dict[int, StreamVolume]] = {}
    for key, source in sources.items():
        structure, number = parse_slice_key(key) or ("", 0)
        image = open_slice(source)
        volume = image.layers[0].volume
        is_plane = len(image.layers) == volume.channels == volume.grid.shape[0] == 1
        if not (is_plane and isinstance(volume, StreamVolume)):
            cause = "it matches {slice}, but is not a 2D image file"
            raise InputError(image.name, cause, "Use {case} or {label} for whole volumes")
        slices_by_structure.setdefault(structure, {})[number] = volume
    layers = tuple(
        Layer(SliceStack(slices), structure=structure or None)
        for structure, slices in slices_by_structure.items()
    )
    return Segmentation(
        layers[0].volume.name,
        layers,
        by_name="" not in slices_by_structure,
        slice_numbers=tuple(next(iter(slices_by_structure.values()))),
    )


def check_slice_numbers(reference: Segmentation, prediction: Segmentation) -> None:
    """Stacks of equal depth with different numbers would be scored against shifted slices."""
    expected, actual = set(reference.slice_numbers), set(prediction.slice_numbers)
    if not (expected and actual) or expected == actual:
        return
    if missing := expected - actual:
        cause = f"it lacks {len(missing)} of the reference's slices, such as slice {min(missing)}"
    else:
        cause = f"it has slice {min(actual - expected)}, which the reference lacks"
    remedy = "Save one file for each reference slice, with the same number"
    raise InputError(prediction.name, cause, remedy)


def _check_slice(volume: Volume, first: Volume, palette: np.ndarray | None) -> None:
    differences = {
        "shape": volume.grid.shape != first.grid.shape,
        "axis order": (volume.grid.axes, volume.grid.xyz) != (first.grid.axes, first.grid.xyz),
        "value scale": volume.scale != first.scale,
        "palette": not (
            volume.palette is None
            or palette is None
            or np.array_equal(volume.palette, palette[: len(volume.palette)])
        ),
    }
    for quantity, differs in differences.items():
        if differs:
            cause = f"its {quantity} differs from that of the case's other slices"
            raise InputError(volume.name, cause, f"Save all slices with the same {quantity}")
