"""Decode the bytes of a chunk.

Common codec chains call numcodecs directly, into one buffer that stays in cache: zarr's own
pipeline costs more for each chunk than decoding it does. Any other chain goes through zarr.
"""

import json
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

Decoder = Callable[[bytes], np.ndarray]
_ZLIB_OR_GZIP_WBITS = 32 + 15  # detect either header, with the largest window


@dataclass(frozen=True)
class ChunkCodec:
    """How each chunk of an array is encoded."""

    shape: tuple[int, ...]
    dtype: np.dtype  # with the stored byte order
    order: tuple[int, ...]  # the array's axes, slowest in storage first
    steps: tuple[str, ...]  # the names of the codecs, other than those that lay out bytes
    document: dict[str, Any]  # the metadata of an array that is just one such chunk

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def max_encoded_bytes(self) -> int:
        """An upper bound on the encoded size of one chunk."""
        # A filter may widen the values, and a nested shard adds an index.
        filter_overhead = 0 if self._is_common_chain else min(16 * self.nbytes, 1 << 28)
        return 2 * self.nbytes + filter_overhead + (1 << 16)

    @property
    def _is_common_chain(self) -> bool:
        """Whether it has at most one known compressor, with at most one checksum on each side."""
        return self.steps in _COMMON_CHAINS

    def create_decoder(self) -> Decoder:
        """Return a decoder for one thread. Its chunk is in storage order, until its next call."""
        return (
            self._create_direct_decoder() if self._is_common_chain else self._create_zarr_decoder()
        )

    def _create_direct_decoder(self) -> Decoder:
        has_inner_checksum, name, has_outer_checksum = _COMMON_CHAINS[self.steps]
        decompress_into = _DECOMPRESSORS.get(name, _copy_bytes)
        buffer = np.empty(self.nbytes + 4 * has_inner_checksum, np.uint8)
        shape = [self.shape[axis] for axis in self.order]
        chunk = buffer[: self.nbytes].view(self.dtype).reshape(shape)

        def decode(data: bytes) -> np.ndarray:
            if not decompress_into(strip_checksum(data) if has_outer_checksum else data, buffer):
                raise ValueError(f"decoded size is less than the expected {len(buffer)} bytes")
            if has_inner_checksum:
                strip_checksum(buffer)
            return chunk

        return decode

    def _create_zarr_decoder(self) -> Decoder:
        import zarr
        from zarr.buffer import default_buffer_prototype

        key = "/".join("0" * len(self.shape))
        name, key = (
            ("zarr.json", f"c/{key}") if self.document["zarr_format"] == 3 else (".zarray", key)
        )
        to_buffer = default_buffer_prototype().buffer.from_bytes
        files: dict[str, Any] = {name: to_buffer(json.dumps(self.document).encode())}
        array = zarr.open_array(zarr.storage.MemoryStore(files, read_only=True), mode="r")
        has_checksum = self.steps[-1] == "crc32c"
        outermost = _DECOMPRESSORS.get(self.steps[-1 - has_checksum])
        scratch_buffer = np.empty(self.max_encoded_bytes if outermost else 0, np.uint8)

        def decode(data: bytes) -> np.ndarray:
            if outermost:  # zarr would inflate it to any size
                _check_decoded_size(
                    outermost, strip_checksum(data) if has_checksum else data, scratch_buffer
                )
            files[key] = to_buffer(data)
            return np.ascontiguousarray(np.transpose(array[...], self.order), self.dtype)

        return decode


def strip_checksum(data: Any) -> Any:
    """Verify and remove the CRC-32C that ends `data`, which is bytes or a uint8 array."""
    from google_crc32c import value

    body = data[:-4]
    if value(body).to_bytes(4, "little") != bytes(data[-4:]):
        raise ValueError("CRC32C checksum mismatch")
    return body


# Decodes into `out`, never past its end, and returns whether it filled `out`.
Decompressor = Callable[[bytes, np.ndarray], bool]


def _check_decoded_size(
    decompress_into: Decompressor, data: bytes, scratch_buffer: np.ndarray
) -> None:
    try:
        decompress_into(data, scratch_buffer)
    except RuntimeError as error:
        # Raised for a zstd frame without a declared size that is shorter than `scratch_buffer`.
        if "expected to decompress" not in str(error):
            raise


def _copy_bytes(data: bytes, out: np.ndarray) -> bool:
    if len(data) > len(out):
        raise ValueError("decoded size exceeds the size of a chunk")
    out.data[: len(data)] = data
    return len(data) == len(out)


def _decompress_zstd(data: bytes, out: np.ndarray) -> bool:
    from numcodecs.zstd import decompress

    # numcodecs does not return the decoded size, so test whether it overwrites the last byte.
    for marker in (0xA5, 0x5A):
        out[-1] = marker
        decompress(data, out)
        if out[-1] != marker:
            return True
    return False


def _decompress_blosc(data: bytes, out: np.ndarray) -> bool:
    from numcodecs import blosc

    # Blosc trusts its header, and would read past the end of a truncated chunk.
    length, _, encoded = struct.unpack_from("<3I", data, 4)
    if encoded > len(data):
        raise ValueError(f"truncated: expected {encoded} bytes, got {len(data)}")
    blosc.use_threads = False  # as zarr does: its pool is global, and the caller has threads
    blosc.decompress(data, out)
    return length == len(out)


def _decompress_lz4(data: bytes, out: np.ndarray) -> bool:
    from numcodecs.lz4 import decompress

    decompress(data, out)
    return int.from_bytes(data[:4], "little") == len(out)


def _make_stream_decompressor(module: str, factory: str, **options: int) -> Decompressor:
    def decompress_into(data: bytes, out: np.ndarray) -> bool:
        offset = 0
        while data:  # several gzip members may follow each other
            stream = getattr(import_module(module), factory)(**options)
            decoded = stream.decompress(data, len(out) - offset + 1)
            _copy_bytes(decoded, out[offset:])
            if not stream.eof:
                raise ValueError("the compressed stream is truncated")
            offset += len(decoded)
            data = stream.unused_data
        return offset == len(out)

    return decompress_into


_DECOMPRESSORS: dict[str, Decompressor] = {
    "zstd": _decompress_zstd,
    "blosc": _decompress_blosc,
    "lz4": _decompress_lz4,
    **dict.fromkeys(
        ("gzip", "zlib"),
        _make_stream_decompressor("zlib_ng.zlib_ng", "decompressobj", wbits=_ZLIB_OR_GZIP_WBITS),
    ),
    "bz2": _make_stream_decompressor("bz2", "BZ2Decompressor"),
    "lzma": _make_stream_decompressor("lzma", "LZMADecompressor"),
}
# By a chain's steps: whether a checksum precedes its compressor, the compressor, and whether one
# follows.
_COMMON_CHAINS = {
    ("crc32c",) * inner + (name,) + ("crc32c",) * outer: (inner, name, outer)
    for name in _DECOMPRESSORS
    for inner in (False, True)
    for outer in (False, True)
} | {(): (False, "", False), ("crc32c",): (False, "", True)}
