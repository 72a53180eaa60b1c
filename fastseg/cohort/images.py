"""Gives each case its scan, and checks the cases whose structure sets must borrow a grid."""

import os
from contextlib import suppress
from dataclasses import replace

from fastseg.cohort.discovery.pairing import Case, Cohort, find_images, make_problem
from fastseg.engine.alignment import align_layers
from fastseg.engine.contours.grids import IMAGES_REMEDY, NO_GRID_CAUSE, find_grid_source
from fastseg.errors import FastsegError, InputError
from fastseg.settings.keywords import PathText
from fastseg.settings.model import Settings
from fastseg.storage.tables import Problem
from fastseg.volumes.dicom.files import classify_file, has_dicom_files, iterate_own_images
from fastseg.volumes.model import Layer, Segmentation
from fastseg.volumes.opening import is_dicom_directory, open_input


def assign_images(cohort: Cohort, images: PathText | None) -> Cohort:
    """Return `cohort` with each case's scan from the directory or template `images`."""
    if images is None:
        return cohort
    if not isinstance(images, str | os.PathLike):
        raise FastsegError(f"A cohort's --images must be a path, got {type(images).__name__}.")
    scans = find_case_images(images, [case.id for case in cohort.cases])
    problems = [describe_missing_scan(x.id, images) for x in cohort.cases if x.id not in scans]
    cases = [replace(case, images=scans.get(case.id)) for case in cohort.cases]
    return replace(cohort, cases=cases, problems=cohort.problems + problems)


def describe_missing_scan(case_id: str, images: PathText) -> Problem:
    cause, remedy = "--images has no scan for this case", "Add it, or check its name"
    return Problem("", case_id, os.fspath(images), cause, remedy)


def find_case_images(images: PathText, case_ids: list[str]) -> dict[str, str]:
    """As `find_images`, but raise if no case has a scan."""
    if scans := find_images(images, case_ids):
        return scans
    raise FastsegError(
        f"--images {os.fspath(images)} contains no scan that matches a case id"
        f" ({', '.join(case_ids[:3])}). It needs one volume or one DICOM directory per case; for"
        " other names, use a template such as 'scans/{case}/CT'."
    )


def drop_cases_without_grid(cohort: Cohort, settings: Settings) -> Cohort:
    """Report and drop each case whose structure set has no scan, nor one grid to borrow."""
    errors = {case.id: error for case in cohort.cases if (error := _check_grid(case, settings))}
    if not errors:
        return cohort
    cases = [case for case in cohort.cases if case.id not in errors]
    if not cases:
        raise next(iter(errors.values()))
    problems = [make_problem("", case, error) for case, error in errors.items()]
    return replace(cohort, cases=cases, problems=cohort.problems + problems)


def _check_grid(case: Case, settings: Settings) -> InputError | None:
    path = case.reference
    if case.images is not None or not isinstance(path, str) or not _is_bare_structure_set(path):
        return None
    volumes = []
    for files in filter(None, case.predictions.values()):
        with suppress(InputError):  # scoring reports it, as an invalid prediction
            prediction = open_input(files, level=settings.level)
            if (volume := find_grid_source(prediction)) is None:
                return InputError(path, NO_GRID_CAUSE, IMAGES_REMEDY)
            layer = Layer(volume, cropped=prediction.layers[0].cropped)
            volumes.append(Segmentation(prediction.name, (layer,)))
    volumes.sort(key=lambda volume: volume.layers[0].cropped)
    for other in volumes[1:]:
        try:
            align_layers(volumes[0], other, Settings())
        except InputError:
            cause = (
                f"a structure set has no grid, and the predictions {volumes[0].name} and"
                f" {other.name} do not share one"
            )
            return InputError(path, cause, IMAGES_REMEDY)
    return None


def _is_bare_structure_set(path: str) -> bool:
    is_structure_set = classify_file(path) == "structure_set" or (
        is_dicom_directory(path) and has_dicom_files(path, "structure_set")
    )
    return is_structure_set and not any(iterate_own_images(path))
