"""Validate the destination of a conversion, and assign a store to each source."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from fastseg.cohort.discovery.file_index import CaseFileIndex, index_case_files
from fastseg.cohort.discovery.listing import Listing, is_store, list_volumes
from fastseg.cohort.discovery.sorting import get_natural_sort_key
from fastseg.cohort.store_conversion import ConversionWarning
from fastseg.errors import FastsegError
from fastseg.settings.boundary import translate_flags
from fastseg.storage.tables import Problem
from fastseg.volumes.locations import is_url
from fastseg.volumes.model import Source
from fastseg.volumes.opening import split_extension
from fastseg.volumes.zarr.zip import ZIP_SUFFIXES

EXTENSION = ".ome.zarr"


class ConversionJob(NamedTuple):
    method: str
    id: str
    source: Source
    store: Path


def validate_destination(destination: str | os.PathLike[str]) -> str:
    text = os.path.expanduser(destination)
    if not text or is_url(text) or text.lower().endswith(ZIP_SUFFIXES):
        raise FastsegError(
            f"Cannot write to {text!r}. Name a local directory, and copy it afterwards."
        )
    if (split := split_extension(text.rstrip("/"))) and not split[1].endswith(".zarr"):
        raise FastsegError(f"Only OME-Zarr is written. Name it {split[0]}{EXTENSION}.")
    for parent in Path(text).absolute().parents:
        if is_store(str(parent)):
            raise FastsegError(
                f"{text} lies inside the store {parent}. Choose another destination."
            )
    return text


def plan_jobs(source: Source, destination: str) -> tuple[list[ConversionJob], list[Problem], bool]:
    """Return the jobs, the problems of unusable cases, and whether `source` is one volume."""
    target = Path(destination)
    if not isinstance(source, str | os.PathLike):
        return [ConversionJob("", "", source, target)], [], True
    listing = list_volumes(os.fspath(source))
    if not listing.matches:
        raise FastsegError(
            f"No volumes were found in {listing.spec}."
            " For one directory per case, use a template such as"
            " 'directory/{case}/seg.nii.gz', with {label} where each structure has a file."
        )
    sides = index_case_files(listing)
    single = "" in sides and sides[""].is_single_case
    is_store_path = target.name.lower().endswith(".zarr") or is_store(destination)
    if single and (is_store_path or not (target.is_dir() or destination.endswith(("/", os.sep)))):
        if sides[""].errors:
            raise next(iter(sides[""].errors.values()))
        return [ConversionJob("", *next(iter(sides[""].files.items())), target)], [], True
    if is_store_path or target.is_file():
        raise FastsegError(
            f"A cohort needs a directory of stores, but {target} is a file or a store."
        )
    _check_destination(listing, [target / method for method in sides])
    _warn_of_probabilities(listing, sides)
    jobs, problems = [], [Problem("", "", *error.args) for error in listing.errors]
    for method, side in sorted(sides.items()):
        if not side.names:
            cause = "it holds no volumes, so the converted cohort lacks this method"
            problems.append(Problem(method, "", side.location, cause, "Add its predictions"))
        for case in sorted(side.files, key=get_natural_sort_key):
            jobs.append(
                ConversionJob(method, case, side.files[case], target / method / (case + EXTENSION))
            )
        problems += [Problem(method, case, *error.args) for case, error in side.errors.items()]
    return jobs, problems, single and not problems


def _check_destination(listing: Listing, directories: list[Path]) -> None:
    """Refuse a directory in which scoring the source would find the stores too."""
    if is_url(listing.root):
        return
    root = Path(listing.root).resolve()
    # The directories that hold a source, at any depth below the fixed part of the template.
    occupied = {root}
    for parent in {Path(match.path).parent for match in listing.matches}:
        ancestors = [each for each in parent.parents if each.is_relative_to(listing.root)]
        occupied.update(each.resolve() for each in (parent, *ancestors))
    matches_any = any("{method}" in part or part == "**" for part in listing.parts[:-1][:1])
    for directory in map(Path.resolve, directories):
        if directory in occupied or (matches_any and directory.is_relative_to(root)):
            raise FastsegError(
                f"{directory} is among the sources {listing.spec}, so each case would be there"
                " twice. Choose a destination outside them."
            )


def _warn_of_probabilities(listing: Listing, sides: Mapping[str, CaseFileIndex]) -> None:
    """A case is one store, so a label file displaces the .npz that nnU-Net saves beside it."""
    used = {path for side in sides.values() for path in side.files.values() if type(path) is str}
    skipped = sorted(
        {match.path for match in listing.matches if match.path.lower().endswith(".npz")} - used
    )
    if skipped and "label" not in listing.fields:
        template = "/".join([listing.root, *listing.parts]).removesuffix(".*") + ".npz"
        message = (
            f"The probabilities in {len(skipped):,} .npz file(s), such as {skipped[0]}, were not"
            " converted; the label files beside them were. For soft metrics or --threshold,"
            f" convert '{template}' to another directory."
        )
        warnings.warn(translate_flags(message), ConversionWarning, stacklevel=6)
