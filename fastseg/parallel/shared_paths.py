"""Detects a worker that lacks the client's file system, where a valid input would look missing."""

import dataclasses
import os
import socket
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from fastseg.parallel.schedulers import SchedulerLostError


def list_unreadable_paths(item: Any) -> list[str]:
    """Return the absolute paths within a task's item that this process cannot read."""
    return [path for path in _iterate_paths(item) if not is_readable(path)]


def is_readable(path: str) -> bool:
    return os.path.exists(path) and os.access(path, os.R_OK)


def make_unshared_path_error(host: str, path: str) -> SchedulerLostError:
    return SchedulerLostError(
        f"A worker on the host {host} cannot read {path}, but this process can."
        " Give every worker access to it under the same absolute path."
    )


@contextmanager
def require_shared_directory(
    directory: Path, function: Callable[..., Any]
) -> Iterator[Callable[..., Any]]:
    """Wrap `function` so that it raises on a worker whose `directory` is not this process's."""
    with tempfile.NamedTemporaryFile(prefix=".fastseg-", dir=directory) as marker:
        yield partial(_call_if_visible, marker.name, function)


def _call_if_visible(marker_path: str, function: Callable[..., Any], *arguments: Any) -> Any:
    if not os.path.exists(marker_path):
        raise make_unshared_path_error(socket.gethostname(), os.path.dirname(marker_path))
    return function(*arguments)


def require_paths(item: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that it raises on a worker that lacks a readable path of `item`."""
    return partial(_call_if_readable, list(filter(is_readable, _iterate_paths(item))), function)


def _call_if_readable(paths: list[str], function: Callable[..., Any], *arguments: Any) -> Any:
    if unreadable_paths := list_unreadable_paths(paths):
        raise make_unshared_path_error(socket.gethostname(), unreadable_paths[0])
    return function(*arguments)


def _iterate_paths(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        if os.path.isabs(value):
            yield value
    elif isinstance(value, Mapping):
        yield from _iterate_paths(list(value.values()))
    elif isinstance(value, tuple | list):
        for element in value:
            yield from _iterate_paths(element)
    elif dataclasses.is_dataclass(value):
        yield from _iterate_paths([getattr(value, each.name) for each in dataclasses.fields(value)])
