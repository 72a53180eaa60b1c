"""A zip of volumes scores as the directory that it was made from."""

import gc
import os
import pickle
import tempfile
import zipfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

import fastseg
from fastseg.cohort.discovery.pairing import pair_files
from fastseg.volumes import archives
from fastseg.volumes.opening import open_input
from tests.cohort.layouts import (
    METRICS,
    assert_drawn,
    get_values,
    make_labels,
    run_command,
    save_cohort,
    save_zip,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*Rows in Run.problems"),
    pytest.mark.usefixtures("working_directory"),
]


@pytest.mark.parametrize("template", ["teams/{method}.zip", "teams/{method}"])
def test_a_zip_is_a_directory(template, tmp_path, monkeypatch):
    save_cohort("gt", 0)
    save_cohort("ours", 1)
    expected = get_values(fastseg.score_cohort("gt", "ours", metrics=METRICS))
    fastseg.convert("ours", "stores")
    os.mkdir("pairs")
    for case in "abc":
        nib.save(nib.Nifti1Pair(make_labels(1 + ord(case)), np.eye(4)), f"pairs/{case}.hdr")
    forms = {
        "flat": ("ours", ""),
        "wrapped": ("ours", "x/y/"),
        "windows": ("ours", "x\\"),
        "stores": ("stores", "x/"),
        "pairs": ("pairs", ""),
    }
    for method, (directory, prefix) in forms.items():
        save_zip(f"teams/{method}.zip", directory, prefix)
    Path("teams/damaged.zip").write_bytes(Path("teams/flat.zip").read_bytes()[:-40])
    os.mkdir("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    run = fastseg.score_cohort("gt", template, metrics=METRICS, workers=1)
    assert {method: get_values(run, method=method) for method in forms} == dict.fromkeys(
        forms, expected
    )
    assert set(run.scores[run.scores["method"] == "damaged"]["status"]) == {"missing"}
    is_about_archive = run.problems["cause"].str.contains("not a zip archive")
    assert run.problems["method"][is_about_archive].tolist() == ["damaged"]
    gc.collect()
    assert not os.listdir("scratch")


def test_zips_work_in_every_command():
    save_cohort("data/gt", 0)
    save_cohort("data/ours", 1)
    save_zip("data.zip", "data")
    save_zip("ours.zip", "data/ours")
    expected = get_values(fastseg.score_cohort("data/gt", "data/ours", metrics="dice"))
    run = fastseg.score_cohort("data.zip/gt", ["data.zip/ours"], metrics="dice")
    assert get_values(run) == expected
    assert_drawn(run)
    assert run_command("check", "data/gt", "ours.zip", "--deep").exit_code == 0
    fastseg.convert("ours.zip", "stores")
    assert get_values(fastseg.score_cohort("data/gt", "stores", metrics="dice")) == expected
    run = fastseg.score_cohort("data/gt", "ours.zip", metrics="dice", out="r")
    assert get_values(run, method="ours") == expected
    save_zip("ours.zip", "data/gt")
    assert set(
        fastseg.score_cohort("data/gt", "ours.zip", metrics="dice", out="r").scores["dice"]
    ) == {1}
    volume = open_input("ours.zip/a.nii.gz").layers[0].volume
    payload = pickle.dumps(volume)
    del volume
    assert (
        sum(buffer.sum() for buffer in pickle.loads(payload).iterate_buffers())
        == make_labels(97).sum()
    )


def test_replaced_zip_may_have_other_inner_directories():
    save_cohort("gt", 0)
    save_cohort("ours", 1)
    for directory, prefix in [("ours", "v1/"), ("ours", "alpha/"), ("gt", "")]:
        save_zip("teams/alpha.zip", directory, prefix)
        run = fastseg.score_cohort("gt", "teams/{method}.zip", metrics="dice", out="run")
        assert (set(run.scores["dice"]) == {1}) == (directory == "gt")
    save_zip("other/alpha.zip", "ours")
    with pytest.raises(fastseg.FastsegError, match="another method called alpha"):
        fastseg.score_cohort("gt", "other/alpha.zip", metrics="dice", out="run")


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_unsafe_members_are_problems_and_the_rest_is_scored(monkeypatch):
    monkeypatch.setattr(archives, "_MAX_RECOMPRESSED_BYTES", 10_000)
    monkeypatch.setattr(archives, "MAX_MEMBER_BYTES", 1_000_000)
    save_cohort("gt", 0, "abcdefg")
    with zipfile.ZipFile("team.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write("gt/a.nii.gz", "a.nii.gz")
        archive.writestr("b.nii.gz", bytes(500_000))
        archive.writestr("c.nii", bytes(2_000_000))
        archive.writestr("../d.nii.gz", Path("gt/d.nii.gz").read_bytes())
        archive.write("gt/e.nii.gz", "e.nii.gz", zipfile.ZIP_BZIP2)
        for _ in range(2):
            archive.write("gt/f.nii.gz", "f.nii.gz")
        archive.writestr("g.nii.gz", Path("gt/g.nii.gz").read_bytes()[:-20])
    run = fastseg.score_cohort("gt", "team.zip", metrics="dice")
    assert run.scores["dice"].tolist() == [1, 1] + [0] * 12
    causes = dict(run.problems[["case", "cause"]].to_numpy().tolist())
    expected = {
        "b": "expands",
        "c": "expands",
        "": "../d.nii.gz",
        "e": "method 12",
        "f": "2 members",
        "g": "truncated",
    }
    assert {case: text for case, text in expected.items() if text in causes[case]} == expected
    assert all("team.zip" in file for file in run.problems["file"])


@pytest.mark.parametrize(
    ("template", "name"),
    [("{method}.zip", "y.ZIP"), ("{method}", "y.ZIP"), ("team_{method}_v2", "team_y_v2.zip")],
)
def test_every_zip_that_fits_the_template_is_a_method(template, name):
    save_cohort("gt", 0)
    save_zip(f"teams/{name}".replace("y", "x").lower(), "gt")
    save_zip(f"teams/{name}", "gt")
    cohort = pair_files("gt", f"teams/{template}")
    assert (cohort.methods, cohort.problems) == (("x", "y"), [])


def test_a_damaged_zip_does_not_hide_directories():
    save_cohort("gt", 0)
    save_cohort("teams/x", 1)
    Path("teams/y.zip").write_text("truncated")
    cohort = pair_files("gt", "teams/{method}")
    assert cohort.methods == ("x", "y")
    assert all(case.predictions["x"] for case in cohort.cases)


def test_an_archive_that_is_not_a_method_has_a_note(caplog):
    save_cohort("gt", 0)
    save_cohort("teams/x", 1)
    for name in ("x.tar.gz", "y.tar.gz"):
        Path("teams", name).touch()
    assert pair_files("gt", "teams/{method}").methods == ("x",)
    assert "y.tar.gz is not scored" in caplog.text
    assert "x.tar.gz" not in caplog.text
