import io

import numpy as np
import pandas as pd
import pytest

from tests.helpers import invoke_cli, save_nifti

REFERENCE_CSV = """case,class,x_min,y_min,x_max,y_max
001,cyst,0,0,2,2
001,tumor,5,5,9,9
002,tumor,0,0,4,4
003,,,,,
"""
PREDICTION_CSV = """case,class,x_min,y_min,x_max,y_max,confidence
001,cyst,0,0,2,2,0.5
003,tumor,0,0,4,4,0.9
002,tumor,0,0,4,2.5,0.8
"""
CONFIDENCES = "case,id,confidence\na,7,0.9\na,8,0.95\nb,7,0.4\n"


@pytest.fixture(autouse=True)
def input_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in (
        ("reference", REFERENCE_CSV),
        ("ours", PREDICTION_CSV),
        ("confidences", CONFIDENCES),
    ):
        (tmp_path / f"{name}.csv").write_text(text)
    for side, instance in ("gt", 1), ("pred", 7):
        for case in "ab":
            ids = np.zeros((6, 7, 8), np.uint8)
            ids[1:3, 1:3, 1:3] = instance
            ids[5, 5, 5] = 8 if (side, case) == ("pred", "a") else 0
            save_nifti(f"{side}/{case}.nii.gz", ids)
    return tmp_path


def invoke_ap(arguments, status=0):
    return invoke_cli("ap", *arguments.split(), exit_code=status)


def read_ap_table(arguments, status=0):
    return pd.read_csv(
        io.StringIO(invoke_ap(f"{arguments} --format csv", status).stdout), index_col="class"
    )


def test_box_tables_give_expected_precision():
    table = read_ap_table("reference.csv ours.csv")
    tumor_precision = 0.5 * 51 / 101  # one of two tumors, found second, at IoU 0.625
    assert table["ap@0.5"].to_dict() == pytest.approx(
        {"cyst": 1, "tumor": tumor_precision, "all": (1 + tumor_precision) / 2}
    )
    assert table.loc["tumor", ["ap@0.75", "map"]].tolist() == pytest.approx(
        [0, 0.3 * tumor_precision]
    )
    assert "0.626" in invoke_ap("reference.csv ours.csv").stdout


def test_spreadsheet_csv_dialect_gives_equal_precision(input_directory):
    expected = read_ap_table("reference.csv ours.csv")
    text = PREDICTION_CSV.upper().replace(",", ";").replace(".", ",").replace("\n", "\r\n\r\n")
    (input_directory / "ours.csv").write_text(f"\ufeffDetections\r\n{text}", encoding="utf-8")
    pd.testing.assert_frame_equal(read_ap_table("reference.csv ours.csv"), expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("003", "3", "line 3 has the case '3'"),
        ("0.9", "high", "line 3 has 'high'"),
        ("2.5", '"2,500"', "line 4 has '2,500'"),
        ("confidence", "sure", "no column 'confidence'"),
        ("class", "kind", "one side has classes"),
        ("0,0,2,2", "3,3,2,2", "low corner"),
    ],
)
def test_invalid_box_table_exits_2_with_cause(input_directory, old, new, message):
    (input_directory / "ours.csv").write_text(PREDICTION_CSV.replace(old, new))
    assert message in invoke_ap("reference.csv ours.csv", 2).stderr


def test_instance_masks_give_expected_precision():
    table = read_ap_table("gt pred --confidences confidences.csv --iou 0.1")
    assert table.loc["all"].tolist() == ["pred", 2, 3, *[pytest.approx(2 / 3)] * 2]


def test_instance_masks_give_precision_per_class(input_directory):
    (input_directory / "classes.csv").write_text("case,id,class\na,1,x\nb,1,y\n")
    (input_directory / "classified.csv").write_text(
        "case,id,confidence,class\na,7,1,x\na,8,0,x\nb,7,1,x\n"
    )
    table = read_ap_table("gt pred --confidences classified.csv --reference-classes classes.csv")
    assert table["map"].to_dict() == {"x": 1, "y": 0, "all": 0.5}


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("x")])
def test_missing_or_invalid_prediction_counts_as_missed(input_directory, damage):
    damage(input_directory / "pred/b.nii.gz")
    table = read_ap_table("gt pred --confidences confidences.csv", status=1)
    assert table.loc["all", "map"] == pytest.approx(0.5 * 51 / 101)


def test_unreadable_reference_is_excluded(input_directory):
    (input_directory / "gt/a.nii.gz").write_text("x")
    assert read_ap_table("gt pred --confidences confidences.csv", status=1).loc["all", "map"] == 1


def test_incomplete_confidences_exit_2(input_directory):
    assert "--confidences" in invoke_ap("gt pred", 2).stderr
    assert "'method'" in invoke_ap("gt x=pred y=pred --confidences confidences.csv", 2).stderr
    (input_directory / "confidences.csv").write_text(CONFIDENCES.replace("a,8", "a,9"))
    assert "8 has no confidence" in invoke_ap("gt pred --confidences confidences.csv", 2).stderr


def write_box_tables(directory, reference_rows, predicted_rows, columns=("", "")):
    header = "case,x_min,y_min,x_max,y_max"
    (directory / "reference.csv").write_text(f"{header}{columns[0]}\n{reference_rows}\n")
    (directory / "ours.csv").write_text(f"{header},confidence{columns[1]}\n{predicted_rows}\n")


@pytest.mark.parametrize(
    ("other", "predicted", "expected"),
    [("a.jpg", "a.jpg", 0), ("a.jpg", "a.png", 1), ("b.png", "a", 1), ("b.png", "a.jpg", 1)],
)
def test_extensions_distinguish_cases(input_directory, other, predicted, expected):
    rows = f"a.png,0,0,2,2,0\n{other},,,,,", f"{predicted},0,0,2,2,0.5"
    write_box_tables(input_directory, *rows, (",iscrowd", ""))
    assert read_ap_table("reference.csv ours.csv").loc["all", "map"] == expected


@pytest.mark.parametrize(
    ("reference", "prediction", "columns", "message"),
    [
        ("a,0,0,2,2,1", "a,0,0,2,2,1", (",iscrowd", ""), "line 2 sets iscrowd"),
        ("a,0,0,2,2", "a,0,0,2,2,1,3", ("", ",z_max"), "no column 'z_min'"),
        ("a.png,0,0,2,2\na.jpg,,,,", "a,0,0,2,2,1", ("", ""), "matches both"),
        ("a,0,0,2,2", "a.png,0,0,2,2,1\na.jpg,0,0,2,2,1", ("", ""), "the same case"),
        ("a,0,0,2,2\na.png,,,,", "a,0,0,2,2,1", ("", ""), "one case or two"),
    ],
)
def test_ambiguous_box_tables_are_refused(input_directory, reference, prediction, columns, message):
    write_box_tables(input_directory, reference, prediction, columns)
    assert message in invoke_ap("reference.csv ours.csv", 2).stderr
