"""Read a file's voxel values in buffers that fit the CPU cache."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastseg.errors import InputError
from fastseg.volumes.files import check_file, translate_read_errors
from fastseg.volumes.limits import (
    DAMAGED_REMEDY,
    MAX_FILE_BYTES,
    MAX_HEADER_BYTES,
    check_limit,
)
from fastseg.volumes.streams.decoders import Codec, fill_buffer, open_decoded, read_exactly

# Fits a core's L2 cache; smaller buffers make two threads wait for the GIL more often.
BUFFER_BYTES = 1 << 19
# gzip allocates each buffer while the previous one is in use, and both must fit the cache.
_GZIP_BUFFER_BYTES = BUFFER_BYTES // 2
# The maximum number of decoded bytes per stored byte.
_MAX_COMPRESSION_RATIO = {
    "raw": 1,
    "gzip": 1032,
    "zlib": 1032,
    "deflate": 1032,
    "bzip2": 1 << 21,
    "text": 8,
}


def _read_gzip_buffers(
    stream: Any, dtype: np.dtype, size: int, buffer_bytes: int, step_bytes: int
) -> Iterator[np.ndarray]:
    """Yield `size` bytes in multiples of `step_bytes`, without the copy that `readinto` makes."""
    while size:
        # Once the stream's buffer is empty, read1 decompresses directly into its result.
        data = stream.read1(buffer_bytes if size > buffer_bytes else size)
        if not data or len(data) % step_bytes:
            data += read_exactly(stream, min(step_bytes - len(data) % step_bytes, size - len(data)))
        size -= len(data)
        yield np.frombuffer(data, dtype)


@dataclass(frozen=True)
class Payload:
    """The location and encoding of a file's voxel values."""

    path: str
    codec: Codec
    start: int = 0  # bytes of the file before the encoded stream
    skip: int = 0  # decoded bytes before the first value
    footer: int = 0  # decoded bytes that the format allows after the last value

    def check_size(self, size: int, name: str) -> None:
        """Raise InputError if `size` exceeds the limit or what the file can hold."""
        check_limit(size, MAX_FILE_BYTES, "bytes of voxels", name)
        status = os.stat(self.path)
        if self.path != name:
            check_file(self.path, status)
        stored_bytes = status.st_size - self.start
        if (
            min(self.start, self.skip) < 0
            or self.skip + size > stored_bytes * _MAX_COMPRESSION_RATIO[self.codec]
        ):
            raise InputError(
                name,
                f"the file is truncated or its header is wrong: {max(stored_bytes, 0):,} bytes "
                f"cannot hold the {size:,} bytes of voxels that the header declares",
                DAMAGED_REMEDY,
            )

    def open(self) -> Any:
        return open_decoded(self.path, self.codec, self.start)

    def compute_skip(self, size: int) -> int:
        return self.skip

    def read_values(
        self, dtype: np.dtype, count: int, name: str, step: int = 1
    ) -> Iterator[np.ndarray]:
        """Yield `count` values in buffers of a multiple of `step`, each valid until the next."""
        buffer_bytes = _GZIP_BUFFER_BYTES if self.codec == "gzip" else BUFFER_BYTES
        length = min(count, max(buffer_bytes // dtype.itemsize // step, 1) * step)
        size = count * dtype.itemsize
        with translate_read_errors(name, "encoded as its header says"), self.open() as stream:
            skip = self.compute_skip(size)
            for skipped in range(0, skip, BUFFER_BYTES):
                read_exactly(stream, min(BUFFER_BYTES, skip - skipped))
            if self.codec == "gzip":
                yield from _read_gzip_buffers(
                    stream, dtype, size, length * dtype.itemsize, step * dtype.itemsize
                )
            else:
                buffer = np.empty(length, dtype)
                for remaining in range(count, 0, -length):
                    fill_buffer(stream, buffer[:remaining].view(np.uint8).data)
                    yield buffer[:remaining]
            # Some writers pad. More than that means that the header's type or shape is wrong.
            self._check_trailing_bytes(stream, self.footer + min(size // 8 + 2, 1 << 12), name)

    def _check_trailing_bytes(self, stream: Any, max_bytes: int, name: str) -> None:
        """Read to the end, where the decoder verifies its checksum."""
        buffer = memoryview(bytearray(1 << 13))
        while count := stream.readinto(buffer):
            max_bytes -= count
            if max_bytes < 0:
                raise InputError(
                    name, "the file has more data than its header declares", DAMAGED_REMEDY
                )


class TailPayload(Payload):
    """Values at the end of a compressed stream, which must be decoded to find its length."""

    def compute_skip(self, size: int) -> int:
        length = 0
        with self.open() as stream:
            while data := stream.read(BUFFER_BYTES):
                length += len(data)
                check_limit(length - size, MAX_HEADER_BYTES, "bytes of header", self.path)
        return max(length - size, 0)
