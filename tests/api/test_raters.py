import itertools
import os
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from scipy import ndimage

import fastseg
from fastseg.measurements.staple import estimate_staple
from fastseg.rle.runs import decode_runs, to_runs
from tests.brute import make_blobs
from tests.helpers import invoke_cli, save_nifti

SPACING = (0.8, 1.0, 2.5)
AFFINE = np.diag([*SPACING, 1])

pytestmark = pytest.mark.usefixtures("working_directory")


def make_raters(seed, count=3):
    labels = np.pad(make_blobs(seed, (20, 18, 12), smooth=3), 3)
    shifts = np.random.default_rng(seed).integers(-1, 2, (count, 3))
    return [np.roll(labels, shift, (0, 1, 2)) for shift in shifts]


def save_raters():
    volumes = {case: make_raters(seed) for seed, case in enumerate("ab")}
    for case, raters in volumes.items():
        for index, labels in enumerate(raters):
            save_nifti(f"raters/r{index}/{case}.nii.gz", labels, AFFINE)
    return volumes


def run_itk_staple(masks):
    staple = sitk.STAPLEImageFilter()
    image = staple.Execute([sitk.GetImageFromArray(mask.astype(np.uint8)) for mask in masks])
    return sitk.GetArrayFromImage(image), staple.GetSensitivity(), staple.GetSpecificity()


def compute_disagreement(first, second):
    """A surface point is a voxel corner whose eight voxels are neither all in nor all out."""
    windows = (
        np.lib.stride_tricks.sliding_window_view(np.pad(mask, 1), (2, 2, 2))
        for mask in (first, second)
    )
    surfaces = [window.sum(axis=(3, 4, 5)) % 8 > 0 for window in windows]
    return np.mean(
        [
            np.percentile(ndimage.distance_transform_edt(~target, SPACING)[source], 95)
            for source, target in (surfaces, surfaces[::-1])
        ]
    )


@pytest.mark.parametrize("seed", range(8))
def test_staple_equals_simpleitk(seed):
    masks = [labels > 0 for labels in make_raters(seed, 2 + seed)]
    masks[-1] &= seed != 3  # one rater's mask is empty
    intervals = [np.flatnonzero(np.diff(m.ravel(), prepend=False, append=False)) for m in masks]
    estimate = estimate_staple([edges.reshape(-1, 2) for edges in intervals], masks[0].size)
    runs = to_runs(estimate.intervals, np.arange(len(estimate.intervals)) + 1)
    values = np.append(estimate.unmarked_probability, estimate.probabilities)
    actual = values[decode_runs(runs, masks[0].shape)], *estimate[-2:]
    for result, expected in zip(actual, run_itk_staple(masks), strict=True):
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-6)


def test_the_command_writes_pairs_consensus_and_tolerances():
    volumes = save_raters()
    command = "compare-raters raters/r0 raters/r1 raters/r2 --out run --consensus-out staple"
    for _ in range(2):  # the second resumes
        assert invoke_cli(*command.split()).exit_code == 0
    run = fastseg.open_run("run")
    for first, second in itertools.combinations(range(3), 2):
        expected = fastseg.score_cohort(f"raters/r{first}", f"raters/r{second}").scores
        actual = run.scores[run.scores["method"] == f"r{first} vs r{second}"]
        assert actual.to_numpy()[:, 1:].tolist() == expected.to_numpy()[:, 1:].tolist()
    assert "No picture" not in run.report(worst=1).read_text()
    tolerances = pd.read_csv("run/tolerances.csv").set_index("label")["tolerance"]
    for label, tolerance in tolerances.items():
        means = [
            np.mean([compute_disagreement(*pair) for pair in itertools.combinations(masks, 2)])
            for raters in volumes.values()
            if (masks := [labels == label for labels in raters])[0].any()
        ]
        assert tolerance == pytest.approx(np.mean(means), abs=1e-6)
    for case, raters in volumes.items():
        stack = np.stack([run_itk_staple([x == id for x in raters])[0] for id in tolerances.index])
        expected = np.where(
            np.nanmax(stack, 0) >= 0.5, tolerances.index.to_numpy()[np.nanargmax(stack, 0)], 0
        )
        np.testing.assert_array_equal(nib.load(f"staple/{case}.nii.gz").dataobj, expected)
    scored = fastseg.score_cohort("staple", "raters/r1", tolerances="run/tolerances.csv")
    assert scored.scores["nsd"].between(0.5, 1).all()
    with pytest.raises(fastseg.FastsegError, match="comparison of raters"):
        fastseg.score_cohort("raters/r0", "raters/r1", out="run")


def test_a_rater_without_a_case_or_a_structure_does_not_vote():
    masks = [labels > 0 for labels in make_raters(0, 4)]
    for index, mask in enumerate(masks):
        for case, structure in itertools.product("ab", ("left eye", "liver")):
            if (index, case) != (1, "b") and (index, structure) != (0, "liver"):
                save_nifti(f"r{index}/{case}/{structure}.nii.gz", mask.astype(np.uint8), AFFINE)
    template = "r{method}/{case}/{label}.nii.gz"
    with pytest.warns(UserWarning, match="no file for the case"):
        fastseg.compare_raters(template, metrics="dice")
    result = fastseg.compare_raters(template, metrics="dice", skip_missing=True, consensus_out="c")
    assert result.run.summary().groupby("method")["n"].max()[["0 vs 1", "0 vs 2"]].tolist() == [
        1,
        2,
    ]
    for path, voters in {
        "a/left eye": masks,
        "a/liver": masks[1:],
        "b/left eye": masks[:1] + masks[2:],
    }.items():
        expected = run_itk_staple(voters)[0] >= 0.5
        np.testing.assert_array_equal(nib.load(f"c/{path}.nii.gz").dataobj, expected)


def test_outputs_never_replace_other_files():
    save_raters()
    save_nifti("other/a.nii.gz", np.ones((2, 2, 2)))
    fastseg.score_cohort("raters/r0", "raters/r1", metrics="dice", out="run")
    for option, message in [
        ({"consensus_out": "raters/r1"}, "outside the inputs"),
        ({"consensus_out": "other"}, "not a consensus"),
        ({"out": "run"}, "other methods"),
    ]:
        with pytest.raises(fastseg.FastsegError, match=message):
            fastseg.compare_raters(["raters/r0", "raters/r1"], metrics="dice", **option)
    assert os.listdir("other") == ["a.nii.gz"]


def test_a_damaged_file_is_a_problem_and_its_case_has_no_consensus():
    save_raters()
    Path("raters/r1/a.nii.gz").write_bytes(b"damaged")
    with pytest.warns(UserWarning, match="Run.problems"):
        result = fastseg.compare_raters("raters/{method}", metrics="dice", consensus_out="c")
    assert [path.name for path in result.consensus] == ["b.nii.gz"]
    assert set(result.run.problems["case"]) == {"a"}
