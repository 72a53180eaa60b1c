"""Classify DICOM files by their SOP class, without importing pydicom.

Exports name their files arbitrarily and often without an extension, so the content decides.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

FileKind = Literal["structure_set", "segmentation", "image", "other"]

# The first storage UID in a file is its MediaStorageSOPClassUID, or else its SOPClassUID.
_STORAGE_CLASS = re.compile(rb"1\.2\.840\.10008\.5\.1\.4\.1\.1\.([\d.]+)")
_KIND_BY_CLASS: dict[bytes, FileKind] = {
    b"481.3": "structure_set",
    **dict.fromkeys((b"66.4", b"66.7"), "segmentation"),
    # CT, MR and PET, each also enhanced and legacy-converted.
    **dict.fromkeys(b"2 2.1 2.2 4 4.1 4.4 128 128.1 130".split(), "image"),
}
_PREFIX_BYTES = 1024
_DICOM_NAME = re.compile(r"[^.]+|.*\.(dcm|dicom|ima|rtss|rtstruct|\d+)", re.IGNORECASE)
_MAX_DEPTH = 3  # study, series and one more level below a patient's directory
_MAX_PATIENT_SUBDIRECTORIES = 16
_MAX_SIBLING_STRUCTURE_SETS = 32  # a directory with more is a cohort, not one patient's export


def classify_file(path: str) -> FileKind | None:
    """Return the kind of a DICOM file; None for any other file, or one that cannot be read."""
    with suppress(OSError, ValueError):
        if _DICOM_NAME.fullmatch(os.path.basename(path)) and os.path.isfile(path):
            with open(path, "rb") as file:
                prefix = file.read(_PREFIX_BYTES)
            # Some planning systems omit the preamble, and start with group 2 or group 8.
            is_dicom = prefix[128:132] == b"DICM" or prefix[:2] in (b"\x02\0", b"\x08\0")
            if is_dicom and (match := _STORAGE_CLASS.search(prefix)):
                return _KIND_BY_CLASS.get(match[1], "other")
    return None


def iterate_dicom_files(directory: str, depth: int = _MAX_DEPTH) -> Iterator[tuple[str, FileKind]]:
    """Yield the path and kind of each DICOM file, down to `depth` levels of subdirectories."""
    files, subdirectories = _list_entries(directory)
    for path in files:
        if kind := classify_file(path):
            yield path, kind
    for subdirectory in subdirectories if depth else ():
        yield from iterate_dicom_files(subdirectory, depth - 1)


def list_dicom_files(directory: str, kind: FileKind) -> list[str]:
    return [path for path, file_kind in iterate_dicom_files(directory) if file_kind == kind]


def has_dicom_files(directory: str, *kinds: FileKind) -> bool:
    """Whether `directory` holds a DICOM file of one of `kinds`; by default, of any kind."""
    return any(not kinds or kind in kinds for _, kind in iterate_dicom_files(directory))


def iterate_own_images(path: str) -> Iterator[str]:
    """Yield the image files in an export directory, or those next to a structure set's file."""
    is_directory, structure_set_count = os.path.isdir(path), 0
    directory = path if is_directory else os.path.dirname(path) or os.curdir
    for file, kind in iterate_dicom_files(directory, _MAX_DEPTH if is_directory else 0):
        structure_set_count += kind == "structure_set"
        if structure_set_count > _MAX_SIBLING_STRUCTURE_SETS:
            return
        if kind == "image":
            yield file


def list_sibling_images(path: str) -> list[str]:
    """Return the images next to `path` if it is a structure set, whose grid they define."""
    return list(iterate_own_images(path)) if classify_file(path) == "structure_set" else []


def is_single_export(directory: str) -> bool:
    """Whether `directory` holds one patient's files, rather than one entry per case."""
    counts: Counter[FileKind] = Counter()
    for _, kind in iterate_dicom_files(directory, depth=0):
        counts[kind] += 1
        if counts["structure_set"] + counts["segmentation"] > _MAX_SIBLING_STRUCTURE_SETS:
            return False
    if counts["image"] or (counts["other"] and counts["structure_set"] == 1):
        return counts["segmentation"] < 2 or counts["structure_set"] > 0
    subdirectories = _list_entries(directory)[1]
    if len(subdirectories) > _MAX_PATIENT_SUBDIRECTORIES:
        return False
    # One subdirectory per series: a patient's directory would hold both kinds of file.
    for subdirectory in subdirectories:
        series_counts = Counter(kind for _, kind in iterate_dicom_files(subdirectory))
        if series_counts["image"] and series_counts["structure_set"]:
            return False
        counts += series_counts
    return counts["structure_set"] == 1 and counts["image"] > 0


def _list_entries(directory: str) -> tuple[list[str], list[str]]:
    """Return the paths of the files that may be DICOM, and those of the subdirectories."""
    files, subdirectories = [], []
    with suppress(OSError, ValueError), os.scandir(directory) as entries:
        for entry in entries:
            if entry.name.startswith((".", "__MACOSX")) or entry.name.endswith(".zarr"):
                continue
            if entry.is_dir():
                subdirectories.append(entry.path)
            elif _DICOM_NAME.fullmatch(entry.name):
                files.append(entry.path)
    return sorted(files), sorted(subdirectories)
