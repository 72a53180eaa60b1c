"""DICOM RTSTRUCT: named contours in patient coordinates, without a grid."""

import os
from collections import defaultdict

import numpy as np
import pydicom
from pydicom.dataelem import RawDataElement

from fastseg.errors import InputError
from fastseg.volumes.contours import ContourVolume
from fastseg.volumes.dicom.datasets import get_raw_value, parse_decimals, translate_dicom_errors
from fastseg.volumes.formats.grids import LPS
from fastseg.volumes.limits import DAMAGED_REMEDY, MAX_LAYERS, MAX_PLANE_BYTES, check_limit
from fastseg.volumes.model import Layer, Segmentation

_GEOMETRIC_TYPE, _POINT_COUNT, _CONTOUR_DATA = 0x30060042, 0x30060046, 0x30060050
_CLOSED_TYPES = (b"CLOSED_PLANAR", b"CLOSEDPLANAR_XOR")
_OPEN_TYPES = (b"POINT", b"OPEN_PLANAR", b"OPEN_NONPLANAR")
_UNDEFINED_LENGTH = 0xFFFFFFFF


def read_structure_set(path: str, export_directory: str | None = None) -> Segmentation:
    """Return one layer per ROI, except those that hold only points or open lines."""
    with translate_dicom_errors(path, "DICOM RTSTRUCT"):
        check_limit(os.path.getsize(path), MAX_PLANE_BYTES, "bytes of contours", path)
        dataset = pydicom.dcmread(path, force=True)
        _check_complete(dataset, path)
        contours, open_numbers = _read_contours(dataset, path)
        rois = {int(roi.ROINumber): roi for roi in dataset.StructureSetROISequence}
        check_limit(len(rois), MAX_LAYERS, "structures", path)
        if len(rois) < len(dataset.StructureSetROISequence):
            raise InputError(path, "two structures have the same ROINumber", DAMAGED_REMEDY)
        if unknown_numbers := contours.keys() - rois.keys():
            cause = f"contours refer to ROINumber {min(unknown_numbers)}, which has no name"
            raise InputError(path, cause, DAMAGED_REMEDY)
        names = {
            number: _get_text(roi, "ROIName") or f"ROI {number}" for number, roi in rois.items()
        }
        series_uids = _list_referenced_series(dataset)
        is_from_rt_utils = _get_text(dataset, "ManufacturerModelName") == "rt-utils"
        layers = []
        for number, roi in rois.items():
            if contours[number] or number not in open_numbers:
                volume = ContourVolume(
                    path, contours[number], export_directory or path, series_uids, is_from_rt_utils
                )
                volume.frame_of_reference = _get_text(roi, "ReferencedFrameOfReferenceUID")
                is_drawn = bool(contours[number])
                layers.append(
                    Layer(volume, structure=names[number], number=number, is_annotated=is_drawn)
                )
    if not layers:
        raise InputError(path, "it has no structure with closed contours", "Export the structures")
    skipped = ", ".join(sorted(names[number] for number in open_numbers & names.keys()))
    notes = (f"points and open lines enclose no volume, and were skipped in {skipped}",)
    return Segmentation(path, tuple(layers), by_name=True, notes=notes if skipped else ())


def _get_text(dataset: pydicom.Dataset, keyword: str) -> str:
    value = dataset.get(keyword) or ""
    return (value if isinstance(value, str) else "\\".join(value)).strip()


def _check_complete(dataset: pydicom.Dataset, path: str) -> None:
    """pydicom reads a truncated file without an error."""
    is_truncated = any(
        isinstance(element, RawDataElement)
        and element.length not in (_UNDEFINED_LENGTH, len(element.value or b""))
        for element in dataset.elements()
    )
    if is_truncated or "ROIContourSequence" not in dataset:
        raise InputError(path, "the file is truncated, or lacks ROIContourSequence", DAMAGED_REMEDY)


def _read_contours(
    dataset: pydicom.Dataset, path: str
) -> tuple[dict[int, list[np.ndarray]], set[int]]:
    """Return the closed contours in RAS by ROI number, and the ROIs that have other contours."""
    contours: dict[int, list[np.ndarray]] = defaultdict(list)
    open_numbers = set()
    for item in dataset.ROIContourSequence:
        number = int(item.ReferencedROINumber)
        for contour in item.get("ContourSequence") or ():
            geometric_type = get_raw_value(contour, _GEOMETRIC_TYPE).upper()
            if geometric_type in _OPEN_TYPES:
                open_numbers.add(number)
                continue
            if geometric_type not in _CLOSED_TYPES:
                cause = f"a contour of ROINumber {number} has an unknown ContourGeometricType"
                raise InputError(path, cause, DAMAGED_REMEDY)
            values = parse_decimals(get_raw_value(contour, _CONTOUR_DATA))
            point_count = int(get_raw_value(contour, _POINT_COUNT) or len(values) // 3)
            if len(values) != 3 * point_count:
                cause = (
                    f"a contour of ROINumber {number} declares {point_count} points, but has"
                    f" {len(values)} coordinates"
                )
                raise InputError(path, cause, DAMAGED_REMEDY)
            if point_count:
                contours[number].append(values.reshape(-1, 3) * LPS)
    return contours, open_numbers


def _list_referenced_series(dataset: pydicom.Dataset) -> frozenset[str]:
    return frozenset(
        _get_text(series, "SeriesInstanceUID")
        for frame in dataset.get("ReferencedFrameOfReferenceSequence") or ()
        for study in frame.get("RTReferencedStudySequence") or ()
        for series in study.get("RTReferencedSeriesSequence") or ()
    )
