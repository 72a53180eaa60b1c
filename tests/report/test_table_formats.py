"""The wide layout, JSON, xlsx and --out."""

import json
import re

import numpy as np
import openpyxl
import pandas as pd
import pytest
from markdown_it import MarkdownIt

import fastseg
from fastseg.errors import FastsegError
from fastseg.report.text.exports import iterate_json, render_workbook
from fastseg.storage.tables import write_results
from tests.helpers import invoke_cli, read_cli_output
from tests.report.markup import NAMES, compile_latex
from tests.report.runs import make_random_results, make_results_from_rows

TEXTS = [
    "=1+1",
    "0001",
    "@a",
    "http://a.b",
    "<r><t>&</t></r>",
    "a\x01_x0041_",
    '100%s "é"',
    "{=A1}",
]


def make_paper_run():
    """`new` is better than `old` on label 1 and worse on label 2, in each of 10 cases."""
    shifts = {"old": (0, 0), "new": (0.1, -0.1)}
    rows = [
        (method, f"c{case}", label, "ok", 0.7 + case / 100 + shift, 2)
        for method, label_shifts in shifts.items()
        for case in range(10)
        for label, shift in enumerate(label_shifts, 1)
    ]
    return fastseg.Run(make_results_from_rows([*rows, ("new", "c0", 9, "spurious", 0, np.inf)]))


def test_wide_layout_has_means_bold_and_significance_marks(tmp_path):
    options = {"layout": "wide", "baseline": "old", "percent": True, "decimals": 1}
    frame = make_paper_run().summary(out=tmp_path / "table.md", **options)
    assert list(frame.columns) == ["method", "metric", "1", "2", "all"]
    assert frame.to_numpy().tolist()[:3] == [
        ["old", "dice", "74.5 ± 3.0", "74.5 ± 3.0", "74.5 ± 3.0"],
        ["new", "dice", "84.5 ± 3.0*", "64.5 ± 3.0†", "74.5 ± 3.0"],
        ["old", "hd95", "2.0 ± 0.0", "2.0 ± 0.0", "2.0 ± 0.0"],
    ]
    html = MarkdownIt().enable("table").render((tmp_path / "table.md").read_text("utf-8"))
    assert re.findall("<strong>(.*?)</strong>", html) == ["74.5 ± 3.0", "84.5 ± 3.0*"]
    make_paper_run().summary(out=tmp_path / "table.xlsx", **options)
    sheet = openpyxl.load_workbook(tmp_path / "table.xlsx")["summary"]
    assert [cell.coordinate for row in sheet["A2:E5"] for cell in row if cell.font.b] == [
        "D2",
        "C3",
    ]


def test_wide_layout_has_one_block_per_subgroup():
    meta = pd.DataFrame({"case": [f"c{case}" for case in range(10)], "site": list("aaaaabbbbb")})
    frame = make_paper_run().summary(layout="wide", metrics="dice", by="site", meta=meta)
    assert frame.query("method == 'old'")[["site", "1"]].to_numpy().tolist() == [
        ["a", "0.720 ± 0.016"],
        ["b", "0.770 ± 0.016"],
    ]


@pytest.mark.parametrize(("label_count", "table_count"), [(2, 2), (15, 2), (40, 6)])
def test_wide_latex_compiles_and_fits_the_page(tmp_path, label_count, table_count):
    results = make_random_results(cases=30, labels=label_count, methods=5)
    names = {1: NAMES[0], 2: NAMES[1], 3: "portal_vein_and_splenic_vein"}
    results.scores["name"] = results.scores.label.map(names).fillna(results.scores["name"])
    fastseg.Run(results).compare(
        "model_2", layout="wide", metrics="dice,hd95", out=tmp_path / "table.tex"
    )
    text = (tmp_path / "table.tex").read_text("utf-8")
    assert not re.search("Overfull|too large", compile_latex(text, tmp_path))
    assert text.count(r"\begin{tabular}") == table_count


def test_json_is_strict_and_exact():
    frame = pd.DataFrame(
        {
            "100%s": TEXTS[3:7],
            "value": [0.1 + 0.2, np.nan, np.inf, -np.inf],
            "count": pd.array([1, None, 3, 4], "Int64"),
            "flag": [True, False] * 2,
        }
    )
    records = json.loads("".join(iterate_json(frame)), parse_constant=pytest.fail)
    assert [list(record.values())[1:] for record in records] == [
        [0.1 + 0.2, 1, True],
        [None, None, False],
        ["Infinity", 3, True],
        ["-Infinity", 4, False],
    ]
    assert [record["100%s"] for record in records] == TEXTS[3:7]
    assert json.loads("".join(iterate_json(frame[:0]))) == []


def test_workbook_keeps_text_as_text(tmp_path):
    frame = pd.DataFrame({"=name": TEXTS, "value": [0.25, np.nan, np.inf, 1] * 2})
    (tmp_path / "table.xlsx").write_bytes(render_workbook({"sheet": frame}))
    sheet = openpyxl.load_workbook(tmp_path / "table.xlsx")["sheet"]
    expected = ["=name", *TEXTS]
    assert {(cell.data_type, cell.hyperlink) for cell in sheet["A"]} == {("s", None)}
    # openpyxl decodes only the escape of an underscore, so decode the control character here.
    assert [cell.value.replace("_x0001_", "\x01") for cell in sheet["A"]] == expected
    assert [cell.value for cell in sheet["B"][1:5]] == [0.25, None, "inf", 1]
    with pytest.raises(FastsegError, match="1,048,576 rows"):
        render_workbook({"sheet": pd.DataFrame(index=range(1 << 20))})


@pytest.mark.parametrize(
    "command",
    [
        "summary",
        "summary --baseline model_0",
        "summary --baseline model_0 --per-case",
        "rank --scheme by-label",
        "check-regression --require dice=0",
    ],
)
def test_json_and_xlsx_equal_csv(tmp_path, command):
    write_results(make_random_results(), tmp_path)
    arguments = [*command.split(), tmp_path]
    for suffix in ("csv", "xlsx", "txt", "tex"):
        assert read_cli_output(*arguments, "--out", tmp_path / "tables" / f"table.{suffix}") == ""
    expected = pd.read_csv(tmp_path / "tables" / "table.csv").select_dtypes("number")
    expected = expected.drop(columns=["note", "baseline"], errors="ignore")  # blank text
    for actual in (
        pd.DataFrame(json.loads(read_cli_output(*arguments, "--format", "json"))),
        pd.read_excel(tmp_path / "tables" / "table.xlsx"),
    ):
        actual = actual[expected.columns]
        np.testing.assert_allclose(actual.to_numpy(float), expected.to_numpy(float))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--format xlsx", "requires --out"),
        ("--out table.doc", "also give --format"),
        ("--out scores.csv", "would overwrite a file of a run directory"),
        ("--out meta.csv --meta meta.csv", "would overwrite the metadata table"),
        ("--format csv --percent", "require --layout wide"),
        ("--decimals -1", "from 0 to 15"),
        ("--per-case", "requires --baseline"),
        ("--layout wide --compact", "Choose one"),
    ],
)
def test_invalid_output_options_are_refused(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_results(make_random_results(), tmp_path)
    (tmp_path / "meta.csv").write_text("case\n0000\n")
    result = invoke_cli("summary", ".", *arguments.split(), exit_code=2)
    assert message in result.stderr
