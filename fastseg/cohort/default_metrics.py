"""The default metrics of a cohort whose references have no voxel spacing."""

from contextlib import suppress
from dataclasses import replace

from fastseg.cohort.discovery.file_index import Files, get_first_path
from fastseg.cohort.discovery.pairing import Cohort
from fastseg.errors import FastsegError
from fastseg.settings.model import Settings
from fastseg.settings.overlap_defaults import NO_SPACING_NOTE, select_overlap_metrics
from fastseg.volumes.dicom.files import classify_file
from fastseg.volumes.opening import is_dicom_directory, open_input


def apply_default_metrics(cohort: Cohort, settings: Settings) -> tuple[Cohort, Settings]:
    """Keep only the overlap metrics if no reference has a spacing.

    If some have one, each of the others stays a problem, because its distances would be blank.
    """
    has_readable_reference = False
    for case in cohort.cases:
        with suppress(FastsegError):  # scoring reports it
            if _has_spacing(case.reference, settings.level):
                return cohort, settings
            has_readable_reference = True
    if not has_readable_reference:
        return cohort, settings
    return replace(cohort, notes=(*cohort.notes, NO_SPACING_NOTE)), select_overlap_metrics(settings)


def _has_spacing(files: Files, level: int) -> bool:
    path = get_first_path(files)
    if path.lower().endswith((".png", ".jpg", ".jpeg", ".npy")):
        return False
    # DICOM always has one, though a structure set takes it from its scan.
    if path.lower().endswith(".dcm") or is_dicom_directory(path) or classify_file(path):
        return True
    return open_input(files, level=level).grid.spacing is not None
