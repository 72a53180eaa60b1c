"""Scans directory trees for changes and links. Very many files are divided among tasks."""

import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from fastseg.volumes.files import format_file_fingerprint

Mapper = Callable[[Any, Any], Iterable[Any]]  # like the built-in `map`

_MIN_DIVIDED_FILES = 1 << 17  # about a second of `stat` calls
_MIN_TASK_COUNT, _MAX_TASK_COUNT = 32, 256


class TreeState(NamedTuple):
    digest: str  # changes whenever a file does, and on each scan if one cannot be read
    links: list[str]  # the paths of its symbolic links


class TreeScanner:
    """Scans each tree once. If one needs tasks, the trees at `roots` share them."""

    def __init__(self, roots: Iterable[str] = (), map_tasks: Mapper = map) -> None:
        self._roots, self._map_tasks = list(roots), map_tasks
        self._parts: dict[str, list[TreeState]] = {}  # which depend only on the tree

    def scan_tree(self, root: str) -> TreeState:
        if (root := _normalize_root(root)) not in self._parts:
            self._parts |= self._scan_parts(root)
        digests, links = zip(*self._parts[root], strict=True)
        digest = hash_fingerprints(digests) if digests[1:] else digests[0]
        return TreeState(digest, list(chain(*links)))

    def _scan_parts(self, first_root: str) -> dict[str, list[TreeState]]:
        tasks: list[dict[str, list[str]]] = []

        def scan_upper_levels(root: str) -> list[TreeState]:
            subtrees: list[str] = []
            state = _scan_entries(_iterate_entries([root], subtrees))
            count = min(len(subtrees), _MAX_TASK_COUNT)
            tasks.extend({} for _ in range(len(tasks), count))
            for index in range(count):
                tasks[index][root] = subtrees[index::count]
            return [state]

        parts = {first_root: scan_upper_levels(first_root)}
        if tasks:
            for root in set(map(_normalize_root, self._roots)) - {first_root, *self._parts}:
                parts[root] = scan_upper_levels(root)
            for states in self._map_tasks(_scan_subtrees, tasks):
                for root, state in states.items():
                    parts[root].append(state)
        return parts


def hash_fingerprints(fingerprints: Iterable[str]) -> str:
    return hashlib.blake2b(repr(sorted(fingerprints)).encode(), digest_size=16).hexdigest()


def _normalize_root(root: str) -> str:
    return os.path.join(os.path.abspath(root), "")


def _scan_subtrees(subtrees_by_root: dict[str, list[str]]) -> dict[str, TreeState]:
    return {root: _scan_entries(_iterate_entries(x)) for root, x in subtrees_by_root.items()}


def _scan_entries(entries: Iterable[os.DirEntry[str]]) -> TreeState:
    """Opening the store reports an OSError, so here it only keeps saved results from matching."""
    links, fingerprints, is_complete = [], [], True
    try:
        for entry in entries:
            if entry.is_symlink():
                links.append(entry.path)
            try:
                if not entry.is_dir():
                    fingerprints.append(f"{entry.path} {format_file_fingerprint(entry.stat())}")
            except OSError:
                is_complete = False
    except OSError:
        is_complete = False
    return TreeState(hash_fingerprints(fingerprints) if is_complete else str(time.time_ns()), links)


def _iterate_entries(
    directories: list[str], deferred: list[str] | None = None
) -> Iterator[os.DirEntry[str]]:
    """Walk level by level. Stop at a level above very many files, and add it to `deferred`."""
    visited_links = set()
    while directories:
        count = len(directories)
        if (
            deferred is not None
            and count >= _MIN_TASK_COUNT
            and count * _estimate_file_count(directories[count // 2]) >= _MIN_DIVIDED_FILES
        ):
            deferred += directories
            return
        children = []
        for directory in directories:
            # Reading the store reports a directory that it needs and may not list.
            with suppress(PermissionError), os.scandir(directory) as entries:
                for entry in entries:
                    yield entry
                    if entry.is_dir(follow_symlinks=False):
                        children.append(entry.path)
                    elif (
                        entry.is_symlink()
                        and os.path.isdir(entry)
                        and (target := os.path.realpath(entry)) not in visited_links
                    ):
                        visited_links.add(target)
                        children.append(entry.path)
        directories = sorted(children)


def _estimate_file_count(path: str) -> int:
    """Assume that every entry of a directory is like its middle one."""
    names = []
    with suppress(NotADirectoryError, PermissionError):
        names = [] if os.path.islink(path) else sorted(os.listdir(path))
    return len(names) * _estimate_file_count(f"{path}/{names[len(names) // 2]}") if names else 1
