"""The layout of nnU-Net's `case.npz`, which has no geometry, from its sibling files.

nnU-Net saves probabilities as its image reader returned the scan: as stored, or reoriented to
RAS. It always saves the label file as the scan is stored. `case.pkl` names the reader's choice,
and is only searched as bytes, since unpickling would run code.
"""

import dataclasses
import os
from importlib import import_module

import numpy as np

from fastseg.errors import InputError
from fastseg.volumes.files import translate_read_errors
from fastseg.volumes.limits import MAX_HEADER_BYTES
from fastseg.volumes.model import Grid, StreamVolume, Triple, to_triple

_LABEL_READERS = {".nii.gz": "nifti", ".nii": "nifti", ".nrrd": "nrrd", ".mha": "metaimage"}
# The keys that NibabelIOWithReorient and SimpleITKIOWithReorient add to the properties.
_REORIENTED_KEYS = b"reoriented_affine", b"original_orientation"
_USE_LABEL_FILE = "Score the label file that nnU-Net saved with it"


def list_companion_files(path: str) -> list[str]:
    stem = path[: -len(".npz")]
    return list(filter(os.path.isfile, (stem + suffix for suffix in (*_LABEL_READERS, ".pkl"))))


def locate_probabilities(volume: StreamVolume, *, may_be_cropped: bool) -> None:
    """Give the volume the geometry of its label file, in the layout in which it was saved."""
    stem = volume.name[: -len(".npz")]
    if may_be_cropped:
        explanation = "nnU-Net version 1 crops its softmax to the scan's non-zero bounding box"
        volume.shape_advice = explanation, _USE_LABEL_FILE
    is_reoriented = _search_properties(stem + ".pkl")
    labels = _open_label_file(stem)
    grids = []
    if labels is not None and volume.grid.axes == (2, 1, 0):
        cause = "it is in Fortran order, so the geometry of its label file cannot be applied"
        raise InputError(volume.name, cause, "Save it again after numpy.ascontiguousarray")
    if labels is not None and volume.grid.axes == (0, 1, 2):
        order, flips = _find_ras_layout(labels.grid)
        ras = _reorient_grid(labels.grid, order, flips)
        grids = (
            [labels.grid, ras] if is_reoriented is None else [ras if is_reoriented else labels.grid]
        )
        grids = [grid for grid in grids if grid.shape == volume.grid.shape]
        if len(grids) == 2 and _fits_reoriented_labels(volume, labels, order, flips):
            grids = [ras]
    if grids:
        volume.grid = dataclasses.replace(grids[0], axes=volume.grid.axes)
    elif is_reoriented:
        raise InputError(
            volume.name,
            "nnU-Net saved it reoriented to RAS, and no label file of its shape lies beside it "
            "to give its geometry",
            "Put the label file that nnU-Net saved with it in the same directory",
        )


def _search_properties(path: str) -> bool | None:
    """Return whether the properties show a reorienting reader, or None if they do not say."""
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        content = file.read(MAX_HEADER_BYTES)
    if any(key in content for key in _REORIENTED_KEYS):
        return True
    return False if b"sitk_stuff" in content or b"nibabel_stuff" in content else None


def _open_label_file(stem: str) -> StreamVolume | None:
    for extension, module in _LABEL_READERS.items():
        if os.path.isfile(stem + extension):
            reader = import_module(f"fastseg.volumes.formats.{module}")
            with translate_read_errors(stem + extension, "a label file"):
                volume = reader.read(stem + extension).layers[0].volume
            has_position = volume.grid.affine is not None and volume.grid.ndim == 3
            return volume if has_position and volume.channels == 1 else None
    return None


def _find_ras_layout(grid: Grid) -> tuple[Triple, list[bool]]:
    """Return the storage axes nearest to S, A and R, and whether each runs backwards."""
    assert grid.affine is not None
    from nibabel.orientations import io_orientation  # slow to import, and rarely needed

    orientation = io_orientation(grid.affine[:, [2, 1, 0, 3]])[::-1]
    order = np.argsort(-orientation[:, 0])
    return to_triple(order.tolist()), (orientation[order, 1] < 0).tolist()


def _reorient_grid(grid: Grid, order: Triple, flips: list[bool]) -> Grid:
    shape = to_triple(grid.shape[axis] for axis in order)
    to_stored = np.eye(4)[:, [*order, 3]]
    for axis in np.flatnonzero(flips).tolist():
        to_stored[order[axis], [axis, 3]] = -1, shape[axis] - 1
    assert grid.affine is not None and grid.spacing is not None
    return dataclasses.replace(
        grid,
        shape=shape,
        spacing=to_triple(grid.spacing[axis] for axis in order),
        affine=grid.affine @ to_stored,
        alternate_affines=tuple(affine @ to_stored for affine in grid.alternate_affines),
    )


def _fits_reoriented_labels(
    volume: StreamVolume, labels: StreamVolume, order: Triple, flips: list[bool]
) -> bool:
    """Whether `volume` agrees far better with `labels` after that reorientation than as stored."""
    if order == (0, 1, 2) and not any(flips):
        return False
    ids, channels = _read_label_ids(labels), _find_predicted_channels(volume)
    reoriented_ids = np.flip(ids.transpose(order), tuple(np.flatnonzero(flips).tolist()))
    return 2 * _count_conflicts(channels, reoriented_ids) < _count_conflicts(channels, ids)


def _read_label_ids(labels: StreamVolume) -> np.ndarray:
    """Return the label ids modulo 256, which is enough to tell two layouts apart."""
    buffers = [
        np.nan_to_num(buffer).astype(np.int64).astype(np.uint8)
        for buffer in labels.iterate_buffers()
    ]
    return np.concatenate(buffers).reshape(labels.grid.shape)


def _find_predicted_channels(volume: StreamVolume) -> np.ndarray:
    """Return 1 + the last channel above 0.5 in each voxel, which decides a softmax or regions."""
    predicted_channels = np.zeros(volume.grid.voxels, np.uint8)
    for channel, offset, buffer in volume.iterate_channel_buffers():
        predicted_channels[offset : offset + len(buffer)][buffer > 0.5] = (channel + 1) % 256
    return predicted_channels.reshape(volume.grid.shape)


def _count_conflicts(predicted_channels: np.ndarray, ids: np.ndarray) -> int:
    """Count the voxels whose id is not the most frequent one for their predicted channel."""
    counts = np.zeros(256 * 256, np.int64)
    for channel_slice, id_slice in zip(predicted_channels, ids, strict=True):
        pairs = channel_slice.astype(np.intp) * 256 + id_slice
        counts += np.bincount(pairs.ravel(), minlength=len(counts))
    return int(predicted_channels.size - counts.reshape(256, 256).max(axis=1).sum())
