"""The interface to the bytes of a Zarr store, and its implementation for a directory.

Only a definite "no such key" means that a file is absent. Any other failure is an error.
"""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from fastseg.errors import FastsegError
from fastseg.volumes.zarr.failures import (
    convert_read_error,
    is_access_denied,
    is_input_error,
)

RETRY_DELAYS_SECONDS = (0.2, 1.0, 3.0)
_MAX_CONCURRENT_REQUESTS = 16
_MAX_BATCH_BYTES = 64 << 20

Result = TypeVar("Result")


class ByteRange(NamedTuple):
    """`length` bytes of a file from `start`, which counts from the end if negative.

    Without a start it is the whole file, of which at most `length` bytes are read.
    """

    key: str
    length: int
    start: int | None = None


class StoreFiles(ABC):
    """The files of one store, by their keys."""

    name: str
    can_list = True  # whether `list_keys` can tell which files exist
    remote = False
    consolidated: Mapping[str, Any] = {}  # metadata documents by key, for files that are absent

    @abstractmethod
    def _read_range(self, byte_range: ByteRange) -> bytes | None: ...

    @abstractmethod
    def _list_keys(self, prefix: str, depth: int) -> list[str]: ...

    def _list_fingerprints(self, prefix: str) -> list[str]:
        """Without file metadata, a store always counts as changed."""
        return [str(time.time_ns())]

    def _reconnect(self) -> None:  # noqa: B027
        """Called before a failed request is retried."""

    def list_fingerprints(self, prefix: str) -> list[str]:
        """Return strings of which at least one changes whenever a file changes."""
        return self._run_request("the list of files", self._list_fingerprints, prefix)

    def read(self, byte_range: ByteRange) -> bytes | None:
        """Return the bytes, fewer than requested at the end of a file, or None if it is absent."""
        return self._run_request(byte_range.key, self._read_range, byte_range)

    def read_all(self, byte_ranges: Sequence[ByteRange]) -> Iterator[bytes | None]:
        if not self.remote or len(byte_ranges) < 2:
            yield from map(self.read, byte_ranges)
            return
        max_length = max(byte_range.length for byte_range in byte_ranges)
        batch_size = min(
            max(_MAX_BATCH_BYTES // max(max_length, 1), 1), 4 * _MAX_CONCURRENT_REQUESTS
        )
        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
            for first in range(0, len(byte_ranges), batch_size):
                yield from pool.map(self.read, byte_ranges[first : first + batch_size])

    def list_keys(self, prefix: str, depth: int) -> list[str] | None:
        """Return the keys below `prefix`, to at least `depth` levels; None if unlistable."""
        if not self.can_list:
            return None
        keys = self._run_request("the list of files", self._list_keys, prefix, depth)
        return keys if self.can_list else None  # the attempt may have shown that it cannot

    def _run_request(self, subject: str, action: Callable[..., Result], *arguments: Any) -> Result:
        return run_with_retries(
            lambda: action(*arguments), self.name, subject, self.remote, self._reconnect
        )


def run_with_retries(
    action: Callable[[], Result],
    name: str,
    subject: str,
    remote: bool = True,
    reconnect: Callable[[], None] = lambda: None,
) -> Result:
    retry_delays = list(RETRY_DELAYS_SECONDS) if remote else []
    while True:
        try:
            return action()
        except FastsegError:
            raise
        except Exception as error:  # each back end has its own exception types
            if not retry_delays or is_input_error(error) or is_access_denied(error):
                # A remote library's traceback would show the URL with its credentials.
                raise convert_read_error(error, name, subject, remote) from (
                    None if remote else error
                )
        time.sleep(retry_delays.pop(0))
        with suppress(Exception):  # the next attempt reports the failure
            reconnect()


class DirectoryFiles(StoreFiles):
    def __init__(self, path: str) -> None:
        self.name = path
        self.root = os.path.join(os.path.abspath(path), "")

    def _read_range(self, byte_range: ByteRange) -> bytes | None:
        try:
            with open(self.root + byte_range.key, "rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                start = file.seek(resolve_start(byte_range, size))
                return file.read(max(min(byte_range.length, size - start), 0))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _list_keys(self, prefix: str, depth: int) -> list[str]:
        # Not os.walk, which treats an unreadable directory as empty.
        if depth == 1:
            return os.listdir(self.root + prefix)
        keys = []
        for entry in list(os.scandir(self.root + prefix)):
            if entry.is_dir():
                children = self._list_keys(f"{prefix}{entry.name}/", depth - 1)
                keys += [f"{entry.name}/{child}" for child in children]
            else:
                keys.append(entry.name)
        return keys


def trim_to_range(data: bytes, byte_range: ByteRange) -> bytes:
    """Apply the requested range, if a web server ignored it and sent the whole file."""
    return (
        data[resolve_start(byte_range, len(data)) :][: byte_range.length]
        if len(data) > byte_range.length
        else data
    )


def resolve_start(byte_range: ByteRange, size: int) -> int:
    start = byte_range.start or 0
    return max(size + start, 0) if start < 0 else start


def select_keys_below(prefix: str, keys: Sequence[str]) -> list[str]:
    return [key[len(prefix) :] for key in keys if key.startswith(prefix) and key[-1:] != "/"]
