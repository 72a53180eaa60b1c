import csv
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastseg.errors import FastsegError
from fastseg.storage.tables import read_results, write_results, write_table
from tests.report.runs import make_random_results, make_results_from_rows

SPECIAL_TEXTS = [
    "0001",
    "NA",
    "nan",
    "1e5",
    "=1+1",
    "+a",
    "-1",
    "@x",
    "'=x",
    "''=x",
    "'a",
    " =x",
    "\t=x",
]
SPECIAL_TEXTS += ["a\rb", "a\r\nb", 'a"b', "a,b", "a;=b", " a ", "é漢", "True", "#", "caf\udce9"]


def make_results(texts):
    rows = [
        {"method": text, "case": text, "label": text, "name": text, "status": "ok", "dice": 0.5}
        for text in texts
    ]
    results = make_results_from_rows(rows, ["dice"])
    results.record["format_version"] = 2  # reading version 1 renames similar labels
    return results


def assert_round_trip(results, directory):
    write_results(results, directory)
    restored = read_results(directory)
    for name in ("scores", "cases", "problems"):
        pd.testing.assert_frame_equal(
            getattr(restored, name), getattr(results, name), check_exact=True
        )
    assert restored.record == results.record


def test_numbers_round_trip_exactly(tmp_path):
    results = make_random_results(cases=100)
    results.scores.loc[:4, "hd"] = [np.nan, np.inf, 5e-324, 0.1 + 0.2, 1e22]
    assert_round_trip(results, tmp_path)
    assert not (tmp_path / "lesions.csv").exists()


@pytest.mark.parametrize("texts", [SPECIAL_TEXTS, ["1", "2"], ["NA"]])
def test_special_text_round_trips(tmp_path, texts):
    assert_round_trip(make_results(texts), tmp_path)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.text("'=-+@ \t\r\n\",;a1", min_size=1, max_size=4), min_size=1, unique=True))
def test_arbitrary_text_round_trips(tmp_path_factory, texts):
    assert_round_trip(make_results(texts), tmp_path_factory.mktemp("run"))


def test_formulas_are_escaped_and_numbers_are_not(tmp_path):
    write_table(pd.DataFrame({"=text": SPECIAL_TEXTS, "number": -1.5}), tmp_path / "t.csv")
    with open(tmp_path / "t.csv", newline="", encoding="utf-8", errors="replace") as file:
        texts, numbers = zip(*csv.reader(file), strict=True)
    assert len(texts) == len(SPECIAL_TEXTS) + 1
    assert not any(text.strip().startswith(tuple("=+-@")) for text in texts)
    assert set(numbers[1:]) == {"-1.5"}


def test_failed_write_preserves_existing_file(tmp_path, monkeypatch):
    write_table(pd.DataFrame({"a": [1]}), tmp_path / "t.csv")

    def raise_disk_full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="space"):
        write_table(pd.DataFrame({"a": [2]}), tmp_path / "t.csv")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["a\n1\n"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("run.json", json.dumps({"format_version": 99}), "version 99.*Upgrade"),
        ("run.json", "[]", "not the record"),
        ("run.json", None, "no run.json"),
        ("scores.csv", "method;case\n", "scores.csv cannot be read"),
        ("cases.csv", None, "cases.csv cannot be read"),
    ],
)
def test_unreadable_run_directory_reports_cause(tmp_path, name, text, message):
    write_results(make_random_results(), tmp_path)
    (tmp_path / name).unlink()
    if text:
        (tmp_path / name).write_text(text)
    with pytest.raises(FastsegError, match=message):
        read_results(tmp_path)
