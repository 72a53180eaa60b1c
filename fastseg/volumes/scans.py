"""Open the scan that gives a structure set or a cropped segmentation its grid."""

import os
from contextlib import suppress
from dataclasses import replace

from fastseg.errors import InputError
from fastseg.volumes.contours import list_contour_volumes
from fastseg.volumes.dicom.files import classify_file, iterate_own_images, list_dicom_files
from fastseg.volumes.model import Segmentation, Source, Volume
from fastseg.volumes.opening import DICOM, is_dicom_directory, load_reader, open_input


def attach_scan(segmentation: Segmentation, level: int = 0) -> Segmentation:
    """Return `segmentation` with its `images` opened as `scan`, or else its export's series."""
    if segmentation.images is not None:
        return replace(segmentation, scan=open_scan(segmentation.images, level, segmentation))
    contours = list_contour_volumes(segmentation)
    if contours and (paths := list(iterate_own_images(export_path := contours[0].export_path))):
        directory = export_path if os.path.isdir(export_path) else os.path.dirname(export_path)
        return replace(segmentation, scan=_read_series(directory or ".", paths, segmentation))
    return segmentation


def open_scan(source: Source, level: int = 0, segmentation: Segmentation | None = None) -> Volume:
    """Open any volume or a DICOM series. Of several series, `segmentation` selects one."""
    path = os.path.expanduser(source) if isinstance(source, str | os.PathLike) else ""
    if classify_file(path) == "image":
        cause = "it is one file of a DICOM series"
        raise InputError(path, cause, "Give --images the directory that holds the series")
    if is_dicom_directory(path) and (paths := list_dicom_files(path, "image")):
        if segmentation is None:
            with suppress(InputError):  # the directory need not hold a structure set
                segmentation = open_input(path)
        return _read_series(path, paths, segmentation)
    scan = open_input(source, level=level, name="images")
    if list_contour_volumes(scan):
        cause = "it holds a structure set, but no CT, MR or PET images"
        raise InputError(path, cause, "Give --images a DICOM series or a volume")
    return scan.layers[0].volume


def _read_series(name: str, paths: list[str], segmentation: Segmentation | None) -> Volume:
    load_reader(DICOM, name)  # reports that pydicom is not installed

    from fastseg.volumes.dicom.series import read_series

    layers = segmentation.layers if segmentation else ()
    contours = list_contour_volumes(segmentation) if segmentation else []
    frames = {layer.volume.frame_of_reference for layer in layers}
    return read_series(name, paths, contours[0].series_uids if contours else (), frames)
