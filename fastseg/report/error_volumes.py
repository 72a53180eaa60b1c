"""Write one case's false positives, false negatives and surface distances as NIfTI volumes."""

import colorsys
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fastseg.cohort.stored_inputs import get_case_sources
from fastseg.cohort.stored_masks import read_scored_masks
from fastseg.engine.error_masks import PairMasks
from fastseg.errors import FastsegError
from fastseg.phrases import format_list
from fastseg.report.file_names import make_file_stem
from fastseg.report.nifti_output import MAX_NIFTI_VOXELS, write_nifti
from fastseg.report.text.model import get_label_title
from fastseg.rle.box import Box
from fastseg.rle.masks import PREDICTION, REFERENCE, LabelKey
from fastseg.rle.runs import (
    NO_RUNS,
    count_voxels,
    decode_runs,
    move_runs,
    sort_runs,
    subtract_runs,
    to_runs,
    unite_intervals,
)
from fastseg.stats.rows import find_method
from fastseg.storage.directories import parse_output_directory
from fastseg.storage.tables import Results, open_atomic, write_table
from fastseg.volumes.model import SourceWithImages, normalize_name

_MAX_VALUE = 65535  # the largest label value of ITK-SNAP
_ERROR_KINDS = {"false_positives": PREDICTION, "false_negatives": REFERENCE}
_DISTANCE_KINDS = {"prediction_distances": PREDICTION, "reference_distances": REFERENCE}
_log = logging.getLogger("fastseg")


def export_errors(
    results: Results,
    case: str,
    out: str | os.PathLike[str],
    *,
    method: str | None = None,
    labels: str | Sequence[LabelKey] | None = None,
) -> list[Path]:
    """Write the files of `fastseg export-errors`, and return their paths."""
    methods = results.cases["method"].unique().tolist()
    method = methods[find_method(methods, method)]
    scores = _select_scores(results, method, case, labels)
    directory = _resolve_directory(out, get_case_sources(results, method, case))
    masks = read_scored_masks(results, method, case, scores)
    box = _select_output_box(masks, scores["label"].tolist())
    table = scores[["label", "name", "status", "fp", "fn"]].reset_index(drop=True)
    table["value"] = _assign_values(table["label"].tolist())
    table["layer"] = _assign_layers(masks, table["label"].tolist())
    if masks.context.surface_grid is None:
        _log.warning("No distances were written: the case has no surface grid with a spacing.")

    stem, paths = make_file_stem(case, method), []
    directory.mkdir(parents=True, exist_ok=True)
    _remove_previous_volumes(directory, stem)
    for layer in sorted({1, *table["layer"]}):
        layer_rows = table[table["layer"] == layer]
        values = dict(zip(layer_rows["label"], layer_rows["value"], strict=True))
        for kind, volume in _build_volumes(masks, box, values):
            paths.append(directory / f"{stem}_{kind}{f'_{layer}' * (layer > 1)}.nii.gz")
            write_nifti(volume, masks.context.grid, box, paths[-1])
    for suffix, text in _format_color_tables(table).items():
        paths.append(directory / f"{stem}_{suffix}")
        with open_atomic(paths[-1]) as file:
            file.write(text)
    paths.append(directory / f"{stem}_labels.csv")
    write_table(table, paths[-1])
    return paths


def _select_scores(
    results: Results, method: str, case: str, labels: str | Sequence[LabelKey] | None
) -> pd.DataFrame:
    cases, scores = results.cases["case"].unique().tolist(), results.scores
    if case not in cases:
        raise FastsegError(f"This run has no scored case {case!r}. It has {format_list(cases)}.")
    scores = scores[(scores["method"] == method) & (scores["case"] == case)]
    scores = scores[scores["status"] != "unannotated"]
    if labels is None:
        return scores
    spellings = scores[["label", "name"]].map(lambda text: normalize_name(str(text)))
    is_selected = np.zeros(len(scores), bool)
    for label in str(labels).split(",") if isinstance(labels, str | int) else labels:
        matches = (spellings == normalize_name(str(label))).to_numpy().any(axis=1)
        if not matches.any():
            titles = format_list(list(map(get_label_title, scores.to_dict("records"))), 30)
            raise FastsegError(f"The case {case!r} has no label {label!r}. It has {titles}.")
        is_selected |= matches
    return scores[is_selected]


def _resolve_directory(out: str | os.PathLike[str], sources: tuple) -> Path:
    directory = parse_output_directory(out)
    if isinstance(reference := sources[0], SourceWithImages):
        sources = (reference.source, reference.images, *sources[1:])
    for source in sources:
        # A file among one case's structures would be read as another structure.
        paths = source.values() if isinstance(source, dict) else ()
        inputs = [Path(path).parent for path in paths if isinstance(path, str)]
        for path in [Path(source)] if isinstance(source, str) else inputs:
            if directory.resolve().is_relative_to(path.resolve()):
                raise FastsegError(f"--out must be outside the inputs, but {out} lies in {path}.")
    return directory


def _select_output_box(masks: PairMasks, labels: list[LabelKey]) -> Box:
    """Return the reference's box, or the widened grid if a resampled prediction exceeds it."""
    box = masks.context.reference_box
    predicted = [to_runs(masks.get_mask(PREDICTION, label)) for label in labels]
    if any(
        count_voxels(move_runs(runs, masks.box, box)) < count_voxels(runs) for runs in predicted
    ):
        box = masks.context.volume_box
        _log.warning("The reference's grid was padded, since false positives lie outside it.")
    if box.voxel_count > MAX_NIFTI_VOXELS:
        raise FastsegError(
            f"The case has {box.voxel_count:,} voxels, and the limit for export is"
            f" {MAX_NIFTI_VOXELS:,}."
        )
    return box


def _assign_values(labels: list[LabelKey]) -> list[int]:
    """Keep the labels' ids if all are valid label values; otherwise count from 1."""
    if len(labels) > _MAX_VALUE:
        raise FastsegError(f"Select up to {_MAX_VALUE:,} of {len(labels):,} labels with --labels.")
    ids = [int(text) for text in map(str, labels) if re.fullmatch(r"[1-9][0-9]*", text)]
    if len(ids) == len(labels) and max(ids, default=0) <= _MAX_VALUE:
        return ids
    return list(range(1, len(labels) + 1))


def _assign_layers(masks: PairMasks, labels: list[LabelKey]) -> list[int]:
    """Return for each label the first layer, from 1, in which it overlaps no other label."""
    all_masks = [
        [masks.get_mask(side, label) for label in labels] for side in (REFERENCE, PREDICTION)
    ]
    if not labels or all(map(_are_disjoint, all_masks)):
        return [1] * len(labels)
    layers: defaultdict[int, list[int]] = defaultdict(list)
    numbers = []
    for index in range(len(labels)):
        number = 1
        while not all(
            _are_disjoint([side[i] for i in (*layers[number], index)]) for side in all_masks
        ):
            number += 1
        layers[number].append(index)
        numbers.append(number)
    return numbers


def _are_disjoint(masks: list[np.ndarray]) -> bool:
    return count_voxels(unite_intervals(masks)) == sum(map(count_voxels, masks))


def _build_volumes(
    masks: PairMasks, box: Box, values: dict[LabelKey, int]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield (kind, array in storage order) for the disjoint labels that are keys of `values`."""
    dtype = np.min_scalar_type(max(values.values(), default=0)).type
    for kind, side in _ERROR_KINDS.items():
        errors = [
            subtract_runs(
                to_runs(masks.get_mask(side, label), value),
                to_runs(masks.get_mask(1 - side, label)),
            )
            for label, value in values.items()
        ]
        runs = move_runs(sort_runs(np.concatenate([NO_RUNS, *errors])), masks.box, box)
        yield kind, decode_runs(runs, box.shape, dtype)
    for kind, side in _DISTANCE_KINDS.items() if masks.context.surface_grid else ():
        volume = np.zeros(box.shape, np.float32)
        for label in values:
            voxels, distances = masks.measure_distances(side, label)
            distances[np.isinf(distances)] = masks.context.miss_mm
            np.maximum.at(volume, tuple((voxels - box.low).T), distances.astype(np.float32))
        yield kind, volume


def _remove_previous_volumes(directory: Path, stem: str) -> None:
    """Remove the volumes of an earlier export of this pair, which may have had more layers."""
    kinds = "|".join([*_ERROR_KINDS, *_DISTANCE_KINDS])
    for path in directory.iterdir():
        if re.fullmatch(rf"{re.escape(stem)}_({kinds})(_[0-9]+)?\.nii\.gz", path.name):
            path.unlink()


def _format_color_tables(table: pd.DataFrame) -> dict[str, str]:
    """Return the text of the color tables of 3D Slicer and ITK-SNAP, by file name suffix."""
    slicer_lines = ["# Color table file", f"# {len(table) + 1} values", "0 Background 0 0 0 0"]
    snap_lines = ["# ITK-SnAP Label Description File", '0 0 0 0 0 0 0 "Clear Label"']
    for row in table.sort_values("value").to_dict("records"):
        # Hues that advance by the golden ratio keep consecutive values far apart.
        rgb = colorsys.hsv_to_rgb((row["value"] - 1) * 0.618034 % 1, 0.75, 1)
        color = " ".join(str(round(255 * channel)) for channel in rgb)
        words = re.sub(r'["\x00-\x1f]', " ", get_label_title(row)).split() or ["unnamed"]
        slicer_lines.append(f"{row['value']} {'_'.join(words)} {color} 255")
        snap_lines.append(f'{row["value"]} {color} 1 1 1 "{" ".join(words)}"')
    return {
        "slicer.ctbl": "\n".join([*slicer_lines, ""]),
        "itksnap.txt": "\n".join([*snap_lines, ""]),
    }
