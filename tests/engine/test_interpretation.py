"""What an input means: channels, gray levels, the background, single slices and scans."""

import io
import json

import nibabel
import numpy as np
import pytest
import zarr
from PIL import Image
from scipy import ndimage

import fastseg
from fastseg import FastsegError, InputError, soft
from tests import brute
from tests.brute import SURFACE_METRICS, make_blobs

LABELS = make_blobs(0, (12, 20, 24))
SHIFTED = np.roll(LABELS, 2, axis=1)


def make_one_hot(labels, count=4, dtype="f4"):
    return np.equal.outer(np.arange(count), labels).astype(dtype)


def make_disc(radius, shift=0):
    rows, columns = np.indices((64, 64))
    return (rows - 32) ** 2 + (columns - 32 - shift) ** 2 <= radius**2


def save_nifti(path, array, spacing=(1, 1, 1)):
    nibabel.Nifti1Image(array, np.diag([*spacing, 1.0])).to_filename(path)
    return path


def get_counts(table):
    return table[["label", "tp", "fp", "fn"]].to_numpy().tolist()


def count_labels(reference, prediction, ids=(1, 2, 3)):
    return [[id, *brute.count_overlap(reference == id, prediction == id)] for id in ids]


@pytest.mark.parametrize("container", ["array", "fortran", "npy", "zarr"])
@pytest.mark.parametrize("memory", ["1GB", "30kB"])
@pytest.mark.parametrize("encoding", ["logits", "softmax", "float16", "one-hot"])
def test_channels_are_reduced_by_argmax_on_either_side(encoding, memory, container, tmp_path):
    values = 3 * make_one_hot(SHIFTED) + np.random.default_rng(0).normal(size=(4, *LABELS.shape))
    if encoding == "one-hot":
        values = make_one_hot(SHIFTED, dtype="u1")
    elif encoding != "logits":
        values = (np.exp(values) / np.exp(values).sum(0)).astype(encoding.replace("softmax", "f4"))
    source = np.asfortranarray(values) if container == "fortran" else values
    if container == "npy":
        np.save(source := tmp_path / "p.npy", values)
    elif container == "zarr":
        source = zarr.create_array(tmp_path / "p.zarr", data=values, chunks=(2, 5, 8, 16))
    options = {"metrics": "dice", "memory": memory}
    argmax = values.argmax(0)
    assert get_counts(fastseg.score(LABELS, source, **options)) == count_labels(LABELS, argmax)
    assert get_counts(fastseg.score(source, LABELS, **options)) == count_labels(argmax, LABELS)


def test_ties_go_to_the_lowest_channel_and_an_unused_channel_has_no_row():
    values = np.zeros((4, 2, 2, 2), "f4")
    values[1:3] = 0.5
    assert get_counts(fastseg.score(np.ones((2, 2, 2)), values, metrics="dice")) == [[1, 8, 0, 0]]


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("channels", [None, "exclusive", "independent"])
def test_nan_in_a_channel_is_invalid(dtype, channels):
    values = make_one_hot(LABELS, dtype=dtype)
    values[2, 3, 4, 5] = np.nan
    with pytest.raises(InputError, match=r"(?i)nan"):
        fastseg.dice(LABELS, values, channels=channels)


def test_one_voxel_that_does_not_sum_to_one_is_refused():
    values = make_one_hot(LABELS)
    values[:, 3, 4, 5] = 0.3
    with pytest.raises(InputError, match=r"channels.*exclusive"):
        fastseg.dice(LABELS, values)
    assert fastseg.dice(LABELS, values, channels="exclusive") > 0.99


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_frames_of_ids_are_not_read_as_logits(dtype):
    with pytest.raises(InputError, match=r"split.frames"):
        fastseg.dice(LABELS, np.stack([LABELS] * 4).astype(dtype))


@pytest.mark.parametrize("as_logits", [False, True])
def test_three_sigmoids_over_two_ids_need_a_declaration(as_logits, tmp_path):
    labels, regions = LABELS % 3, {"whole": [1, 2], "organ": [1], "tumour": [2]}
    masks = np.stack([np.isin(labels, ids) for ids in regions.values()])
    values = np.float32(np.where(masks, 4, -4.5) if as_logits else 0.9 * masks)
    with pytest.raises(InputError, match=r"channels.*independent"):
        fastseg.dice(labels, values, labels=regions)
    assert fastseg.dice(labels, values, labels=regions, channels="independent") == 1
    assert fastseg.dice(masks, values, labels=regions, channels="independent") == 1
    path = tmp_path / "dataset.json"
    path.write_text(json.dumps({"labels": regions, "regions_class_order": [1, 1, 2]}))
    assert fastseg.dice(labels, values, labels=path) == 1


def test_a_softmax_with_one_channel_per_listed_label_is_ambiguous():
    labels = LABELS % 3
    with pytest.raises(InputError, match=r"channels.*exclusive"):
        fastseg.dice(labels, make_one_hot(labels, 3), labels=[1, 2, 3])
    assert (
        fastseg.dice(labels, make_one_hot(labels, 3), labels=[1, 2, 3], channels="exclusive") == 1
    )


@pytest.mark.parametrize("prediction", [make_disc(5, 12), make_disc(5) & False])
@pytest.mark.parametrize("batch_axis", [np.s_[None], np.s_[:]])
def test_one_hot_images_are_not_scored_as_slices(prediction, batch_axis):
    sides = [make_one_hot(mask, 2)[batch_axis] for mask in (make_disc(5), prediction)]
    with pytest.raises(InputError, match=r"channels.*exclusive"):
        fastseg.dice(*sides)
    assert fastseg.dice(*sides, channels="exclusive") == 0
    assert fastseg.dice(make_disc(5), sides[1]) == 0
    assert fastseg.dice(*sides, spacing=(1, 1, 1)) > 0.9


def test_an_rgb_array_is_not_scored_as_a_volume():
    image = np.uint8(make_disc(9)[..., None] * [255, 0, 0])
    with pytest.raises(InputError, match="RGB"):
        fastseg.dice(image, image)
    assert fastseg.dice(image, image, spacing=1) == 1


def test_soft_metrics_agree_between_arrays_and_files(tmp_path):
    reference, values = make_one_hot(make_disc(9), 2), make_one_hot(make_disc(9, 3), 2) * 0.8 + 0.1
    np.save(tmp_path / "r.npy", reference)
    np.save(tmp_path / "p.npy", values)
    for channels in "exclusive", "independent":
        from_files = soft.dice(tmp_path / "r.npy", tmp_path / "p.npy", channels=channels)
        assert from_files == pytest.approx(soft.dice(reference, values, channels=channels))


def test_soft_metrics_refuse_a_batch_and_a_masked_array():
    masks = np.stack([make_disc(9), make_disc(4, 20)])
    with pytest.raises(FastsegError, match="do not sum to 1"):
        soft.dice(masks, np.float32(np.stack([~masks, masks], axis=1)))
    with pytest.raises(FastsegError, match="masked"):
        soft.dice(masks, np.ma.masked_array(np.float32(masks), masks))


@pytest.mark.parametrize(("probability", "expected"), [(np.exp(-40), -np.exp(40)), (1e-50, 0)])
def test_the_gradient_is_that_of_the_capped_loss(probability, expected):
    gradient = soft.cross_entropy([[1]], np.array([[probability]]), gradient=True)[1]
    assert gradient.item() == pytest.approx(expected)


@pytest.mark.parametrize("extension", ["jpg", "png", "npy"])
def test_gray_levels_are_not_ids(extension, tmp_path):
    clean = np.uint8(make_disc(20)) * 255
    Image.fromarray(clean).save(tmp_path / "noisy.jpg")
    noisy, path = (
        Image.open(io.BytesIO((tmp_path / "noisy.jpg").read_bytes())),
        tmp_path / f"noisy.{extension}",
    )
    if extension != "jpg":
        noisy.save(path) if extension == "png" else np.save(path, noisy)
    for sides in (clean, path), (path, clean):
        with pytest.raises(InputError, match="threshold"):
            fastseg.dice(*sides)
        assert fastseg.dice(*sides, threshold=0.5, average=None).to_dict() == {1: 1}
    assert fastseg.dice(path, path, labels=[255]) == 1


def test_a_threshold_applies_to_byte_probabilities():
    values = np.arange(256, dtype="u1").reshape(4, 8, 8)
    assert fastseg.dice(values >= 64, values, threshold=0.25) == 1
    with pytest.raises(InputError, match="ids or scaled probabilities"):
        fastseg.dice(values[0] > 9, values[0], threshold=0.25)


def test_threshold_does_not_change_float_ids():
    expected = fastseg.dice(LABELS, SHIFTED)
    assert fastseg.dice(np.float32(LABELS), np.float32(SHIFTED), threshold=0.5) == expected


def make_fundus(cup_shift):
    return np.uint8(np.select([make_disc(5, cup_shift), make_disc(16)], [0, 128], 255))


def test_a_background_other_than_zero():
    sides = make_fundus(-6), make_fundus(6)
    with pytest.raises(InputError, match=r"background.*255"):
        fastseg.dice(*sides)
    for background, ids in (255, [0, 128]), ("none", [0, 128, 255]), (0, [128, 255]):
        table = fastseg.score(*sides, metrics="dice", background=background)
        assert get_counts(table) == count_labels(*sides, ids)
    regions = {"disc": [0, 128], "cup": [0]}
    assert fastseg.dice(*sides, labels=regions, background=255, average=None).tolist() == [1, 0]
    matrix = fastseg.confusion_matrix(*sides, background=255)
    assert list(matrix) == [255, 0, 128]
    assert matrix.loc[0, 128] == make_disc(5).sum()


def test_unstored_chunks_hold_the_label_zero(tmp_path):
    reference = np.pad(LABELS, [(0, 40), (0, 0), (0, 0)])
    store = zarr.create_array(tmp_path / "r.zarr", data=reference, chunks=(4, 10, 12))
    table = fastseg.score(store, store, metrics="dice", background="none", memory="2kB")
    assert get_counts(table) == count_labels(reference, reference, range(4))


@pytest.mark.parametrize("labels", [[0, 1], "0-3", {"cup": 0, "rim": 1}, "disc=0+1"])
def test_asking_for_the_background_id_is_an_error(labels):
    with pytest.raises(FastsegError, match="background"):
        fastseg.dice(LABELS, LABELS, labels=labels)


@pytest.mark.parametrize("convention", brute.CONVENTIONS)
@pytest.mark.parametrize("axis", range(3))
def test_one_slice_has_the_values_of_a_2d_image(axis, convention, tmp_path):
    metrics = [*SURFACE_METRICS, "boundary_iou@2", "lesion_hd95", "box_iou"]
    options = {"metrics": metrics, "convention": convention}
    expected = fastseg.score(LABELS[4], SHIFTED[4], (0.7, 1.5), **options)
    spacing = np.insert([0.7, 1.5], axis, 4)
    sides = [np.expand_dims(side[4], axis) for side in (LABELS, SHIFTED)]
    paths = [save_nifti(tmp_path / f"{i}.nii", side, spacing) for i, side in enumerate(sides)]
    for table in fastseg.score(*sides, spacing, **options), fastseg.score(*paths, **options):
        np.testing.assert_allclose(table[metrics], expected[metrics], rtol=1e-6)
    volume = fastseg.score(*paths, metrics="reference_ml", labels=[1]).reference_ml[0]
    assert volume == pytest.approx((LABELS[4] == 1).sum() * spacing.prod() / 1000)


def test_a_scan_is_refused_but_noise_is_scored():
    random, reference = np.random.default_rng(0), np.zeros((16, 64, 64), "u1")
    smooth = ndimage.gaussian_filter(random.normal(size=reference.shape), 2)
    for scan in random.normal(0, 200, reference.shape), np.abs(smooth) * 9000:
        with pytest.raises(InputError, match="intensities"):
            fastseg.dice(reference, scan.astype("i2"))
    assert fastseg.dice(reference, random.integers(0, 500, reference.shape)) == 0


def test_the_remedy_for_quantized_labels_is_to_round():
    quantized = np.float32(LABELS * 0.988)
    with pytest.raises(InputError, match="round them"):
        fastseg.dice(LABELS, quantized)
    assert fastseg.dice(LABELS, quantized.round()) == 1


@pytest.mark.parametrize("memory", ["1GB", "100kB"])
def test_resampled_voxels_outside_the_grid_are_false_positives(memory):
    reference = np.uint8(LABELS > 0)
    prediction = np.pad(reference, [(5, 0), (0, 0), (0, 3)])
    prediction[:2] = 1
    fine = np.kron(prediction, np.ones((2, 1, 1), "u1"))
    affine = nibabel.affines.from_matvec(np.diag([0.5, 1, 1]), [-5.25, 0, 0])
    images = nibabel.Nifti1Image(reference, np.eye(4)), nibabel.Nifti1Image(fine, affine)
    table = fastseg.score(*images, metrics="hd,specificity", resample="nearest", memory=memory)
    padded, outside = np.pad(reference, [(5, 0), (0, 0), (0, 3)]) > 0, prediction[:2].size
    assert get_counts(table) == [[1, reference.sum(), outside, 0]]
    assert table.hd[0] == pytest.approx(
        brute.compute_surface_scores(padded, prediction > 0, (1, 1, 1), "deepmind")[0]
    )
    negatives = (reference == 0).sum()
    assert table.specificity[0] == pytest.approx(negatives / (negatives + outside))


def test_a_cohort_borrows_no_spacing_from_its_predictions(tmp_path):
    np.save(reference := tmp_path / "r.npy", LABELS)
    methods = {
        name: save_nifti(tmp_path / f"{name}.nii", SHIFTED, (size,) * 3)
        for name, size in (("a", 1), ("b", 3))
    }
    with pytest.warns(UserWarning, match="no voxel spacing"):
        run = fastseg.score_cohort(reference, methods, metrics="dice,hd")
    assert run.scores.hd.isna().all()
    assert run.problems.remedy.str.contains("--spacing").all() and len(run.problems) == 2
    assert fastseg.hausdorff(reference, methods["b"]) == fastseg.hausdorff(LABELS, SHIFTED, 3)


def test_an_id_outside_a_built_in_protocol_is_a_problem():
    with pytest.warns(UserWarning, match="in no label of the protocol brats2023-gli: 4"):
        fastseg.dice(np.where(LABELS == 3, 4, LABELS), LABELS % 3, protocol="brats2023-gli")


@pytest.mark.parametrize("shape", [(6, 1), (1, 6)])
def test_channels_of_a_single_row_or_column_are_scored_by_label(shape):
    labels = np.reshape([[0, 1, 1, 2, 2, 2], [0, 1, 2, 2, 2, 2]], (2, *shape))
    reference, prediction = (make_one_hot(side, 3) for side in labels)
    expected = pytest.approx((2 / 3 + 6 / 7) / 2)
    assert fastseg.dice(reference, prediction, channels="exclusive") == expected
    assert fastseg.dice(labels[0], prediction) == expected
    with pytest.raises(InputError, match=r"reshape both inputs to \(3, 1, 1, 6\)"):
        fastseg.dice(reference, prediction, channels="independent")
    masks = reference.reshape(3, 1, 1, 6), prediction.reshape(3, 1, 1, 6)
    assert fastseg.dice(masks[0][1:], masks[1][1:], channels="independent") == expected
    expected_slice = pytest.approx(5 / 6)
    assert fastseg.dice(reference, prediction) == expected_slice
    assert (
        fastseg.dice(reference, prediction, channels="independent", spacing=(1, 1, 1))
        == expected_slice
    )
