"""Write an array on a reference's grid as a NIfTI file."""

from pathlib import Path

import nibabel
import numpy as np

from fastseg.rle.box import Box
from fastseg.volumes.model import Grid

MAX_NIFTI_VOXELS = 1 << 31
_MAX_NIFTI1_SIZE = 32767


def write_nifti(volume: np.ndarray, grid: Grid, box: Box, path: Path) -> None:
    """Write `volume`, which covers `box`, with its axes in the order that users of `grid` see."""
    order = [*grid.axes, *(axis for axis in range(3) if axis not in grid.axes)]
    affine = np.eye(4)
    if grid.affine is None:
        # Viewers built on ITK place an image without a position at the origin of LPS space.
        xyz = [*grid.xyz, *(axis for axis in order if axis not in grid.xyz)] if grid.xyz else order
        signs = (-1, -1, 1) if grid.xyz else (1, 1, 1)
        affine[:3, :3] = np.diag(signs) @ np.diag(grid.spacing or (1, 1, 1))[xyz]
    else:
        affine[:] = grid.affine
    affine[:3, 3] += affine[:3, :3] @ box.low
    array = volume.transpose(order)
    image_type = nibabel.Nifti2Image if max(box.shape) > _MAX_NIFTI1_SIZE else nibabel.Nifti1Image
    image = image_type(array[..., 0] if grid.ndim == 2 else array, affine[:, [*order, 3]])
    image.set_qform(image.affine, "scanner")
    image.set_sform(image.affine, "scanner")
    image.header.set_xyzt_units("mm" if grid.spacing else "unknown")
    image.to_filename(path)
