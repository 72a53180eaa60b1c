import tracemalloc

import numpy as np
import pytest

from fastseg import FastsegError, soft
from tests import soft_formulas as formulas


def approximate(value):
    return pytest.approx(value, rel=1e-12)


def make_binary_pair(shape=(13, 21, 37)):
    rng = np.random.default_rng(0)
    return rng.random(shape) < 0.3, rng.uniform(0.02, 0.98, shape)


def make_multiclass_pair(shape=(9, 21, 37), count=4):
    rng = np.random.default_rng(1)
    labels = rng.integers(0, count, shape)
    probabilities = rng.uniform(0.1, 1, (count, *shape))
    return labels, np.equal.outer(np.arange(count), labels), probabilities / probabilities.sum(0)


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f4", "f8"])
def test_binary_scores_match_formulas(dtype):
    mask, stored = make_binary_pair()
    stored = (stored**6).astype(dtype)  # reaches float16's subnormal numbers
    t, p = mask.astype(float), stored.astype(float)
    for squared in True, False:
        assert soft.dice(mask, stored, squared=squared) == approximate(formulas.dice(t, p, squared))
        assert soft.iou_loss(mask, stored, squared=squared) == approximate(
            1 - formulas.iou(t, p, squared)
        )
    assert soft.fbeta(mask, stored, beta=2) == approximate(formulas.fbeta(t, p, 2))
    assert soft.cross_entropy(mask, stored) == approximate(formulas.cross_entropy(t, p))
    assert soft.combined_loss(mask, stored) == approximate(formulas.combined_loss(t, p))
    for gamma in 0, 0.5, 2, 9:
        assert soft.focal_loss(mask, stored, gamma=gamma) == approximate(
            formulas.focal_loss(t, p, gamma)
        )


def test_every_float16_is_read_exactly():
    values = np.arange(0x3C01, dtype=np.uint16).view(np.float16)
    for part in np.array_split(values, 60):
        expected = formulas.cross_entropy(1, part.astype(float))
        assert soft.cross_entropy(np.ones(len(part), bool), part) == approximate(expected)


@pytest.mark.parametrize("dtype", ["u1", ">i2", "i8", "f2", "f8"])
def test_scores_do_not_depend_on_reference_dtype(dtype):
    mask, p = make_binary_pair()
    assert soft.combined_loss(mask.astype(dtype), p) == approximate(soft.combined_loss(mask, p))
    labels, one_hot, p = make_multiclass_pair()
    expected = approximate(soft.combined_loss(labels.astype("u1"), p))
    assert soft.combined_loss(labels.astype(dtype), p) == expected
    assert soft.combined_loss(one_hot.astype(dtype), p) == expected
    assert soft.combined_loss(labels[None].astype(dtype), p) == expected


def test_boolean_stored_as_255_counts_as_true():
    mask, p = make_binary_pair()
    assert soft.dice((mask * np.uint8(255)).view(bool), p) == soft.dice(mask, p)


def test_fractional_targets_match_formulas():
    mask, p = make_binary_pair()
    t = 0.1 + 0.8 * mask
    assert soft.combined_loss(t, p) == approximate(formulas.combined_loss(t, p))
    assert soft.focal_loss(t, p) == approximate(formulas.focal_loss(t, p))


def test_averages_and_class_weights_match_formulas():
    labels, one_hot, p = make_multiclass_pair()
    t, weights = one_hot.astype(float), np.array([0.2, 1, 3, 0.5])
    label_scores = [formulas.dice(*channel) for channel in zip(t, p, strict=True)]
    assert soft.dice(labels, p, average=None).to_dict() == approximate(
        dict(enumerate(label_scores[1:], 1))
    )
    assert soft.dice(labels, p) == approximate(np.mean(label_scores[1:]))
    assert soft.dice(labels, p, background=True) == approximate(np.mean(label_scores))
    assert soft.dice(labels, p, average="micro") == approximate(formulas.dice(t[1:], p[1:]))
    assert soft.dice(labels, p, class_weights=weights) == approximate(
        np.average(label_scores[1:], weights=weights[1:])
    )
    true_class_probability = (t * p).sum(0)
    assert soft.cross_entropy(labels, p) == approximate(-np.log(true_class_probability).mean())
    expected = (weights[labels] * formulas.losses(true_class_probability, 2)).mean()
    assert soft.focal_loss(labels, p, class_weights=weights) == approximate(expected)


def test_binary_input_equals_two_channel_input():
    mask, p = make_binary_pair()
    for function in soft.dice, soft.cross_entropy, soft.focal_loss, soft.combined_loss:
        expected = function(mask, np.stack([1 - p, p]), class_weights=[0.3, 2])
        assert function(mask, p, class_weights=[0.3, 2]) == approximate(expected)
        assert function(mask, p[None], class_weights=[0.3, 2]) == approximate(expected)


def test_more_than_256_classes_match_formulas():
    labels, one_hot, p = make_multiclass_pair((20, 30), 300)
    assert soft.cross_entropy(labels, p) == approximate(-np.log((one_hot * p).sum(0)).mean())
    assert soft.dice(one_hot, p, channels="exclusive") == approximate(soft.dice(labels, p))


def test_overlapping_masks_need_independent_channels():
    masks, p = make_binary_pair((3, 5, 6, 7))
    with pytest.raises(FastsegError, match="independent"):
        soft.dice(masks, p)
    t = masks.astype(float)
    label_scores = [formulas.dice(*channel) for channel in zip(t, p, strict=True)]
    assert soft.dice(masks, p, channels="independent") == approximate(np.mean(label_scores))
    assert soft.cross_entropy(masks, p, channels="independent") == approximate(
        formulas.cross_entropy(t, p)
    )


def test_probabilities_of_0_and_1_give_finite_losses():
    mask, _ = make_binary_pair()
    assert soft.cross_entropy(mask, mask) == soft.focal_loss(mask, mask) == 0
    assert soft.cross_entropy(mask, ~mask) == soft.focal_loss(mask, ~mask) == approximate(100)
    assert np.isfinite(soft.combined_loss(mask, np.float32(~mask), gradient=True)[1]).all()
    assert soft.dice(mask & False, -np.zeros(mask.shape)) == 1


def test_absent_labels_are_excluded_from_mean():
    labels, _, p = make_multiclass_pair()
    assert soft.dice(labels, np.concatenate([p, 0 * p])) == approximate(soft.dice(labels, p))


@pytest.mark.parametrize("orders", ["CF", "FC", "FF"])
def test_loss_and_gradient_do_not_depend_on_memory_order(orders):
    labels, _, p = make_multiclass_pair((70, 90, 101), 2)
    value, gradient = soft.combined_loss(labels, p, gradient=True)
    reordered = (
        np.asarray(array, order=order) for array, order in zip((labels, p), orders, strict=True)
    )
    reordered_value, reordered_gradient = soft.combined_loss(*reordered, gradient=True)
    assert reordered_value == approximate(value)
    np.testing.assert_allclose(reordered_gradient, gradient, rtol=1e-9, atol=1e-18)
    assert soft.dice(labels[::-1, ::2], p[:, ::-1, ::2]) == approximate(
        formulas.dice(labels[:, ::2], p[1, :, ::2])
    )


@pytest.mark.parametrize("kind", ["binary", "fractional", "labels", "independent"])
@pytest.mark.parametrize(
    ("function", "options"),
    [
        (soft.dice_loss, {}),
        (soft.dice_loss, {"squared": False, "average": "micro"}),
        (soft.iou_loss, {"background": True}),
        (soft.iou_loss, {"squared": False}),
        (soft.cross_entropy, {}),
        (soft.focal_loss, {}),
        (soft.focal_loss, {"gamma": 0.7}),
        (soft.combined_loss, {"dice_weight": 2}),
    ],
)
def test_gradients_match_finite_differences(function, options, kind):
    reference, p = make_binary_pair((2, 3, 4))
    if kind == "fractional":
        reference = 0.1 + 0.7 * reference
    elif kind == "labels":
        reference, _, p = make_multiclass_pair((3, 4), 3)
    elif kind == "independent":
        options = options | {"channels": kind}
    options = options | {"class_weights": [0.5, 2, 1][: 3 if kind == "labels" else 2]}
    value, gradient = function(reference, p, gradient=True, **options)
    assert value == function(reference, p, **options)
    for index in np.ndindex(p.shape):
        perturbation = np.zeros(p.shape)
        perturbation[index] = 1e-6
        difference = function(reference, p + perturbation, **options) - function(
            reference, p - perturbation, **options
        )
        assert gradient[index] == pytest.approx(difference / 2e-6, rel=1e-5, abs=1e-9)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("value", [1.001, -1e-6, np.nan, np.inf, -np.inf])
def test_logits_are_refused(value, dtype):
    labels, _, p = make_multiclass_pair()
    p[0, -1, -1, -1] = value
    with pytest.raises(FastsegError, match="logits"):
        soft.dice(labels, p.astype(dtype))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(4, "u1"), (-1, "i1"), (257, "i4"), (2**32, "u8"), (1.5, "f4"), (np.nan, "f8")],
)
def test_a_label_without_a_channel_is_refused(value, dtype):
    labels, _, p = make_multiclass_pair()
    labels = labels.astype(dtype)
    labels[3, 4, 5] = value
    for arguments in (labels, p), (labels, p[1]):
        with pytest.raises(FastsegError, match="only the labels"):
            soft.dice(*arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"average": "mean"}, "average"),
        ({"average": None, "gradient": True}, "scalar loss"),
        ({"class_weights": [1, 2]}, "4 numbers"),
        ({"class_weights": [1, -1, 1, 1]}, "at least 0"),
        ({"channels": "first"}, "channels"),
    ],
)
def test_invalid_options_raise_descriptive_errors(options, message):
    labels, _, p = make_multiclass_pair()
    with pytest.raises(FastsegError, match=message):
        soft.dice_loss(labels, p, **options)


def test_channels_last_is_refused():
    labels, _, p = make_multiclass_pair()
    with pytest.raises(FastsegError, match="channels first"):
        soft.dice(labels, np.moveaxis(p, 0, -1))


def test_peak_memory_is_below_volume_size(monkeypatch):
    monkeypatch.setattr("fastseg.engine.soft_arrays.count_usable_cores", lambda: 2)
    mask, p = np.zeros((256,) * 3, np.int16, order="F"), np.full((256,) * 3, 0.5, np.float32)
    soft.combined_loss(mask[:2], p[:2])
    tracemalloc.start()
    soft.combined_loss(mask, p)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < mask.size


@pytest.mark.parametrize("gamma", [0, 1.5, 2])
@pytest.mark.parametrize("classes", [3, 256, 257])
def test_weighted_focal_loss_matches_formula_for_many_classes(classes, gamma):
    rng = np.random.default_rng(0)
    labels = rng.choice([0, 1, classes - 1], (3, 2000))
    labels[0] = labels[1] = classes - 1
    p, weights = rng.random((classes, *labels.shape)), rng.random(classes)
    true_class_probability = np.take_along_axis(p, labels[None], axis=0)
    expected = (weights[labels] * formulas.losses(true_class_probability, gamma)).mean()
    actual = soft.focal_loss(labels, p, gamma=gamma, class_weights=weights, channels="exclusive")
    assert actual == pytest.approx(expected, rel=1e-11)


@pytest.mark.parametrize("average", ["macro", "micro"])
@pytest.mark.parametrize("squared", [True, False])
def test_binary_background_equals_that_of_two_channels(average, squared):
    mask, p = make_binary_pair()
    options = {"average": average, "squared": squared, "class_weights": [0.3, 2]}
    options |= {"background": True, "gradient": True}
    for function in soft.dice_loss, soft.iou_loss, soft.combined_loss:
        expected, expected_gradient = function(mask, np.stack([1 - p, p]), **options)
        loss, gradient = function(mask, p, **options)
        assert loss == approximate(expected)
        np.testing.assert_allclose(gradient, np.diff(expected_gradient, axis=0)[0], atol=1e-15)
    scores = soft.dice(mask, p, background=True, average=None)
    assert scores.to_dict() == approximate({0: soft.dice(~mask, 1 - p), 1: soft.dice(mask, p)})


def test_background_id_is_refused():
    with pytest.raises(FastsegError, match="background must be True or False"):
        soft.dice(*make_binary_pair(), background=255)


def test_one_hot_2d_pair_is_not_read_as_a_binary_volume(tmp_path):
    labels, one_hot, p = make_multiclass_pair((5, 6))
    paths = tmp_path / "reference.npy", tmp_path / "probabilities.npy"
    for path, array in zip(paths, (one_hot, p), strict=True):
        np.save(path, array)
    batch = one_hot[None], p[None]
    for pair in (one_hot, p), paths, batch, (one_hot.T, p.T):
        with pytest.raises(FastsegError, match="fit the channels of a 2D image"):
            soft.dice(*pair)
    with pytest.raises(FastsegError, match="at least 2 channels"):
        soft.dice(*batch, channels="exclusive")
    assert soft.dice(*paths, channels="exclusive") == approximate(soft.dice(labels, p))
    expected = soft.dice(one_hot.ravel(), p.ravel())
    assert soft.dice(*batch, channels="independent") == approximate(expected)


def test_a_smoothed_reference_must_sum_to_one_within_float16_rounding():
    probabilities = np.full((2, 3, 4), 0.5)
    assert soft.dice(probabilities + 0.0002, probabilities, channels="exclusive") > 0
    with pytest.raises(FastsegError, match="not one-hot"):
        soft.dice(probabilities + 0.001, probabilities, channels="exclusive")


def test_overlaps_and_gaps_that_cancel_are_not_one_hot():
    with pytest.raises(FastsegError, match="not one-hot"):
        soft.dice([[[1, 0]], [[1, 0]]], np.full((2, 1, 2), 0.5), channels="exclusive")


def test_equal_affines_in_different_spaces_are_not_one_grid():
    meta_tensor = pytest.importorskip("monai.data").MetaTensor
    reference, probabilities = (
        meta_tensor(array[None], affine=np.diag([1.0, 1, 2, 1])) for array in make_binary_pair()
    )
    probabilities.meta["space"] = "LPS"
    with pytest.raises(FastsegError, match="off the reference's grid"):
        soft.dice(reference, probabilities)


@pytest.mark.parametrize("name", ["reference", "probabilities"])
def test_a_ragged_list_is_refused_by_name(name):
    inputs = {"reference": [[1, 0], [0, 1]], "probabilities": [[1, 0], [0, 1]], name: [[1, 0], [1]]}
    with pytest.raises(FastsegError, match=f"{name}: .* cannot be converted to an array"):
        soft.dice(**inputs)


@pytest.mark.parametrize("value", [None, "2", [1, 2], np.ones(2), 1j])
@pytest.mark.parametrize(
    ("function", "keyword"),
    [
        (soft.focal_loss, "gamma"),
        (soft.fbeta, "beta"),
        (soft.combined_loss, "dice_weight"),
        (soft.combined_loss, "cross_entropy_weight"),
        (soft.cross_entropy, "class_weights"),
    ],
)
def test_a_parameter_that_is_not_a_number_is_refused_by_name(function, keyword, value):
    options = {keyword: [1, value] if keyword == "class_weights" else value}
    with pytest.raises(FastsegError, match=f"{keyword} must be a number"):
        function([[1, 0]], [[0.5, 0.5]], **options)
