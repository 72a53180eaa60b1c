"""Build validated `Settings` from options and a protocol."""

import os
import re
from dataclasses import replace
from typing import Any

from fastseg.errors import FastsegError
from fastseg.metrics.table import find_metric
from fastseg.settings.aliases import parse_aliases
from fastseg.settings.csv_tables import read_text
from fastseg.settings.label_files import declares_regions
from fastseg.settings.labels import Labels, apply_prediction_ids, apply_tolerances, parse_labels
from fastseg.settings.model import (
    DEFAULT_METRICS,
    LESION_OPTIONS,
    OPTIONS_BY_KEYWORD,
    SETTINGS_OPTIONS,
    Settings,
)
from fastseg.settings.protocols import find_protocol, parse_protocol
from fastseg.settings.validation import (
    find_unscored_ranking_terms,
    uses_tolerances,
    validate_settings,
)
from fastseg.volumes.model import normalize_name

_DEFAULT_SETTINGS = Settings()
_LESION_KEYWORDS = {option.keyword for option in LESION_OPTIONS}


def make_settings(
    *,
    protocol: str | os.PathLike[str] | None = None,
    labels: Any = None,
    prediction_labels: Any = None,
    tolerances: Any = None,
    label_aliases: Any = None,
    **options: Any,
) -> Settings:
    """Parse the keywords of `OPTIONS_BY_KEYWORD`. A value other than None overrides `protocol`."""
    base = _DEFAULT_SETTINGS if protocol is None else read_protocol(protocol)
    changes: dict[str, Any] = {}
    lesion_changes: dict[str, Any] = {}
    for keyword, value in options.items():
        option = OPTIONS_BY_KEYWORD[keyword]
        if value is not None:
            target = lesion_changes if keyword in _LESION_KEYWORDS else changes
            target[option.attribute] = option.parse_value(value)
    if label_aliases is not None:
        changes["label_aliases"] = parse_aliases(label_aliases)
    if lesion_changes.get("matching", "dilation") != "dilation":
        lesion_changes["dilation"] = 0
    if lesion_changes:
        changes["lesions"] = replace(base.lesions, **lesion_changes)
    if tolerances is not None and base.metrics == DEFAULT_METRICS:
        changes.setdefault("metrics", tuple(re.sub("^nsd@.*", "nsd", m) for m in DEFAULT_METRICS))
    settings = replace(base, **changes)
    if labels is not None:
        selected_labels, ignore_id = parse_labels(labels, settings.background_id)
        settings = replace(
            settings,
            labels=_resolve_protocol_labels(selected_labels, base.labels),
            strict_labels=False,
            ignore=changes.get("ignore", base.ignore if ignore_id is None else ignore_id),
        )
        settings = replace(settings, binarize=base.binarize and settings.labels == base.labels)
    settings = _remove_ignored_label(_apply_label_options(settings, prediction_labels, tolerances))
    if protocol is not None:
        settings = _mark_modified_protocol(settings, base)
    if labels is not None and "channels" not in changes and declares_regions(labels):
        settings = replace(settings, channels="regions")
    if any(find_metric(name).reads_detection_map for name in settings.metrics):
        # One map has one class, whereas its reference often numbers or grades the lesions.
        settings = replace(
            settings,
            binarize=settings.binarize or not (settings.labels or settings.lesions.instances),
        )
    validate_settings(settings)
    if tolerances is not None and not uses_tolerances(settings):
        raise FastsegError(
            "--tolerances applies to the metric `nsd`, without @. Add it to --metrics."
        )
    return settings


def read_protocol(protocol: str | os.PathLike[str]) -> Settings:
    """Read and validate a built-in protocol or a TOML file."""
    path = find_protocol(protocol)
    text = read_text(path)
    try:
        settings = _remove_ignored_label(parse_protocol(text, path.stem))
        validate_settings(settings)
    except FastsegError as error:
        raise FastsegError(f"{path}: {error}") from None
    return settings


def reads_probabilities(settings: Settings) -> bool:
    """Return whether the predictions are expected to be probabilities rather than labels."""
    has_soft_metric = any(find_metric(name).reads_probabilities for name in settings.metrics)
    return has_soft_metric or settings.threshold is not None


def _resolve_protocol_labels(
    selected_labels: Labels | None, protocol_labels: Labels | None
) -> Labels | None:
    """Replace each bare name or id with the protocol's label of that name or id."""
    if selected_labels is None or protocol_labels is None:
        return selected_labels or protocol_labels
    by_name = {
        normalize_name(str(key)): label
        for label in protocol_labels
        for key in (label.name, label.key)
    }
    return tuple(
        label if label.name and label.ids else by_name.get(normalize_name(str(label.key)), label)
        for label in selected_labels
    )


def _apply_label_options(settings: Settings, prediction_labels: Any, tolerances: Any) -> Settings:
    """Store prediction ids and tolerances in `labels`, or without labels in `label_overrides`."""
    if prediction_labels is None and tolerances is None:
        return settings
    labels = settings.labels or None
    mapped_labels: Labels = ()
    tolerance_labels: Labels = ()
    if prediction_labels is not None:
        mapped_labels = apply_prediction_ids(labels, prediction_labels, settings.background_id)
    if tolerances is not None:
        tolerance_labels = apply_tolerances(labels and (mapped_labels or labels), tolerances)
    if labels:
        return replace(settings, labels=tolerance_labels or mapped_labels)
    return replace(settings, label_overrides=mapped_labels + tolerance_labels)


def _remove_ignored_label(settings: Settings) -> Settings:
    if settings.ignore is None or settings.labels is None:
        return settings
    scored = tuple(label for label in settings.labels if label.ids != (settings.ignore,))
    # The name is still needed to find the ignored structure where each has its own file.
    ignored = tuple(
        label for label in settings.labels if label.ids == (settings.ignore,) and label.name
    )
    return replace(settings, labels=scored, label_overrides=settings.label_overrides + ignored)


def _mark_modified_protocol(settings: Settings, base: Settings) -> Settings:
    """Rename the protocol if options changed its scores; drop a ranking that cannot be computed."""

    def get_scoring_values(candidate: Settings) -> list[Any]:
        # Compare by meaning: label order, prediction ids and an explicit background 0 are neutral.
        labels = {
            (label.key, label.ids, label.tolerance, label.crop_to_reference)
            for label in candidate.labels or ()
        }
        values = vars(candidate) | {
            "labels": labels if base.labels else None,
            "background": candidate.background_id,
        }
        return [
            values[option.attribute] for option in SETTINGS_OPTIONS if option.changes_scores
        ] + [
            getattr(candidate.lesions, option.attribute)
            for option in LESION_OPTIONS
            if option.changes_scores
        ]

    if get_scoring_values(settings) != get_scoring_values(base):
        settings = replace(settings, protocol=f"{base.protocol} (modified)")
    return replace(settings, ranking=None) if find_unscored_ranking_terms(settings) else settings
