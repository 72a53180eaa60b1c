"""Write DataFrames as JSON and as an Excel workbook, at full precision."""

import io
import json
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import pandas as pd

from fastseg.errors import FastsegError

_MAX_SHEET_SHAPE = (1_048_575, 16_384)  # Excel's limits, less the header row
_BATCH_ROW_COUNT = 50_000


def iterate_json(frame: pd.DataFrame) -> Iterator[str]:
    """Yield the parts of a JSON array with one object per row.

    A blank is null. JSON has no infinity, so it is the string "Infinity" or "-Infinity".
    `DataFrame.to_json` would round the numbers, and write an infinity as null.
    """
    keys = (json.dumps(str(name)).replace("%", "%%") for name in frame.columns)
    template = "{" + ", ".join(f"{key}: %s" for key in keys) + "}"
    yield "["
    for start in range(0, len(frame), _BATCH_ROW_COUNT):
        batch = frame.iloc[start : start + _BATCH_ROW_COUNT]
        columns = [_encode_column(column) for _, column in batch.items()]
        yield ",\n" if start else "\n"
        yield ",\n".join(map(template.__mod__, zip(*columns, strict=True)))
    yield "\n]\n"


def _encode_column(column: pd.Series) -> list[str]:
    codes, unique_values = column.factorize()
    encode = _encode_float if column.dtype.kind == "f" else json.dumps
    encoded = [*map(encode, unique_values.tolist()), "null"]  # a blank has the code -1
    return [encoded[code] for code in codes.tolist()]


def _encode_float(value: Any) -> str:
    return repr(value) if math.isfinite(value) else f'"{json.dumps(value)}"'


def render_workbook(
    sheets: Mapping[str, pd.DataFrame], bold_cells: Collection[tuple[int, int]] = ()
) -> bytes:
    """Return an xlsx file. `bold_cells` holds (row, column) indices of the first sheet."""
    import xlsxwriter

    for frame in sheets.values():
        if len(frame) > _MAX_SHEET_SHAPE[0] or frame.shape[1] > _MAX_SHEET_SHAPE[1]:
            raise FastsegError(
                f"The table has {len(frame):,} rows and {frame.shape[1]:,} columns, but a worksheet"
                " holds at most {:,} and {:,}. Use the format csv.".format(*_MAX_SHEET_SHAPE)
            )
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"in_memory": True}) as workbook:
        bold = workbook.add_format({"bold": True})
        for name, frame in sheets.items():
            sheet = workbook.add_worksheet(name)
            sheet.freeze_panes(1, 0)
            for column, (heading, cells) in enumerate(frame.items()):
                _write_text(sheet, 0, column, str(heading), bold)
                for row, (value, is_blank) in enumerate(zip(cells, cells.isna(), strict=True)):
                    style = bold if (row, column) in bold_cells else None
                    if isinstance(value, str) or not (is_blank or math.isfinite(value)):
                        _write_text(sheet, row + 1, column, str(value), style)
                    elif not is_blank:
                        sheet.write(row + 1, column, value, style)
            sheet.autofit()
            bold_cells = ()
    return buffer.getvalue()


def _write_text(sheet: Any, row: int, column: int, text: str, style: Any) -> None:
    """Write a string cell, which a spreadsheet never evaluates or converts."""
    text = text.encode(errors="backslashreplace").decode()  # a file name may not be UTF-8
    if text.startswith("<r>") and text.endswith("</r>"):
        # XlsxWriter would copy such a string into the XML unescaped, as rich text markup.
        sheet.write_rich_string(row, column, text[0], text[1], text[2:])
    elif text:
        sheet.write_string(row, column, text, style)
