"""Validation of the rules that involve several settings. Each `Option` validates its own value."""

import math

from fastseg.errors import FastsegError
from fastseg.metrics.table import find_metric
from fastseg.settings.model import CASE_SCHEMES, Label, Ranking, Settings


def find_unscored_ranking_terms(settings: Settings) -> list[str]:
    """Return the metrics and labels that the ranking uses but `settings` does not score."""
    if (ranking := settings.ranking) is None:
        return []
    required_metrics = [*ranking.metrics, *(ranking.tie_break or ())[1:]]
    unscored = [name for name in required_metrics if name not in settings.metrics]
    if ranking.tie_break and settings.labels:
        keys = ["all", *(str(label.key) for label in settings.labels)]
        unscored += [label for label in ranking.tie_break[:1] if label not in keys]
    return unscored


def uses_tolerances(settings: Settings) -> bool:
    return any(find_metric(name).uses_tolerances for name in settings.metrics)


def validate_settings(settings: Settings) -> None:
    metrics = {name: find_metric(name) for name in settings.metrics}
    if settings.labels == ():
        raise FastsegError(f"--labels lists only the ignored id {settings.ignore}. Add a label.")
    if settings.ignore is not None and settings.ignore == settings.background_id:
        raise FastsegError(f"--ignore must differ from the background id {settings.ignore}.")
    if settings.resample and settings.ignore_geometry:
        raise FastsegError("Choose either --resample or --ignore-geometry, not both.")
    if settings.lesions.instances and settings.labels is not None:
        raise FastsegError(
            "--instances treats all ids as instances of one class, so it takes no labels."
            " Remove --labels, or the protocol's labels."
        )
    if settings.lesions.dilation and settings.lesions.matching != "dilation":
        raise FastsegError('`lesions.dilation` requires `matching = "dilation"`.')
    if settings.binarize and (settings.lesions.instances or len(settings.labels or ()) > 1):
        raise FastsegError(
            "`binarize` merges all ids into one label, so it takes neither several labels nor"
            " --instances."
        )
    if any(label.crop_to_reference for label in settings.labels or ()):
        for name, metric in metrics.items():
            if metric.reads_probabilities or metric.reads_detection_map:
                raise FastsegError(f"`crop_to_reference` cuts masks, so it cannot apply to {name}.")
    reads_maps = any(metric.reads_detection_map for metric in metrics.values())
    if (
        settings.lesions.instances
        and reads_maps
        and any(m.is_lesion_wise for m in metrics.values())
    ):
        raise FastsegError(
            "With --instances, the other lesion metrics need predicted instance ids, which a"
            " detection map lacks. Leave out --instances, or those metrics."
        )
    if settings.infinite_as_diagonal and settings.infinite_distance:
        raise FastsegError("Choose either `infinite_distance` or `infinite_as_diagonal`, not both.")
    for name in settings.empty_reference_metrics or ():
        find_metric(name)
    for name, _ in settings.min_dice:
        if find_metric(name).worst is None:
            raise FastsegError(f"`min_dice` lists {name!r}, which has no worst value.")
    if uses_tolerances(settings):
        overrides = (label for label in settings.label_overrides if label.tolerance is not None)
        _validate_tolerances(settings.labels or tuple(overrides))
    if unscored := find_unscored_ranking_terms(settings):
        raise FastsegError(f"`ranking` uses {unscored[0]!r}, which the protocol does not score.")
    if settings.ranking:
        validate_ranking(settings.ranking)


def validate_ranking(ranking: Ranking) -> None:
    metrics = {name: find_metric(name) for name in ranking.metrics}
    for name, metric in metrics.items():
        if not metric.better:
            raise FastsegError(f"`ranking.metrics` lists {name!r}, which has no ranking direction.")
        if metric.is_cohort_level and ranking.scheme in CASE_SCHEMES:
            raise FastsegError(
                f"The scheme {ranking.scheme} compares single cases, but {name} has only a pooled"
                " score. Select other metrics, or the scheme mean-then-rank."
            )
        if ranking.pooled and not (metric.is_poolable or metric.pooled_function):
            raise FastsegError(
                f"A pooled ranking requires overlap metrics, but {name} has no pooled score."
                " Select other metrics, or rank by the means."
            )
    if ranking.weights and len(ranking.weights) != len(ranking.metrics):
        raise FastsegError(
            f"The ranking requires one weight for each of its {len(ranking.metrics)} metrics"
            f" ({', '.join(metrics)}), got {len(ranking.weights)}."
        )
    if not all(0 < weight < math.inf for weight in ranking.weights):
        raise FastsegError(f"Ranking weights must be positive, got {list(ranking.weights)}.")
    if ranking.pooled and ranking.scheme in CASE_SCHEMES:
        raise FastsegError(
            f"The scheme {ranking.scheme} compares single cases, so it cannot use pooled scores."
        )
    if ranking.scheme == "mean-score" and len({(m.better, m.unit) for m in metrics.values()}) > 1:
        raise FastsegError(
            "The scheme mean-score requires metrics of one unit and direction, got"
            f" {', '.join(metrics)}. Select such metrics, or the scheme mean-then-rank."
        )


def _validate_tolerances(labels: tuple[Label, ...]) -> None:
    missing_keys = [str(label.key) for label in labels if label.tolerance is None]
    if not labels or missing_keys:
        detail = f" (none for {', '.join(missing_keys[:10])})" if missing_keys else ""
        raise FastsegError(
            f"The metric `nsd` requires a tolerance for each label{detail}. Give --tolerances, or"
            " one for all labels in the metric's name, as in nsd@2."
        )
    for label in labels:
        if not 0 <= (label.tolerance or 0) < math.inf:
            raise FastsegError(
                f"`labels.{label.key}.tolerance` must be a distance in mm, got {label.tolerance}."
            )
