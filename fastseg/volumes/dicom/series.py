"""A series of single-frame CT, MR or PET files as one volume."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pydicom
from pydicom.pixels import apply_rescale
from pydicom.tag import BaseTag

from fastseg.errors import InputError
from fastseg.volumes.dicom.datasets import (
    check_decoder,
    get_raw_value,
    parse_decimals,
    translate_dicom_errors,
)
from fastseg.volumes.formats.grids import LPS, make_affine, make_xyz_grid
from fastseg.volumes.limits import MAX_PLANE_BYTES, check_limit
from fastseg.volumes.model import Grid, StreamVolume

_IMAGE_TYPE, _INSTANCE_UID, _THICKNESS = 0x00080008, 0x00080018, 0x00180050
_SERIES_UID, _POSITION, _ORIENTATION, _FRAME_UID = 0x0020000E, 0x00200032, 0x00200037, 0x00200052
_FRAME_COUNT, _PIXEL_SPACING = 0x00280008, 0x00280030
_POSITION_TOLERANCE = 0.1  # voxels; scanners round positions to as little as 0.1 mm
_NIFTI_REMEDY = "Convert the scan to NIfTI or NRRD on a regular grid, and give that as --images"


class _SliceHeader(NamedTuple):
    path: str
    instance_uid: bytes
    series_uid: str
    frame_of_reference: str
    is_localizer: bool
    is_multiframe: bool
    position: bytes
    orientation: bytes
    pixel_spacing: bytes
    thickness: bytes
    size: tuple[int, int]  # columns and rows


class SeriesVolume(StreamVolume):
    """The intensities of a series, after each slice's own rescaling."""

    def __init__(self, name: str, grid: Grid, paths: list[str]) -> None:
        self.name, self.grid, self.dtype = name, grid, np.dtype(np.float32)
        self._paths = paths

    def iterate_buffers(self) -> Iterator[np.ndarray]:
        for path in self._paths:
            with translate_dicom_errors(path, "a DICOM image"):
                dataset = pydicom.dcmread(path, force=True)
                check_decoder(dataset.file_meta.TransferSyntaxUID, path)
                values = apply_rescale(dataset.pixel_array, dataset)
                plane = values.astype(self.dtype).reshape(self.grid.shape[1:])
            yield plane.ravel()


def read_series(
    name: str, paths: Sequence[str], series_uids: Collection[str], frames: Collection[str]
) -> SeriesVolume:
    """Read the headers of `paths`. Of several series, prefer `series_uids`, and then `frames`."""
    headers = [_read_header(path) for path in paths]
    headers = [header for header in headers if not header.is_localizer] or headers
    headers = (
        [header for header in headers if header.series_uid in series_uids]
        or [header for header in headers if header.frame_of_reference in frames]
        or headers
    )
    series: dict[str, dict[object, _SliceHeader]] = defaultdict(dict)
    for header in headers:  # a second copy of a file is not another slice
        series[header.series_uid].setdefault((header.instance_uid, header.position), header)
    if len(series) > 1:
        raise InputError(
            name,
            f"it holds {len(series)} image series, and no structure set refers to just one of them",
            "Give --images a directory that holds only the series that was contoured",
        )
    with translate_dicom_errors(name, "a DICOM series"):
        return _stack_slices(name, list(series.popitem()[1].values()))


def _read_header(path: str) -> _SliceHeader:
    def is_past_geometry(tag: BaseTag, value_representation: str | None, length: int) -> bool:
        return int(tag) > _PIXEL_SPACING

    with translate_dicom_errors(path, "a DICOM image"), open(path, "rb") as file:
        dataset = pydicom.filereader.read_partial(file, is_past_geometry, force=True)
        return _SliceHeader(
            path,
            get_raw_value(dataset, _INSTANCE_UID),
            get_raw_value(dataset, _SERIES_UID).decode("ascii"),
            get_raw_value(dataset, _FRAME_UID).decode("ascii"),
            b"LOCALIZER" in get_raw_value(dataset, _IMAGE_TYPE),
            int(get_raw_value(dataset, _FRAME_COUNT) or 1) > 1,
            get_raw_value(dataset, _POSITION),
            get_raw_value(dataset, _ORIENTATION),
            get_raw_value(dataset, _PIXEL_SPACING),
            get_raw_value(dataset, _THICKNESS),
            (int(dataset.Columns), int(dataset.Rows)),
        )


def _stack_slices(name: str, headers: list[_SliceHeader]) -> SeriesVolume:
    first = headers[0]
    if any(header.is_multiframe for header in headers):
        raise InputError(name, "multi-frame DICOM images are not supported", _NIFTI_REMEDY)
    check_limit(4 * first.size[0] * first.size[1], MAX_PLANE_BYTES, "bytes in a slice", name)
    planes = np.array(
        [
            [*parse_decimals(orientation), *parse_decimals(spacing), *size]
            for orientation, spacing, size in dict.fromkeys(
                (header.orientation, header.pixel_spacing, header.size) for header in headers
            )
        ]
    )
    if not np.allclose(planes, planes[0], rtol=0, atol=2e-4):
        raise InputError(name, "its slices differ in orientation, spacing or size", _NIFTI_REMEDY)
    in_plane = planes[0, :6].reshape(2, 3)
    pixel_spacing = planes[0, [7, 6]]  # DICOM gives the distance between rows first
    normal = np.cross(*in_plane)
    positions = np.array([parse_decimals(header.position) for header in headers])
    order = np.argsort(positions @ normal)
    positions = positions[order]
    gaps = np.diff(positions @ normal)
    if len(gaps):
        slice_vector = (positions[-1] - positions[0]) / len(gaps)  # follows a gantry tilt
    else:
        slice_vector = normal * (float(first.thickness or 0) or 1.0)
    if (gaps < 1e-3).any():
        cause = "several of its slices have the same position, as in a time series"
        raise InputError(name, cause, "Give --images a directory that holds one time point")
    directions = np.vstack([in_plane * pixel_spacing[:, None], slice_vector])
    affine = make_affine(directions, positions[0].tolist(), LPS)
    grid = make_xyz_grid(name, (*first.size, len(headers)), affine=affine)
    residuals = positions - positions[0] - np.arange(len(headers))[:, None] * slice_vector
    if np.abs(np.linalg.solve(directions.T, residuals.T)).max() > _POSITION_TOLERANCE:
        raise InputError(
            name,
            f"its slices are not evenly spaced ({gaps.min():.4g} to {gaps.max():.4g} mm apart)",
            "If files are missing, export the series again; otherwise give --images a volume"
            " whose slices are those of the contours",
        )
    volume = SeriesVolume(name, grid, [headers[index].path for index in order])
    volume.frame_of_reference = first.frame_of_reference
    return volume
