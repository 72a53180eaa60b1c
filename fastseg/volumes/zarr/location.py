"""Finds the files that a path, a URL or a zarr object stands for."""

import copy
import os
import posixpath
from typing import Any

from fastseg.errors import InputError
from fastseg.volumes.locations import is_url
from fastseg.volumes.zarr.files import DirectoryFiles, StoreFiles, run_with_retries
from fastseg.volumes.zarr.remote import FsspecFiles, ZarrStoreFiles, open_file_system
from fastseg.volumes.zarr.zip import ZIP_SUFFIXES, ZipFiles


def locate_store(source: Any) -> tuple[StoreFiles, str]:
    """Return the files of a path, URL, zarr.Array or zarr.Group, and the prefix of its node."""
    if not isinstance(source, str | os.PathLike):
        from zarr.storage import LocalStore

        prefix = f"{source.path}/" if source.path else ""
        if type(source.store) is LocalStore:
            return DirectoryFiles(os.path.join(source.store.root, source.path)), ""
        if system := getattr(getattr(source.store, "fs", None), "sync_fs", None):
            return FsspecFiles(str(source.store_path), system, source.store.path), prefix
        return ZarrStoreFiles(source.store, str(source.store_path)), prefix
    location = os.fspath(source)
    if not is_url(location) and os.path.isdir(location):
        return DirectoryFiles(location), ""
    path, mark, query = location.partition("?") if is_url(location) else (location, "", "")
    for suffix in () if location.startswith("zip:") else ZIP_SUFFIXES:
        end = f"{path.lower()}/".find(f"{suffix}/")
        archive, inside = path[: end + len(suffix)], path[end + len(suffix) :].strip("/")
        if end >= 0 and (is_url(archive) or os.path.isfile(archive)):
            files, prefix = ZipFiles(archive + mark + query), f"{inside}/" if inside else ""
            return files, prefix if files.remote or not prefix else files.remove_root(prefix)
    if is_url(location):
        opened = run_with_retries(lambda: open_file_system(location), location, "the URL")
        return FsspecFiles(location, *opened), ""
    if os.path.exists(location):
        return ZipFiles(location), ""
    raise InputError(location, "there is no such file or directory", "Check the path")


def locate_parent(files: StoreFiles, prefix: str) -> tuple[StoreFiles, str] | None:
    """Return the files and prefix of a node's parent, or None for a store's root."""
    if prefix:
        return files, prefix.removesuffix(posixpath.basename(prefix[:-1]) + "/")
    if not isinstance(files, DirectoryFiles | FsspecFiles) or files.root.lower().endswith(".zarr/"):
        return None
    parent = copy.copy(files)
    parent.root = os.path.dirname(files.root[:-1]) + "/"
    return None if parent.root.endswith("://") else (parent, "")
