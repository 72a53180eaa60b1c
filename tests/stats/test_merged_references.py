"""Merged runs equal one run of all methods, or are refused if their references differ."""

import shutil

import numpy as np
import pandas as pd
import pytest

import fastseg
from fastseg.engine.loading.layers import AlignedLayer
from fastseg.errors import FastsegError
from tests import dicom_files
from tests.helpers import make_cube, save_nifti

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*Run.problems:UserWarning"),
    pytest.mark.usefixtures("working_directory"),
]

SCAN = dicom_files.Scan(spacing=(0.8, 0.8, 2.5))
LIVER = {"liver": dicom_files.make_box((3, 12), (4, 12), range(2, 6))}
STRUCTURES = "/{case}/{label}.nii"


def score_methods(reference, methods, out=None, **options):
    options = {"metrics": "dice", "workers": 1, "skip_missing": True} | options
    return fastseg.score_cohort(reference, methods, out=out, **options)


def assert_merged_equal_one_run(reference, methods, **options):
    for name, path in methods.items():
        score_methods(reference, {name: path}, f"run_{name}", **options)
    expected = score_methods(reference, methods, **options | {"skip_missing": False})
    actual = fastseg.open_run(*(f"run_{name}" for name in methods))
    pd.testing.assert_frame_equal(actual.summary(), expected.summary())


def test_a_lacking_case_is_measured_on_its_scan():
    for case in "ab":
        dicom_files.write_series(f"ct/{case}", SCAN)
        dicom_files.write_structure_set(f"gt/{case}/RS.dcm", SCAN, LIVER)
    shutil.copytree("gt/a", "v2/a")
    methods = {"v1": "gt", "v2": "v2"}
    assert_merged_equal_one_run("gt", methods, images="ct", metrics="dice,reference_ml")


@pytest.mark.parametrize("edited", [make_cube(5), make_cube(offset=3)])
def test_a_lacking_case_whose_reference_was_edited_is_refused(edited):
    for path in ["gt/a", "gt/b", "v1/a", "v1/b", "v2/a"]:
        save_nifti(f"{path}.nii", make_cube())
    assert_merged_equal_one_run("gt", {"v1": "v1", "v2": "v2"}, metrics="dice,reference_ml")
    save_nifti("gt/b.nii", edited)
    with pytest.raises(FastsegError, match="It has changed: in case b"):
        fastseg.open_run("run_v1", "run_v2")


def test_a_lacking_case_fails_on_a_label_that_it_annotates():
    for side in ("gt", "v1", "v2"):
        save_nifti(f"{side}/a/kidney.nii", make_cube())
        save_nifti(f"{side}/a/tumor.nii", make_cube(3, 10))
    for side in ("gt", "v1"):
        save_nifti(f"{side}/b/tumor.nii", make_cube(value=0))
    assert_merged_equal_one_run("gt" + STRUCTURES, {x: x + STRUCTURES for x in ("v1", "v2")})


@pytest.mark.parametrize("layout", ["file", "structures", "store"])
@pytest.mark.parametrize(("diagonal", "origin"), [(-1, 15), (1, 2)], ids=["mirrored", "moved"])
def test_a_copy_with_another_header_is_refused(layout, diagonal, origin):
    affine = np.diag([diagonal, 1.0, 1, 1])
    affine[0, 3] = origin
    for name, header in {"old": None, "new": affine}.items():
        save_nifti(f"{name}/a/liver.nii", make_cube(), header)
        reference = name + ("/{case}/liver.nii" if layout == "file" else STRUCTURES)
        if layout == "store":
            fastseg.convert(reference, reference := f"{name}_zarr", workers=1)
        score_methods(reference, {name: reference}, f"run_{name}")
    with pytest.raises(FastsegError, match="hold different segmentations"):
        fastseg.open_run("run_old", "run_new")


def test_a_reoriented_copy_is_read_once(monkeypatch):
    affine = np.diag([-1.0, 1, 1, 1])
    affine[0, 3] = 15
    save_nifti("old/a.nii", make_cube())
    save_nifti("new/a.nii", make_cube()[::-1], affine)
    for name in ("old", "new"):
        score_methods(name, {name: name}, f"run_{name}")
    read_runs, names = AlignedLayer.read_runs, []

    def record_read(self, *arguments):
        names.append(self.layer.volume.name)
        return read_runs(self, *arguments)

    monkeypatch.setattr(AlignedLayer, "read_runs", record_read)
    assert fastseg.open_run("run_old", "run_new").scores["dice"].tolist() == [1, 1]
    assert len(names) == len(set(names)) == 2


def test_the_estimated_counts_of_a_structure_set_without_a_grid_are_not_compared():
    for case in "ab":
        dicom_files.write_structure_set(f"gt/{case}/RS.dcm", SCAN, LIVER)
        save_nifti(f"v1/{case}/liver.nii", np.ones(SCAN.size, np.uint8), SCAN.affine)
    shutil.copytree("v1/a", "v2/a")
    for name in ("v1", "v2"):
        score_methods("gt", {name: name + STRUCTURES}, f"run_{name}", skip_missing=False)
    assert fastseg.open_run("run_v1", "run_v2").scores["status"].tolist()[2:] == ["ok", "missing"]


def test_unannotated_frames_stay_unannotated_for_the_labels_of_other_runs():
    both = make_cube() + make_cube(3, 10, 2)
    for case, mask in {"a": both, "b": make_cube()}.items():
        for directory in ("gt", f"gt_{case}"):
            save_nifti(f"{directory}/{case}.nii", np.stack([mask, 0 * mask], -1))
        save_nifti(f"ours/{case}.nii", np.stack([np.roll(mask, 1, 0), make_cube()], -1))
        save_nifti(f"stray/{case}.nii", np.stack([mask, make_cube(value=7)], -1))
    options = {"split_frames": True, "absent": "perfect"}
    for case in "ab":
        score_methods(f"gt_{case}", "ours", f"fold_{case}", **options)
    expected = score_methods("gt", "ours", **options).summary()
    pd.testing.assert_frame_equal(fastseg.open_run("fold_a", "fold_b").summary(), expected)
    assert_merged_equal_one_run("gt", {"ours": "ours", "stray": "stray"}, **options)
