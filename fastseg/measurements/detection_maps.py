"""Matches the candidates of a detection map, and counts the outcomes by confidence."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastseg.measurements.contract import BlockData, CaseContext, MeasuredBlock, Measurement, Rows
from fastseg.measurements.lesion_blocks import collect_lesion_masks, describe_block
from fastseg.measurements.lesion_joining import FragmentJoiner
from fastseg.measurements.statistics import Histogram
from fastseg.parallel.resources import Resources
from fastseg.rle.masks import PREDICTION

# The statistics, each keyed by confidence. A miss has the key 0.
FOUND, FALSE, MISSED = "found_lesions", "false_lesions", "missed_lesions"
POSITIVE_CASES, NEGATIVE_CASES = "positive_cases", "negative_cases"

Statistics = dict[str, Histogram]


@dataclass(frozen=True)
class DetectionMaps(Measurement[list[MeasuredBlock], Statistics]):
    """A partial result lists blocks of lesion fragments, which are joined at the end."""

    def measure_block(self, block: BlockData) -> list[MeasuredBlock]:
        masks = collect_lesion_masks(block, has_confidences=True)
        lesions = describe_block(masks, block.context, block.core, has_confidences=True)
        row_indices = np.arange(len(block.rows.labels))
        return [MeasuredBlock(block.core, 0.0, block.rows, row_indices, lesions)]

    def is_final(self, block: MeasuredBlock) -> bool:
        return False

    def merge_partials(
        self, blocks: Sequence[MeasuredBlock], row_count: int
    ) -> list[MeasuredBlock]:
        return [block._replace(partial=block.partial[0].partial) for block in blocks]

    def finalize_result(
        self, merged: list[MeasuredBlock], rows: Rows, context: CaseContext, resources: Resources
    ) -> Statistics:
        row_count = len(rows.labels)
        parts = [block.partial for block in merged]
        joined = FragmentJoiner(merged, parts, row_count, context, resources).join_lesions()
        matches, owners = joined.matches, np.concatenate([x[PREDICTION] for x in joined.owners])
        reference, candidates = matches.reference, matches.prediction
        maxima = np.concatenate([part.confidences for part in parts])
        confidences = _find_maxima(owners, maxima, len(candidates.ids))
        lesions, components = matches.links.T
        lesion_confidences = _find_maxima(lesions, confidences[components], len(reference.ids))
        lesion_rows = reference.rows[matches.scored_indices]
        lesion_confidences = lesion_confidences[matches.scored_indices]
        is_detected, is_missed = lesion_confidences > 0, lesion_confidences == 0
        false_positive_indices = matches.false_positive_indices
        case_scores = _find_maxima(candidates.rows, confidences, row_count)
        is_positive = np.bincount(lesion_rows, minlength=row_count) > 0
        is_flagged = ~is_positive & (case_scores > 0)
        return {
            FOUND: _count_keys(lesion_rows[is_detected], lesion_confidences[is_detected]),
            MISSED: _count_keys(lesion_rows[is_missed], lesion_confidences[is_missed]),
            FALSE: _count_keys(
                candidates.rows[false_positive_indices], confidences[false_positive_indices]
            ),
            POSITIVE_CASES: _count_keys(np.flatnonzero(is_positive), case_scores[is_positive]),
            NEGATIVE_CASES: _count_keys(np.flatnonzero(is_flagged), case_scores[is_flagged]),
        }

    def get_statistics(self, result: Statistics) -> Statistics:
        return result


def _find_maxima(groups: np.ndarray, values: np.ndarray, group_count: int) -> np.ndarray:
    maxima = np.zeros(group_count)
    np.maximum.at(maxima, groups, values)
    return maxima


def _count_keys(row_indices: np.ndarray, keys: np.ndarray) -> Histogram:
    # Complex numbers sort by their real part first, which is far faster than `unique(axis=0)`.
    entries, counts = np.unique(row_indices + 1j * keys, return_counts=True)
    return Histogram(entries.real.astype(np.int64), entries.imag, counts)
