""".npy and .npz. NumPy decodes the header, and nothing is ever unpickled."""

import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from fastseg.errors import InputError
from fastseg.volumes.arrays import split_channels
from fastseg.volumes.formats import nnunet
from fastseg.volumes.limits import MAX_HEADER_BYTES, check_limit
from fastseg.volumes.model import Grid, Layer, Segmentation, to_triple
from fastseg.volumes.streams import (
    Codec,
    FileVolume,
    InterleavedVolume,
    Payload,
    open_decoded,
    read_exactly,
)

_NNUNET_KEYS = "probabilities.npy", "softmax.npy"  # of versions 2 and 1


class _ChecksumReader:
    """A zip member's decoded bytes, which end at its length and must have its checksum."""

    def __init__(self, stream: Any, size: int, checksum: int) -> None:
        self._stream = stream
        self._remaining_bytes = size
        self._expected_checksum = checksum
        self._checksum = 0

    def readinto(self, buffer: memoryview) -> int:
        count = (
            self._stream.readinto(buffer[: self._remaining_bytes]) if self._remaining_bytes else 0
        )
        self._remaining_bytes -= count
        self._checksum = zlib_ng.crc32(buffer[:count], self._checksum)
        if not count and (self._remaining_bytes or self._checksum != self._expected_checksum):
            raise EOFError if self._remaining_bytes else ValueError("CRC-32 mismatch")
        return count


@dataclass(frozen=True)
class _ZipMemberPayload(Payload):
    """An array in an .npz, inflated several times as fast as by zipfile."""

    size: int = 0
    checksum: int = 0

    @contextmanager
    def open(self) -> Iterator[Any]:
        with open_decoded(self.path, self.codec, self.start) as stream:
            yield _ChecksumReader(stream, self.size, self.checksum)


def read(path: str) -> Segmentation:
    if path.lower().endswith(".npy"):
        with open(path, "rb") as file:
            shape, is_fortran, dtype = _read_header(file, path)
            payload, key = Payload(path, "raw", file.tell()), ""
    else:
        with zipfile.ZipFile(path) as archive:
            key = _select_member(archive.namelist(), path)
            with archive.open(key) as member:
                shape, is_fortran, dtype = _read_header(member, path)
                payload = _locate_member(path, archive.getinfo(key), member.tell())
    is_nnunet = key in _NNUNET_KEYS and len(shape) == 4
    channels, sizes = (shape[0], shape[1:]) if is_nnunet else split_channels(shape, path)
    storage_shape = (1, *(sizes[::-1] if is_fortran else sizes))[-3:]
    axes = (2, 1, 0)[: len(sizes)] if is_fortran else (0, 1, 2)[-len(sizes) :]
    # nnU-Net saves channels, z, y, x.
    grid = Grid(to_triple(storage_shape), axes, xyz=axes[::-1] if is_nnunet else None)
    volume_type = InterleavedVolume if is_fortran else FileVolume
    volume = volume_type(path, grid, dtype, payload, channels)
    if is_nnunet:
        nnunet.locate_probabilities(volume, may_be_cropped=key == "softmax.npy")
    return Segmentation(path, (Layer(volume),))


def list_companion_files(path: str) -> list[str]:
    return nnunet.list_companion_files(path) if path.lower().endswith(".npz") else []


def _read_header(file: Any, path: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    # NumPy would read a header of any length before it refuses it.
    start = file.tell()
    length = int.from_bytes(read_exactly(file, 4), "little")
    check_limit(length, MAX_HEADER_BYTES, "bytes of header", path)
    file.seek(start)
    return np.lib.format.read_array_header_2_0(file)


def _select_member(members: list[str], path: str) -> str:
    for key in _NNUNET_KEYS:
        if key in members:
            return key
    if len(members) != 1:
        keys = ", ".join(member.removesuffix(".npy") for member in members[:8])
        raise InputError(
            path,
            f"the archive has {len(members)} arrays ({keys}), and none is named probabilities",
            "Save the array to score in its own file",
        )
    return members[0]


def _locate_member(path: str, member: zipfile.ZipInfo, skip: int) -> Payload:
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(
            path,
            f"zip compression method {member.compress_type} is not supported",
            "Use numpy.savez_compressed",
        )
    # A member's data follows its 30-byte local header and two fields, whose lengths end it.
    with open_decoded(path, "raw", member.header_offset) as file:
        start = member.header_offset + 30 + sum(struct.unpack("<26xHH", read_exactly(file, 30)))
    codec: Codec = "raw" if member.compress_type == zipfile.ZIP_STORED else "deflate"
    return _ZipMemberPayload(path, codec, start, skip, size=member.file_size, checksum=member.CRC)
