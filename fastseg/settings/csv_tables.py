"""Read delimited text tables: manifests, label tables and case metadata."""

import csv
import io
import os
from collections.abc import Iterable, Iterator, Sequence

from fastseg.errors import InputError
from fastseg.volumes.model import normalize_name

MAX_TEXT_BYTES = 256 << 20
CASE_COLUMNS = ("case", "case_id", "caseid", "case_name", "id", "identifier")
_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 50


class Row(dict[str, str]):
    """One row's cells by heading, and the number of the line on which the row ends."""

    line: int
    unnamed_cells: Sequence[str] = ()  # those under a blank heading


def read_text(path: str | os.PathLike[str]) -> str:
    """Read a UTF-8 text file of at most `MAX_TEXT_BYTES`, with or without a byte order mark."""
    name = os.fspath(path)
    try:
        if os.path.getsize(name) > MAX_TEXT_BYTES:
            cause = (
                f"the file is larger than the limit of {MAX_TEXT_BYTES >> 20} MB for a text file"
            )
            raise InputError(name, cause, "Check that this is the right file")
        with open(name, encoding="utf-8-sig") as file:
            return file.read()
    except UnicodeDecodeError:
        remedy = 'Save it as UTF-8 (in a spreadsheet, as "CSV UTF-8")'
        raise InputError(name, "the file is not UTF-8 text", remedy) from None
    except OSError as error:
        raise InputError(
            name, f"the file cannot be read ({error.strerror})", "Check the path"
        ) from None


def find_column(headings: Iterable[str], *names: str) -> str | None:
    """Return the heading that matches the earliest of `names`, in any letter case."""
    normalized = {normalize_name(heading): heading for heading in headings}
    return next(
        (normalized[name] for name in map(normalize_name, names) if name in normalized), None
    )


def read_csv_table(path: str | os.PathLike[str], keys: Sequence[str] = ()) -> list[Row]:
    """Read the rows of a CSV or TSV file, at least one. Cells are stripped strings.

    The header is the first row with one of the headings `keys`, or else the first of the rows
    with most cells. Titles above it, blank rows, comments and repeated headers are skipped.
    """
    name, text = os.fspath(path), read_text(path)
    header_line, header, delimiter = find_header(text, keys)
    headings = [heading for heading in header if heading]
    normalized = [normalize_name(heading) for heading in headings]
    for heading, key in zip(headings, normalized, strict=True):
        if normalized.count(key) > 1:
            raise InputError(name, f"two columns are called {heading!r}", "Rename one of them")
    rows = []
    for line, cells in read_records(name, text, delimiter):
        is_comment = cells[0].startswith("#") and not any(cells[1:])
        if line <= header_line or cells == header or is_comment:
            continue
        if any(cells[len(header) :]):
            cause = f"line {line} has more cells than the header on line {header_line}"
            raise InputError(name, cause, f"Put quotes around a cell that holds {delimiter!r}")
        cells += [""] * len(header)
        row = Row((key, cell) for key, cell in zip(header, cells, strict=False) if key)
        row.line = line
        row.unnamed_cells = [cell for key, cell in zip(header, cells, strict=False) if not key]
        rows.append(row)
    if not rows:
        raise InputError(name, "it has no rows below a header", "Check that the file is complete")
    return rows


def select_cell_pairs(
    path: str, rows: list[Row], key_column: str | None, value_column: str | None, header: str
) -> list[tuple[str, str]]:
    """Return each row's key and value. Raise if a column is None or a value is blank.

    `header` names the expected columns in the remedy.
    """
    if key_column is None or value_column is None:
        cause = f"its columns are {', '.join(rows[0])}"
        raise InputError(path, cause, f"It needs a header with {header}")
    for row in rows:
        if not row[value_column]:
            cause = f"line {row.line} has no {value_column} for {row[key_column]!r}"
            raise InputError(path, cause, "Fill it in, or remove the line")
    return [(row[key_column], row[value_column]) for row in rows]


def read_records(path: str, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """As `iterate_records`, but raise if `text`, the content of `path`, is not valid CSV."""
    try:
        yield from iterate_records(text, delimiter, strict=True)
    except csv.Error as error:
        raise InputError(path, f"the file is not valid CSV ({error})", "Check its quotes") from None


def find_header(text: str, keys: Sequence[str]) -> tuple[int, list[str], str]:
    """Return the header's line number and cells, and the delimiter."""
    leading_text = "\n".join(text[:100_000].split("\n")[:_MAX_TITLE_ROWS])
    normalized_keys = set(map(normalize_name, keys))

    def rank_candidate(candidate: tuple[int, list[str], str]) -> tuple[bool, int, int]:
        line, cells, _ = candidate
        has_key = not normalized_keys.isdisjoint(map(normalize_name, cells))
        cell_count = sum(map(bool, cells))
        return has_key, min(cell_count, 2) if has_key else cell_count, -line

    rows = (
        (*record, delimiter)
        for delimiter in _DELIMITERS
        for record in iterate_records(leading_text, delimiter)
    )
    return max(rows, key=rank_candidate, default=(0, [], ","))


def iterate_records(
    text: str, delimiter: str, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the stripped cells of each record that is not blank."""
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    for record in reader:
        cells = [cell.strip() for cell in record]
        if any(cells):
            yield reader.line_num, cells
