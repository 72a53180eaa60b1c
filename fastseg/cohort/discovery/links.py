"""Detect predictions that are links to their reference's data.

Two symbolic links to a third file are allowed, because git-annex stores equal files that way.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from fastseg.cohort.discovery.file_index import Files
from fastseg.cohort.discovery.pairing import Case
from fastseg.errors import InputError
from fastseg.volumes.archives import split_archive_path
from fastseg.volumes.dicom.files import classify_file
from fastseg.volumes.directory_trees import Mapper, TreeScanner
from fastseg.volumes.locations import is_url
from fastseg.volumes.opening import list_data_files

_MAX_LINK_DEPTH = 40  # as in Linux; terminates link cycles

_Identity = tuple[int, int]  # a directory entry's device and inode, without following a link


def make_tree_scanner(case: Case, map_tasks: Mapper = map) -> TreeScanner:
    inputs = case.reference, *case.predictions.values()
    return TreeScanner((path for files in inputs for path in _list_local_paths(files)), map_tasks)


def find_reference_links(case: Case, scanner: TreeScanner | None = None) -> dict[str, InputError]:
    """Return a problem for each method whose prediction links to the case's reference."""
    if case.allows_links:
        return {}
    references, scanner = _list_local_paths(case.reference), scanner or TreeScanner()
    targets = {
        identity: path
        for reference in references
        for path in list_data_files(reference)
        if (identity := next(_follow_links(path), None))
    }
    problems = {}
    for method, files in case.predictions.items():
        for prediction in _list_local_paths(files):
            if prediction in references:
                continue  # the same path was passed as reference and prediction
            for path in (*list_data_files(prediction), *scanner.scan_tree(prediction).links):
                target = next(filter(None, map(targets.get, _follow_links(path))), None)
                if target == path and split_archive_path(prediction):
                    continue  # two members of one zip
                if target and classify_file(target) == "image":
                    continue  # two exports may share their scan
                if target or (target := _find_enclosing_store(path, references)):
                    subject = "the file" if path == prediction else f"the data file {path}"
                    cause = f"{subject} is a link to the reference {target}"
                    remedy = "Replace the link with the method's own prediction"
                    problems[method] = InputError(prediction, cause, remedy)
    return problems


def _list_local_paths(files: Files | None) -> list[str]:
    paths = files.values() if isinstance(files, dict) else [files]
    return [path for path in paths if path and not is_url(path)]


def _find_enclosing_store(path: str, references: list[str]) -> str | None:
    for store in filter(os.path.isdir, references) if os.path.islink(path) else ():
        if os.path.realpath(path).startswith(os.path.realpath(store) + os.sep):
            return store
    return None


def _follow_links(path: str) -> Iterator[_Identity]:
    """Yield the identity of `path`, and of each entry that it leads to."""
    with suppress(OSError, ValueError):
        for _ in range(_MAX_LINK_DEPTH):
            status = os.lstat(path)
            if status.st_ino:  # some network file systems have no inode numbers
                yield status.st_dev, status.st_ino
            if not stat.S_ISLNK(status.st_mode):
                return
            path = os.path.join(os.path.dirname(path), os.readlink(path).rstrip(os.sep))
