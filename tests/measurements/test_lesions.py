import cc3d
import numpy as np
import pandas as pd
import pytest

import fastseg
from fastseg.engine.case import score_case
from fastseg.parallel.resources import Resources
from fastseg.settings.builder import make_settings
from tests import brute
from tests.brute import make_blobs

SPACING = (2.0, 0.9, 1.1)
METRICS = "lesion_tp,lesion_fp,lesion_fn,lesion_dice,pq,lesion_hd95"


def get_lesion_rows(reference, prediction, **options):
    settings = make_settings(**{"metrics": METRICS, "spacing": 1} | options)
    case = score_case(reference, {"": prediction}, settings, Resources(1 << 30))
    return pd.DataFrame(case.pairs[""].lesions)


def make_lesion_pair(seed, shape=(16, 40, 45)):
    reference = make_blobs(seed, shape, 1, 1.5, 0.06)
    return reference, np.roll(reference, 1, -1) | make_blobs([seed, 1], shape, 1, 1.5, 0.01)


@pytest.mark.parametrize("connectivity", [6, 18, 26])
@pytest.mark.parametrize("shape", [(9, 11, 13), (1, 30, 30), (20, 20, 1), (40, 50)])
def test_components_are_those_of_scipy_and_cc3d(shape, connectivity):
    for seed, share in enumerate((0.05, 0.15, 0.3, 0.6)):
        mask = np.random.default_rng(seed).random(shape) < share
        numbered, count = brute.label_components(mask, connectivity)
        rows = get_lesion_rows(mask, mask, connectivity=connectivity, metrics="pq")
        assert rows.reference_voxels.tolist() == np.bincount(numbered.ravel())[1:].tolist()
        centers = brute.ndimage.center_of_mass(mask, numbered, range(1, count + 1))
        np.testing.assert_allclose(rows[["i", "j", "k"][: mask.ndim]], centers, atol=1e-9)
        assert (
            len(rows)
            == cc3d.connected_components(np.atleast_3d(mask), connectivity=connectivity).max()
        )


@pytest.mark.parametrize("seed", range(4))
def test_matching_by_iou(seed):
    a, b = make_lesion_pair(seed)
    true, found = brute.label_components(a)[0], brute.label_components(b)[0]
    diagonal = np.linalg.norm(np.multiply(a.shape, SPACING))
    expected = brute.score_lesions_by_iou(true, found, SPACING, diagonal)
    assert min(expected[:3]) > 0
    table = fastseg.score(a, b, SPACING, metrics=METRICS)
    assert table.iloc[0, 6:].tolist() == pytest.approx(expected)
    as_instances = fastseg.score(true * 7, found * 1000, SPACING, metrics=METRICS, instances=True)
    assert as_instances.iloc[0, 6:].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("protocol", "steps", "least"), [("gli", 3, 50), ("men", 1, 50), ("met", 1, 2)]
)
def test_dilation_matching_follows_brats_rules(seed, protocol, steps, least):
    a, b = (make_blobs([seed, side], (24, 40, 45), 3, 1.5, 0.025) for side in (0, 1))
    b = np.where(b, b, np.roll(a, 2, 1) * (np.arange(45) < 25))
    table = fastseg.score(a, b, SPACING, protocol=f"brats2023-{protocol}").set_index("label")
    for region, ids in {"WT": [1, 2, 3], "TC": [1, 3], "ET": [3]}.items():
        expected = brute.score_lesions_by_dilation(
            np.isin(a, ids), np.isin(b, ids), SPACING, steps, least
        )
        assert table.loc[region, "lesion_tp":].tolist() == pytest.approx(expected)


def test_instances_that_touch_stay_apart():
    table = fastseg.score([[5, 5, 9, 9]], [[1, 1, 1, 2]], 1, metrics=METRICS, instances=True)
    assert table.iloc[0, 6:9].tolist() == [2, 0, 0]


def test_the_table_and_the_minimum_volume():
    reference, prediction = (
        [[1, 1, 1, 0, 1, 0, 0, 0, 0, 0, 1, 1]],
        [[1, 1, 0, 0, 0, 0, 1, 1, 0, 0, 0, 0]],
    )
    rows = get_lesion_rows(reference, prediction, spacing=2, min_lesion_volume=4)
    assert rows.status.tolist() == ["matched", "missed", "spurious"]
    assert rows.match.tolist() == ["1", "", ""]
    assert rows.volume_mm3.tolist() == [12, 8, 8]
    assert rows.j.tolist() == [1, 10.5, 6.5]
    assert rows.dice.tolist() == [0.8, 0, 0]


def test_detection_scores():
    metrics = "lesion_precision,lesion_recall,lesion_f1"
    table = fastseg.score([[1, 0, 1, 0, 1, 0, 0, 2]], [[1, 0, 0, 0, 0, 0, 1, 0]], metrics=metrics)
    assert table.iloc[:, 6:].to_numpy().tolist() == [[0.5, 1 / 3, 0.4], [0, 0, 0]]


def test_a_hundred_thousand_lesions():
    reference = np.zeros((100, 100, 120), bool)
    reference[::2, ::2, ::3] = True
    table = fastseg.score(reference, reference | np.roll(reference, 1, 2), 1, metrics=METRICS)
    assert table.iloc[0, 6:].tolist() == pytest.approx([100_000, 0, 0, 2 / 3, 0.5, 1])
