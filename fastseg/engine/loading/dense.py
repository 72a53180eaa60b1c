"""Two inputs as arrays on the reference's grid, for the functions that work on arrays."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from fastseg.engine.alignment import align_layers
from fastseg.engine.interpretation import resolve_axes
from fastseg.engine.loading.channels import read_dense
from fastseg.engine.loading.layers import AlignedLayer
from fastseg.engine.loading.scanning import are_ids
from fastseg.errors import InputError
from fastseg.measurements.probability_sums import to_floats
from fastseg.parallel.resources import get_memory_limit
from fastseg.rle.box import Box
from fastseg.settings.model import Settings
from fastseg.volumes.model import Source
from fastseg.volumes.opening import open_input


def iterate_dense_slabs(
    reference: Source, probabilities: Source, channels: Literal["exclusive", "independent"] | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Slabs of both, as large as memory allows. Each has three axes after any channel axis."""
    settings = Settings(channels=channels, spacing=(1.0,) * (1 if channels else 3))
    opened = (
        open_input(reference, name="reference"),
        open_input(probabilities, name="probabilities"),
    )
    for side in opened:
        if len(side.layers) > 1 or side.layers[0].structure:
            remedy = "Use fastseg.score, with metrics such as soft_dice"
            raise InputError(side.name, "it has layers or structures, and not one volume", remedy)
    sides = resolve_axes(*opened, settings), resolve_axes(*opened[::-1], settings)
    alignment = align_layers(*sides, settings)
    layers = [
        AlignedLayer.from_layer(side.layers[0], transform)
        for side, transform in zip(sides, alignment.transforms, strict=True)
    ]
    shape = alignment.grid_volume.grid.shape
    plane_bytes = 24 * math.prod(shape[1:]) * sum(each.layer.volume.channels for each in layers)
    depth = max(1, get_memory_limit() // 3 // plane_bytes)
    for z in range(0, shape[0], depth):
        slab = Box((z, 0, 0), (min(z + depth, shape[0]), *shape[1:]))
        targets, values = (_read_slab(layer, slab) for layer in layers)
        if targets.dtype.kind == "f" and are_ids(targets, layers[0].layer.volume.rounding).all():
            targets = np.rint(targets)
        yield targets[0] if len(targets) == 1 else targets, values


def _read_slab(aligned: AlignedLayer, slab: Box) -> np.ndarray:
    volume = aligned.layer.volume
    stored = read_dense(volume, aligned.get_source_box(slab))
    values = stored if volume.scale == (1.0, 0.0) else to_floats(stored, volume.scale)
    return np.stack([aligned.transform_array(channel, slab) for channel in values])
