"""Read label files as (name, ids) entries, which `labels.py` validates."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from fastseg.errors import FastsegError, InputError
from fastseg.settings.csv_tables import find_column, read_csv_table, read_text, select_cell_pairs
from fastseg.volumes.model import normalize_name

# A name, and its ids as they were written; None for a structure known by name alone.
Entry = tuple[str, Any]

ID_COLUMNS = (
    "index",
    "id",
    "label_id",
    "ids",
    "value",
    "label_value",
    "labelvalue",
    "key",
    "label",
)
NAME_COLUMNS = ("name", "label_name", "structure", "organ", "region", "class", "label")
# As ITK-SNAP, FreeSurfer, Slicer, Connectome Workbench and common data sets write it.
_BACKGROUND_NAMES = ("", "clearlabel", "unknown", "none", "unlabeled", "unlabelled", "bg", "???")
_SNAP_ROW = re.compile(r'(\d+)(?:\s+[\d.]+){6}\s+"(.*)"')
_FREESURFER_ROW = re.compile(r"(\d+)\s+(.+?)(?:(?:\s+\d+){3,5})?(?:\s+#.*)?")


def is_file_name(value: Any) -> bool:
    """Return whether an option's value looks like a path, even if no such file exists."""
    if not isinstance(value, str):
        return isinstance(value, os.PathLike)
    return os.path.isfile(value) or bool(re.fullmatch(r"[^=,]*(/[^=,]*|\.[A-Za-z]{2,5})", value))


def maps_ids_to_names(mapping: Mapping[Any, Any]) -> bool:
    """Return whether a mapping runs from id to name, and not from name to ids."""
    return all(str(key).strip().isdecimal() and isinstance(mapping[key], str) for key in mapping)


def convert_mapping_to_entries(mapping: Mapping[Any, Any]) -> list[Entry]:
    if maps_ids_to_names(mapping):
        return [(name, key) for key, name in mapping.items()]
    return [(str(name), ids) for name, ids in mapping.items()]


def declares_regions(labels: Any) -> bool:
    """Return whether `labels` is the dataset.json of an nnU-Net that has one sigmoid per region."""
    if not (is_file_name(labels) and os.fspath(labels).lower().endswith(".json")):
        return False
    return bool(read_json(os.path.expanduser(labels)).get("regions_class_order"))


def read_label_file(path: str | os.PathLike[str], background: int | None = 0) -> list[Entry]:
    """Read a label file, omitting a background entry with a conventional name."""
    return [
        (name, ids)
        for name, ids in _read_entries(path)
        if str(ids) != str(background) or normalize_name(name) not in _BACKGROUND_NAMES
    ]


def _read_entries(path: str | os.PathLike[str]) -> list[Entry]:
    from fastseg.volumes.opening import split_extension

    name = os.path.expanduser(path)
    if split_extension(os.path.basename(name.rstrip("/"))):
        return _read_volume_entries(name)
    text = read_text(name)
    if name.lower().endswith(".json") or text.lstrip().startswith("{"):
        return _read_json_entries(name)
    lines = [line for line in map(str.strip, text.splitlines()) if line and line[0] != "#"]
    if lines and _FREESURFER_ROW.fullmatch(lines[0]) and not name.lower().endswith(".csv"):
        return [_parse_color_table_row(name, line) for line in lines]
    return _read_csv_entries(name)


def read_json(name: str) -> dict[str, Any]:
    def build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values_by_key: dict[str, Any] = {}
        for key, value in pairs:
            if repr(values_by_key.setdefault(key, value)) != repr(value):
                raise InputError(name, f"the key {key!r} has two values", "Remove one of them")
        return values_by_key

    try:
        document = json.loads(read_text(name), object_pairs_hook=build_unique_dict)
    except FastsegError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(
            name, f"the file is not valid JSON ({error})", "Correct its syntax"
        ) from None
    if not isinstance(document, dict):
        raise InputError(
            name, "the top-level JSON value is not an object", 'Write it as {"KEY": VALUE, ...}'
        )
    return document


def _read_json_entries(name: str) -> list[Entry]:
    document = read_json(name)
    labels = document[key] if (key := find_column(document, "labels")) else document
    if not isinstance(labels, dict):
        remedy = 'Write them as {"liver": 1} or as {"1": "liver"}'
        raise InputError(name, "its labels are not a JSON object", remedy)
    return [
        (label, ids if ids is not None else "null")
        for label, ids in convert_mapping_to_entries(labels)
    ]


def _parse_color_table_row(name: str, line: str) -> Entry:
    row = _SNAP_ROW.fullmatch(line) or _FREESURFER_ROW.fullmatch(line)
    if not row:
        remedy = "Start each row with an id, and each comment with #"
        raise InputError(name, f"{line[:80]!r} is not a valid color table row", remedy)
    return row[2].strip('"'), row[1]


def _read_csv_entries(name: str) -> list[Entry]:
    rows = read_csv_table(name, ID_COLUMNS + NAME_COLUMNS)
    id_column = find_column(rows[0], *ID_COLUMNS)
    other_headings = [heading for heading in rows[0] if heading != id_column]
    name_column = find_column(other_headings, *NAME_COLUMNS)
    entries = select_cell_pairs(name, rows, name_column, id_column, "`index` and `name`")
    for heading in other_headings:
        if heading != name_column and find_column([heading], *ID_COLUMNS):
            cells = [row[heading] for row in rows]
            if all(map(str.isdecimal, cells)) and cells != [ids for _, ids in entries]:
                cause = f"the columns {id_column!r} and {heading!r} hold different ids"
                raise InputError(
                    name, cause, "Rename or remove the one that is not the voxel value"
                )
    return entries


def _read_volume_entries(name: str) -> list[Entry]:
    from fastseg.volumes.opening import open_input

    segmentation = open_input(name)
    entries: list[Entry] = []
    for layer in segmentation.layers:
        if layer.structure:
            entries.append((layer.structure, None))
        else:
            entries += [
                (label_name, None if segmentation.by_name else label_id)
                for label_id, label_name in layer.names.items()
            ]
    return entries
