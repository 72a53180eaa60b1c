"""The attributes of the CF conventions, with which xarray decodes an array's stored values."""

import base64
from typing import Any

import numpy as np

from fastseg.errors import InputError
from fastseg.volumes.zarr.layout import Layout, Node


def check_packing(node: Node, layout: Layout, name: str) -> None:
    """Raise InputError if xarray would rescale the stored values or change their sign."""
    attributes, kind = node.attributes, layout.codec.dtype.kind
    is_scaled = (attributes.get("scale_factor", 1), attributes.get("add_offset", 0)) != (1, 0)
    if is_scaled or (kind, attributes.get("_Unsigned")) in (("i", "true"), ("u", "false")):
        cause = "its values or coordinates are packed with scale_factor, add_offset or _Unsigned"
        remedy = "Open it with xarray and pass the DataArray, or save it without packing"
        raise InputError(name, cause, remedy)


def parse_missing_values(node: Node, layout: Layout) -> list[float]:
    """Return the stored values that xarray replaces with NaN, except the background 0."""
    attributes, dtype = node.attributes, layout.codec.dtype
    declared = (attributes.get(key, ()) for key in ("_FillValue", "missing_value"))
    values = [_parse_number(x) for entry in declared for x in np.ravel(entry) if x is not None]
    # In Zarr 2, xarray stores _FillValue as fill_value.
    is_version_2 = node.array and node.array["zarr_format"] == 2
    if is_version_2 and "_ARRAY_DIMENSIONS" in attributes:
        values.append(layout.fill)
    return [dtype.type(x) if dtype.kind == "f" else x for x in values if x and not np.isnan(x)]


def _parse_number(value: Any) -> float:
    try:
        return float(value)
    except ValueError:  # in Zarr 3, xarray encodes a float in base64
        return np.frombuffer(base64.b64decode(value), "<f8").item()
