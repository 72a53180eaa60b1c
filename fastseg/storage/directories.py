"""What an output directory holds, and whether a run may write to it."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastseg.errors import FastsegError
from fastseg.storage.schema import FORMAT_VERSION, TABLE_NAMES
from fastseg.volumes.locations import is_url

JOURNAL = "fastseg.journal"
OVERWRITE_REMEDY = "Choose another --out, or add --overwrite to discard that run."
# run.json marks a finished run, so it is removed first.
_DERIVED_FILES = ("run.json", "summary.csv", *(f"{n}.csv" for n in TABLE_NAMES), "report.html")


def parse_output_directory(out: str | os.PathLike[str], flag: str = "--out") -> Path:
    """Return `out` with `~` expanded. Raise if it is empty or a URL."""
    if not (text := os.fspath(out)) or is_url(text):
        raise FastsegError(f"{flag} must be a directory on a file system, got {text!r}.")
    return Path(out).expanduser()


def check_ownership(directory: Path, overwrite: bool) -> None:
    """Refuse a directory that is neither new, empty nor a run that can be resumed."""
    if not directory.exists():
        return
    if not directory.is_dir():
        raise FastsegError(f"--out must be a new or empty directory, but {directory} is a file.")
    names = sorted(path.name for path in directory.iterdir() if not path.name.startswith("."))
    version = None
    with suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads((directory / "run.json").read_bytes())
        version = record["format_version"] if "fastseg" in record["versions"] else None
    if version is not None and not overwrite:
        check_version(directory, version)
        if JOURNAL not in names:
            raise FastsegError(f"{directory} holds a run without its {JOURNAL}. {OVERWRITE_REMEDY}")
    if version is None and JOURNAL not in names and names:
        raise FastsegError(
            f"--out {directory} holds files that are not fastseg's, such as {names[0]}."
            " Name a new or empty directory."
        )


def check_version(directory: Path | None, version: Any) -> None:
    if version != FORMAT_VERSION:
        raise FastsegError(
            f"{directory} has format version {version}, and this fastseg writes {FORMAT_VERSION},"
            f" whose scoring rules differ, so its results cannot be reused. {OVERWRITE_REMEDY}"
        )


def holds_only_output(path: str, output_directory: str | os.PathLike[str] | None) -> bool:
    """Whether `path` is a run directory, or holds nothing but run directories.

    `output_directory` counts as one even before a run has written to it.
    """
    with suppress(OSError):
        names = [name for name in os.listdir(path) if not name.startswith(".")]
        if JOURNAL in names or {"run.json", "scores.csv"} <= set(names):
            return True
        if not names and output_directory:
            output = os.path.realpath(os.path.expanduser(output_directory))
            return Path(output).is_relative_to(os.path.realpath(path))
        children = (os.path.join(path, name) for name in names)
        return bool(names) and all(
            not os.path.islink(child) and holds_only_output(child, output_directory)
            for child in children
        )
    return False


def remove_derived_files(directory: Path) -> None:
    """Remove the tables and the report, so that they cannot pass for a later command's."""
    for name in _DERIVED_FILES:
        (directory / name).unlink(missing_ok=True)
