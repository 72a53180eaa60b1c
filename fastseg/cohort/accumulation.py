"""The cases that a `Scorer` has seen, each counted once, and the tables that they make."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastseg.cohort.discovery.pairing import Case, Cohort
from fastseg.cohort.discovery.sorting import get_natural_sort_key
from fastseg.engine.batch import BatchScores
from fastseg.errors import FastsegError
from fastseg.settings.model import Settings
from fastseg.storage.journal import Journal, encode_record
from fastseg.storage.records import CaseScores
from fastseg.storage.tables import Results

# The user's id, or else a random token of the batch with the case's index in it.
CaseKey = str | tuple[bytes, int]
CaseEntry = tuple[BatchScores, int]  # a batch, and the case's index in it

_SIZE_TOLERANCE = 1e-3  # relative; allows for a spacing that was rounded


class CaseStore:
    """One method's cases."""

    def __init__(self) -> None:
        self.entries: dict[CaseKey, CaseEntry] = {}

    def select_new_cases(
        self, case_ids: Sequence[CaseKey], entries: Sequence[CaseEntry]
    ) -> tuple[dict[CaseKey, CaseEntry], list[CaseKey]]:
        """Return the entries to add, and the ids that were repeated with another prediction."""
        added: dict[CaseKey, CaseEntry] = {}
        changed_ids = []
        for case_id, entry in zip(case_ids, entries, strict=True):
            if (first := self.entries.get(case_id) or added.get(case_id)) is None:
                added[case_id] = entry
            elif not _is_same_prediction(case_id, first, entry):
                changed_ids.append(case_id)
        return added, changed_ids

    def index_by_id(self) -> dict[str, CaseEntry]:
        """Return the entries by id. Cases without one take the lowest numbers that are free."""
        numbers = (text for text in map(str, itertools.count()) if text not in self.entries)
        return {
            key if isinstance(key, str) else next(numbers): entry
            for key, entry in self.entries.items()
        }

    def concatenate_rows(self, column: int) -> tuple[np.ndarray, ...] | None:
        """Return each row's label index, counts, value in `column` and diagonal in mm.

        Returns None if a prediction failed, since its rows depend on the other cases.
        """
        indices_by_batch: dict[int, tuple[BatchScores, list[int]]] = {}
        for batch, index in self.entries.values():
            indices_by_batch.setdefault(id(batch), (batch, []))[1].append(index)
        index_by_label: dict[int | str, int] = {}
        parts = []
        for batch, indices in indices_by_batch.values():
            rows = batch.rows
            if rows.failure:
                return None
            is_kept = np.bincount(indices, minlength=batch.case_count).astype(bool)
            labels = [index_by_label.setdefault(key, len(index_by_label)) for key in rows.labels]
            diagonals = np.full(len(labels), batch.diagonal_mm)
            columns = np.array(labels, int), rows.counts, rows.values[:, column], diagonals
            row_mask = is_kept.repeat(np.diff(batch.offsets))
            parts.append([cells[row_mask] for cells in columns])
        return tuple(map(np.concatenate, zip(*parts, strict=True)))


def _is_same_prediction(case_id: CaseKey, *entries: CaseEntry) -> bool:
    _require_same_reference(case_id, *entries)
    first, second = (batch.select_case(index) for batch, index in entries)
    return first.labels == second.labels and np.array_equal(first.counts, second.counts)


def _require_same_reference(case_id: CaseKey, *entries: CaseEntry) -> None:
    def get_reference_sizes(batch: BatchScores, index: int) -> dict[int | str, int]:
        scores = batch.select_case(index)
        rows = zip(scores.labels, scores.counts.tolist(), strict=True)
        return {label: tp + fn for label, (tp, _, fn) in rows if tp + fn}

    (first, _), (second, _) = entries
    is_same_order = first.storage_axes == second.storage_axes
    summarize = BatchScores.get_reference_checksums if is_same_order else get_reference_sizes
    # Each ratio is NaN if a spacing is unknown.
    ratios = first.voxel_mm3 / second.voxel_mm3, first.diagonal_mm / second.diagonal_mm
    if (
        first.rows.voxel_count != second.rows.voxel_count
        or summarize(*entries[0]) != summarize(*entries[1])
        or any(abs(ratio - 1) > _SIZE_TOLERANCE for ratio in ratios)
    ):
        raise FastsegError(
            f"The case id {case_id!r} was given to two different references or spacings. Give each"
            " scan, slice or patch its own entry in case_ids, or omit case_ids and pass every"
            " method's cases in the same order."
        )


def build_results(stores: Mapping[str, CaseStore], settings: Settings, journal: Journal) -> Results:
    """Save every method's cases to `journal`, and assemble them as a cohort's are."""
    from fastseg.cohort.execution.assembly import assemble_results

    entries = {method: store.index_by_id() for method, store in stores.items()}
    case_ids = sorted(set().union(*entries.values()), key=get_natural_sort_key)
    keys = [[repr((case_id, method)).encode() for method in stores] for case_id in case_ids]
    records = []
    for case_id, case_keys in zip(case_ids, keys, strict=True):
        previous = None
        for method, key in zip(stores, case_keys, strict=True):
            if case_id not in entries[method]:
                raise FastsegError(
                    f"The method {method!r} lacks the case {case_id!r}. The methods of one run"
                    " must have the same case_ids."
                )
            batch, index = entries[method][case_id]
            scores = batch.select_case(index)
            if previous:
                _require_same_reference(case_id, previous, (batch, index))
            previous = batch, index
            sizes = CaseScores(scores.voxel_count, batch.voxel_mm3, batch.diagonal_mm, {})
            records.append(encode_record(key, b"", False, sizes, scores))
    journal.save(records)
    no_files: Any = None
    cases = [Case(case_id, no_files, dict.fromkeys(stores, no_files)) for case_id in case_ids]
    cohort = Cohort(tuple(stores), cases, [], "in the order of each batch")
    return assemble_results(cohort, settings, {}, keys, journal)
