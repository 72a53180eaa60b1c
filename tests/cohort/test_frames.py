"""The frames of a time series score as separate cases."""

import os

import numpy as np
import pandas as pd
import pytest

import fastseg
from fastseg.cohort.discovery.pairing import find_images
from fastseg.volumes.opening import open_input
from fastseg.volumes.streams import FileVolume
from tests.cohort.layouts import (
    METRICS,
    assert_drawn,
    get_values,
    make_labels,
    run_command,
    save_nifti,
    save_zip,
    score_arrays,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*Rows in Run.problems"),
    pytest.mark.usefixtures("working_directory"),
]


def save_series():
    reference = np.stack([make_labels(seed) for seed in range(4)], -1)
    reference[..., [1, 3]] = 0
    prediction = np.stack([make_labels(seed + 9) for seed in range(4)], -1)
    prediction[0, 0, 0, 1] = 7
    for case in "ab":
        save_nifti(f"gt/{case}.nii.gz", reference)
        save_nifti(f"cine/{case}.nii.gz", prediction)
    return reference, prediction


@pytest.mark.parametrize("form", ["files", "stores", "zip", "arrays"])
def test_frames_are_cases_and_empty_ones_are_unannotated(form):
    series = save_series()
    sides = ["gt", "cine"]
    if form == "stores":
        sides = [str(fastseg.convert(side, f"z{side}").written[0].parent) for side in sides]
    elif form == "zip":
        save_zip("cine.zip", "cine")
        sides[1] = "cine.zip"
    elif form == "arrays":
        sides = [dict.fromkeys("ab", np.moveaxis(array, -1, 0)) for array in series]
    run = fastseg.score_cohort(*sides, metrics=METRICS, spacing=1, split_frames=True)
    assert run.problems.empty
    assert run.cases["patient"].tolist() == list("aaaabbbb")
    for frame in (0, 2):
        expected = score_arrays(*(array[..., frame] for array in series))
        assert get_values(run, case=f"b_frame{frame}") == expected
    assert set(run.scores[run.scores["case"].str[-1].isin(["1", "3"])]["status"]) == {"unannotated"}
    assert run.summary()["n"][0] == 4
    pd.testing.assert_frame_equal(run.summary(), run.summary(patient="patient"))
    assert run.export_errors("a_frame2", "errors")


def test_each_frame_finds_its_time_point_of_the_scan():
    _, scan = save_series()
    paths = find_images("cine", [f"{case}_frame{index}" for case in "ab" for index in range(4)])
    (layer,) = open_input(paths["b_frame2"]).layers
    values = np.concatenate(list(layer.volume.iterate_buffers()))
    np.testing.assert_array_equal(values, scan[..., 2].ravel("F"))


def test_frames_are_suggested_decoded_once_resumed_and_drawn(monkeypatch):
    reference, prediction = save_series()
    assert "--split-frames" in run_command("score", "gt", "cine").output
    assert run_command("check", "gt", "cine", "--split-frames", "--deep").exit_code == 0
    save_nifti("cine/b.nii.gz", prediction[..., :3])
    names, iterate = [], FileVolume.iterate_buffers
    monkeypatch.setattr(FileVolume, "iterate_buffers", lambda v: names.append(v.name) or iterate(v))
    save_nifti("cine/a.nii.gz", reference[..., ::-1])
    options = {"metrics": "dice", "split_frames": True, "out": "r", "workers": 1}
    run = fastseg.score_cohort("gt", "cine", **options)
    assert names == [os.path.abspath("cine/a.nii.gz")]
    assert set(run.scores[run.scores["case"] == "b_frame0"]["status"]) == {"invalid"}
    assert "frame count is 3" in run.problems["cause"][0]
    assert_drawn(run)
    save_nifti("cine/a.nii.gz", reference)
    run = fastseg.score_cohort("gt", "cine", **options)
    assert set(run.scores[run.scores["case"] == "a_frame2"]["dice"]) == {1}
