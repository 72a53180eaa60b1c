"""Tables that may exceed memory, as batches of rows in a temporary file."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from fastseg.spools import SpooledList

if TYPE_CHECKING:
    import pandas as pd

Table: TypeAlias = "pd.DataFrame | Sequence[pd.DataFrame]"
BATCH_ROW_COUNT = 1 << 15


class TableBuilder:
    """Collects DataFrames. A table of one short batch stays in memory."""

    def __init__(self, frames: Iterable[pd.DataFrame] = ()) -> None:
        self._batches: Any = []
        for frame in frames:
            self.append(frame)

    def append(self, frame: pd.DataFrame) -> None:
        if isinstance(self._batches, list):
            if len(frame) <= BATCH_ROW_COUNT and not any(map(len, self._batches)):
                self._batches = [frame]
                return
            if len(frame):
                self._batches = SpooledList(filter(len, self._batches))
        for start in range(0, len(frame), BATCH_ROW_COUNT):
            self._batches.append(frame.iloc[start : start + BATCH_ROW_COUNT])

    def get_table(self) -> Table:
        return self._batches[0] if isinstance(self._batches, list) else self._batches


class LazyTable:
    """An attribute that takes a `Table`, and reads its batches into one DataFrame on first use."""

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, _owner: type) -> pd.DataFrame:
        if instance is None:
            raise AttributeError(self._name)  # which tells `dataclass` that there is no default
        table = vars(instance)[self._name] = load_table(vars(instance)[self._name])
        return table

    def __set__(self, instance: Any, table: Table) -> None:
        vars(instance)[self._name] = table


def list_batches(table: Table) -> Sequence[pd.DataFrame]:
    return table if isinstance(table, Sequence) else [table]


def load_table(table: Table) -> pd.DataFrame:
    return concatenate_tables(table) if isinstance(table, Sequence) else table


def concatenate_tables(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate `tables`. A column that is text in any of them is text, blank where absent."""
    import pandas as pd

    tables = [table for table in tables if len(table)] or [tables[0]]
    text_columns = {name for table in tables for name in table if table[name].dtype.kind == "O"}

    def convert_to_text(table: pd.DataFrame) -> pd.DataFrame:
        columns = {
            str(name): pd.array(
                list(map(str, table.get(name, [""] * len(table)))), get_string_dtype()
            )
            for name in sorted(text_columns, key=str)
            if name not in table or table[name].dtype.kind != "O"
        }
        return table.assign(**columns) if columns else table

    return pd.concat(map(convert_to_text, tables), ignore_index=True)


def get_string_dtype() -> Any:
    """Return pandas' `str` dtype without Arrow, which rejects file names that are not UTF-8."""
    import pandas as pd

    return object if pd.__version__.startswith("2.2.") else pd.StringDtype("python", float("nan"))
