"""NRRD, attached or detached, and 3D Slicer's layered .seg.nrrd. pynrrd decodes the fields."""

import dataclasses
import itertools
import math
import os
import re
from typing import Any

import nrrd
import numpy as np

from fastseg.errors import InputError
from fastseg.volumes.files import read_header_lines, resolve_data_file
from fastseg.volumes.formats.grids import LPS, get_unit_length_mm, make_affine, make_xyz_grid
from fastseg.volumes.limits import DAMAGED_REMEDY
from fastseg.volumes.model import Grid, Layer, Segmentation
from fastseg.volumes.streams import (
    ChannelVolume,
    Codec,
    FileVolume,
    InterleavedVolume,
    Payload,
    TailPayload,
)

_CODECS: dict[str, Codec] = {
    "raw": "raw",
    "gzip": "gzip",
    "gz": "gzip",
    "bzip2": "bzip2",
    "bz2": "bzip2",
    "ascii": "text",
    "text": "text",
    "txt": "text",
}
_SIGNS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("ras", "rast", "rightanteriorsuperior"), (1, 1, 1)),
    **dict.fromkeys(("las", "last", "leftanteriorsuperior"), (-1, 1, 1)),
    **dict.fromkeys(("lps", "lpst", "leftposteriorsuperior"), LPS),
    # ITK takes these as LPS, and writes its 2D and 4D images without naming a space.
    **dict.fromkeys(("", "scannerxyz", "scannerxyzt", "3drighthanded", "3dlefthanded"), LPS),
    **dict.fromkeys(("rightup", "rightdown"), LPS),
}
_SPATIAL_KINDS = ("domain", "space", "???", "none")
_SYNONYMS = {
    "axismins": "axis mins",
    "byteskip": "byte skip",
    "centers": "centerings",
    "datafile": "data file",
    "lineskip": "line skip",
    "spacedirections": "space directions",
    "spaceorigin": "space origin",
    "spaceunits": "space units",
}
_FIELD = re.compile(r"(content|data ?file|labels): ", re.IGNORECASE)  # their text may hold :=
_CASELESS_FIELDS = ("centerings", "encoding", "endian", "kinds", "space directions", "type")
_PER_AXIS_FIELDS = ("axis mins", "centerings", "kinds", "space directions", "spacings", "units")
_INTEGER_BYTES = {"char": 1, "short": 2, "int": 4, "longlong": 8} | {
    f"int{8 * size}": size for size in (1, 2, 4, 8)
}


def read(path: str) -> Segmentation:
    fields, key_values, header_bytes = _read_header(path)
    sizes = fields["sizes"].tolist()
    for field in ("sizes", *_PER_AXIS_FIELDS):
        if (count := len(fields.get(field, sizes))) != (ndim := fields["dimension"]):
            raise ValueError(f"`{field}` has {count} values, but `dimension` is {ndim}")
    channel_axis = _find_channel_axis(fields, sizes, path)
    spatial_axes = [axis for axis in range(len(sizes)) if axis != channel_axis]
    segments = [key.removesuffix("ID") for key in key_values if re.fullmatch(r"Segment\d+_ID", key)]
    segments = segments or [key[:-4] for key in key_values if re.fullmatch(r"Segment\d+_Name", key)]
    is_segmentation = bool(segments) or any(key.startswith("Segmentation_") for key in key_values)
    # Slicer saves an empty segmentation as one voxel with a meaningless geometry.
    is_empty = is_segmentation and all(sizes[axis] == 1 for axis in spatial_axes)
    grid = Grid((1, 1, 1)) if is_empty else _make_grid(fields, spatial_axes, path)
    dtype, payload = _locate_payload(fields, header_bytes, path)
    volume_type = InterleavedVolume if channel_axis == 0 else FileVolume
    volume = volume_type(
        path, grid, dtype, payload, 1 if channel_axis is None else sizes[channel_axis]
    )
    if not is_segmentation:
        return Segmentation(path, (Layer(volume),))
    return Segmentation(path, _make_layers(volume, segments, key_values), by_name=True)


def list_companion_files(path: str) -> list[str]:
    fields = _read_header(path)[0]
    return [resolve_data_file(path, fields["data file"])] if "data file" in fields else []


def _read_header(path: str) -> tuple[dict[str, Any], dict[str, str], int]:
    """Return the standard fields, the `key:=value` pairs, and the header's length in bytes."""
    lines, key_values, directions = [], {}, None
    with open(path, "rb") as file:
        if file.peek(4)[:4] != b"NRRD":
            raise ValueError("the magic string NRRD is missing")
        header = itertools.takewhile(bool, read_header_lines(file, path))
        magic = next(header)
        for line in header:
            if line.startswith("#"):
                continue
            # pynrrd would merge the pairs with the fields, and drop non-ASCII characters.
            if ":=" in line and not _FIELD.match(line):
                key, _, value = line.partition(":=")
                key_values[key] = value.strip()
                continue
            field, value = (part.strip() for part in line.split(":", 1))
            field = _SYNONYMS.get(field.lower(), field.lower())
            value = value.lower() if field in _CASELESS_FIELDS else value
            if field in ("space directions", "space origin"):
                value = re.sub(r"(?<=[(,]) +| +(?=[),])", "", value)
            if field == "space directions":
                # read_header's result for this field depends on a global setting of pynrrd.
                directions = nrrd.parse_optional_matrix(value)
            else:
                lines.append(f"{field}: {value}")
            if field == "data file" and value.split()[:1] == ["LIST"]:
                break
        header_bytes = file.tell()
    fields = dict(nrrd.read_header([magic, *lines]))
    if directions is not None:
        fields["space directions"] = directions
    for required in ("dimension", "type", "sizes", "encoding"):
        if required not in fields:
            raise ValueError(f"the header lacks the required field `{required}`")
    return fields, key_values, header_bytes


def _find_channel_axis(fields: dict[str, Any], sizes: list[int], path: str) -> int | None:
    last = len(sizes) - 1
    directions = fields.get("space directions")
    axes = [axis for axis, kind in enumerate(fields.get("kinds", ())) if kind not in _SPATIAL_KINDS]
    if directions is not None:
        undirected = [axis for axis, row in enumerate(directions) if np.isnan(row).all()]
        axes = undirected or (axes if len(sizes) > 3 else [])
    if not axes and len(sizes) == 4:
        axes = [last if directions is not None or sizes[last] == 1 else 0]
    if axes not in ([], [0], [last]):
        raise InputError(
            path,
            f"expected at most one non-spatial axis, first or last, got the axes {axes}",
            "Save it with at most one non-spatial axis, first or last",
        )
    return axes[0] if axes else None


def _make_grid(fields: dict[str, Any], spatial_axes: list[int], path: str) -> Grid:
    sizes = fields["sizes"][spatial_axes].tolist()
    if "space directions" in fields:
        units = [_parse_unit(unit, path) for unit in fields.get("space units", ["mm"])[:3]]
        directions = fields["space directions"][spatial_axes, :3] * units
        origin = fields.get("space origin", np.zeros(directions.shape[1]))[:3] * units
        signs = _parse_space(fields.get("space", ""), path)
        return make_xyz_grid(path, sizes, affine=make_affine(directions, origin, signs))
    if "spacings" not in fields:
        return make_xyz_grid(path, sizes)
    unit_names = fields.get("units", ["mm"] * fields["dimension"])
    lengths = np.array([get_unit_length_mm(unit_names[axis] or "mm") for axis in spatial_axes])
    steps = fields["spacings"][spatial_axes] * lengths
    if not (np.abs(steps) > 0).all():  # NaN, or a unit such as `pixel`
        return make_xyz_grid(path, sizes)
    # As in ITK, the axes are LPS, and the minimum is a voxel's edge unless it is node-centered.
    centerings = fields.get("centerings", ["cell"] * fields["dimension"])
    origin = fields.get("axis mins", np.full(fields["dimension"], np.nan))[spatial_axes] * lengths
    origin += [0 if centerings[axis] == "node" else 0.5 for axis in spatial_axes] * steps
    has_origin = np.isfinite(origin).all()
    affine = make_affine(np.diag(steps), origin.tolist() if has_origin else [0, 0, 0], LPS)
    grid = make_xyz_grid(path, sizes, affine=affine)
    if has_origin or (steps < 0).any():
        return grid
    assert grid.affine is not None
    return dataclasses.replace(grid, affine=None, alternate_affines=(grid.affine,))


def _parse_dtype(fields: dict[str, Any]) -> np.dtype:
    name = fields["type"].replace(" ", "")
    code = {"float": "f4", "double": "f8"}.get(name)
    if integer := re.fullmatch(r"(unsigned|u|signed)?(char|short|longlong|int\d*)(int|_t)?", name):
        size = _INTEGER_BYTES.get(integer[2])
        code = f"{'u' if name.startswith('u') else 'i'}{size}" if size else None
    if not code:
        raise ValueError(f"its type `{fields['type']}` is not numeric")
    order = {"little": "<", "big": ">"}.get(fields.get("endian", ""))
    if order is None and code[1] != "1":
        raise ValueError(f"`endian` must be little or big, got {fields.get('endian')!r}")
    return np.dtype((order or "|") + code)


def _parse_space(space: str, path: str) -> tuple[int, ...]:
    """Return the signs that convert the coordinates of `space` to RAS."""
    signs = _SIGNS.get(re.sub(r"[-_ ]", "", space.lower()).removesuffix("time"))
    if signs is None:
        remedy = "Save it in left-posterior-superior or right-anterior-superior"
        raise InputError(path, f"its space {space!r} is not one that NRRD defines", remedy)
    return signs


def _parse_unit(unit: str, path: str) -> float:
    length = get_unit_length_mm(unit or "mm")
    if not length:
        raise InputError(path, f"its unit {unit!r} is not a known unit of length", "Save it in mm")
    return length


def _locate_payload(
    fields: dict[str, Any], header_bytes: int, path: str
) -> tuple[np.dtype, Payload]:
    codec = _CODECS.get(fields["encoding"])
    if codec is None:
        cause = f"its encoding {fields['encoding']} is not supported"
        raise InputError(path, cause, "Save it as gzip, bzip2, raw or text")
    dtype = np.dtype(np.float64) if codec == "text" else _parse_dtype(fields)
    data_path, start = path, header_bytes
    if "data file" in fields:
        data_path, start = resolve_data_file(path, fields["data file"]), 0
    if fields.get("line skip", 0) > 0 and os.path.isfile(data_path):
        with open(data_path, "rb") as file:
            file.seek(start)
            list(itertools.islice(read_header_lines(file, path), fields["line skip"]))
            start = file.tell()
    skip = fields.get("byte skip", 0)
    if codec in ("gzip", "bzip2"):
        payload_type = TailPayload if skip == -1 else Payload
        return dtype, payload_type(data_path, codec, start, 0 if skip == -1 else skip)
    if skip == -1:  # the voxels are the end of the file
        size = math.prod(fields["sizes"].tolist()) * dtype.itemsize
        skip = max(os.path.getsize(data_path) - size - start, 0)
    return dtype, Payload(data_path, codec, start + skip)


def _make_layers(
    volume: FileVolume, segments: list[str], key_values: dict[str, str]
) -> tuple[Layer, ...]:
    """Make the layers. A segment is one value of a layer; before Slicer 4.11, a whole layer."""
    if volume.channels > 1 and not isinstance(volume, InterleavedVolume):
        raise InputError(volume.name, "it is a sequence of segmentations", "Save one time point")
    names: list[dict[int, str]] = [{} for _ in range(volume.channels)]
    structures: dict[int, str] = {}
    for prefix in segments:
        name = key_values.get(prefix + "Name") or key_values.get(prefix + "ID", prefix)
        shares_layer = prefix + "LabelValue" in key_values
        layer_index = int(
            key_values.get(prefix + "Layer", 0 if shares_layer else prefix[len("Segment") : -1])
        )
        if volume.grid.voxels == 1 and layer_index >= volume.channels:
            continue
        value = int(key_values.get(prefix + "LabelValue", 1))
        if not 0 <= layer_index < volume.channels or value in names[layer_index]:
            cause = (
                f"segment {name} has an invalid layer {layer_index} or a duplicate value {value}"
            )
            raise InputError(volume.name, cause, DAMAGED_REMEDY)
        if shares_layer:
            names[layer_index][value] = name
        else:
            structures[layer_index] = name
    return tuple(
        Layer(
            ChannelVolume(volume, layer_index) if isinstance(volume, InterleavedVolume) else volume,
            names[layer_index],
            structures.get(layer_index),
            cropped=True,
        )
        for layer_index in range(volume.channels)
    )
