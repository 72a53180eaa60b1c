"""Checks of a measured pair, for signs that an input does not mean what it was read as."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress
from typing import NamedTuple

import numpy as np

from fastseg.engine.interpretation import check_channels, check_gray_levels
from fastseg.engine.label_resolver import format_keys, select_shown_keys
from fastseg.engine.loading.layers import PLAIN_IDS
from fastseg.engine.pair import AlignedPair
from fastseg.engine.partial_results import PartialResults, StoredIds
from fastseg.errors import InputError
from fastseg.kernels.columns import LABEL
from fastseg.measurements.distances import SurfaceDistances
from fastseg.metrics.tallies import Tally
from fastseg.rle.box import Box
from fastseg.rle.masks import PREDICTION, REFERENCE, LabelKey
from fastseg.rle.runs import count_voxels

_MIN_BORDER_SHARE = 0.9


class RowFindings(NamedTuple):
    """What `find_problems` needs to know of a pair's rows."""

    without_tolerance: Sequence[LabelKey] = ()
    without_distances: Sequence[LabelKey] = ()
    has_common_label: bool = False

    def add_rows(self, pair: AlignedPair, labels: list[LabelKey], tally: Tally) -> "RowFindings":
        without_tolerance, without_distances, has_common_label = self
        if tally.tolerances is not None:
            added = compress(labels, np.isnan(tally.tolerances))
            without_tolerance = select_shown_keys(chain(without_tolerance, added))
        if pair.context.has_ignore_label and (histograms := tally.results.get(SurfaceDistances())):
            added = compress(labels, histograms.is_undefined)
            without_distances = select_shown_keys(chain(without_distances, added))
        has_common_label |= bool(tally.tp.any() or ((tally.fn > 0) & (tally.fp > 0)).any())
        return RowFindings(without_tolerance, without_distances, has_common_label)


def check_interpretation(pair: AlignedPair, results: PartialResults) -> None:
    """Raise InputError where the values contradict the reading that they were scored under."""
    may_overlap = len(pair.reference) > 1 or pair.reference[0].encoding.kind == "independent"
    evidence = iter(results.evidence)
    for layers, ids in zip((pair.reference, pair.prediction), results.stored_ids, strict=True):
        for aligned in layers:
            volume = aligned.layer.volume
            check_channels(volume, aligned.encoding, next(evidence), pair.settings, may_overlap)
            if aligned.encoding.kind == "ids":
                check_gray_levels(volume, ids, pair.settings)
    if len(pair.prediction) == 1 and pair.prediction[0].layer.volume.channels > 1:
        _check_channel_per_label(pair, results)
    _check_background(pair, results)


def find_problems(
    pair: AlignedPair, stored_ids: StoredIds, findings: RowFindings, notes: list[str]
) -> Iterator[InputError]:
    """Doubts that leave the scores standing. Lesser ones are appended to `notes`."""
    settings, reference_name = pair.settings, pair.reference[0].layer.volume.name
    if not pair.prediction:
        return
    if unknown := format_keys(findings.without_tolerance):
        cause = f"--tolerances has no value for the labels {unknown}"
        yield InputError(reference_name, cause, "Add them, or select labels with --labels")
    if blank := findings.without_distances:
        cause = (
            f"every surface point of the labels {format_keys(blank)} lies next to ignored voxels,"
            " so their distances are blank"
        )
        yield InputError(reference_name, cause, "Use overlap metrics")
    if settings.strict_labels and not pair.resolver.is_named(REFERENCE):
        known = {settings.ignore, *(id for label in settings.labels or () for id in label.ids)}
        if unlisted := format_keys(x for x in stored_ids[REFERENCE] if x not in known):
            yield InputError(
                reference_name,
                f"it holds ids that are in no label of the protocol {settings.protocol}:"
                f" {unlisted}",
                "Renumber them as the protocol does, or give --labels with your own ids",
            )
    if reassigned := pair.resolver.find_reassigned_ids(stored_ids[REFERENCE]):
        yield InputError(
            reference_name,
            f"it holds {format_keys(reassigned)}, which --prediction-labels gives another meaning"
            " in the prediction",
            "Add the prediction's ids for these labels to --prediction-labels",
        )
    if pair.resolver.matches_by_id and not findings.has_common_label:
        yield from _compare_id_sets(pair, stored_ids, notes)


def _check_channel_per_label(pair: AlignedPair, results: PartialResults) -> None:
    """Where a label has no channel, the others are likely to be shifted."""
    volume = pair.prediction[0].layer.volume
    covered = {key for keys in pair.list_channel_keys(PREDICTION, 0) for key in keys}
    for key in compress(results.rows.labels, _count_reference_voxels(results)):
        if key not in covered:
            raise InputError(
                volume.name,
                f"none of its {volume.channels} channels stands for the reference's label {key}",
                "Save one channel for each id, the background first; for one sigmoid per label,"
                " give --channels independent and list the labels in order with --labels",
            )


def _check_background(pair: AlignedPair, results: PartialResults) -> None:
    settings, aligned = pair.settings, pair.reference[0]
    if settings.background is not None or settings.labels is not None or len(pair.reference) > 1:
        return
    if (
        len(results.stored_ids[REFERENCE]) < 2
        or aligned.encoding != PLAIN_IDS
        or aligned.layer.cropped
    ):
        return
    sizes, volume_box = _count_reference_voxels(results), pair.context.reference_box
    if settings.lesions.instances or 2 * sizes.max() <= volume_box.voxel_count:
        return
    key = results.rows.labels[sizes.argmax()]
    faces = list(_list_faces(volume_box))
    runs = np.concatenate([aligned.read_runs(face) for face in faces])
    if (
        count_voxels(runs[runs[:, LABEL] == key])
        >= _MIN_BORDER_SHARE * sum(f.voxel_count for f in faces)
        > 0
    ):
        raise InputError(
            aligned.layer.volume.name,
            f"its id {key} fills the border and most of the volume, as a background does",
            f"Give --background {key}, or --background 0 if {key} is a structure",
        )


def _count_reference_voxels(results: PartialResults) -> np.ndarray:
    tp, _, fn = results.partials[0].T  # `OverlapCounts` is always the first measurement
    return tp + fn


def _list_faces(box: Box) -> Iterable[Box]:
    for axis in range(3):
        if box.shape[axis] > 2:
            yield box.split_at(axis, box.low[axis] + 1)[0]
            yield box.split_at(axis, box.high[axis] - 1)[1]


def _compare_id_sets(
    pair: AlignedPair, stored_ids: StoredIds, notes: list[str]
) -> Iterator[InputError]:
    """A table of zeros is more often a mix-up of ids than a bad prediction."""
    # A background channel that is judged by a threshold is among the stored ids.
    reference_ids, prediction_ids = (x[x != pair.settings.background_id] for x in stored_ids)
    has_both_sides = len(reference_ids) and len(prediction_ids)
    if not has_both_sides or np.isin(reference_ids, prediction_ids).any():
        return
    cause = (
        f"no label in common: it has {format_keys(prediction_ids)} where the reference has"
        f" {format_keys(reference_ids)}"
    )
    if any(np.array_equal(ids, [255]) for ids in stored_ids):
        cause += "; one is probably a mask of 0 and 255"
    elif len(reference_ids) == len(prediction_ids) == 1:  # an ordinary miss looks the same
        notes.append(f"{cause}; if they mean the same, give --prediction-labels")
        return
    else:
        cause += "; the two probably number their labels differently"
    remedy = "Save both with the same ids, or translate them with --labels and --prediction-labels"
    yield InputError(pair.prediction[0].layer.volume.name, cause, remedy)
