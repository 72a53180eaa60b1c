import base64
import io
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import fastseg
from fastseg.report.html import listings
from fastseg.report.html.page import write_report
from fastseg.settings.builder import make_settings
from fastseg.stats.rows import read_rows
from fastseg.storage.schema import settings_to_json
from tests.helpers import invoke_cli, make_cube, save_nifti
from tests.report.browser import get_column_texts
from tests.report.runs import make_random_results, make_results_from_rows

AFFINE = np.diag([1, 1, 2, 1])
MARKUP = "<img src=x onerror=alert(1)>&amp;"
LABEL = r"</script><b>$\frac{肝"


def make_run(cohort_directory):
    """Six cases and two methods; `theirs` lacks one file and takes a part of label 1 for 2."""
    for index, case in enumerate([MARKUP, "0001", "NA", "c2", "c10", "=1+1"]):
        reference = np.zeros((32, 24, 12), np.uint8)
        reference[2:14, 4:16, 2:9], reference[20:28, 4:16, 2:9] = 1, 2
        shifted = np.roll(reference, 6 - index, axis=1)
        confused = np.where(np.arange(32)[:, None, None] < 9, shifted.clip(0, 1) * 2, shifted)
        scan = np.random.default_rng(index).integers(0, 900, reference.shape, np.int16)
        for side, array in {"gt": reference, "ours": shifted, "theirs": confused}.items():
            save_nifti(cohort_directory / side / f"{case}.nii.gz", array, AFFINE)
        save_nifti(cohort_directory / "scans" / f"{case}_0000.nii.gz", scan, AFFINE)
    (cohort_directory / "theirs" / "c2.nii.gz").unlink()
    methods = [cohort_directory / "ours", cohort_directory / "theirs"]
    labels = {1: LABEL, 2: "spleen"}
    with pytest.warns(UserWarning, match="Missing or invalid predictions"):
        return fastseg.score_cohort(
            cohort_directory / "gt",
            methods,
            out=cohort_directory / "run",
            labels=labels,
            metrics="dice,hd95",
        )


@pytest.fixture(scope="module")
def cohort_directory(tmp_path_factory):
    cohort_directory = tmp_path_factory.mktemp("cohort")
    make_run(cohort_directory)
    (cohort_directory / "cases.csv").write_text("case,site\n0001,<i>A\nNA,B\n")
    meta = cohort_directory / "cases.csv"
    result = invoke_cli("report", cohort_directory / "run", "--by", "site", "--meta", meta)
    assert result.stdout.strip() == str(cohort_directory / "run" / "report.html")
    return cohort_directory


@pytest.fixture
def page(open_page, cohort_directory):
    return open_page(cohort_directory / "run" / "report.html")


def test_page_escapes_user_text_and_loads_every_image(page):
    assert MARKUP in get_column_texts(page, "#case-table", 1)
    assert MARKUP in page.inner_text("#worst")
    assert LABEL in get_column_texts(page, "#labels table", 1)
    assert "<i>A" in get_column_texts(page, "#subgroups", 1)
    assert page.locator("img[src=x], main i, td b").count() == 0
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) >= 10
    assert min(widths) > 0


def test_failures_are_listed_at_the_top_of_the_page(page):
    assert page.locator("section").nth(1).get_attribute("id") == "failures"
    assert "1 missing prediction" in page.inner_text(".counts")
    assert get_column_texts(page, "#failures", 1)[0] == "c2"
    assert "Missing or invalid predictions (n = 1)" in page.inner_text("#paragraph")


def test_case_table_sorts_and_filters(page, cohort_directory):
    scores = fastseg.open_run(cohort_directory / "run").scores
    dice = sorted(scores.groupby(["method", "case"]).dice.mean())
    assert list(map(float, get_column_texts(page, "#case-table", 5))) == pytest.approx(
        dice, abs=6e-4
    )
    for reverse in (True, False):
        page.click("#case-table th:has-text('HD95')")
        distances = [float(text.rstrip("†")) for text in get_column_texts(page, "#case-table", 6)]
        assert distances == sorted(distances, reverse=reverse)
    page.click("#case-table th:has-text('case')")
    page.fill("#search", "OURS")
    page.select_option("#label", label="spleen")
    assert [case for case in get_column_texts(page, "#case-table", 1) if case[0] == "c"] == [
        "c2",
        "c10",
    ]
    assert get_column_texts(page, "#case-table", 2) == ["spleen"] * 6


def test_other_tables_sort_numerically(page):
    assert get_column_texts(page, ".headline", 1) == ["ours", "theirs"]
    page.click(".headline th:has-text('Dice') >> nth=0")
    assert get_column_texts(page, ".headline", 1) == ["theirs", "ours"]
    page.dblclick(".headline th:has-text('HD95')")
    assert get_column_texts(page, ".headline", 1) == ["ours", "theirs"]


def test_a_figure_can_be_saved(page):
    with page.expect_download() as download:
        page.click("#labels a.save >> nth=0")
    assert download.value.suggested_filename == "labels-1.svg"
    assert "spleen" in download.value.path().read_text(encoding="utf-8")


def extract_png_images(path):
    encoded_images = re.findall(
        r'src="data:image/png;base64,([^"]*)', path.read_text(encoding="utf-8")
    )
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(text)))) for text in encoded_images]


def test_images_option_embeds_scans_and_figures_option_saves_files(cohort_directory, tmp_path):
    run = fastseg.open_run(cohort_directory / "run")
    options = {"images": cohort_directory / "scans", "figures": tmp_path, "worst": 1}
    over_scan = extract_png_images(run.report(tmp_path / "r.html", **options))[0]
    plain = extract_png_images(cohort_directory / "run" / "report.html")[0]

    def compute_gray_fraction(pixels):
        return ((np.ptp(pixels[..., :3], axis=-1) == 0) & (pixels[..., 0] > 20)).mean()

    assert compute_gray_fraction(plain) < 0.03 < 0.3 < compute_gray_fraction(over_scan)
    for name in ("labels-1", "size-and-distance", "differences-1", "confusions_theirs"):
        assert (tmp_path / f"{name}.pdf").read_bytes().startswith(b"%PDF")


def test_changed_moved_and_corrupt_inputs_are_reported(tmp_path):
    run = make_run(tmp_path)
    shutil.copy(tmp_path / "gt" / "0001.nii.gz", tmp_path / "ours" / f"{MARKUP}.nii.gz")
    (tmp_path / "gt" / "0001.nii.gz").unlink()
    (tmp_path / "scans" / "NA_0000.nii.gz").write_text("not a scan")
    path = run.report(methods="ours", worst=3, images=tmp_path / "scans")
    text = path.read_text(encoding="utf-8")
    assert all(note in text for note in ("have changed", "does not exist", "without the scan"))
    assert text.count('alt="Reference and prediction') == 1


def test_confusions_are_fractions_of_reference_voxels(cohort_directory):
    results = fastseg.open_run(cohort_directory / "run").results
    assert listings.compute_confusion_fractions(results, read_rows(results), 0) is None
    fractions = listings.compute_confusion_fractions(results, read_rows(results), 1)
    retained = np.mean([12 - shift for shift in (6, 5, 4, 2, 1)]) / 12
    assert fractions.loc[LABEL].to_dict() == pytest.approx(
        {"spleen": 7 / 12 * retained, "background": 1 - retained}
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": "."}, "no scan"),
        ({"baseline": "x"}, "no method 'x'"),
        ({"worst_by": "mcc"}, "no metric"),
        ({"path": "scores.csv"}, "end in .html"),
    ],
)
def test_report_rejects_invalid_options(cohort_directory, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    save_nifti(tmp_path / "a.nii.gz", np.zeros((2, 2, 2), np.uint8), AFFINE)
    save_nifti(tmp_path / "b.nii.gz", np.zeros((2, 2, 2), np.uint8), AFFINE)
    with pytest.raises(fastseg.FastsegError, match=message):
        fastseg.open_run(cohort_directory / "run").report(**options)


def test_all_methods_are_ranked_and_a_subset_is_plotted(tmp_path):
    results = make_random_results(cases=6, labels=2, methods=7)
    results = replace(results, scores=results.scores.drop(columns=["iou", "hd", "assd", "nsd@2"]))
    path = write_report(results, tmp_path / "r.html", worst=0, baseline="model_6")
    text = path.read_text(encoding="utf-8")
    assert re.search(r"show model_\d, model_\d, model_\d and model_6\.", text)
    assert "Every method on every label" in text


def test_truncated_case_table_keeps_the_worst_rows(monkeypatch):
    monkeypatch.setattr(listings, "_MAX_CELLS", 50)
    results = make_random_results(cases=20, methods=1)
    data = listings.build_case_data(read_rows(results), "dice")
    worst = results.scores.groupby("case").dice.mean().nsmallest(5).index
    assert [data["cases"][case] for case in data["columns"][1]] == list(worst)
    assert not data["is_complete"]


def test_truncated_case_table_keeps_the_worst_rows_of_each_label(monkeypatch):
    monkeypatch.setattr(listings, "_MAX_CELLS", 260)
    results = make_random_results(cases=20, methods=1)
    data = listings.build_case_data(read_rows(results), "dice")
    cells = zip(*data["columns"][1:3], strict=True)
    worst = results.scores.sort_values("dice").groupby("label").head(2)
    assert {(data["cases"][case], label + 1) for case, label in cells if label >= 0} == set(
        zip(worst["case"], worst["label"], strict=True)
    )


@pytest.mark.parametrize("metric", ["dice", "hd95", "rvd"])
@pytest.mark.parametrize("retained", [0, 2])
def test_report_is_written_for_a_run_without_scores(tmp_path, metric, retained):
    results = make_results_from_rows(
        [(method, "a", 1, "absent", np.nan) for method in "mn"], [metric]
    )
    path = write_report(replace(results, scores=results.scores[:retained]), tmp_path / "r.html")
    assert "2 methods" in path.read_text(encoding="utf-8")


def test_methods_paragraph_states_protocol_rules(tmp_path):
    settings = settings_to_json(make_settings(protocol="brats2023-met"))
    results = make_results_from_rows(
        [("m", "a", "WT", "ok", 1)], ["lesion_hd95"], settings=settings
    )
    text = write_report(results, tmp_path / "r.html", worst=0).read_text(encoding="utf-8")
    expected_texts = [
        "brats2023-met",
        "TC (1, 3)",
        "1 dilation",
        "2 mm³",
        "374 mm",
        "as perfect",
        "corners",
    ]
    assert [expected_text for expected_text in expected_texts if expected_text not in text] == []


@pytest.mark.parametrize(("empty_reference", "false_count"), [("score", 1), ("skip", 0)])
def test_lesion_totals_follow_the_averaging_rules(tmp_path, empty_reference, false_count):
    references = {"a": make_cube(), "b": make_cube(value=0)}
    predictions = {"a": make_cube() + make_cube(2, 12, value=9), "b": make_cube()}
    options = {"metrics": "lesion_fp", "empty_reference": empty_reference}
    run = fastseg.score_cohort(references, {"ours": predictions}, **options)
    words = re.sub("<[^>]+>", " ", run.report(tmp_path / "a.html", worst=0).read_text()).split()
    assert f"all 1 0 {false_count} 100%" in " ".join(words)
