"""The scores of a volume with axes of length 1 do not depend on its storage order."""

import itertools

import numpy as np
import pytest
import zarr

import fastseg
from tests.helpers import save_nifti
from tests.volumes.files import make_dicom_seg, save_dicom

METRICS = ["apl@0", "lesion_hd95", "assd"]
REFERENCE = np.array([1, 1, 1, 0, 0, 1, 1, 1, 1, 0, 0, 0, 1, 0], np.uint8)[:, None]
PREDICTION = np.array([0, 1, 1, 1, 0, 0, 0, 1, 1, 1, 1, 0, 1, 1], np.uint8)[:, None]

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_line_lies_in_the_slice_across_its_thickest_axis(order):
    expected = fastseg.score(REFERENCE, PREDICTION, (1, 2), metrics=METRICS)[METRICS].to_numpy()
    assert expected[0, 0] == 3 * 1.5  # three added pixels, of the mean in-plane spacing
    reference, prediction = (x[..., None].transpose(order) for x in (REFERENCE, PREDICTION))
    spacing = [(1, 2, 3)[axis] for axis in order]
    save_nifti("reference.nii", reference, np.diag([*spacing, 1]))
    save_nifti("prediction.nii", prediction, np.diag([*spacing, 1]))
    for arguments in [
        (reference, prediction, spacing),
        (zarr.create_array({}, data=reference, order="F", zarr_format=2), prediction, spacing),
        ("reference.nii", prediction),
        (reference, "prediction.nii"),
    ]:
        actual = fastseg.score(*arguments, metrics=METRICS)
        np.testing.assert_allclose(actual[METRICS], expected)


def test_one_sagittal_frame_of_a_cropped_file_has_axial_contours():
    affine = np.eye(4)[:, [1, 2, 0, 3]]
    reference, prediction = np.zeros((2, 8, 8, 1), np.uint8)
    reference[2:6, 2:6], prediction[0, 0] = 1, 1
    for name, mask in {"reference.dcm": reference, "prediction.dcm": prediction}.items():
        save_dicom(name, make_dicom_seg({"a": mask}, affine))
    # Each of the four axial slices has a line with two ends. The frame's own contour has 12 pixels.
    assert fastseg.score("reference.dcm", "prediction.dcm", metrics="apl@0")["apl@0"][0] == 8
