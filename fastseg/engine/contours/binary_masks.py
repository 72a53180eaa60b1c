"""Matches a structure set of one structure with a binary mask, which has no name to match."""

from dataclasses import replace

from fastseg.engine.loading.scanning import read_ids
from fastseg.volumes.model import Segmentation

_NOTE = "the only structure of a structure set was matched with a binary mask"


def match_single_structure(
    reference: Segmentation, prediction: Segmentation, notes: list[str]
) -> tuple[Segmentation, Segmentation]:
    """Give the prediction the reference's label, if each side can mean only one structure."""
    if _is_single_structure(reference) and _find_binary_id(prediction):
        structure = reference.layers[0].structure
    elif _is_single_structure(prediction) and (id := _find_binary_id(reference)):
        structure = str(id)  # a decimal name stands for that id
    else:
        return reference, prediction
    notes.append(_NOTE)
    layer = replace(prediction.layers[0], structure=structure)
    return reference, replace(prediction, layers=(layer,), by_name=True)


def _is_single_structure(side: Segmentation) -> bool:
    return len(side.layers) == 1 and side.layers[0].is_rasterized


def _find_binary_id(side: Segmentation) -> int | None:
    """Return the only id of a volume without names: 1 if it is empty, None if it has several."""
    layer = side.layers[0]
    if side.by_name or layer.names or len(side.layers) > 1 or layer.volume.channels > 1:
        return None
    ids = read_ids(layer.volume) or {1}
    return ids.pop() if len(ids) == 1 else None
