"""Verify that several runs were scored against the same references."""

import json
from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from fastseg.errors import FastsegError, InputError
from fastseg.metrics.averaging import FAILED_STATUSES
from fastseg.settings.model import Settings
from fastseg.storage.schema import settings_from_json
from fastseg.storage.tables import Results
from fastseg.volumes.locations import IN_MEMORY_PREFIX, is_url
from fastseg.volumes.model import add_images, normalize_name

_UNANNOTATED_SIZE = -1
_REMEDY = "Score all methods against the same references."


def normalize_labels(labels: pd.Series) -> np.ndarray:
    """Return each label as text that is equal for all of its spellings."""
    codes, unique_labels = pd.factorize(labels)
    return np.array([normalize_name(str(label)) for label in unique_labels], object)[codes]


def require_equal_references(runs: Mapping[str, Results]) -> None:
    """Raise if the reference of a case differs between two of `runs`, which have equal settings."""
    record = next(iter(runs.values())).record
    settings = settings_from_json(record["settings"])
    # An unannotated frame has a row for any label that a method predicts.
    sizes = {
        name: _get_reference_sizes(run, with_unannotated=not record.get("split_frames"))
        for name, run in runs.items()
    }
    for first, second in combinations(runs, 2):
        # Unlisted names make a structure unannotated wherever it has no file, in every case.
        unshared = set(sizes[first].index.unique(1)) ^ set(sizes[second].index.unique(1))
        named = sorted(label for label in unshared if not label.lstrip("-").isdigit())
        if named and settings.labels is None:
            raise FastsegError(
                f"The references of {first} and {second} differ: only one run has the structure"
                f" {named[0]}. {_REMEDY} If the runs have different cases, list the structures"
                " with --labels."
            )
        pair = {name: runs[name] for name in (first, second)}
        if difference := find_difference(pair, settings, sizes):
            raise FastsegError(
                f"The references of {first} and {second} differ: {difference}. {_REMEDY}"
            )


def find_difference(
    runs: Mapping[str, Results], settings: Settings, sizes: Mapping[str, pd.Series] | None = None
) -> str | None:
    """Describe how two runs' references differ in one of the cases that both have."""
    first, second = runs
    sizes = sizes or {name: _get_reference_sizes(run, False) for name, run in runs.items()}
    cases = [run.cases.drop_duplicates("case").set_index("case") for run in runs.values()]
    shared = cases[0].index.intersection(cases[1].index)
    counted = shared[~shared.isin([x for run in runs.values() for x in _list_estimated(run)])]
    old, new = (sizes[name][sizes[name].index.isin(counted, level=0)] for name in runs)
    old, new = old.align(new, fill_value=0)
    if (differs := old != new).any():
        case, label = key = differs.index[differs][0]
        return (
            f"in case {case}, label {label} {_describe_size(old[key])} in {first}"
            f" and {_describe_size(new[key])} in {second}"
        )
    for column in ("voxel_mm3", "diagonal_mm"):
        old, new = (table.loc[counted, column] for table in cases)
        if (differs := ~np.isclose(old, new, rtol=1e-4, atol=0, equal_nan=True)).any():
            case = counted[differs][0]
            values = f"{old[case]:g} in {first} and {new[case]:g} in {second}"
            return f"in case {case}, {column} is {values}"
    rows = (table.loc[shared].to_dict("records") for table in cases)
    for case, old_row, new_row in zip(shared, *rows, strict=True):
        if difference := _compare_masks(old_row, new_row, settings):
            return f"in case {case}, {difference}"
    return None


def _get_reference_sizes(run: Results, with_unannotated: bool) -> pd.Series:
    """Return the voxel count of each reference structure, indexed by (case, normalized label)."""
    scores = run.scores.drop_duplicates(["case", "label"])
    is_unannotated = (scores["status"] == "unannotated") & with_unannotated
    sizes = (scores["tp"] + scores["fn"]).mask(is_unannotated, _UNANNOTATED_SIZE)
    index = pd.MultiIndex.from_arrays([scores["case"], normalize_labels(scores["label"])])
    sizes = sizes.set_axis(index)[sizes.to_numpy() != 0]
    return sizes[~sizes.index.duplicated()]


def _list_estimated(run: Results) -> pd.Series:
    """Return the cases in which a reference without a grid had no prediction to take one from."""
    failed = run.scores.loc[run.scores["status"].isin(FAILED_STATUSES), "case"]
    has_no_grid = run.cases.get("reference_checksum", "unknown") == ""
    return run.cases.loc[run.cases["case"].isin(failed) & has_no_grid, "case"]


def _describe_size(size: float) -> str:
    return "is unannotated" if size == _UNANNOTATED_SIZE else f"has {size:,.0f} voxels"


def _compare_masks(old: dict[Any, Any], new: dict[Any, Any], settings: Settings) -> str | None:
    """Describe how the references of two rows of cases.csv differ, despite equal voxel counts."""
    first, second = (row.get("reference_checksum", "") for row in (old, new))
    if first and first == second:
        return None
    is_in_memory = IN_MEMORY_PREFIX in old["reference"] + new["reference"]
    is_same_file = old["reference"] == new["reference"] and not is_in_memory
    # A copy with another orientation has other checksums for the same masks.
    if first and second and (is_same_file or first.partition(":")[0] == second.partition(":")[0]):
        return "the masks or their grid changed, although the voxel counts are equal"
    if not (is_same_file or is_in_memory) and _have_different_voxels(old, new, settings):
        return f"{old['reference']} and {new['reference']} hold different segmentations"
    return None


def _have_different_voxels(old: dict[Any, Any], new: dict[Any, Any], settings: Settings) -> bool:
    """The result is False unless both are readable local files: a run outlives its inputs."""
    from fastseg.engine.contours.grids import NO_GRID_CAUSE
    from fastseg.engine.queries import MISSING_PREDICTION, evaluate_pair

    files = [json.loads(row["reference"]) for row in (old, new)]
    if None in files or is_url(old["reference"] + new["reference"]):
        return False
    settings = replace(
        settings,
        metrics=("dice",),
        labels=settings.labels and tuple(replace(x, prediction_ids=None) for x in settings.labels),
        label_overrides=(),
        rt_utils_contours="both" if settings.rt_utils_contours in ("reference", "both") else None,
    )
    first, second = (
        add_images(source, json.loads(row.get("images") or "null"))
        for source, row in zip(files, (old, new), strict=True)
    )
    try:
        tally = evaluate_pair(first, files[1], settings).tally
    except InputError as error:
        try:
            for source in first, second:
                evaluate_pair(source, MISSING_PREDICTION, settings)
        except InputError:
            return False
        return error.cause != NO_GRID_CAUSE  # both are readable, so their grids do not match
    return bool(tally.fp.any() or tally.fn.any())
