import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import fastseg
from bench.workloads import ROOT, save_nifti, write_small_cohort
from fastseg.cohort.execution import loop
from fastseg.cohort.execution.progress import Progress
from fastseg.cohort.execution.tasks import warm_up_worker
from fastseg.errors import InputError
from fastseg.parallel.schedulers import ThreadScheduler
from fastseg.settings.builder import make_settings
from tests.cohort.faulty import marker


def collect_worker_pids(case_count, seconds_on_thread):
    parent_pid, results = os.getpid(), []

    def get_pid(case, execute):
        time.sleep(seconds_on_thread if os.getpid() == parent_pid else 0)
        return os.getpid()

    cases = range(case_count)
    loop.run_cases(get_pid, cases, ThreadScheduler(2), results.extend, Progress(1, 0), lambda: None)
    assert sorted(case for case, _ in results) == list(cases)
    return [pid for _, pid in results]


def test_short_cohort_stays_on_threads():
    assert set(collect_worker_pids(20, 0)) == {os.getpid()}


def test_long_cohort_moves_from_threads_to_processes():
    pids = collect_worker_pids(1000, 0.1)
    assert pids[0] == os.getpid() != pids[-1]


def test_map_cases_returns_input_errors_in_case_order():
    def get_id(case, resources):
        if case.id == "7":
            raise InputError("7.nii", "it is truncated", "Copy it again")
        return case.id

    cases, progress_calls = [SimpleNamespace(id=str(index)) for index in range(300)], []
    results = loop.map_cases(
        get_id, cases, ThreadScheduler(2), lambda *counts: progress_calls.append(counts)
    )
    assert results.pop(7).file == "7.nii"
    assert results == [case.id for case in cases if case.id != "7"]
    assert progress_calls == [(count, 300) for count in range(1, 301)]


def test_warm_up_fails_for_format_registered_only_in_client():
    with pytest.raises(ImportError, match=r"\.custom"):
        warm_up_worker(make_settings(), [".nii", ".custom"])


def test_case_that_killed_threaded_run_is_named_on_resume(tmp_path):
    reference, prediction = write_small_cohort(tmp_path, 2, size=8)
    marker(prediction / "case_0.nii.gz", "kill").touch()
    command = [sys.executable, "-m", "tests.cohort.faulty", "score", reference, prediction]
    command += ["--metrics", "dice", "--workers", "2", "--out", tmp_path / "run"]
    environment = os.environ | {"MIN_SECONDS_FOR_PROCESSES": "inf"}
    statuses = [subprocess.run(command, env=environment, cwd=ROOT).returncode for _ in range(2)]
    assert statuses == [-signal.SIGKILL, 2]
    problems = pd.read_csv(tmp_path / "run/problems.csv")
    assert problems["file"].tolist() == [str(prediction / "case_0.nii.gz")]
    assert not (tmp_path / "run/run.json").exists()


def test_stored_regions_keep_their_order_in_scores_and_summary(tmp_path):
    for case, ids in [("a", [1, 2, 0]), ("b", [1, 2, 3])]:
        save_nifti(tmp_path / f"gt/{case}.nii.gz", np.tile(np.uint8(ids), (2, 2, 1)))
    fastseg.convert(tmp_path / "gt", tmp_path / "stores", labels="WT=1+2+3,TC=1+3,ET=3")
    run = fastseg.score_cohort(tmp_path / "stores", tmp_path / "gt", metrics="dice", workers=1)
    assert run.scores["label"].tolist() == ["WT", "TC", "ET"] * 2
    assert [label for label in run.summary()["label"] if label != "all"] == ["WT", "TC", "ET"]
