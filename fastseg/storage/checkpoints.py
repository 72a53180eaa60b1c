"""The finished block tasks of unfinished cases, so that a killed run resumes inside a case.

A result is stored as JSON and raw arrays, and never as a pickle: run directories get shared.
"""

import json
import logging
import sqlite3
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fastseg.parallel.resources import ResultHandler, TaskMapper
from fastseg.volumes.digests import compute_digest

CHECKPOINTS = "fastseg.blocks"

_log = logging.getLogger("fastseg")
# The journal's lock makes this process the only writer. The checksums cover a torn write.
_OPEN_SCRIPT = """
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA synchronous = OFF;
    PRAGMA secure_delete = OFF;
    CREATE TABLE IF NOT EXISTS tasks (key PRIMARY KEY, scope, text, numbers, checksum);
"""
_CONTAINERS = {"list": list, "tuple": tuple, "set": set, "dict": dict}


@dataclass(frozen=True)
class CheckpointStore:
    """The saved tasks of one case. Saving is optional, so a failure to do so ends no run."""

    database: sqlite3.Connection
    scope: bytes
    prefix: tuple[object, ...] = ()

    def add_prefix(self, *parts: object) -> "CheckpointStore":
        return replace(self, prefix=(*self.prefix, *parts))

    def map_unsaved(
        self,
        map_tasks: TaskMapper,
        function: Callable[[Any], Any],
        items: Sequence[Any],
        keys: Sequence[object],
        on_result: ResultHandler,
    ) -> list[Any]:
        digests = [compute_digest(self.scope, self.prefix, key) for key in keys]
        results: list[Any] = [None] * len(items)
        pending = []
        for index, digest in enumerate(digests):
            if (saved := self._load_result(digest)) is None:
                pending.append(index)
            else:
                results[index] = on_result(index, saved)
        if saved_count := len(items) - len(pending):
            _log.info("Resuming: %d of %d block tasks are saved already.", saved_count, len(items))

        def save_result(position: int, result: Any) -> Any:
            self._save_result(digests[pending[position]], result)
            return on_result(pending[position], result)

        computed = map_tasks(function, [items[index] for index in pending], save_result)
        for index, result in zip(pending, computed, strict=True):
            results[index] = result
        return results

    def _load_result(self, digest: bytes) -> Any:
        query = "SELECT text, numbers, checksum FROM tasks WHERE key = ?"
        with suppress(sqlite3.Error, ValueError, TypeError, LookupError):
            text, numbers, checksum = self.database.execute(query, [digest]).fetchone()
            if checksum == compute_digest(digest, text, numbers):
                return decode_value(json.loads(text), numbers)
        return None

    def _save_result(self, digest: bytes, result: Any) -> None:
        numbers = bytearray()
        try:
            text = json.dumps(encode_value(result, numbers)).encode()
            row = digest, self.scope, text, numbers, compute_digest(digest, text, numbers)
            with self.database:
                self.database.execute("REPLACE INTO tasks VALUES (?, ?, ?, ?, ?)", row)
        except (sqlite3.Error, TypeError, OverflowError) as error:
            _log.debug("A block task is not saved: %s", error)


@contextmanager
def open_checkpoints(directory: Path, *identity: object) -> Iterator[CheckpointStore | None]:
    """Yield the store of the case that `identity` describes, and empty it if the case finishes."""
    scope = compute_digest(identity)
    with closing(sqlite3.connect(directory / CHECKPOINTS, timeout=0)) as database:
        try:
            database.executescript(_OPEN_SCRIPT)
        except sqlite3.Error as error:
            _log.warning("%s cannot be used (%s), so no blocks are saved.", CHECKPOINTS, error)
            yield None
            return
        yield CheckpointStore(database, scope)
        with suppress(sqlite3.Error), database:
            database.execute("DELETE FROM tasks WHERE scope = ?", [scope])


def remove_checkpoints(directory: Path) -> None:
    for name in (CHECKPOINTS, f"{CHECKPOINTS}-journal"):
        (directory / name).unlink(missing_ok=True)


def encode_value(value: Any, numbers: bytearray) -> Any:
    """Return `value` as JSON, and append its arrays to `numbers`. Other types are a TypeError."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        offset = len(numbers)
        numbers += value.tobytes()
        return {"array": [value.dtype.str, value.shape, offset]}
    name = type(value).__name__
    if type(value) not in _CONTAINERS.values():
        name = f"{type(value).__module__}:{name}"
        _find_record_type(name)
    items = value.items() if type(value) is dict else value
    return {name: [encode_value(item, numbers) for item in items]}


def decode_value(encoded: Any, numbers: bytes) -> Any:
    if not isinstance(encoded, dict):
        return encoded
    ((name, items),) = encoded.items()
    if name == "array":
        dtype, shape, offset = items
        return np.ndarray(shape, _parse_numeric_dtype(dtype), numbers, offset).copy()
    decoded = [decode_value(item, numbers) for item in items]
    return _CONTAINERS[name](decoded) if name in _CONTAINERS else _find_record_type(name)(*decoded)


def _parse_numeric_dtype(text: str) -> np.dtype:
    if (dtype := np.dtype(text)).kind not in "biuf":
        raise TypeError(f"{text} is not a numeric type")
    return dtype


def _find_record_type(name: str) -> Any:
    """Only a named tuple of a fastseg module that is loaded already may be constructed."""
    module, _, attribute = name.partition(":")
    record_type = vars(sys.modules[module]).get(attribute) if module in sys.modules else None
    is_record = (
        isinstance(record_type, type)
        and issubclass(record_type, tuple)
        and hasattr(record_type, "_fields")
    )
    if not (module.startswith("fastseg.") and is_record):
        raise TypeError(f"{name} is not one of fastseg's named tuples")
    return record_type
