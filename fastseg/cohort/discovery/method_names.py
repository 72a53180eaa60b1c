"""Parse the prediction arguments, and name their methods."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from fastseg.cohort.discovery.listing import Listing, get_stem, list_volumes
from fastseg.cohort.discovery.sorting import get_natural_sort_key
from fastseg.errors import FastsegError
from fastseg.redaction import redact_secrets, remove_credentials
from fastseg.settings.keywords import PathText


def name_methods(predictions: Any) -> dict[str, Any]:
    """Return each method's path by its name, with `{method}` expanded. A mapping is unchanged."""
    if isinstance(predictions, Mapping):
        return dict(predictions)
    arguments = [
        (name, list_volumes(path)) for name, path in parse_prediction_arguments(predictions)
    ]
    paths: dict[str, str] = {}
    for name, (_, listing) in zip(derive_method_names(arguments, ""), arguments, strict=True):
        method_values = {match.fields.get("method", "") for match in listing.matches}
        for method in sorted(method_values or {""}, key=get_natural_sort_key):
            if (full_name := "/".join(filter(None, (name, method)))) in paths:
                raise FastsegError(f"Duplicate name {full_name!r}. Name each as NAME=PATH.")
            paths[full_name] = listing.spec.replace("{method}", method)
    return paths


def validate_path(path: PathText) -> str:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        kind = "an empty path" if isinstance(path, str) else type(path).__name__
        raise FastsegError(f"A cohort's reference and predictions must be paths, got {kind}.")
    return os.fspath(path)


def parse_prediction_arguments(
    predictions: Mapping[str, PathText] | Sequence[PathText] | PathText,
) -> list[tuple[str, str]]:
    """Return (name, path) for each method; the name is "" if none was specified."""
    if isinstance(predictions, Mapping):
        return [
            (redact_secrets(str(name)), validate_path(path)) for name, path in predictions.items()
        ]
    is_sequence = isinstance(predictions, list | tuple)
    arguments = []
    for text in map(validate_path, predictions if is_sequence else [predictions]):  # type: ignore[arg-type]
        match = None if os.path.lexists(text) else re.fullmatch(r"([^=/{]+)=(.+)", text)
        arguments.append((match[1], match[2]) if match else ("", text))
    return arguments


def derive_method_names(arguments: list[tuple[str, Listing]], reference: str) -> list[str]:
    """Name each unnamed method after the shortest suffix of its path that is unique."""
    roots = [remove_credentials(listing.root) for _, listing in arguments]
    directory_counts = Counter(map(os.path.dirname, [remove_credentials(reference), *roots]))
    paths = {}
    for index, ((name, listing), root) in enumerate(zip(arguments, roots, strict=True)):
        if not name and "method" not in listing.fields:
            parts = [part for part in root.replace(os.sep, "/").split("/") if part]
            if not listing.parts:  # use the directory's name only if no other input shares it
                parts[-1:] = [get_stem(root)] if directory_counts[os.path.dirname(root)] > 1 else []
            elif parts and os.path.isfile(root):  # a zip of volumes
                parts[-1] = get_stem(root)
            paths[index] = parts or ["prediction"]
    names = [name for name, _ in arguments]
    for index, parts in paths.items():
        others = [other for key, other in paths.items() if key != index]
        length = 1
        while length < len(parts) and any(item[-length:] == parts[-length:] for item in others):
            length += 1
        names[index] = "/".join(parts[-1:] if parts in others else parts[-length:])
    return names
