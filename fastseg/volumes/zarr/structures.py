"""Decides whether the arrays of a Zarr group are one mask per structure."""

import re
from collections.abc import Mapping

import numpy as np

from fastseg.volumes.model import ChunkedVolume, Layer, Segmentation

# A scan beside its labels, a reference beside its prediction, or a pyramid's levels.
_ROLE_NAME = re.compile(
    r"(raw|data|im(age|g)s?|scans?|ct|mri?|volumes?|labels?|seg(mentation)?s?|masks?|gt|truth"
    r"|ground_?truth|ref(erence)?s?|pred(iction)?s?|s|scale|level|case|)[\W_]*\d*",
    re.IGNORECASE,
)


def has_structure_names(names: list[str]) -> bool:
    return not any(map(_ROLE_NAME.fullmatch, names))


def combine_structures(name: str, members: Mapping[str, Segmentation]) -> Segmentation | None:
    """Return one layer per member, or None unless all are binary masks of one shape."""
    if len({member.grid.shape for member in members.values()}) > 1:
        return None
    if not all(map(_is_binary_mask, members.values())):
        return None
    layers = (Layer(member.layers[0].volume, structure=key) for key, member in members.items())
    return Segmentation(name, tuple(layers), by_name=True)


def _is_binary_mask(member: Segmentation) -> bool:
    """Judge by the first stored chunk, which shows a scan and most label maps."""
    volume = member.layers[0].volume
    assert isinstance(volume, ChunkedVolume)
    if len(member.layers) > 1 or volume.channels > 1:
        return False
    if volume.dtype.kind == "b":
        return True
    chunks = volume.read(volume.list_stored_chunks()[:1])
    return all(np.isin(chunk, (0, 1, 255)).all() for _, chunk in chunks)
