"""Valid files in unusual layouts give the clean file's scores, or name the cause."""

import nrrd
import numpy as np
import pandas as pd
import pytest
import tifffile
import zarr
from PIL import Image

import fastseg
from fastseg.errors import InputError
from tests.helpers import make_cube, save_nifti
from tests.volumes import files

MASK = make_cube(offset=7)

pytestmark = pytest.mark.usefixtures("working_directory")


def test_tiff_pages_with_different_compression_keep_their_order():
    with tifffile.TiffWriter("a.tif") as writer:
        for index, plane in enumerate(MASK):
            writer.write(plane, metadata=None, compression=None if index % 3 else "zlib")
    assert fastseg.dice(MASK, "a.tif") == 1


@pytest.mark.parametrize("axes", ["XYZ", "ZYX", "YXZ"])
def test_declared_tiff_axes_are_used(axes):
    save_nifti("a.nii", MASK)
    tifffile.imwrite("a.tif", MASK.transpose([*map("XYZ".index, axes)]), metadata={"axes": axes})
    assert fastseg.dice("a.nii", "a.tif") == 1


def test_tiff_pages_with_different_palettes_are_refused():
    pages = [Image.fromarray(MASK[8]) for _ in range(2)]
    for page, color in zip(pages, [b"\xff\0\0", b"\0\xff\0"], strict=True):
        page.putpalette(bytes(3) + color)
    pages[0].save("a.tif", save_all=True, append_images=pages[1:])
    with pytest.raises(InputError, match="the palette of page 1 differs"):
        fastseg.dice(MASK[8:10], "a.tif")


def test_planar_rgb_is_not_read_as_three_slices():
    tifffile.imwrite("a.tif", MASK[6:9], photometric="rgb", planarconfig="separate", metadata=None)
    with pytest.raises(InputError, match="colors are stored as separate planes"):
        fastseg.dice(MASK[6:9], "a.tif")


def test_nnunet_probabilities_in_fortran_order_are_refused_until_they_are_saved_again():
    save_nifti("case.nii.gz", MASK)
    probabilities = np.asfortranarray(np.stack([1 - MASK.T, MASK.T]), np.float32)
    np.savez("case.npz", probabilities=probabilities)
    with pytest.raises(InputError, match="Fortran order"):
        fastseg.dice("case.nii.gz", "case.npz")
    np.savez("case.npz", probabilities=np.ascontiguousarray(probabilities))
    assert fastseg.dice("case.nii.gz", "case.npz") == 1


def test_a_packed_zarr_array_is_refused():
    zarr.create_array("a.zarr", data=MASK * 200, attributes={"scale_factor": 1 / 200})
    with pytest.raises(InputError, match="packed with scale_factor"):
        fastseg.dice(MASK, "a.zarr", threshold=0.5)


def test_a_store_without_a_pyramid_ignores_the_level():
    fastseg.convert(MASK, "a.zarr")
    assert fastseg.dice(MASK, "a.zarr", level=1) == 1


def test_a_cropped_file_is_converted_with_another_spacing_only_on_its_scan():
    save_nifti("scan.nii", 0 * MASK)
    header = {"space": "RAS", "space directions": np.eye(3), "space origin": [7.0, 2, 2]}
    header |= {"Segment0_Name": "liver", "Segment0_LabelValue": "1", "Segment0_Layer": "0"}
    nrrd.write("a.seg.nrrd", np.ones((6, 6, 6), np.uint8), header)
    with pytest.raises(InputError, match="another spacing would move it"):
        fastseg.convert("a.seg.nrrd", "a.zarr", spacing=2)
    fastseg.convert("a.seg.nrrd", "a.zarr", spacing=2, images="scan.nii")
    save_nifti("b.nii", MASK, np.diag([2.0, 2, 2, 1]))
    assert fastseg.dice("a.zarr", {"liver": "b.nii"}) == 1


def test_a_fractional_segmentation_is_stored_on_its_scan():
    affine = np.diag([-1.0, -1, 1, 1])
    save_nifti("scan.nii", 0 * MASK, affine)
    for name, mask in {"a": MASK, "b": make_cube()}.items():
        dataset = files.make_dicom_seg({"liver": mask * 200}, affine, "FRACTIONAL")
        files.save_dicom(f"{name}.dcm", dataset)
        fastseg.convert(f"{name}.dcm", f"{name}.zarr", images="scan.nii")
    options = {"metrics": "specificity,soft_dice", "threshold": 0.5}
    actual = fastseg.score("a.zarr", "b.zarr", **options)
    assert actual.specificity[0] == pytest.approx(1 - 5 * 36 / (16**3 - 6**3))
    pd.testing.assert_frame_equal(
        actual, fastseg.score("a.dcm", "b.dcm", images="scan.nii", **options)
    )
