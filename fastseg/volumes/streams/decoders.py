"""Raw, compressed and text files as binary streams."""

import bz2
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
from zlib_ng import gzip_ng, zlib_ng

Codec = Literal["raw", "gzip", "zlib", "deflate", "bzip2", "text"]
_INPUT_BYTES = 1 << 16


class _ZlibReader(io.RawIOBase):
    """A zlib or bare deflate stream as a file; zlib-ng has such a reader only for gzip."""

    def __init__(self, file: Any, window_bits: int) -> None:
        self._file = file
        self._decompressor = zlib_ng.decompressobj(window_bits)

    def readinto(self, buffer: Any) -> int:
        decompressor = self._decompressor
        while not decompressor.eof:
            compressed = decompressor.unconsumed_tail or self._file.read(_INPUT_BYTES)
            if data := decompressor.decompress(compressed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)
            if not compressed and not decompressor.eof:
                raise EOFError
        return 0


class _TextReader(io.RawIOBase):
    """A binary stream of float64 values parsed from text."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._partial_token = b""
        self._parsed = io.BytesIO()

    def readinto(self, buffer: Any) -> int:
        while not (count := self._parsed.readinto(buffer)):
            text = self._file.read(_INPUT_BYTES).replace(b",", b" ")
            if not text and not self._partial_token:
                break
            tokens = (self._partial_token + text).split()
            self._partial_token = tokens.pop() if text[-1:].strip() else b""
            if len(self._partial_token) > _INPUT_BYTES:
                raise ValueError(f"a number is longer than {_INPUT_BYTES} characters")
            self._parsed = io.BytesIO(np.array(tokens, dtype=np.float64).tobytes())
        return count


@contextmanager
def open_decoded(path: str, codec: Codec, start: int = 0) -> Iterator[Any]:
    """Open `path` at byte `start` as a decoded stream that has `readinto`."""
    with open(path, "rb", buffering=0) as file:
        file.seek(start)
        if codec == "gzip":
            with gzip_ng.GzipNGFile(fileobj=file, mode="rb") as stream:
                yield stream
        elif codec in ("zlib", "deflate"):
            yield _ZlibReader(
                file, zlib_ng.MAX_WBITS + 32 if codec == "zlib" else -zlib_ng.MAX_WBITS
            )
        elif codec == "text":
            yield _TextReader(file)
        else:
            yield bz2.BZ2File(file) if codec == "bzip2" else file


def fill_buffer(stream: Any, buffer: memoryview) -> None:
    """Fill `buffer`, or raise EOFError if the stream ends first."""
    while buffer.nbytes:
        if not (count := stream.readinto(buffer)):
            raise EOFError
        buffer = buffer[count:]


def read_exactly(stream: Any, count: int) -> bytes:
    fill_buffer(stream, buffer := memoryview(bytearray(count)))
    return bytes(buffer)


def detect_gzip(path: str) -> Codec:
    """Return "gzip" or "raw" by content, since tools decompress files without renaming them."""
    with open(path, "rb", buffering=0) as file:
        return "gzip" if file.read(3) == b"\x1f\x8b\x08" else "raw"
