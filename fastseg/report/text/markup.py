"""Render tables as Markdown and LaTeX, escaping user-supplied text."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator

import numpy as np

from fastseg.redaction import escape_control_characters
from fastseg.report.text.model import Table

_LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    # Braces prevent ligatures, and parsing as an argument of a preceding line break or rule.
    **{character: "{" + character + "}" for character in "[]*("},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\textquotedbl{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "†": r"\dag{}",
    "–": "--",
    "—": "---",
    "“": "``",
    "”": "''",
    "‘": "`",
    "’": "'",
    "α": r"$\alpha$",
    "β": r"$\beta$",
    "γ": r"$\gamma$",
    "δ": r"$\delta$",
    "μ": r"$\mu$",
}
_NOT_IN_T1 = "ĦħĸĿŀŉŦŧſ"  # the Latin letters that pdflatex's fonts lack
_PORTRAIT, _LANDSCAPE = (95, 58), (140, 36)  # (characters per line, rows per page)
_MAX_WIDE_COLUMN_COUNT = 17  # per float; with more, scaling would make the text too small to read
_WIDE_ROWS_PER_PAGE = 24  # leaves room for rotated headings
# Shrinks its argument to the line width, but never enlarges it.
_SCALE_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"


def render_markdown(tables: list[Table]) -> str:
    return "\n".join(line for table in tables for line in _render_markdown_table(table))


def render_latex(tables: list[Table]) -> str:
    """Return a complete LaTeX document that needs only standard packages."""
    is_landscape = any(len(list(table.split_columns(_PORTRAIT[0]))) > 1 for table in tables)
    lines = [
        r"\documentclass{article}",
        r"\usepackage[T1]{fontenc}",
        rf"\usepackage[a4paper,margin=15mm{',landscape' * is_landscape}]{{geometry}}",
        r"\usepackage{booktabs}",
        *[r"\usepackage{graphicx}"] * any(table.is_wide for table in tables),
        r"\pagestyle{empty}",
        r"\begin{document}",
    ]
    # Use floats of at most one page, because a longtable needs a second pass to align.
    rows_per_page = _LANDSCAPE[1] if is_landscape else _PORTRAIT[1]
    if is_landscape and any(table.is_wide for table in tables):
        rows_per_page = _WIDE_ROWS_PER_PAGE
    floats = (
        _render_latex_table(table, range(len(table.rows))[start : start + rows_per_page], columns)
        for table in tables
        for columns in _split_latex_columns(table)
        for start in range(0, max(len(table.rows), 1), rows_per_page)
    )
    for count, float_lines in enumerate(floats, 1):
        lines += ["", *float_lines, *[r"\clearpage"] * (count % 12 == 0)]  # LaTeX queues few floats
    return "\n".join([*lines, "", r"\end{document}", ""])


def _split_latex_columns(table: Table) -> Iterable[list[int]]:
    if not table.is_wide:
        return table.split_columns(_LANDSCAPE[0])
    columns = np.arange(1, len(table.header))
    parts = np.array_split(columns, math.ceil(len(columns) / _MAX_WIDE_COLUMN_COUNT))
    return [[0, *part.tolist()] for part in parts]


def _render_markdown_table(table: Table) -> Iterator[str]:
    yield f"### {_escape_markdown(table.title)}\n"
    yield "| " + " | ".join(map(_escape_markdown, table.header)) + " |"
    number_column_count = len(table.header) - table.text_column_count
    yield "|" + ":--|" * table.text_column_count + "--:|" * number_column_count
    for row_index, row in enumerate(table.rows):
        cells = [
            *map(_escape_markdown, row[: table.text_column_count]),
            *(cell.replace("*", r"\*") for cell in row[table.text_column_count :]),
        ]
        formatted_cells = (
            f"**{c}**" if (row_index, i) in table.bold_cells else c for i, c in enumerate(cells)
        )
        yield "| " + " | ".join(formatted_cells) + " |"
    yield ""
    if table.notes:
        yield _escape_markdown(" ".join(table.notes)) + "\n"


def _escape_markdown(text: str) -> str:
    # An underscore inside a word is not markup, so it needs no escape.
    return re.sub(
        r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", escape_control_characters(text)
    )


def _render_latex_table(table: Table, rows: range, columns: list[int]) -> Iterator[str]:
    is_first_float = rows.start == 0 and columns == list(range(len(columns)))
    caption = (
        " ".join([f"{table.title}.", *table.notes])
        if is_first_float
        else f"{table.title}, continued."
    )
    yield r"\begin{table}[!htbp]"
    yield r"\centering\small"
    yield rf"\caption{{{_escape_latex(caption)}}}\smallskip"
    headings = [_escape_latex(table.header[column]) for column in columns]
    if table.is_wide:
        yield from (r"\setlength{\tabcolsep}{4pt}", _SCALE_TO_FIT)
        cell_width = max(len(cell) for row in table.rows for cell in row[1:])
        if len(columns) > 7 and any(len(table.header[c]) > cell_width + 1 for c in columns[1:]):
            headings[1:] = [rf"\rotatebox{{90}}{{{heading}}}" for heading in headings[1:]]
    number_alignment = "c" if table.is_wide else "r"
    alignments = ("l" if c < table.text_column_count else number_alignment for c in columns)
    yield rf"\begin{{tabular}}{{{''.join(alignments)}}}"
    yield r"\toprule"
    yield " & ".join(headings) + r" \\"
    yield r"\midrule"
    for row_index in rows:
        cells = []
        for column in columns:
            cell = _escape_latex(table.rows[row_index][column])
            if column >= table.text_column_count:
                cell = re.sub(r"-(?=\d)", "$-$", cell)
                cell = cell.replace("{*}", "$^{*}$").replace(r"\dag{}", r"$^{\dagger}$")
            cells.append(rf"\textbf{{{cell}}}" if (row_index, column) in table.bold_cells else cell)
        yield " & ".join(cells) + r" \\"
    yield from (r"\bottomrule", r"\end{tabular}" + "}" * table.is_wide, r"\end{table}")


def _escape_latex(text: str) -> str:
    text = escape_control_characters(unicodedata.normalize("NFC", text))
    return re.sub(r"([-,'])(?=\1)|.", _escape_latex_character, text)


def _escape_latex_character(match: re.Match[str]) -> str:
    character = match[0]
    if match[1]:
        return character + "{}"  # prevents a dash or quotation mark ligature
    if character in _LATEX_ESCAPES:
        return _LATEX_ESCAPES[character]
    if ord(character) < 0x180 and character not in _NOT_IN_T1:
        return character
    return f"{{[}}U+{ord(character):04X}{{]}}"
