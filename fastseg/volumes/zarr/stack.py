"""Reads the layers that `convert` stores as the channels of one array."""

from typing import Any

from fastseg.volumes.derived import ChunkedChannel
from fastseg.volumes.model import ChunkedVolume, Layer
from fastseg.volumes.zarr.ome import parse_label_names


def split_stack(stack: ChunkedVolume, records: list[dict[str, Any]]) -> tuple[Layer, ...]:
    """Return one layer for each channel of `stack`, described by its entry in `records`."""
    if len(records) != stack.channels:
        raise ValueError(f"it describes {len(records)} layers, but has {stack.channels} channels")
    return tuple(
        parse_layer(
            ChunkedChannel(stack, channel, f"{stack.name} ({record.get('structure', channel)})"),
            record,
        )
        for channel, record in enumerate(records)
    )


def parse_layer(volume: ChunkedVolume, record: dict[str, Any]) -> Layer:
    return Layer(
        volume,
        parse_label_names(record),
        record.get("structure"),
        cropped="cropped" in record,
        number=record.get("number"),
        is_annotated="unannotated" not in record,
        is_rasterized="rasterized" in record,
    )
