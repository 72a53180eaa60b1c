"""Index the files of the reference or of one method by case and, optionally, by structure."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from fastseg.cohort.discovery.listing import Listing, PathMatch, get_stem, remove_fields
from fastseg.cohort.discovery.slices import index_slices
from fastseg.errors import FastsegError, InputError
from fastseg.redaction import remove_credentials
from fastseg.volumes.model import normalize_name

Files = str | dict[str, str]  # one volume, one mask per structure, or one image per slice
_Parse = tuple[str, str, str, str]  # a path's method, case, structure and slice
_IdParts = set[tuple[str, ...]]  # the values that are joined into a case id, for each parse


@dataclass
class CaseFileIndex:
    location: str  # the path or template, for error messages
    files: dict[str, Files] = field(default_factory=dict)
    errors: dict[str, InputError] = field(default_factory=dict)  # cases without usable files
    is_single_case: bool = False  # the path names one case directly
    has_explicit_ids: bool = False  # the user wrote them, so no affix rule applies
    metadata: dict[str, dict[str, str]] = field(default_factory=dict)  # each case's other fields
    id_parts: dict[str, _IdParts] = field(default_factory=dict)

    @property
    def names(self) -> set[str]:
        return self.files.keys() | self.errors.keys()


def get_first_path(files: Files) -> str:
    return files if isinstance(files, str) else next(iter(files.values()))


def map_paths(function: Callable[[str], str], files: Files) -> Files:
    if isinstance(files, str):
        return function(files)
    return {structure: function(path) for structure, path in files.items()}


def _get_case_fields(listing: Listing) -> list[str]:
    return [name for name in listing.fields if name not in ("label", "method", "slice")]


def choose_case_fields(reference: Listing, predictions: Iterable[Listing]) -> list[str]:
    """Return the fields that form a case id, omitting those not needed to make ids unique."""
    fields = _get_case_fields(reference)
    if "case" not in fields or len(fields) == 1:
        return fields
    named_fields = {name for listing in predictions for name in listing.fields}
    reduced_fields = [name for name in fields if name == "case" or name in named_fields]

    def count_ids(names: list[str]) -> int:
        return len({tuple(match.fields[name] for name in names) for match in reference.matches})

    return reduced_fields if count_ids(reduced_fields) == count_ids(fields) else fields


def index_case_files(
    listing: Listing,
    fields: Sequence[str] = (),
    reference_ids: Collection[str] = (),
    probabilities: bool = False,
    reference_id_parts: Mapping[str, _IdParts] | None = None,
) -> dict[str, CaseFileIndex]:
    """Return one index per value of `{method}`, or a single one under the key "".

    Case ids consist of the reference's `fields` if the listing has all of them. `reference_ids`
    disambiguate a path that matches the template in several ways. A case is an error if its files,
    or they and `reference_id_parts`, get one id from different values.
    """
    listing_fields = _get_case_fields(listing)
    if not fields or not set(fields) <= set(listing_fields):
        reference_id_parts = None  # the ids are composed differently
        fields = ["case"] if "case" in listing_fields else listing_fields
    is_single_case = not listing_fields and not any(
        wildcard in part for part in listing.parts for wildcard in "*?"
    )
    has_slices = "slice" in listing.fields
    by_stem = not (fields or "label" in listing.fields or has_slices) and _has_unique_stems(listing)
    parses: dict[str, dict[_Parse, dict[str, str]]] = defaultdict(dict)
    id_parts: dict[tuple[str, str], _IdParts] = defaultdict(set)
    for match in listing.matches:
        if fields:
            parts = [match.fields[name] for name in fields]
        else:
            parts = [get_stem(listing.root)] if is_single_case else _list_id_parts(match, by_stem)
        case = "_".join(parts)
        id_parts[match.path, case].add(tuple(parts))
        method, label, number = (match.fields.get(key, "") for key in ("method", "label", "slice"))
        parses[match.path][method, case, label, number] = match.fields
    methods = listing.methods if "method" in listing.fields else {""}
    paths: dict[str, dict[str, list[tuple[str, str, str]]]] = {name: {} for name in methods}
    metadata_fields = [name for name in listing_fields if name != "case"]
    metadata: dict[str, dict[str, dict[str, str]]] = defaultdict(dict)
    for path, candidates in parses.items():
        method, case, label, number = parse = _resolve_ambiguity(
            path, set(candidates), reference_ids
        )
        paths.setdefault(method, {}).setdefault(case, []).append((label, number, path))
        for name in metadata_fields:
            values, value = metadata[method].setdefault(case, {}), candidates[parse][name]
            if values.setdefault(name, value) != value:
                values[name] = ""  # it varies among the case's files
    indexes = {}
    for method, cases in paths.items():
        file_index = indexes[method] = CaseFileIndex(
            listing.spec.replace("{method}", method),
            is_single_case=is_single_case,
            metadata=metadata[method],
        )
        for case, entries in cases.items():
            try:
                file_index.id_parts[case] = _intersect_id_parts(
                    {path: id_parts[path, case] for _, _, path in entries},
                    (reference_id_parts or {}).get(case),
                )
                if has_slices:
                    file_index.files[case] = index_slices(entries)
                else:
                    files = [(label, path) for label, _, path in entries]
                    add_case(file_index, case, _drop_auxiliary_files(files, probabilities))
            except InputError as error:
                file_index.errors[case] = error
    return indexes


def _intersect_id_parts(parts_by_path: dict[str, _IdParts], common: _IdParts | None) -> _IdParts:
    """Return the parses that all paths share with `common`. Raise InputError if there is none."""
    for path, parts in sorted(parts_by_path.items()):
        if common and common.isdisjoint(parts):
            raise InputError(
                path,
                f"{'/'.join(min(parts))} and {'/'.join(min(common))} are different cases, but both"
                f" are joined into the case id {'_'.join(min(parts))}",
                "Rename one of them, or give each case its id in a CSV manifest",
            )
        common = parts & (common or parts)
    return common or set()


def add_case(file_index: CaseFileIndex, case: str, entries: Iterable[tuple[str, str]]) -> None:
    """Add a case's (structure, path) pairs to `file_index`; the structure is "" for a label map."""
    entries_by_label: dict[str, tuple[str, str]] = {}
    for label, path in sorted(entries):
        _, first_path = entries_by_label.setdefault(normalize_name(label), (label, path))
        if first_path != path or (label and "" in entries_by_label):
            subject = f"structure {label}" if label and first_path != path else f"case {case}"
            other_path = first_path if first_path != path else entries_by_label[""][1]
            remedy = "Remove one, or select one with a template such as {case}.nii.gz"
            if os.path.basename(path) == os.path.basename(other_path):
                remedy = (
                    "Remove one, or narrow the template, as in fold_?/ to leave out fold_all/;"
                    " if each directory is a method, write {method} for its name"
                )
            file_index.errors[case] = InputError(
                path, f"duplicate {subject}: also in {other_path}", remedy
            )
            return
    file_index.files[case] = (
        entries_by_label[""][1] if "" in entries_by_label else dict(entries_by_label.values())
    )


def _has_unique_stems(listing: Listing) -> bool:
    """Whether the file stems that a glob matches are unique without their directories."""
    locations = {
        (match.fields.get("method"), get_stem(match.path), os.path.dirname(match.path))
        for match in listing.matches
    }
    stems_vary = all(
        match.variable_parts and match.variable_parts[-1][1] == get_stem(match.path)
        for match in listing.matches
    )
    return stems_vary and len(locations) == len({location[:2] for location in locations})


def _list_id_parts(match: PathMatch, by_stem: bool) -> list[str]:
    """Return the components that match wildcards, without any method, structure or slice."""
    parts = [text for pattern, text in match.variable_parts if "{" not in pattern] or [
        remove_fields(pattern, text, match.fields)
        for pattern, text in match.variable_parts
        if "*" in pattern or "?" in pattern
    ]
    return [get_stem(match.path)] if by_stem or not parts else parts


def _resolve_ambiguity(
    path: str, candidates: set[_Parse], reference_ids: Collection[str]
) -> _Parse:
    if len(candidates) > 1:  # under `{case}_{slice}`, case_1_005 is slice 5 of case_1
        candidates = {parse for parse in candidates if parse[3].isdigit()} or candidates
    if len(candidates) == 1:
        return candidates.pop()
    known_candidates = sorted(option for option in candidates if option[1] in reference_ids)
    if len(known_candidates) == 1 or (reference_ids and not known_candidates):
        # Without a known case, the file is reported as unmatched.
        return min(known_candidates or candidates)
    first, second = (
        (" and ".join(map(repr, filter(None, candidate)))) for candidate in sorted(candidates)[:2]
    )
    raise FastsegError(
        f"The template is ambiguous: {path} parses as {first}, or as {second}. Add literal text,"
        " or ? for a single character, or list the files in a CSV manifest."
    )


def _drop_auxiliary_files(
    entries: list[tuple[str, str]], probabilities: bool
) -> list[tuple[str, str]]:
    """Drop nnU-Net's `case.npz` next to `case.nii.gz`, and PNG or JPEG previews."""
    if len(entries) == 1 or entries[0][0]:
        return entries
    by_extension = defaultdict(list)
    for entry in entries:
        by_extension[os.path.splitext(remove_credentials(entry[1]))[1].lower()].append(entry)
    arrays, images = by_extension.pop(".npz", []), by_extension.pop(".png", [])
    auxiliary_extensions = (".zip", ".jpg", ".jpeg")
    volumes = [
        entry
        for extension, group in by_extension.items()
        if extension not in auxiliary_extensions
        for entry in group
    ]
    preferred = arrays or volumes if probabilities else volumes or arrays
    return preferred or (entries if ".zip" in by_extension else images or entries)
