import re
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import fastseg
from fastseg.engine.evaluator import _plan_measurements
from fastseg.metrics.table import METRICS, find_metric
from tests.brute import make_blobs


@pytest.fixture(autouse=True)
def restore_metrics():
    saved = dict(METRICS)
    yield
    METRICS.clear()
    METRICS.update(saved)


@pytest.mark.parametrize("memory", ["1GB", "30kB"])
def test_documented_measurement_matches_scipy_whole_and_in_blocks(memory):
    page = (Path(__file__).parents[2] / "docs" / "how-it-works.md").read_text("utf-8")
    namespace = {"__name__": __name__}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], namespace)
    find_metric.cache_clear()
    _plan_measurements.cache_clear()
    cores, measure_block = [], namespace["Centers"].measure_block
    namespace["Centers"].measure_block = lambda self, x: (
        cores.append(x.core) or measure_block(self, x)
    )
    sides, spacing = [make_blobs(seed, (30, 40, 50)) for seed in range(2)], (2, 0.5, 1)
    table = fastseg.score(*sides, spacing, metrics="center_distance", memory=memory)
    centers = [np.array(ndimage.center_of_mass(side > 0, side, [1, 2, 3])) for side in sides]
    expected = np.linalg.norm((centers[0] - centers[1]) * spacing, axis=1)
    assert table.center_distance.tolist() == pytest.approx(expected)
    assert (len(cores) > 1) == (memory == "30kB")


def test_metric_value_does_not_depend_on_its_name():
    METRICS["log_loss"] = METRICS["cross_entropy"]
    table = fastseg.score([[1, 0]], [[0.5, 0.5]], metrics="log_loss")
    assert table.log_loss[0] == pytest.approx(np.log(2))


@pytest.mark.parametrize("tolerance", [0, 1, 2.5])
@pytest.mark.parametrize("memory", ["1GB", "200kB"])
def test_limited_search_gives_the_nsd_of_the_full_search(tolerance, memory):
    sides, metric = [make_blobs(seed, (30, 40, 50), 4) for seed in range(2)], f"nsd@{tolerance}"
    limited = fastseg.score(*sides, (2, 0.5, 1), metrics=metric, memory=memory)
    full = fastseg.score(*sides, (2, 0.5, 1), metrics=[metric, "hd"])
    assert limited[metric].tolist() == pytest.approx(full[metric].tolist(), rel=1e-14)
