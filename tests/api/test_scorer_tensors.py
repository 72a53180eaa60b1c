"""Tensors on the CPU, on a simulated accelerator, and on a GPU if there is one."""

import subprocess
import sys
import types
from functools import partial

import numpy as np
import pandas as pd
import pytest

import fastseg
from tests.batches import assert_matches_score, compute_softmax, make_logits, score_batch

torch = pytest.importorskip("torch")

METRICS = "dice,hd95"
LABELS, LOGITS = make_logits(0, 3, (6, 9, 8))
PROBABILITIES = compute_softmax(LOGITS)


class DeviceTensor(torch.Tensor):
    """Computes on the CPU, but reports another device and counts the bytes that leave it."""

    copied_bytes = 0
    device = types.SimpleNamespace(type="cuda")

    def cpu(self):
        DeviceTensor.copied_bytes += self.numel() * self.element_size()
        return self.as_subclass(torch.Tensor)

    def numpy(self):
        raise TypeError("a tensor on an accelerator cannot be viewed by NumPy")

    __array__ = numpy


@pytest.fixture(params=["cpu", "simulated", "cuda"])
def to_tensor(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if request.param == "simulated":
        return lambda array: torch.as_tensor(array).as_subclass(DeviceTensor)
    return partial(torch.as_tensor, device=request.param)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64", "float8_e5m2"])
@pytest.mark.parametrize("memory_format", ["contiguous_format", "channels_last_3d"])
def test_logits_of_any_dtype_and_layout_match_score(to_tensor, dtype, memory_format):
    rounded = torch.from_numpy(LOGITS).to(getattr(torch, dtype))  # which creates ties
    logits = to_tensor(rounded.contiguous(memory_format=getattr(torch, memory_format)))
    labels = to_tensor(LABELS[:, None].astype(np.float32))
    scorer = score_batch(labels, logits.requires_grad_(), 3, (2, 1, 1), metrics=METRICS)
    predicted = rounded.detach().double().numpy().argmax(axis=1)
    assert_matches_score(scorer, LABELS, predicted, [(2, 1, 1)] * 3, metrics=METRICS)


def test_bfloat16_softmax_and_permuted_axes_match_score(to_tensor):
    rounded = torch.from_numpy(PROBABILITIES).bfloat16().transpose(2, 4)
    labels = LABELS.swapaxes(1, 3)
    scorer = score_batch(to_tensor(labels), to_tensor(rounded), 3, (2, 1, 3), metrics=METRICS)
    assert_matches_score(scorer, labels, rounded.float().numpy(), [(2, 1, 3)] * 3, metrics=METRICS)


def replace_voxel(array, value):
    array = array.copy()
    array.flat[100] = value
    return array


ONE_HOT = np.eye(4, dtype=bool)[LABELS[0]].transpose(3, 0, 1, 2)
CASES = {
    "softmax": (PROBABILITIES[0], {}),
    "one-hot": (ONE_HOT, {}),
    "one-hot integers": (ONE_HOT.astype(np.int64), {}),
    "zeros": (0 * LOGITS[0], {}),
    "masked logits": (replace_voxel(LOGITS[0], -np.inf), {}),
    "thresholded softmax": (PROBABILITIES[0].astype(np.float16), {"threshold": 0.3}),
    "thresholded channel": (PROBABILITIES[0, 0], {"threshold": 0.3}),
    "independent logits": (LOGITS[0], {"channels": "independent"}),
    "soft metrics": (PROBABILITIES[0], {"metrics": "dice,soft_dice"}),
    "gray levels": ((PROBABILITIES[0, 0] * 255).round().astype(np.uint8), {"threshold": 0.5}),
    "large ids": (LABELS[0] + 300 * (LABELS[0] > 2), {}),
    "negative ids": (replace_voxel(LABELS[0].astype(np.float32), -1), {}),
    "blocks": (LOGITS[0], {"memory": "20kB"}),
}
REFUSED_CASES = {
    "NaN": (replace_voxel(LOGITS[0], np.nan), {}),
    "NaN label": (replace_voxel(LABELS[0].astype(np.float32), np.nan), {}),
    "sigmoid": (1 / (1 + np.exp(-LOGITS[0])), {}),
    "thresholded sigmoid": (1 / (1 + np.exp(-LOGITS[0])), {"threshold": 0.5}),
    "frames": (np.stack([LABELS[0]] * 4).astype(np.float32), {}),
    "too few channels": (LOGITS[0, :2], {}),
    "logits of regions": (LOGITS[0, :2], {"labels": {"a": [1, 2], "b": [1]}}),
    "probabilities without a threshold": (PROBABILITIES[0, 0], {}),
    "logits under a threshold": (LOGITS[0, 0], {"threshold": 0.5}),
}


@pytest.mark.filterwarnings("ignore:.*no label in common")
@pytest.mark.parametrize("case", CASES)
def test_score_of_tensors_equals_that_of_arrays(to_tensor, case):
    prediction, options = CASES[case]
    score = partial(fastseg.score, spacing=(2, 1, 1), **{"metrics": METRICS} | options)
    actual = score(to_tensor(LABELS[0].astype(np.int64)), to_tensor(prediction))
    pd.testing.assert_frame_equal(actual, score(LABELS[0], prediction))


@pytest.mark.parametrize("case", REFUSED_CASES)
def test_tensors_are_refused_as_arrays_are(to_tensor, case):
    prediction, options = REFUSED_CASES[case]
    errors = []
    for convert in (np.asarray, to_tensor):
        with pytest.raises(fastseg.InputError) as raised:
            fastseg.dice(convert(LABELS[0]), convert(prediction), **options)
        errors.append(raised.value)
    assert errors[0].remedy == errors[1].remedy


def test_nan_on_a_device_makes_its_case_invalid(to_tensor):
    with pytest.warns(UserWarning, match="case 0: it holds NaN"):
        logits = to_tensor(replace_voxel(LOGITS, np.nan))
        scores = score_batch(to_tensor(LABELS), logits, 3, metrics="dice").to_run().scores
    assert set(scores.loc[scores["status"] == "invalid", "case"]) == {"0"}


@pytest.mark.parametrize(
    ("call", "voxel_count"),
    [
        (partial(score_batch, spatial_dims=3, metrics="dice"), LABELS.size),
        (lambda labels, logits: fastseg.dice(labels[0], logits[0]), LABELS[0].size),
        (lambda labels, logits: fastseg.dice(labels[0, 2], logits[0, :, 2]), LABELS[0, 2].size),
    ],
    ids=["batch", "volume", "image"],
)
def test_one_byte_per_voxel_and_side_leaves_the_device(call, voxel_count):
    DeviceTensor.copied_bytes = 0
    call(*(torch.from_numpy(x).as_subclass(DeviceTensor) for x in (LABELS.astype(int), LOGITS)))
    assert DeviceTensor.copied_bytes == 2 * voxel_count


@pytest.mark.parametrize("shape", [(12, 15), (6, 9, 8)])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_meta_tensors_bring_each_cases_spacing(shape, device):
    data = pytest.importorskip("monai.data")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    labels, logits = make_logits(1, 3, shape)
    spacings = np.array([[2.5, 0.8, 1.1], [2.5, 0.8, 1.1], [1, 3, 2]])
    affines = [np.diag([*spacing, 1]) for spacing in spacings]
    affines[1][:3, 3] = 40
    lists = [
        [data.MetaTensor(x, affine=affine) for x, affine in zip(side, affines, strict=True)]
        for side in (labels[:, None], logits)
    ]
    reference, prediction = (data.list_data_collate(side).to(device) for side in lists)
    spacings = spacings[:, : len(shape)]
    for sides in ((reference, prediction), (reference, prediction.as_tensor()), lists):
        scorer = score_batch(*sides, len(shape), metrics=METRICS)
        assert_matches_score(scorer, labels, logits.argmax(axis=1), spacings, metrics=METRICS)
    actual = fastseg.score(reference[2:], prediction[2:], metrics=METRICS)
    expected = fastseg.score(labels[2], logits[2].argmax(axis=0), spacings[2], metrics=METRICS)
    pd.testing.assert_frame_equal(actual, expected)


def test_collated_spacings_and_ids():
    samples = [{"spacing": (1.0 + index, 0.5, 2.0), "id": 7 + index} for index in range(3)]
    batch = torch.utils.data.default_collate(samples)
    scorer = fastseg.Scorer(3, METRICS)
    with pytest.raises(fastseg.FastsegError, match=r"torch.stack\(spacing, dim=1\)"):
        scorer.update(LABELS, LOGITS, batch["spacing"])
    scorer.update(LABELS, LOGITS, torch.stack(batch["spacing"], dim=1), batch["id"])
    cases = scorer.to_run().cases
    assert cases[["case", "voxel_mm3"]].to_numpy().tolist() == [["7", 1], ["8", 2], ["9", 3]]


def test_scoring_arrays_does_not_import_torch():
    program = (
        "import sys, fastseg; scorer = fastseg.Scorer(2, 'dice'); scorer.update([[[1]]], [[[1]]]);"
        " sys.exit(scorer.compute_mean('dice') != 1 or 'torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
