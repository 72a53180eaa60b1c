"""Tasks that a reader of the report performs in a browser."""

import base64
import io
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import fastseg
from fastseg.report.html.page import write_report
from fastseg.report.html.verdict import describe_comparison
from tests.helpers import save_nifti
from tests.report.browser import get_column_texts
from tests.report.runs import compare_methods, make_random_results, make_results_from_rows

AFFINE = np.diag([5, 5, 5, 1])
PHONE = {"width": 390, "height": 800}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """`old` is poor on c0 to c5. `new` is good, but misses a tumor in c6 and has a stray in c7."""
    directory = tmp_path_factory.mktemp("cohort")
    for index in range(16):
        reference = np.zeros((20, 12, 300), np.uint8)
        reference[1:9, 1:11, 2:12], reference[12:14, 2:4, 4] = 1, 2
        old, new = reference.copy(), reference.copy()
        old[1 : 2 + (index < 6) * 4, :, 2:9] = 0
        if index == 6:
            new[new == 2] = 0
        new[4, 4, 291] = index == 7
        if index < 6:
            old[old == 2], old[17, 9, 9] = 0, 2
        for name, array in {"gt": reference, "old": old, "new": new}.items():
            save_nifti(directory / name / f"c{index}.nii.gz", array, AFFINE)
    return fastseg.score_cohort(
        directory / "gt",
        [directory / "old", directory / "new"],
        out=directory / "run",
        labels={1: "liver", 2: "tumor"},
        metrics="dice,hd,lesion_f1",
    )


@pytest.fixture(scope="module")
def report_path(run):
    (figures := run.directory.parent / "figures").mkdir()
    (figures / ".fastseg-figures").write_text("c9_liver_new.png")
    for name in ("worst-9.png", "c9_liver_new.png", "mine.png"):
        (figures / name).touch()
    return run.report(baseline="old", worst=1, figures=figures)


@pytest.fixture
def page(open_page, report_path):
    return open_page(report_path)


def get_rows(page, table):
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return page.locator(table).first.locator("tbody tr").evaluate_all(script)


def test_lesions_are_counted_by_method_label_and_volume(page):
    text = page.inner_text("#lesions")
    assert "new: 31 matched, 1 missed, 1 false" in text
    assert "old: 26 matched, 6 missed, 6 false" in text
    assert "26-connected" in text
    assert "7 missed lesions" in page.inner_text(".counts")
    assert ["tumor", "old", "10", "6", "6", "62%", "62%"] in get_rows(page, "#lesions table")
    by_volume = get_rows(page, "#lesions table >> nth=1")
    assert ["0.1 to 1 mL", "new", "15", "1", "1", "94%", "94%"] in by_volume
    assert len(get_rows(page, "#lesions table >> nth=2")) == 71


def test_largest_distance_is_projected_and_linked(page):
    page.fill("#search", "c7 new liver")
    page.click("#case-table a")
    article = page.locator("article:target")
    assert "HD (mm) 1400.00" in article.inner_text()
    assert "prediction lies 1400.00 mm from the reference" in article.inner_text()
    assert article.locator("img[alt^=Projection]").is_visible()


def test_verdict_is_on_the_first_screen_with_the_means_of_the_tables(page, run):
    row = run.compare("old", metrics="dice").iloc[-1]
    assert page.locator("#verdict").bounding_box()["y"] < 300
    assert page.inner_text("#verdict p >> nth=0") == (
        f"new is better than old: its mean Dice is {row.difference:.3f} higher (95% CI"
        f" {row.ci_low:.3f} to {row.ci_high:.3f}), at {row['mean']:.3f} against"
        f" {row.baseline_mean:.3f}, and the difference is significant (p = {row.p_holm:.3f})."
    )
    means = [f"{row['mean']:.3f}", f"{row.baseline_mean:.3f}"]
    assert [cells[2][:5] for cells in get_rows(page, ".headline")] == means
    assert get_rows(page, "h3:text('Tests over all labels') + div")[0][3:5] == means


def test_verdict_names_the_baseline_if_it_wins_and_states_no_significance():
    rows = [("old", f"c{i}", 1, "ok", 2.0) for i in range(5)]
    rows += [("new", f"c{i}", 1, "ok", 3.0) for i in range(5)]
    overall = compare_methods(make_results_from_rows(rows, ["hd"]), "old").tail(1)
    assert describe_comparison(overall, ["hd"]) == [
        "old scores better than new: its mean HD is 1.00 mm lower (95% CI 1.00 to 1.00), at 2.00"
        " against 3.00, but the difference is not significant (p = 0.062)."
    ]


def test_largest_regression_is_listed_and_pictured_with_both_methods(page):
    rows = get_rows(page, "#regressions table")
    assert rows == [["c6", "tumor", "new", "missed", "1.000", "0.000", "-1.000"]]
    page.click("#regressions td a")
    assert page.locator("article:target .method").all_text_contents() == ["old", "new"]
    url = page.get_attribute("article:target img", "src")
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))), int)
    is_blue = pixels[..., 2] - pixels[..., 0] > 100
    upper, lower = (half.sum() for half in np.array_split(is_blue, 2))
    assert lower > 1.5 * upper > 0  # only `new`, in the lower row, fills the tumor as missed


def test_phone_layout_has_legible_figures_and_pinned_columns(open_page, report_path):
    page = open_page(report_path, viewport=PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    for figure in page.locator("figure:visible").all():
        image, link = figure.locator("img"), figure.locator("a.save")
        box = image.bounding_box()
        assert link.bounding_box()["y"] >= box["y"] + box["height"]
        # Text has 9.5 pt in charts, at 96 pixels per inch, and 7 pt in pictures, at 300.
        font_pixels = 7 / 72 * 300 if figure.get_attribute("class") == "picture" else 9.5 / 72 * 96
        assert font_pixels * box["width"] / image.evaluate("image => image.naturalWidth") > 10
    page.select_option("#label", label="Every label")
    cells = page.locator("#case-table tbody tr").first.locator("td")
    before = [cell.bounding_box()["x"] for cell in cells.all()]
    widths = [cell.bounding_box()["width"] for cell in cells.all()]
    assert np.diff(before) == pytest.approx(widths[:-1], abs=1)  # no column covers another
    page.locator("#cases .scroll").evaluate("container => container.scrollLeft = 999")
    after = [cell.bounding_box()["x"] for cell in cells.all()]
    assert after[:2] == pytest.approx(before[:2], abs=1)
    assert after[-1] < before[-1] - 50


def test_print_includes_folded_sections_all_columns_and_the_filter(open_page, tmp_path):
    results = make_random_results(cases=120, labels=2)
    extra_metrics = [f"nsd@{tolerance}" for tolerance in range(3, 9)]
    scores = results.scores.assign(**dict.fromkeys(extra_metrics, 0.777))
    page = open_page(write_report(replace(results, scores=scores), tmp_path / "r.html", worst=0))
    page.fill("#search", "model_1")
    page.set_viewport_size({"width": 703, "height": 1000})  # A4 without the margins
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.locator("details:not([open])").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 703
    headings = page.locator("#cases th:visible:not(.text)").all_text_contents()
    assert (len(headings), headings[-1]) == (12, "NSD at 8 mm")
    assert "matching “model_1”. 120 of 120 rows" in page.inner_text("#cases")
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    assert page.locator(".print-copy").count() == 0
    if shutil.which("pdftotext"):
        page.pdf(path=tmp_path / "r.pdf", format="A4")
        text = subprocess.check_output(["pdftotext", "-layout", tmp_path / "r.pdf", "-"], text=True)
        assert "NSD at 8 mm, against model_0" in text
        sheets = [sheet for sheet in text.split("\f") if re.search(r"\d{4} +all +model_1", sheet)]
        assert len(sheets) > 2
        assert all(re.search("case +label +method", sheet) for sheet in sheets)


def test_filter_and_rows_agree_after_back(page):
    page.fill("#search", "c1")
    page.select_option("#label", label="tumor")
    expected_rows = get_rows(page, "#case-table")
    page.goto("about:blank")
    page.go_back()
    assert page.input_value("#search") == "c1"
    page.wait_for_selector("#count:text('14 of 14 rows')")
    assert get_rows(page, "#case-table") == expected_rows


@pytest.mark.parametrize("query", ["Tumor", "tum"])
def test_search_finds_a_label_and_the_first_click_sorts_the_worst_first(page, query):
    page.fill("#search", query)
    assert get_column_texts(page, "#case-table", 2) == ["tumor"] * 32
    for heading, column, expected in [("HD", 6, "1504.53†"), ("Dice", 5, "0.000")]:
        page.click(f"#case-table th:has-text('{heading}')")
        assert get_column_texts(page, "#case-table", column)[0] == expected


def test_substituted_distances_are_marked(page):
    assert "HD (mm) 1504.53†" in page.inner_text("#regression-1")
    assert not re.search(r"\binf\b", page.inner_text("main"))
    marked = [row[:2] for row in get_rows(page, "#labels table") if "†" in row[4]]
    assert marked == [["tumor", "new"], ["all", "new"]]
    assert "† A substituted distance" in page.inner_text("#cases")


def test_saved_figures_are_named_at_300_dpi_and_replace_stale_ones(page, run):
    with page.expect_download() as download:
        page.click("#worst a.save >> nth=0")
    assert download.value.suggested_filename == "c6_tumor_new.png"
    figures = run.directory.parent / "figures"
    for path in (download.value.path(), figures / "c6_tumor_new.png", figures / "labels-1.png"):
        with Image.open(path) as image:
            assert image.info["dpi"] == pytest.approx((300, 300), abs=0.1)
    old_names = {"worst-9.png", "c9_liver_new.png", "mine.png"}
    assert old_names & {path.name for path in figures.iterdir()} == {"mine.png"}
    assert "the Hausdorff distance (HD)" in page.inner_text("#paragraph")


def test_sizes_sort_naturally_and_totals_stay_last(page):
    page.click("#size th:has-text('size')")
    assert get_column_texts(page, "#size", 1) == ["under 1 mL"] * 2 + ["100+ mL"] * 2
    for _ in range(2):
        page.click("#labels table >> nth=0 >> th:has-text('Dice')")
        assert [row[0] for row in get_rows(page, "#labels table")][-2:] == ["all", "all"]


@pytest.mark.parametrize(("scheme", "is_dark"), [("light", False), ("dark", True)])
def test_page_and_charts_follow_the_preferred_theme(open_page, report_path, scheme, is_dark):
    page = open_page(report_path, color_scheme=scheme)
    for selector in ("header", "#size img"):
        screenshot = Image.open(io.BytesIO(page.locator(selector).screenshot()))
        assert (np.median(screenshot.convert("L")) < 50) == is_dark


def test_rank_distribution_is_plotted(page):
    url = page.get_attribute("img[alt$=rank]", "src")
    svg = base64.b64decode(url.partition(",")[2]).decode()
    assert {"old", "new", "Rank", "1", "2"} <= set(re.findall(r">([^<]+)</text>", svg))
