"""The scores of a run as NumPy arrays, with the averaging rules applied once for all statistics."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fastseg.cohort.discovery.sorting import get_natural_sort_key
from fastseg.errors import FastsegError
from fastseg.metrics import averaging
from fastseg.metrics.table import find_metric
from fastseg.phrases import format_list
from fastseg.storage.tables import STATUSES, Results
from fastseg.volumes.model import normalize_name

ALL = "all"
_LABEL_NAMED_ALL = f"{ALL} (label)"
ABSENT, UNANNOTATED = STATUSES.index("absent"), STATUSES.index("unannotated")
FAILED = [STATUSES.index(status) for status in averaging.FAILED_STATUSES]
IMPLICIT = len(STATUSES)  # the status of a correctly empty label that has no row in scores.csv
_ROW_FIELDS = (
    *("method", "case", "label", "status", "in_reference", "excluded"),
    *("counts", "values", "capped"),
)


@dataclass(frozen=True)
class Rows:
    """The rows of scores.csv. `method`, `case` and `label` index the lists of those names."""

    methods: list[str]
    cases: list[str]
    labels: list[str]
    names: list[str]  # of the labels; empty where there is none
    metrics: list[str]
    in_cohort: np.ndarray  # for each label: whether it enters overall means, tests and rankings
    skips_empty_references: bool
    enumerable: bool  # whether every case and cohort label can be given a row
    failed: np.ndarray  # (methods, cases): the prediction is missing or invalid
    is_scored: np.ndarray  # (methods, cases): False for a case that a pair of raters lacks
    voxels: np.ndarray  # (methods, cases)
    voxel_mm3: np.ndarray  # (cases,)
    diagonal_mm: np.ndarray  # (cases,)
    statistics: pd.DataFrame  # statistics.csv
    case_table: pd.DataFrame  # cases.csv, whose text columns are metadata
    default_patient: str | None  # its column of resampling units, if frames were split
    empty_reference_metrics: list[str] | None  # in lower case
    method: np.ndarray
    case: np.ndarray
    label: np.ndarray
    status: np.ndarray  # indexes STATUSES, or is IMPLICIT
    in_reference: np.ndarray
    excluded: np.ndarray  # excluded from all statistics
    counts: np.ndarray  # (rows, [tp, fp, fn])
    values: np.ndarray  # (rows, metrics): the row's term in a mean; NaN if it has none
    capped: np.ndarray  # (rows, metrics): an infinite distance was replaced by the diagonal

    def select_rows(self, row_mask: np.ndarray) -> "Rows":
        return replace(self, **{name: getattr(self, name)[row_mask] for name in _ROW_FIELDS})

    def skips_empty_for(self, metric_name: str) -> bool:
        """Whether this metric leaves out the rows of a label that the reference lacks."""
        names = self.empty_reference_metrics
        return self.skips_empty_references or not (names is None or metric_name.lower() in names)

    def get_masks(self) -> averaging.RowMasks:
        absent = (self.status == ABSENT) | (self.status == IMPLICIT)
        failed = np.isin(self.status, FAILED)
        return averaging.RowMasks(self.excluded, absent, failed, self.in_reference)

    def get_label_titles(self) -> list[str]:
        """Return the display name of each label."""
        return [name or label for label, name in zip(self.labels, self.names, strict=True)]

    def index_labels(self) -> dict[str, int]:
        """Return each label's index by its normalized spelling in the stored tables."""
        indices = {normalize_name(label): index for index, label in enumerate(self.labels)}
        if (index := indices.get(normalize_name(_LABEL_NAMED_ALL))) is not None:
            indices.setdefault(ALL, index)
        return indices

    def find_method(self, name: str | None) -> int:
        return find_method(self.methods, name)

    def find_rows(self, method: int, case: int, label: int) -> np.ndarray:
        """Return the index of a row in an array, which is empty if there is no such row."""
        return np.flatnonzero((self.method == method) & (self.case == case) & (self.label == label))

    def compute_reference_sizes(self) -> tuple[np.ndarray, str]:
        """Return each row's reference volume and the unit: mL, or voxels without a spacing."""
        voxels = self.counts[:, 0] + self.counts[:, 2]
        if np.isnan(self.voxel_mm3).any():
            return voxels, "voxels"
        return voxels * self.voxel_mm3[self.case] / 1000, "mL"


def find_method(methods: list[str], name: str | None) -> int:
    """Return the index of the method `name`, which may be None if there is only one."""
    if name is None and len(methods) > 1:
        raise FastsegError(f"--method is required: this run has {format_list(methods, 30)}.")
    if name is not None and name not in methods:
        raise FastsegError(f"This run has no method {name!r}. It has {format_list(methods, 30)}.")
    return 0 if name is None else methods.index(name)


def find_substituted_distances(rows: Rows) -> np.ndarray:
    """Return a (rows, metrics) mask of the values that stand for an infinite distance."""
    statuses = [STATUSES.index(name) for name in ("missed", "spurious", "missing", "invalid")]
    is_distance = np.array([find_metric(name).is_distance for name in rows.metrics])
    has_empty_mask = np.isin(rows.status, statuses)[:, None]
    return rows.capped | (has_empty_mask & is_distance & (rows.values > 0))


def override_empty_reference(results: Results, empty_reference: str | None) -> Results:
    """Return `results` with another `empty_reference` setting; stored scores do not change."""
    if empty_reference is None:
        return results
    if empty_reference not in ("score", "skip"):
        raise FastsegError(f'empty_reference must be "score" or "skip", not {empty_reference!r}.')
    settings = dict(results.record["settings"])
    protocol = settings.get("protocol")
    if protocol and empty_reference != settings.get("empty_reference", "score"):
        settings["protocol"] = protocol.removesuffix(" (modified)") + " (modified)"
    settings["empty_reference"] = empty_reference
    return replace(results, record=results.record | {"settings": settings})


def read_rows(results: Results, metrics: str | Sequence[str] | None = None) -> Rows:
    """Return the rows of `results`, with each value converted to its term in a mean."""
    rows = read_stored_rows(results, results.scores, resolve_metric_names(results, metrics))
    return apply_averaging_rules(rows, results)


def apply_averaging_rules(rows: Rows, results: Results) -> Rows:
    settings = results.record["settings"]
    if results.record["format_version"] == 1 and not settings["labels"]:
        rows = _drop_rows_of_spurious_ids(rows)
    definitions = [find_metric(name) for name in rows.metrics]
    adds_absent = rows.enumerable and not rows.skips_empty_references
    if adds_absent and any(metric.scores_absent for metric in definitions):
        rows = _add_implicit_rows(rows)
    if rows.in_reference.all() and not rows.failed.any():
        return rows
    masks, series = rows.get_masks(), rows.method * len(rows.labels) + rows.label
    diagonal_mm = rows.diagonal_mm[rows.case]
    is_failed_implicit = (rows.status == IMPLICIT) & rows.failed[rows.method, rows.case]
    for index, metric in enumerate(definitions):
        if metric.scores_absent and metric.worst is not None:
            rows.values[is_failed_implicit, index] = metric.worst
        scores_absent = settings["absent"] == "perfect" or (adds_absent and metric.scores_absent)
        metric_masks = masks
        if rows.skips_empty_for(rows.metrics[index]):
            metric_masks = masks._replace(excluded=masks.excluded | ~masks.in_reference)
        rows.values[:, index] = averaging.compute_mean_terms(
            metric, rows.values[:, index], metric_masks, series, diagonal_mm, scores_absent
        )
    rows.capped[rows.excluded] = False
    return rows


def read_stored_rows(results: Results, scores: pd.DataFrame, metric_names: list[str]) -> Rows:
    """`scores` are all of the run's, or those of some labels."""
    settings, case_ids = results.record["settings"], results.cases["case"]
    first_rows = np.flatnonzero(~case_ids.duplicated().to_numpy())
    cases = case_ids.to_numpy()[first_rows].tolist()
    methods = list(results.record.get("methods") or results.cases["method"].unique())
    voxel_mm3, diagonal_mm = (
        results.cases[column].to_numpy(float)[first_rows] for column in ("voxel_mm3", "diagonal_mm")
    )
    voxels = np.zeros((len(methods), len(cases)))
    is_scored = np.zeros(voxels.shape, bool)
    pair_indices = _encode_column(results.cases["method"], methods), _encode_column(case_ids, cases)
    voxels[pair_indices] = results.cases["voxels"].to_numpy(float)
    is_scored[pair_indices] = True
    method, case = _encode_column(scores["method"], methods), _encode_column(scores["case"], cases)
    status = _encode_column(scores["status"], STATUSES)
    label, labels, names = _encode_labels(scores)
    counts = np.column_stack([scores[name].to_numpy(float) for name in ("tp", "fp", "fn")])
    values = np.column_stack([scores[name].to_numpy(float) for name in metric_names])
    capped = np.isinf(values) & np.array([find_metric(name).is_distance for name in metric_names])
    capped &= np.isfinite(diagonal_mm)[case, None]
    np.copyto(values, diagonal_mm[case, None], where=capped)

    is_failed, failed = np.isin(status, FAILED), np.zeros(voxels.shape, bool)
    failed[method[is_failed], case[is_failed]] = True
    in_reference = np.isin(status, [STATUSES.index("ok"), STATUSES.index("missed")])
    in_reference[is_failed] = counts[is_failed][:, [0, 2]].any(axis=1)
    in_cohort = np.bincount(label[in_reference], minlength=len(labels)) > 0
    in_cohort |= averaging.includes_listed_labels(settings["absent"], bool(settings["labels"]))
    structure_count = int(in_reference.sum()) // max(len(methods), 1)
    empty_reference = settings.get("empty_reference", "score")
    scored_names = settings.get("empty_reference_metrics")
    return Rows(
        *(methods, cases, labels, names, metric_names),
        in_cohort=in_cohort,
        skips_empty_references=empty_reference == "skip",
        enumerable=averaging.can_enumerate(len(cases) * int(in_cohort.sum()), structure_count),
        failed=failed,
        is_scored=is_scored,
        voxels=voxels,
        voxel_mm3=voxel_mm3,
        diagonal_mm=diagonal_mm,
        statistics=results.statistics,
        case_table=results.cases,
        default_patient="patient" if results.record.get("split_frames") else None,
        empty_reference_metrics=None if scored_names is None else [x.lower() for x in scored_names],
        method=method,
        case=case,
        label=label,
        status=status,
        in_reference=in_reference,
        excluded=averaging.select_excluded_rows(
            status == UNANNOTATED, in_reference, empty_reference
        ),
        counts=counts,
        values=values,
        capped=capped,
    )


def _drop_rows_of_spurious_ids(rows: Rows) -> Rows:
    """Drop the absent and failed rows that format 1 stores for another method's spurious id."""
    is_spurious_id = ~rows.in_cohort[rows.label]
    # A failure in a case without a reference structure may have no other row to show it.
    has_structures = np.isin(rows.case, rows.case[rows.in_reference])
    is_empty = (rows.status == ABSENT) | (np.isin(rows.status, FAILED) & has_structures)
    is_spurious_id &= np.isin(rows.label, rows.label[rows.status == STATUSES.index("spurious")])
    return rows.select_rows(~(is_spurious_id & is_empty))


def _add_implicit_rows(rows: Rows) -> Rows:
    """Add a row of NaN for each (method, case, cohort label) that has no stored row."""
    labels, column = np.flatnonzero(rows.in_cohort), np.cumsum(rows.in_cohort) - 1
    is_missing = rows.is_scored[:, :, None].repeat(len(labels), axis=2)
    stored = rows.in_cohort[rows.label]
    is_missing[rows.method[stored], rows.case[stored], column[rows.label[stored]]] = False
    method, case, index = np.nonzero(is_missing)
    added = {"method": method, "case": case, "label": labels[index]}
    for name in _ROW_FIELDS[3:]:
        stored = getattr(rows, name)
        fill_value = {"status": IMPLICIT, "values": np.nan}.get(name, 0)
        added[name] = np.full((len(case), *stored.shape[1:]), fill_value, stored.dtype)
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(rows, name), added[name]]) for name in _ROW_FIELDS
    }
    return replace(rows, **columns)


def resolve_metric_names(results: Results, metrics: str | Sequence[str] | None) -> list[str]:
    """Resolve `metrics` to column names of the run; all columns if it is empty."""
    if not metrics:
        return results.metrics
    columns = {name.lower(): name for name in results.metrics}
    requested_names = [
        name.strip() for name in (metrics.split(",") if isinstance(metrics, str) else metrics)
    ]
    for name in requested_names:
        if name.lower() not in columns:
            raise FastsegError(
                f"This run has no metric {name!r}. It has {', '.join(results.metrics)}."
            )
    return list(dict.fromkeys(columns[name.lower()] for name in requested_names))


def _encode_column(column: pd.Series, categories: Sequence[str]) -> np.ndarray:
    codes, unique_values = pd.factorize(np.asarray(column.array))
    indices = {text: index for index, text in enumerate(categories)}
    for text in unique_values:
        if text not in indices:
            raise FastsegError(
                f"scores.csv has the {column.name} {text!r}, which is not part of this run."
                " Run `fastseg score` again to regenerate the file."
            )
    return np.array([indices[text] for text in unique_values], int)[codes]


def _encode_labels(scores: pd.DataFrame) -> tuple[np.ndarray, list[str], list[str]]:
    """Return (each row's label index, labels, names), merging labels that normalize equally."""
    codes, unique_values = pd.factorize(np.asarray(scores["label"].array))
    first_spellings: dict[str, str] = {}
    normalize = str if unique_values.dtype.kind == "i" else normalize_name
    spellings = [
        first_spellings.setdefault(normalize(key), key) for key in map(str, unique_values.tolist())
    ]
    labels = list(first_spellings.values())
    # If the first case lists every label, its order is the requested one; otherwise sort.
    if scores["case"].iloc[: len(labels)].nunique() > 1 or len(labels) < len(unique_values):
        labels.sort(key=get_natural_sort_key)
    indices = {label: index for index, label in enumerate(labels)}
    label = np.array([indices[spelling] for spelling in spellings], int)[codes]
    names = np.full(len(labels), "", object)
    stored_names = np.asarray(scores["name"].array)
    named_rows = np.flatnonzero(stored_names != "")
    named_labels, first_rows = np.unique(label[named_rows], return_index=True)
    names[named_labels] = stored_names[named_rows[first_rows]]
    # Distinguish a structure named "all" from the overall row.
    labels = [_LABEL_NAMED_ALL if text == ALL else text for text in labels]
    return label, labels, [_LABEL_NAMED_ALL if name == ALL else name for name in names]
