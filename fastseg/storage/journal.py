"""The journal of per-pair results, whose lock makes one process the run directory's writer."""

import json
import logging
import sqlite3
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from fastseg.errors import ExecutionError, FastsegError
from fastseg.redaction import redact_secrets
from fastseg.settings.model import Settings
from fastseg.spools import LazyList, SpooledList
from fastseg.storage.directories import (
    JOURNAL,
    OVERWRITE_REMEDY,
    check_ownership,
    check_version,
    remove_derived_files,
)
from fastseg.storage.records import CaseScores, Pages, PairScores
from fastseg.storage.schema import (
    FORMAT_VERSION,
    pair_from_json,
    pair_to_json,
    settings_from_json,
    settings_to_json,
)
from fastseg.volumes.digests import compute_digest

_log = logging.getLogger("fastseg")
# The lock is the kernel's, so it ends with the process. Held throughout, it also lets the
# write-ahead log do without shared memory, which network file systems lack.
_OPEN_SCRIPT = """
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA synchronous = NORMAL;
    PRAGMA journal_mode = WAL;
    PRAGMA secure_delete = ON;
    BEGIN EXCLUSIVE;
    COMMIT;
"""
# `run` holds JSON values named format_version, settings and inventory. A row of `results` is a
# `JournalRecord` or one of its pages, whose key is the record's followed by the page's number.
# Format version 1 had neither pages, `reusable` nor `checksum`.
_RECREATE_STATEMENTS = (
    "DROP TABLE IF EXISTS run",
    "DROP TABLE IF EXISTS results",
    "CREATE TABLE run (name PRIMARY KEY, value, checksum)",
    "CREATE TABLE results (key PRIMARY KEY, stamp, reusable, text, numbers, checksum)",
)
_SELECT_ENTRIES = "SELECT key, stamp, reusable, text, numbers, checksum FROM results"
_PAGE_NUMBER_BYTES = 4


class JournalRecord(NamedTuple):
    """One pair's result in serialized form. Not a pickle: run directories get shared."""

    key: bytes  # of the case, the method and their paths
    fingerprint: bytes  # of the files as they were read
    reusable: int  # 0 where a command that names the pair scores it again
    text: bytes  # JSON: the case's sizes, the shape of `values`, `pair_to_json`, any page counts
    numbers: bytes  # `counts` as little-endian int64, then `values` as float64
    pages: Sequence[tuple[bytes, bytes]] = ()  # the text and numbers of each, in `Pages` order


class StoredResult(NamedTuple):
    sizes: list[float]  # the case's voxels, voxel_mm3 and diagonal_mm
    pair: PairScores
    page_counts: list[int]  # for each field of `Pages`, or empty


class _ChecksumError(sqlite3.DatabaseError):
    sqlite_errorcode = sqlite3.SQLITE_CORRUPT


def encode_record(
    key: bytes, fingerprint: bytes, reusable: bool, case: CaseScores, pair: PairScores
) -> JournalRecord:
    sizes = case.voxels, case.voxel_mm3, case.diagonal_mm
    record = JournalRecord(key, fingerprint, int(reusable), *_encode_rows(sizes, pair))
    if not any(pair.pages):
        return record
    pages = SpooledList(_encode_rows(sizes, rows) for rows in pair.pages.rows)
    pages.extend((_encode_json(x), b"") for x in chain(pair.pages.lesions, pair.pages.confusion))
    return record._replace(pages=pages)


def _encode_rows(sizes: Sequence[float], pair: PairScores) -> tuple[bytes, bytes]:
    stored = pair_to_json(pair) | {"notes": list(map(redact_secrets, pair.notes))}
    page_counts = map(len, pair.pages) if any(pair.pages) else ()
    numbers = pair.counts.astype("<i8").tobytes() + pair.values.astype("<f8").tobytes()
    return _encode_json([sizes, pair.values.shape, stored, *page_counts]), numbers


def _encode_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), default=lambda x: x.tolist()).encode()


def decode_record(text: str | bytes, numbers: bytes) -> StoredResult:
    """Decode an entry of any format version, without its pages."""
    sizes, shape, stored, *page_counts = json.loads(text)
    counts = np.frombuffer(numbers, "<i8", 3 * shape[0]).reshape(-1, 3)
    values = np.frombuffer(numbers[counts.nbytes :], "<f8").reshape(shape)
    attributes = pair_from_json(stored)
    for name in ("names", "status"):  # a cohort repeats a few strings a million times
        attributes[name] = list(map(sys.intern, attributes[name]))
    return StoredResult(sizes, PairScores(counts=counts, values=values, **attributes), page_counts)


def _get_page_key(key: bytes, number: int) -> bytes:
    return key + number.to_bytes(_PAGE_NUMBER_BYTES)


def _iterate_rows(record: JournalRecord) -> Iterator[tuple[Any, ...]]:
    yield record[:-1]
    for number, page in enumerate(record.pages):
        yield _get_page_key(record.key, number), record.fingerprint, record.reusable, *page


def _compute_checksum(cells: Iterable[Any]) -> bytes:
    return compute_digest(*cells, size=8)


def _is_intact(row: tuple[Any, ...] | None) -> bool:
    return row is not None and row[-1] == _compute_checksum(row[:-1])


class Journal:
    """Results by key, in `directory` or a temporary file. It is locked until this closes.

    Whatever the directory holds stays until `mark_unfinished`, which `save` calls.
    """

    def __init__(self, directory: Path | None, settings: Settings, overwrite: bool = False) -> None:
        self.directory = directory
        self.inventory: Any = None  # of the last finished command; see `retention`
        self.protects_old_run = False  # `overwrite` was given, and nothing is discarded yet
        self._settings = settings_to_json(settings)
        self._created_directories: list[Path] = []
        self._is_marked_unfinished = False
        self.was_unfinished = bool(directory and _is_unfinished(directory))
        if directory:
            check_ownership(directory, overwrite)
            self._created_directories = [
                path for path in (directory, *directory.parents) if not path.exists()
            ]
        with self.translate_io_errors():
            if directory:
                directory.mkdir(parents=True, exist_ok=True)
            self._database = self._connect()
            try:
                self._open_database(overwrite)
            except BaseException:
                self._database.close()
                raise

    def _connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(self.directory / JOURNAL if self.directory else "", timeout=0.2)
        database.text_factory = bytes  # a changed byte need not be valid UTF-8
        return database

    def _open_database(self, overwrite: bool) -> None:
        is_finished = bool(self.directory and (self.directory / "run.json").exists())
        try:
            self._database.executescript(_OPEN_SCRIPT)
            is_used = is_finished or self._has_results()
        except (sqlite3.Error, UnicodeDecodeError) as error:
            if not (self.directory and overwrite and _is_corruption_error(error)):
                raise
            self._database.close()
            (self.directory / JOURNAL).unlink()
            self._database = self._connect()
            self._database.executescript(_OPEN_SCRIPT)
            is_used = is_finished
        if not is_used:
            self._recreate_tables()
        elif overwrite:
            self.protects_old_run = True
        else:
            check_version(self.directory, self._read_value("format_version", verify=False))
            stored = settings_to_json(settings_from_json(self._read_value("settings")))
            if changes := "; ".join(_describe_differences(stored, self._settings)):
                raise FastsegError(
                    f"{self.directory} holds a run with other settings: {changes}."
                    f" {OVERWRITE_REMEDY}"
                )
            self.inventory = self._read_value("inventory")

    def _recreate_tables(self) -> None:
        with self._database:
            self._database.execute("BEGIN")
            for statement in _RECREATE_STATEMENTS:
                self._database.execute(statement)
            self._write_values(
                format_version=FORMAT_VERSION, settings=self._settings, inventory=None
            )

    def _has_results(self) -> bool:
        execute = self._database.execute
        has_table = execute("SELECT 1 FROM sqlite_master WHERE name = 'results'").fetchone()
        return bool(has_table and execute("SELECT 1 FROM results").fetchone())

    def _read_value(self, name: str, verify: bool = True) -> Any:
        row = self._database.execute("SELECT * FROM run WHERE name = ?", [name]).fetchone()
        if row and (not verify or _is_intact(row)):
            with suppress(ValueError, TypeError):
                return json.loads(row[1])
        raise _ChecksumError(f"its record of {name} was changed")

    def _write_values(self, **values: Any) -> None:
        for name, value in values.items():
            text = json.dumps(value).encode()
            row = name, text, _compute_checksum([name.encode(), text])
            self._database.execute("REPLACE INTO run VALUES (?, ?, ?)", row)

    def read_fingerprints(self) -> dict[bytes, tuple[bytes, bool]]:
        """Return the fingerprint of each intact entry, and whether the entry is reusable."""
        fingerprints, damaged_keys = {}, []
        with self.translate_io_errors():
            for row in () if self.protects_old_run else self._database.execute(_SELECT_ENTRIES):
                if _is_intact(row):
                    fingerprints[row[0]] = row[1], bool(row[2])
                else:
                    damaged_keys.append(row[0])
        if count := len(damaged_keys):
            _log.warning("%s has damaged entries (%d), which are unused.", JOURNAL, count)
        for key in damaged_keys:  # if it is a page, its pair is scored again
            fingerprints.pop(isinstance(key, bytes) and key[:-_PAGE_NUMBER_BYTES], None)
        return fingerprints

    def save(self, records: Iterable[JournalRecord]) -> None:
        if not (records := list(records)):
            return
        page_ranges = [
            (_get_page_key(x.key, 0), x.key + b"\xff" * _PAGE_NUMBER_BYTES) for x in records
        ]
        rows = ((*row, _compute_checksum(row)) for x in records for row in _iterate_rows(x))
        self.mark_unfinished()
        with self.translate_io_errors(), self._database:
            self._database.executemany("DELETE FROM results WHERE key BETWEEN ? AND ?", page_ranges)
            self._database.executemany("REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?)", rows)

    def load(self, key: bytes) -> tuple[list[float], PairScores]:
        """Return the sizes and the scores, whose pages can be read until this closes."""
        sizes, pair, page_counts = decode_record(*self._read_entry(key))

        def read_page(number: int) -> Any:
            text, numbers = self._read_entry(_get_page_key(key, number))
            return decode_record(text, numbers).pair if numbers else json.loads(text)

        if page_counts:
            spans = pairwise(accumulate(page_counts, initial=0))
            pair = replace(pair, pages=Pages(*(LazyList(read_page, range(*x)) for x in spans)))
        return sizes, pair

    def _read_entry(self, key: bytes) -> tuple[bytes, bytes]:
        with self.translate_io_errors():
            row = self._database.execute(f"{_SELECT_ENTRIES} WHERE key = ?", [key]).fetchone()
            if not _is_intact(row) or row[0] != key:
                raise _ChecksumError("an entry was changed")
        return row[3], row[4]

    def save_inventory(self, inventory: Any) -> None:
        if inventory != self.inventory:
            self.mark_unfinished()
            with self.translate_io_errors(), self._database:
                self._write_values(inventory=inventory)

    def mark_unfinished(self) -> None:
        """Mark the run as unfinished. Under `overwrite`, also discard the old results."""
        if self.directory and not self._is_marked_unfinished:
            with self.translate_io_errors():
                remove_derived_files(self.directory)
                if self.protects_old_run:
                    self._recreate_tables()
        self._is_marked_unfinished, self.protects_old_run = True, False

    @contextmanager
    def translate_io_errors(self) -> Iterator[None]:
        """Turn a failure to read or write the directory into a message with a remedy."""
        try:
            yield
        except (OSError, sqlite3.Error, UnicodeDecodeError) as error:
            if _is_corruption_error(error):
                message = f"has a damaged {JOURNAL} ({error}). {OVERWRITE_REMEDY}"
                raise FastsegError(f"{self.directory} {message}") from error
            if _get_error_code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
                message = (
                    "is in use by another run, or its file system does not support POSIX locks."
                    " Wait for that run to end, or choose another --out."
                )
                raise FastsegError(f"{self.directory} {message}") from error
            raise ExecutionError(
                f"{self.directory or 'TMPDIR'} cannot be written"
                f" ({getattr(error, 'strerror', None) or error})."
                " Check its free space and permissions, and that its file system supports POSIX"
                " locks; the same command then keeps what was saved."
            ) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Close, and remove the directory of a run that saved nothing."""
        with suppress(OSError, sqlite3.Error):
            paths = list(self.directory.iterdir()) if self.directory else []
            if all(path.name.startswith(JOURNAL) for path in paths) and not self._has_results():
                self._database.close()
                for path in paths:
                    path.unlink(missing_ok=True)
                for directory in self._created_directories:
                    directory.rmdir()
        self._database.close()


def _is_unfinished(directory: Path) -> bool:
    """Whether the previous command left no tables, or died and left its write-ahead log."""
    has_no_tables = (directory / JOURNAL).exists() and not (directory / "run.json").exists()
    return has_no_tables or (directory / f"{JOURNAL}-wal").exists()


def _get_error_code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_corruption_error(error: Exception) -> bool:
    if isinstance(error, UnicodeDecodeError):  # SQLite's message quotes the damaged schema
        return True
    # The statements are fixed, so SQLITE_ERROR means that a table or a column is gone.
    return _get_error_code(error) in (
        sqlite3.SQLITE_CORRUPT,
        sqlite3.SQLITE_NOTADB,
        sqlite3.SQLITE_ERROR,
    )


def _describe_differences(old: Any, new: Any, name: str = "") -> Iterator[str]:
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _describe_differences(old.get(key), new.get(key), f"{name} {key}".strip())
    elif name in ("labels", "label_overrides") and _format_setting(old) == _format_setting(new):
        old_label, new_label = next(
            pair for pair in zip(old, new, strict=False) if pair[0] != pair[1]
        )
        yield from _describe_differences(old_label, new_label, f"label {old_label['key']}'s")
    else:
        yield f"{name} was {_format_setting(old)} and is now {_format_setting(new)}"


def _format_setting(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(str(item["key"] if isinstance(item, dict) else item) for item in value)
    return "not set" if value in (None, "") else str(value)
