"""Parse the option `label_aliases`: groups of names that stand for one structure."""

import os
import re
from collections.abc import Mapping
from typing import Any

from fastseg.errors import FastsegError, InputError
from fastseg.settings.csv_tables import (
    find_column,
    find_header,
    iterate_records,
    read_records,
    read_text,
)
from fastseg.settings.options import is_sequence
from fastseg.volumes.model import normalize_name

Aliases = tuple[tuple[str, ...], ...]  # each group starts with the name of its row

_NAME_HEADINGS = ("name", "label", "structure", "canonical", "canonical name", "standard name")
_ALIAS_HEADINGS = ("alias", "aliases", "synonym", "synonyms")
_ALIAS_HEADING = re.compile(r"(alias(es)?|synonyms?)\d*|")  # a spreadsheet leaves some blank
_COMMENT_HEADING = re.compile(r"(comment|note|description|remark)s?")


def parse_aliases(specification: Any) -> Aliases:
    """Parse a CSV file, or a mapping from each name to one alias or several."""
    if isinstance(specification, Mapping):
        groups = [
            [str(name), *map(str, aliases if is_sequence(aliases) else [aliases])]
            for name, aliases in specification.items()
        ]
    elif isinstance(specification, str | os.PathLike):
        groups = _read_groups(os.path.expanduser(specification))
    else:
        raise FastsegError(
            "--label-aliases must be a CSV file, or a mapping from names to their aliases, got"
            f" {type(specification).__name__}."
        )
    owners: dict[str, str] = {}
    merged: dict[str, list[str]] = {}
    for group in groups:
        owner = owners.get(normalize_name(group[0]), group[0])
        for name in group:
            if (key := normalize_name(name)) not in owners:
                merged.setdefault(owner, []).append(name)
            if owners.setdefault(key, owner) != owner:
                raise FastsegError(
                    f"--label-aliases lists {name!r} for both {owners[key]!r} and {owner!r}."
                    " Give each structure one name, in the first column or the column `name`."
                )
    # Sorted, so that reordering the table does not change a run's settings.
    return tuple(sorted((name, *sorted(aliases)) for name, *aliases in merged.values()))


def _count_split_rows(text: str, delimiter: str) -> int:
    return sum(len(cells) > 1 for _, cells in iterate_records(text, delimiter))


def _read_groups(path: str) -> list[list[str]]:
    if path.lower().endswith((".xlsx", ".xls", ".ods")):
        raise InputError(path, "a workbook is not a supported table", 'Save it as "CSV UTF-8"')
    text = read_text(path)
    header_line, header, delimiter = find_header(text, _NAME_HEADINGS + _ALIAS_HEADINGS)
    headings = list(map(normalize_name, header))
    name_heading = find_column(header, *_NAME_HEADINGS)
    has_alias_column = any(heading and _ALIAS_HEADING.fullmatch(heading) for heading in headings)
    has_header = bool(name_heading or has_alias_column)
    if not has_header:  # a list of aliases in one cell may have more separators than its row
        delimiter = max("\t,;|", key=lambda separator: _count_split_rows(text, separator))
    named_columns = (i for i, x in enumerate(headings) if not _ALIAS_HEADING.fullmatch(x))
    name_column = header.index(name_heading) if name_heading else next(named_columns, 0)
    ignored_columns = {
        column
        for column, heading in enumerate(headings)
        if _COMMENT_HEADING.fullmatch(heading)
        or (has_alias_column and not _ALIAS_HEADING.fullmatch(heading))
    } | {name_column}
    # A comma may belong to a name, as in "Lung, left", unless the heading announces a list.
    separators = "[;|\n,]" if {"aliases", "synonyms"} & set(headings) else "[;|\n]"
    groups = []
    for line, cells in read_records(path, text, delimiter):
        if cells[0].startswith("#") or (has_header and (line <= header_line or cells == header)):
            continue
        if name_column >= len(cells) or not cells[name_column]:
            raise InputError(path, f"line {line} has aliases but no name", "Fill in the name")
        lists = (cell for column, cell in enumerate(cells) if column not in ignored_columns)
        aliases = (alias.strip() for cell in lists for alias in re.split(separators, cell))
        groups.append([cells[name_column], *filter(None, aliases)])
    if not any(group[1:] for group in groups):
        raise InputError(path, "it lists no alias", "It needs the columns `name` and `alias`")
    return groups
