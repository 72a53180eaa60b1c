"""Convert one volume to an OME-Zarr store, which is created or replaced atomically."""

import copy
import dataclasses
import os
import shutil
import uuid
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from fastseg.cohort.store_replacement import Provenance, swap_directories
from fastseg.engine.contours.conversion import open_with_voxels
from fastseg.errors import InputError
from fastseg.settings.model import Settings
from fastseg.volumes.model import Grid, Layer, Segmentation, Source, normalize_name
from fastseg.volumes.zarr.writer import write_store

Outcome = Literal["created", "replaced", "kept"]


class LabelTable(NamedTuple):
    """What `labels` adds to a store."""

    names: Mapping[int, str] = {}
    regions: Mapping[str, tuple[int, ...]] = {}
    ignore: int | None = None
    has_region_channels: bool = False


class ConversionWarning(UserWarning):
    """Part of the source was not converted."""


def convert_volume(
    source: Source,
    store: str | os.PathLike[str],
    *,
    spacing: tuple[float, ...] | None = None,
    table: LabelTable = LabelTable(),  # noqa: B008
    level: int = 0,
    rt_utils_contours: bool = False,
    warn: Callable[[str], None] = partial(warnings.warn, category=ConversionWarning),  # noqa: B008
) -> Outcome:
    """Write one store, unless it exists already for the same files and options."""
    store = Path(store)
    # An empty region table is omitted, so that the stores of format version 1 still match.
    extras: tuple = table[1:3] if table.regions or table.ignore is not None else ()
    extras += ("region-channels",) * table.has_region_channels
    extras += ("rt-utils",) * rt_utils_contours
    provenance = Provenance(source, (spacing, sorted(table.names.items()), *extras, level))
    exists = os.path.lexists(store) and not (store.is_dir() and not any(store.iterdir()))
    if exists and provenance.is_store_current(store):
        return "kept"
    try:
        record = provenance.build_record(store)
        segmentation = _open_source(
            source,
            spacing,
            table,
            Settings(level=level, rt_utils_contours="both" if rt_utils_contours else None),
            warn,
        )
        _write_atomically(segmentation, store.resolve() if exists else store, record, exists)
    except InputError as error:
        if not exists:
            raise
        remedy = f"{error.remedy}. Until then, {store} holds the earlier version"
        raise InputError(error.file, error.cause, remedy) from error
    return "replaced" if exists else "created"


def _open_source(
    source: Source,
    spacing: tuple[float, ...] | None,
    table: LabelTable,
    settings: Settings,
    warn: Callable[[str], None],
) -> Segmentation:
    segmentation, contour_problems = open_with_voxels(source, settings)
    for contour_problem in contour_problems:
        warn(str(contour_problem))
    _check_stored_names(segmentation, table.names)
    if slice_gap := segmentation.layers[0].volume.distance_problem:
        # A store cannot record it, and would give wrong distances.
        raise InputError(segmentation.name, slice_gap[0], "Add the missing slices")
    if any(layer.volume.has_estimated_step for layer in segmentation.layers):
        warn(
            f"{segmentation.name} does not state the distance between its slices. Its store keeps"
            " an estimate, which is not fitted to the other side as the file's is. If scoring"
            " refuses the store's geometry, score the file itself."
        )
    return dataclasses.replace(
        segmentation,
        layers=tuple(_apply_options(layer, spacing, table.names) for layer in segmentation.layers),
        regions=table.regions or segmentation.regions,
        has_region_channels=(table if table.regions else segmentation).has_region_channels,
        ignore=segmentation.ignore if table.ignore is None else table.ignore,
    )


def _write_atomically(
    segmentation: Segmentation, store: Path, record: dict[str, str], replace: bool
) -> None:
    # Hidden, so that a cohort's listing skips what a killed process leaves behind.
    temporary_store = store.absolute().with_name(f".{uuid.uuid4().hex}.partial")
    temporary_store.mkdir(parents=True)
    try:
        write_store(segmentation, temporary_store, **record)
        if replace:
            swap_directories(temporary_store, store)
        else:
            temporary_store.rename(store)  # fails if a file or a non-empty directory is there
    finally:
        shutil.rmtree(temporary_store, ignore_errors=True)


def _check_stored_names(segmentation: Segmentation, names: Mapping[int, str]) -> None:
    """Labels are matched by their stored names, so changing one would change scores."""
    remedy = "Convert it without --labels"
    if names and segmentation.by_name:
        cause = "its structures have names already, and no fixed ids"
        raise InputError(segmentation.name, cause, remedy)
    requested_ids = {normalize_name(name): value for value, name in names.items()}
    for layer in segmentation.layers:
        for value, name in layer.names.items():
            if normalize_name(names.get(value, name)) != normalize_name(name):
                cause = f"it names id {value} {name!r}, but --labels names it {names[value]!r}"
                raise InputError(segmentation.name, cause, remedy)
            if value not in names and (other := requested_ids.get(normalize_name(name))):
                cause = f"it gives {name!r} the id {value}, but --labels gives it {other}"
                raise InputError(segmentation.name, cause, remedy)


def _apply_options(
    layer: Layer, spacing: tuple[float, ...] | None, names: Mapping[int, str]
) -> Layer:
    volume, grid = layer.volume, layer.volume.grid
    if spacing is not None:
        if len(spacing) not in (1, grid.ndim):
            cause = f"it has {grid.ndim} axes, but the spacing has {len(spacing)} values"
            raise InputError(volume.name, cause, "Give one value, or one for each axis")
        spacing_mm = np.ones(3)
        spacing_mm[list(grid.axes)] = spacing
        if layer.cropped and grid.steps and not np.allclose(grid.steps, spacing_mm):
            cause = "it is cropped, so another spacing would move it within its scan"
            remedy = "Give --images with the scan, or give --spacing when you score the store"
            raise InputError(volume.name, cause, remedy)
        slow, middle, fast = spacing_mm.tolist()
        volume = copy.copy(volume)
        volume.grid = dataclasses.replace(
            grid,
            spacing=(slow, middle, fast),
            affine=None if grid.affine is None else _rescale_affine(grid, spacing_mm),
            alternate_affines=(),
        )
    return dataclasses.replace(layer, volume=volume, names={**names, **layer.names})


def _rescale_affine(grid: Grid, spacing_mm: np.ndarray) -> np.ndarray:
    assert grid.affine is not None
    affine = grid.affine * [*(spacing_mm / np.linalg.norm(grid.affine[:3, :3], axis=0)), 1]
    if grid.spacing is None:  # the origin is in the old, unknown unit too
        affine[:3, 3] = affine[:3, :3] @ np.linalg.solve(grid.affine[:3, :3], grid.affine[:3, 3])
    return affine
