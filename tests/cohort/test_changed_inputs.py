"""Resumed runs and converted stores give the scores of a new run on the source files."""

import os

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fastseg
from fastseg.errors import FastsegError
from tests import dicom_files
from tests.helpers import make_cube, save_nifti

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*Run.problems:UserWarning"),
    pytest.mark.usefixtures("working_directory"),
]

SCAN = dicom_files.Scan()
LIVER = {"liver": dicom_files.make_box((3, 12), (4, 12), range(2, 6))}
OPTIONS = {"metrics": "dice,hd95", "workers": 1}


def test_the_images_next_to_a_structure_set_are_part_of_it():
    reference = "gt/{case}/RS.dcm"
    dicom_files.write_structure_set("gt/a/RS.dcm", SCAN, LIVER)
    save_nifti("ours/a/liver.nii", np.zeros(SCAN.size, np.uint8), SCAN.affine)
    arguments = reference, "ours/{case}/{label}.nii"
    assert fastseg.score_cohort(*arguments, out="run", **OPTIONS).cases.diagonal_mm[0] == 2500
    dicom_files.write_series("gt/a", SCAN)
    resumed = fastseg.score_cohort(*arguments, out="run", **OPTIONS)
    assert resumed.cases.diagonal_mm[0] == pytest.approx(
        np.linalg.norm(np.multiply(SCAN.size, SCAN.spacing))
    )
    fastseg.convert(reference, "stores", workers=1)
    dicom_files.write_series("gt/a", dicom_files.Scan(spacing=(1.6, 1.6, 2.5)))
    assert len(fastseg.convert(reference, "stores", workers=1).written) == 1


def test_two_exports_may_link_to_one_scan():
    dicom_files.write_series("gt/a", SCAN)
    os.makedirs("ours/a")
    for name in os.listdir("gt/a"):
        os.link(f"gt/a/{name}", f"ours/a/{name}")
    for side in ("gt", "ours"):
        dicom_files.write_structure_set(f"{side}/a/RS.dcm", SCAN, LIVER)
    assert fastseg.score_cohort("gt", "ours", **OPTIONS).scores.dice.tolist() == [1]


def test_a_stored_structure_set_still_matches_a_binary_mask():
    dicom_files.write_export("gt/a", SCAN, LIVER)
    save_nifti("ours/a.nii", np.ones(SCAN.size, np.uint8), SCAN.affine)
    fastseg.convert("gt", "stores", workers=1)
    expected, actual = (fastseg.score_cohort(x, "ours", **OPTIONS).scores for x in ("gt", "stores"))
    assert expected.status.tolist() == ["ok"]
    pd.testing.assert_frame_equal(actual, expected)


def test_stored_slices_keep_their_numbers():
    for side, first in {"gt": 0, "ours": 1}.items():
        os.makedirs(f"{side}/a")
        for number in range(first, first + 3):
            Image.fromarray(make_cube()[2]).save(f"{side}/a/{number}.png")
        fastseg.convert(side + "/{case}/{slice}.png", f"{side}_zarr", workers=1)
    run = fastseg.score_cohort("gt_zarr", "ours_zarr", metrics="dice", workers=1)
    assert "such as slice 0" in run.problems.cause[0]


def test_an_unreadable_reference_neither_blocks_a_new_method_nor_rescores_an_old_one():
    for path in ["gt/a", "gt/b", "ours/a", "ours/b"]:
        save_nifti(f"{path}.nii", make_cube())
    os.truncate("gt/b.nii", 10)
    fastseg.score_cohort("gt", {"v1": "ours"}, out="run", **OPTIONS)
    for case in "ab":
        save_nifti(f"ours/{case}.nii", make_cube(offset=5))
    run = fastseg.score_cohort("gt", {"v2": "ours"}, out="run", **OPTIONS)
    assert run.scores.dice.tolist() == [1, 0.5]
    save_nifti("gt/b.nii", make_cube())
    with pytest.raises(FastsegError, match="the method v1, whose result for b is out of date"):
        fastseg.score_cohort("gt", {"v2": "ours"}, out="run", **OPTIONS)
