"""A manifest's column is used, or a message says that it is not."""

from pathlib import Path

import pytest

from fastseg.cohort.discovery.pairing import pair_files
from fastseg.errors import FastsegError
from tests.dicom_files import Scan, make_box, write_export

pytestmark = pytest.mark.usefixtures("working_directory")


def pair_manifest(text):
    for name in ("gt/a.nii", "gt/b.nii", "x/a.nii", "y/a.nii", "y/a.gif"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    Path("cohort.csv").write_text(text)
    return pair_files("cohort.csv")


def test_rows_per_method_need_no_column_called_prediction():
    cohort = pair_manifest("case,team,reference,mask\na,x,gt/a.nii,x/a.nii\na,y,gt/a.nii,y/a.nii")
    assert cohort.cases[0].predictions == {name: str(Path.cwd() / name / "a.nii") for name in "xy"}


@pytest.mark.parametrize(
    ("heading", "cell", "message"),
    [("method", "x", "'method' is ignored"), ("y", "y/a.gif", "'y' is not scored")],
)
def test_an_unused_column_has_a_note(heading, cell, message, caplog):
    cohort = pair_manifest(f"case,reference,ours,{heading}\na,gt/a.nii,x/a.nii,{cell}")
    assert cohort.methods == ("ours",)
    assert message in caplog.text


@pytest.mark.parametrize(
    ("heading", "expected"), [("rt", ()), ("prediction_rt", ("prediction_rt",))]
)
def test_a_column_of_dicom_directories_needs_a_prediction_heading(heading, expected, caplog):
    write_export("rt/a", Scan(), {"Body": make_box((1, 9), (1, 9), [1])})
    cohort = pair_manifest(f"case,reference,ours,{heading}\na,gt/a.nii,x/a.nii,rt/a")
    assert cohort.methods == ("ours", *expected)
    assert ("name it 'prediction_rt'" in caplog.text) == (not expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "case,reference,x,\na,gt/a.nii,x/a.nii,y/a.nii",
            "'y/a.nii' in a column without a heading",
        ),
        ("structure,reference,x\nliver,gt/a.nii,x/a.nii\nlung,gt/b.nii,y/a.nii", "`case` column"),
        ("reference,x\ngt/{label}.nii,x/a.nii\ny/{label}.nii,x/a.nii", "several references"),
        ("case,reference,x\nb,gt/b.nii,x/{case}/{label}.nii", "line 2 has {case} in a path"),
    ],
)
def test_an_ambiguous_manifest_is_refused(text, message):
    with pytest.raises(FastsegError, match=message):
        pair_manifest(text)
