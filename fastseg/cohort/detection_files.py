"""A cohort's detections from files: tables of boxes, or instance volumes with confidences."""

import math
import re
from collections.abc import Hashable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastseg.cohort.detection import Detections, detect_boxes, detect_masks
from fastseg.cohort.discovery.pairing import Case, pair_files
from fastseg.cohort.discovery.sorting import get_natural_sort_key
from fastseg.cohort.execution.loop import map_cases
from fastseg.errors import FastsegError, InputError
from fastseg.metrics.boxes import to_boxes
from fastseg.parallel.resources import Resources
from fastseg.parallel.schedulers import ThreadScheduler
from fastseg.settings.csv_tables import CASE_COLUMNS, Row, find_column, read_csv_table, read_text
from fastseg.storage.tables import Problem
from fastseg.volumes.model import normalize_name
from fastseg.volumes.opening import split_extension

_HEADINGS = {
    "case": [name for name in CASE_COLUMNS if name != "id"],
    "id": ["id", "instance", "instance_id"],
    "confidence": ["confidence", "score", "probability"],
    "class": ["class", "category", "label"],
    "method": ["method"],
    "crowd": ["iscrowd", "is_crowd", "crowd"],
    **{f"{a}_min": [f"{a}_min", f"{a}min", f"min_{a}", f"{a}1"] for a in "xyz"},
    **{f"{a}_max": [f"{a}_max", f"{a}max", f"max_{a}", f"{a}2"] for a in "xyz"},
}


class CohortDetections(NamedTuple):
    methods: dict[str, list[Detections]]
    problems: list[Problem]
    rule: str = ""  # how files were paired


class _DetectionTable:
    """A table's rows by method and case. Without a column for the method, that is ""."""

    def __init__(self, path: str, required: Sequence[str]) -> None:
        self.path = path
        lines = read_text(path).strip().splitlines() if "confidence" in required else []
        # A header alone is the table of a method that detects nothing.
        rows = [] if len(lines) == 1 else read_csv_table(path, _HEADINGS["case"])
        headings = list(rows[0]) if rows else re.split(r'[,;\t|"]+', lines[0])
        self.columns = {
            key: heading
            for key, names in _HEADINGS.items()
            if (heading := find_column(headings, *names))
        }
        self.require_columns("case", *required)
        self.rows: dict[str, dict[str, list[Row]]] = {}
        for row in rows:
            crowd = row[self.columns["crowd"]] if "crowd" in self.columns else ""
            if not re.fullmatch(r"(0([.,]0+)?|false|no)?", crowd.lower()):
                cause = f"line {row.line} sets {self.columns['crowd']} to {crowd!r}"
                remedy = "Remove those rows, or use pycocotools"
                raise InputError(path, f"{cause}, and crowd regions are not supported", remedy)
            case = self.get_text(row, "case")
            self.rows.setdefault(self.get_text(row, "method"), {}).setdefault(case, []).append(row)

    def require_columns(self, *keys: str) -> None:
        for key in keys:
            if key not in self.columns:
                raise InputError(
                    self.path, f"it has no column {key!r}", f"It needs {', '.join(keys)}"
                )

    def get_text(self, row: Row, key: str) -> str:
        if key in self.columns and not row[self.columns[key]]:
            raise InputError(self.path, f"line {row.line} has no {key}", "Fill it in")
        return row[self.columns[key]] if key in self.columns else ""

    def parse_number(self, row: Row, key: str) -> float:
        text = self.get_text(row, key)
        try:
            # A comma is a decimal mark, except where it could as well mark thousands.
            is_ambiguous = re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text)
            value = math.nan if is_ambiguous else float(text.replace(",", "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value) or (key == "id" and value % 1):
            cause = f"line {row.line} has {text!r} as its {key}"
            raise InputError(self.path, cause, "Write a plain number, such as 12 or 0.5")
        return value

    def parse_class(self, row: Row) -> Hashable:
        """A class in the form in which it is matched; pandas writes the class 1 as 1.0."""
        return re.sub(r"^(\d+)\.0$", r"\1", normalize_name(self.get_text(row, "class"))) or None

    def match_cases(self, known_ids: Sequence[str], remedy: str) -> None:
        """Key the rows by `known_ids`. A name that is none of them matches by its stem."""
        known, ids_by_stem = set(known_ids), dict[str, list[str]]()
        for case in known_ids:
            for stem in {case, _strip_extension(case)}:
                ids_by_stem.setdefault(stem, []).append(case)
        for method, cases in self.rows.items():
            names: dict[str, str] = {}
            for name, rows in cases.items():
                matches = [name] if name in known else ids_by_stem.get(_strip_extension(name))
                cause = f"line {rows[0].line} has the case {name!r}, which"
                if not matches:
                    cause += f" the reference lacks (its first is {known_ids[0]!r})"
                    raise InputError(self.path, cause, remedy)
                if len(matches) > 1:
                    cause += f" matches both {matches[0]!r} and {matches[1]!r} of the reference"
                    raise InputError(self.path, cause, "Spell it as the reference does")
                if (other := names.setdefault(matches[0], name)) != name:
                    cause += f" matches the same case of the reference as {other!r}"
                    raise InputError(self.path, cause, "Give each case one name")
            self.rows[method] = {case: cases[name] for case, name in names.items()}


def _strip_extension(name: str) -> str:
    return (split_extension(name) or (name,))[0]


def read_boxes(reference: str, predictions: Sequence[str]) -> CohortDetections:
    """Tables with a row for each box. A row without corners lists a case that has no box."""
    reference_table = _DetectionTable(reference, ())
    axes = "xyz" if {"z_min", "z_max"} & reference_table.columns.keys() else "xy"
    corners = [f"{axis}_{end}" for end in ("min", "max") for axis in axes]
    reference_table.require_columns(*corners)
    if len(reference_table.rows) > 1:
        raise InputError(reference, "it lists several methods", "Give the reference's table first")
    (cases,) = reference_table.rows.values()
    ids = sorted(cases, key=lambda case: (get_natural_sort_key(_strip_extension(case)), case))
    for case in ids:
        if (stem := _strip_extension(case)) != case and stem in cases:
            cause = f"{stem!r} and {case!r} may be one case or two"
            raise InputError(reference, cause, "Write all names with their extensions, or none")
    references = [_parse_boxes(reference_table, cases[case], corners) for case in ids]
    stems = [Path(path).stem for path in predictions]
    methods: dict[str, list[Detections]] = {}
    for path, stem in zip(predictions, stems, strict=True):
        table = _DetectionTable(path, ["confidence", *corners])
        if {"z_min", "z_max"} & table.columns.keys():
            table.require_columns("z_min", "z_max")
            reference_table.require_columns("z_min", "z_max")
        table.match_cases(ids, "If that case has no object, give it a row with its name alone")
        for method, listed in (table.rows or {"": {}}).items():
            name = method or (stem if stems.count(stem) == 1 else path)
            if name in methods:
                raise FastsegError(f"Two methods are called {name!r}.")
            methods[name] = []
            for case, (boxes, classes, _) in zip(ids, references, strict=True):
                predicted_boxes, predicted_classes, rows = _parse_boxes(
                    table, listed.get(case, []), corners
                )
                confidences = np.array([table.parse_number(row, "confidence") for row in rows])
                methods[name].append(
                    detect_boxes(boxes, predicted_boxes, confidences, classes, predicted_classes)
                )
    return CohortDetections(methods, [])


def _parse_boxes(
    table: _DetectionTable, rows: list[Row], corners: list[str]
) -> tuple[np.ndarray, list[Hashable], list[Row]]:
    rows = [row for row in rows if any(row[table.columns[key]] for key in corners)]
    boxes = to_boxes(
        [[table.parse_number(row, key) for key in corners] for row in rows], table.path
    )
    return boxes, [table.parse_class(row) for row in rows], rows


def read_masks(
    reference: str, predictions: Sequence[str], confidences: str, classes: str | None, threads: int
) -> CohortDetections:
    """Paired instance volumes. A missing or unreadable prediction misses every reference."""
    cohort = pair_files(reference, predictions)
    prediction_table = _DetectionTable(confidences, ["id", "confidence"])
    reference_table = _DetectionTable(classes, ["id", "class"]) if classes else None
    if ("class" in prediction_table.columns) != bool(reference_table):
        raise FastsegError(
            f"Classes need both --reference-classes and a column 'class' in {confidences}."
        )
    for table in filter(None, (prediction_table, reference_table)):
        table.match_cases([case.id for case in cohort.cases], "Spell it as the files do")
    if len(cohort.methods) > 1:
        prediction_table.require_columns("method")

    results = map_cases(
        partial(_detect_case, prediction_table, reference_table),
        cohort.cases,
        ThreadScheduler(threads),
    )
    if table_errors := [result for result in results if isinstance(result, InputError)]:
        raise table_errors[0]
    problems = [
        *cohort.problems,
        *(problem for _, case_problems in results for problem in case_problems),
    ]
    methods = {
        m: [detections[m] for detections, _ in results if detections] for m in cohort.methods
    }
    if not any(methods.values()):
        raise InputError(*problems[-1][2:])
    return CohortDetections(methods, problems, cohort.rule)


def _detect_case(
    prediction_table: _DetectionTable,
    reference_table: _DetectionTable | None,
    case: Case,
    _: Resources,
) -> tuple[dict[str, Detections], list[Problem]]:
    detections, problems = {}, []
    reference_classes = None
    if reference_table:
        reference_classes = {
            i: reference_table.parse_class(row)
            for i, row in _index_instances(reference_table, "", case.id).items()
        }
    for method, prediction in case.predictions.items():
        rows = _index_instances(prediction_table, method, case.id)
        confidences = {
            i: prediction_table.parse_number(row, "confidence") for i, row in rows.items()
        }
        classes = {i: prediction_table.parse_class(row) for i, row in rows.items()}
        name = f"Case {case.id} of {method}"
        if prediction_table.rows and not prediction_table.rows.keys() & {method, ""}:
            # No error yet: a method that detects nothing has no row either.
            name = (
                f"{prediction_table.path} has no row for the method {method!r}, only for"
                f" {', '.join(prediction_table.rows)} (name each prediction as NAME=PATH). {name}"
            )
        tables = confidences, reference_classes, classes if reference_table else None, name
        try:
            detections[method] = detect_masks(case.reference, prediction, *tables)
        except InputError as error:
            problems.append(Problem(method, case.id, *error.args))
            try:
                detections[method] = detect_masks(case.reference, None, *tables)
            except InputError as reference_error:
                return {}, [Problem("", case.id, *reference_error.args)]
    return detections, problems


def _index_instances(table: _DetectionTable, method: str, case: str) -> dict[int, Row]:
    rows: dict[int, Row] = {}
    for row in (table.rows.get(method) or table.rows.get("", {})).get(case, []):
        first = rows.setdefault(int(table.parse_number(row, "id")), row)
        if first is not row:
            cause = f"lines {first.line} and {row.line} are about the same instance"
            raise InputError(table.path, cause, "Keep one of them")
    return rows
