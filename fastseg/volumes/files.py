"""File checks and read-error translation that all formats share."""

import errno
import os
import stat
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from fastseg.errors import ExecutionError, FastsegError, InputError
from fastseg.volumes.limits import DAMAGED_REMEDY, MAX_HEADER_BYTES, check_limit

LFS_POINTER = b"version https://git-lfs"
# The errors that a path or a header causes. EINVAL comes from seeking to a damaged offset.
_PATH_ERRNOS = {
    errno.EACCES,
    errno.EINVAL,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EPERM,
}
# On damaged data these raise any built-in type, such as KeyError or AttributeError.
_PARSER_PACKAGES = {
    "PIL",
    "ast",
    "imagecodecs",
    "nibabel",
    "nrrd",
    "pydicom",
    "tifffile",
    "xml",
    "zipfile",
}


@contextmanager
def translate_read_errors(name: str, format_name: str) -> Iterator[None]:
    """Raise InputError for a damaged file, and ExecutionError for any other failure."""
    try:
        yield
    except FastsegError:
        raise
    except Exception as error:
        check_input_caused(error, name)
        if isinstance(error, EOFError):
            raise InputError(name, "the file is truncated", DAMAGED_REMEDY) from error
        if isinstance(error, OSError) and error.errno and error.filename:
            cause = f"{error.filename} cannot be opened ({error.strerror})"
            raise InputError(name, cause, "Check the path and its permissions") from error
        detail = " ".join(f"{error}".split())[:200] or type(error).__name__
        raise InputError(
            name, f"the file is damaged or is not {format_name} ({detail})", DAMAGED_REMEDY
        ) from error


def check_input_caused(error: Exception, name: str) -> None:
    """Raise ExecutionError if `error` comes from memory, the file system or a defect."""
    if not _is_input_caused(error):
        raise ExecutionError(f"Reading {name} failed ({type(error).__name__}: {error})") from error


def _is_input_caused(error: BaseException) -> bool:
    # Libraries wrap the errors that they catch.
    cause = error.__cause__ or error.__context__
    if isinstance(cause, MemoryError | OSError) and not _is_input_caused(cause):
        return False
    if isinstance(error, MemoryError | NameError | ImportError | SystemError | TimeoutError):
        return False
    if isinstance(error, OSError):
        return not error.errno or error.errno in _PATH_ERRNOS
    if isinstance(error, ValueError | EOFError | OverflowError):
        return True
    if type(error).__module__ != "builtins":  # a decoder's own type, such as zlib_ng.error
        return True
    frames = traceback.walk_tb(error.__traceback__)
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames}
    return not packages.isdisjoint(_PARSER_PACKAGES)


def check_file(path: str, status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise InputError(path, "the path is not a regular file", "Save it to disk first")
    if status.st_size == 0:
        raise InputError(path, "the file is empty (0 bytes)", DAMAGED_REMEDY)
    if status.st_size < 1024:
        with translate_read_errors(path, "a file"), open(path, "rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise InputError(path, "the file is a Git LFS pointer", "Run: git lfs pull")


def format_file_fingerprint(status: os.stat_result) -> str:
    # Copying tools restore a file's modification time, but cannot restore its change time.
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def read_header_lines(file: BinaryIO, name: str) -> Iterator[str]:
    """Yield the lines of a text header, up to `MAX_HEADER_BYTES` in total."""
    size = 0
    while line := file.readline(MAX_HEADER_BYTES + 1):
        size += len(line)
        check_limit(size, MAX_HEADER_BYTES, "bytes of header", name)
        yield line.decode(errors="replace").rstrip()


def resolve_data_file(header_path: str, data_name: str) -> str:
    """Return the path of the data file `data_name` that a header refers to.

    It must be in the header's directory or a subdirectory: a submitted header could otherwise
    refer to the reference, or to any other file that the evaluator can read.
    """
    if data_name.split()[:1] == ["LIST"] or ("%" in data_name and len(data_name.split()) >= 4):
        raise InputError(
            header_path, "a list of several data files is not supported", "Save it as one file"
        )
    directory = os.path.dirname(os.path.abspath(header_path))
    path = os.path.normpath(os.path.join(directory, data_name))
    if os.path.commonpath([directory, path]) != directory:
        raise InputError(
            header_path,
            f"its data file {data_name} is outside the header's directory",
            "Put the data file in the header's directory, and refer to it by its file name",
        )
    return path
