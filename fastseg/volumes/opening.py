"""Open any supported input as a `Segmentation`, reading its headers but no voxels."""

import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from fastseg.errors import InputError
from fastseg.volumes import archives
from fastseg.volumes.arrays import convert_to_array, make_array_volume
from fastseg.volumes.contours import list_contour_volumes
from fastseg.volumes.dicom.files import classify_file, has_dicom_files, list_sibling_images
from fastseg.volumes.directory_trees import TreeScanner
from fastseg.volumes.files import (
    check_file,
    check_input_caused,
    format_file_fingerprint,
    translate_read_errors,
)
from fastseg.volumes.formats.image_objects import has_geometry, read_image_object
from fastseg.volumes.formats.tensors import build_volume, open_tensor
from fastseg.volumes.locations import (
    ZARR_METADATA_FILES,
    InMemoryInput,
    is_url,
    parse_frame,
    parse_slice_key,
)
from fastseg.volumes.model import Layer, Segmentation, Source, SourceWithImages
from fastseg.volumes.slices import stack_slices


class Format(NamedTuple):
    module: str  # in fastseg.volumes.formats: `read(path)`, optionally `list_companion_files(path)`
    title: str
    extra: str = ""  # the optional dependency group that installs its library


_NIFTI = Format("nifti", "NIfTI")
DICOM = Format("dicom", "DICOM", "dicom")
_ZARR = Format("", "Zarr")  # read by `_import_zarr_reader`
# An extension comes before any that it ends with.
FORMATS = {
    **dict.fromkeys((".nii.gz", ".nii", ".hdr", ".hdr.gz"), _NIFTI),
    **dict.fromkeys((".mgz", ".mgh", ".mgh.gz"), Format("mgh", "MGH")),
    **dict.fromkeys((".seg.nrrd", ".nrrd", ".seg.nhdr", ".nhdr"), Format("nrrd", "NRRD")),
    **dict.fromkeys((".mha", ".mhd"), Format("metaimage", "MetaImage")),
    **dict.fromkeys((".npy", ".npz"), Format("numpy_files", "a NumPy file")),
    ".png": Format("pillow_image", "PNG"),
    **dict.fromkeys((".jpg", ".jpeg"), Format("pillow_image", "JPEG")),
    **dict.fromkeys((".ome.tif", ".ome.tiff", ".tif", ".tiff"), Format("tiff", "TIFF", "tiff")),
    ".dcm": DICOM,
    **dict.fromkeys((".ome.zarr", ".nii.zarr", ".zarr"), _ZARR),
    **dict.fromkeys((".ome.zarr.zip", ".zarr.zip", ".zip", ".ozx"), _ZARR),
}


def split_extension(filename: str) -> tuple[str, str] | None:
    """Return the stem and the lowercase extension, or None if the extension is unsupported."""
    for extension in FORMATS:
        if filename[-len(extension) :].lower() == extension:
            return filename[: -len(extension)], extension
    return None


def open_input(source: Source, *, level: int = 0, name: str | None = None) -> Segmentation:
    """Open a path, URL, array, image, tensor or mapping of structures.

    `name` identifies an in-memory input in messages; `level` selects an OME-Zarr pyramid level.
    """
    name = name or "array"
    if type(source) is np.ndarray:
        return Segmentation(name, (Layer(make_array_volume(source, name)),))
    if isinstance(source, str) and (frame := parse_frame(source)):
        from fastseg.volumes.frames import select_frame

        fingerprint = f"{level}:{compute_fingerprint(frame.location)}"
        return select_frame(open_input(frame.location, level=level), frame, fingerprint)
    if isinstance(source, InMemoryInput):
        return open_input(source.source, level=level, name=str(source))
    if isinstance(source, str | os.PathLike):
        return _open_path(os.path.expanduser(source), level)
    if isinstance(source, SourceWithImages):
        return replace(open_input(source.source, level=level, name=name), images=source.images)
    # Before mappings, since a TorchIO image is a dict.
    if has_geometry(source):
        return read_image_object(source, name)
    if isinstance(source, Mapping):
        if source and all(map(parse_slice_key, source)):
            return stack_slices(source, open_input)
        return _open_structures(source, level, name)
    # Compare module names, since isinstance would import every supported library.
    libraries = {base.__module__.partition(".")[0] for base in type(source).__mro__}
    if "zarr" in libraries:
        return _import_zarr_reader().open_zarr(source, level=level)
    if "dask" in libraries:
        return _import_reader("dask_array").open_dask(source, name)
    if "xarray" in libraries and hasattr(source, "coords"):
        return _import_reader("xarray_array").read_data_array(source, name)
    if "nibabel" in libraries and hasattr(source, "dataobj"):
        name = source.get_filename() or name
        with translate_read_errors(name, "an image"):
            return _import_reader("nibabel_image").read_image(source, name)
    if "PIL" in libraries:
        with translate_read_errors(name, "an image"):
            return _import_reader("pillow_image").read_image(source, name)
    if "torch" in libraries and hasattr(source, "device"):
        volume = build_volume(open_tensor(source, name), partial(make_array_volume, name=name))
        return Segmentation(name, (Layer(volume),))
    if isinstance(source, list | tuple) or hasattr(source, "__array__"):
        return open_input(convert_to_array(source, name), name=name)
    raise InputError(
        name,
        f"the type {type(source).__name__} is not a volume",
        "Pass a path; a NumPy, Zarr, Dask or xarray array; an image object; or a tensor",
    )


def compute_fingerprint(source: Source, scanner: TreeScanner | None = None) -> str:
    """Return a string of file sizes and times that changes whenever a path input changes."""
    if isinstance(source, SourceWithImages):
        return f"{compute_fingerprint(source.source)}+{compute_fingerprint(source.images)}"
    if isinstance(source, Mapping):
        return ";".join(f"{key}={compute_fingerprint(x, scanner)}" for key, x in source.items())
    if isinstance(source, InMemoryInput):
        return source.fingerprint
    path = _remove_frame(os.path.expanduser(source))
    if split := archives.split_archive_path(path):
        return _compute_file_fingerprint(split[0])
    with suppress(InputError):  # `open_input` raises the same error and reports it
        file_format = _find_format(path)
        if file_format is _ZARR:
            return _import_zarr_reader().compute_zarr_fingerprint(path, scanner)
        paths = [*_list_files(file_format, path), *list_sibling_images(path)]
        return ",".join(map(_compute_file_fingerprint, paths))
    return _compute_file_fingerprint(path)


def list_data_files(path: str) -> list[str]:
    """Return `path` and the other files that it reads; only `path` if it is Zarr or invalid."""
    path = _remove_frame(path)
    if split := archives.split_archive_path(path):
        return [split[0]]
    with suppress(InputError):
        if (file_format := _find_format(path)) is not _ZARR:
            return _list_files(file_format, path)
    return [path]


def is_dicom_directory(path: str) -> bool:
    with suppress(InputError):
        return os.path.isdir(path) and _find_format(path) is DICOM
    return False


def _remove_frame(path: str) -> str:
    return frame.location if (frame := parse_frame(path)) else path


def _list_files(file_format: Format, path: str) -> list[str]:
    with translate_read_errors(path, file_format.title):
        list_companions = getattr(load_reader(file_format, path), "list_companion_files", None)
        return [path, *(list_companions(path) if list_companions else ())]


def _import_zarr_reader() -> ModuleType:
    return import_module("fastseg.volumes.zarr.store")  # on first use, to keep start-up fast


def _compute_file_fingerprint(path: str) -> str:
    try:
        return format_file_fingerprint(os.stat(path))
    except (OSError, ValueError):
        return "missing"


def _import_reader(name: str) -> ModuleType:
    return import_module(f"fastseg.volumes.formats.{name}")


def load_reader(file_format: Format, path: str) -> ModuleType:
    try:
        return _import_reader(file_format.module)
    except ModuleNotFoundError as error:
        if not file_format.extra:
            raise
        raise InputError(
            path,
            f"reading {file_format.title} needs {error.name}, which is not installed",
            f'In the clone of fastseg, run: pip install ".[{file_format.extra}]"',
        ) from error


def _open_path(path: str, level: int) -> Segmentation:
    if archives.has_member(path):
        if path.lower().endswith((".zip", ".ozx")):
            raise InputError(path, "a zip inside a zip is not read", "Extract the outer one")
        return archives.open_member(path, open_input, list_data_files)
    file_format = _find_format(path)
    if file_format is _ZARR:
        _import_zarr_reader().check_sources(path)
        open_level = partial(_import_zarr_reader().open_zarr, path)
        segmentation = open_level(level=level)
        for layer in segmentation.layers:
            layer.volume.open_level = open_level
        return segmentation
    with translate_read_errors(path, file_format.title):
        return load_reader(file_format, path).read(path)


def _find_format(path: str) -> Format:
    split = split_extension(path.rstrip("/"))
    file_format = FORMATS[split[1]] if split else None
    if is_url(path):
        if file_format not in (None, _ZARR):
            raise InputError(path, "only Zarr is read from a URL", "Download the file first")
        return _ZARR
    try:
        status = os.stat(path)
    except NotADirectoryError as error:
        if file_format in (None, _ZARR) and (".zip/" in path.lower() or ".ozx/" in path.lower()):
            return _ZARR
        raise InputError(path, "the path does not exist", "Check the path") from error
    except FileNotFoundError as error:
        state = "is a broken symbolic link" if os.path.islink(path) else "does not exist"
        raise InputError(path, f"the path {state}", "Check the path") from error
    except (OSError, ValueError) as error:
        check_input_caused(error, path)
        cause = f"the path cannot be opened ({error})"
        raise InputError(path, cause, "Check the path and its permissions") from error
    if stat.S_ISDIR(status.st_mode):
        markers = (f"{path}/{name}" for name in ZARR_METADATA_FILES)
        if file_format is _ZARR or any(map(os.path.exists, markers)):
            return _ZARR
        if has_dicom_files(path):
            return DICOM
        cause = "the path is a directory, but not a Zarr store or a DICOM export"
        raise InputError(path, cause, "Name a file in it")
    check_file(path, status)
    if file_format is None and classify_file(path):
        return DICOM
    if file_format is None:
        raise InputError(
            path,
            "the file extension is not supported",
            f"Use one of {' '.join(FORMATS)} (for .img or .raw, name the header file)",
        )
    return file_format


def _open_structures(sources: Mapping[str, Any], level: int, name: str) -> Segmentation:
    if not sources:
        raise InputError(name, "the mapping has no structures", "Give at least one mask")
    layers: list[Layer] = []
    notes: dict[str, None] = {}
    for structure, source in sources.items():
        segmentation = open_input(source, level=level, name=f"{name}[{structure!r}]")
        layer = segmentation.layers[0]
        if len(segmentation.layers) > 1 or (segmentation.by_name and len(layer.names) > 1):
            raise InputError(
                segmentation.name,
                f"it has several segments, but was passed as the single structure {structure}",
                "Give the file by itself, so that its segments are matched by name",
            )
        if list_contour_volumes(segmentation):
            cause = f"it is a structure set, but was passed as the single structure {structure}"
            raise InputError(segmentation.name, cause, "Give the file by itself")
        layers.append(Layer(layer.volume, structure=str(structure), cropped=layer.cropped))
        notes.update(dict.fromkeys(segmentation.notes))
    if all(isinstance(source, str | os.PathLike) for source in sources.values()):
        name = os.path.dirname(layers[0].volume.name) or name
    return Segmentation(
        name, tuple(layers), by_name=True, notes=tuple(notes), is_frame=segmentation.is_frame
    )
