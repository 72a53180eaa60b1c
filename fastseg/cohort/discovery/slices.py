"""Number the files that match `{slice}`."""

import re
from collections import defaultdict

from fastseg.errors import InputError
from fastseg.volumes.locations import format_slice_key

_NUMBER = re.compile(r"[0-9]+")


def index_slices(entries: list[tuple[str, str, str]]) -> dict[str, str]:
    """Return a case's paths by slice key, from its (structure, `{slice}` value, path) entries."""
    paths_by_structure = defaultdict(list)
    for structure, value, path in sorted(entries):
        paths_by_structure[structure].append((value, path))
    files: dict[str, str] = {}
    for structure, slices in paths_by_structure.items():
        for number, path in sorted(_number_slices(slices)):
            if (other := files.setdefault(format_slice_key(structure, number), path)) != path:
                raise InputError(path, f"duplicate slice {number}: also in {other}", "Remove one")
    numbers = {key.rpartition("=")[2] for key in files}
    if len(files) != len(numbers) * len(paths_by_structure):
        cause = "the structures of its case have different slice numbers"
        raise InputError(entries[0][2], cause, "Save every slice of every structure")
    return files


def _number_slices(slices: list[tuple[str, str]]) -> list[tuple[int, str]]:
    """A value such as `p7_slice012` may hold other text, if only one of its numbers varies."""
    for value, path in slices:
        if not _NUMBER.search(value):
            cause = f"it matches {{slice}} with {value!r}, which contains no number"
            raise InputError(path, cause, "Move it, or add literal text to the template")
    columns = list(zip(*(map(int, _NUMBER.findall(value)) for value, _ in slices), strict=False))
    varying = [column for column in columns if len(set(column)) > 1] or columns[-1:]
    if len(varying) > 1 or len({_NUMBER.sub("0", value) for value, _ in slices}) > 1:
        raise InputError(
            slices[0][1],
            f"the values of {{slice}}, from {slices[0][0]!r} to {slices[-1][0]!r}, differ in more"
            " than one number, so their order is unknown",
            "Add literal text to the template, as in '{case}/mask_{slice}.png'",
        )
    return [(number, path) for number, (_, path) in zip(varying[0], slices, strict=True)]
