"""One method's overall mean of a metric."""

import numpy as np

from fastseg.metrics import averaging
from fastseg.metrics.table import Metric
from fastseg.stats.bootstrap import compute_label_means
from fastseg.stats.rows import ALL
from fastseg.stats.summary import summarize_results
from fastseg.storage.tables import Results


def compute_overall_mean(results: Results, metric: str) -> float:
    """Return the mean in the summary's row `all`, for a run with one method."""
    summary = summarize_results(results, metrics=[metric])
    return float(summary.loc[summary["label"] == ALL, "mean"].iloc[0])


def compute_direct_mean(
    metric: Metric,
    skips_empty_references: bool,
    label: np.ndarray,
    counts: np.ndarray,
    values: np.ndarray,
    diagonal_mm: np.ndarray,
) -> float:
    """As `compute_overall_mean`, from stored rows, if no rule adds a row or pools the cases."""
    in_reference, no_rows = counts[:, 0] + counts[:, 2] > 0, np.zeros(len(label), bool)
    if not in_reference.any():
        return np.nan
    if metric.is_distance:
        values = np.where(np.isinf(values) & np.isfinite(diagonal_mm), diagonal_mm, values)
    excluded = ~in_reference & skips_empty_references
    masks = averaging.RowMasks(excluded, counts.sum(axis=1) == 0, no_rows, in_reference)
    terms = averaging.compute_mean_terms(metric, values, masks, label, diagonal_mm, False)
    in_cohort = np.bincount(label, in_reference) > 0
    return float(compute_label_means(terms[:, None], label, in_cohort)[-1, 0])
