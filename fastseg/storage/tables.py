"""The run directory's tables: how they are written, and read back unchanged."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from fastseg.errors import FastsegError
from fastseg.redaction import redact_secrets
from fastseg.storage.batched_tables import (
    BATCH_ROW_COUNT,
    LazyTable,
    Table,
    get_string_dtype,
    list_batches,
)
from fastseg.storage.schema import FORMAT_VERSION, TABLE_NAMES, migrate_record
from fastseg.volumes.model import normalize_name, unify_separators

if TYPE_CHECKING:
    import pandas as pd

STATUSES = ("ok", "missed", "spurious", "absent", "missing", "invalid", "unannotated")
SCORE_COLUMNS = ("method", "case", "label", "name", "status", "tp", "fp", "fn")
LABEL_COLUMNS = {
    "scores": ["label"],
    "lesions": ["label"],
    "confusion": ["reference", "prediction"],
}

# Text that a spreadsheet would run. It gains one apostrophe; counting those that are there
# already is what makes the escape reversible.
_FORMULA = re.compile(r"['\s]*[=+\-@\t\r＝＋－＠]")


class Problem(NamedTuple):
    """A row of problems.csv. A field that does not apply is empty."""

    method: str
    case: str
    file: str
    cause: str
    remedy: str


def _make_empty_table() -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame()


@dataclass(eq=False)
class Results:
    """A run's results. Each table is the CSV file of its name, and `record` is run.json."""

    scores: LazyTable = LazyTable()
    cases: LazyTable = LazyTable()
    problems: LazyTable = LazyTable()
    lesions: LazyTable = LazyTable()
    confusion: LazyTable = LazyTable()
    record: dict[str, Any] = field(default_factory=dict)
    statistics: pd.DataFrame = field(default_factory=_make_empty_table)  # for pooled metrics
    # The arrays and images that were scored, by their cell in `cases`. They are not saved.
    in_memory_inputs: Any = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Also applied on reading, since format version 1 stored URLs with their credentials.
        self.redact_secrets()

    def redact_secrets(self) -> None:
        self.cases, self.problems = _redact_table(self.cases), _redact_table(self.problems)
        if "notes" in self.record:
            self.record["notes"] = list(map(redact_secrets, self.record["notes"]))

    @property
    def metrics(self) -> list[str]:
        return [name for name in self.get_batches("scores")[0].columns if name not in SCORE_COLUMNS]

    def get_batches(self, name: str) -> Sequence[pd.DataFrame]:
        """Return the table `name` without reading all of it into memory."""
        return list_batches(vars(self)[name])


def _redact_table(table: pd.DataFrame) -> pd.DataFrame:
    text_columns = ["reference", "prediction", "images", "file", "cause", "remedy"]
    for name in table.columns.intersection(text_columns):
        cells = table[name].tolist()
        redacted = list(map(redact_secrets, cells))
        if redacted != cells:
            table = table.assign(**{name: redacted}).astype({name: get_string_dtype()})
    return table


def write_results(results: Results, directory: str | os.PathLike[str]) -> None:
    """Write each file whole or not at all, and run.json last: it marks a finished run."""
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    columns, checksums = {}, {}
    for name in TABLE_NAMES:
        batches = results.get_batches(name)
        columns[name] = _list_dtype_names(batches)
        if name not in ("lesions", "statistics") or columns[name]:
            write_table(batches, directory / f"{name}.csv")
            checksums[f"{name}.csv"] = _compute_checksum(directory / f"{name}.csv")
    # CSV has no types, and a structure may be called "1": run.json says which columns are text.
    record = {"format_version": FORMAT_VERSION, **results.record, "columns": columns}
    record["checksums"] = checksums
    with open_atomic(directory / "run.json") as file:
        file.write(json.dumps(record, indent=2) + "\n")


def read_results(directory: str | os.PathLike[str]) -> Results:
    directory = Path(directory)
    record = _read_record(directory)
    columns, checksums = record.pop("columns"), record.pop("checksums")
    tables = {name: _read_table(directory / f"{name}.csv", columns[name]) for name in TABLE_NAMES}
    for name in TABLE_NAMES:
        path = directory / f"{name}.csv"
        if path.name in checksums and _compute_checksum(path) != checksums[path.name]:
            raise FastsegError(
                f"{path} was truncated or edited: its checksum differs from that in run.json."
                " Restore the file, or run the same `fastseg score` command to write it again."
            )
    if record["format_version"] == 1:
        _rename_colliding_labels(tables)
    return Results(**tables, record=record)


def _rename_colliding_labels(tables: dict[str, pd.DataFrame]) -> None:
    """In version 1, `CTV_n` and `CTVn` were two labels. The second becomes `CTVn (2)`."""
    spellings: dict[str, dict[str, int]] = {}
    new_names = {}
    for label in tables["scores"]["label"].unique():
        if isinstance(label, str):
            numbers = spellings.setdefault(normalize_name(label), {})
            if (number := numbers.setdefault(unify_separators(label), len(numbers) + 1)) > 1:
                new_names[label] = f"{label} ({number})"
    for name, columns in LABEL_COLUMNS.items() if new_names else ():
        for column in tables[name].columns.intersection(columns):
            tables[name][column] = tables[name][column].replace(new_names)


def _compute_checksum(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_table(table: Table, target: str | os.PathLike[str] | IO[str]) -> None:
    """Write CSV at full precision, with no text that a spreadsheet would take for a formula."""
    if isinstance(target, str | os.PathLike):
        with open_atomic(Path(target)) as file:
            return write_table(table, file)
    batches = list_batches(table)
    target.write(",".join(_format_cell(str(column)) for column in batches[0].columns) + "\n")
    # Twice as fast as `to_csv`, which also leaves a lone carriage return unquoted.
    for batch in batches:
        for start in range(0, len(batch), BATCH_ROW_COUNT):
            rows = batch.iloc[start : start + BATCH_ROW_COUNT]
            columns = [_format_column(column) for _, column in rows.items()]
            target.write("\n".join(map(",".join, zip(*columns, strict=True))) + "\n")
    return None


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[str]]:
    """Open a text file that replaces `path` once it is complete and synced."""
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with open(
            temporary_path, "w", encoding="utf-8", errors="surrogateescape", newline=""
        ) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _list_dtype_names(batches: Sequence[pd.DataFrame]) -> dict[str, str]:
    """A column of labels is text if it is so in any batch."""
    names: dict[str, str] = {}
    for batch in batches:
        names |= {x: _get_dtype_name(batch[x]) for x in batch.columns if names.get(x) != "str"}
    return names


def _get_dtype_name(column: pd.Series) -> str:
    return {"i": "int64", "u": "int64", "f": "float64", "b": "bool"}.get(column.dtype.kind, "str")


def _format_column(column: pd.Series) -> list[str]:
    codes, distinct = column.factorize()
    format_value: Callable[[Any], str] = (
        repr if _get_dtype_name(column) != "str" else lambda v: _format_cell(str(v))
    )
    formatted = [*map(format_value, distinct.tolist()), ""]  # a blank has the code -1
    return [formatted[code] for code in codes.tolist()]


def _format_cell(text: str) -> str:
    if _FORMULA.match(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",;\t\r\n]', text) else text


def _unescape_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def _read_record(directory: Path) -> dict[str, Any]:
    path = directory / "run.json"
    if not path.is_file():
        raise FastsegError(
            f"{directory} is not a finished run: it has no run.json."
            " Give the directory that `fastseg score --out` wrote, or run that command to its end."
        )
    try:
        record = json.loads(path.read_bytes())
        version = int(record["format_version"])
        if version <= FORMAT_VERSION:
            record = migrate_record(record)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise FastsegError(f"{path} is not the record of a finished run ({error!r}).") from error
    if version > FORMAT_VERSION:
        raise FastsegError(
            f"{directory} has format version {version}, and this fastseg reads up to"
            f" {FORMAT_VERSION}. Upgrade fastseg to open it."
        )
    return record


def _read_table(path: Path, dtypes: dict[str, Any]) -> pd.DataFrame:
    import pandas as pd

    if not dtypes:
        return pd.DataFrame()
    # Before pandas 3.1, which deprecates this option, the default parser loses the last bit.
    is_lossy = tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)
    options: dict[str, Any] = {"float_precision": "round_trip"} if is_lossy else {}
    try:
        table = pd.read_csv(
            path,
            usecols=list(dtypes),
            dtype={column: get_string_dtype() if k == "str" else k for column, k in dtypes.items()},
            keep_default_na=False,
            na_values={column: [""] for column, kind in dtypes.items() if kind == "float64"},
            encoding_errors="surrogateescape",
            **options,
        )
    except (OSError, ValueError) as error:
        raise FastsegError(
            f"{path} cannot be read ({error}). Run `fastseg score` again to rewrite it."
        ) from error
    for column in (column for column, kind in dtypes.items() if kind == "str"):
        escaped = {text: _unescape_cell(text) for text in table[column].unique() if text[:1] == "'"}
        if escaped:
            table[column] = pd.array(
                [escaped.get(t, t) for t in table[column].tolist()], get_string_dtype()
            )
    return table
