import numpy as np
import pytest

from fastseg.engine.case import score_case
from fastseg.measurements import distance_bins, lesion_distances, lesion_joining, memory_limit
from fastseg.measurements.conventions import CONVENTIONS
from fastseg.parallel.resources import Resources
from fastseg.settings.model import LesionRules, Settings
from tests.brute import make_blobs
from tests.engine.test_any_content import copy_by_pickling
from tests.engine.test_blocks import make_store, map_serially

METRICS = (
    "lesion_tp",
    "lesion_fp",
    "lesion_dice",
    "lesion_hd95",
    "lesion_count_error",
    "pq",
    "lesion_nsd@1",
    "lesion_nsd@3",
)


def score_pair(inputs, memory, rules, metrics=METRICS, **options):
    rounds = []

    def map_tasks(function, items, on_result):
        rounds.append(len(items))
        return map_serially(function, map(copy_by_pickling, items), on_result)

    settings = Settings(metrics=metrics, spacing=(0.7,), lesions=LesionRules(**rules), **options)
    resources = Resources(memory, map_tasks=map_tasks)
    return score_case(inputs[0], {"": inputs[1]}, settings, resources).pairs[""], rounds


@pytest.mark.parametrize("shape", [(26, 44, 42), (110, 120)])
@pytest.mark.parametrize(
    "rules",
    [
        {"iou": 0.05},
        {"iou": 0, "connectivity": 6, "min_volume": 2},
        {"matching": "overlap", "connectivity": 18},
        {"matching": "optimal", "iou": 0.05},
        {"matching": "dilation", "dilation": 2},
        {"matching": "dilation", "dilation": 1, "instances": True},
        {"instances": True, "iou": 0.01},
    ],
)
def test_lesions_do_not_depend_on_blocks(monkeypatch, shape, rules):
    monkeypatch.setattr(lesion_joining, "_BYTES_PER_RANGE_ROW", 1 << 60)  # the shortest ranges
    reference = make_blobs(len(str(rules)), shape, 4, 1.2, 0.04)
    arrays = reference, np.maximum(np.roll(reference, 1, -1), make_blobs(1, shape, 3, 1.0, 0.04))
    whole, rounds = score_pair(arrays, 1 << 30, rules, ignore=4)
    assert not rounds
    assert "matched" in whole.lesions["status"]
    inputs = [make_store(array, (9,) * len(shape)) for array in arrays]
    split, rounds = score_pair(inputs, 10_000, rules, ignore=4)
    assert rounds[0] > 1
    np.testing.assert_equal(split.lesions, whole.lesions)
    np.testing.assert_array_equal(split.values, whole.values)


def test_a_lesion_through_many_blocks_counts_once():
    volume = np.zeros((60, 30, 30), np.uint8)
    volume[::4, ::4, ::4] = volume[:, 2, 2] = 1
    scores, rounds = score_pair([volume, volume], 20_000, {}, ("lesion_tp",))
    assert rounds
    assert scores.values.tolist() == [[15 * 8 * 8 + 1]]


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("shape", [(30, 50, 60), (150, 170)])
@pytest.mark.parametrize(
    "rules", [{"matching": "dilation", "dilation": 1}, {"instances": True, "iou": 0.01}]
)
def test_lesions_that_exceed_a_task_are_measured_in_blocks(monkeypatch, convention, shape, rules):
    monkeypatch.setattr(distance_bins, "_MIN_BINNED_ENTRIES", 16)
    monkeypatch.setattr(memory_limit, "_MIN_LIMIT_BYTES", 0)
    measure_large_lesion, boxes = lesion_distances.measure_large_lesion, []

    def record_lesion(parts, box, *arguments):
        boxes.append(box)
        return measure_large_lesion(parts, box, *arguments)

    monkeypatch.setattr(lesion_distances, "measure_large_lesion", record_lesion)
    reference = make_blobs(3, shape, 2, 3, 0.25)
    reference[..., :9] = 1  # reaches several faces of the volume
    reference[..., 20:22, 10:50] = 9
    arrays = reference, np.maximum(np.roll(reference % 9, 2, 0), make_blobs(4, shape, 2, 1, 0.02))
    arrays[1][..., 25:] *= arrays[1][..., 25:] != 1  # which leaves distances beyond any margin
    whole, split = (
        score_pair(arrays, memory, rules, ignore=9, convention=convention)[0]
        for memory in (1 << 30, 30_000)
    )
    assert any(box.low[2] == 0 for box in boxes)
    np.testing.assert_equal(split.lesions, whole.lesions)
    np.testing.assert_array_equal(split.values, whole.values)
