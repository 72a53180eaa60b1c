"""TIFF masks and stacks, through tifffile, a page at a time."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from fastseg.errors import InputError
from fastseg.volumes.arrays import split_channels
from fastseg.volumes.files import translate_read_errors
from fastseg.volumes.formats.grids import get_unit_length_mm
from fastseg.volumes.formats.pictures import (
    ORIENTATION_TAG,
    apply_orientation,
    extract_gray,
    has_shuffled_grays,
    is_transposed,
)
from fastseg.volumes.limits import (
    DAMAGED_REMEDY,
    MAX_FILE_BYTES,
    MAX_PLANE_BYTES,
    check_dtype,
    check_limit,
)
from fastseg.volumes.model import Grid, Layer, Segmentation, StreamVolume, Volume
from fastseg.volumes.palettes import COLOR_REMEDY, check_palette, find_used_indices
from fastseg.volumes.streams import FileVolume, Payload

_JPEG_COMPRESSIONS = (6, 7, 34892)

_log_records: ContextVar[list[logging.LogRecord] | None] = ContextVar(
    "tifffile_log_records", default=None
)


def _capture_log_record(record: logging.LogRecord) -> bool:
    records = _log_records.get()
    if records is not None:
        records.append(record)
    return records is None


logging.getLogger("tifffile").addFilter(_capture_log_record)


@contextmanager
def _raise_logged_errors() -> Iterator[None]:
    """Raise ValueError for damage that tifffile only logs, such as missing pages."""
    records: list[logging.LogRecord] = []
    token = _log_records.set(records)
    try:
        yield
    finally:
        _log_records.reset(token)
    for record in records:
        if record.levelno >= logging.ERROR or "missing" in record.getMessage():
            raise ValueError(record.getMessage())


@contextmanager
def _open_tiff(path: str) -> Iterator[tifffile.TiffFile]:
    # These formats, and OME's UUID elements, would make tifffile open other files.
    open_tiff = partial(tifffile.TiffFile, is_mmstack=False, is_ndtiff=False)
    with open(path, "rb") as handle:
        with _raise_logged_errors():
            file = open_tiff(handle)
            if file.ome_metadata:
                xml = _remove_file_references(file.ome_metadata, path)
                handle.seek(0)
                file = open_tiff(handle, omexml=xml)
        with file:
            yield file


def _remove_file_references(xml: str, path: str) -> str:
    """Return OME-XML whose planes all lie in the file itself, even if that was renamed."""
    if "<!ENTITY" in xml:
        raise ValueError("its OME metadata defines entities")
    root = ElementTree.fromstring(xml)
    locations = [element for element in root.iter() if element.tag.endswith("TiffData")]
    if len({uuid.text for location in locations for uuid in location}) > 1:
        cause = "its OME metadata describes a series of several files"
        raise InputError(path, cause, "Save the volume as one file")
    for location in locations:
        del location[:]
    return ElementTree.tostring(root, "unicode")


def _parse_ome_pixels(file: tifffile.TiffFile) -> ElementTree.Element | None:
    """Return the validated OME Pixels element; tifffile allocates whatever size it declares."""
    images = ElementTree.fromstring(file.ome_metadata or "<OME/>").findall(".//{*}Pixels")
    planes = [math.prod(int(image.get(f"Size{axis}", 1)) for axis in "ZCT") for image in images]
    if sum(map(abs, planes)) > len(file.pages) * file.pages.first.samplesperpixel:
        raise ValueError("its OME metadata declares more planes than the file has")
    return images[0] if images else None


def _list_pages(file: tifffile.TiffFile) -> tuple[Any, tuple[int, ...], str]:
    """Return the pages, and the shape and axes of their stack."""
    series = file.series
    if len(series) == 1:
        return series[0], series[0].shape, series[0].axes
    # Pages that were appended one by one are a series each.
    pages: list[Any] = [page for page_series in series for page in page_series]
    pages.sort(key=lambda page: page.index)  # a series groups the pages of one compression
    if file.is_ome or len({(page.shape, page.dtype) for page in pages}) != 1:
        raise InputError(
            file.filehandle.path,
            f"expected 1 image series, got {len(series)}",
            "Save each series in its own file",
        )
    return pages, (len(pages), *pages[0].shape), "Z" + pages[0].axes


class PagedVolume(StreamVolume):
    """A TIFF whose pixels are not one raw array: compressed, tiled, in color or reoriented."""

    def __init__(self, path: str, grid: Grid, keyframe: Any, channels: int, is_color: bool) -> None:
        self.name, self.grid, self.channels = path, grid, channels
        self.dtype = np.dtype(keyframe.dtype)
        self._is_color = is_color
        self._colors = _get_palette(keyframe)
        if self._colors is not None and not has_shuffled_grays(self._colors):
            self.palette = self._colors

    def iterate_buffers(self) -> Iterator[np.ndarray]:
        remaining_voxels = self.channels * self.grid.voxels
        indices: set[int] = set()
        with translate_read_errors(self.name, "TIFF"), _open_tiff(self.name) as file:
            with _raise_logged_errors():
                pages = _list_pages(file)[0]
            for index in range(len(pages)):
                with _raise_logged_errors():
                    page = pages[index]
                    pixels = page.asarray(maxworkers=1)
                values = extract_gray(pixels, self.name) if self._is_color else pixels
                remaining_voxels -= values.size
                if remaining_voxels < 0 or values.dtype != self.dtype:
                    raise ValueError(f"page {index} differs from the header in size or data type")
                self._check_page_colors(_get_palette(page.keyframe), values, index)
                if self.palette is not None:
                    indices |= find_used_indices(values)
                    check_palette(self.palette, sorted(indices), self.name)
                elif self._colors is not None:
                    values = self._colors[values.astype(np.intp), 0].astype(self.dtype)
                values = apply_orientation(values, _get_orientation(page.keyframe))
                yield np.ascontiguousarray(values).reshape(-1)
            if remaining_voxels:
                raise EOFError

    def _check_page_colors(self, colors: np.ndarray | None, values: np.ndarray, index: int) -> None:
        if colors is None and self._colors is None:
            return
        used = sorted(find_used_indices(values))
        if colors is None or self._colors is None or (colors[used] != self._colors[used]).any():
            cause = f"the palette of page {index} differs from that of the first page"
            raise InputError(self.name, cause, COLOR_REMEDY)


def read(path: str) -> Segmentation:
    with _raise_logged_errors(), _open_tiff(path) as file:
        if not file.pages:
            raise EOFError
        ome = _parse_ome_pixels(file)
        pages, shape, axes = _list_pages(file)
        keyframe = pages[0].keyframe
        if keyframe.dtype is None:
            raise ValueError("its sample format is unknown")
        # tifffile stores three slices like this too, but then records the array's shape.
        if "S" in axes[:-1] and not file.is_shaped:
            raise InputError(path, "its colors are stored as separate planes", COLOR_REMEDY)
        is_color = axes.endswith("S")
        if is_color:
            shape, axes = shape[:-1], axes[:-1]
        channels, sizes = _split_shape(shape, axes, path)
        order = (0, 1, 2)[-len(sizes) :]
        depth, height, width = (1, *sizes)[-3:]
        spacing, orientation = _read_spacing(file, ome, len(sizes)), _get_orientation(keyframe)
        if is_transposed(orientation):
            height, width = width, height
            spacing = spacing and (spacing[0], spacing[2], spacing[1])
        names, xyz = axes[-len(sizes) :], order[::-1]
        if sorted(names) == list("XYZ"[: len(names)]):
            xyz = tuple(order[names.index(name)] for name in sorted(names))
        grid = Grid((depth, height, width), order, spacing, xyz=xyz)
        volume: Volume
        is_as_stored = not is_color and orientation == 1 and _get_palette(keyframe) is None
        if is_as_stored and (start := getattr(pages, "dataoffset", None)) is not None:
            payload = Payload(path, "raw", start, footer=os.path.getsize(path))
            dtype = np.dtype(keyframe.dtype).newbyteorder(file.byteorder)
            volume = FileVolume(path, grid, dtype, payload, channels)
        else:
            _check_pages(list(pages), keyframe, path)
            volume = PagedVolume(path, grid, keyframe, channels, is_color)
    volume.picture = "lossy" if keyframe.compression in _JPEG_COMPRESSIONS else "lossless"
    return Segmentation(path, (Layer(volume),))


def _get_orientation(page: Any) -> int:
    return page.tags.valueof(ORIENTATION_TAG, 1)


def _get_palette(page: Any) -> np.ndarray | None:
    if page.photometric != tifffile.PHOTOMETRIC.PALETTE or page.colormap is None:
        return None
    # The specification asks for 16-bit colors, but some writers store 8-bit ones.
    colors = np.asarray(page.colormap).T
    return (colors >> 8 if colors.max() > 255 else colors).astype(np.uint8)


def _split_shape(shape: tuple[int, ...], axes: str, path: str) -> tuple[int, tuple[int, ...]]:
    if axes == "CYX":
        return shape[0], shape[1:]
    if len(axes) > 3 and axes[0] not in "CQ":
        raise InputError(
            path, f"the axes {axes} are not supported", "Save one volume, with any channels first"
        )
    return split_channels(shape, path)


def _check_pages(pages: Any, keyframe: Any, path: str) -> None:
    check_dtype(np.dtype(keyframe.dtype), path)
    page_bytes = max(keyframe.nbytes, math.prod(keyframe.chunks) * keyframe.dtype.itemsize)
    check_limit(page_bytes, MAX_PLANE_BYTES, "bytes in a page", path)
    check_limit(keyframe.nbytes * len(pages), MAX_FILE_BYTES, "bytes of voxels", path)
    size = os.path.getsize(path)
    for page in pages:
        ends = list(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
        if len(ends) != math.prod(keyframe.chunked) or max(ends) > size:
            raise InputError(path, "the file is truncated, or its header is wrong", DAMAGED_REMEDY)


def _parse_imagej_unit(imagej: dict[str, Any]) -> float:
    """Return the unit in mm, or 0 for inches, which ImageJ derives from the print resolution."""
    unit = str(imagej.get("unit"))
    return 0.0 if unit == "inch" else get_unit_length_mm(unit)


def _read_spacing(
    file: tifffile.TiffFile, ome: ElementTree.Element | None, ndim: int
) -> tuple[float, float, float] | None:
    """Read OME or ImageJ spacing. TIFF's own resolution is usually a printing default."""
    steps: list[float] = []
    if ome is not None:
        for axis in "ZYX":
            unit = get_unit_length_mm(ome.get(f"PhysicalSize{axis}Unit", "um"))
            steps.append(float(ome.get(f"PhysicalSize{axis}", 0)) * unit)
    elif (imagej := file.imagej_metadata) and (unit := _parse_imagej_unit(imagej)):
        per_x, per_y = file.pages.first.resolution
        unit_y, unit_z = (
            get_unit_length_mm(str(imagej.get(key))) or unit for key in ("yunit", "zunit")
        )
        steps = [float(imagej.get("spacing", 1)) * unit_z, unit_y / per_y, unit / per_x]
    if not steps or not all(0 < step < math.inf for step in steps[-ndim:]):
        return None
    return steps[0] if ndim == 3 else 1.0, steps[1], steps[2]
