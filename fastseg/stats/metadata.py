"""The `--meta` table, joined to the cases of a run."""

import logging
import os
import unicodedata
from collections import Counter

import numpy as np
import pandas as pd

from fastseg.errors import FastsegError
from fastseg.phrases import format_list
from fastseg.settings.csv_tables import CASE_COLUMNS, read_csv_table
from fastseg.volumes.model import normalize_name
from fastseg.volumes.opening import split_extension

Meta = str | os.PathLike[str] | pd.DataFrame

_log = logging.getLogger("fastseg")


class Metadata:
    """A table with one row per case, joined to the run's cases by string comparison of ids."""

    def __init__(self, meta: Meta, cases: list[str]) -> None:
        self.cases = cases
        if isinstance(meta, pd.DataFrame):
            self.name = "The metadata"
            table = _move_index_to_columns(meta)
        else:
            self.name, table = os.fspath(meta), pd.DataFrame(read_csv_table(meta, CASE_COLUMNS))
        self.headers = [str(header) for header in table.columns]
        self.columns = {
            normalize_name(str(header)): [
                "" if pd.isna(cell) else cell.strip()
                for cell in column.astype(str).mask(column.isna())
            ]
            for header, column in table.items()
        }
        self.ids = self._find_ids()

    def has_column(self, name: str) -> bool:
        return normalize_name(name) in self.columns

    def get_column(self, name: str) -> np.ndarray:
        """Return each case's value in its most frequent spelling, or "" if it has none."""
        if not self.has_column(name):
            raise FastsegError(
                f"{self.name} has no column {name!r}. It has {format_list(self.headers, 30)}."
            )
        values: dict[str, str] = {}
        case_ids = set(self.cases)
        column = self.columns[normalize_name(name)]
        spellings: dict[str, str] = {}
        for value, _ in Counter(column).most_common():
            spellings.setdefault(_normalize_value(value), value)
        for case, raw_value in zip(self.ids, column, strict=True):
            value = spellings[_normalize_value(raw_value)]
            if case in case_ids and values.setdefault(case, value) != value:
                raise FastsegError(
                    f"{self.name} has two values of {name!r} for the case {case!r}:"
                    f" {values[case]!r} and {value!r}. Keep one row for each case."
                )
        return np.array([values.get(case, "") for case in self.cases], object)

    def _find_ids(self) -> list[str]:
        """Return the ids in `case` or `case_id`, or else in the column that matches most cases."""
        case_ids = set(self.cases)
        spellings = Counter(map(_normalize_value, case_ids))
        cases_by_key = {
            key: case for case in case_ids if spellings[key := _normalize_value(case)] == 1
        }

        def match_case(text: str) -> str:
            stem = (split_extension(text) or [text])[0]
            exact_matches = (name for name in (text, stem) if name in case_ids)
            return next(exact_matches, cases_by_key.get(_normalize_value(stem), text))

        id_columns = [name for name in map(normalize_name, CASE_COLUMNS) if name in self.columns]
        # `id` and `identifier` are ambiguous headers, so they only break ties.
        case_columns = [name for name in id_columns if name.startswith("case")]
        ids_by_column = {
            name: list(map(match_case, self.columns[name])) for name in case_columns[:1]
        }
        if "case" not in ids_by_column and not any(
            map(case_ids.intersection, ids_by_column.values())
        ):
            ids_by_column = {
                name: list(map(match_case, column)) for name, column in self.columns.items()
            }
        counts = {name: len(case_ids.intersection(ids)) for name, ids in ids_by_column.items()}
        candidates = [name for name in ids_by_column if counts[name] == max(counts.values())]
        candidates = [
            n for n in candidates if n in id_columns and not _is_row_number(self.columns[n])
        ] or candidates
        ids = ids_by_column[candidates[0]] if candidates else []
        if case_ids.intersection(ids) and any(ids_by_column[name] != ids for name in candidates):
            headers = [header for header in self.headers if normalize_name(header) in candidates]
            raise FastsegError(
                f"{self.name} has several columns that could hold the case ids:"
                f" {format_list(headers)}. Rename the correct one to `case`."
            )
        listed_ids = set(ids)
        if not case_ids & listed_ids:
            raise FastsegError(
                f"{self.name} matches none of this run's cases ({format_list(self.cases, 3)})."
                " It needs a column `case` with these ids, leading zeros included."
            )
        if missing_ids := [case for case in self.cases if case not in listed_ids]:
            _log.warning("%s has no row for these cases: %s.", self.name, format_list(missing_ids))
        if extra_ids := [case for case in dict.fromkeys(ids) if case and case not in case_ids]:
            _log.warning(
                "%s lists cases that are not in this run: %s.", self.name, format_list(extra_ids)
            )
        return ids


def _move_index_to_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """The index is dropped if it only numbers the rows, or repeats columns."""
    # pandas also turns a column of consecutive ids into a RangeIndex, but keeps its name.
    if isinstance(frame.index, pd.RangeIndex) and frame.index.name is None:
        return frame
    levels = [level for level, name in enumerate(frame.index.names) if name not in frame.columns]
    return frame.reset_index(levels) if levels else frame


def _is_row_number(column: list[str]) -> bool:
    return any(column == list(map(str, range(start, start + len(column)))) for start in (0, 1))


def _normalize_value(text: str) -> str:
    """Normalize Unicode, letter case, whitespace and trailing periods."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".") or text
