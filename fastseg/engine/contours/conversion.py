"""Opens a source for conversion, with voxels on its scan's grid in place of contours or a crop."""

import copy
import os
from dataclasses import replace

from fastseg.engine.contours.grids import IMAGES_REMEDY, rasterize_reference
from fastseg.engine.contours.problems import find_contour_problems
from fastseg.engine.loading.layers import AlignedLayer
from fastseg.errors import InputError
from fastseg.rle.box import Box
from fastseg.settings.model import Settings
from fastseg.volumes.contours import list_contour_volumes
from fastseg.volumes.dicom.files import has_dicom_files
from fastseg.volumes.geometry import compute_grid_transform, find_common_grid
from fastseg.volumes.model import Layer, Segmentation, Source
from fastseg.volumes.opening import is_dicom_directory, open_input
from fastseg.volumes.run_volume import RunVolume
from fastseg.volumes.scans import attach_scan, open_scan


def open_with_voxels(source: Source, settings: Settings) -> tuple[Segmentation, list[InputError]]:
    """Also return the problems of contours that do not fit the scan."""
    path = os.path.expanduser(source) if isinstance(source, str | os.PathLike) else ""
    if is_dicom_directory(path) and not has_dicom_files(path, "structure_set", "segmentation"):
        return Segmentation(path, (Layer(open_scan(path)),)), []
    segmentation = attach_scan(open_input(source, level=settings.level), settings.level)
    scan = segmentation.scan
    if not list_contour_volumes(segmentation):
        return _pad_cropped_layers(segmentation) if scan else segmentation, []
    if scan is None:
        raise InputError(segmentation.name, "a structure set has no grid", IMAGES_REMEDY)
    segmentation = rasterize_reference(segmentation, settings)
    notes = list(segmentation.notes)
    problems = find_contour_problems(
        segmentation, lambda _: True, scan.frame_of_reference, "the scan", notes
    )
    notes += [problem.cause for problem in problems]  # so that scoring the store shows them too
    return replace(segmentation, notes=tuple(notes)), problems


def _pad_cropped_layers(segmentation: Segmentation) -> Segmentation:
    target = find_common_grid(segmentation)
    layers = []
    for layer in segmentation.layers:
        if layer.cropped and layer.volume.scale[1] == 0:
            transform = compute_grid_transform(target, layer, resample=False, ignore_geometry=False)
            stored = copy.copy(layer.volume)
            stored.scale = (1.0, 0.0)  # runs cannot hold fractions
            aligned = AlignedLayer.from_layer(replace(layer, volume=stored), transform)
            runs = aligned.read_runs(Box.from_shape(target.grid.shape))
            volume = RunVolume(runs, target.grid, stored.name)
            volume.scale = layer.volume.scale
            layer = replace(layer, volume=volume, cropped=False)
        layers.append(layer)
    return replace(segmentation, layers=tuple(layers))
