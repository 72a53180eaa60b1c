"""A local zip file of volumes as a directory. A member's path is `team.zip/case.nii.gz`.

Readers take paths, so a member is extracted into a private temporary directory, which is removed
with the last volume that reads it. No member's name decides where a file is written.
"""

import os
import posixpath
import re
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from fastseg.errors import InputError
from fastseg.volumes.contours import ContourVolume
from fastseg.volumes.derived import DerivedVolume
from fastseg.volumes.files import format_file_fingerprint, translate_read_errors
from fastseg.volumes.locations import ZARR_METADATA_FILES
from fastseg.volumes.model import Segmentation, StreamVolume

MAX_MEMBER_BYTES = 2**31
# Labels compress 1000 times, but a file that is already compressed does not.
_MAX_RECOMPRESSED_BYTES = 2**25
_MAX_RECOMPRESSION_RATIO = 100
_COMPRESSED_SUFFIXES = (".gz", ".mgz", ".png", ".jpg", ".jpeg")
_HEADER_SUFFIX = re.compile(r"\.(hdr(\.gz)?|npz)$", re.IGNORECASE)  # data files share the stem
_BUFFER_BYTES = 1 << 18
_UNZIP_REMEDY = "If you trust the archive, extract it and pass the directory"

Reader = Callable[[str], Segmentation]
FileLister = Callable[[str], list[str]]


class Archive:
    """The directory tree of a zip file."""

    def __init__(self, path: str) -> None:
        self.file = zipfile.ZipFile(path)
        self.members: dict[str, list[zipfile.ZipInfo]] = {}
        self.directories: dict[str, dict[str, bool]] = {"": {}}  # name to is_directory
        self.unsafe_names: list[str] = []
        for member in self.file.infolist():
            name = member.filename.replace("\\", "/")  # as PowerShell 5 writes them
            parts = [part for part in name.split("/") if part not in ("", ".")]
            if ".." in parts or len(parts) > 64 or re.match("/.|[A-Za-z]:", name):
                self.unsafe_names.append(member.filename)
            elif parts and not name.endswith("/"):
                self.members.setdefault("/".join(parts), []).append(member)
                for depth, part in enumerate(parts):
                    entries = self.directories.setdefault("/".join(parts[:depth]), {})
                    entries[part] = depth + 1 < len(parts)


def load_archive(path: str) -> Archive:
    with translate_read_errors(path, "a zip archive"):
        return _load_archive(path, format_file_fingerprint(os.stat(path)), os.getpid())


def is_zip_name(name: str) -> bool:
    return name.lower().endswith(".zip")


def find_archive_error(path: str) -> InputError | None:
    """Return the error of reading `path`, if it is a damaged zip file."""
    if is_zip_name(path) and os.path.isfile(path):
        try:
            load_archive(path)
        except InputError as error:
            return error
    return None


@lru_cache(maxsize=64)
def _load_archive(path: str, fingerprint: str, process_id: int) -> Archive:
    return Archive(path)


def split_archive_path(path: str) -> tuple[str, str] | None:
    """Return the zip file that is or contains `path`, and the path in it."""
    for match in re.finditer(r"\.zip(?=/|$)", path.replace(os.sep, "/"), re.IGNORECASE):
        if os.path.isfile(path[: match.end()]):
            return path[: match.end()], path[match.end() :].replace(os.sep, "/").strip("/")
    return None


def is_archive(path: str) -> bool:
    """Whether `path` is a readable zip file, or a directory in one, but not a Zarr store."""
    if path.lower().endswith(".zarr.zip") or not (split := split_archive_path(path)):
        return False
    with suppress(InputError):
        directories, directory = load_archive(split[0]).directories, split[1]
        entries = directories.get(directory, {})
        names = entries.keys() - {"__MACOSX"}
        if not directory and len(names) == 1:  # a store may have been zipped with its directory
            entries = entries | directories.get(names.pop(), {})
        return directory in directories and entries.keys().isdisjoint(ZARR_METADATA_FILES)
    return False


def has_member(path: str) -> bool:
    if (split := split_archive_path(path)) and split[1]:
        with suppress(InputError):
            return split[1] in load_archive(split[0]).members
    return False


def open_member(path: str, read: Reader, list_files: FileLister) -> Segmentation:
    """Open a member with `read`. `list_files` returns the data files that a header refers to."""
    extraction = _Extraction(path, read, list_files)
    layers = []
    for index, layer in enumerate(extraction.segmentation.layers):
        volume = layer.volume
        if isinstance(volume, ContourVolume) or volume.has_estimated_step:
            # The engine needs more of these than their buffers, so they are not wrapped.
            vars(volume).update(name=path, _temporary_directory=extraction.directory)
        else:
            volume = _MemberVolume(extraction, index)
        layers.append(replace(layer, volume=volume))
    return replace(extraction.segmentation, name=path, layers=tuple(layers))


class _TemporaryDirectory:
    """Unlike tempfile's, it is removed without a warning, and a pickled copy does not own it."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="fastseg-")
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


class _Extraction:
    def __init__(self, path: str, read: Reader, list_files: FileLister) -> None:
        self.path, self._read, self._list_files = path, read, list_files
        archive_path, member = split_archive_path(path) or (path, "")
        archive = load_archive(archive_path)
        if member not in archive.members:
            raise InputError(path, "the archive has no such member", "Check the path")
        self.directory = _TemporaryDirectory()
        parent, name = posixpath.split(member)
        names = [name]
        if suffix := _HEADER_SUFFIX.search(name):
            stem = name[: suffix.start() + 1]
            names = [other for other in archive.directories[parent] if other.startswith(stem)]

        def extract_files(names: list[str]) -> None:
            for name in names:
                members = archive.members.get(posixpath.join(parent, name))
                target = os.path.join(self.directory.path, name)
                if members and not os.path.exists(target):
                    _extract_member(archive, members, target, f"{os.path.dirname(path)}/{name}")

        extract_files(names)
        extracted_path = os.path.join(self.directory.path, name)
        extract_files([os.path.basename(file) for file in list_files(extracted_path)])
        with self.restore_paths():
            self.segmentation = read(extracted_path)

    def __reduce__(self) -> tuple[Any, ...]:
        """Extract again after unpickling, since another machine lacks the temporary directory."""
        return _Extraction, (self.path, self._read, self._list_files)

    @contextmanager
    def restore_paths(self) -> Iterator[None]:
        """Name the member instead of the temporary file in an InputError."""
        try:
            yield
        except InputError as error:
            directories = self.directory.path, os.path.dirname(self.path)
            raise InputError(*(text.replace(*directories) for text in error.args)) from None


class _MemberVolume(DerivedVolume, StreamVolume):
    def __init__(self, extraction: _Extraction, layer_index: int) -> None:
        super().__init__(extraction.segmentation.layers[layer_index].volume, extraction.path)
        self._extraction, self._layer_index = extraction, layer_index

    def iterate_buffers(self) -> Iterator[np.ndarray]:
        volume = self._extraction.segmentation.layers[self._layer_index].volume
        assert isinstance(volume, StreamVolume)
        with self._extraction.restore_paths():
            yield from volume.iterate_buffers()


def _extract_member(
    archive: Archive, members: list[zipfile.ZipInfo], target: str, name: str
) -> None:
    _check_member(members, name)
    zeros = bytes(_BUFFER_BYTES)
    # zipfile stops at the declared size, and verifies the checksum.
    with (
        translate_read_errors(name, "a zip member"),
        archive.file.open(members[0]) as source,
        open(target, "xb") as file,
    ):
        while data := source.read(_BUFFER_BYTES):
            if data == zeros:
                file.seek(len(data), os.SEEK_CUR)  # a sparse file: background takes no disk space
            else:
                file.write(data)
        file.truncate()


def _check_member(members: list[zipfile.ZipInfo], name: str) -> None:
    member, size = members[0], members[0].file_size
    if len(members) > 1:
        cause = f"the archive has {len(members)} members with this name"
        raise InputError(name, cause, "Create the archive again, with one file for each case")
    if member.flag_bits & 1:
        raise InputError(name, "the member is encrypted", _UNZIP_REMEDY)
    # zipfile decodes bzip2 and LZMA without a bound on the output.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        cause = f"zip compression method {member.compress_type} is not supported, only deflate"
        raise InputError(name, cause, _UNZIP_REMEDY)
    limit = MAX_MEMBER_BYTES
    if name.lower().endswith(_COMPRESSED_SUFFIXES):
        plausible_bytes = member.compress_size * _MAX_RECOMPRESSION_RATIO
        limit = min(limit, max(_MAX_RECOMPRESSED_BYTES, plausible_bytes))
    if size > limit:
        cause = f"the member expands to {size:,} bytes, past the limit of {limit:,}"
        raise InputError(name, cause, _UNZIP_REMEDY)
