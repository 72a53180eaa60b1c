"""The docs' examples: every `python` block, and every `$ fastseg` line of a `console` block."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import nibabel
import numpy as np
import pytest

from fastseg.metrics.table import METRICS
from tests.brute import make_blobs
from tests.dicom_files import Scan, make_box, write_export, write_series, write_structure_set

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def find_examples(page):
    return re.findall(r"^```(python|console)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.fixture
def cohort(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cases = [f"case_{number:02}" for number in range(6)]
    for shift, directory in enumerate(["gt", "ours", "baseline"]):
        Path(directory).mkdir()
        for seed, case in enumerate(cases):
            volume = np.roll(make_blobs(seed, (40, 36, 20), smooth=4), shift, axis=0)
            image = nibabel.Nifti1Image(volume, np.diag([0.8, 0.8, 2.5, 1]))
            image.to_filename(f"{directory}/{case}.nii.gz")
    labels = {"background": 0, "liver": 1, "spleen": 2, "tumour": 3}
    Path("dataset.json").write_text(json.dumps({"labels": labels}))
    rows = [f"{case},{'AB'[i % 2]},p{min(i, 4)}\n" for i, case in enumerate(cases)]
    Path("cases.csv").write_text("".join(["case,scanner,patient\n", *rows]))


def write_dicom_exports():
    scan = Scan()
    parotid, cord = make_box((2, 10), (2, 8), [1, 2]), make_box((12, 15), (9, 12), range(8))
    for case in "p01", "p02":
        write_export(f"clinic/{case}", scan, {"Parotid_L": parotid, "SpinalCord": cord})
        write_series(f"ct/{case}", scan)
        structures = {"Lt Parotid": parotid, "Cord": cord[1:]}
        write_structure_set(f"vendor/{case}/RS.auto.dcm", scan, structures)
    Path("names.csv").write_text("name,alias\nParotid_L,Lt Parotid\nSpinalCord,Cord\n")


def write_folds():
    for method, source in {"3d_fullres": "ours", "3d_lowres": "baseline"}.items():
        for index, path in enumerate(sorted(Path(source).iterdir())):
            directory = Path(
                f"results/nnUNetTrainer__nnUNetPlans__{method}/fold_{index % 5}/validation"
            )
            directory.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, directory)


def write_submissions():
    for team, source in {"alpha": "ours", "beta": "baseline"}.items():
        shutil.make_archive(f"teams/{team}", "zip", source)
    guide = (ROOT / "docs/guides/challenge.md").read_text("utf-8")
    Path("rules.toml").write_text(re.search("```toml(.*?)```", guide, re.S)[1])


INPUT_WRITERS = {
    "radiotherapy.md": write_dicom_exports,
    "cross-validation.md": write_folds,
    "challenge.md": write_submissions,
}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_examples(page)], ids=lambda p: p.name
)
@mock.patch.dict(METRICS)  # an example registers a metric
def test_documented_examples_run_without_error(page, cohort):
    if page.name in INPUT_WRITERS:
        INPUT_WRITERS[page.name]()
    if re.search("^(from monai|import torch)", page.read_text("utf-8"), re.M):
        pytest.importorskip("monai")
    namespace = {"__name__": "__main__"}
    for language, text in find_examples(page):
        if language == "python":
            exec(compile(text, page.name, "exec"), namespace)
            continue
        for line in re.findall(r"^\$ (fastseg .*)", text, re.M):
            command = [sys.executable, "-m", *shlex.split(line, comments=True)]
            process = subprocess.run(command, capture_output=True, text=True)
            assert process.returncode == 0, f"{line}\n{process.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_metric_is_documented():
    text = (ROOT / "docs" / "metrics.md").read_text("utf-8").replace("`hdP`", "`hd@P`")
    assert [name for name in METRICS if not re.search(rf"`{name}[A-Z]*`", text)] == []
