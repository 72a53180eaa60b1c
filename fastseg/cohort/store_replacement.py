"""Decides whether a converted store is current, and replaces one whose source has changed."""

import ctypes
import hashlib
import os
import sys
from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from fastseg.errors import InputError
from fastseg.redaction import redact_secrets
from fastseg.volumes.dicom.files import list_sibling_images
from fastseg.volumes.files import translate_read_errors
from fastseg.volumes.model import ChunkedVolume, Source, SourceWithImages
from fastseg.volumes.opening import compute_fingerprint, list_data_files, split_extension
from fastseg.volumes.zarr.files import DirectoryFiles
from fastseg.volumes.zarr.layout import read_node, translate_metadata_errors
from fastseg.volumes.zarr.record import read_fastseg_record
from fastseg.volumes.zarr.sources import (
    FileDigests,
    compute_source_state,
    find_changed_source,
    format_sources,
    hash_source_files,
)
from fastseg.volumes.zarr.store import open_zarr

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # Linux's constants for renameat2
_IMAGES_KEY = "#images"


class Provenance:
    """Digests of a source and its options. A plain path could identify a patient."""

    def __init__(self, source: Source, options: tuple[Any, ...]) -> None:
        self._source, self._options = source, options
        images = {}
        if isinstance(source, SourceWithImages):
            images = {_IMAGES_KEY: source.images}
            source = source.source
        self._has_structure_files = isinstance(source, Mapping)
        values = {**(source if isinstance(source, Mapping) else {"": source}), **images}
        is_files = all(isinstance(value, str | os.PathLike) for value in values.values())
        self._paths = {key: os.fspath(values[key]) for key in values} if is_files else {}

    def build_record(self, store: Path) -> dict[str, str]:
        """Return the store's attributes. Call it before reading, so that a later change shows."""
        if not self._paths:
            return {}
        return {
            "source": self._state_digest,
            "source_content": self._compute_content_digest(),
            "source_location": self._compute_location_digest(),
            "options": _compute_sha256(self._options),
            "sources": format_sources(str(store), chain(*self._local_sources.values())),
        }

    def is_store_current(self, store: Path) -> bool:
        """Return False if `store` must be replaced, and raise InputError if it must not be."""
        with translate_metadata_errors(str(store)):
            node = read_node(DirectoryFiles(str(store)), "")
            record = read_fastseg_record(node.attributes, str(store)) if node else {}
        if not self._paths or not record.get("source"):
            cause = "it exists, and fastseg did not convert it from these files"
        elif record["source"] == self._state_digest:
            return _confirm_stored_chunks(store)
        elif "options" not in record:
            cause = "an earlier fastseg made it, from other options or another state of the source"
        elif record["options"] != _compute_sha256(self._options):
            cause = "it exists, and was converted with another --spacing, --labels or --level"
        elif record.get("source_content") == self._compute_content_digest():
            # After a move, another file may have taken the recorded path.
            return not find_changed_source(str(store)) and _confirm_stored_chunks(store)
        elif record.get("source_location") != self._compute_location_digest():
            cause = "it exists, and was converted from another path"
        else:
            return False
        raise InputError(str(store), cause, "Remove it, or choose another destination")

    @cached_property
    def _state_digest(self) -> str:
        """Covers sizes and times, so that an untouched source is not read again."""
        # Secrets are redacted because a password could be guessed from its digest.
        location, fingerprint = (
            redact_secrets(repr(self._source)),
            compute_fingerprint(self._source),
        )
        return hashlib.sha256(
            f"({location}, {fingerprint!r}, {self._options!r})".encode()
        ).hexdigest()

    @cached_property
    def _local_sources(self) -> dict[str, list[tuple[str, str, FileDigests]]]:
        """The files that each path reads. A URL or a member of an archive has no entry."""
        sources = {}
        for path in filter(os.path.exists, self._paths.values()):
            with translate_read_errors(path, "a readable file"):
                roots = map(os.path.abspath, [*list_data_files(path), *list_sibling_images(path)])
                sources[path] = [(x, compute_source_state(x), hash_source_files(x)) for x in roots]
        return sources

    def _compute_content_digest(self) -> str:
        def hash_path(path: str) -> str:
            if path not in self._local_sources:
                return _compute_sha256((redact_secrets(path), compute_fingerprint(path)))
            return _compute_sha256([x for *_, files in self._local_sources[path] for x in files])

        return _compute_sha256([(key, hash_path(path)) for key, path in self._paths.items()])

    def _compute_location_digest(self) -> str:
        """It stays the same when a file changes its format, or a case gains a structure."""
        paths = [redact_secrets(path) for key, path in self._paths.items() if key != _IMAGES_KEY]
        if self._has_structure_files:
            return _compute_sha256(os.path.commonpath(map(os.path.dirname, paths)))
        return _compute_sha256((split_extension(paths[0]) or paths)[0])


def _compute_sha256(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _confirm_stored_chunks(store: Path) -> bool:
    """Return True, or raise InputError for a lost chunk."""
    for layer in open_zarr(store).layers:
        assert isinstance(layer.volume, ChunkedVolume)
        layer.volume.list_stored_chunks()
    return True


def swap_directories(new: Path, old: Path) -> None:
    """Exchange two sibling directories: in one step on Linux, unless the file system cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if rename and rename(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE) == 0:
        return
    displaced = old.rename(new.with_suffix(".old.partial"))
    try:
        new.rename(old)
    except BaseException:
        displaced.rename(old)
        raise
    displaced.rename(new)
