"""List the volumes that match a path, directory, template or glob, locally or at a URL."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

from fastseg.cohort.discovery.directories import has_directory, is_http, list_directory, url_exists
from fastseg.cohort.discovery.exports import select_export_directories
from fastseg.cohort.discovery.name_index import Entry, NameIndex
from fastseg.errors import FastsegError, InputError
from fastseg.redaction import redact_secrets, remove_credentials
from fastseg.storage.directories import holds_only_output
from fastseg.volumes import archives
from fastseg.volumes.archives import is_zip_name
from fastseg.volumes.dicom.files import is_single_export
from fastseg.volumes.locations import ZARR_NODE_FILES, is_url
from fastseg.volumes.opening import split_extension

_TOKEN = re.compile(r"(\{\w+\}|\*+|\?)")
_ARCHIVE_EXTENSION = re.compile(r"\.(zip|7z|rar|tgz|tar(\.\w+)?)$", re.IGNORECASE)
VariableParts = tuple[tuple[str, str], ...]  # (pattern, text) of each component that varies
DirectoryCache = dict[tuple[str, bool], NameIndex]
_MAX_DEPTH = 12  # for `**`; terminates link cycles


@dataclass(frozen=True)
class PathMatch:
    """A volume's path, and one assignment of the template's fields that matches it."""

    path: str
    fields: dict[str, str]
    variable_parts: VariableParts  # without the extension


@dataclass
class Listing:
    spec: str  # as the user wrote it
    root: str  # the absolute path up to the first part that varies
    parts: Sequence[str] = ()  # the remaining components; empty for a single volume
    matches: list[PathMatch] = field(default_factory=list)
    methods: set[str] = field(default_factory=set)  # `{method}` directories, including empty ones
    errors: list[InputError] = field(default_factory=list)  # directories that could not be listed
    output_directory: str | os.PathLike[str] | None = None
    cache: DirectoryCache = field(default_factory=dict)  # a manifest's cells share one
    has_archive_methods: bool = False  # a directory's pattern also matches the stem of a zip
    unmatched_directories: list[str] = field(default_factory=list)  # match a field, hold no match

    @property
    def fields(self) -> list[str]:
        return list(dict.fromkeys(re.findall(r"\{(\w+)\}", "/".join(self.parts))))


def split_query(path: str) -> tuple[str, str]:
    """Return a location without its query, and the query with its `?`."""
    base, separator, query = path.partition("?") if is_url(path) else (path, "", "")
    return base, separator + query


def is_pattern(spec: str) -> bool:
    """Whether `spec` is a template or a glob. In a URL, `?` starts the query."""
    return bool(_TOKEN.search(remove_credentials(spec))) and not os.path.lexists(spec)


def make_absolute(path: str) -> str:
    base, query = split_query(path)
    return base.rstrip("/") + query if is_url(path) else os.path.abspath(os.path.expanduser(path))


def get_stem(path: str) -> str:
    name = os.path.basename(remove_credentials(path))
    name = unquote(name) if is_http(path) else name
    return _normalize_unicode((split_extension(name) or (name,))[0])


def is_store(directory: str) -> bool:
    if is_url(directory):
        return any(name in ZARR_NODE_FILES for name, _ in list_directory(directory))
    markers = (os.path.join(directory, marker) for marker in ZARR_NODE_FILES)
    return any(os.path.exists(path) or archives.has_member(path) for path in markers)


def list_volumes(
    spec: str,
    output_directory: str | os.PathLike[str] | None = None,
    cache: DirectoryCache | None = None,
) -> Listing:
    """List the volumes that match `spec`. A plain directory is treated as `directory/{case}`."""
    base, query = split_query(spec)
    if is_pattern(spec):
        parts = base.replace(os.sep, "/").rstrip("/").split("/")
        literal_count = 0
        while not is_pattern("/".join(parts[: literal_count + 1])):
            literal_count += 1
        root = make_absolute("".join(f"{part}/" for part in parts[:literal_count]) + query)
        varying = [unquote(part) if is_http(spec) else part for part in parts[literal_count:]]
        listing = Listing(spec, root, varying)
    elif is_volume(path := make_absolute(spec)):
        return Listing(spec, path, matches=[PathMatch(path, {"case": get_stem(path)}, ())])
    else:
        listing = Listing(spec, path, ["{case}"])
    listing.output_directory = output_directory
    listing.cache = {} if cache is None else cache
    listing.matches = list(_walk_template(listing, listing.root, listing.parts, {}, ()))
    if not listing.matches and not has_directory(listing.root):
        raise FastsegError(f"There is no file or directory {listing.root}.")
    paths = [match.path for match in listing.matches] if listing.fields == ["method"] else []
    has_archives = any(map(archives.is_archive, paths)) or (
        bool(paths) and all(map(_is_damaged_archive, paths))
    )
    if has_archives or (not listing.matches and listing.parts[-1] == "{method}"):
        # Each method is a directory or a zip of cases.
        spec = base.rstrip("/") + "/{case}" + query
        listing = Listing(spec, listing.root, [*listing.parts, "{case}"])
        listing.output_directory = output_directory
        listing.has_archive_methods = has_archives and not is_zip_name(listing.parts[-2])
        listing.matches = list(_walk_template(listing, listing.root, listing.parts, {}, ()))
    return listing


def _is_damaged_archive(path: str) -> bool:
    return bool(archives.find_archive_error(path)) and not path.lower().endswith(".zarr.zip")


def is_volume(path: str) -> bool:
    if os.path.isfile(path) or archives.has_member(path):
        return not archives.is_archive(path)
    if not is_url(path):
        return is_store(path) or is_single_export(path)
    has_extension = split_extension(remove_credentials(path)) is not None
    if not has_extension and (entries := list_directory(path)):
        return any(name in ZARR_NODE_FILES for name, _ in entries)
    # A server that cannot list may still serve a store.
    markers = (_join_path(path, marker) for marker in ZARR_NODE_FILES)
    if (has_extension and url_exists(path)) or any(map(url_exists, markers)):
        return True
    if not has_extension and "::" in path:
        return url_exists(path.rpartition("::")[2])  # a store at the root of an archive
    return False


def _list_visible_entries(listing: Listing, directory: str) -> list[tuple[str, bool]]:
    try:
        entries = list_directory(directory)
    except InputError as error:
        listing.errors.append(error)
        return []
    if (split := archives.split_archive_path(directory)) and (
        names := archives.load_archive(split[0]).unsafe_names
    ):
        cause = f"members with a path outside the archive were skipped, such as {names[0]!r}"
        listing.errors.append(InputError(split[0], cause, "Create it again, with relative paths"))
    return [entry for entry in entries if not entry[0].startswith((".", "__MACOSX"))]


def _find_entries(
    listing: Listing, directory: str, tokens: list[str], by_stem: bool
) -> list[Entry]:
    """Return the entries that may match `tokens`, by their stems or by their whole names."""
    if (directory, by_stem) not in listing.cache:
        entries = []
        for name, is_directory in _list_visible_entries(listing, directory):
            text = (split_extension(name) or (name,))[0] if by_stem else name
            if not (by_stem or is_directory or is_url(directory)) and is_zip_name(name):
                text = name[:-4] + ("" if listing.has_archive_methods else ".zip")
            entries.append((_normalize_unicode(text), name, is_directory))
        listing.cache[directory, by_stem] = NameIndex(entries)
    literals = ["" if _TOKEN.fullmatch(token) else token for token in tokens] or [""]
    return listing.cache[directory, by_stem].find_candidates(literals[0], literals[-1])


def _join_path(directory: str, name: str) -> str:
    if not is_url(directory):
        return os.path.join(directory, name)
    base, query = split_query(directory)
    return f"{base}/{quote(name) if is_http(directory) else name}{query}"


def _walk_template(
    listing: Listing,
    directory: str,
    parts: Sequence[str],
    bound_fields: dict[str, str],
    variable_parts: VariableParts,
) -> Iterator[PathMatch]:
    part, remaining = parts[0], parts[1:]
    if part == "**":
        yield from _walk_template(
            listing, directory, remaining or ["*"], bound_fields, variable_parts
        )
        is_too_deep = len(variable_parts) >= _MAX_DEPTH
        for name, is_directory in () if is_too_deep else _list_visible_entries(listing, directory):
            if is_directory and not is_store(path := _join_path(directory, name)):
                matched_parts = (*variable_parts, (part, _normalize_unicode(name)))
                yield from _walk_template(listing, path, parts, bound_fields, matched_parts)
    elif not remaining:
        yield from _match_volumes(listing, directory, part, bound_fields, variable_parts)
    elif not _TOKEN.search(part):
        yield from _walk_template(
            listing, _join_path(directory, part), remaining, bound_fields, variable_parts
        )
    else:
        yield from _match_directories(listing, directory, parts, bound_fields, variable_parts)


def _match_directories(
    listing: Listing,
    directory: str,
    parts: Sequence[str],
    bound_fields: dict[str, str],
    variable_parts: VariableParts,
) -> Iterator[PathMatch]:
    """Continue the walk in each directory or zip that matches the first of `parts`."""
    part = parts[0][:-4] + ".zip" if is_zip_name(parts[0]) else parts[0]
    tokens = _tokenize_pattern(part)
    accepts_zips = (listing.has_archive_methods or is_zip_name(part)) and not is_url(directory)
    for text, name, is_directory in _find_entries(listing, directory, tokens, False):
        path = _join_path(directory, name)
        if not (is_directory or (accepts_zips and is_zip_name(name))):
            if part == "{method}":
                _warn_if_archive(path)
            continue
        parses = list(_match_tokens(tokens, text, bound_fields))
        is_method = "{method}" in part and "{case}" not in part and len(parses) == 1
        if is_method and not holds_only_output(path, listing.output_directory):
            listing.methods.add(parses[0]["method"])
        matched_parts = (*variable_parts, (part, text))
        unmatched_count = len(listing.unmatched_directories)
        matches = [
            match
            for fields in parses
            for match in _walk_template(listing, path, parts[1:], fields, matched_parts)
        ]
        if parses and not matches and "{" in part:
            listing.unmatched_directories[unmatched_count:] = [path]  # replaces its subdirectories
        yield from matches


def _warn_if_archive(path: str) -> None:
    stem = _ARCHIVE_EXTENSION.sub("", path)
    if stem != path and not os.path.isdir(stem):
        logging.getLogger("fastseg").warning(
            "The archive %s is not scored. If it is a method, extract it.", redact_secrets(path)
        )


def _match_volumes(
    listing: Listing,
    directory: str,
    part: str,
    bound_fields: dict[str, str],
    variable_parts: VariableParts,
) -> Iterator[PathMatch]:
    """Yield the volumes that match `part`; any format if its extension is omitted or `.*`."""
    pattern, required_extension = split_extension(part) or (part.removesuffix(".*"), "")
    tokens, varies = _tokenize_pattern(pattern), bool(_TOKEN.search(pattern))
    entries = _find_entries(listing, directory, tokens, True)
    if part == "{case}" and archives.split_archive_path(directory):
        # A zip often wraps its volumes in the directory that it was made from.
        names = [name for _, name, is_directory in entries if is_directory or split_extension(name)]
        if len(names) == 1 and archives.is_archive(path := _join_path(directory, names[0])):
            yield from _match_volumes(listing, path, part, bound_fields, variable_parts)
            return
    may_be_export = not (required_extension or re.search(r"\{(method|label|slice)\}", part))
    exports = select_export_directories(directory, entries) if may_be_export else ()
    for _, name, is_directory in entries:
        split = split_extension(name)
        if not (
            split or name in exports or (is_directory and is_store(_join_path(directory, name)))
        ):
            continue
        base, extension = split or (name, "")
        if extension.lower().endswith(required_extension.lower()):
            base = _normalize_unicode(base)
            for fields in _match_tokens(tokens, base, bound_fields):
                yield PathMatch(
                    _join_path(directory, name),
                    fields,
                    (*variable_parts, (pattern, base)) if varies else variable_parts,
                )


def remove_fields(pattern: str, text: str, fields: dict[str, str]) -> str:
    """Return `text`, which matches `pattern`, without the values of its fields."""
    expressions = {f"{{{name}}}": re.escape(value) for name, value in fields.items()} | {"?": "(.)"}
    expression = "".join(
        "(.*)" if token[0] == "*" else expressions.get(token, f"({re.escape(token)})")
        for token in _tokenize_pattern(pattern)
    )
    match = re.fullmatch(expression, text, re.DOTALL)
    return "".join(match.groups()).strip("_-. ") if match else text


def _normalize_unicode(name: str) -> str:
    """Normalize to NFC, because macOS decomposes accents in file names."""
    return unicodedata.normalize("NFC", name)


def _tokenize_pattern(part: str) -> list[str]:
    return [token for token in _TOKEN.split(_normalize_unicode(part)) if token]


def _match_tokens(
    tokens: list[str], text: str, bound_fields: dict[str, str]
) -> Iterator[dict[str, str]]:
    """Yield every assignment of field values for which `tokens` match `text`."""
    if not tokens:
        if not text:
            yield bound_fields
        return
    token, remaining = tokens[0], tokens[1:]
    name = token[1:-1] if token[0] == "{" and _TOKEN.fullmatch(token) else None
    if token == "?":
        yield from _match_tokens(remaining, text[1:], bound_fields) if text else ()
    elif token[0] == "*" or (name and name not in bound_fields):
        for end in range(0 if remaining else len(text), len(text) + 1):
            if end or not name:
                yield from _match_tokens(
                    remaining,
                    text[end:],
                    {**bound_fields, name: text[:end]} if name else bound_fields,
                )
    elif text.startswith(literal := bound_fields[name] if name else token):
        yield from _match_tokens(remaining, text[len(literal) :], bound_fields)
