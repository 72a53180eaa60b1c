"""A run directory loses no result without overwrite, and never serves a damaged one."""

import os
import shutil
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fastseg
from bench.workloads import save_nifti
from fastseg.errors import FastsegError
from fastseg.storage.journal import JOURNAL

pytestmark = pytest.mark.filterwarnings("ignore:.*Rows in Run.problems")


def write_mask(path, length):
    save_nifti(Path(path), (np.arange(8) < length).astype(np.uint8).repeat(4).reshape(8, 2, 2))


@pytest.fixture(autouse=True)
def cohort(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for side, length in {"gt": 6, "v1": 2, "v2": 4}.items():
        for case in "ab":
            write_mask(f"{side}/{case}.nii.gz", length)


def score(predictions, reference="gt", **options):
    options = {"out": "run", "metrics": "dice", "workers": 1} | options
    return fastseg.score_cohort(reference, predictions, **options)


def get_dice(run):
    return run.scores.groupby("method")["dice"].agg(list).to_dict()


def test_stored_method_is_retained_after_its_files_are_deleted():
    Path("v1/b.nii.gz").write_bytes(b"not a volume")
    expected = score(["v1", "v2"], out=None)
    score("v1")
    shutil.rmtree("v1")
    for _ in range(2):
        score("v2")
        for name in ("scores", "cases", "problems", "confusion"):
            table = getattr(fastseg.open_run("run"), name)
            pd.testing.assert_frame_equal(table, getattr(expected, name))
    assert get_dice(score("v2", overwrite=True)) == {"v2": [0.8, 0.8]}


def test_stored_method_is_not_reread_from_replaced_files():
    score({"old": "v1"})
    shutil.copytree("v2", "v1", dirs_exist_ok=True)
    assert get_dice(score({"new": "v1"})) == {"old": [0.5, 0.5], "new": [0.8, 0.8]}


def test_all_methods_are_scored_against_the_same_references():
    score("v1")
    write_mask("gt/a.nii.gz", 2)
    write_mask("gt/c.nii.gz", 4)
    write_mask("v2/c.nii.gz", 4)
    run = score("v2")
    assert get_dice(run) == {"v1": [1, 0.5, 0], "v2": [2 / 3, 0.8, 1]}
    assert run.problems[["method", "case"]].to_numpy().tolist() == [["v1", "c"]]
    pd.testing.assert_frame_equal(score("v2").problems, run.problems)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: (shutil.rmtree("v1"), write_mask("gt/a.nii.gz", 3)), "out of date"),
        (lambda: os.remove("gt/b.nii.gz"), "cases that these references lack"),
    ],
)
def test_command_that_would_discard_results_is_rejected(change, message):
    score("v1")
    change()
    with pytest.raises(FastsegError, match=f"{message}.*overwrite"):
        score("v2")
    assert get_dice(fastseg.open_run("run")) == {"v1": [0.5, 0.5]}


def test_directory_with_same_name_does_not_replace_stored_method():
    shutil.copytree("v2", "other/v1")
    score("v1")
    with pytest.raises(FastsegError, match="another method called v1"):
        score("other/v1")
    assert get_dice(score("new=other/v1")) == {"v1": [0.5, 0.5], "new": [0.8, 0.8]}
    assert get_dice(score("v1=other/v1")) == {"v1": [0.8, 0.8], "new": [0.8, 0.8]}


@pytest.mark.parametrize("overwrite", [False, True])
def test_command_without_results_preserves_finished_run(overwrite):
    score("v1")
    for case in "ab":
        Path(f"gt/{case}.nii.gz").write_bytes(b"not a volume")
    with pytest.raises(FastsegError, match="No other reference"):
        score("v1", overwrite=overwrite)
    assert get_dice(fastseg.open_run("run")) == {"v1": [0.5, 0.5]}


def test_truncated_table_is_reported_and_rewritten():
    score("v1")
    path = Path("run/scores.csv")
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:2]))
    with pytest.raises(FastsegError, match=r"scores\.csv was truncated"):
        fastseg.open_run("run")
    score("v1")
    assert get_dice(fastseg.open_run("run")) == {"v1": [0.5, 0.5]}


def test_corrupt_journal_record_is_rescored(caplog):
    score("v2")
    path = Path("run", JOURNAL)
    path.write_bytes(path.read_bytes().replace(struct.pack("<d", 0.8), struct.pack("<d", 0.4)))
    assert get_dice(score("v2")) == {"v2": [0.8, 0.8]}
    assert "damaged entries (2)" in caplog.text


def test_journal_corruption_never_changes_scores_or_raises_traceback():
    score("v2")
    shutil.copytree("run", "clean")
    content = np.fromfile(f"run/{JOURNAL}", np.uint8)
    for offset in np.random.default_rng(0).choice(np.flatnonzero(content), 40, replace=False):
        shutil.copytree("clean", "run", dirs_exist_ok=True)
        damaged = content.copy()
        damaged[offset] ^= 1 << offset % 8
        damaged.tofile(f"run/{JOURNAL}")
        with suppress(FastsegError):
            assert get_dice(score("v2")) == {"v2": [0.8, 0.8]}


def test_python_warns_of_failed_and_dropped_cases():
    os.remove("v1/a.nii.gz")
    Path("gt/b.nii.gz").write_bytes(b"not a volume")
    with pytest.warns(UserWarning, match=r"worst scores: 1\. .* left out .*: 1\."):
        score("v1")


@pytest.mark.parametrize("closes_descriptors", [False, True])
def test_closed_streams_change_neither_the_run_nor_its_exit_status(closes_descriptors):
    read_end, write_end = os.pipe()
    os.close(read_end)
    process = subprocess.run(
        [sys.executable, "-m", "fastseg", "score", "gt", "v1", "--metrics", "dice", "--out", "run"],
        stdout=write_end,
        stderr=write_end,
        preexec_fn=(lambda: os.closerange(1, 3)) if closes_descriptors else None,
    )
    os.close(write_end)
    assert process.returncode == 0
    assert get_dice(fastseg.open_run("run")) == {"v1": [0.5, 0.5]}
