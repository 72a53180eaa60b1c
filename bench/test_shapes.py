"""clDice against exacta."""

from functools import partial

import numpy as np
from scipy import ndimage
from skimage.morphology import skeletonize

import fastseg
from bench.peers import is_installed
from bench.saving import Target
from fastseg.metrics.baseline import iterate_cropped_masks


def keeps_every_component(mask):
    """Whether Lee's thinning leaves a skeleton in each component of `mask`."""
    components, count = ndimage.label(mask, np.ones((3, 3, 3)))
    return not count or len(np.unique(components[skeletonize(mask)])) == count


def assert_cldice_agrees(pair, scores, peer_scores):
    """Compare each label in which no skeleton vanishes; only fastseg thins such a one again."""
    masks = iterate_cropped_masks(*pair.compact, len(pair.labels))
    is_comparable = [all(map(keeps_every_component, sides)) for sides in masks]
    actual, expected = scores["cldice"].to_numpy(), np.asarray(peer_scores)[0]
    np.testing.assert_allclose(actual[is_comparable], expected[is_comparable], rtol=1e-9)


def test_cldice(compare, pair):
    reference, prediction = pair.compact
    calls = {"fastseg": partial(fastseg.score, reference, prediction, metrics="cldice")}
    if is_installed("exacta"):
        from exacta.functional import cldice

        calls["exacta"] = partial(
            cldice,
            prediction[None],
            reference[None],
            num_classes=len(pair.labels) + 1,
            include_background=False,
        )
    compare(
        f"clDice, {pair.kind} pairs",
        pair.name,
        calls,
        agree=partial(assert_cldice_agrees, pair),
        voxels=reference.size,
        targets=[Target(5, against="exacta")],
    )
