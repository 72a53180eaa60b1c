"""NIfTI-1 and NIfTI-2, as one file or a .hdr/.img pair. nibabel decodes the header's fields."""

import dataclasses
import functools
import math
import os
import struct
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

import numpy as np
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header
from nibabel.spatialimages import HeaderDataError

from fastseg.errors import InputError
from fastseg.volumes.formats.grids import add_normal_axis, is_usable_affine, make_xyz_grid
from fastseg.volumes.grid_matching import TOLERANCE, list_corners
from fastseg.volumes.limits import DAMAGED_REMEDY, MAX_HEADER_BYTES, check_limit
from fastseg.volumes.model import Grid, Layer, Segmentation, to_triple
from fastseg.volumes.streams import FileVolume, Payload, detect_gzip, open_decoded, read_exactly

# A header starts with its own size, which also identifies its byte order.
_HEADERS = {
    struct.pack(byte_order + "i", size): (header_type, byte_order, size)
    for header_type, size in ((Nifti1Header, 348), (Nifti2Header, 540))
    for byte_order in "<>"
}
_SPACING_TOLERANCE = 1e-3
_UNIT_LENGTHS_MM = {1: 1000.0, 3: 0.001}  # meters and microns; an unknown unit is taken as mm


def read(path: str) -> Segmentation:
    header, extensions, payload = _read_header(path)
    sizes, channels = split_sizes(header.get_data_shape(), path)
    try:
        grid, notes = _parse_grid(header.binaryblock, sizes)
    except InputError as error:
        raise InputError(path, error.cause, error.remedy) from None
    try:
        dtype = header.get_data_dtype()
    except KeyError as error:
        raise InputError(path, f"its data type code {error} is unknown", DAMAGED_REMEDY) from error
    volume = FileVolume(path, grid, dtype, payload, channels)
    slope, intercept = header.get_slope_inter()
    if slope is not None:
        volume.scale = (slope, intercept)
    names, label_notes = parse_label_names(_iterate_extensions(extensions, header.endianness))
    return Segmentation(path, (Layer(volume, names),), notes=notes + label_notes)


def list_companion_files(path: str) -> list[str]:
    """Return the .img path of a .hdr, in the same letter case; either may be compressed."""
    stem = path[:-3] if path.lower().endswith(".gz") else path
    if not stem.lower().endswith(".hdr"):
        return []
    data_path = stem[:-3] + ("IMG" if stem.endswith("HDR") else "img")
    compressed = data_path + (path[len(stem) :] or ".gz")
    candidates = [data_path, compressed] if stem == path else [compressed, data_path]
    return [next(filter(os.path.exists, candidates), candidates[0])]


def _read_header(path: str) -> tuple[Any, bytes, Payload]:
    codec = detect_gzip(path)
    with open_decoded(path, codec) as stream:
        size_field = read_exactly(stream, 4)
        if size_field not in _HEADERS:
            raise ValueError("sizeof_hdr is neither 348 nor 540")
        size = _HEADERS[size_field][2]
        header = _parse_header(size_field + read_exactly(stream, size - 4))
        offset = int(header["vox_offset"])
        check_limit(offset, MAX_HEADER_BYTES, "bytes of header", path)
        if data_paths := list_companion_files(path):
            compressed = data_paths[0].lower().endswith(".gz")
            payload = Payload(data_paths[0], "gzip" if compressed else "raw", skip=offset)
            return header, stream.read(MAX_HEADER_BYTES), payload
        if header["magic"].item()[:3] not in (b"n+1", b"n+2"):
            raise ValueError("the magic field is neither n+1 nor n+2")
        # The standard takes a smaller offset as the end of the header and its extension flag.
        offset = max(offset, size + 4)
        return header, read_exactly(stream, offset - size), Payload(path, codec, skip=offset)


def _parse_header(block: bytes) -> Any:
    header_type, byte_order, _ = _HEADERS[block[:4]]
    return header_type(block, byte_order, check=False)


@functools.lru_cache(maxsize=16)  # the files of a case often have the same header
def _parse_grid(block: bytes, sizes: tuple[int, ...]) -> tuple[Grid, tuple[str, ...]]:
    return make_header_grid(_parse_header(block), sizes, "")


def split_sizes(shape: tuple[int, ...], name: str) -> tuple[tuple[int, ...], int]:
    """Return the spatial sizes and the channel count, which may be on any one later axis."""
    if sum(size != 1 for size in shape[3:]) > 1:
        raise InputError(
            name,
            f"its shape {shape} has more than one axis beyond x, y and z",
            "Save each time point as its own file",
        )
    return shape[:3], math.prod(shape[3:])


def make_header_grid(
    header: Any, sizes: tuple[int, ...], name: str
) -> tuple[Grid, tuple[str, ...]]:
    """Make a grid from the sform if usable, else the qform, else pixdim; also return notes.

    Where the sform's scales and pixdim disagree, the one that is 1, 1, 1 is a placeholder.
    """
    unit = _UNIT_LENGTHS_MM.get(int(header["xyzt_units"]) & 7, 1.0)
    pixdim = [abs(step) * unit for step in header["pixdim"][1 : len(sizes) + 1].tolist()]
    forms, notes = {}, []
    with np.errstate(all="ignore"):
        for form, affine in _iterate_forms(header):
            affine[:3] *= unit
            affine = add_normal_axis(affine) if len(sizes) == 2 else affine
            if is_usable_affine(affine):
                forms[form] = affine
            else:
                notes.append(f"the {form} is set but unusable, and was ignored")
    tolerance = TOLERANCE * max(pixdim)
    affines = list(forms.values())[:1]
    if "sform" in forms and not _matches_pixdim(forms["sform"], pixdim):
        scales = np.linalg.norm(forms["sform"][:3, : len(sizes)], axis=0)
        if np.allclose(scales, unit, rtol=_SPACING_TOLERANCE, atol=0):
            notes.append("the sform's scales are a placeholder of 1, so pixdim is the spacing")
            scaled = forms["sform"].copy()
            scaled[:3, : len(sizes)] *= pixdim / scales
            affines = [scaled, *([forms["qform"]] if "qform" in forms else [])]
            # ITK takes the qform, unless the sform is in scanner coordinates. A prediction that
            # nibabel wrote from `image.affine` has the sform as it is.
            affines = [*affines[:: 1 if header["sform_code"] == 1 else -1], forms["sform"]]
        elif np.allclose(pixdim, unit, rtol=_SPACING_TOLERANCE, atol=0):
            notes.append("pixdim is a placeholder of 1, so the sform's scales are the spacing")
        else:
            texts = [" x ".join(f"{step:.6g}" for step in steps) for steps in (scales, pixdim)]
            raise InputError(
                name,
                f"its header has two spacings: {texts[0]} mm (sform) and {texts[1]} mm (pixdim)",
                "Load it with nibabel, call image.set_qform(image.get_sform()) if the sform is "
                "right or image.set_sform(image.get_qform()) if pixdim is, and save it",
            )
    elif (
        len(forms) == 2
        and _compute_max_displacement(forms["sform"] - forms["qform"], sizes) > tolerance
    ):
        notes.append("the qform and the sform disagree; the sform was used")
    grid = make_xyz_grid(name, sizes, affine=affines[0] if affines else None, spacing=pixdim)
    if affines[1:]:
        alternates = tuple(affine[:, [2, 1, 0, 3]] for affine in affines[1:])
        grid = dataclasses.replace(grid, alternate_affines=alternates)
    return grid, tuple(notes)


def _matches_pixdim(sform: np.ndarray, pixdim: list[float]) -> bool:
    """Whether each pixdim is unset, or is its axis's length, with or without that axis's shear."""
    axes = sform[:3, : len(pixdim)]
    for axis, (step, length) in enumerate(
        zip(pixdim, map(math.hypot, *axes.tolist()), strict=True)
    ):
        if not 0 < step < math.inf or abs(length / step - 1) <= _SPACING_TOLERANCE:
            continue
        perpendicular = abs(np.linalg.qr(axes).R[axis, axis])
        if abs(perpendicular / step - 1) > _SPACING_TOLERANCE:
            return False
    return True


def _iterate_forms(header: Any) -> Iterator[tuple[str, np.ndarray]]:
    # An Analyze header has other fields at these offsets.
    if header["magic"].item()[:1] != b"n":
        return
    if header["sform_code"] > 0:
        yield "sform", header.get_sform()
    if header["qform_code"] > 0:
        if abs(header["pixdim"][0]) != 1 or header["pixdim"][1:4].min() <= 0:
            header = header.copy()
            pixdim = header["pixdim"]
            pixdim[0] = -1 if pixdim[0] < 0 else 1
            pixdim[1:4] = np.abs(pixdim[1:4])
        try:
            yield "qform", header.get_qform()
        except (ValueError, HeaderDataError):
            yield "qform", np.zeros((4, 4))


def _compute_max_displacement(difference: np.ndarray, sizes: tuple[int, ...]) -> float:
    return float(np.abs(difference @ list_corners(to_triple((*sizes, 1)[:3]))).max())


def _iterate_extensions(extensions: bytes, byte_order: str) -> Iterator[bytes]:
    """Yield each extension's content. They follow a 4-byte flag and start with size and code."""
    start = 4 if extensions[:1].strip(b"\0") else len(extensions)
    while start + 8 <= len(extensions):
        (size,) = struct.unpack_from(byte_order + "i", extensions, start)
        if size < 8:
            return
        yield extensions[start + 8 : start + size]
        start += size


def parse_label_names(extensions: Iterator[bytes]) -> tuple[dict[int, str], tuple[str, ...]]:
    """Return the names in a Caret label table (TotalSegmentator, Workbench), and notes."""
    for content in extensions:
        if b"<LabelTable" in content:
            try:
                return _parse_label_table(content.rstrip(b"\0")), ()
            except (ElementTree.ParseError, ValueError, LookupError):
                return {}, ("the header's label table is malformed, so its names were not used",)
    return {}, ()


@functools.lru_cache(maxsize=4)  # a cohort's files carry the same table
def _parse_label_table(xml: bytes) -> dict[int, str]:
    if b"<!ENTITY" in xml:
        raise ValueError("XML entities are not supported, since their expansion is unbounded")
    labels = ElementTree.fromstring(xml).iterfind(".//LabelTable/Label[@Key]")
    names = {int(label.attrib["Key"]): (label.text or "").strip() for label in labels}
    return {key: name for key, name in names.items() if key and name}
