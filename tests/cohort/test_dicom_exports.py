"""Cohorts of DICOM exports: discovery, grids, damaged files, conversion and privacy."""

import gzip
import shutil
from dataclasses import replace
from pathlib import Path

import nrrd
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from click.testing import CliRunner
from scipy.spatial.transform import Rotation

import fastseg
from fastseg.cli import check, convert, score
from fastseg.errors import FastsegError, InputError
from fastseg.volumes.scans import open_scan
from tests.dicom_files import (
    BIRTH_DATE,
    Scan,
    make_box,
    make_structure_set,
    save_dataset,
    write_export,
    write_series,
    write_structure_set,
)

SCAN = Scan()
DIAGONAL_MM = np.linalg.norm(np.multiply(SCAN.size, SCAN.spacing))
CLINIC = {
    "Parotid_L": make_box((2, 10), (2, 8), [1, 2]),
    "Body": make_box((1, 20), (1, 18), range(8)),
    "Lens": [],
    "Isocenter": [np.array([[3.0, 3.0, 3.0]])],
}
VENDOR = {
    "parotid l": make_box((4, 12), (2, 8), [1, 2]),
    "BODY": CLINIC["Body"],
    "Lens": make_box((0, 2), (0, 2), [5]),
}
EXPECTED_ROWS = [
    ["Body", "ok", 19 * 17 * 8, 0, 0],
    ["Lens", "unannotated", 0, 0, 0],
    ["Parotid_L", "ok", 72, 24, 24],
]
INTENSITIES = np.random.default_rng(0).integers(-1000, 1000, SCAN.size)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_cohort(cases=("p1", "p2")):
    for case in cases:
        write_export(f"clinic/{case}", SCAN, CLINIC, INTENSITIES)
        write_structure_set(f"vendor/{case}/RS.{case}.dcm", SCAN, VENDOR)


def list_rows(table):
    return table[["label", "status", "tp", "fp", "fn"]].to_numpy().tolist()


def score_with_problems(*arguments, **options):
    with pytest.warns(UserWarning, match="Rows in Run.problems"):
        return fastseg.score_cohort(*arguments, metrics="dice", **options)


def write_parotid_mask(path, scan=SCAN):
    mask = np.zeros(scan.size)
    mask[2:10, 2:8, 1:3] = 1
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    scan.make_image(mask).to_filename(path)


@pytest.mark.parametrize(
    ("reference", "prediction", "images", "case_count"),
    [
        ("clinic", "vendor", None, 2),
        ("clinic", "vendor", "clinic", 2),
        ("clinic/{case}/RS*.dcm", "vendor/{case}", None, 2),
        ("clinic/p1", "vendor/p1", None, 1),
        ("clinic/p1/RS.1.dcm", "vendor/p1/RS.p1.dcm", "clinic/p2", 1),
    ],
)
def test_exports_are_scored_as_they_are(reference, prediction, images, case_count):
    write_cohort()
    run = fastseg.score_cohort(reference, prediction, images=images, metrics="dice")
    assert list_rows(run.scores) == EXPECTED_ROWS * case_count
    assert np.allclose(run.cases["diagonal_mm"], DIAGONAL_MM)


def test_export_with_one_directory_per_series_and_no_extensions():
    write_series("p1/study/CT", SCAN, name="IM{:04}")
    write_series("p1/study/PET", Scan((6, 6, 3), series_uid="1.2.3.9"))
    dataset = make_structure_set(SCAN, CLINIC)
    del dataset.file_meta
    dataset.save_as("p1/study/structures", implicit_vr=True)  # without a preamble
    write_structure_set("vendor.dcm", SCAN, VENDOR)
    assert list_rows(fastseg.score("p1", "vendor.dcm")) == EXPECTED_ROWS
    assert list_rows(fastseg.score_cohort("p1/study", "vendor.dcm").scores) == EXPECTED_ROWS


def test_several_structure_sets_are_a_problem_and_a_template_selects_one():
    write_cohort()
    write_structure_set("clinic/p1/RS.2.dcm", SCAN, VENDOR)
    run = score_with_problems("clinic", "vendor")
    assert "2 structure sets (RS.1.dcm, RS.2.dcm)" in run.problems["cause"][0]
    assert list(run.cases["case"]) == ["p2"]
    run = fastseg.score_cohort("clinic/{case}/RS*1.dcm", "vendor", metrics="dice")
    assert list_rows(run.scores) == EXPECTED_ROWS * 2


def test_another_frame_of_reference_is_a_problem():
    write_cohort(["p1"])
    write_structure_set("vendor/p1/RS.p1.dcm", replace(SCAN, frame_uid="1.2.4"), VENDOR)
    assert "frame of reference" in score_with_problems("clinic", "vendor").problems["cause"][0]
    assert list_rows(fastseg.score("clinic/p1", "vendor/p1", ignore_geometry=True)) == EXPECTED_ROWS


def test_zipped_structure_sets_are_scored_and_their_frame_of_reference_is_checked():
    write_cohort()
    write_structure_set("team/p1.dcm", SCAN, VENDOR)
    write_structure_set("team/p2.dcm", replace(SCAN, frame_uid="1.2.4"), VENDOR)
    shutil.make_archive("team", "zip", "team")
    run = score_with_problems("clinic", "team.zip")
    assert list_rows(run.scores)[:3] == EXPECTED_ROWS
    assert "frame of reference" in run.problems["cause"][0]
    assert run.problems["file"][0].endswith("team.zip/p2.dcm")


def test_two_structure_sets_without_a_scan_ask_for_images():
    write_structure_set("clinic/p1.dcm", SCAN, CLINIC)
    write_structure_set("vendor/p1.dcm", SCAN, VENDOR)
    for function in fastseg.score, fastseg.score_cohort:
        with pytest.raises(InputError, match=r"has no grid.*images="):
            function("clinic/p1.dcm", "vendor/p1.dcm")


def test_borrowed_grid_must_be_shared_and_gives_no_diagonal():
    for case in "p1", "p2", "p3":
        write_structure_set(f"clinic/{case}.dcm", SCAN, {"Parotid_L": CLINIC["Parotid_L"]})
        write_parotid_mask(f"a/{case}/parotid_l.nii")
    write_parotid_mask("b/p1/parotid_l.nii", replace(SCAN, size=(30, 20, 8)))
    write_parotid_mask("b/p2/parotid_l.nii")
    run = score_with_problems("clinic", ["a/{case}/{label}", "b/{case}/{label}"])
    assert list(run.scores["status"]) == ["ok", "ok", "ok", "missing"]
    assert list(run.scores["dice"]) == [1, 1, 1, 0]
    assert set(run.cases["diagonal_mm"]) == {2500}
    assert "do not share one" in run.problems.set_index("case")["cause"]["p1"]


def test_cropping_a_prediction_does_not_crop_the_reference():
    write_structure_set("rs.dcm", SCAN, {"Parotid_L": CLINIC["Parotid_L"]})
    write_parotid_mask("mask.nii", replace(SCAN, size=(6, 20, 8)))
    with pytest.warns(UserWarning, match="outside the grid"):
        table = fastseg.score("rs.dcm", {"Parotid_L": "mask.nii"})
    assert list_rows(table) == [["Parotid_L", "ok", 48, 0, 48]]


def test_structure_that_other_references_have_is_unannotated():
    write_cohort()
    write_structure_set("clinic/p2/RS.1.dcm", SCAN, {"Body": CLINIC["Body"], "Lens": []})
    scores = fastseg.score_cohort("clinic", "vendor", metrics="dice").scores
    assert list(scores["status"][3:]) == ["ok", "unannotated", "unannotated"]


def test_undrawn_structure_of_a_prediction_is_missed():
    write_export("clinic", SCAN, CLINIC)
    write_structure_set("vendor.dcm", SCAN, {"Body": [], "Parotid_L": [], "Other": []})
    assert list(fastseg.score("clinic", "vendor.dcm")["status"]) == [
        "missed",
        "unannotated",
        "missed",
    ]


def test_changed_scan_is_scored_again():
    write_structure_set("clinic/p1.dcm", SCAN, {"a": CLINIC["Parotid_L"]})
    counts = []
    for scan in SCAN, replace(SCAN, size=(48, 20, 8), spacing=(0.375, 1.25, 2.5)):
        write_series("ct/p1", scan)
        run = fastseg.score_cohort("clinic", "clinic", images="ct", out="run", metrics="dice")
        counts.append(run.scores["tp"][0])
    assert counts == [96, 192]


def test_case_without_a_scan_is_a_problem():
    write_cohort()
    write_series("ct/p1", SCAN)
    assert "no scan" in score_with_problems("clinic", "vendor", images="ct").problems["cause"][0]
    shutil.move("ct/p1", "ct/other")
    with pytest.raises(FastsegError, match="no scan that matches"):
        fastseg.score_cohort("clinic", "vendor", images="ct")


def test_series_is_sorted_and_rescaled_and_a_missing_slice_is_refused():
    volume = open_scan(write_series("ct", SCAN, INTENSITIES))
    assert np.array_equal(np.concatenate([*volume.iterate_buffers()]), INTENSITIES.T.ravel())
    assert np.allclose(volume.grid.affine[:, [2, 1, 0, 3]], SCAN.affine)
    Path("ct/CT.0.dcm").unlink()
    with pytest.raises(InputError, match="not evenly spaced"):
        open_scan("ct")


def test_oblique_series_has_the_geometry_that_simpleitk_reads():
    scan = replace(SCAN, directions=Rotation.from_rotvec([0.3, 1.1, -0.2]).as_matrix())
    directory = write_series("ct", scan, INTENSITIES)
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(directory))
    expected = np.multiply(image.TransformIndexToPhysicalPoint((20, 9, 7)), [-1, -1, 1])
    assert np.allclose((open_scan(directory).grid.affine @ [7, 9, 20, 1])[:3], expected, atol=1e-3)


@pytest.mark.filterwarnings("ignore::UserWarning:pydicom")
@pytest.mark.parametrize("has_undefined_lengths", [False, True])
def test_truncated_structure_set_is_refused(has_undefined_lengths):
    dataset = make_structure_set(SCAN, VENDOR)
    for element in dataset.iterall():
        element.is_undefined_length = has_undefined_lengths and element.VR == "SQ"
    content = Path(save_dataset(dataset, "rs.dcm")).read_bytes()
    image = SCAN.make_image(np.zeros(SCAN.size))
    assert fastseg.dice("rs.dcm", "rs.dcm", images=image) == 1
    for length in range(140, len(content), 22):
        Path("truncated.dcm").write_bytes(content[:length])
        with pytest.raises(InputError):
            fastseg.dice("rs.dcm", "truncated.dcm", images=image)


def test_operation_that_needs_voxels_refuses_a_structure_set():
    path = write_structure_set("rs.dcm", SCAN, {"Body": CLINIC["Body"]})
    with pytest.raises(InputError, match="no voxels of its own"):
        fastseg.distance_transform(path)


def test_cropped_reference_takes_the_grid_and_diagonal_of_its_scan():
    labels = np.zeros(SCAN.size, np.uint8)
    labels[3:9, 4:8, 2:5] = 1
    header = {
        "space": "right-anterior-superior",
        "space directions": SCAN.affine[:3, :3].T,
        "space origin": (SCAN.affine @ [3, 4, 2, 1])[:3],
        "Segment0_Name": "Liver",
        "Segment0_LabelValue": "1",
    }
    nrrd.write("reference.seg.nrrd", labels[3:9, 4:8, 2:5], header)
    write_structure_set("rs.dcm", SCAN, {"Liver": make_box((1, 9), (4, 8), [2, 3, 4, 5])})
    for images, diagonal_mm in (None, 2500), (write_series("ct", SCAN), DIAGONAL_MM):
        run = fastseg.score_cohort("reference.seg.nrrd", "rs.dcm", images=images, metrics="dice")
        assert list_rows(run.scores) == [["Liver", "ok", 72, 56, 0]]
        assert run.cases["diagonal_mm"][0] == pytest.approx(diagonal_mm)


def test_check_reports_what_scoring_would():
    write_cohort()
    assert CliRunner().invoke(check.command, ["clinic", "vendor"]).exit_code == 0
    write_structure_set("vendor/p1/RS.p1.dcm", SCAN, {"Body": make_box((0, 9), (0, 9), [1.4])})
    result = CliRunner().invoke(check.command, ["clinic", "vendor", "--images", "clinic"])
    assert result.exit_code == 1
    assert "between the grid's slices" in result.output


def test_converted_exports_score_as_the_originals():
    write_cohort()
    for arguments in ["clinic", "a"], ["vendor", "b", "--images", "clinic"]:
        assert CliRunner().invoke(convert.command, arguments).exit_code == 0
    expected = fastseg.score_cohort("clinic", "vendor").scores
    assert fastseg.score_cohort("a", "vendor=b").scores.equals(expected)
    with pytest.raises(InputError, match="images="):
        fastseg.convert("vendor/p1/RS.p1.dcm", "c.ome.zarr")


def test_converted_series_serves_as_the_scan():
    fastseg.convert(write_series("ct", SCAN, INTENSITIES), "ct.ome.zarr")
    paths = [write_structure_set(f"{i}.dcm", SCAN, x) for i, x in enumerate([CLINIC, VENDOR])]
    assert list_rows(fastseg.score(*paths, images="ct.ome.zarr")) == EXPECTED_ROWS


def test_patient_data_enters_no_output(caplog):
    write_cohort(["p1", "p2", "p3"])
    # The name is in an element whose parsing error would quote it.
    path = Path("vendor/p2/RS.p2.dcm")
    path.write_bytes(path.read_bytes().replace(b"-30.000000\\-", b"Quillfeather", 1))
    dataset = pydicom.dcmread("vendor/p3/RS.p3.dcm")
    dataset.ROIContourSequence[0].ReferencedROINumber = 99
    dataset.save_as("vendor/p3/RS.p3.dcm")
    result = CliRunner().invoke(score.command, "clinic vendor --images clinic --out run")
    run = fastseg.open_run("run")
    assert list(run.problems["case"]) == ["p2", "p3"]
    report = run.report(images="clinic", worst=1).read_text("utf-8")
    assert "data:image/png" in report
    assert "without the scan" not in report
    exported = run.export_errors("p1", "errors")
    fastseg.convert("clinic/p1", "run/p1.ome.zarr")
    contents = [path.read_bytes() for path in Path("run").rglob("*") if path.is_file()]
    contents += [gzip.decompress(x.read_bytes()) for x in exported if x.suffix == ".gz"]
    for content in (*contents, result.output.encode(), caplog.text.encode()):
        assert b"Quillfeather" not in content
        assert BIRTH_DATE.encode() not in content
