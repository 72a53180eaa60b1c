"""Soft metrics against NumPy and PyTorch, which sum in the probabilities' own precision."""

import functools

import numpy as np
import pytest

from bench.peers import is_installed
from bench.saving import Target
from fastseg import soft
from tests import soft_formulas as formulas

NAMES = ["dice", "fbeta", "cross_entropy", "focal_loss", "combined_loss"]
CLASSES = 4


@functools.lru_cache(maxsize=1)
def make_inputs(side, dtype, classes):
    random = np.random.default_rng(0)
    labels = random.integers(0, max(classes, 2), (side,) * 3, np.uint8)
    values = random.uniform(0.01, 0.99, (classes, *labels.shape))
    return labels, (values[0] if classes == 1 else values / values.sum(axis=0)).astype(dtype)


def compute_multiclass_formula(name, labels, probabilities):
    if name == "dice":
        masks = ((labels == label).view(np.uint8) for label in range(1, CLASSES))
        return np.mean(list(map(formulas.dice, masks, probabilities[1:])))
    if name == "combined_loss":
        entropy, dice = (
            compute_multiclass_formula(part, labels, probabilities)
            for part in ("cross_entropy", "dice")
        )
        return 0.5 * entropy + 0.5 * (1 - dice)
    true_probabilities = np.take_along_axis(probabilities, labels[None], axis=0)
    return formulas.losses(true_probabilities, 2 if name == "focal_loss" else 0).mean()


def compute_with_torch(name, labels, probabilities):
    """PyTorch uses all cores. Its sums are pairwise, so float32 is accurate enough."""
    import torch

    t, p = torch.from_numpy(labels).ravel(), torch.from_numpy(probabilities)
    p = (p.float() if p.dtype == torch.float16 else p).reshape(-1, len(t))
    if name == "combined_loss":
        entropy = compute_with_torch("cross_entropy", labels, probabilities)
        return 0.5 * entropy + 0.5 * (1 - compute_with_torch("dice", labels, probabilities))
    if name == "fbeta":
        t = t.to(p.dtype)
        return float(5 * (t @ p[0]) / (4 * t.sum() + p.sum()))
    if name == "dice":
        masks = [t] if len(p) == 1 else [t == label for label in range(1, len(p))]
        channels = zip((mask.to(p.dtype) for mask in masks), p[-len(masks) :], strict=True)
        return np.mean([float(2 * (t @ q) / (t.sum() + q @ q)) for t, q in channels])
    q = torch.where(t.view(torch.bool), p, 1 - p) if len(p) == 1 else p.gather(0, t.long()[None])
    return -float(((1 - q).square_() * q.log() if name == "focal_loss" else q.log_()).mean())


def compare_with_peers(compare, name, case, labels, probabilities, fastseg_call, numpy_call):
    calls = {"fastseg": fastseg_call, "NumPy": numpy_call}
    if is_installed("torch"):
        calls["PyTorch"] = functools.partial(compute_with_torch, name, labels, probabilities)
    compare(
        "Soft metrics",
        f"{name}, {case}",
        calls,
        agree=functools.partial(np.isclose, rtol=1e-3),
        voxels=labels.size,
        targets=[Target(3)],
    )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("side", "dtype"), [(256, "float32"), (256, "float64"), (256, "float16"), (96, "float32")]
)
def test_binary(compare, smoke, name, side, dtype):
    mask, p = make_inputs(16 if smoke else side, dtype, 1)
    options = {"beta": 2} if name == "fbeta" else {}

    def compute_formula():
        # Sums in float16 would overflow.
        return getattr(formulas, name)(mask, p.astype("f4") if dtype == "float16" else p, **options)

    fastseg_call = functools.partial(getattr(soft, name), mask, p, **options)
    compare_with_peers(compare, name, f"{side}³, {dtype}", mask, p, fastseg_call, compute_formula)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "fbeta"])
def test_classes(compare, smoke, name):
    labels, p = make_inputs(16 if smoke else 192, "float32", CLASSES)
    fastseg_call = functools.partial(getattr(soft, name), labels, p)
    numpy_call = functools.partial(compute_multiclass_formula, name, labels, p)
    compare_with_peers(
        compare, name, f"192³, float32, {CLASSES} classes", labels, p, fastseg_call, numpy_call
    )
