"""Metrics of sufficient statistics that are summed over cases, and the curves behind them."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from fastseg.measurements.calibration import BIN_COUNT
from fastseg.measurements.statistics import PooledSums
from fastseg.metrics.calibration import get_bin_sums
from fastseg.metrics.detection import compute_operating_points
from fastseg.metrics.overlap import divide_or_default
from fastseg.metrics.table import find_metric
from fastseg.stats.bootstrap import compute_interval, compute_mean
from fastseg.stats.rows import Rows
from fastseg.stats.subgroups import Group
from fastseg.volumes.model import normalize_name

_MAX_BATCH_CELLS = 1 << 21  # per (keys, samples) histogram


class _LabelStatistics:
    """One method's statistics of one label, for sums over any weighted sample of cases."""

    def __init__(self, table: pd.DataFrame, is_counted: np.ndarray, voxels: np.ndarray) -> None:
        """`table` has case indices. `is_counted` and `voxels` have one value per case."""
        from scipy.sparse import csr_array

        self.is_counted, self._voxels = is_counted, voxels
        self.keys, key_indices = np.unique(table["key"].to_numpy(float), return_inverse=True)
        cases, values = table["case"].to_numpy(int), table["value"].to_numpy(float)
        self._matrices = {
            str(name): csr_array(
                (values[entries], (key_indices[entries], cases[entries])),
                (len(self.keys), len(voxels)),
            )
            for name, entries in table.groupby("statistic").indices.items()
        }

    def sum_cases(self, case_weights: np.ndarray) -> PooledSums:
        weights = case_weights * self.is_counted[:, None].astype(float)
        histograms = {name: matrix @ weights for name, matrix in self._matrices.items()}
        return PooledSums(self.keys, histograms, weights.sum(axis=0), self._voxels @ weights)


def compute_pooled_values(
    rows: Rows, method: int, metric_name: str, case_weights: np.ndarray, whole_cases: bool = True
) -> np.ndarray:
    """Return (labels + 1, samples) values for (cases, samples) weights; the last row is `all`.

    Without `whole_cases`, a label is pooled only over the cases in which `rows` has it.
    """
    metric, sample_count = find_metric(metric_name), case_weights.shape[1]
    values = np.full((len(rows.labels), sample_count), np.nan)
    labels = np.unique(rows.label[rows.method == method]).tolist()
    skips_empty = rows.skips_empty_for(metric_name)
    for label, statistics in _iterate_statistics(rows, method, labels, whole_cases, skips_empty):
        batch_size = max(1, _MAX_BATCH_CELLS // max(len(statistics.keys), len(rows.cases)))
        for start in range(0, sample_count, batch_size):
            batch = slice(start, start + batch_size)
            values[label, batch] = metric.pool_sums(statistics.sum_cases(case_weights[:, batch]))
    return np.vstack([values, compute_mean(values[rows.in_cohort])])


def resample_pooled_values(rows: Rows, group: Group, method: int, metric_name: str) -> np.ndarray:
    """Return (labels + 1, 1 + resamples) values within `group`. Column 0 is the observed one."""
    weights = group.bootstrap.get_case_weights(np.arange(len(rows.cases)))
    weights = np.column_stack([group.cases, weights * group.cases[:, None]])
    selected = rows.select_rows(group.rows)
    return compute_pooled_values(selected, method, metric_name, weights, group.whole_cases)


def compute_pooled_interval(
    rows: Rows, group: Group, method: int, metric_name: str, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each label's count of pooled cases, and the interval of its resampled `values`."""
    selected, skips_empty = rows.select_rows(group.rows), rows.skips_empty_for(metric_name)
    is_counted = _select_cases(selected, method, group.whole_cases, skips_empty) & group.cases
    is_counted = np.vstack([is_counted, is_counted[rows.in_cohort].any(axis=0)])
    unit_counts = group.bootstrap.count_units(is_counted, np.arange(len(rows.cases)))
    return is_counted.sum(axis=1), compute_interval(values[:, 1:], unit_counts)


def compute_froc_curve(rows: Rows, method: int, label: int) -> pd.DataFrame:
    """Return the operating point of each confidence, from no candidate to all of them."""
    sums = _sum_all_cases(rows, method, label)
    detected_counts, false_positive_counts, lesion_counts = compute_operating_points(sums)
    confidences = np.append(np.inf, sums.keys[::-1])
    detected_counts = np.append(0.0, detected_counts)
    false_positive_counts = np.append(0.0, false_positive_counts)
    curve = pd.DataFrame(
        {
            "confidence": confidences,
            "false_per_case": divide_or_default(false_positive_counts, sums.case_counts),
            "sensitivity": divide_or_default(detected_counts, lesion_counts, np.nan),
        }
    )
    has_candidates = np.diff(detected_counts + false_positive_counts, prepend=-1) > 0
    return curve[has_candidates].reset_index(drop=True)


def compute_reliability_diagram(rows: Rows, method: int, label: int) -> pd.DataFrame:
    """Return the mean probability and mean target of each non-empty bin, pooled over cases."""
    sums = get_bin_sums(_sum_all_cases(rows, method, label))[..., 0]
    bins = np.flatnonzero(sums[0])
    counts, probabilities, targets = sums[:, bins]
    return pd.DataFrame(
        {
            "bin_low": bins / BIN_COUNT,
            "bin_high": (bins + 1) / BIN_COUNT,
            "voxel_count": counts.astype(np.int64),
            "mean_probability": probabilities / counts,
            "mean_target": targets / counts,
        }
    )


def _sum_all_cases(rows: Rows, method: int, label: int) -> PooledSums:
    _, statistics = next(
        _iterate_statistics(rows, method, [label], True, rows.skips_empty_references)
    )
    return statistics.sum_cases(np.ones((len(rows.cases), 1)))


def _select_cases(rows: Rows, method: int, whole_cases: bool, skips_empty: bool) -> np.ndarray:
    """Return the (labels, cases) mask of the cases that are pooled."""
    rows = rows.select_rows(rows.method == method)
    is_counted = np.full((len(rows.labels), len(rows.cases)), whole_cases and not skips_empty)
    is_counted &= rows.is_scored[method]
    is_counted[rows.label, rows.case] = ~rows.excluded & (rows.in_reference | (not skips_empty))
    return is_counted


def _iterate_statistics(
    rows: Rows, method: int, labels: Sequence[int], whole_cases: bool, skips_empty: bool
) -> Iterator[tuple[int, _LabelStatistics]]:
    table = rows.statistics.reindex(
        columns=["method", "case", "label", "statistic", "key", "value"]
    )
    table = table[table["method"] == rows.methods[method]]
    case_indices = {case: index for index, case in enumerate(rows.cases)}
    table = table.assign(case=[case_indices.get(case, -1) for case in table["case"].tolist()])
    label_by_name = rows.index_labels()
    codes, keys = pd.factorize(np.asarray(table["label"].array))
    indices = np.array([label_by_name.get(normalize_name(str(key)), -1) for key in keys], int)
    entries_by_label = table.groupby(np.where(table["case"] >= 0, indices[codes], -1)).indices
    is_counted = _select_cases(rows, method, whole_cases, skips_empty)
    for label in labels:
        entries = table.iloc[entries_by_label.get(label, [])]
        yield label, _LabelStatistics(entries, is_counted[label], rows.voxels[method])
