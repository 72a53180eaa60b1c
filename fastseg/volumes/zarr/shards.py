"""Appends chunks to the shards of a new array. zarr would rewrite a whole shard for each chunk."""

import math
from collections import defaultdict
from pathlib import Path

import google_crc32c
import numpy as np
from numcodecs import Zstd

from fastseg.volumes.zarr.layout import ABSENT_CHUNK

_MAX_CHUNKS_PER_SHARD = 4096  # each read of a shard fetches its index, of 16 bytes per chunk

Index = tuple[int, ...]


def choose_shard_counts(chunk_counts: list[int]) -> Index:
    """Return the chunks per shard along each axis."""
    counts = list(chunk_counts)
    while math.prod(counts) > _MAX_CHUNKS_PER_SHARD:
        axis = int(np.argmax(counts))
        counts[axis] = -(-counts[axis] // 2)
    return tuple(counts)


class ShardWriter:
    """Writes zstd and CRC-32C chunks under keys such as `c.0.1.2`, with the index at the end."""

    def __init__(self, directory: Path, shard_counts: Index, zstd_level: int) -> None:
        self._directory, self._shard_counts = directory, shard_counts
        self._compressor = Zstd(zstd_level)
        # By shard: each chunk's position within it, byte offset and byte length.
        self._entries: dict[Index, list[tuple[Index, int, int]]] = defaultdict(list)

    def write_chunk(self, index: Index, chunk: np.ndarray) -> None:
        """`chunk` has the full chunk shape, with its axes in storage order."""
        shard, position = map(tuple, np.array(np.divmod(index, self._shard_counts)).tolist())
        stored = np.ascontiguousarray(chunk, chunk.dtype.newbyteorder("<"))
        self._entries[shard].append(
            (position, *self._append_with_checksum(shard, self._compressor.encode(stored)))
        )

    def write_indices(self) -> None:
        for shard, entries in self._entries.items():
            table = np.full((*self._shard_counts, 2), ABSENT_CHUNK, "<u8")
            for position, offset, length in entries:
                table[position] = offset, length
            self._append_with_checksum(shard, table.tobytes())

    def _append_with_checksum(self, shard: Index, data: bytes) -> tuple[int, int]:
        with open(self._directory / ".".join(map(str, ("c", *shard))), "ab") as file:
            return file.tell(), file.write(data + google_crc32c.value(data).to_bytes(4, "little"))
