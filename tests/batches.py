"""Seeded batches, and the comparison of a `Scorer` with `fastseg.score`."""

import warnings

import numpy as np
from scipy import ndimage

import fastseg


def make_logits(seed, case_count, shape, class_count=4):
    """Return (labels, logits): smooth shapes, and a noisy prediction of them."""
    random = np.random.default_rng(seed)
    sigma = (0, 0, *[1.5] * len(shape))
    fields = ndimage.gaussian_filter(random.normal(size=(case_count, class_count, *shape)), sigma)
    fields /= fields.std()
    fields[:, 0] += 1
    logits = 3 * fields + random.normal(size=fields.shape)
    # Some labels are missed, spurious or absent.
    fields[:, 1:][random.random((case_count, class_count - 1)) < 0.2] = -50
    logits[:, 1:][random.random((case_count, class_count - 1)) < 0.2] = -50.5
    return fields.argmax(axis=1).astype(np.uint8), logits.astype(np.float32)


def compute_softmax(logits):
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def score_batch(reference, prediction, spatial_dims, spacing=None, **options):
    scorer = fastseg.Scorer(spatial_dims=spatial_dims, **options)
    scorer.update(reference, prediction, spacing=spacing)
    return scorer


def assert_matches_score(scorer, references, predictions, spacings, **options):
    """Compare each case's rows with `fastseg.score`, and the means with the summary."""
    run = scorer.to_run()
    columns = ["tp", "fp", "fn", *run.results.metrics]
    for index, arguments in enumerate(zip(references, predictions, spacings, strict=True)):
        with warnings.catch_warnings(action="ignore"):
            expected = fastseg.score(*arguments, **options)
        actual = run.scores[run.scores["case"] == str(index)]
        if options.get("absent") == "perfect" and "labels" not in options:
            actual = actual[actual["status"] != "absent"]  # only a cohort knows its other labels
        for name in ("label", "status"):
            assert actual[name].tolist() == expected[name].tolist()
        np.testing.assert_allclose(
            actual[columns].to_numpy(float), expected[columns].to_numpy(float), rtol=1e-12
        )
    summary = run.summary()
    overall = summary[summary["label"] == "all"]
    means = [scorer.compute_mean(name) for name in overall["metric"]]
    np.testing.assert_allclose(means, overall["mean"], rtol=1e-12)
