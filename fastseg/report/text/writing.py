"""Write an `Output` in one of the formats, to standard output or to a file."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import click
import pandas as pd

from fastseg.errors import FastsegError
from fastseg.redaction import escape_control_characters
from fastseg.report.text import exports, markup, terminal
from fastseg.report.text.outputs import Output
from fastseg.storage.journal import JOURNAL
from fastseg.storage.schema import TABLE_NAMES
from fastseg.storage.tables import write_table

_FORMATS_BY_SUFFIX = {
    ".txt": "table",
    ".md": "markdown",
    ".tex": "latex",
    ".csv": "csv",
    ".json": "json",
    ".xlsx": "xlsx",
}
_DATA_FORMATS = ("csv", "json", "xlsx")
_RUN_FILE_NAMES = {"run.json", JOURNAL} | {
    f"{name}.csv" for name in (*TABLE_NAMES, "summary", "tolerances", "staple")
}


@dataclass(frozen=True)
class Destination:
    format: str
    path: Path | None  # None: standard output

    @contextmanager
    def open_text(self) -> Iterator[IO[str]]:
        if self.path is None:
            yield sys.stdout
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with open(self.path, "w", encoding="utf-8", errors="surrogateescape", newline="") as file:
            yield file


def resolve_destination(
    output_format: str | None, out: str | os.PathLike[str] | None, options: Mapping[str, Any]
) -> Destination:
    """Validate `--format` and `--out`, also against the command's other `options`."""
    path = None if out is None else Path(out).expanduser()
    if output_format is None and path is not None:
        if path.suffix.lower() not in _FORMATS_BY_SUFFIX:
            raise FastsegError(
                f"--out must end in one of {', '.join(_FORMATS_BY_SUFFIX)}, got {str(out)!r}."
                " For another name, also give --format."
            )
        output_format = _FORMATS_BY_SUFFIX[path.suffix.lower()]
    if (output_format := output_format or "table") not in _FORMATS_BY_SUFFIX.values():
        choices = ", ".join(_FORMATS_BY_SUFFIX.values())
        raise FastsegError(f"--format must be one of {choices}, got {output_format!r}.")
    if output_format == "xlsx" and path is None:
        raise FastsegError("The format xlsx requires --out, the path of the workbook.")
    is_rounded = options.get("percent") or options.get("decimals") is not None
    if is_rounded and output_format in _DATA_FORMATS and options.get("layout") != "wide":
        raise FastsegError(
            f"The format {output_format} holds unrounded values, so --percent and --decimals"
            " require --layout wide."
        )
    if path is not None and path.exists():
        target, meta = path.resolve(), options.get("meta")
        is_meta = (
            isinstance(meta, str | os.PathLike) and Path(meta).expanduser().resolve() == target
        )
        if is_meta or (target.name in _RUN_FILE_NAMES and target.with_name("run.json").exists()):
            owner = "the metadata table" if is_meta else "a file of a run directory"
            raise FastsegError(f"--out would overwrite {owner}: {out}. Choose another path.")
    return Destination(output_format, path)


def write_output(output: Output, destination: Destination) -> None:
    """Write `output`. For CSV and JSON, the caveats go to standard error."""
    if destination.format == "xlsx" and destination.path:
        sheets = {output.name: output.frame} | output.build_extra_sheets()
        if output.caveats:
            sheets["notes"] = pd.DataFrame({"note": output.caveats})
        workbook = exports.render_workbook(sheets, output.bold_cells)
        destination.path.parent.mkdir(parents=True, exist_ok=True)
        destination.path.write_bytes(workbook)
    elif destination.format in _DATA_FORMATS:
        with destination.open_text() as file:
            if destination.format == "csv":
                write_table(output.frame, file)
            else:
                file.writelines(exports.iterate_json(output.frame))
        for caveat in output.caveats:
            click.echo(escape_control_characters(caveat), err=True)
    else:
        tables = output.build_tables()
        for table in tables:  # one table may be copied without the others
            table.notes += [caveat for caveat in output.caveats if caveat not in table.notes]
        with destination.open_text() as file:
            if destination.format == "table":
                terminal.print_tables(tables, file)
            elif destination.format == "latex":
                file.write(markup.render_latex(tables))
            else:
                file.write(markup.render_markdown(tables))
