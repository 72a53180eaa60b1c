"""List one directory: local, in a zip file, or at a URL."""

import errno
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote
from zipfile import BadZipFile

from fastseg.errors import ExecutionError, FastsegError, InputError
from fastseg.redaction import redact_secrets
from fastseg.volumes import archives
from fastseg.volumes.locations import is_url
from fastseg.volumes.opening import split_extension


def is_http(path: str) -> bool:
    return bool(re.search(r"(?:^|::)https?://", path))


def has_directory(path: str) -> bool:
    if is_url(path):
        return bool(list_directory(path)) or url_exists(path)
    return os.path.isdir(path) or archives.is_archive(path)


def list_directory(directory: str) -> list[tuple[str, bool]]:
    """Return (name, is_directory) for each entry of `directory`."""
    with _translate_errors(directory):
        if is_url(directory):
            return _list_url(directory)
        if split := archives.split_archive_path(directory):
            return list(archives.load_archive(split[0]).directories.get(split[1], {}).items())
        if _is_dangling_link(directory):
            cause = f"dangling symbolic link: the target {os.readlink(directory)} does not exist"
            raise InputError(directory, cause, "Restore or mount its target, or remove the link")
        with os.scandir(directory) as entries:
            return [(entry.name, _may_be_directory(entry)) for entry in entries]
    return []


def _is_dangling_link(path: str) -> bool:
    return os.path.islink(path) and not os.path.exists(path)


def _may_be_directory(entry: os.DirEntry[str]) -> bool:
    if entry.is_symlink() and _is_dangling_link(entry.path):
        return split_extension(entry.name) is None
    return entry.is_dir()


def _list_url(url: str) -> list[tuple[str, bool]]:
    import fsspec

    filesystem, path = fsspec.url_to_fs(url)
    filesystem.invalidate_cache(path)
    entries = filesystem.ls(path, detail=True)
    decode = unquote if is_http(url) else str
    is_directory_by_name = {
        decode(posixpath.basename(entry_path)): entry["type"] == "directory"
        for entry in entries
        if (entry_path := entry["name"].rstrip("/")) != path
    }
    return list(is_directory_by_name.items())


def url_exists(url: str) -> bool:
    import fsspec

    with _translate_errors(url):
        filesystem, path = fsspec.url_to_fs(url)
        try:
            filesystem.info(path)
        except FileNotFoundError as error:
            # The HTTP file system reports every failure as a missing file, with its cause.
            if _is_transient(error.__cause__) or _get_http_status(error.__cause__) == 401:
                raise error.__cause__ or error from None
            raise
        return True
    return False


@contextmanager
def _translate_errors(location: str) -> Iterator[None]:
    """Suppress the error for a missing location, and classify every other error."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (FastsegError, MemoryError):
        raise
    except Exception as error:  # each of fsspec's back ends has errors of its own
        cause = redact_secrets(
            f"the directory cannot be listed ({str(error) or type(error).__name__})", location
        )
        if _is_transient(error):
            remedy = "Check the storage and the network, and run the command again"
            raise ExecutionError(f"{location}: {cause}. {remedy}.") from None
        remedy = "Check the URL, your credentials, and that its file system's package is installed"
        raise InputError(
            location, cause, remedy if is_url(location) else "Check the directory's permissions"
        ) from None


def _get_http_status(error: BaseException | None) -> int | None:
    return getattr(error, "status", None)


def _is_transient(error: BaseException | None) -> bool:
    """Whether `error` is caused by the storage or the network, rather than by the path."""
    if status := _get_http_status(error):
        return status >= 500 or status in (408, 429)
    if isinstance(error, OSError) and error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
        return False
    permanent = (PermissionError, FileNotFoundError, ValueError, ImportError, BadZipFile)
    return error is not None and not isinstance(error, permanent)
