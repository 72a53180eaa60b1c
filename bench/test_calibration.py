"""Calibration errors against MONAI's, which are computed with PyTorch."""

from functools import partial

import numpy as np
import pytest
from scipy import ndimage, special

import fastseg
from bench.peers import is_installed
from bench.saving import Target


def make_inputs(kind, side, class_count):
    """A confident network's softmax, or noise, in which no two neighbors share a bin."""
    rng = np.random.default_rng(0)
    coarse = rng.normal(size=(class_count, 8, 8, 8)).astype(np.float32)
    logits = 12 * ndimage.zoom(coarse, (1, *[side / 8] * 3), order=1)
    logits[0] += 15
    reference = np.roll(logits.argmax(axis=0).astype(np.uint8), 1, axis=0)
    if kind == "noise":
        logits = rng.standard_normal(logits.shape, np.float32)
    return reference, special.softmax(logits, axis=0)


def compute_with_monai(one_hot, softmax):
    from monai.metrics.calibration import calibration_binning

    mean_probabilities, mean_targets, counts = calibration_binning(softmax, one_hot)
    gaps = (mean_probabilities - mean_targets).abs()[0]
    ece = (gaps * counts[0]).nansum(dim=1) / counts[0].sum(dim=1)
    brier = (softmax - one_hot).square().mean(dim=(0, 2, 3, 4))
    return np.column_stack([ece, gaps.nanmean(dim=1), brier])


def assert_errors_agree(table, expected):
    """MONAI adds millions of values in float32, which limits its precision."""
    np.testing.assert_allclose(table[["ece", "ace", "brier"]], expected, atol=1e-3)


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("kind", ["confident", "noise"])
def test_calibration(compare, smoke, kind, class_count):
    side = 16 if smoke else 160
    reference, softmax = make_inputs(kind, side, class_count)
    options = {"metrics": "ece,ace,brier", "labels": range(1, class_count), "channels": "exclusive"}
    calls = {"fastseg": partial(fastseg.score, reference, softmax, **options)}
    if is_installed("monai"):
        import torch

        one_hot = np.equal.outer(range(1, class_count), reference).astype(np.float32)
        tensors = (torch.from_numpy(array[None]) for array in (one_hot, softmax[1:]))
        calls["MONAI"] = partial(compute_with_monai, *tensors)
    compare(
        "Calibration",
        f"{kind}, {side}³, {class_count} classes",
        calls,
        agree=assert_errors_agree,
        voxels=reference.size,
        targets=[Target(3)],
    )
