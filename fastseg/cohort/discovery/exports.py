"""Recognize DICOM export directories, which are cases although they are not files."""

import os
from collections.abc import Sequence

from fastseg.volumes.dicom.files import FileKind, has_dicom_files
from fastseg.volumes.locations import is_url
from fastseg.volumes.opening import split_extension

_AUXILIARY_EXTENSIONS = (".png", ".jpg", ".jpeg", ".zip")  # previews and archives imply no cohort


def select_export_directories(directory: str, entries: Sequence[tuple[str, str, bool]]) -> set[str]:
    """Return the names of the (key, name, is_directory) `entries` that are DICOM exports.

    Next to volumes, only a directory with a structure set counts: others hold their scans.
    """
    names = [
        name for _, name, is_directory in entries if is_directory and not name.endswith(".zarr")
    ]
    if not names or is_url(directory):
        return set()
    splits = (split_extension(name) for _, name, _ in entries)
    has_volumes = any(split and split[1] not in _AUXILIARY_EXTENSIONS for split in splits)
    kinds: list[FileKind] = ["structure_set"] if has_volumes else []
    return {name for name in names if has_dicom_files(os.path.join(directory, name), *kinds)}
