"""How much a ranking changes between bootstrap resamples."""

import numpy as np

from fastseg.stats.bootstrap import compute_interval

RANK_FRACTION_COLUMN = "rank_{}_fraction"


def compute_rank_intervals(ranks: np.ndarray, unit_count: int) -> dict[str, np.ndarray]:
    """Return columns of a ranking, given (methods, 1 + resamples) `ranks`; column 0 is observed."""
    observed, resampled = ranks[:, 0], ranks[:, 1:].astype(float)
    low, high = compute_interval(resampled, np.full(len(ranks), unit_count))
    is_first = resampled == 1
    wins = (is_first / is_first.sum(axis=0)).mean(axis=1)  # tied methods split the win
    return {
        "rank_low": np.minimum(np.floor(low), observed),
        "rank_high": np.maximum(np.ceil(high), observed),
        "wins": np.where(np.isnan(low), np.nan, wins),
    }


def compute_rank_distribution(ranks: np.ndarray) -> dict[str, np.ndarray]:
    """Return the mean Kendall's tau, and each method's fraction of resamples at each rank."""
    columns = {"kendall_tau": np.full(len(ranks), compute_kendall_tau(ranks).mean())}
    for rank in range(1, len(ranks) + 1):
        columns[RANK_FRACTION_COLUMN.format(rank)] = (ranks[:, 1:] == rank).mean(axis=1)
    return columns


def compute_kendall_tau(ranks: np.ndarray) -> np.ndarray:
    """Return tau-b between column 0 of `ranks` and each other column.

    It is NaN if column 0 ties all methods, and 0 for another column that does.
    """
    concordance, untied_counts = np.zeros((2, ranks.shape[1]))
    for index, row in enumerate(ranks):
        signs = np.sign(ranks[index + 1 :] - row)
        concordance += signs[:, 0] @ signs
        untied_counts += np.count_nonzero(signs, axis=0)
    if not untied_counts[0]:
        return np.full(ranks.shape[1] - 1, np.nan)
    return concordance[1:] / np.sqrt(untied_counts[0] * untied_counts[1:].clip(1))
