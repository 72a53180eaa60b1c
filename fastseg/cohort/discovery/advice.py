"""Suggest a path template for a directory whose references are in subdirectories."""

import os
import re
from collections import Counter, defaultdict

from fastseg.cohort.discovery.listing import Listing, get_stem, list_volumes, split_query
from fastseg.redaction import remove_credentials

_MASK_PATTERN = re.compile(r"seg|mask|label|(?<![a-z])gt(?![a-z])", re.IGNORECASE)
_SLICE_EXTENSIONS = (".png", ".jpg", ".jpeg", ".tif", ".tiff")
_MAX_SCANS_PER_CASE = 8  # with more files per case, they are treated as structure masks


def suggest_template(listing: Listing) -> str:
    if list(listing.parts) != ["{case}"]:
        return "Check the pattern against one file's path"
    root, query = split_query(listing.root)
    # Each volume's path below its case's directory
    paths_by_case = defaultdict(list)
    for depth in ("{case}/*", "{case}/*/*", "{case}/*/*/*"):
        for match in list_volumes(f"{root}/{depth}{query}").matches:
            path = os.path.relpath(remove_credentials(match.path), remove_credentials(root))
            case_directory, *components = path.split(os.sep)
            paths_by_case[match.fields["case"]].append(
                [part.replace(case_directory, "{case}") for part in components]
            )
    relative_paths = [
        components for case_paths in paths_by_case.values() for components in case_paths
    ]
    if not relative_paths:
        return "Check the path, and that the files are in a format that fastseg reads"
    prefix = remove_credentials(listing.spec).rstrip("/")
    masks = [
        components for components in relative_paths if _MASK_PATTERN.search("/".join(components))
    ] or relative_paths
    selected = set(map(tuple, masks))
    masks_by_case = [
        [components for components in case_paths if tuple(components) in selected]
        for case_paths in paths_by_case.values()
    ]
    if any(map(_has_slices, masks_by_case)):
        *directories, name = next(min(paths) for paths in masks_by_case if _has_slices(paths))
        stem = get_stem(name) if "{case}" not in name else os.path.splitext(name)[0]
        pattern = re.sub(r"[0-9]+(?=[^0-9]*$)", "{slice}", stem) + name[len(stem) :]
        template = "/".join([prefix, "{case}", *directories, pattern])
        return f"Its subdirectories hold numbered slices; stack them with the template '{template}'"
    *directories, name = _infer_template(masks, max(map(len, masks_by_case)))
    advice = f"For one directory per case, use a template such as '{prefix}/{'/'.join(directories)}"
    if (
        name.startswith("{label}")
        or len({components[-1] for components in masks}) == 1
        or "**" in directories
    ):
        return f"{advice}/{name}'"
    if max(map(len, masks_by_case)) == 1:
        return f"{advice}/*{name[len(get_stem(name)) :]}'"
    return (
        f"{advice}/{{label}}{name[len(get_stem(name)) :]}' if each file is a structure. If only one"
        " file is the mask, write its name in place of {label}"
    )


def _has_slices(relative_paths: list[list[str]]) -> bool:
    """Whether several 2D images of one case have names that differ only in their numbers."""
    paths = (
        "/".join(components)
        for components in relative_paths
        if components[-1].lower().endswith(_SLICE_EXTENSIONS)
    )
    return any(count > 1 for count in Counter(re.sub(r"\d+", "0", p) for p in paths).values())


def _infer_template(masks: list[list[str]], max_file_count: int) -> list[str]:
    """Return template components that match every mask and session, and no scan."""
    *directories, name = min(masks, key=lambda components: (len(components), components))
    extension = name[len(get_stem(name)) :]
    if get_stem(name).endswith("_dseg"):  # BIDS, where only some subjects may have sessions
        return ["**", *directories[-1:], "{case}_dseg" + extension]
    same_depth_paths = [
        components for components in masks if len(components) == len(directories) + 1
    ]
    *directory_counts, name_count = (
        len(set(parts)) for parts in zip(*same_depth_paths, strict=True)
    )
    in_mask_directory = _MASK_PATTERN.search("/".join(directories)) and "{case}" not in name
    if min(name_count, max_file_count) > (1 if in_mask_directory else _MAX_SCANS_PER_CASE):
        name = "{label}" + extension
    fields = ("{study}", "{series}")
    directory_templates = (
        directory if count == 1 else field
        for directory, count, field in zip(directories, directory_counts, fields, strict=False)
    )
    return ["{case}", *directory_templates, name]
