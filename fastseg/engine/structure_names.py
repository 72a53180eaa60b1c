"""Renames structures through the aliases, and suggests candidates for names without a match."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import islice

from fastseg.errors import InputError
from fastseg.settings.model import Settings
from fastseg.volumes.contours import list_contour_volumes
from fastseg.volumes.model import Segmentation, normalize_name, unify_separators

_WORD = re.compile(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*|\d+")
_SIDES = dict.fromkeys(("l", "lt", "left"), "l") | dict.fromkeys(("r", "rt", "right"), "r")
_MIN_SIMILARITY = 0.5
_MAX_CANDIDATES = 2
_MAX_COMPARED_NAMES = 500
_MAX_COMPARED_LENGTH = 64  # as DICOM's ROIName


def apply_aliases(
    segmentation: Segmentation, settings: Settings
) -> tuple[Segmentation, list[InputError]]:
    """Return `segmentation` with each alias replaced, and a problem for each name collision."""
    has_contours = bool(list_contour_volumes(segmentation))
    if not (settings.label_aliases or has_contours or segmentation.by_name):
        return segmentation, []
    # A name that another option uses takes precedence, so that the option still applies.
    labels = (*(settings.labels or ()), *settings.label_overrides)
    listed = {normalize_name(label.name or str(label.key)) for label in labels}
    replacements: dict[str, str] = {}
    for group in settings.label_aliases:
        keys = list(map(normalize_name, group))
        name = next((x for x, key in zip(group, keys, strict=True) if key in listed), group[0])
        replacements |= dict.fromkeys(keys, name)

    def rename(name: str) -> str:
        return replacements.get(normalize_name(name), name)

    spellings: dict[str, dict[str, None]] = defaultdict(dict)
    for layer in segmentation.layers:
        for name in filter(None, (layer.structure, *layer.names.values())):
            if layer.is_annotated and (
                not settings.labels or normalize_name(rename(name)) in listed
            ):
                spellings[normalize_name(rename(name))][name] = None
    if not (settings.label_aliases or has_contours):
        for names in spellings.values():
            if len(set(map(unify_separators, names))) > 1:
                cause = f"its structures {' and '.join(names)} differ only in separators"
                remedy = "Rename one of them, or select other structures with --labels"
                raise InputError(segmentation.name, cause, remedy)
        return segmentation, []
    layers = tuple(
        replace(
            layer,
            structure=layer.structure and rename(layer.structure),
            names={id: rename(name) for id, name in layer.names.items()},
        )
        for layer in segmentation.layers
    )
    problems = [
        InputError(
            segmentation.name,
            f"its structures {' and '.join(names)} count as one name, so their union was scored",
            "Rename one of them, or remove it from --label-aliases",
        )
        for names in spellings.values()
        if len(names) > 1
    ]
    return replace(segmentation, layers=layers), problems


def describe_unmatched_names(
    names: Collection[str], candidates: Collection[str], limit: int = 20
) -> str:
    """List `names`, each with the most similar of `candidates`."""
    words = {name: _split_words(name) for name in islice(sorted(candidates), _MAX_COMPARED_NAMES)}
    items = []
    for name in sorted(names)[:limit]:
        ranked = sorted(_iterate_similarities(_split_words(name), words), key=lambda x: -x[0])
        nearest = " or ".join(candidate for _, candidate in ranked[:_MAX_CANDIDATES])
        items.append(f"{name} (nearest: {nearest})" if nearest else name)
    return ", ".join(items) + (", ..." if len(names) > limit else "")


def _split_words(name: str) -> list[str]:
    words = map(str.casefold, _WORD.findall(name[:_MAX_COMPARED_LENGTH]))
    return [_SIDES.get(word, word) for word in words]


def _iterate_similarities(
    words: list[str], candidates: dict[str, list[str]]
) -> Iterator[tuple[float, str]]:
    for candidate, other_words in candidates.items():
        if {"l", "r"} <= set(words) ^ set(other_words):
            continue  # the opposite side is similar in spelling, and never the same structure
        similarity = max(
            SequenceMatcher(None, "".join(order(words)), "".join(order(other_words))).ratio()
            for order in (list, sorted)
        )
        if similarity >= _MIN_SIMILARITY:
            yield similarity, candidate
