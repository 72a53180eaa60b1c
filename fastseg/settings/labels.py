"""Parse the options `labels`, `prediction_labels` and `tolerances`."""

import contextlib
import numbers
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from fastseg.errors import FastsegError
from fastseg.settings import label_files
from fastseg.settings.csv_tables import find_column, read_csv_table, select_cell_pairs
from fastseg.settings.label_files import Entry, is_file_name
from fastseg.settings.model import Label
from fastseg.settings.options import is_sequence
from fastseg.volumes.model import normalize_name

MAX_ID = 2**32
MAX_LABEL_COUNT = 1_000_000
_ID_RANGE = re.compile(r"\s*(\d{1,20})(?:[.,]0{1,2})?\s*(?:[-–]\s*(\d{1,20})\s*)?")
# Thousands separators, a list or a range. "1.1" is an ordinary name.
_SEPARATED_DIGITS = re.compile(r"\d+([.,'’]\d{3}|[-–,;\s]+\d+)+([.,]0+)?")

Labels = tuple[Label, ...]


def parse_labels(labels: Any, background: int | None = 0) -> tuple[Labels | None, int | None]:
    """Return the labels to score, and the id of the label named `ignore`.

    `labels` is None, text such as "1,2,5-9" or "WT=1+2+3,ET=3", a file, a sequence of ids, names
    or `Label`s, or a mapping from id to name or from name to ids.
    """
    if labels is None:
        return None, None
    if not is_file_name(labels):
        return _build_labels(_parse_entries(labels), background)
    entries = label_files.read_label_file(labels, background)
    try:
        return _build_labels(entries, background)
    except FastsegError as error:
        raise FastsegError(f"{os.fspath(labels)}: {error}") from None


def parse_ids(value: Any, label_name: str = "") -> tuple[int, ...]:
    """Parse the ids in 3, "3", "5-9", "1+2+3", or a sequence of these."""
    if isinstance(value, str):
        parts = [value] if _ID_RANGE.fullmatch(value) else value.split("+")
    else:
        parts = list(value) if is_sequence(value) else [value]
    ids: dict[int, None] = {}
    for part in parts:
        match = _ID_RANGE.fullmatch(str(part.item() if hasattr(part, "item") else part))
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if not first <= last <= MAX_ID:
            context = label_name and f" (for {label_name!r})"
            raise FastsegError(
                f"{str(part)[:80]!r}{context} is not a label id. Ids are"
                f" integers from 0 to {MAX_ID}; write a range as 5-9 and a union as NAME=1+2."
            )
        _check_label_count(len(ids) + last - first)
        ids.update(dict.fromkeys(range(first, last + 1)))
    return tuple(ids)


def apply_prediction_ids(
    labels: Labels | None, specification: Any, background: int | None
) -> Labels:
    """Return `labels` with the ids that the prediction uses for them.

    A label file or a mapping from id to name is the prediction's whole table, matched by name.
    Otherwise `specification` lists the exceptions, as LABEL=IDS. They also apply within regions.
    """
    from_file = is_file_name(specification)
    entries = (
        label_files.read_label_file(specification, background)
        if from_file
        else _parse_entries(specification)
    )
    table: dict[str, tuple[int, ...]] = {}
    original_names = {}
    for entry in entries:
        if isinstance(entry, Label) or not entry[0] or entry[1] is None:
            raise FastsegError("--prediction-labels must be LABEL=ID pairs or a label file.")
        name, ids = normalize_name(entry[0]), parse_ids(entry[1], entry[0])
        if ids != (background,) and name != "ignore":
            table[name] = table.get(name, ()) + ids
            original_names[name] = entry[0]
    labels = labels or _build_labels(_parse_entries(list(original_names.values())))[0]
    is_complete_table = from_file or (
        isinstance(specification, Mapping) and label_files.maps_ids_to_names(specification)
    )
    is_complete_table = is_complete_table and not all(map(str.isdecimal, table))
    direct_ids = [_find_label_value(table, label) for label in labels]
    prediction_ids_by_id = {
        int(name): ids for name, ids in table.items() if name.isdecimal() and not is_complete_table
    }
    for label, ids in zip(labels, direct_ids, strict=True):
        if len(label.ids) == 1 and (ids or is_complete_table):
            prediction_ids_by_id[label.ids[0]] = ids or ()
    if not is_complete_table:
        members = {str(member) for label in labels for member in label.ids}
        _check_label_names("--prediction-labels", table.keys() - members, labels)
    elif not any(direct_ids):
        raise FastsegError(
            "The prediction's label table shares no name with the labels. Give --labels a table"
            " with the same names, or write LABEL=ID."
        )
    reassigned_ids = {member for ids in prediction_ids_by_id.values() for member in ids}
    return tuple(
        replace(
            label,
            prediction_ids=ids
            or _translate_ids(label, prediction_ids_by_id, reassigned_ids, is_complete_table),
        )
        for label, ids in zip(labels, direct_ids, strict=True)
    )


def apply_tolerances(labels: Labels | None, specification: Any) -> Labels:
    """Return `labels` with NSD tolerances from one number, "LABEL=MM,...", a mapping or a file.

    Without `labels`, the result has one label for each tolerance.
    """
    if isinstance(specification, numbers.Real) or (
        isinstance(specification, str) and _is_number(specification)
    ):
        if labels is None:
            raise FastsegError(
                f"For one tolerance for all labels, ask for the metric nsd@{specification}."
            )
        return tuple(
            replace(label, tolerance=_parse_tolerance(label.key, specification)) for label in labels
        )
    pairs = [  # a spreadsheet may write the id 1 as 1.0
        (re.sub(r"^(\d+)[.,]0{1,2}$", r"\1", name), value)
        for name, value in _read_tolerance_pairs(specification)
    ]
    table: dict[str, float] = {}
    label_names = {normalize_name(label.name) for label in labels or ()}
    for name, value in pairs:
        if _SEPARATED_DIGITS.fullmatch(name.strip()) and normalize_name(name) not in label_names:
            raise FastsegError(
                f"--tolerances has the label {name!r}, which is not one id. Write each id"
                " separately, without a thousands separator."
            )
        tolerance = _parse_tolerance(name, value)
        if table.setdefault(normalize_name(name), tolerance) != tolerance:
            raise FastsegError(f"The label {name!r} has two tolerances.")
    labels = labels or _build_labels(_parse_entries([name for name, _ in pairs]))[0]
    if not is_file_name(specification):
        _check_label_names("--tolerances", table, labels)
    return tuple(
        label
        if (value := _find_label_value(table, label)) is None
        else replace(label, tolerance=value)
        for label in labels
    )


def _parse_entries(labels: Any) -> list[Entry | Label]:
    if isinstance(labels, Mapping):
        return [*label_files.convert_mapping_to_entries(labels)]
    if isinstance(labels, str):
        return [_parse_entry(item) for item in _split_items(labels)]
    if isinstance(labels, range):
        _check_label_count(len(labels))
    return [
        item if isinstance(item, Label) else _parse_entry(item)
        for item in (labels if is_sequence(labels) else [labels])
    ]


def _split_items(text: str) -> list[str]:
    separators = r"[,;\s]" if re.fullmatch(r"[\d\s,;]*", text) else "[,;]"
    return [item.strip() for item in re.split(separators, text) if item.strip()]


def _parse_entry(item: Any) -> Entry:
    if is_sequence(item):
        item = "+".join(map(str, parse_ids(item)))
    if not isinstance(item, str):
        return "", item
    name, equals, ids = item.rpartition("=")
    if re.search(r"=\s*\d[-+\d]*\s", name):
        raise FastsegError(f"{item[:80]!r} holds several NAME=ID pairs. Separate them with commas.")
    if equals:
        return name, ids
    if re.fullmatch(r"[-–+.:\d\s]*", item):
        return item.replace(" ", "") if "+" in item else "", item
    return item, None


def _build_labels(
    entries: Iterable[Entry | Label], background: int | None = None
) -> tuple[Labels, int | None]:
    labels: list[Label] = []
    ignore, has_regions = None, False
    for entry in entries:
        if isinstance(entry, Label):
            labels.append(entry)
            continue
        name = unicodedata.normalize("NFC", entry[0]).strip()
        ids = () if entry[1] is None else parse_ids(entry[1], name)
        if normalize_name(name) == "ignore" and ids:
            if len(ignored_ids := {ignore, *ids} - {None}) > 1:
                raise FastsegError(f"The label 'ignore' must have one id, got {len(ignored_ids)}.")
            ignore = ids[0]
        elif background in ids:
            if len(ids) > 1 or normalize_name(name) != "background":
                raise FastsegError(
                    f"The label {name or background!r} includes {background}, the background id."
                    " To score it, give --background with another id or none; otherwise remove it"
                    " or name it 'background'."
                )
        elif not name:
            labels += [Label(member, "", (member,)) for member in ids]
        elif entry[1] is not None and not ids:
            raise FastsegError(f"The region {name!r} needs at least one id.")
        else:
            is_region = len(ids) > 1 or is_sequence(entry[1])
            has_regions |= is_region
            labels.append(Label(name if is_region or not ids else ids[0], name, ids))
        _check_label_count(len(labels))
    if has_regions:  # as in nnU-Net, one region makes a region of every named label
        labels = [
            replace(label, key=label.name or label.key, scalar_id=isinstance(label.key, int))
            for label in labels
        ]
    return _deduplicate_labels(labels), ignore


def _deduplicate_labels(labels: list[Label]) -> Labels:
    labels_by_key: dict[str, Label] = {}
    for label in labels:
        first = labels_by_key.setdefault(normalize_name(str(label.key)), label)
        if first != label:
            meanings = (
                f"{duplicate.name!r} with ids {list(duplicate.ids)}" for duplicate in (first, label)
            )
            raise FastsegError(f"The label {label.key} is given twice: {' and '.join(meanings)}.")
    if "all" in labels_by_key:
        raise FastsegError("Summaries use the label 'all' for the average. Choose another name.")
    if not labels_by_key:
        raise FastsegError("No labels are given other than the background.")
    return tuple(labels_by_key.values())


def _translate_ids(
    label: Label,
    prediction_ids_by_id: dict[int, tuple[int, ...]],
    reassigned_ids: set[int],
    is_complete_table: bool,
) -> tuple[int, ...] | None:
    """Derive a label's prediction ids from those of its member ids."""
    unlisted = [member for member in label.ids if member not in prediction_ids_by_id]
    if unlisted and (is_complete_table or not reassigned_ids.isdisjoint(unlisted)):
        raise FastsegError(
            f"The prediction's ids for the label {label.key} are unknown: its own ids may mean"
            " something else there. Add it to --prediction-labels."
        )
    if len(unlisted) == len(label.ids) and not is_complete_table:
        return label.prediction_ids
    return tuple(
        dict.fromkeys(
            prediction_id
            for reference_id in label.ids
            for prediction_id in prediction_ids_by_id.get(reference_id, (reference_id,))
        )
    )


def _read_tolerance_pairs(specification: Any) -> list[tuple[str, Any]]:
    if is_file_name(specification):
        name = os.path.expanduser(specification)
        if name.lower().endswith(".json"):
            return list(label_files.read_json(name).items())
        headings = ("tolerance", "tolerance_mm", "mm")
        rows = read_csv_table(name, headings)
        key = find_column(rows[0], "label", *label_files.NAME_COLUMNS, *label_files.ID_COLUMNS)
        column = find_column(rows[0], *headings)
        pairs = select_cell_pairs(name, rows, key, column, "`label` and `tolerance`")
        return [(label, tolerance.replace(",", ".")) for label, tolerance in pairs]
    if isinstance(specification, Mapping):
        return [(str(name), value) for name, value in specification.items()]
    items = (
        list(map(str, specification))
        if is_sequence(specification)
        else _split_items(str(specification))
    )
    if not all("=" in item for item in items):
        raise FastsegError(
            f"--tolerances must be LABEL=MM pairs, such as 1=1.5,2=3, got {specification!r}."
        )
    return [item.rpartition("=")[::2] for item in items]


def _parse_tolerance(label: int | str, value: Any) -> float:
    if not _is_number(value) or not 0 <= float(value) < float("inf"):
        raise FastsegError(f"The tolerance of {label!r} is {value!r}, not a distance in mm.")
    return float(value)


def _find_label_value(table: Mapping[str, Any], label: Label) -> Any:
    return table.get(normalize_name(label.name), table.get(normalize_name(str(label.key))))


def _check_label_names(option: str, names: Iterable[str], labels: Labels) -> None:
    label_names = {
        normalize_name(str(name)) for label in labels for name in (label.key, label.name)
    }
    if unknown := set(names) - label_names:
        label_list = ", ".join(label.name or str(label.key) for label in labels[:20])
        raise FastsegError(
            f"{option} names {min(unknown)!r}, which is not among the labels: {label_list}."
        )


def _check_label_count(count: int) -> None:
    if count > MAX_LABEL_COUNT:
        raise FastsegError(
            f"At most {MAX_LABEL_COUNT:,} labels can be listed. List none to score all."
        )


def _is_number(value: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        float(value)
        return not isinstance(value, bool)
    return False
