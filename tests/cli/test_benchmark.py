import json

import numpy as np
import pytest
from click.testing import CliRunner

import fastseg
from fastseg.cli import main
from fastseg.metrics.baseline import score_label_maps
from tests import brute
from tests.dicom_files import Scan, make_box, write_series, write_structure_set
from tests.helpers import make_cube, save_nifti


@pytest.mark.parametrize("convention", brute.CONVENTIONS)
@pytest.mark.parametrize("shape", [(10, 14, 18), (20, 30)])
def test_baseline_matches_brute_force(shape, convention):
    a, b = (brute.make_blobs(seed, shape, 2) for seed in range(2))
    spacing = (2, 0.7, 1.1)[-len(shape) :]
    scores = score_label_maps(a, b, 2, spacing, convention)
    for label, row in enumerate(scores, 1):
        expected = brute.compute_surface_scores(a == label, b == label, spacing, convention)
        assert row[1:3].tolist() == pytest.approx([expected[1], expected[4]])


@pytest.fixture
def zarr_cohort(tmp_path):
    for shift, side in enumerate(["gt", "ours"]):
        for case in range(3):
            volume = np.roll(brute.make_blobs(case, (10, 20, 24)), shift, axis=1)
            fastseg.convert(volume, tmp_path / side / f"{case}.zarr", spacing=(2, 1, 1))
    return [str(tmp_path / "gt"), str(tmp_path / "ours")]


@pytest.mark.parametrize("labels", [[], ["--labels", "whole=1+2+3,core=2+3,other=1"]])
def test_benchmark_samples_cases_and_verifies_values(zarr_cohort, labels):
    arguments = ["benchmark", *zarr_cohort, "--cases", "2", "--repeats", "1", *labels]
    result = json.loads(CliRunner().invoke(main, [*arguments, "--format", "json"]).stdout)
    assert (result["values_agree"], result["pair_count"], len(result["metrics"])) == (True, 2, 4)
    assert len(CliRunner().invoke(main, arguments).stdout.splitlines()) == 6


def test_benchmark_exits_with_1_when_values_differ(zarr_cohort, monkeypatch):
    monkeypatch.setattr(
        "fastseg.api.benchmarking.score_label_maps", lambda *args: 1.01 * score_label_maps(*args)
    )
    result = CliRunner().invoke(main, ["benchmark", *zarr_cohort, "--repeats", "1"])
    assert (result.exit_code, "DIFFER" in result.stdout) == (1, True)


def test_benchmark_scores_structure_sets_on_the_grid_of_images(tmp_path):
    scan, box = Scan(), make_box((2, 10), (2, 8), [1, 2, 3])
    write_series(tmp_path / "ct/a", scan)
    for side, contours in {"gt": box, "ours": box[1:]}.items():
        write_structure_set(tmp_path / side / "a/RS.dcm", scan, {"Parotid": contours})
    result = fastseg.benchmark(tmp_path / "gt", tmp_path / "ours", images=tmp_path / "ct")
    assert (result["values_agree"], result["pair_count"]) == (True, 1)


def test_a_detection_map_is_read_as_its_protocol_reads_it(tmp_path):
    save_nifti(tmp_path / "gt/a.nii", make_cube())
    save_nifti(tmp_path / "maps/a.nii", make_cube(offset=3) * np.float32(0.7))
    result = fastseg.benchmark(tmp_path / "gt", tmp_path / "maps", repeats=1, protocol="picai")
    assert (result["pair_count"], result["values_agree"]) == (1, True)


def test_help_omits_the_refused_metrics_option():
    assert "--metrics" not in CliRunner().invoke(main, ["benchmark", "--help"]).stdout
    assert "--metrics" in CliRunner().invoke(main, ["score", "--help"]).stdout
    result = CliRunner().invoke(main, ["benchmark", "gt", "ours", "--metrics", "dice"])
    assert (result.exit_code, "takes no --metrics" in result.stderr) == (2, True)
