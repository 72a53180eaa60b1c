"""nifti-zarr: an OME-Zarr image with a NIfTI header in the array `nifti`."""

from typing import Any

import numpy as np
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header

from fastseg.volumes.formats.nifti import make_header_grid
from fastseg.volumes.limits import MAX_HEADER_BYTES, check_limit
from fastseg.volumes.model import Grid
from fastseg.volumes.zarr.array import ZarrArray, ZarrVolume
from fastseg.volumes.zarr.files import StoreFiles
from fastseg.volumes.zarr.layout import Node
from fastseg.volumes.zarr.ome import ResolutionLevel


def read_header(files: StoreFiles, prefix: str, node: Node, name: str) -> Any:
    document = node.array
    if document is None:
        raise ValueError("nifti is not an array")
    if document["zarr_format"] == 2 and document["dtype"].startswith("|S"):  # one string of bytes
        size = [int(document["dtype"][2:])]
        document = document | {"dtype": "|u1", "shape": size, "chunks": size, "fill_value": 0}
    check_limit(document["shape"][0], MAX_HEADER_BYTES, "bytes of header", name)
    raw = ZarrArray(files, prefix + "nifti/", Node(document, {}), name).read_vector().tobytes()
    for header_type in (Nifti1Header, Nifti2Header):
        if header_type.may_contain_header(raw):
            return header_type(raw[: header_type.sizeof_hdr], check=False)
    raise ValueError("its nifti array holds no NIfTI header")


def apply_header(
    volume: ZarrVolume,
    header: Any,
    level: ResolutionLevel,
    finest: ResolutionLevel,
    space: list[int],
) -> tuple[str, ...]:
    """The header of nifti-zarr overrides the OME metadata, and describes the finest level."""
    grid = volume.grid
    zyx = list(grid.xyz or grid.axes[::-1])[::-1]
    sizes = tuple(grid.shape[axis] for axis in zyx[::-1])
    header_grid, notes = make_header_grid(header, sizes, volume.name)
    # From this level's indices to the finest level's, on the storage axes.
    steps, shift = np.ones(3), np.zeros(3)
    steps[list(grid.axes)] = (level.scale / finest.scale)[space]
    shift[list(grid.axes)] = ((level.offset - finest.offset) / finest.scale)[space]
    source = np.argsort([*[0][: 3 - grid.ndim], *zyx])
    spacing = affine = None
    if header_grid.spacing is not None:
        spacing = tuple((np.array(header_grid.spacing)[source] * steps).tolist())
    if header_grid.affine is not None:
        affine = header_grid.affine[:, [*source, 3]]
        affine[:3, 3] += affine[:3, :3] @ shift
        affine[:3, :3] *= steps
    volume.grid = Grid(grid.shape, grid.axes, spacing, affine, True, tuple(zyx[::-1]))
    slope, intercept = header.get_slope_inter()
    if slope is not None:
        volume.scale = (slope, intercept)
    return notes
