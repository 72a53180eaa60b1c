"""A cohort's tables, from its pairs' results. Nothing here depends on the order of finishing."""

from __future__ import annotations

import functools
import json
import platform
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, compress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastseg import __version__
from fastseg.cohort.discovery.pairing import Case, Cohort
from fastseg.cohort.execution.cohort_labels import CohortLabels
from fastseg.cohort.execution.confusion_totals import ConfusionTotals
from fastseg.errors import InputError
from fastseg.measurements.conventions import find_convention
from fastseg.metrics.table import find_metric
from fastseg.phrases import format_list
from fastseg.settings.model import Settings
from fastseg.storage.batched_tables import (
    BATCH_ROW_COUNT,
    Table,
    TableBuilder,
    get_string_dtype,
    load_table,
)
from fastseg.storage.journal import Journal
from fastseg.storage.records import Columns, ConfusionCell, PairScores
from fastseg.storage.schema import FORMAT_VERSION, settings_to_json
from fastseg.storage.tables import Problem, Results

if TYPE_CHECKING:
    import pandas as pd

Key = int | str
UnannotatedFinder = Callable[[Case, PairScores], list[int]]  # returns row indices
_LIBRARIES = ("numpy", "numba", "scipy", "pandas", "nibabel", "zarr", "dask")


class _Pair(NamedTuple):
    method: str
    case: Case
    sizes: list[float]
    rows: PairScores


def assemble_results(
    cohort: Cohort,
    settings: Settings,
    errors_by_case: Mapping[str, InputError],
    keys: Sequence[Sequence[bytes]],
    journal: Journal,
    find_unannotated: UnannotatedFinder | None = None,
) -> Results:
    """Build the tables. `keys` has one row per case and one column per method."""
    pairs: list[_Pair] = []
    totals: dict[str, ConfusionTotals] = {}
    tables, confusion, notes = _TableCollector(settings), TableBuilder(), list[str]()
    # One method at a time, so that no method's rows can depend on another's.
    for column, method in enumerate(cohort.methods):
        totals[method], stored_pairs = ConfusionTotals(), []
        for case, case_keys in zip(cohort.cases, keys, strict=True):
            if case.id not in errors_by_case:
                sizes, scores = journal.load(case_keys[column])
                totals[method].add_pair(scores)
                stored_pairs.append(_Pair(method, case, sizes, replace(scores, confusion=[])))
        labels = CohortLabels([pair.rows for pair in stored_pairs], settings)
        for pair in stored_pairs:
            tables.add_pair(pair, labels.complete_rows(pair.rows), find_unannotated)
        for cells in chain([[]], totals[method].iterate_batches(labels.spellings)):
            confusion.append(_build_confusion_table(method, cells))
        notes += _describe_unknown_labels(method, labels.list_unknown_labels())
        pairs += stored_pairs
    notes += [*_describe_unknown_ids(totals, settings), *_count_notes(pairs)]
    scores_table, lesions, statistics = tables.finish_tables()
    return Results(
        scores_table,
        _build_case_table(pairs),
        _build_problem_table(cohort, errors_by_case, pairs),
        lesions,
        confusion.get_table(),
        _build_run_record(cohort, settings, notes),
        load_table(statistics),
    )


class _TableCollector:
    """Builds the tables of scores, lesions and statistics, a batch of rows at a time."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._builders = settings, [TableBuilder() for _ in range(3)]
        self._pending: list[_Pair] = []
        self._pending_row_count = 0

    def add_pair(
        self, pair: _Pair, pages: Iterable[PairScores], find_unannotated: UnannotatedFinder | None
    ) -> None:
        unannotated: set[Key] = set()  # such a label has no lesions or statistics either
        for rows in pages:
            if find_unannotated:
                rows = rows.mask_unannotated_rows(find_unannotated(pair.case, rows))
            if rows.lesions or rows.statistics or pair.rows.pages.lesions:
                unannotated.update(compress(rows.labels, map("unannotated".__eq__, rows.status)))
                lesions, statistics = (
                    _drop_labels(table, unannotated) for table in (rows.lesions, rows.statistics)
                )
                rows = replace(rows, lesions=lesions, statistics=statistics)
            self._add_rows(pair._replace(rows=rows))
        for lesions in pair.rows.pages.lesions:
            no_rows = PairScores([], [], [], rows.counts[:0], rows.values[:0])
            rows = replace(no_rows, lesions=_drop_labels(lesions, unannotated))
            self._add_rows(pair._replace(rows=rows))

    def _add_rows(self, pair: _Pair) -> None:
        row_count = len(pair.rows.labels) + len(pair.rows.lesions.get("label", ()))
        if self._pending and self._pending_row_count + row_count > BATCH_ROW_COUNT:
            self._build_batches()
        self._pending.append(pair)
        self._pending_row_count += row_count

    def _build_batches(self) -> None:
        functions = _build_score_table, _build_lesion_table, _build_statistics_table
        for builder, build_table in zip(self._builders, functions, strict=True):
            builder.append(build_table(self._pending, self._settings))
        self._pending, self._pending_row_count = [], 0

    def finish_tables(self) -> list[Table]:
        self._build_batches()
        return [builder.get_table() for builder in self._builders]


def _drop_labels(table: Columns, labels: set[Key]) -> Columns:
    if not labels:
        return table
    is_kept = [label not in labels for label in table.get("label", ())]
    return {name: list(compress(cells, is_kept)) for name, cells in table.items()}


def _describe_unknown_labels(method: str, labels: list[Key]) -> Iterator[str]:
    if listed := format_list(labels):
        yield (
            f"{method} predicts labels that no reference holds ({listed}). Their rows are"
            " spurious, and enter no overall mean, test or ranking."
        )


def _make_text_column(cells: Iterable[Any]) -> Any:
    import pandas as pd

    return pd.array(list(cells), dtype=get_string_dtype())


def _make_label_column(labels: list[Key]) -> Any:
    if all(isinstance(key, int) for key in set(labels)):
        return np.array(labels, np.int64)
    return _make_text_column(map(str, labels))


def _make_key_columns(pairs: Sequence[_Pair], lengths: Any) -> dict[str, Any]:
    return {
        "method": _make_text_column(pair.method for pair in pairs).repeat(lengths),
        "case": _make_text_column(pair.case.id for pair in pairs).repeat(lengths),
    }


def _make_frame(columns: dict[str, Any]) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(columns)


def _build_score_table(pairs: Sequence[_Pair], settings: Settings) -> pd.DataFrame:
    rows = [pair.rows for pair in pairs]
    counts = np.concatenate([scores.counts for scores in rows])
    values = np.concatenate([scores.values for scores in rows])
    return _make_frame(
        _make_key_columns(pairs, [len(scores.labels) for scores in rows])
        | {
            "label": _make_label_column([key for scores in rows for key in scores.labels]),
            "name": _make_text_column(chain.from_iterable(scores.names for scores in rows)),
            "status": _make_text_column(chain.from_iterable(scores.status for scores in rows)),
            **dict(zip(("tp", "fp", "fn"), counts.T, strict=True)),
            **dict(zip(settings.metrics, values.T, strict=True)),
        }
    )


def _build_case_table(pairs: Sequence[_Pair]) -> pd.DataFrame:
    _, voxel_mm3, diagonal_mm = np.array([pair.sizes for pair in pairs], float).T
    return _make_frame(
        _make_key_columns(pairs, 1)
        | {
            "voxels": np.array([pair.rows.voxel_count for pair in pairs], np.int64),
            "voxel_mm3": voxel_mm3,
            "diagonal_mm": diagonal_mm,
            "reference": _make_text_column(json.dumps(pair.case.reference) for pair in pairs),
            "prediction": _make_text_column(
                json.dumps(pair.case.predictions[pair.method]) for pair in pairs
            ),
            "reference_checksum": _make_text_column(pair.rows.reference_checksum for pair in pairs),
        }
        | _make_images_column(pairs)
    )


def _make_images_column(pairs: Sequence[_Pair]) -> dict[str, Any]:
    if not any(pair.case.images for pair in pairs):
        return {}
    return {"images": _make_text_column(json.dumps(pair.case.images) for pair in pairs)}


def _build_problem_table(
    cohort: Cohort, errors_by_case: Mapping[str, InputError], pairs: Sequence[_Pair]
) -> pd.DataFrame:
    errors = [
        ("", case.id, errors_by_case[case.id]) for case in cohort.cases if case.id in errors_by_case
    ]
    errors += [(p.method, p.case.id, error) for p in pairs for error in p.rows.problems]
    problems = [Problem(method, case, e.file, e.cause, e.remedy) for method, case, e in errors]
    problems += cohort.problems
    return _make_frame(
        {
            name: _make_text_column(p[index] for p in problems)
            for index, name in enumerate(Problem._fields)
        }
    )


def _build_lesion_table(pairs: Sequence[_Pair], settings: Settings) -> pd.DataFrame:
    if not any(find_metric(name).is_lesion_wise for name in settings.metrics):
        return _make_frame({})
    tables = [pair.rows.lesions for pair in pairs]
    columns = _make_key_columns(pairs, [len(table.get("label", ())) for table in tables])
    for name in dict.fromkeys(chain(["label"], *tables)):
        cells = [cell for table in tables for cell in table.get(name, ())]
        if name == "label":
            columns[name] = _make_label_column(cells)
        else:
            columns[name] = (
                _make_text_column(cells) if cells and isinstance(cells[0], str) else np.array(cells)
            )
    return _make_frame(columns)


def _build_statistics_table(pairs: Sequence[_Pair], settings: Settings) -> pd.DataFrame:
    if not any(find_metric(name).pooled_function for name in settings.metrics):
        return _make_frame({})
    tables = [pair.rows.statistics for pair in pairs]
    labels, names, keys, values = (
        [cell for table in tables for cell in table.get(name, ())]
        for name in ("label", "statistic", "key", "value")
    )
    return _make_frame(
        _make_key_columns(pairs, [len(table.get("label", ())) for table in tables])
        | {"label": _make_label_column(labels), "statistic": _make_text_column(names)}
        | {"key": np.array(keys, float), "value": np.array(values, float)}
    )


def _build_confusion_table(method: str, cells: list[ConfusionCell]) -> pd.DataFrame:
    # For both sides at once, so that they have one type.
    labels = _make_label_column([key for cell in cells for key in cell[:2]])
    return _make_frame(
        {
            "method": _make_text_column([method]).repeat(len(cells)),
            "reference": labels[::2],
            "prediction": labels[1::2],
            "voxels": np.array([cell[2] for cell in cells], np.int64),
        }
    )


def _describe_unknown_ids(totals: dict[str, ConfusionTotals], settings: Settings) -> Iterator[str]:
    """Name the ids that suggest another numbering, such as older BraTS's 4 for today's 3."""
    if settings.labels is None:
        return
    known = [0, settings.background, settings.ignore]
    for label in settings.labels:
        known += [*label.ids, *(label.prediction_ids or ())]
    known_ids = np.concatenate(
        [[id for id in known if isinstance(id, int)], *(x.reference_ids for x in totals.values())]
    )
    for method, method_totals in totals.items():
        unknown_ids = np.setdiff1d(method_totals.prediction_ids, known_ids).tolist()
        if listed := format_list(unknown_ids):
            yield (
                f"{method} predicts ids that are in no reference and no label ({listed}). They"
                " count as background; if they stand for labels, give --prediction-labels."
            )


def _count_notes(pairs: Sequence[_Pair]) -> list[str]:
    notes = Counter(note for pair in pairs for note in dict.fromkeys(pair.rows.notes))
    return [
        f"{note.rstrip('.')} ({count} of {len(pairs)} pairs)." if len(pairs) > 1 else note
        for note, count in notes.items()
    ]


def _build_run_record(cohort: Cohort, settings: Settings, notes: list[str]) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "versions": dict(_get_versions()),
        "settings": settings_to_json(settings),
        "methods": list(cohort.methods),
        "pairing": cohort.rule,
        "definitions": _build_definitions(settings),
        "notes": notes,
    }


@functools.cache
def _get_versions() -> dict[str, str]:
    from importlib.metadata import version

    versions = {"fastseg": __version__, "python": platform.python_version()}
    return versions | {name: version(name) for name in _LIBRARIES}


def _build_definitions(settings: Settings) -> dict[str, Any]:
    metrics = {name: find_metric(name) for name in settings.metrics}
    description = find_convention(settings.convention).description
    infinite = settings.infinite_distance
    return {
        "convention": f"{settings.convention}: distances were measured {description}.",
        "metrics": {
            name: {"title": metric.title, "unit": metric.unit, "better": metric.better}
            for name, metric in metrics.items()
        },
        "absent": "A label that is in neither volume "
        + ("scores as perfect." if settings.absent == "perfect" else "has blank scores."),
        "infinite_distance": "A distance to an empty mask is "
        + (f"{infinite} mm." if infinite else "infinite; summaries take the scan's diagonal."),
    }
