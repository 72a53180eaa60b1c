"""Runs whose references differ are refused, even if every voxel count is equal."""

import shutil

import nibabel
import nrrd
import numpy as np
import pytest

import fastseg
from fastseg.errors import FastsegError
from fastseg.stats.merging import read_runs

MASK = np.zeros((40, 30, 50), np.uint8)
MASK[5:30, 3:12, 4:45], MASK[5:30, 15:24, 4:45], MASK[35, 25:28, 7] = 1, 2, 9


def score_reference(directory, name, mask, affine=None, **options):
    """Save `mask` as the one reference, score it, delete it, and return the run."""
    for side, voxels in {"gt": mask, "ours": np.roll(mask, 1, 0)}.items():
        (directory / side).mkdir()
        image = nibabel.Nifti1Image(voxels, np.eye(4) if affine is None else affine)
        image.to_filename(directory / side / "a.nii")
    options = {"metrics": "dice", "ignore": 9, "workers": 1, "out": directory / name} | options
    run = fastseg.score_cohort(directory / "gt", {name: directory / "ours"}, **options)
    for side in ("gt", "ours"):
        shutil.rmtree(directory / side)
    return run


@pytest.mark.parametrize(
    ("mask", "affine"),
    [
        *((np.roll(MASK, 1, axis), None) for axis in range(3)),
        (np.choose(MASK.clip(0, 3), [0, 2, 1, 9]).astype(np.uint8), None),
        (np.where(np.roll(MASK, 1, 2) == 9, 9, MASK * (MASK != 9)).astype(np.uint8), None),
        (MASK, np.diag([-1.0, 1, 1, 1])),
    ],
    ids=["x", "y", "z", "swapped labels", "ignored voxels", "header"],
)
def test_a_reference_that_was_corrected_in_place_is_refused(tmp_path, mask, affine):
    score_reference(tmp_path, "old", MASK)
    score_reference(tmp_path, "new", mask, affine)
    with pytest.raises(FastsegError, match="in case a, the masks or their grid changed"):
        read_runs([tmp_path / "old", tmp_path / "new"])


def test_the_checksum_depends_on_neither_the_dtype_nor_the_blocks(tmp_path):
    old = score_reference(tmp_path, "old", MASK)
    new = score_reference(tmp_path, "new", MASK.astype(np.float32), memory="2kB")
    assert old.cases.reference_checksum[0] == new.cases.reference_checksum[0] != ""
    assert len(read_runs([tmp_path / "old", tmp_path / "new"]).cases) == 2


def test_arrays_in_another_memory_order_are_the_same_reference(tmp_path):
    for name, mask in {"old": MASK, "new": np.asfortranarray(MASK)}.items():
        fastseg.score_cohort({"a": mask}, {name: {"a": MASK}}, metrics="dice", out=tmp_path / name)
    assert len(read_runs([tmp_path / "old", tmp_path / "new"]).cases) == 2


def test_opposite_shifts_do_not_cancel():
    def make_mask(row, shift):
        mask = np.zeros((40, 64, 64), np.uint8)
        mask[5, 10 + row, 10 + shift : 15 + shift] = mask[9 + row, 40, 30 - shift : 35 - shift] = 1
        return mask

    masks = [make_mask(row, shift) for row in range(20) for shift in range(3)]
    run = fastseg.score_cohort(
        dict(enumerate(masks)), {"a": dict(enumerate(masks))}, metrics="dice"
    )
    assert run.cases.reference_checksum.is_unique


def test_the_checksum_of_a_cropped_reference_does_not_depend_on_the_prediction(tmp_path):
    def get_checksum(shift, padding):
        header = {"space": "RAS", "space directions": np.eye(3), "space origin": np.full(3, 4.0)}
        header |= {"Segment0_Name": "liver", "Segment0_LabelValue": "1", "Segment0_Layer": "0"}
        nrrd.write(str(tmp_path / "a.seg.nrrd"), np.roll(MASK == 1, shift).view(np.uint8), header)
        affine = np.eye(4)
        affine[:3, 3] = 4 - padding
        image = nibabel.Nifti1Image(np.pad(MASK.clip(0, 1), padding), affine)
        methods = {"ours": {"a": {"liver": image}}}
        run = fastseg.score_cohort({"a": tmp_path / "a.seg.nrrd"}, methods, metrics="dice")
        return run.cases.reference_checksum[0]

    assert get_checksum(0, 0) == get_checksum(0, 3) != get_checksum(1, 0)
