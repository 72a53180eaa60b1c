"""Format-independent tables of plain text; each renderer applies its own escaping."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from rich.cells import cell_len

from fastseg.redaction import escape_control_characters

Record = dict[Any, Any]  # a row of a summary, a comparison or a ranking


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    text_column_count: int = 1  # leading columns that are text; the others are numbers
    bold_cells: set[tuple[int, int]] = field(default_factory=set)  # (row, column) indices
    notes: list[str] = field(default_factory=list)
    is_wide: bool = False  # labels are columns; LaTeX scales it to the page instead of splitting it

    def compute_column_widths(self) -> list[int]:
        columns = zip(self.header, *self.rows, strict=True)
        return [
            max(cell_len(escape_control_characters(cell)) for cell in column) for column in columns
        ]

    def split_columns(self, width: int) -> Iterator[list[int]]:
        """Yield sets of column indices that fit `width`; each includes the text columns."""
        widths, columns = self.compute_column_widths(), list(range(self.text_column_count))
        for column in range(self.text_column_count, len(widths)):
            required_width = sum(widths[included] + 2 for included in columns) + widths[column]
            if required_width > width and len(columns) > self.text_column_count:
                yield columns
                columns = list(range(self.text_column_count))
            columns.append(column)
        yield columns


def get_label_title(row: Record) -> str:
    return row["name"] or str(row["label"])


def list_group_columns(columns: Iterable[str]) -> list[str]:
    """Return the subgroup column, which precedes `method`, in a list that is empty without one."""
    return list(takewhile(lambda name: name != "method", columns))


def format_group_suffix(columns: list[str], names: Iterable[str]) -> str:
    """Return the end of a subgroup table's title, such as ", site A"."""
    return "".join(f", {column} {name}" for column, name in zip(columns, names, strict=False))


def group_records(rows: Iterable[Record], *columns: str) -> dict[Any, list[Record]]:
    """Group `rows` by their values in `columns`, in order of first appearance."""
    groups: dict[Any, list[Record]] = {}
    for row in rows:
        groups.setdefault(tuple(row[column] for column in columns), []).append(row)
    return groups
