"""A probability's score depends on neither its padding, its batch nor the other metrics."""

import nibabel
import numpy as np
import pytest

import fastseg
from tests.helpers import make_cube

MASK = make_cube()


@pytest.mark.parametrize("memory", [None, "200kB"])
@pytest.mark.parametrize("outside", [0, 0.2, 0.9])
def test_outside_the_reference_only_foreground_probabilities_count(outside, memory):
    inside, affine = np.where(MASK, 0.6, 0.2), np.eye(4)
    affine[:3, 3] = -3
    prediction = nibabel.Nifti1Image(np.pad(inside, 3, constant_values=outside), affine)
    options = {"metrics": "brier,ece,cross_entropy", "resample": "nearest", "memory": memory}
    table = fastseg.score(nibabel.Nifti1Image(MASK, np.eye(4)), prediction, **options)
    errors = np.append(abs(inside - MASK), [outside] * (outside > 0.5) * (22**3 - 16**3))
    expected = np.mean(errors**2), errors.mean(), -np.log(1 - errors).mean()
    assert table.iloc[0, -3:].tolist() == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:.*Run.problems:UserWarning")
def test_a_missing_prediction_is_not_perfectly_calibrated_for_labels_of_other_cases():
    references = {"a": MASK + make_cube(2, 10, 2) + make_cube(2, 13, 3), "b": MASK}
    probabilities = np.stack([np.where(references["a"] == id, 0.7, 0.1) for id in range(4)])
    run = fastseg.score_cohort(references, {"ours": {"a": probabilities}}, metrics="ace")
    assert run.summary()["mean"].tolist() == pytest.approx([(0.2 + 1) / 2] * 4)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_detection_metric_does_not_change_the_threshold(dtype):
    table = fastseg.score(MASK, MASK * dtype(0.9), metrics="dice,lesion_ap", threshold=0.9)
    assert table.dice[0] == 1


@pytest.mark.parametrize("step", [1, -1])
def test_logits_in_one_case_do_not_change_the_others_of_its_batch(step):
    predictions = np.array([[np.where(MASK, *values)] * 2 for values in [(3, -2), (0.9, 0.1)]])
    scorer = fastseg.Scorer(3, "dice", channels="independent")
    scorer.update(np.array([[MASK] * 2] * 2), predictions[::step])
    assert scorer.compute_mean("dice") == 1


def test_soft_functions_align_metatensors_by_their_affines():
    meta_tensor = pytest.importorskip("monai.data").MetaTensor
    affine = np.diag([-1.0, 1, 1, 1])
    affine[0, 3] = 15
    reference = meta_tensor(MASK[None], affine=np.eye(4))
    prediction = meta_tensor(np.float32(MASK[None, ::-1]), affine=affine)
    assert fastseg.soft.dice(reference, prediction) == pytest.approx(1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_boxes_may_be_a_networks_output(dtype):
    torch = pytest.importorskip("torch")
    boxes, confidences = (
        torch.tensor(values, dtype=getattr(torch, dtype), requires_grad=True)
        for values in ([[0, 0, 2, 2.0]], [0.9])
    )
    assert fastseg.boxes.average_precision([boxes], [boxes], [confidences]) == 1


@pytest.mark.parametrize("scale", [8.0, 8.3])
def test_logits_are_refused_under_a_threshold_even_if_they_are_whole_numbers(scale):
    with pytest.raises(fastseg.InputError, match="sigmoid"):
        fastseg.score(MASK, MASK * scale - 4, metrics="dice", threshold=0.5)
