"""`fastseg.Scorer` on batches and logits. Each timed call creates its scorer and returns means."""

import warnings

import numpy as np
import pytest

import fastseg
from bench import pairs, peers
from bench.saving import Target

CLASS_COUNT = 14
SPACING = (2.5, 0.8, 0.8)


def compute_means(batches, spacing, metrics, convention=None):
    """Leaves out the labels that a reference lacks, since peers differ in how they count those."""
    scorer = fastseg.Scorer(len(spacing), metrics, convention=convention, empty_reference="skip")
    for reference, prediction in batches:
        scorer.update(reference, prediction, spacing=spacing)
    return np.array([scorer.compute_mean(name) for name in metrics])


def compute_exacta_means(reference, prediction, class_count, spacing, metrics):
    from exacta.functional import evaluate

    options = peers.make_exacta_metrics("voxels" if len(metrics) > 1 else None)
    if prediction.ndim > reference.ndim:
        prediction = prediction.argmax(1)
    values = evaluate(
        prediction,
        reference,
        num_classes=class_count,
        include_background=False,
        spacing=spacing,
        metrics=options,
    )
    return np.array([float(values[name].mean()) for name in options])


def compute_monai_means(batches, spacing):
    from monai import metrics
    from monai.networks import one_hot

    tolerances = [peers.TOLERANCE] * (CLASS_COUNT - 1)
    dice = metrics.DiceMetric(include_background=False)
    distances = [
        metrics.HausdorffDistanceMetric(percentile=95),
        metrics.SurfaceDistanceMetric(symmetric=True),
        metrics.SurfaceDiceMetric(tolerances),
    ]
    with warnings.catch_warnings(action="ignore"):
        for labels, logits in batches:
            prediction = one_hot(logits.argmax(1, keepdim=True), CLASS_COUNT)
            reference = one_hot(labels[:, None], CLASS_COUNT)
            dice(prediction, reference)
            for metric in distances:
                metric(prediction, reference, spacing=spacing)
    return np.array([metric.aggregate().item() for metric in (dice, *distances)])


def assert_means_agree(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def make_complete_pairs(count, shape, label_count):
    """Return `count` references and predictions that each hold every label."""
    cases, seed = [], 0
    while len(cases) < count:
        pair = pairs.make_organ_pair("", shape, label_count, SPACING, seed=seed)
        sides = np.stack([pair.reference, pair.prediction])
        sides = sides[:, shape[0] // 2] if shape[0] < 8 else sides
        if all(np.bincount(side.ravel(), minlength=label_count + 1).all() for side in sides):
            cases.append(sides)
        seed += 1
    return np.stack(cases, axis=1)


def make_logit_batches(count, size, device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    references, predictions = make_complete_pairs(count, (size,) * 3, CLASS_COUNT - 1)
    generator, batches = torch.Generator().manual_seed(0), []
    for reference, prediction in zip(references, predictions, strict=True):
        logits = torch.rand((1, CLASS_COUNT, *reference.shape), generator=generator) * 4 - 3
        logits.scatter_(1, torch.from_numpy(prediction).long()[None, None], 4.5)
        batches.append((torch.from_numpy(reference)[None].to(device), logits.to(device)))
    return batches


@pytest.mark.parametrize(
    ("metrics", "speedup"), [(["dice"], 2), (peers.METRICS, 10)], ids=["Dice", "four metrics"]
)
def test_slices(compare, smoke, metrics, speedup, request):
    count, size = (4, 32) if smoke else (128, 256)
    sides = tuple(make_complete_pairs(count, (5, size, size), 3))
    calls = {"fastseg": lambda: compute_means([sides], SPACING[1:], metrics, "monai")}
    if peers.is_installed("exacta"):
        calls["exacta"] = lambda: compute_exacta_means(*sides, 4, SPACING[1:], metrics)
    compare(
        f"A batch of slices, {request.node.callspec.id}",
        f"{count} x {size}²",
        calls,
        agree=assert_means_agree,
        voxels=sides[0].size,
        targets=[Target(speedup, against="exacta")],
    )


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("metrics", [["dice"], peers.METRICS], ids=["Dice", "four metrics"])
def test_logits(compare, smoke, is_peer_selected, device, metrics):
    if not (peers.is_installed("exacta") and is_peer_selected("exacta")):
        pytest.skip("exacta is not installed or not selected")
    size = 24 if smoke else 128
    (batch,) = make_logit_batches(1, size, device)
    compare(
        f"{'Dice' if len(metrics) == 1 else 'Four metrics'} from logits, {device.upper()}",
        f"{CLASS_COUNT} x {size}³",
        {
            "fastseg": lambda: compute_means([batch], SPACING, metrics, "monai"),
            "exacta": lambda: compute_exacta_means(*batch, CLASS_COUNT, SPACING, metrics),
        },
        agree=assert_means_agree,
        voxels=size**3,
        targets=[Target(8, against="exacta")] * (device == "cpu" and len(metrics) == 1),
    )


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_validation_epoch(compare, smoke, is_peer_selected, device):
    if not (peers.is_installed("monai") and is_peer_selected("MONAI")):
        pytest.skip("MONAI is not installed or not selected")
    count, size = (2, 24) if smoke else (4, 128)
    batches = make_logit_batches(count, size, device)
    compare(
        f"A validation epoch from logits, {device.upper()}",
        f"{count} cases of {CLASS_COUNT} x {size}³",
        {
            "fastseg": lambda: compute_means(batches, SPACING, peers.METRICS, "monai"),
            "MONAI": lambda: compute_monai_means(batches, SPACING),
        },
        agree=assert_means_agree,
        voxels=count * size**3,
        targets=[Target(50, against="MONAI")] * (device == "cpu"),
    )
