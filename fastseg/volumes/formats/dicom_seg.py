"""DICOM SEG: binary, fractional and label-map segmentations, through pydicom.

A file holds only the frames that are not empty, in any order, each with its own position.
"""

import dataclasses
import os
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import pydicom
from pydicom.pixels import as_pixel_options, get_decoder
from pydicom.uid import UID, AllTransferSyntaxes, DeflatedExplicitVRLittleEndian

from fastseg.errors import InputError
from fastseg.volumes.dicom.datasets import check_decoder
from fastseg.volumes.files import translate_read_errors
from fastseg.volumes.formats.grids import LPS, is_same_spacing, make_affine, make_xyz_grid
from fastseg.volumes.grid_matching import TOLERANCE
from fastseg.volumes.limits import (
    DAMAGED_REMEDY,
    MAX_DICOM_SLICES,
    MAX_FILE_BYTES,
    MAX_LAYERS,
    MAX_PLANE_BYTES,
    check_limit,
)
from fastseg.volumes.model import Grid, Layer, Segmentation, StreamVolume

_EXPORT_REMEDY = "Export it on a regular grid, as NIfTI or NRRD"


@dataclass(frozen=True)
class _PixelData:
    """The location and encoding of a file's frames."""

    path: str
    start: int
    syntax: UID
    options: dict[str, Any]  # rows, columns, bits and the like, as pydicom's decoders take them

    @property
    def pixel_count(self) -> int:
        return self.options["rows"] * self.options["columns"]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("<u2" if self.options["bits_allocated"] == 16 else np.uint8)

    def read(self, indices: list[int]) -> Generator[np.ndarray]:
        with open(self.path, "rb") as file:
            if self.syntax.is_encapsulated:
                file.seek(self.start)
                decoder = get_decoder(self.syntax)
                for frame, _ in decoder.iter_array(file, indices=indices, **self.options):
                    yield frame.astype(self.dtype, copy=False).reshape(self.pixel_count)
                return
            bits = self.pixel_count * self.options["bits_allocated"]
            for index in indices:
                # One-bit frames are not padded, so they can start within a byte.
                byte, bit = divmod(index * bits, 8)
                file.seek(self.start + byte)
                frame = np.frombuffer(file.read((bit + bits + 7) // 8), self.dtype)
                if bits == self.pixel_count:
                    frame = np.unpackbits(frame, bitorder="little")[bit : bit + bits]
                yield frame.reshape(self.pixel_count)


class SegmentVolume(StreamVolume):
    """One segment, or a whole label map, whose `background` value is exchanged with 0."""

    def __init__(
        self,
        frames: _PixelData,
        grid: Grid,
        frame_by_slice: dict[int, int],
        max_value: int,
        background: int,
    ) -> None:
        self.name, self.grid, self.dtype = frames.path, grid, frames.dtype
        self.scale = (1 / max_value, 0.0)
        self._frames = frames
        self._background = background
        self._estimated_grid = grid
        self._estimated_frame_by_slice = self._frame_by_slice = frame_by_slice

    def fit_slice_step(self, other: Grid | None) -> bool:
        estimated_grid = self._estimated_grid
        self.grid, self._frame_by_slice = estimated_grid, self._estimated_frame_by_slice
        if other is None or other.affine is None or other.spacing is None or other.ndim < 3:
            return False
        assert estimated_grid.affine is not None and estimated_grid.spacing is not None
        # The other grid's axis that is nearest to the slice direction.
        directions = other.affine[:3, :3] / other.spacing
        step = other.spacing[np.abs(estimated_grid.affine[:3, 0] @ directions).argmax()]
        if not is_same_spacing(sorted((step, *estimated_grid.spacing[1:])), sorted(other.spacing)):
            return False
        ratio = estimated_grid.spacing[0] / step
        positions = np.array([*self._estimated_frame_by_slice, estimated_grid.shape[0] - 1]) * ratio
        *slices, last_slice = np.rint(positions).astype(int).tolist()
        is_on_slices = np.abs(positions - np.rint(positions)).max() <= TOLERANCE
        if not is_on_slices or last_slice >= MAX_DICOM_SLICES or len(set(slices)) < len(slices):
            return False
        affine = estimated_grid.affine.copy()
        affine[:3, 0] /= ratio
        shape = (last_slice + 1, *estimated_grid.shape[1:])
        spacing = (step, *estimated_grid.spacing[1:])
        self.grid = dataclasses.replace(estimated_grid, shape=shape, spacing=spacing, affine=affine)
        self._frame_by_slice = dict(
            zip(slices, self._estimated_frame_by_slice.values(), strict=True)
        )
        return True

    def iterate_buffers(self) -> Iterator[np.ndarray]:
        empty = np.zeros(self._frames.pixel_count, self.dtype)
        frame_by_slice, background = self._frame_by_slice, self._background
        indices = [frame for _, frame in sorted(frame_by_slice.items())]
        with (
            translate_read_errors(self.name, "DICOM SEG"),
            closing(self._frames.read(indices)) as frames,
        ):
            for index in range(self.grid.shape[0]):
                frame = next(frames) if index in frame_by_slice else empty
                if background and index in frame_by_slice:
                    frame = np.where(frame == 0, background, frame * (frame != background))
                yield frame


def read(path: str) -> Segmentation:
    try:
        return _read_segmentation(path)
    except TypeError as error:  # an empty or multi-valued element, where one number is required
        raise ValueError(f"an element has an invalid value: {error}") from error


def _read_segmentation(path: str) -> Segmentation:
    dataset, frames = _read_header(path)
    groups = list(dataset.get("PerFrameFunctionalGroupsSequence", ()))
    if len(groups) != frames.options["number_of_frames"]:
        raise InputError(
            path,
            "PerFrameFunctionalGroupsSequence does not give a position for each frame",
            _EXPORT_REMEDY,
        )
    shared = (dataset.get("SharedFunctionalGroupsSequence") or [pydicom.Dataset()])[0]
    grid, slices, is_estimated = _fit_grid(dataset, shared, groups, path)
    names = {
        int(segment.SegmentNumber): str(segment.get("SegmentLabel") or segment.SegmentNumber)
        for segment in dataset.SegmentSequence
    }
    is_label_map = dataset.SegmentationType == "LABELMAP"
    frames_by_segment: dict[int, dict[int, int]] = (
        {0: {}} if is_label_map else {number: {} for number in names}
    )
    check_limit(len(frames_by_segment), MAX_LAYERS, "segments", path)
    check_limit(
        len(frames_by_segment) * grid.voxels, MAX_FILE_BYTES, "voxels in its segments", path
    )
    for frame, (group, index) in enumerate(zip(groups, slices, strict=True)):
        segment = 0
        if not is_label_map:
            segment = _get_functional_group(
                "SegmentIdentification", group, shared, path
            ).ReferencedSegmentNumber
        if segment not in frames_by_segment:
            cause = f"a frame refers to segment {segment}, which SegmentSequence lacks"
            raise InputError(path, cause, DAMAGED_REMEDY)
        if frames_by_segment[segment].setdefault(index, frame) != frame:
            raise InputError(
                path, f"segment {segment} has two frames at one position", _EXPORT_REMEDY
            )
    max_value = (
        int(dataset.MaximumFractionalValue) if dataset.SegmentationType == "FRACTIONAL" else 1
    )
    background = int(dataset.get("PixelPaddingValue") or 0) if is_label_map else 0
    volumes = {
        number: SegmentVolume(frames, grid, frame_by_slice, max_value, background)
        for number, frame_by_slice in frames_by_segment.items()
    }
    for volume in volumes.values():
        volume.has_estimated_step = is_estimated
        volume.frame_of_reference = str(dataset.get("FrameOfReferenceUID") or "")
    if is_label_map:
        names = {
            number or background: name for number, name in names.items() if number != background
        }
        return Segmentation(path, (Layer(volumes[0], names, cropped=True),), by_name=True)
    layers = (
        Layer(volumes[number], structure=names[number], cropped=True, number=number)
        for number in volumes
    )
    return Segmentation(path, tuple(layers), by_name=True)


def _read_header(path: str) -> tuple[pydicom.Dataset, _PixelData]:
    try:
        syntax = pydicom.filereader.read_file_meta_info(path).TransferSyntaxUID
    except pydicom.errors.InvalidDicomError as error:
        cause = "it lacks the preamble and the DICM prefix of a DICOM Part 10 file"
        raise InputError(path, cause, "Export it as a Part 10 file") from error
    if not isinstance(syntax, UID):
        raise ValueError("its TransferSyntaxUID is not a UID")
    if syntax not in AllTransferSyntaxes:
        cause = f"pydicom {pydicom.__version__} does not support its transfer syntax, {syntax.name}"
        raise InputError(path, cause, "Export it uncompressed, as Explicit VR Little Endian")
    # pydicom would inflate the first of these whole, without a bound.
    if syntax == DeflatedExplicitVRLittleEndian or not syntax.is_little_endian:
        raise InputError(
            path,
            f"the transfer syntax {syntax.name} is not supported",
            "Convert it with: dcmconv +te",
        )
    dataset = pydicom.dcmread(path, defer_size=1 << 10)
    if dataset.get("Modality", "SEG") != "SEG":
        raise InputError(
            path,
            f"it is DICOM {dataset.Modality}, not a segmentation (SEG or RTSTRUCT)",
            "Give the directory that holds the patient's files; a scan belongs in --images",
        )
    if "SurfaceSequence" in dataset or dataset.get("SegmentationType") == "HEIGHTMAP":
        cause = "it is a surface or height map segmentation, which has no voxels"
        raise InputError(path, cause, _EXPORT_REMEDY)
    element: Any = dataset.get_item("PixelData", keep_deferred=True)
    if element is None:
        raise EOFError
    for keyword in ("Rows", "Columns", "BitsAllocated", "SamplesPerPixel"):
        if keyword not in dataset:
            raise ValueError(f"the required element {keyword} is missing")
    frames = _PixelData(path, element.value_tell, syntax, as_pixel_options(dataset))
    bits = frames.options["bits_allocated"]
    if bits not in (1, 8, 16) or frames.options["samples_per_pixel"] != 1:
        raise ValueError("expected SamplesPerPixel 1 and BitsAllocated 1, 8 or 16")
    check_limit(
        frames.pixel_count * frames.dtype.itemsize, MAX_PLANE_BYTES, "bytes in a frame", path
    )
    if syntax.is_encapsulated:
        check_decoder(syntax, path)
    else:
        size = (frames.pixel_count * bits * frames.options["number_of_frames"] + 7) // 8
        if size > min(element.length, os.path.getsize(path) - frames.start):
            raise InputError(path, "the file is truncated, or its header is wrong", DAMAGED_REMEDY)
        if frames.pixel_count * bits % 8 and (
            evidence := _find_padding_evidence(dataset, frames, element.length, size)
        ):
            raise InputError(
                path,
                f"{evidence}, so its 1-bit frames may be padded to whole bytes, which DICOM"
                " forbids",
                "Export it as a FRACTIONAL segmentation, or as NIfTI or NRRD",
            )
    return dataset, frames


def _find_padding_evidence(
    dataset: pydicom.Dataset, frames: _PixelData, length: int, packed_length: int
) -> str | None:
    """Return what suggests that each 1-bit frame starts at a new byte, or None."""
    if length > packed_length + packed_length % 2:
        return f"its PixelData has {length:,} bytes where {packed_length:,} are expected"
    # The padding of a few frames can fit within the packed length.
    pixel_count, frame_count = frames.pixel_count, frames.options["number_of_frames"]
    frame_bytes = (pixel_count + 7) // 8
    if frame_count == 1 or frame_count * frame_bytes > length:
        return None
    data = dataset.PixelData[: frame_count * frame_bytes]
    if any(byte >> pixel_count % 8 for byte in data[frame_bytes - 1 :: frame_bytes]):
        return None  # padding bits would be 0
    if pixel_count < 8 and "highdicom" in str(dataset.file_meta.get("ImplementationVersionName")):
        return "highdicom wrote it with fewer than 8 pixels per frame"
    # highdicom pads an odd length with the character 0.
    data = data[:packed_length] + data[packed_length:].removesuffix(b"0")
    if int.from_bytes(data, "little") >> pixel_count * frame_count:
        return "its PixelData has non-zero bits after the last pixel"
    return None


def _get_functional_group(
    name: str, group: pydicom.Dataset, shared: pydicom.Dataset, path: str
) -> pydicom.Dataset:
    """Return the functional group `name` of a frame, or else the shared one."""
    items = group.get(name + "Sequence") or shared.get(name + "Sequence")
    if not items:
        cause = f"a frame has no {name}Sequence, so its geometry or segment is unknown"
        raise InputError(path, cause, _EXPORT_REMEDY)
    return items[0]


def _fit_grid(
    dataset: pydicom.Dataset, shared: pydicom.Dataset, groups: list[pydicom.Dataset], path: str
) -> tuple[Grid, list[int], bool]:
    """Return the frames' bounding grid, their slice indices, and whether the step is estimated."""

    def get_frame_values(name: str, attribute: str) -> np.ndarray:
        return np.array(
            [_get_functional_group(name, group, shared, path)[attribute].value for group in groups],
            float,
        )

    def get_common_value(name: str, attribute: str) -> np.ndarray:
        if name + "Sequence" in shared:
            return np.array(
                _get_functional_group(name, shared, shared, path)[attribute].value, float
            )
        values = get_frame_values(name, attribute)
        if not np.allclose(values, values[0], atol=1e-5):
            raise InputError(path, f"its frames differ in {attribute}", _EXPORT_REMEDY)
        return values[0]

    in_plane = get_common_value("PlaneOrientation", "ImageOrientationPatient").reshape(2, 3)
    # DICOM gives the distance between rows first.
    spacing = get_common_value("PixelMeasures", "PixelSpacing")[::-1]
    positions = get_frame_values("PlanePosition", "ImagePositionPatient")
    normal = np.cross(*in_plane)
    slice_positions = positions @ normal
    origin = positions[slice_positions.argmin()]
    slice_positions -= slice_positions.min()
    measures = _get_functional_group("PixelMeasures", groups[0], shared, path)
    declared_step = abs(float(measures.get("SpacingBetweenSlices") or 0))
    thickness = float(measures.get("SliceThickness") or 0)
    for step in _list_slice_steps(declared_step, thickness, slice_positions):
        slices = np.rint(slice_positions / step)
        last_slice = slices.max()
        # Measured from first to last slice, which minimizes rounding and follows a gantry tilt.
        slice_vector = (
            (positions[slice_positions.argmax()] - origin) / last_slice
            if last_slice
            else normal * step
        )
        directions = np.vstack([in_plane * spacing[:, None], slice_vector])
        residuals = np.linalg.solve(
            directions.T, (positions - origin - slices[:, None] * slice_vector).T
        )
        if np.abs(residuals).max() <= TOLERANCE:
            check_limit(int(last_slice) + 1, MAX_DICOM_SLICES, "slices", path)
            sizes = (dataset.Columns, dataset.Rows, int(last_slice) + 1)
            affine = make_affine(directions, origin.tolist(), LPS)
            grid = make_xyz_grid(path, sizes, affine=affine, spacing=(*spacing, step))
            # If most frames are adjacent and touch or overlap, no slice can be between them.
            gaps = np.diff(np.unique(slices))
            is_contiguous = _is_majority((gaps == 1).sum(), len(gaps)) and step < 1.01 * thickness
            return grid, slices.astype(int).tolist(), step != declared_step and not is_contiguous
    raise InputError(path, "its frames are not evenly spaced", _EXPORT_REMEDY)


def _is_majority(count: int, total: int) -> bool:
    return count >= 2 and 2 * count >= total


def _list_slice_steps(
    declared_step: float, thickness: float, slice_positions: np.ndarray
) -> list[float]:
    """Return candidate slice steps, most reliable first. The thickness often differs."""
    gaps = np.diff(np.unique(slice_positions))
    gaps = gaps[gaps > 1e-3]
    if not len(gaps):
        return [declared_step or thickness or 1.0]
    # The mean of the smallest gaps is closer to the true step than the smallest one is.
    shortest = gaps[gaps < 1.1 * gaps.min()]
    smallest = float(shortest.mean())
    # Empty frames are omitted, so a gap is evidence of the step only if it is the most frequent.
    is_majority = _is_majority(len(shortest), len(gaps))
    estimates = (smallest, thickness) if is_majority else (thickness, smallest)
    return [step for step in (declared_step, *estimates) if step > 1e-3]
