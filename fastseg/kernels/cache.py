"""The disk cache of compiled kernels: one zip archive of Numba's cache files per kernel.

Numba's own cache has no lock or checksum, ignores changes to imported helpers, and skips read-only
directories. Numba therefore works on a temporary copy of the archive's files.
"""

import functools
import hashlib
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from filelock import FileLock
from platformdirs import user_cache_dir

_PACKAGE_DIRECTORY = Path(__file__).parent
_LOCK_TIMEOUT_SECONDS = 300  # after which a process compiles without the cache


@contextmanager
def open_cached_dispatcher(
    function: Any, signature: tuple[Any, ...], decorate: Callable[..., Any]
) -> Iterator[Any]:
    """Yield a dispatcher whose cache holds the archived files; archive what it then compiles."""
    readonly_directories, writable_directory = _find_cache_directories()
    name = _make_archive_name(function, signature)
    archives = [directory / name for directory in readonly_directories]
    with ExitStack() as stack:
        try:
            if writable_directory:
                archives.append(writable_directory / name)
                stack.enter_context(FileLock(f"{archives[-1]}.lock", _LOCK_TIMEOUT_SECONDS))
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="fastseg-"))
            dispatcher = decorate(_relocate_function(function, Path(scratch)), cache=True)
        except OSError:
            yield decorate(function)
            return
        numba_directory = dispatcher.stats.cache_path
        stack.callback(shutil.rmtree, numba_directory, ignore_errors=True)
        is_restored = any(_extract_archive(path, numba_directory) for path in reversed(archives))
        yield dispatcher
        if writable_directory and (dispatcher.stats.cache_misses or not is_restored):
            with suppress(OSError):  # such as a full disk
                temporary_path = Path(f"{archives[-1]}.tmp")
                with zipfile.ZipFile(temporary_path, "w") as archive:
                    for path in Path(numba_directory).glob("*.nb[ci]"):
                        archive.write(path, path.name)
                temporary_path.replace(archives[-1])


def _relocate_function(function: Any, directory: Path) -> FunctionType:
    """Return a copy of `function` whose source file, and so Numba's cache, is in `directory`."""
    path = shutil.copyfile(function.__code__.co_filename, directory / "kernel.py")
    os.utime(path, (0, 0))  # older Numba releases compare the modification time
    return FunctionType(function.__code__.replace(co_filename=str(path)), function.__globals__)


def _extract_archive(path: Path, directory: str) -> bool:
    """Return False if the archive is absent or damaged. Damaged machine code would crash."""
    try:
        with zipfile.ZipFile(path) as archive:
            archive.extractall(directory)
    except Exception:  # zipfile raises many types for damaged headers
        shutil.rmtree(directory, ignore_errors=True)
        return False
    return True


def _make_archive_name(function: Any, signature: tuple[Any, ...]) -> str:
    """Hash what Numba's index omits. The index distinguishes processors and Python versions."""
    module = function.__module__.rpartition(".")[2]
    key = _hash_sources(module), signature, numba.__version__, os.environ.get("NUMBA_BOUNDSCHECK")
    return f"{module}.{function.__name__}-{hashlib.sha256(str(key).encode()).hexdigest()[:16]}.zip"


@functools.cache
def _hash_sources(module: str) -> str:
    """Hash the source of a kernel module and of the kernel modules that it imports."""
    text = (_PACKAGE_DIRECTORY / f"{module}.py").read_text(encoding="utf-8")
    imported = re.findall(r"^from fastseg\.kernels\.(\w+) import", text, re.MULTILINE)
    return hashlib.sha256("".join([text, *map(_hash_sources, imported)]).encode()).hexdigest()


@functools.cache
def _find_cache_directories() -> tuple[list[Path], Path | None]:
    """Return the candidates before the first one that can be written and locked, and that one."""
    roots = os.environ.get("NUMBA_CACHE_DIR"), _PACKAGE_DIRECTORY / "__pycache__"
    directories = [Path(root, "kernels") for root in (*roots, user_cache_dir("fastseg")) if root]
    for index, directory in enumerate(directories):
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            with (
                tempfile.TemporaryDirectory(dir=directory) as probe,
                # A soft lock would outlive a killed process.
                FileLock(Path(probe, "lock"), timeout=0, fallback_to_soft=False),
            ):
                return directories[:index], directory
    return directories, None
