"""Opens a Zarr store: a bare array, an OME-Zarr image or its labels, or nifti-zarr."""

import dataclasses
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from fastseg.errors import FastsegError, InputError
from fastseg.volumes.directory_trees import TreeScanner, hash_fingerprints
from fastseg.volumes.limits import MAX_LAYERS, check_limit
from fastseg.volumes.locations import ZARR_NODE_FILES
from fastseg.volumes.model import Layer, Segmentation
from fastseg.volumes.zarr.array import ZarrArray, ZarrVolume
from fastseg.volumes.zarr.attributes import get_dimension_names, open_bare_array
from fastseg.volumes.zarr.failures import AccessDeniedError
from fastseg.volumes.zarr.files import DirectoryFiles, StoreFiles
from fastseg.volumes.zarr.geometry import apply_axes
from fastseg.volumes.zarr.layout import (
    Node,
    read_consolidated,
    read_node,
    translate_metadata_errors,
)
from fastseg.volumes.zarr.location import locate_parent, locate_store
from fastseg.volumes.zarr.ome import ResolutionLevel, validate_child_path
from fastseg.volumes.zarr.record import parse_grid, read_fastseg_record
from fastseg.volumes.zarr.sources import check_sources as check_sources
from fastseg.volumes.zarr.stack import parse_layer, split_stack
from fastseg.volumes.zarr.structures import combine_structures, has_structure_names

_MAX_DATASET_MEMBERS = 8  # an xarray Dataset of one image: it, and a coordinate for each axis


def open_zarr(source: Any, *, level: int = 0) -> Segmentation:
    """Open a path, URL, zarr.Array or zarr.Group. Only metadata is read, and nothing written."""
    files, prefix = locate_store(source)
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else files.name
    with translate_metadata_errors(name):
        return _open_node(files, prefix, name, level)


def compute_zarr_fingerprint(
    location: str | os.PathLike[str], scanner: TreeScanner | None = None
) -> str:
    """Return a digest that changes whenever any file of the store changes."""
    try:
        files, prefix = locate_store(location)
        check_sources(os.fspath(location))
        if isinstance(files, DirectoryFiles):
            return (scanner or TreeScanner()).scan_tree(files.root).digest
        return hash_fingerprints(files.list_fingerprints(prefix))
    except (FastsegError, OSError):  # opening reports the cause, so no saved result may match
        return str(time.time_ns())


def _open_node(files: StoreFiles, prefix: str, name: str, level: int) -> Segmentation:
    node = _require_node(files, prefix, name)
    if node.array is not None:
        return _open_array(files, prefix, name, node)
    record = read_fastseg_record(node.attributes, name)
    if "layers" in record:
        check_limit(len(node.ome["labels"]), MAX_LAYERS, "layers", name)
        locations = [
            (f"{prefix}{path}/", f"{name}/{path}")
            for path in map(validate_child_path, node.ome["labels"])
        ]
        images = [
            _open_image(files, *location, level, _require_node(files, *location))
            for location in locations
        ]
        layers = tuple(layer for image in images for layer in image.layers)
        if len(layers) != record["layers"]:
            raise ValueError(f"it records {record['layers']} layers, but has {len(layers)}")
        if "layer_order" in record:
            layers = tuple(layers[index] for index in np.argsort(record["layer_order"]))
        record = record | ({"by_name": True} if images[0].by_name else {})
        return _build_segmentation(name, layers, record)
    is_labels = record or "image-label" in node.ome
    children = None if is_labels else _list_children(files, prefix, node.ome)
    if children is None:
        return _open_image(files, prefix, name, level, node)

    def open_child(child: str) -> Segmentation:
        return _open_node(files, f"{prefix}{child}/", f"{name.rstrip('/')}/{child}", level)

    if len(children) == 1:
        return dataclasses.replace(open_child(children[0]), name=name)
    if not children:
        raise InputError(
            name, "it is a Zarr group with no image", "Give the path of an array in it"
        )
    check_limit(len(children), MAX_LAYERS, "images", name)
    if "multiscales" not in node.ome and has_structure_names(children):
        members = {child: open_child(child) for child in children}
        if structures := combine_structures(name, members):
            return structures
    raise InputError(
        name,
        f"it contains {len(children)} images: {', '.join(children[:10])}",
        f"Name one, as in {name.rstrip('/')}/{children[0]}, or use {{label}} in a path template",
    )


def _require_node(files: StoreFiles, prefix: str, name: str) -> Node:
    if (node := read_node(files, prefix)) is None:
        raise InputError(
            name,
            f"there is no Zarr array or group here ({prefix}zarr.json, .zarray or .zgroup)",
            "Check the path, and that the store was copied whole, with its hidden files",
        )
    return node


def _list_children(files: StoreFiles, prefix: str, metadata: dict[str, Any]) -> list[str] | None:
    """Return the paths of a group's segmentations, or None if the group is that image."""
    if "multiscales" in metadata:
        labels = read_node(files, prefix + "labels/")
        listed = labels.ome.get("labels") if labels else None
        return [f"labels/{validate_child_path(path)}" for path in listed] if listed else None
    if "labels" in metadata and isinstance(metadata["labels"], list):
        return [validate_child_path(path) for path in metadata["labels"]]
    return _list_images(files, prefix)


def _list_images(files: StoreFiles, prefix: str) -> list[str]:
    """List a group's members, other than OME's XML and xarray's coordinates."""

    def select_members(keys: Iterable[str]) -> list[str]:
        paths = (key.split("/") for key in keys)
        return sorted(
            {path[0] for path in paths if len(path) == 2 and path[1] in ZARR_NODE_FILES} - {"OME"}
        )

    children = select_members(files.list_keys(prefix, 2) or ())
    if not children:
        files.consolidated = {**read_consolidated(files, prefix), **files.consolidated}
        children = select_members(
            key[len(prefix) :] for key in files.consolidated if key.startswith(prefix)
        )
    if not 1 < len(children) <= _MAX_DATASET_MEMBERS:
        return children
    nodes = {child: _require_node(files, f"{prefix}{child}/", files.name) for child in children}
    return [child for child, node in nodes.items() if get_dimension_names(node) != [child]]


def _open_array(files: StoreFiles, prefix: str, name: str, node: Node) -> Segmentation:
    """An array may be a level of the OME-Zarr image above it, or have coordinates beside it."""
    parent, group = locate_parent(files, prefix), None
    with suppress(InputError, AccessDeniedError):  # the parent may be no part of the store
        group = parent and read_node(*parent)
    if parent and group:
        array_name = os.path.basename((getattr(files, "root", "") + prefix).rstrip("/"))
        for multiscale in group.ome.get("multiscales", ())[:1]:
            paths = [dataset["path"] for dataset in multiscale["datasets"]]
            if array_name in paths:
                return _open_image(*parent, name, paths.index(array_name), group)
    volume = open_bare_array(ZarrArray(files, prefix, node, name), node, group and parent)
    return Segmentation(name, (Layer(volume),))


def _build_segmentation(
    name: str, layers: tuple[Layer, ...], record: dict[str, Any], notes: tuple[str, ...] = ()
) -> Segmentation:
    return Segmentation(
        name,
        layers,
        "by_name" in record,
        (*notes, *map(str, record.get("notes", ()))),
        None if record.get("ignore") is None else int(record["ignore"]),
        {str(region): tuple(map(int, ids)) for region, ids in record.get("regions", ())},
        has_region_channels="region_channels" in record,
        slice_numbers=tuple(map(int, record.get("slice_numbers", ()))),
    )


def _open_image(
    files: StoreFiles, prefix: str, name: str, level_index: int, group: Node
) -> Segmentation:
    multiscale = group.ome["multiscales"][0]
    level = ResolutionLevel(multiscale, level_index * (len(multiscale["datasets"]) > 1), name)
    path = f"{prefix}{level.path}/"
    array = ZarrArray(files, path, _require_node(files, path, name), name)
    space, channel_axis = level.split_axes(array.layout.shape)
    volume = ZarrVolume(array, space, channel_axis)
    volume.grid = apply_axes(volume.grid, [level.get_axis(axis) for axis in space])
    record = read_fastseg_record(group.attributes, name)
    notes: tuple[str, ...] = ()
    if record:
        volume.grid = parse_grid(volume.grid, record, [level.scale.tolist(), level.offset.tolist()])
        volume.picture = record.get("picture")
        slope, intercept = map(float, record.get("value_scale", (1, 0)))
        volume.scale = (slope, intercept)
        if "palette" in record:
            volume.palette = np.array(record["palette"], np.uint8).reshape(-1, 3)
    elif header := read_node(files, prefix + "nifti/"):
        from fastseg.volumes.zarr.nifti import apply_header, read_header

        levels = level, ResolutionLevel(multiscale, 0, name)
        notes = apply_header(volume, read_header(files, prefix, header, name), *levels, space)
    if "stack" in record:
        return _build_segmentation(name, split_stack(volume, record["stack"]), record)
    layer = parse_layer(volume, record | group.ome)
    return _build_segmentation(name, (layer,), record, notes)
