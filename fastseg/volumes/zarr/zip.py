"""The files of a Zarr store in a zip file, on disk or at a URL."""

import os
import threading
import traceback
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from fastseg.volumes.files import format_file_fingerprint
from fastseg.volumes.locations import is_url
from fastseg.volumes.zarr.files import ByteRange, StoreFiles, resolve_start, select_keys_below
from fastseg.volumes.zarr.remote import open_file_system

ZIP_SUFFIXES = (".zip", ".ozx")


class _Archive(NamedTuple):
    file: zipfile.ZipFile
    root: str  # the store's directory in it
    # Seeking in a member is not thread-safe in some releases of Python 3.12 and 3.13.
    lock: threading.Lock


class ZipFiles(StoreFiles):
    def __init__(self, location: str) -> None:
        self.name = location
        self.location = location if is_url(location) else os.path.abspath(location)
        self.remote = is_url(location)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_archive"}

    @cached_property
    def _archive(self) -> _Archive:
        return _open_zip(self.location, _compute_file_fingerprint(self.location), os.getpid())

    def remove_root(self, prefix: str) -> str:
        """Keys omit a zip's only top directory, which a path may include."""
        if not zipfile.is_zipfile(self.location):
            return prefix  # the first read reports the damage
        return prefix.removeprefix(self._archive.root)

    def _read_range(self, byte_range: ByteRange) -> bytes | None:
        archive, root, lock = self._archive
        try:
            member = archive.getinfo(root + byte_range.key)
        except KeyError:
            return None
        with lock, _report_zip_damage(), archive.open(member) as file:
            file.seek(resolve_start(byte_range, member.file_size))
            return file.read(byte_range.length)

    def _reconnect(self) -> None:
        _open_zip.cache_clear()
        vars(self).pop("_archive", None)

    def _list_keys(self, prefix: str, depth: int) -> list[str]:
        archive, root, lock = self._archive
        with lock:
            _check_directory(archive, self.remote)
        return select_keys_below(root + prefix, archive.namelist())

    def _list_fingerprints(self, prefix: str) -> list[str]:
        return [_compute_file_fingerprint(self.location)]


@contextmanager
def _report_zip_damage() -> Iterator[None]:
    """zipfile raises these for a truncated member, or a damaged method, flag or name."""
    try:
        yield
    except (EOFError, RuntimeError, UnicodeError, OverflowError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if frame.f_globals["__name__"] != "zipfile":  # such as ftplib's EOFError
            raise
        raise zipfile.BadZipFile(str(error) or "the archive is truncated") from None


@lru_cache(maxsize=4)
@_report_zip_damage()
def _open_zip(location: str, fingerprint: str, process_id: int) -> _Archive:
    """Return the archive, which is shared within a process."""
    if is_url(location):
        system, path = open_file_system(location, exclusive=True)
        archive = zipfile.ZipFile(system.open(path, "rb"))
    else:
        archive = zipfile.ZipFile(location)
    top_entries = {name.partition("/")[:2] for name in archive.namelist()} - {("__MACOSX", "/")}
    top, slash = top_entries.pop() if len(top_entries) == 1 else ("", "")
    return _Archive(archive, top + slash if slash else "", threading.Lock())


@lru_cache(maxsize=4)
@_report_zip_damage()
def _check_directory(archive: zipfile.ZipFile, remote: bool) -> None:
    """Check the central directory, which has no checksum; damage to it could hide chunks."""
    for member in archive.infolist():
        if b"PK\1\2" in member.extra + member.comment:
            raise zipfile.BadZipFile("the central directory is damaged")
        if not remote:  # it would cost a request each
            archive.open(member).close()  # compares the name with its second copy


def _compute_file_fingerprint(location: str) -> str:
    if is_url(location):
        system, path = open_file_system(location, exclusive=True)
        return repr(sorted(system.info(path).items()))
    return format_file_fingerprint(os.stat(location))
