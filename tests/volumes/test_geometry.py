import dataclasses
import itertools

import numpy as np
import pytest
from nibabel.affines import from_matvec
from numpy.testing import assert_allclose, assert_array_equal

from fastseg.errors import InputError
from fastseg.volumes.geometry import compute_grid_transform, find_shear_problem
from fastseg.volumes.model import Layer
from fastseg.volumes.opening import open_input
from tests.volumes import files
from tests.volumes.files import (
    AFFINE,
    ORIENTATIONS,
    align_layer,
    align_prediction,
    make_image,
    make_labels,
    reorient_array,
)


def open_volume(source):
    return open_input(source).layers[0].volume


def shift_affine(*voxels):
    return AFFINE @ from_matvec(np.eye(3), voxels)


def make_unoriented_volume(labels, offset=(0, 0, 0), spacing=(0.75, 1.25, 2.5)):
    """Make a volume with only a scale and an offset, as in plain OME-Zarr."""
    unoriented = open_volume(make_image(labels, from_matvec(np.diag(spacing), offset)))
    unoriented.grid = dataclasses.replace(unoriented.grid, oriented=False)
    return unoriented


@pytest.mark.parametrize("shape", [(13, 11, 7), (6, 6, 6), (5, 1, 4)])
@pytest.mark.parametrize("affine", [AFFINE, files.tilt_affine(), np.eye(4)])
def test_all_48_orientations_align_to_reference(shape, affine):
    labels = np.arange(np.prod(shape), dtype=np.int16).reshape(shape)
    for index, orientation in enumerate(ORIENTATIONS):
        result, note = align_prediction(
            make_image(labels, affine), make_image(*reorient_array(labels, affine, orientation))
        )
        assert_array_equal(result, labels)
        assert 1 in shape or ("reoriented" in note) == (index > 0)


def test_memory_order_adds_no_reorientation_note():
    result, note = align_prediction(
        make_image(np.asfortranarray(make_labels())), make_image(make_labels())
    )
    assert_array_equal(result, make_labels())
    assert not note


@pytest.mark.parametrize(
    ("affine", "is_accepted"),
    [
        (shift_affine(0.498, -0.498, 0.498), True),
        (shift_affine(0, 0, 0.5), False),
        (shift_affine(1, 0, 0), False),
        (AFFINE @ np.diag([1 + 0.498 / 12, 1, 1, 1]), True),
        (AFFINE @ np.diag([1 + 0.5 / 12, 1, 1, 1]), False),
        (AFFINE @ np.diag([-1, 1, 1, 1]), False),
        (files.tilt_affine(), False),
    ],
)
def test_tolerance_is_measured_in_voxels_at_corners(affine, is_accepted):
    pair = make_image(make_labels()), make_image(make_labels(), affine)
    if not is_accepted:
        with pytest.raises(InputError, match="voxels off"):
            align_prediction(*pair)
    assert_array_equal(align_prediction(*pair, ignore_geometry=not is_accepted)[0], make_labels())


def test_mismatch_error_lists_both_geometries_and_options():
    with pytest.raises(InputError) as error_info:
        align_prediction(
            make_image(make_labels()), make_image(make_labels()[:, :, :5], shift_affine(4, 0, 0))
        )
    for part in (
        "13 x 11 x 7",
        "13 x 11 x 5",
        "0.75 x 1.25 x 2.5 mm",
        "(-30, 12, 40)",
        "(-27, 12, 40)",
    ):
        assert part in error_info.value.cause
    assert "--resample nearest" in error_info.value.remedy
    assert "--ignore-geometry" in error_info.value.remedy


def test_ignore_geometry_requires_equal_shapes():
    with pytest.raises(InputError, match="needs equal shapes"):
        align_prediction(
            make_image(make_labels()), make_image(make_labels()[1:]), ignore_geometry=True
        )


def test_resampling_maps_reference_indices_to_the_predictions():
    def compute_transform(labels, affine):
        layer = Layer(open_volume(make_image(labels, affine)))
        return compute_grid_transform(
            open_volume(make_image(make_labels())), layer, resample=True, ignore_geometry=False
        )

    coarse = compute_transform(make_labels()[::2], shift_affine(1, 0, 0) @ np.diag([2, 1, 1, 1]))
    assert_allclose(coarse.resample @ [5, 3, 2, 1], [2, 3, 2, 1])
    assert (
        compute_transform(*reorient_array(make_labels(), AFFINE, ORIENTATIONS[9])).resample is None
    )
    with pytest.raises(InputError, match="wholly outside"):
        compute_transform(make_labels(), shift_affine(40, 0, 0))


@pytest.mark.parametrize(("shear", "is_problem"), [(0, False), (0.009, False), (0.011, True)])
def test_shear_above_limit_is_reported(shear, is_problem):
    # The longest diagonal of a unit square that is sheared by s grows by about s / 2.
    affine = files.tilt_affine(
        np.array([[1, shear, 0, 0], [0, 1, 0, 0], [0, 0, 3, 0], [0, 0, 0, 1]])
    )
    assert (
        find_shear_problem(open_volume(make_image(make_labels(), affine))) is not None
    ) == is_problem


@pytest.mark.parametrize("axis", range(3))
def test_2d_array_matches_volume_with_singleton_axis(axis):
    labels_2d = make_labels(shape=(6, 6))
    for labels_3d, order in itertools.product([np.expand_dims(labels_2d, axis)], "CF"):
        assert_array_equal(
            align_prediction(labels_2d, np.asarray(labels_3d, order=order))[0], labels_2d
        )
        assert_array_equal(
            align_prediction(make_image(labels_3d), np.asarray(labels_2d, order=order))[0],
            labels_3d,
        )


def test_2d_image_matches_only_single_slice_volume():
    labels_2d = make_labels(shape=(6, 6))
    assert_array_equal(
        align_prediction(make_image(labels_2d[:, :, None]), make_image(labels_2d))[0][:, :, 0],
        labels_2d,
    )
    assert_array_equal(
        align_prediction(make_image(labels_2d), make_image(labels_2d[:, :, None]))[0], labels_2d
    )
    for other in (labels_2d, make_image(labels_2d)):
        with pytest.raises(InputError, match="shape differs"):
            align_prediction(make_image(make_labels(shape=(6, 6, 2))), other)


def test_array_without_geometry_is_matched_in_array_order():
    result, note = align_prediction(make_image(make_labels()), np.asfortranarray(make_labels()))
    assert_array_equal(result, make_labels())
    assert "their order" in note
    with pytest.raises(InputError, match="Transpose"):
        align_prediction(make_image(make_labels()), make_labels().T)


def test_spacing_mismatch_is_rejected_without_affine():
    with pytest.raises(InputError, match="spacing differs"):
        align_prediction(make_image(make_labels()), make_image(make_labels(), None))


@pytest.mark.parametrize(
    ("affine", "offset"),
    [
        (AFFINE, (-30, 12, 40)),
        (AFFINE, (30, -12, 40)),
        (AFFINE, (0, 0, 0)),
        (files.TO_LPS @ AFFINE, (0, 0, 0)),
        (AFFINE @ np.diag([-1, 1, 1, 1]), (-30, 12, 40)),
    ],
)
def test_an_unoriented_volume_is_matched_by_axis_names(affine, offset):
    oriented, unoriented = (
        open_volume(make_image(make_labels(), affine)),
        make_unoriented_volume(make_labels(), offset),
    )
    for first, second in ((oriented, unoriented), (unoriented, oriented)):
        result, note = align_layer(first, Layer(second))
        assert_array_equal(result, make_labels())
        assert "names x, y and z" in note


@pytest.mark.parametrize("offset", [(0, 0, 0), (5, 6, 7)])
def test_unoriented_volume_is_rejected_against_reoriented_image(offset):
    labels = make_labels(shape=(6, 6, 6))
    unoriented = Layer(make_unoriented_volume(labels, offset, spacing=(1, 1, 1)))
    for orientation in ORIENTATIONS[1:]:
        reoriented_image = make_image(
            *reorient_array(labels, from_matvec(np.eye(3), offset), orientation)
        )
        with pytest.raises(InputError, match="no orientation"):
            align_layer(open_volume(reoriented_image), unoriented)


def test_two_unoriented_volumes_are_compared_with_their_offsets():
    reference = make_unoriented_volume(make_labels(), (1, 2, 3))
    assert_array_equal(
        align_layer(reference, Layer(make_unoriented_volume(make_labels(), (1, 2, 3.01))))[0],
        make_labels(),
    )
    with pytest.raises(InputError, match="voxels off"):
        align_layer(reference, Layer(make_unoriented_volume(make_labels())))
