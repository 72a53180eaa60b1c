"""The files of a Zarr store at an fsspec URL, or in one of zarr's own stores."""

import copy
import os
import posixpath
import threading
from collections.abc import Coroutine
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import lru_cache
from typing import Any

from fastseg.errors import ExecutionError, InputError
from fastseg.volumes.zarr.failures import (
    is_not_found,
)
from fastseg.volumes.zarr.files import (
    ByteRange,
    Result,
    StoreFiles,
    select_keys_below,
    trim_to_range,
)

# These list a prefix in one request. Elsewhere fsspec's `find` omits what it fails to list.
_OBJECT_STORES = {"s3", "gcs", "abfs"}
_MAX_DEPTH = 32  # of a listing, which ends a loop of links


class FsspecFiles(StoreFiles):
    """A directory of an fsspec file system."""

    remote = True

    def __init__(self, name: str, system: Any, root: str) -> None:
        self.name = name
        self.system = system
        # A web server's index pages, if it has any, need not name every file.
        self.can_list = "http" not in _list_cache_chain(system)[-1].protocol
        root, delimiter, query = (root, "", "") if self.can_list else root.partition("?")
        self.root = root.rstrip("/") + "/" if root else ""
        self.query = delimiter + query

    def _get_lock(self) -> AbstractContextManager[Any]:
        """A synchronous file system, such as FTP, may have one connection for all threads."""
        if _is_concurrent(self.system):
            return nullcontext()
        return _get_protocol_lock(str(self.system.protocol), os.getpid())

    def _reconnect(self) -> None:
        if not _is_concurrent(self.system):
            with self._get_lock():
                for system in _list_cache_chain(self.system):
                    type(system).clear_instance_cache()
                self.system = copy.copy(self.system)

    def _read_range(self, byte_range: ByteRange) -> bytes | None:
        path = self.root + byte_range.key + self.query
        # A cache reports any failure as an absent file, so confirm with its source.
        for system in _list_cache_chain(self.system):
            try:
                with self._get_lock():
                    return trim_to_range(
                        _fetch_bytes(system, path, byte_range.start, byte_range.length), byte_range
                    )
            except OSError as error:
                if not is_not_found(error):
                    raise
        return None

    def _list_keys(self, prefix: str, depth: int) -> list[str]:
        try:
            keys = list(self._find_files(prefix, depth))
        except (PermissionError, NotImplementedError):
            keys = []
        self.can_list = bool(keys)  # a complete listing contains at least the metadata
        return keys

    def _list_fingerprints(self, prefix: str) -> list[str]:
        with suppress(PermissionError, NotImplementedError):
            if self.can_list and (details_by_key := self._find_files(prefix, _MAX_DEPTH)):
                return [repr(sorted(details.items())) for details in details_by_key.values()]
        return super()._list_fingerprints(prefix)

    def _find_files(self, prefix: str, depth: int) -> dict[str, dict[str, Any]]:
        """Return the details of each file below `prefix`, by its key without the prefix."""
        root = self.root + prefix
        if _is_object_store(self.system):
            details_by_key = self.system.find(root, detail=True)
            return {
                key: details_by_key[root + key]
                for key in select_keys_below(root, list(details_by_key))
            }
        with self._get_lock():
            self.system.invalidate_cache()
            entries = self.system.ls(root.rstrip("/"), detail=True)
        if not entries:  # fsspec's FTP also returns this where the listing failed
            raise NotImplementedError("an empty listing may be incomplete")
        details_by_key = {}
        for entry in entries:
            name = posixpath.basename(entry["name"].rstrip("/"))
            if depth > 1 and entry["type"] != "file":
                with self._get_lock():  # it may be a link
                    entry = entry if entry["type"] == "directory" else self.system.info(root + name)
            if depth > 1 and entry["type"] == "directory":
                nested = self._find_files(f"{prefix}{name}/", depth - 1)
                details_by_key |= {f"{name}/{key}": details for key, details in nested.items()}
            else:
                details_by_key[name] = entry
        return details_by_key


def _fetch_bytes(system: Any, path: str, start: int | None, length: int) -> bytes:
    if start is None and _is_object_store(system):
        start = 0  # without a range, s3fs asks for the size first
    if start is None:
        return system.cat_file(path)
    if _is_concurrent(system):
        end = None if start < 0 else start + length
        return system.cat_file(path, start=start, end=end)
    # Few of them accept a negative start in `cat_file`.
    with suppress(FileNotFoundError), system.open(path, "rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) + start, 0) if start < 0 else start)
        return file.read(length)
    return system.cat_file(path)  # FTP's `open` reports a failed listing as an absent file


def _list_cache_chain(system: Any) -> list[Any]:
    """Return a file system, followed by any that it caches."""
    from fsspec.implementations.cached import CachingFileSystem

    is_cache = isinstance(system, CachingFileSystem)
    return [system, *(_list_cache_chain(system.fs) if is_cache else ())]


@lru_cache
def _get_protocol_lock(protocol: str, process_id: int) -> AbstractContextManager[Any]:
    return threading.RLock()


class ZarrStoreFiles(StoreFiles):
    """Any of zarr's own stores."""

    def __init__(self, store: Any, name: str) -> None:
        from zarr.storage import FsspecStore, MemoryStore, WrapperStore, ZipStore

        self.name = name
        self.store = store
        self.remote = not isinstance(store, MemoryStore | ZipStore)
        # A listing that may be incomplete is not used: every chunk is requested instead.
        if isinstance(store, FsspecStore):
            self.can_list = _is_object_store(store.fs)
        else:
            self.can_list = store.supports_listing and not isinstance(store, WrapperStore)

    def _read_range(self, byte_range: ByteRange) -> bytes | None:
        from zarr.abc.store import RangeByteRequest, SuffixByteRequest
        from zarr.buffer import default_buffer_prototype

        key, length, start = byte_range
        span: Any = None
        if start is not None:
            span = (
                SuffixByteRequest(-start) if start < 0 else RangeByteRequest(start, start + length)
            )
        buffer = _run_coroutine(self.store.get(key, default_buffer_prototype(), span))
        return None if buffer is None else trim_to_range(buffer.to_bytes(), byte_range)

    def _list_keys(self, prefix: str, depth: int) -> list[str]:
        async def list_keys() -> list[str]:
            return [key async for key in self.store.list_prefix(prefix)]

        keys = select_keys_below(prefix, _run_coroutine(list_keys()))
        self.can_list = bool(keys)
        return keys


def _run_coroutine(coroutine: Coroutine[Any, Any, Result]) -> Result:
    import asyncio

    return asyncio.run_coroutine_threadsafe(coroutine, _get_zarr_loop(os.getpid())).result()


@lru_cache(maxsize=1)
def _get_zarr_loop(process_id: int) -> Any:
    """Return zarr's event loop, to which connections are bound. Only a store can observe it."""
    import asyncio

    import zarr

    loops = []

    class LoopRecorder(zarr.storage.MemoryStore):
        async def set(self, *arguments: Any, **options: Any) -> None:
            loops.append(asyncio.get_running_loop())

    zarr.create_group(LoopRecorder(), overwrite=True)
    return loops[0]


def open_file_system(url: str, exclusive: bool = False) -> tuple[Any, str]:
    import fsspec

    # An FTP connection serves one transfer at a time, so an open file needs its own.
    needs_connection = exclusive and url.startswith("ftp")
    try:
        return fsspec.url_to_fs(url, use_listings_cache=False, skip_instance_cache=needs_connection)
    except ImportError as error:
        extra = {"s3": "s3", "http": "http", "https": "http"}.get(url.partition(":")[0])
        remedy = f'In the clone of fastseg, run: pip install ".[{extra}]"' if extra else str(error)
        raise ExecutionError(f"{url}: this URL scheme requires another package. {remedy}") from None
    except ValueError as error:
        raise InputError(url, f"the URL cannot be opened ({error})", "Check the URL") from None


def _is_object_store(system: Any) -> bool:
    protocols = [system.protocol] if isinstance(system.protocol, str) else system.protocol
    return not _OBJECT_STORES.isdisjoint(protocols)


def _is_concurrent(system: Any) -> bool:
    """Check the class, since a caching file system forwards the attribute to its source."""
    return type(system).async_impl
