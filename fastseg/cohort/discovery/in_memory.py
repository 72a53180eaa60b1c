"""Index the cases of a Python mapping or list."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastseg.cohort.discovery.file_index import CaseFileIndex, Files, add_case
from fastseg.cohort.discovery.listing import get_stem, is_pattern, is_volume, make_absolute
from fastseg.errors import FastsegError
from fastseg.volumes.archives import is_zip_name
from fastseg.volumes.locations import IN_MEMORY_PREFIX, InMemoryInput
from fastseg.volumes.opening import split_extension

DEFAULT_METHOD = "prediction"


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def is_collection(value: object) -> bool:
    return isinstance(value, Mapping | list | tuple)


def index_collection(cases: Mapping[Any, Any] | Sequence[Any], side: str) -> CaseFileIndex:
    """Index a mapping by its keys, paths by their names, and other objects by their indices."""
    if not isinstance(cases, Mapping) and all(map(_is_path, cases)):
        return _index_paths([make_absolute(os.fspath(path)) for path in cases], side)
    file_index = CaseFileIndex(side, has_explicit_ids=True)
    for key, source in cases.items() if isinstance(cases, Mapping) else enumerate(cases):
        if str(key) in file_index.files or not str(key):
            raise FastsegError(f"The case id {str(key)!r} of {side} is empty or repeated.")
        if source is not None:
            file_index.files[str(key)] = _locate_source(source, f"{side}[{key!r}]")
    return file_index


def group_by_method(
    predictions: Any, reference: Any, list_case_ids: Callable[[Any], set[str]]
) -> Any:
    """Wrap `predictions` as one method if its items are cases, and not methods."""
    if not is_collection(predictions) or not predictions:
        return predictions
    if isinstance(predictions, Mapping):
        sources = list(predictions.values())
        if any(map(_is_cohort_path, sources)):
            holds_cases = False
        elif any(_is_path(item) or is_collection(item) for item in sources):
            holds_cases = _has_case_keys(predictions, reference, list_case_ids(reference))
        else:
            holds_cases = True
        methods = {DEFAULT_METHOD: predictions} if holds_cases else predictions
    elif is_collection(reference) and not any(map(_is_cohort_path, predictions)):
        methods = {DEFAULT_METHOD: predictions}
    else:
        return predictions
    for method, cases in methods.items():
        is_positional = isinstance(cases, list | tuple) and not all(map(_is_path, cases))
        if is_positional and not (
            isinstance(reference, list | tuple) and len(reference) == len(cases)
        ):
            raise FastsegError(
                f"The list of {len(cases)} predictions of {method!r} pairs by index, which needs a"
                " list of references of equal length. Pass mappings from case ids instead."
            )
    return methods


def _has_case_keys(predictions: Mapping[Any, Any], reference: Any, case_ids: set[str]) -> bool:
    """Distinguish {case: {structure: mask}} from {method: {case: volume}}."""
    outer_keys, sources = set(map(str, predictions)), predictions.values()
    if case_ids.isdisjoint(outer_keys):
        return False
    if not all(source is None or is_collection(source) for source in sources):
        return True
    mappings = [source for source in sources if isinstance(source, Mapping)]
    items = (item for mapping in mappings for item in mapping.values())
    if any(isinstance(x, list | tuple) for x in sources) or any(map(is_collection, items)):
        return False  # a case's input is neither a list nor a nested mapping
    inner_keys = {str(key) for mapping in mappings for key in mapping}
    has_structures = isinstance(reference, Mapping) and all(map(is_collection, reference.values()))
    if has_structures or case_ids.isdisjoint(inner_keys):
        return True
    if (outer_keys <= case_ids) == (inner_keys <= case_ids):
        raise FastsegError(
            f"The key {min(outer_keys & case_ids)!r} of predictions may be a method or a case,"
            " since the keys of its values are case ids too. Give the methods names that are not"
            " case ids, or pass one method as {name: predictions}."
        )
    return outer_keys <= case_ids


def _is_cohort_path(value: object) -> bool:
    """Whether `value` is a directory, a zip of volumes or a template, as a method's path is."""
    if not isinstance(value, str | os.PathLike):
        return False
    path = os.fspath(value)
    if is_pattern(path):
        return True
    is_file_name = split_extension(path) is not None and not is_zip_name(path)
    return not (is_file_name or is_volume(make_absolute(path)))


def _locate_source(source: Any, name: str) -> Files:
    if _is_path(source):
        return make_absolute(os.fspath(source))
    if type(source) is dict and source and all(map(_is_path, source.values())):
        return {str(key): make_absolute(os.fspath(path)) for key, path in source.items()}
    return InMemoryInput(IN_MEMORY_PREFIX + name, source)


def _index_paths(paths: list[str], side: str) -> CaseFileIndex:
    """A case id is the file's stem, or if stems repeat, the components that vary."""
    ids = list(map(get_stem, paths))
    directories = list(map(os.path.dirname, paths))
    if len(set(ids)) < len(set(zip(ids, directories, strict=True))):
        rows = [[stem, *path.split(os.sep)[-2::-1]] for stem, path in zip(ids, paths, strict=True)]
        varying = [column for column in zip(*rows, strict=False) if len(set(column)) > 1]
        ids = ["_".join(parts[::-1]) for parts in zip(*varying, strict=True)] or ids
    entries: dict[str, list[tuple[str, str]]] = {}
    for case, path in zip(ids, paths, strict=True):
        entries.setdefault(case, []).append(("", path))
    file_index = CaseFileIndex(side)
    for case, case_entries in entries.items():
        add_case(file_index, case, case_entries)
    return file_index
