"""The rows of a pair that only the whole cohort's references can determine."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, compress, pairwise
from typing import NamedTuple

import numpy as np

from fastseg.cohort.discovery.sorting import get_natural_sort_key
from fastseg.engine.scores import get_empty_label_values
from fastseg.metrics import averaging
from fastseg.settings.model import Settings
from fastseg.storage.records import PairScores
from fastseg.volumes.model import normalize_name

Key = int | str
_PLACEHOLDER_LABEL = 1  # shows a failure where no reference holds any label


class _Span(NamedTuple):
    """The labels that belong on one page of rows. The last page also has all but the ids."""

    first_id: Key | None  # None for the first page
    next_id: Key | None  # None for the last page


class _LabelSet:
    """Ordered labels. Unlisted ids, which may be millions, are an array and come first."""

    def __init__(self, ids: np.ndarray, others: list[Key]) -> None:
        self.ids, self.others = ids, others
        self.select_labels = functools.lru_cache(1)(self._select_labels)

    def __len__(self) -> int:
        return len(self.ids) + len(self.others)

    def _select_labels(self, span: _Span) -> list[Key]:
        start, stop = (None if id is None else self.ids.searchsorted(id) for id in span)
        return self.ids[start:stop].tolist() + (self.others if stop is None else [])


class CohortLabels:
    """The labels of the references, from one method's rows. Keys are normalized unless noted."""

    def __init__(self, pairs: Sequence[PairScores], settings: Settings) -> None:
        self._settings = settings
        self._normalize_name = functools.cache(normalize_name)
        self._get_values = functools.cache(functools.partial(get_empty_label_values, settings))
        reference_ids, spurious_ids, spurious_names = [], [], set[Key]()
        counts_by_name, label_names = Counter[Key](), dict[tuple[Key, str], None]()
        for rows in chain.from_iterable(pair.iterate_row_pages() for pair in pairs):
            ids, names = _separate_ids(_get_reference_labels(rows))
            reference_ids.append(ids)
            counts_by_name.update(names)
            ids, names = _separate_ids(compress(rows.labels, map("spurious".__eq__, rows.status)))
            spurious_ids.append(ids)
            spurious_names.update(self._normalize_keys(names))
            named = zip(rows.labels, rows.names, strict=True)
            label_names |= dict.fromkeys(x for x in named if x[1] or isinstance(x[0], str))
        annotated = dict.fromkeys(chain.from_iterable(pair.annotated or () for pair in pairs))
        listed = [label.key for label in settings.labels or ()]
        self._first_spelling: dict[str, str] = {}
        self.spellings = {
            key: self._first_spelling.setdefault(self._normalize_name(key), key)
            for key in chain(listed, counts_by_name, annotated, (key for key, _ in label_names))
            if isinstance(key, str)
        }
        self._names: dict[Key, str] = {}
        for key, name in sorted(label_names, key=lambda row: row[0] not in counts_by_name):
            self._names.setdefault(self._normalize_keys([key])[0], name or str(key))
        ids, id_counts = np.unique(np.concatenate(reference_ids), return_counts=True)
        name_counts = Counter(self._normalize_keys(counts_by_name.elements()))
        ordered = self._normalize_keys(listed) or self._sort_names(pairs)
        self._order = {key: index for index, key in enumerate(ordered)}
        self._cohort_labels = self._order_labels(ids, name_counts)
        self._unknown_labels = self._order_labels(
            np.setdiff1d(np.concatenate(spurious_ids), ids), spurious_names - name_counts.keys()
        )
        if averaging.includes_listed_labels(settings.absent, bool(listed)):
            self._cohort_labels = _LabelSet(ids[:0], ordered)
            self._unknown_labels = _LabelSet(ids[:0], [])
        annotated_ids, annotated_names = _separate_ids(self._normalize_keys(annotated))
        self._structures = _LabelSet(
            np.union1d(ids, annotated_ids) if annotated else ids,
            list({*name_counts, *annotated_names}),
        )
        counts = [*id_counts.tolist(), *name_counts.values()]
        self._instance_ids = averaging.has_instance_ids(counts, settings.absent)
        self._enumerable = averaging.can_enumerate(
            len(pairs) * len(self._structures), max(sum(counts), len(annotated))
        )

    def _normalize_keys(self, keys: Iterable[Key]) -> list[Key]:
        return [self._normalize_name(key) if isinstance(key, str) else key for key in keys]

    def _sort_names(self, pairs: Sequence[PairScores]) -> list[Key]:
        """Sort the names, except stored regions, which every pair lists in their stored order."""
        first = pairs[0].labels
        if all(isinstance(key, str) for key in first) and all(
            pair.annotated is None and pair.labels == first for pair in pairs
        ):
            return list(self._first_spelling)
        names = sorted(self._first_spelling, key=get_natural_sort_key)
        return [*names]

    def _order_labels(self, ids: np.ndarray, names: Iterable[Key]) -> _LabelSet:
        if self._settings.labels:
            ids, names = ids[:0], [*ids.tolist(), *names]
        return _LabelSet(ids, sorted(names, key=self._order.__getitem__))

    def list_unknown_labels(self) -> list[Key]:
        """Return the original spellings of the predicted labels that no reference holds."""
        return self._restore_spellings(self._unknown_labels.select_labels(_Span(None, None)))

    def _restore_spellings(self, keys: Iterable[Key]) -> list[Key]:
        return [self._first_spelling[key] if isinstance(key, str) else key for key in keys]

    def complete_rows(self, pair: PairScores) -> Iterator[PairScores]:
        """Yield each page of rows with its unannotated, failed and absent rows, sorted by label."""
        is_listed, first_id = self._settings.labels is not None, None
        for rows, next_rows in pairwise(chain(pair.iterate_row_pages(), [None])):
            assert rows is not None
            span = _Span(first_id, next_rows.labels[0] if next_rows else None)
            if rows.annotated is not None and not is_listed:
                rows = self._add_unannotated_rows(rows, span)
            if rows.failure:
                rows = self._add_failed_rows(rows, span)
            elif self._settings.absent == "perfect" and not is_listed:
                rows = self._add_rows(rows, self._cohort_labels.select_labels(span), "absent")
            yield rows if is_listed else self._name_and_sort_rows(rows)
            first_id = span.next_id

    def _add_unannotated_rows(self, rows: PairScores, span: _Span) -> PairScores:
        case_labels = self._normalize_keys(chain(rows.annotated or (), _get_reference_labels(rows)))
        unannotated = set(self._structures.select_labels(span)).difference(case_labels)
        keys = self._normalize_keys(rows.labels)
        rows = rows.mask_unannotated_rows([i for i, key in enumerate(keys) if key in unannotated])
        return self._add_rows(rows, list(unannotated) if self._enumerable else [], "unannotated")

    def _add_failed_rows(self, rows: PairScores, span: _Span) -> PairScores:
        case_labels = self._normalize_keys(_get_reference_labels(rows))
        candidates = self._cohort_labels.select_labels(span)
        if rows.annotated is not None:
            annotated = {*self._normalize_keys(rows.annotated), *case_labels}
            candidates = [key for key in candidates if key in annotated]
        labels = averaging.select_failed_labels(case_labels, candidates, self._instance_ids)
        if self._instance_ids and labels:
            kept = set(labels)
            statuses = zip(self._normalize_keys(rows.labels), rows.status, strict=True)
            rows = _select_rows(
                rows, [i for i, (k, s) in enumerate(statuses) if k in kept or s == "unannotated"]
            )
        if not (labels or rows.labels):
            labels = [_PLACEHOLDER_LABEL]
        return self._add_rows(rows, labels, rows.failure)

    def _add_rows(self, rows: PairScores, labels: Sequence[Key], status: str) -> PairScores:
        present = set(self._normalize_keys(rows.labels))
        added = self._restore_spellings(key for key in labels if key not in present)
        if not added:
            return rows
        return replace(
            rows,
            labels=rows.labels + added,
            names=rows.names + [""] * len(added),
            status=rows.status + [status] * len(added),
            counts=np.vstack([rows.counts, np.zeros((len(added), 3), np.int64)]),
            values=np.vstack([rows.values, np.tile(self._get_values(status), (len(added), 1))]),
        )

    def _name_and_sort_rows(self, rows: PairScores) -> PairScores:
        keys = self._normalize_keys(rows.labels)
        if self._names:
            names = [
                name if name and isinstance(key, int) else self._names.get(key, "")
                for key, name in zip(keys, rows.names, strict=True)
            ]
            rows = replace(rows, names=names)
        order = [(key in self._order, self._order.get(key, key)) for key in keys]
        if order == sorted(order):
            return rows
        return _select_rows(rows, sorted(range(len(order)), key=order.__getitem__))


def _separate_ids(keys: Iterable[Key]) -> tuple[np.ndarray, list[Key]]:
    """Return the ids and the names."""
    keys = list(keys)
    ids = np.array([key for key in keys if isinstance(key, int)], np.int64)
    return ids, [key for key in keys if isinstance(key, str)] if len(ids) < len(keys) else []


def _get_reference_labels(rows: PairScores) -> list[Key]:
    return list(compress(rows.labels, (rows.counts[:, 0] + rows.counts[:, 2]).tolist()))


def _select_rows(rows: PairScores, indices: list[int]) -> PairScores:
    return replace(
        rows,
        labels=[rows.labels[index] for index in indices],
        names=[rows.names[index] for index in indices],
        status=[rows.status[index] for index in indices],
        counts=rows.counts[indices],
        values=rows.values[indices],
    )
