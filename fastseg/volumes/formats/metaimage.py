"""MetaImage: .mha, and .mhd with its data file.

Its only library is ITK, which is large and reads whole volumes; the header is `key = value` lines.
"""

import math
import os
import re

import numpy as np

from fastseg.errors import InputError
from fastseg.volumes.files import read_header_lines, resolve_data_file
from fastseg.volumes.formats.grids import LPS, get_unit_length_mm, make_affine, make_xyz_grid
from fastseg.volumes.model import Grid, Layer, Segmentation
from fastseg.volumes.streams import FileVolume, InterleavedVolume, Payload, detect_gzip

_TYPES = {
    "MET_CHAR": "i1",
    "MET_UCHAR": "u1",
    "MET_SHORT": "i2",
    "MET_USHORT": "u2",
    "MET_INT": "i4",
    "MET_UINT": "u4",
    "MET_LONG": "i4",
    "MET_ULONG": "u4",
    "MET_LONG_LONG": "i8",
    "MET_ULONG_LONG": "u8",
    "MET_FLOAT": "f4",
    "MET_DOUBLE": "f8",
}
# Synonyms in MetaIO's order of precedence, the highest last.
_ORIGIN_KEYS = "Position", "Offset", "Origin", "ImagePosition", "ElementOrigin"
_DIRECTION_KEYS = "Orientation", "Rotation", "TransformMatrix", "ElementDirection"
_SPACING_KEYS = "ElementSize", "ElementSpacing"
_SYNONYMS = {"ElementByteOrderMSB": "BinaryDataByteOrderMSB"}


def read(path: str) -> Segmentation:
    fields, data_path, start = _read_header(path)
    sizes = [int(size) for size in fields["DimSize"].split()]
    if len(sizes) != int(fields["NDims"]):
        raise ValueError(f"DimSize has {len(sizes)} values, but NDims is {fields['NDims']}")
    component_count = int(fields.get("ElementNumberOfChannels", 1))
    frame_count = math.prod(sizes[3:])
    if component_count > 1 and frame_count > 1:
        raise InputError(path, "it has both channels and a fourth axis", "Save one time point")
    byte_order = ">" if _is_true(fields.get("BinaryDataByteOrderMSB", "False")) else "<"
    element_type = fields["ElementType"].removesuffix("_ARRAY")
    if element_type not in _TYPES:
        raise ValueError(f"its ElementType {element_type} is not numeric")
    dtype = np.dtype(byte_order + _TYPES[element_type])
    skip = int(fields.get("HeaderSize", 0))
    start = skip if skip > 0 else start
    if not _is_true(fields.get("BinaryData", "True")):
        dtype, payload = np.dtype(np.float64), Payload(data_path, "text", start)
    elif data_path != path and data_path.endswith(".gz") and detect_gzip(data_path) == "gzip":
        payload = Payload(data_path, "gzip", skip=start)
    elif _is_true(fields.get("CompressedData", "False")):
        payload = Payload(data_path, "zlib", start)
    else:
        if skip == -1:  # the voxels are the end of the file
            size = math.prod(sizes) * component_count * dtype.itemsize
            start = max(os.path.getsize(data_path) - size, start)
        payload = Payload(data_path, "raw", start)
    volume_type = InterleavedVolume if component_count > 1 else FileVolume
    volume = volume_type(
        path, _make_grid(fields, sizes, path), dtype, payload, component_count * frame_count
    )
    return Segmentation(path, (Layer(volume),))


def list_companion_files(path: str) -> list[str]:
    data_path = _read_header(path)[1]
    return [] if data_path == path else [data_path]


def _read_header(path: str) -> tuple[dict[str, str], str, int]:
    """Return the fields, the path of the data file, and the byte offset of its voxels."""
    fields: dict[str, str] = {}
    with open(path, "rb") as file:
        for line in filter(None, read_header_lines(file, path)):
            # MetaIO accepts a colon as the separator too.
            key, _, value = (
                part.strip() for part in re.sub("[=:]", "=", line, count=1).partition("=")
            )
            fields[_SYNONYMS.get(key, key)] = value
            if key == "ElementDataFile":
                break
        header_bytes = file.tell()
    for required in ("NDims", "DimSize", "ElementType", "ElementDataFile"):
        if required not in fields:
            raise ValueError(f"the header lacks the required field {required}")
    if fields["ElementDataFile"].upper() == "LOCAL":
        return fields, path, header_bytes
    data_path = resolve_data_file(path, fields["ElementDataFile"])
    if not os.path.exists(data_path) and os.path.exists(data_path + ".gz"):
        data_path += ".gz"  # as MetaIO does
    return fields, data_path, 0


def _make_grid(fields: dict[str, str], sizes: list[int], path: str) -> Grid:
    def parse_numbers(keys: tuple[str, ...], default: np.ndarray) -> np.ndarray:
        texts = [fields[key] for key in keys if key in fields]
        return np.array(texts[-1].split(), float).reshape(default.shape) if texts else default

    ndim = len(sizes)
    if not fields.keys() & {*_SPACING_KEYS, *_ORIGIN_KEYS, *_DIRECTION_KEYS}:
        return make_xyz_grid(path, sizes[:3])
    unit = get_unit_length_mm(fields.get("DistanceUnits", "")) or 1.0
    spacing = parse_numbers(_SPACING_KEYS, np.ones(ndim))[:3] * unit
    directions = parse_numbers(_DIRECTION_KEYS, np.eye(ndim))[:3] * spacing[:, None]
    affine = make_affine(
        directions, (parse_numbers(_ORIGIN_KEYS, np.zeros(ndim)) * unit).tolist(), LPS
    )
    return make_xyz_grid(path, sizes[:3], affine=affine, spacing=spacing.tolist())


def _is_true(value: str) -> bool:
    return value[:1] in ("T", "t", "1")
