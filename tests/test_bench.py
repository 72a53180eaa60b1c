"""The benchmarks run, on tiny inputs, and their figures reach the page unchanged."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import fastseg
from bench import cohort, pairs, peers, publish, saving, startup
from bench.saving import Figure, Target
from scripts import check_expected


@pytest.fixture(autouse=True)
def _redirect_results_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTSEG_BENCH_RESULTS", os.fspath(tmp_path / "results"))


def invoke_command(command, *arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


def publish_page(directory):
    assert invoke_command(publish.main, "--docs", directory).exit_code == 0
    return (directory / "benchmarks.md").read_text(encoding="utf-8")


def test_every_benchmark_runs(tmp_path):
    options = ["--smoke", "--peers", "numpy,scipy,reading", "-p", "no:cacheprovider"]
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "bench", *options],
        cwd=Path(__file__).parents[1],
        # pytest-benchmark turns itself off if it sees xdist's variables.
        env={name: value for name, value in os.environ.items() if "XDIST" not in name},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout
    assert "| NumPy and SciPy " in publish_page(tmp_path)
    assert "NumPy and SciPy" in (tmp_path / "speed.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("script", "options", "row"),
    [(cohort, ["--copies", 1, "--peer-rounds", 0], "| Zarr | fastseg"), (startup, [], "500 MB")],
)
def test_benchmark_scripts_publish_their_section(tmp_path, script, options, row):
    assert invoke_command(script.main, "--smoke", "--rounds", 1, *options).exit_code == 0
    assert row in publish_page(tmp_path)


def test_targets_are_judged_by_geometric_mean_and_least_ratio(tmp_path):
    for case, seconds in (("a", 2.0), ("b", 50.0)):
        timings = {
            name: {"first": 9, "median": time, "p95": time, "rounds": 1, "peak_mb": None}
            for name, time in (("fastseg", 1.0), ("peer", seconds), ("slow", 99.0))
        }
        record = {"job": "Job", "case": case, "voxels": None, "timings": timings, "command": ""}
        record["disturbed"] = case == "a"
        saving.save_record(
            "comparisons", case, record | {"targets": [Target(9), Target(9, 3, "peer")]}
        )
    saving.save_section("Script", "text", [Figure("Memory", "1 GB", "2 GB", False)])
    page = publish_page(tmp_path)
    assert "| peer 10.0x (2.00x); slow 99.0x (99.0x) |" in page
    assert "9x mean against the fastest: met; 9x mean, 3x each against peer: **missed** |" in page
    assert "busy during 1 of" in page
    assert "| Memory | 1 GB | 2 GB | **missed** |" in page


@pytest.mark.parametrize(
    "peer",
    [peer for peer in peers.PEERS if peer.module not in ("exacta", "monai")],  # need PyTorch
    ids=lambda peer: peer.name,
)
def test_peer_scores_match_and_perturbed_scores_are_rejected(peer):
    pair = pairs.make_organ_pair("", (20, 30, 33), 4, (2.5, 0.7, 1.0))
    options = {"spacing": pair.spacing, "metrics": peers.METRICS, "convention": peer.convention}
    scores = fastseg.score(pair.reference, pair.prediction, **options)
    expected = peer.score(*pair.compact, len(pair.labels), pair.spacing)
    peers.assert_scores_agree(scores, expected)
    with pytest.raises(AssertionError):
        peers.assert_scores_agree(scores, expected * 1.0001)


@pytest.mark.parametrize(("dice", "status"), [(8 / 11, 0), (0.7273, 1)])
def test_check_expected_fails_on_a_mismatch(tmp_path, dice, status):
    reference, prediction = np.zeros((2, 1, 1, 200), np.uint8)
    reference[..., :100], prediction[..., 20:140] = 1, 1
    paths = (tmp_path / side / "01.nii.gz" for side in ("reference", "prediction"))
    pairs.Pair("", reference, prediction).save(*paths)
    row = {"case": "01", "label": 1, "convention": "itk", "status": "ok", "tp": 80, "dice": dice}
    pd.DataFrame([row | {"hd": ""}]).to_csv(tmp_path / "expected.csv", index=False)
    result = invoke_command(check_expected.main, tmp_path)
    assert result.exit_code == status
    assert f"{3 - status} of 3 values match" in result.output
