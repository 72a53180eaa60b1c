"""Turns a measured pair into rows of scores."""

from dataclasses import replace

import numpy as np

from fastseg.engine.results import BatchedResult, PairResult
from fastseg.engine.score_rules import apply_empty_mask_rules, apply_min_dice
from fastseg.measurements.counts import OverlapCounts
from fastseg.measurements.lesions import Lesions
from fastseg.measurements.reference_checksum import ReferenceChecksum
from fastseg.measurements.statistics import build_statistics_columns
from fastseg.metrics.averaging import get_empty_values, replace_infinity
from fastseg.metrics.table import find_metric
from fastseg.settings.model import Settings
from fastseg.storage.records import PairScores, concatenate_rows
from fastseg.volumes.digests import compute_digest

_STATUSES = ("absent", "missed", "spurious", "ok")


def compute_pair_scores(result: PairResult, failure: str = "") -> PairScores:
    """Return the rows that a run stores, with the tables of lesions and confusion."""
    matched, context = result.tally.results.get(Lesions()), result.pair.context
    return replace(
        compute_rows(result, failure, is_stored=True),
        lesions=matched.build_table(result.rows, context) if matched else {},
        confusion=result.list_confusion(),
    )


def compute_all_rows(result: PairResult | BatchedResult) -> PairScores:
    return concatenate_rows(list(map(compute_rows, result.iterate_batches())))


def compute_rows(result: PairResult, failure: str = "", is_stored: bool = False) -> PairScores:
    """`failure` is the status of a prediction that was measured as empty because it is unusable.

    If the rows are stored in a run, they have statistics instead of cohort-level scores.
    """
    pair, labels, counts = result.pair, result.rows.labels, result.tally[OverlapCounts()]
    settings, context = pair.settings, pair.context
    statuses = [_STATUSES[3 if tp else (fn > 0) + 2 * (fp > 0)] for tp, fp, fn in counts.tolist()]
    values = np.full((len(labels), len(settings.metrics)), np.nan)
    for column, metric in enumerate(map(find_metric, settings.metrics)):
        geometry = context.surface_grid if metric.requires_surface_grid else context.grid.spacing
        if is_stored and metric.is_cohort_level:
            continue
        if geometry or not metric.requires_spacing:
            values[:, column] = metric(result.tally)
    apply_min_dice(values, result.tally, settings)
    if "absent" in statuses:
        # Probabilities below the threshold leave both masks empty, but can be miscalibrated.
        is_replaced = [not find_metric(name).pooled_function for name in settings.metrics]
        is_empty = np.outer(np.equal(statuses, "absent"), np.array(is_replaced, bool))
        values = np.where(is_empty, get_empty_label_values(settings, "absent"), values)
    values = replace_infinity(values, settings.infinite_distance)
    if failure:
        worst = get_empty_label_values(settings, failure)
        values, statuses = np.where(np.isnan(worst), values, worst), [failure] * len(labels)
    apply_empty_mask_rules(values, result.tally, settings, context.diagonal_mm)
    histograms = {
        name: histogram
        for measurement, measured in (result.tally.results.items() if is_stored else ())
        for name, histogram in measurement.get_statistics(measured).items()
    }
    annotated = pair.resolver.get_annotated_keys()
    scores = PairScores(
        labels,
        pair.resolver.get_names(labels),
        statuses,
        counts,
        values,
        problems=result.problems,
        notes=result.notes,
        annotated=None if annotated is None else sorted(annotated, key=str),
        failure=failure,
        statistics=build_statistics_columns(histograms, labels),
        voxel_count=int(result.tally.total),
        reference_checksum=_format_reference_checksum(result),
    )
    # Whether an unlisted label is unannotated or spurious depends on the whole cohort.
    is_listed, undrawn = settings.labels is not None, pair.resolver.get_undrawn_keys()
    if annotated is None or not (is_listed or undrawn):
        return scores
    rows = np.flatnonzero(result.tally.tp + result.tally.fn == 0).tolist()
    return scores.mask_unannotated_rows(
        [x for x in rows if labels[x] not in annotated and (is_listed or labels[x] in undrawn)]
    )


def _format_reference_checksum(result: PairResult) -> str:
    if (checksum := result.tally.results.get(ReferenceChecksum())) is None:
        return ""
    layers = [aligned.layer for aligned in result.pair.reference]
    # These grids depend on the prediction.
    if any(x.volume.has_estimated_step or (x.cropped and x.is_rasterized) for x in layers):
        return ""
    grid = layers[0].volume.grid
    affine = None if grid.affine is None else (grid.affine.round(3) + 0.0).tolist()
    sizes = [int(number) for number in (*grid.shape, *grid.axes)]
    return f"{compute_digest(sizes, affine, size=4).hex()}:{checksum}"


def get_empty_label_values(settings: Settings, status: str) -> np.ndarray:
    """Return the scores of a label that neither volume holds."""
    metrics = [find_metric(name) for name in settings.metrics]
    return get_empty_values(metrics, status, settings.absent, settings.infinite_distance)
