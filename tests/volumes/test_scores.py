"""Scores of every file format equal those of the same NumPy arrays."""

import nibabel as nib
import numpy as np
import pytest
import tifffile
import zarr
from nibabel.affines import from_matvec
from numpy.testing import assert_allclose
from PIL import Image

import fastseg
from tests.volumes import files
from tests.volumes.files import AFFINE, ORIENTATIONS, make_image, make_labels, reorient_array, write

METRICS = ["dice", "hd", "hd95", "assd", "nsd@1"]
SPACING = (0.75, 1.25, 2.5)
REFERENCE, PREDICTION = make_labels(0), make_labels(1)


def compute_scores(reference, prediction, metrics=METRICS, **options):
    scores = fastseg.score(reference, prediction, metrics=metrics, **options)
    return scores[["tp", "fp", "fn", *metrics]].to_numpy(float)


@pytest.fixture(scope="module")
def expected():
    scores = compute_scores(REFERENCE, PREDICTION, spacing=SPACING)
    assert list(scores[:, 0]) == [((k == REFERENCE) & (k == PREDICTION)).sum() for k in (1, 2, 3)]
    return scores


@pytest.mark.parametrize("name", files.ORIENTED)
def test_scores_do_not_depend_on_prediction_format_or_orientation(tmp_path, expected, name):
    reference = write(tmp_path / "gt", "one.nii.gz", REFERENCE, files.tilt_affine())
    for orientation in ORIENTATIONS:
        path = write(tmp_path, name, *reorient_array(PREDICTION, files.tilt_affine(), orientation))
        assert_allclose(compute_scores(reference, path), expected, rtol=1e-6)


def test_scores_do_not_depend_on_reference_orientation(expected):
    for orientation in ORIENTATIONS:
        reference = make_image(*reorient_array(REFERENCE, AFFINE, orientation))
        assert_allclose(compute_scores(reference, make_image(PREDICTION)), expected, rtol=1e-6)


@pytest.mark.parametrize("name", files.BARE)
def test_format_without_geometry_uses_geometry_of_other_input(tmp_path, expected, name):
    assert_allclose(
        compute_scores(make_image(REFERENCE), write(tmp_path, name, PREDICTION)), expected
    )
    assert_allclose(
        compute_scores(write(tmp_path, name, REFERENCE), make_image(PREDICTION)), expected
    )


def test_png_scores_equal_array_scores(tmp_path):
    for name, labels in (("a.png", REFERENCE[:, :, 0]), ("b.png", PREDICTION[:, :, 0])):
        Image.fromarray(labels).save(tmp_path / name)
    assert_allclose(
        compute_scores(tmp_path / "a.png", tmp_path / "b.png", spacing=(1, 2)),
        compute_scores(REFERENCE[:, :, 0], PREDICTION[:, :, 0], spacing=(1, 2)),
    )


def test_labels_scaled_to_int16_score_correctly(tmp_path, expected):
    nib.save(nib.Nifti1Image(PREDICTION * 1.0, AFFINE, dtype=np.int16), tmp_path / "scaled.nii")
    assert_allclose(compute_scores(make_image(REFERENCE), tmp_path / "scaled.nii"), expected)


def test_labels_scaled_to_uint8_are_rounded(tmp_path):
    labels = PREDICTION * np.uint8(7)
    nib.save(nib.Nifti1Image(labels * 1.0, AFFINE, dtype=np.uint8), tmp_path / "a.nii")
    assert fastseg.dice(make_image(labels), tmp_path / "a.nii") == 1


def make_overlapping_masks(labels, crop):
    masks = {"organ": labels > 0, "Tumor": labels == 2}
    inside = np.zeros(labels.shape, bool)
    inside[crop] = True
    return {name: mask & inside for name, mask in masks.items()}


def save_as_slicer(path, masks, crop):
    affine = AFFINE @ from_matvec(np.eye(3), [axis_slice.start for axis_slice in crop])
    segments = [(name, layer, 1) for layer, name in enumerate(masks)]
    layers = [mask[crop] for mask in masks.values()]
    return files.write_slicer(path.with_suffix(".seg.nrrd"), layers, affine, segments)


def save_as_dicom(path, masks, _):
    return files.save_dicom(path.with_suffix(".dcm"), files.make_dicom_seg(masks, AFFINE))


def save_as_files(path, masks, _):
    return {
        name: write(path.with_name(path.name + name), "one.nii.gz", mask.view(np.uint8))
        for name, mask in masks.items()
    }


@pytest.mark.parametrize(
    ("save_reference", "save_prediction"),
    [
        (save_as_files, save_as_slicer),
        (save_as_files, save_as_dicom),
        (save_as_slicer, save_as_files),
        (save_as_slicer, save_as_slicer),
        (save_as_slicer, save_as_dicom),
        (save_as_dicom, save_as_files),
        (save_as_dicom, save_as_slicer),
        (save_as_dicom, save_as_dicom),
    ],
)
def test_cropped_overlapping_segments_score_as_full_masks(
    tmp_path, save_reference, save_prediction
):
    first, second = np.s_[1:9, 2:9, 0:4], np.s_[4:12, 0:7, 2:6]
    reference, prediction = (
        make_overlapping_masks(REFERENCE, first),
        make_overlapping_masks(PREDICTION, second),
    )
    actual = compute_scores(
        save_reference(tmp_path / "a", reference, first),
        save_prediction(tmp_path / "b", prediction, second),
    )
    assert_allclose(actual, compute_scores(reference, prediction, spacing=SPACING))
    assert sorted(actual[:, 1]) == sorted((prediction[n] & ~reference[n]).sum() for n in reference)


def test_segments_with_equal_names_are_merged(tmp_path):
    segments = [("lesion", 0, 1), ("lesion", 0, 2), ("lesion", 0, 3), ("lesion", 1, 1)]
    path = files.write_slicer(
        tmp_path / "a.seg.nrrd", [REFERENCE, PREDICTION == 1], AFFINE, segments
    )
    assert fastseg.dice(path, {"lesion": (REFERENCE > 0) | (PREDICTION == 1)}) == 1


def test_fractional_segments_need_a_threshold(tmp_path):
    path = tmp_path / "a.dcm"
    files.save_dicom(path, files.make_dicom_seg({"a": PREDICTION * 85}, AFFINE, "FRACTIONAL"))
    reference = {"a": make_image((PREDICTION >= 2).view(np.uint8))}
    with pytest.raises(fastseg.InputError, match="threshold"):
        compute_scores(reference, path)
    assert compute_scores(reference, path, ["dice"], threshold=0.5)[0, -1] == 1


def test_resampling_finer_prediction_preserves_scores(expected):
    finer = AFFINE @ from_matvec(np.diag([1, 1, 1 / 3]), [0, 0, -1 / 3])
    prediction = make_image(*reorient_array(PREDICTION.repeat(3, axis=2), finer, ORIENTATIONS[21]))
    assert_allclose(compute_scores(make_image(REFERENCE), prediction, resample="nearest"), expected)


def test_ozx_extension_opens_zipped_zarr(tmp_path, expected):
    with zarr.storage.ZipStore(tmp_path / "case.ozx", mode="w") as store:
        zarr.create_array(store, data=PREDICTION)
    assert_allclose(compute_scores(make_image(REFERENCE), tmp_path / "case.ozx"), expected)


def test_imagej_slices_stored_as_channels_suggest_zyx_axes(tmp_path):
    tifffile.imwrite(tmp_path / "case.tif", PREDICTION.T, imagej=True)
    with pytest.raises(fastseg.InputError, match=r"channels of shape.*axes ZYX"):
        compute_scores(make_image(REFERENCE), tmp_path / "case.tif")


@pytest.mark.parametrize("max_label", [7, 11, 117])
def test_scaled_uint8_rounding_tolerance_is_half_a_step(tmp_path, max_label):
    labels = np.uint8([0, 1, 2, max_label])[PREDICTION]
    nib.save(nib.Nifti1Image(labels * 1.0, AFFINE, dtype=np.uint8), tmp_path / "a.nii")
    assert fastseg.dice(make_image(labels), tmp_path / "a.nii") == 1
    blurred = np.where(labels == 1, 1.5, labels)
    nib.save(nib.Nifti1Image(blurred, AFFINE, dtype=np.uint8), tmp_path / "a.nii")
    with pytest.raises(fastseg.InputError, match="not a label"):
        fastseg.dice(make_image(labels), tmp_path / "a.nii")
