"""Binary STAPLE (Warfield et al., 2004) on runs.

A voxel's estimate depends only on which raters marked it, so the iteration runs on the distinct
patterns of votes, weighted by their voxel counts.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MAX_RATERS = 62  # a pattern is the bits of one int64
_CONVERGENCE_STEP = 1e-7  # of a sensitivity or specificity, as in ITK
_MAX_ITERATIONS = 100_000


class StapleEstimate(NamedTuple):
    intervals: np.ndarray  # (n, 2): the voxels that any rater marked, split where the votes change
    probabilities: np.ndarray  # for each interval, that it is foreground
    unmarked_probability: float  # of a voxel that no rater marked
    sensitivities: np.ndarray  # for each rater
    specificities: np.ndarray


def estimate_staple(masks: Sequence[np.ndarray], voxel_count: int) -> StapleEstimate:
    """Estimate the true mask from each rater's intervals, among `voxel_count` voxels."""
    edges = np.concatenate([mask.ravel() for mask in masks])
    bits = np.repeat(1 << np.arange(len(masks), dtype=np.int64), [mask.size for mask in masks])
    order = edges.argsort(kind="stable")
    edges, patterns = edges[order], np.bitwise_xor.accumulate(bits[order])[:-1]
    is_marked = (patterns != 0) & (edges[1:] > edges[:-1])
    intervals = np.stack([edges[:-1], edges[1:]], axis=1)[is_marked]
    lengths = np.diff(intervals).ravel()
    distinct, indices = np.unique(np.append(0, patterns[is_marked]), return_inverse=True)
    counts = np.bincount(indices, np.append(voxel_count - lengths.sum(), lengths))
    votes = (distinct[:, None] >> np.arange(len(masks)) & 1).astype(bool)
    probabilities, sensitivities, specificities = _maximize_expectation(votes, counts)
    return StapleEstimate(
        intervals, probabilities[indices[1:]], probabilities[0], sensitivities, specificities
    )


def _maximize_expectation(
    votes: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each pattern's probability, and each rater's sensitivity and specificity."""
    probabilities = votes.mean(axis=1)
    prior = probabilities @ counts / counts.sum()
    previous = np.full((2, votes.shape[1]), np.nan)
    if not 0 < prior < 1:  # the raters agree, and one class is empty
        return probabilities, *np.where([[prior > 0], [prior < 1]], 1.0, previous)
    for _ in range(_MAX_ITERATIONS):
        foreground, background = probabilities * counts, (1 - probabilities) * counts
        rates = np.stack(
            [foreground @ votes / foreground.sum(), background @ ~votes / background.sum()]
        )
        sensitivities, specificities = rates.clip(0, 1)
        positive = prior * np.where(votes, sensitivities, 1 - sensitivities).prod(axis=1)
        negative = (1 - prior) * np.where(votes, 1 - specificities, specificities).prod(axis=1)
        total = positive + negative
        probabilities = np.divide(positive, total, out=np.zeros_like(total), where=total > 0)
        if np.abs(rates - previous).max() <= _CONVERGENCE_STEP:
            break
        previous = rates
    return probabilities, sensitivities, specificities
