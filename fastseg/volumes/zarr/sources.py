"""A converted store's record of its source files, which reveals that the store is out of date.

A path could identify a patient, so the record is masked with a hash of the store's own absolute
path. A copy of the store elsewhere neither shows the record nor is checked against it.
"""

import base64
import functools
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from fastseg.errors import InputError
from fastseg.volumes.digests import compute_digest
from fastseg.volumes.files import format_file_fingerprint
from fastseg.volumes.zarr.files import DirectoryFiles
from fastseg.volumes.zarr.layout import read_node

FileDigests = list[tuple[str, bytes]]  # each file's path within a source, and its SHA-256
_SALT_BYTES = 16


def compute_source_state(path: str) -> str:
    """Return a digest of the sizes and times of a file, or of the files in a directory."""
    states = [(file, format_file_fingerprint(os.stat(file))) for file in _iterate_files(path)]
    return compute_digest(states).hex()


def hash_source_files(path: str) -> FileDigests:
    digests = []
    for file_path in _iterate_files(path):
        with open(file_path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
        digests.append((file_path.removeprefix(path), digest))
    return digests


def format_sources(store: str, sources: Iterable[tuple[str, str, FileDigests]]) -> str:
    """Return the attribute `sources`, from each source's absolute path, state and content."""
    entries = [(path, state, compute_digest(content).hex()) for path, state, content in sources]
    text = json.dumps(entries).encode()
    salt = compute_digest(text, size=_SALT_BYTES)
    return base64.b64encode(salt + _apply_mask(text, salt, store)).decode()


def find_changed_source(store: str) -> str | None:
    """Return a source that has other bytes than at conversion. An unreadable one is skipped."""
    for path, state, content in _read_sources(store):
        with suppress(OSError):
            is_touched = os.path.exists(path) and (current := compute_source_state(path)) != state
            if is_touched and _compute_content_digest(path, current) != content:
                return path
    return None


def check_sources(store: str) -> None:
    if path := find_changed_source(store):
        raise InputError(
            store,
            f"it is out of date: its source {path} has changed since the conversion",
            "Run the same `fastseg convert` command again, or rename the store to keep it as an"
            " earlier version",
        )


def _read_sources(store: str) -> list[list[str]]:
    # Opening reports damaged metadata, and a store that was moved has an unreadable record.
    with suppress(InputError, ValueError, LookupError, TypeError):
        if node := os.path.isdir(store) and read_node(DirectoryFiles(store), ""):
            data = base64.b64decode(node.attributes["fastseg"]["sources"])
            salt = data[:_SALT_BYTES]
            text = _apply_mask(data[_SALT_BYTES:], salt, store)
            if compute_digest(text, size=_SALT_BYTES) == salt:
                return json.loads(text)
    return []


def _apply_mask(data: bytes, salt: bytes, store: str) -> bytes:
    mask = hashlib.shake_256(salt + os.fsencode(os.path.realpath(store))).digest(len(data))
    return (np.frombuffer(data, np.uint8) ^ np.frombuffer(mask, np.uint8)).tobytes()


@functools.lru_cache(maxsize=1024)
def _compute_content_digest(path: str, _state: str) -> str:
    """Cached by `_state`, because a cohort run checks each store three times."""
    return compute_digest(hash_source_files(path)).hex()


def _iterate_files(path: str) -> Iterator[str]:
    if os.path.isfile(path):
        yield path
    elif os.path.isdir(path):
        for name in sorted(os.listdir(path)):
            yield from _iterate_files(os.path.join(path, name))
