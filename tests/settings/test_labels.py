import json

import numpy as np
import pytest

from fastseg.errors import FastsegError
from fastseg.settings.labels import apply_tolerances, parse_labels
from fastseg.settings.model import Label

EXPECTED_LABELS = (Label(1, "Rein gauche", (1,)), Label(17, "Vésicule", (17,)))


@pytest.mark.parametrize(
    "specification",
    ["1,2,5-7", " 1, 2 ,5 - 7,", "1 2 5 6 7", [1, "2", "5-7", 1], np.array([1.0, 2, 5, 6, 7])],
)
def test_ids_parse_from_text_and_sequences(specification):
    assert parse_labels(specification) == (tuple(Label(i, "", (i,)) for i in (1, 2, 5, 6, 7)), None)


@pytest.mark.parametrize(
    "specification",
    [
        "WT=1+2+3,ET=3,ignore=4",
        ["WT=1-3", "ET = 3", "Ignore=4"],
        {"background": 0, "WT": [1, 2, 3], "ET": 3, "ignore": 4},
    ],
)
def test_regions_and_ignore_label_parse_from_text_and_mappings(specification):
    assert parse_labels(specification) == (
        (Label("WT", "WT", (1, 2, 3)), Label("ET", "ET", (3,))),
        4,
    )


def test_bare_names_parse_to_labels_without_ids():
    assert parse_labels("liver,Optic Nerve")[0] == (
        Label("liver", "liver"),
        Label("Optic Nerve", "Optic Nerve"),
    )


def test_numeric_label_names_are_preserved():
    teeth = (Label(1, "11", (1,)), Label(2, "12", (2,)))
    assert parse_labels({"1": "11", "2": "12"})[0] == teeth
    assert parse_labels({"background": "0", "11": "1", "12": "2"})[0] == teeth


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("dataset.json", json.dumps({"labels": {"0": "bg", "1": "Rein gauche", "17": "Vésicule"}})),
        ("dataset.json", '\ufeff{"labels": {"background": 0, "Rein gauche": 1, "Vésicule": 17}}'),
        ("labels.json", '{"1": "Rein gauche", "17": "Ve\u0301sicule"}'),
        (
            "snap.label",
            '# IDX -R- -G-\n 0 0 0 0 0 0 0 "Clear Label"\n 1 255 0 0 0.5 1 1 "Rein gauche"\n'
            '17 0 9 0 1 1 1 "Vésicule"\n',
        ),
        (
            "LUT.txt",
            "#No. Name\n0 Unknown 0 0 0 0\n\n1  Rein gauche 70 130 180 0\n17\tVésicule 1 2 3 0",
        ),
        ("dseg.tsv", "index\tname\tcolor\n1\tRein gauche\t#ff0000\n17\tVésicule\tn/a\n"),
        ("plain.csv", "label,name\n1.0,Rein gauche\n17.0,Vésicule"),
        (
            "excel.csv",
            "\ufeffOrganes, v2;\r\n;\r\nNAME;Index\r\nRein gauche ;1\r\n\r\nVésicule;17\r\n",
        ),
    ],
)
def test_label_file_formats_parse_to_equal_labels(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert parse_labels(str(tmp_path / name)) == (EXPECTED_LABELS, None)


@pytest.mark.parametrize(
    ("specification", "message"),
    [
        ("dataset.jsn", "cannot be read"),
        ("0", "background"),
        ("-1", "not a label id"),
        ("1.5", "not a label id"),
        ([1.5], "not a label id"),
        ("9-5", "not a label id"),
        ("liver=", "not a label id"),
        ("1-4000000000", "At most"),
        ("a=1,b=1", "twice"),
        ("all=1+2", "average"),
        ({"both": [0, 1]}, "background"),
    ],
)
def test_invalid_labels_raise_descriptive_errors(specification, message):
    with pytest.raises(FastsegError, match=message):
        parse_labels(specification)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.json", b'{"liver": 1,}', "line 1"),
        ("a.json", b'{"1": "liver", "1": "lung"}', "two values"),
        ("a.json", b'{"name": "Task01"}', "not a label id"),
        ("a.json", b'{"liver": NaN}', "not a label id"),
        ("a.json", b'{"liver": null}', "not a label id"),
        ("a.csv", "index,name\n1,Vésicule".encode("cp1252"), "UTF-8"),
        ("a.csv", b"1,liver\n2,lung", "needs a header"),
        ("a.csv", b"index,name\n1,liver\n,lung", "line 3 has no index for 'lung'"),
        ("a.csv", b'index,name\n1,"liver\n2,lung', "quotes"),
        ("a.csv", b"index,name,Name\n1,a,b", "two columns"),
    ],
)
def test_invalid_label_file_errors_name_file_and_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(FastsegError, match=f"{name}.*{message}"):
        parse_labels(tmp_path / name)


@pytest.mark.parametrize(
    ("specification", "message"),
    [
        ("liver=1 spleen=2", "Separate them with commas"),
        ("WT=1+2\nET=2", "Separate them with commas"),
        ("liver=1,ignore=3+4", "'ignore' must have one id"),
        ({1: "liver", 3: "ignore", 4: "ignore"}, "'ignore' must have one id"),
    ],
)
def test_labels_that_would_lose_an_entry_are_refused(specification, message):
    with pytest.raises(FastsegError, match=message):
        parse_labels(specification)


def test_two_id_columns_must_agree(tmp_path):
    path = tmp_path / "labels.csv"
    path.write_text("index,label_id,name\n5,5,liver\n")
    assert parse_labels(path)[0] == (Label(5, "liver", (5,)),)
    path.write_text("index,label_id,name\n1,5,liver\n")
    with pytest.raises(FastsegError, match="'index' and 'label_id' hold different ids"):
        parse_labels(path)


@pytest.mark.parametrize("labels", [None, "1,20"])
def test_tolerance_ids_may_have_a_decimal_point(labels, tmp_path):
    (tmp_path / "tolerances.csv").write_text("label,tolerance\n1.0,1.5\n20.0,3\n")
    result = apply_tolerances(parse_labels(labels)[0], tmp_path / "tolerances.csv")
    assert {label.key: label.tolerance for label in result} == {1: 1.5, 20: 3}


@pytest.mark.parametrize("labels", [None, "1,2,1002"])
@pytest.mark.parametrize(
    "cell", ["1,002", "1.002", "1 002", "1\u202f002", "1'002", "1,002.00", "1, 2", "1-2"]
)
def test_tolerance_id_with_a_separator_is_refused(labels, cell, tmp_path):
    path = tmp_path / "tolerances.csv"
    path.write_text(f'label,tolerance\n"{cell}",1.5\n', encoding="utf-8")
    with pytest.raises(FastsegError, match="without a thousands separator"):
        apply_tolerances(parse_labels(labels)[0], path)


def test_tolerance_applies_to_a_name_of_separated_digits():
    result = apply_tolerances(parse_labels({"1,002": 1, "5-6": 2})[0], {"1,002": 1.5, "5-6": 3})
    assert [label.tolerance for label in result] == [1.5, 3]
