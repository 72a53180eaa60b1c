"""The case metadata that path templates put into cases.csv."""

import numpy as np

from fastseg.errors import FastsegError
from fastseg.stats.rows import Rows
from fastseg.volumes.model import normalize_name

_INPUT_COLUMNS = ("method", "case", "reference", "prediction", "images", "reference_checksum")


def list_case_fields(rows: Rows) -> list[str]:
    return [
        str(name)
        for name, dtype in rows.case_table.dtypes.items()
        if dtype.kind == "O" and name not in _INPUT_COLUMNS
    ]


def read_case_field(rows: Rows, name: str) -> np.ndarray | None:
    """Return each case's value, or "" where no method has one; None if there is no such field."""
    columns = [key for key in list_case_fields(rows) if normalize_name(key) == normalize_name(name)]
    if not columns:
        return None
    values: dict[str, str] = {}
    for case, value in rows.case_table[["case", columns[0]]].fillna("").to_numpy().tolist():
        if value and values.setdefault(case, value) != value:
            raise FastsegError(
                f"The methods have different values of {name!r} for the case {case!r}:"
                f" {values[case]!r} and {value!r}. Pass one value for each case with --meta."
            )
    return np.array([values.get(case, "") for case in rows.cases], object)
