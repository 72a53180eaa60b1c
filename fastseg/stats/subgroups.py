"""Subgroups of a cohort, by a column of case metadata or by structure size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fastseg.cohort.discovery.sorting import get_natural_sort_key
from fastseg.errors import FastsegError
from fastseg.phrases import format_list
from fastseg.stats.bootstrap import Bootstrap
from fastseg.stats.case_fields import list_case_fields, read_case_field
from fastseg.stats.metadata import Meta, Metadata
from fastseg.stats.rows import Rows

UNKNOWN = "(unknown)"
_MAX_GROUP_COUNT = 200

_SIZE_EDGES = {"mL": (1, 10, 100), "voxels": (1_000, 10_000, 100_000)}


@dataclass(frozen=True)
class Group:
    by: str | None
    name: str
    cases: np.ndarray  # bool, for each case
    rows: np.ndarray  # bool, for each row
    bootstrap: Bootstrap
    whole_cases: bool  # False where the group holds only some labels of a case

    def prepend_group_column(self, columns: dict) -> dict:
        """Return `columns`, preceded by a column that holds the group's name."""
        if not self.by:
            return columns
        return {f"by_{self.by}" if self.by in columns else self.by: self.name, **columns}


def split_into_groups(
    rows: Rows,
    *,
    by: str | None = None,
    meta: Meta | None = None,
    patient: str | None = None,
    seed: int = 0,
) -> list[Group]:
    """Return one group per value of `by`, or the whole cohort as one group if `by` is None."""
    if seed < 0:
        raise FastsegError(f"--seed must be 0 or more, got {seed}.")
    metadata = Metadata(meta, rows.cases) if meta is not None else None
    units = np.arange(len(rows.cases))
    if column := patient or rows.default_patient:
        patients = _get_metadata_column(rows, metadata if patient else None, column, "--patient")
        # A case without a patient id is its own resampling unit.
        units = np.where(patients == "", units + len(units), pd.factorize(patients)[0])
    whole_cases = True
    if not by:
        partitions = [("", np.ones(len(units), bool), np.ones(len(rows.case), bool))]
    elif by.lower() == "size" and not (
        (metadata and metadata.has_column(by)) or by in list_case_fields(rows)
    ):
        partitions, whole_cases = list(_split_by_size(rows)), False
    else:
        values = _get_metadata_column(rows, metadata, by, "--by")
        names = sorted(set(values), key=lambda name: (not name, get_natural_sort_key(name)))
        if len(names) > _MAX_GROUP_COUNT:
            raise FastsegError(
                f"--by {by} would create {len(names):,} groups; the limit is {_MAX_GROUP_COUNT}."
                " Add a column that bins its values into fewer categories."
            )
        partitions = [
            (name or UNKNOWN, (cases := values == name), cases[rows.case]) for name in names
        ]
    partitions = partitions or [
        (UNKNOWN, np.zeros(len(units), bool), np.zeros(len(rows.case), bool))
    ]
    return [
        Group(by, *partition, Bootstrap(units, partition[1], seed), whole_cases)
        for partition in partitions
    ]


def format_size_bins(edges: Sequence[float], unit: str) -> list[str]:
    """Return the name of each bin that `np.digitize` makes of `edges`."""
    texts = [f"{edge:,g}" for edge in edges]
    ranges = [f"under {texts[0]}", *map("{} to {}".format, texts, texts[1:]), f"{texts[-1]}+"]
    return [f"{text} {unit}" for text in ranges]


def _split_by_size(rows: Rows) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield (name, case mask, row mask) per bin of reference volume; the edges are fixed."""
    sizes, unit = rows.compute_reference_sizes()
    names = [*format_size_bins(_SIZE_EDGES[unit], unit), "not in the reference"]
    codes = np.where(sizes > 0, np.digitize(sizes, _SIZE_EDGES[unit]), len(names) - 1)
    for code, name in enumerate(names):
        if (row_mask := codes == code).any():
            yield name, np.bincount(rows.case[row_mask], minlength=len(rows.cases)) > 0, row_mask


def _get_metadata_column(
    rows: Rows, metadata: Metadata | None, name: str, option: str
) -> np.ndarray:
    """Return a column of `metadata`, or else a template field."""
    is_in_table = metadata is not None and metadata.has_column(name)
    if not is_in_table and (values := read_case_field(rows, name)) is not None:
        return values
    if metadata is None:
        fields = list_case_fields(rows)
        raise FastsegError(
            f"{option} {name} names a metadata column. Pass the metadata table with --meta."
            + (f" This run's own columns are {format_list(fields)}." if fields else "")
        )
    return metadata.get_column(name)
