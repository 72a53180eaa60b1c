"""A DICOM file, or a patient's export directory: selects the structure set or segmentation."""

import os

from fastseg.errors import InputError
from fastseg.volumes.dicom.files import classify_file, iterate_dicom_files, list_dicom_files
from fastseg.volumes.dicom.structure_set import read_structure_set
from fastseg.volumes.formats import dicom_seg
from fastseg.volumes.model import Segmentation


def read(path: str) -> Segmentation:
    directory = path if os.path.isdir(path) else None
    file = _select_file(path) if directory else path
    if classify_file(file) == "structure_set":
        return read_structure_set(file, directory)
    return dicom_seg.read(file)


def list_companion_files(path: str) -> list[str]:
    return [file for file, _ in iterate_dicom_files(path)]


def _select_file(directory: str) -> str:
    files, title = list_dicom_files(directory, "structure_set"), "structure sets"
    if not files:
        files, title = list_dicom_files(directory, "segmentation"), "DICOM segmentations"
    if not files:
        raise InputError(
            directory,
            "it holds DICOM files, but no structure set (RTSTRUCT) or segmentation (SEG)",
            "Export the structure set into it; a scan belongs in --images",
        )
    if len(files) > 1:
        names = ", ".join(os.path.relpath(file, directory) for file in files[:5])
        raise InputError(
            directory,
            f"it holds {len(files)} {title} ({names}{', ...' * (len(files) > 5)})",
            "Keep one, or select it with a template such as '{case}/RS*approved.dcm' or a manifest",
        )
    return files[0]
