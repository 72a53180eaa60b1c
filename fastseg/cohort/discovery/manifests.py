"""Read a manifest: a CSV file that lists each case's reference and predictions."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from typing import Any

from fastseg.cohort.discovery.file_index import CaseFileIndex, add_case, index_case_files
from fastseg.cohort.discovery.listing import (
    DirectoryCache,
    get_stem,
    is_pattern,
    is_store,
    is_volume,
    list_volumes,
    make_absolute,
)
from fastseg.errors import FastsegError, InputError
from fastseg.settings.csv_tables import CASE_COLUMNS, Row, find_column, read_csv_table
from fastseg.volumes.archives import has_member
from fastseg.volumes.locations import is_url
from fastseg.volumes.model import normalize_name
from fastseg.volumes.opening import split_extension

_REFERENCE_COLUMNS = ("reference", "reference_path", "ref", "gt", "ground_truth", "truth")
_PREDICTION_COLUMNS = ("prediction", "prediction_path", "pred")
_METHOD_COLUMNS = ("method", "model", "team")
_STRUCTURE_COLUMNS = ("label", "structure")
# A heading whose words are all of these, and not all generic, names a scan: `t2`, `ct_path`.
_SCAN_WORD = re.compile(
    r"(?:images?|img|scans?|cbct|cta?|mri?|mra|pet|suv|t[12](?:w|c|ce|n|f|gd)?|flair|adc|dwi|dce"
    r"|hbv|swi|pd|modality|channel)\d*"
)
_GENERIC_WORD = re.compile(r"path|file|filename|volume|raw|input|pre|post|\d+")
_PREDICTION_HEADING = re.compile(r"(?<![a-z])(?:pred(?:iction)?s?|baseline)(?![a-z])", re.I)

Entries = dict[str, set[tuple[str, str]]]  # (structure, path) pairs by case


def is_manifest(path: str) -> bool:
    return path.lower().endswith((".csv", ".tsv", ".txt")) and not is_pattern(path)


def is_data_frame(value: object) -> bool:
    return hasattr(value, "columns") and hasattr(value, "iloc")


def _convert_data_frame(frame: Any) -> list[Row]:
    """Return the rows as a CSV file would hold them. A named index becomes a column."""
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    rows = []
    for line, cells in enumerate(frame.astype(object).where(frame.notna(), "").to_numpy(), 2):
        if any(hasattr(cell, "shape") and cell.shape for cell in cells):
            raise FastsegError(
                "A DataFrame's cells must be paths. For arrays, pass mappings from case ids."
            )
        row = Row(zip(map(str, frame.columns), (str(cell).strip() for cell in cells), strict=True))
        row.line = line
        if any(row.values()):
            rows.append(row)
    if not rows:
        raise FastsegError("The DataFrame has no rows.")
    return rows


def read_manifest(manifest: Any) -> tuple[CaseFileIndex, dict[str, CaseFileIndex]]:
    """Return the file index of the references and of each method, from a path or a DataFrame."""
    if is_data_frame(manifest):
        manifest_path, directory, rows = "the DataFrame", os.getcwd(), _convert_data_frame(manifest)
    else:
        manifest_path = make_absolute(manifest)
        directory = os.path.dirname(manifest_path)
        rows = read_csv_table(manifest_path, _REFERENCE_COLUMNS)
    cache: DirectoryCache = {}
    reference = find_column(rows[0], *_REFERENCE_COLUMNS)
    if reference is None:
        remedy = "A manifest needs a header with `case`, `reference` and `prediction`"
        raise InputError(
            manifest_path, f"no reference column: the columns are {', '.join(rows[0])}", remedy
        )
    case, method, structure = (
        find_column(rows[0], *names)
        for names in (CASE_COLUMNS, _METHOD_COLUMNS, _STRUCTURE_COLUMNS)
    )
    columns = _find_prediction_columns(rows, directory, [reference, case])
    if not _is_method_column(rows, reference, method, columns):
        method = None
    column = find_column(rows[0], "structure")
    if not case and column and column not in columns and len({row[column] for row in rows}) > 1:
        cause = f"it has a column {column!r}, but none that groups the structures into cases"
        raise InputError(manifest_path, cause, "Add a `case` column")
    if structure in columns or not _is_structure_column(rows, case, structure):
        structure = None
    for column in rows[0]:
        if column not in columns and not any(row[column] for row in rows):
            logging.getLogger("fastseg").info(
                "%s: the column %r is empty, so unused.", manifest_path, column
            )
    references: Entries = defaultdict(set)
    predictions: dict[str, Entries] = {} if method else {name: defaultdict(set) for name in columns}
    reference_paths: dict[str, str] = {}
    for row in rows:
        _check_cells(manifest_path, row, [reference, *columns])
        case_id = unicodedata.normalize(
            "NFC", row[case] if case else get_stem(_normalize_separators(row[reference]))
        )
        for required_column in (case or reference, method):
            if required_column and not row[required_column]:
                raise InputError(
                    manifest_path,
                    f"line {row.line} has no {required_column}",
                    f"Fill in the column {required_column!r}",
                )
        path = os.path.normpath(os.path.join(directory, _normalize_separators(row[reference])))
        if not case and reference_paths.setdefault(case_id, path) != path:
            cause = f"several references have the case id {case_id!r}"
            raise InputError(manifest_path, cause, "Add a `case` column")
        label = row[structure] if structure else ""
        references[case_id] |= _resolve_cell(directory, row[reference], label, cache)
        for column in columns:
            entries = predictions.setdefault(row[method] if method else column, defaultdict(set))
            entries[case_id] |= _resolve_cell(directory, row[column], label, cache)
    for case_id, case_entries in references.items():
        if not case_entries:
            raise InputError(
                manifest_path, f"the case {case_id!r} has no reference", "Add one or remove the row"
            )
    indexes = {name: _build_file_index(manifest_path, cases) for name, cases in predictions.items()}
    return _build_file_index(manifest_path, references), indexes


def _check_cells(manifest_path: str, row: Row, path_columns: list[str]) -> None:
    if cell := next(filter(split_extension, row.unnamed_cells), None):
        cause = f"line {row.line} has the path {cell!r} in a column without a heading"
        raise InputError(manifest_path, cause, "Name the column, or remove it")
    for column in path_columns:
        if field := re.search(r"\{(case|method)\}", row[column]):
            cause = f"line {row.line} has {field[0]} in a path, which a manifest does not fill in"
            raise InputError(manifest_path, cause, "Write its value instead")


def _find_prediction_columns(
    rows: list[Row], directory: str, excluded_columns: list[str | None]
) -> list[str]:
    """Return the columns that contain paths of predictions; the others are metadata."""

    def is_volume_path(cell: str) -> bool:
        has_extension = split_extension(cell) or "{label}" in cell
        return bool(has_extension) or is_url(cell) or is_store(os.path.join(directory, cell))

    columns = [column for column in rows[0] if column not in excluded_columns]
    is_explicit = find_column(columns, *_PREDICTION_COLUMNS) is not None
    methods = []
    for column in columns:
        cells = [_normalize_separators(row[column]) for row in rows if row[column]]
        paths = [os.path.join(directory, cell) for cell in cells if "/" in cell]
        if find_column([column], *_PREDICTION_COLUMNS) or any(map(is_volume_path, cells)):
            is_method = not (is_explicit or _is_scan_heading(column))
        elif any(os.path.isdir(path) and is_volume(path) for path in paths):
            is_method = False  # a DICOM directory may be a scan
        else:
            if any(map(os.path.lexists, paths)):
                _warn_unscored_column(column, "Its paths are not those of supported volumes.")
            continue
        if is_method or _PREDICTION_HEADING.search(column):
            methods.append(column)
        else:
            _warn_unscored_column(column, f"If it is a method, name it {'prediction_' + column!r}.")
    return methods


def _warn_unscored_column(column: str, advice: str) -> None:
    logging.getLogger("fastseg").warning(
        "The manifest's column %r is not scored. %s", column, advice
    )


def _is_scan_heading(heading: str) -> bool:
    words = [w for w in re.findall(r"[^\W_]+", heading.lower()) if not _GENERIC_WORD.fullmatch(w)]
    return bool(words) and all(map(_SCAN_WORD.fullmatch, words))


def _is_method_column(
    rows: list[Row], reference: str, column: str | None, columns: list[str]
) -> bool:
    """Whether `column` names methods. A `model` with one value per case may be a scanner."""
    if column is None or column in columns:
        return False
    if len(columns) == 1 and (
        find_column(columns, *_PREDICTION_COLUMNS) or _varies_within_case(rows, reference, column)
    ):
        return True
    if normalize_name(column) == "method":
        logging.getLogger("fastseg").warning(
            "The manifest's column %r is ignored. To name the methods, it needs one column of"
            " predictions, called 'prediction'.",
            column,
        )
    return False


def _varies_within_case(rows: list[Row], case: str, column: str) -> bool:
    return len({(row[case], row[column]) for row in rows}) > len({row[case] for row in rows})


def _is_structure_column(rows: list[Row], case: str | None, column: str | None) -> bool:
    """Whether `column` names structures. A `label` with one value per case may be a diagnosis."""
    if case is None or column is None:
        return False
    return _varies_within_case(rows, case, column) or normalize_name(column) == "structure"


def _normalize_separators(cell: str) -> str:
    return cell.replace("\\", "/").rstrip("/")


def _resolve_cell(
    directory: str, cell: str, label: str, cache: DirectoryCache
) -> set[tuple[str, str]]:
    if not cell:
        return set()
    cell = os.path.expanduser(_normalize_separators(cell))
    path = make_absolute(cell if is_url(cell) else os.path.join(directory, cell))
    if "{label}" not in cell and "{slice}" not in cell:
        # macOS decomposes accents in file names, so try both normalization forms.
        spellings = (path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD")))
        return {(label, next(filter(os.path.lexists, spellings), path))}
    try:
        listing = list_volumes(path, cache=cache)
    except FastsegError:
        return {("", path)}
    if "{slice}" in cell and listing.matches:
        file_index = index_case_files(listing)[""]
        if file_index.errors:
            raise next(iter(file_index.errors.values()))
        stacks = (files.items() for files in file_index.files.values() if isinstance(files, dict))
        return {(label + key, file) for stack in stacks for key, file in stack}
    masks = {(match.fields["label"], match.path) for match in listing.matches}
    return masks or {("", path)}


def _build_file_index(manifest_path: str, entries: Entries) -> CaseFileIndex:
    file_index = CaseFileIndex(manifest_path)
    for case, case_entries in entries.items():
        missing_paths = sorted(
            path
            for _, path in case_entries
            if not (is_url(path) or os.path.lexists(path) or has_member(path))
        )
        if missing_paths:
            base = "its directory" if os.path.isabs(manifest_path) else "the working directory"
            remedy = f"Correct {manifest_path}; relative paths are relative to {base}"
            file_index.errors[case] = InputError(
                missing_paths[0], "there is no such file or directory", remedy
            )
        elif len({label for label, _ in case_entries}) < len(case_entries):
            paths = " and ".join(sorted({path for _, path in case_entries})[:2])
            remedy = "Keep one row, or distinguish the rows with a `method` or `label` column"
            file_index.errors[case] = InputError(
                manifest_path, f"the case is listed with {paths}", remedy
            )
        elif case_entries:
            add_case(file_index, case, case_entries)
    return file_index
