"""Quantiles and interval limits, compared with NumPy and SciPy row by row."""

import numpy as np
import pytest
from scipy import stats

from fastseg.stats.bootstrap import compute_interval, compute_quantiles


def test_quantiles_match_nanquantile_for_unequal_value_counts():
    rng = np.random.default_rng(0)
    matrix = np.where(rng.random((30, 12)) < 0.3, np.nan, rng.normal(size=(30, 12)))
    expected = np.nanquantile(matrix, [0.5, 0.25, 0.75], axis=1)
    np.testing.assert_allclose(compute_quantiles(matrix, [0.5, 0.25, 0.75]), expected)


def test_quantiles_handle_infinite_values_and_empty_rows():
    matrix = np.array([[1, 2, np.inf], [np.inf] * 3, [-np.inf, 0, 4], [np.nan] * 3])
    expected = [[1.5, np.inf, -np.inf, np.nan], [2, np.inf, 0, np.nan], [np.inf, np.inf, 2, np.nan]]
    np.testing.assert_array_equal(compute_quantiles(matrix, [0.25, 0.5, 0.75]), expected)


def test_interval_of_normal_resamples_equals_expanded_t_limits():
    unit_counts = np.array([4, 5, 12, 100])
    resampled = np.tile(stats.norm.ppf((np.arange(100_000) + 0.5) / 100_000), (4, 1))
    low, high = compute_interval(resampled, unit_counts)
    expected = stats.t.ppf(0.975, unit_counts - 1) * np.sqrt(unit_counts / (unit_counts - 1))
    expected[0] = np.nan
    assert high == pytest.approx(expected, rel=1e-3, nan_ok=True)
    assert low == pytest.approx(-expected, rel=1e-3, nan_ok=True)
