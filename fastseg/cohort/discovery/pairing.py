"""Pair predictions with references. The reference defines the list of cases."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fastseg.cohort.discovery.advice import suggest_template
from fastseg.cohort.discovery.affixes import match_names
from fastseg.cohort.discovery.file_index import (
    CaseFileIndex,
    Files,
    choose_case_fields,
    get_first_path,
    index_case_files,
)
from fastseg.cohort.discovery.frame_ids import count_frames_by_series, format_frame_id
from fastseg.cohort.discovery.in_memory import (
    DEFAULT_METHOD,
    group_by_method,
    index_collection,
    is_collection,
)
from fastseg.cohort.discovery.listing import Listing, get_stem, list_volumes
from fastseg.cohort.discovery.manifests import is_data_frame, is_manifest, read_manifest
from fastseg.cohort.discovery.method_names import (
    derive_method_names,
    parse_prediction_arguments,
    validate_path,
)
from fastseg.cohort.discovery.sorting import get_natural_sort_key
from fastseg.errors import FastsegError, InputError
from fastseg.redaction import redact_secrets
from fastseg.settings.keywords import PathText
from fastseg.storage.directories import holds_only_output
from fastseg.storage.tables import Problem
from fastseg.volumes.archives import find_archive_error
from fastseg.volumes.dicom.files import classify_file
from fastseg.volumes.locations import Frame, format_frame
from fastseg.volumes.model import Source, add_images

NO_PREDICTION = "it has no prediction"


@dataclass(frozen=True)
class Case:
    id: str
    reference: Files
    predictions: dict[str, Files | None]  # for every method; None where it has no file
    allows_links: bool = False  # a prediction may link to the reference: one pair, not a cohort
    images: str | None = None  # the scan
    # The template fields of each method's files; those of the reference are under "".
    metadata: dict[str, dict[str, str]] = field(default_factory=dict)

    @property
    def reference_source(self) -> Source:
        """The reference together with its scan, for `open_input`."""
        return add_images(self.reference, self.images)


@dataclass(frozen=True)
class Cohort:
    methods: tuple[str, ...]
    cases: list[Case]
    problems: list[Problem]  # every missing, extra and ambiguous file
    rule: str  # how the files were paired, for the user
    named_methods: tuple[str, ...] = ()  # those that the user named, as in NAME=PATH
    notes: tuple[str, ...] = ()
    has_frames: bool = False  # the cases are the frames of time series


def pair_files(
    reference: Any,
    predictions: Any = (),
    *,
    probabilities: bool = False,
    output_directory: PathText | None = None,
) -> Cohort:
    """Pair files, directories, templates or a manifest's rows, without opening a volume.

    Either side may also be a mapping or a list of cases. A sequence of methods holds command-line
    arguments, each a path or NAME=PATH. `probabilities` prefers `case.npz` to the label file
    beside it. `output_directory` is never taken for a method.
    """
    is_path = not (is_data_frame(reference) or is_collection(reference))
    spec = validate_path(reference) if is_path else "the DataFrame"
    collections: dict[str, CaseFileIndex] = {}
    if isinstance(predictions, Mapping) or not is_path:
        predictions = group_by_method(predictions, reference, _list_case_ids)
    if isinstance(predictions, Mapping):
        method_order = [redact_secrets(str(name)) for name in predictions]
        for name, cases in zip(method_order, predictions.values(), strict=True):
            if is_collection(cases):
                collections[name] = index_collection(cases, name)
        predictions = {name: path for name, path in predictions.items() if not is_collection(path)}
    arguments = [
        (name, list_volumes(path, output_directory))
        for name, path in parse_prediction_arguments(predictions)
    ]
    listing_errors = [error for _, listing in arguments for error in listing.errors]
    manifest_indexes: dict[str, CaseFileIndex] = {}
    fields: list[str] = []
    if is_collection(reference):
        references = index_collection(reference, "reference")
        names = derive_method_names(arguments, "")
        if not references.names:
            raise FastsegError("The reference has no cases.")
    elif not is_path or is_manifest(spec):
        references, manifest_indexes = read_manifest(spec if is_path else reference)
        names = derive_method_names(arguments, spec)
    else:
        listing = _list_references(spec, arguments)
        listing_errors += listing.errors
        fields = choose_case_fields(listing, (item for _, item in arguments))
        references = index_case_files(listing, fields)[""]
        names = derive_method_names(arguments, listing.root)
    if not references.files:
        raise next(iter(references.errors.values()))
    indexes = dict(manifest_indexes)
    for name, (_, method_listing) in zip(names, arguments, strict=True):
        groups = index_case_files(
            method_listing, fields, references.names, probabilities, references.id_parts
        )
        _add_methods(indexes, name, groups, references)
    for name, file_index in collections.items():
        _add_methods(indexes, name, {"": file_index}, references)
    if not indexes:
        specs = ", ".join(method_listing.spec for _, method_listing in arguments)
        message = "No predictions were specified. Pass them after the reference, or in a manifest."
        raise FastsegError(f"No predictions match {specs}." if specs else message)
    matches = {
        method: ({name: name for name in file_index.names}, f"as listed in {spec}")
        if method in manifest_indexes
        else _match_cases(references, file_index)
        for method, file_index in indexes.items()
    }
    if not any(pairs for pairs, _ in matches.values()):
        first_index = next(iter(indexes.values()))
        error = (listing_errors or [_make_pairing_error(references, first_index)])[0]
        raise FastsegError(f"Nothing could be paired. {error}")
    cases, problems = _build_cases(references, indexes, matches)
    reported = {(os.path.abspath(problem.file), problem.cause) for problem in problems}
    unreported = (x for x in listing_errors if (os.path.abspath(x.file), x.cause) not in reported)
    problems += dict.fromkeys(make_problem("", "", error) for error in unreported)
    named_methods = (
        *manifest_indexes,
        *collections.keys() - {DEFAULT_METHOD},
        *(name for name, _ in arguments if name),
    )
    return Cohort(tuple(indexes), cases, problems, _describe_rules(matches), named_methods)


def _list_case_ids(reference: Any) -> set[str]:
    """Return the ids that show whether the keys of a mapping of predictions are cases."""
    if is_collection(reference):
        return index_collection(reference, "reference").names
    if is_data_frame(reference) or is_manifest(validate_path(reference)):
        return set()
    listing = list_volumes(validate_path(reference))
    return {match.fields.get("case", "") for match in listing.matches if listing.parts}


def find_images(directory_or_template: PathText, case_ids: Iterable[str]) -> dict[str, str]:
    """Return the scan path of each case that has one; for nnU-Net, the first channel."""
    ids = set(case_ids)
    listing = list_volumes(validate_path(directory_or_template))
    file_index = next(iter(index_case_files(listing, (), ids).values()), None)
    files = file_index.files if file_index else {}
    if file_index and file_index.is_single_case and len(ids) == 1:
        pairs = dict(zip(ids, files, strict=False))
    else:
        first_channels = {name for name in files if name.endswith("_0000")}
        pairs = max((match_names(ids, names)[0] for names in (files, first_channels)), key=len)
    if not pairs and (frame_counts := count_frames_by_series(ids)):
        return {
            format_frame_id(case, index): format_frame(Frame(path, index, frame_counts[case]))
            for case, path in find_images(directory_or_template, frame_counts).items()
            for index in range(frame_counts[case])
        }
    return {case: get_first_path(files[name]) for case, name in pairs.items()}


def _list_references(spec: str, arguments: list[tuple[str, Listing]]) -> Listing:
    if spec.lower().endswith((".xlsx", ".xls", ".ods")):
        raise InputError(
            spec,
            "a workbook is not a supported manifest format",
            'Save the manifest as "CSV UTF-8"',
        )
    listing = list_volumes(spec)
    if "method" in listing.fields:
        raise FastsegError(
            f"The reference template {spec} contains {{method}}, which is valid only in a"
            " prediction's template. Pass the reference as the first argument."
        )
    if not listing.matches and listing.errors:
        raise listing.errors[0]
    if not listing.matches:
        raise FastsegError(f"No volumes were found in {spec}. {suggest_template(listing)}.")
    skipped = [path for path in listing.unmatched_directories if not holds_only_output(path, None)]
    if skipped and "**" not in listing.parts:
        logging.getLogger("fastseg").warning(
            "Directories without a file that matches the reference's template are not cases:"
            " %d, such as %s.",
            len(skipped),
            redact_secrets(min(skipped)),
        )
    files = [item.root for name, item in arguments if not name and not item.parts]
    if not listing.parts and _is_shell_expansion([listing.root, *files]):
        raise FastsegError(
            "These files look like two patterns that the shell expanded, and would all be scored"
            " against the first. Pass the directories, or quote each pattern. If each file is"
            " a method, name it: NAME=PATH."
        )
    return listing


def _is_shell_expansion(files: list[str]) -> bool:
    """Whether `files` look like the shell's expansion of `gt/* pred/*`."""
    directory_counts = Counter(map(os.path.dirname, files))
    if len(directory_counts) == 1 or directory_counts[os.path.dirname(files[0])] == 1:
        return False
    return len(set(map(get_stem, files))) < len(files) or min(directory_counts.values()) > 1


def _add_methods(
    indexes: dict[str, CaseFileIndex],
    name: str,
    groups: dict[str, CaseFileIndex],
    references: CaseFileIndex,
) -> None:
    for method in sorted(groups, key=get_natural_sort_key):
        if method and groups[method].files == references.files:
            continue  # `data/{method}` also finds `data/reference`
        full_name = "/".join(filter(None, (name, method)))
        if indexes.setdefault(full_name, groups[method]) is not groups[method]:
            raise FastsegError(f"Duplicate method name {full_name!r}. Name each as NAME=PATH.")


def _match_cases(
    references: CaseFileIndex, file_index: CaseFileIndex
) -> tuple[dict[str, str], str]:
    # One patient's directory may hold only a structure set, whose file name is arbitrary.
    paths = list(file_index.files.values())
    is_one_structure_set = len(paths) == 1 and classify_file(str(paths[0])) == "structure_set"
    if references.is_single_case and (file_index.is_single_case or is_one_structure_set):
        return dict(zip(references.names, file_index.names, strict=False)), "as given"
    if references.has_explicit_ids and file_index.has_explicit_ids:
        return {name: name for name in references.names & file_index.names}, "by case id"
    return match_names(references.names, file_index.names)


def _build_cases(
    references: CaseFileIndex,
    indexes: dict[str, CaseFileIndex],
    matches: dict[str, tuple[dict[str, str], str]],
) -> tuple[list[Case], list[Problem]]:
    ids = sorted(references.files, key=get_natural_sort_key)
    cases = [
        Case(case, references.files[case], dict.fromkeys(indexes), references.is_single_case)
        for case in ids
    ]
    for case in cases:
        if fields := references.metadata.get(case.id):
            case.metadata[""] = fields
    problems = [
        make_problem("", case, references.errors[case]) for case in sorted(references.errors)
    ]
    for method, file_index in indexes.items():
        pairs, _ = matches[method]
        if not pairs:
            problems.append(make_problem(method, "", _make_pairing_error(references, file_index)))
        for case in cases:
            name = pairs.get(case.id)
            if name in file_index.files:
                case.predictions[method] = file_index.files[name]
                if fields := file_index.metadata.get(name):
                    case.metadata[method] = fields
            elif name in file_index.errors:
                problems.append(make_problem(method, case.id, file_index.errors[name]))
            else:
                remedy = "Add one; until then the case has the worst scores"
                problems.append(
                    Problem(method, case.id, file_index.location, NO_PREDICTION, remedy)
                )
        unmatched_names = (
            file_index.names - set(pairs.values())
            if pairs and not references.is_single_case
            else ()
        )
        for name in sorted(unmatched_names, key=get_natural_sort_key):
            file = (
                get_first_path(file_index.files[name])
                if name in file_index.files
                else file_index.errors[name].file
            )
            remedy = "Check its name, or add its reference"
            problems.append(Problem(method, name, file, "it has no reference", remedy))
    return cases, problems


def make_problem(method: str, case: str, error: InputError) -> Problem:
    return Problem(method, case, error.file, error.cause, error.remedy)


def _make_pairing_error(references: CaseFileIndex, file_index: CaseFileIndex) -> InputError:
    path = os.path.expanduser(file_index.location).removesuffix("/{case}")
    path = path if os.path.exists(path) else f"{path}.zip"  # `{method}` also matches a zip's stem
    if error := find_archive_error(path):
        return error
    if not file_index.names:
        remedy = (
            "Check the path and the file extension. A template without an extension matches any"
            " format; for subdirectories, use one such as '{case}/seg' or '{method}/{case}'"
        )
        return InputError(file_index.location, "no predictions match this path", remedy)
    prediction_names, reference_names = (
        ", ".join(sorted(item.names, key=get_natural_sort_key)[:3])
        for item in (file_index, references)
    )
    cause = (
        f"the prediction names ({prediction_names}) do not pair one to one"
        f" with the reference names ({reference_names})"
    )
    return InputError(
        file_index.location,
        cause,
        "Use a template such as 'directory/{case}_pred.nii.gz', or a CSV manifest",
    )


def _describe_rules(matches: dict[str, tuple[dict[str, str], str]]) -> str:
    methods_by_rule: dict[str, list[str]] = {}
    for method, (pairs, rule) in matches.items():
        if pairs:
            methods_by_rule.setdefault(rule, []).append(method)
    if len(methods_by_rule) == 1:
        return next(iter(methods_by_rule))
    return "; ".join(f"{rule} ({', '.join(methods)})" for rule, methods in methods_by_rule.items())
