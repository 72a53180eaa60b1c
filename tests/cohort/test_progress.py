"""Progress in a batch job's log and in a notebook, and worker processes in such hosts."""

import logging
import re
import subprocess
import sys

import numpy as np
import pytest

import fastseg
from bench.workloads import wait_until
from fastseg.cohort.execution import progress
from fastseg.cohort.execution.progress import Progress

# Runs cases on worker processes, whose ids must differ from this one's.
POOL_PROGRAM = """
import os
from fastseg.cohort.execution.loop import run_cases
from fastseg.cohort.execution.progress import Progress
from fastseg.parallel.schedulers import ThreadScheduler

results = []
get_pid = lambda case, execute: os.getpid()
run_cases(get_pid, range(6), ThreadScheduler(2), results.extend, Progress(6, 0), int, True)
assert len(results) == 6 and os.getpid() not in dict(results).values()
"""


def test_lines_repeat_while_no_case_finishes(monkeypatch, caplog):
    monkeypatch.setattr(progress, "_MIN_LINE_SECONDS", 0.01)
    with caplog.at_level(logging.INFO, "fastseg"), Progress(1200, 2) as counter:
        counter.failed_count += 1
        counter.advance(3)
        counter.update_blocks(4, 9)
        wait_until(lambda: caplog.text.count("4 of 9 block tasks") > 1, 30)
    expected = r"5 of 1,200 cases done, 1 failed, \d:\d\d:\d\d elapsed, [\d:]+ left;"
    assert re.match(expected, caplog.messages[-1])


def test_time_left_ignores_resumed_cases(monkeypatch):
    counter = Progress(100, 40)
    counter._start_time -= 60
    counter.advance(20)
    assert counter.format_line().endswith("0:01:00 elapsed, 0:02:00 left.")


def test_invalid_inputs_count_as_failed(tmp_path, monkeypatch):
    lines = []
    monkeypatch.setattr(Progress, "__exit__", lambda self, *_: lines.append(self.format_line()))
    monkeypatch.setattr(Progress, "__enter__", lambda self: self)
    for side in ("gt", "ours"):
        (tmp_path / side).mkdir()
        for case in "abc":
            np.save(tmp_path / side / f"{case}.npy", np.ones((3, 3, 3), np.uint8))
    (tmp_path / "ours/b.npy").write_bytes(b"damaged")
    with pytest.warns(UserWarning, match="invalid"):
        fastseg.score_cohort(tmp_path / "gt", tmp_path / "ours", metrics="dice")
    fastseg.convert(tmp_path / "ours", tmp_path / "stores")
    assert [line.startswith("3 of 3 cases done, 1 failed") for line in lines] == [True, True]


def test_notebook_kernel_shows_a_bar_and_starts_processes(tmp_path):
    pytest.importorskip("ipykernel")
    pytest.importorskip("nbclient")
    program = f"""
import nbclient, nbformat
notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell({POOL_PROGRAM!r})])
options = dict(transport="ipc", ip={str(tmp_path / "kernel")!r})
from traitlets.config import Config
nbclient.NotebookClient(notebook, timeout=120, config=Config(KernelManager=options)).execute()
print([output.data["text/html"] for output in notebook.cells[0].outputs])
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.stdout.count("<progress") == 1, process.stderr
    assert '<progress value="6" max="6">' in process.stdout


def test_processes_start_after_pytorch_has_run_threads():
    pytest.importorskip("torch")
    program = "import torch; torch.set_num_threads(2); torch.ones(1 << 22).exp().sum()"
    subprocess.run([sys.executable, "-c", program + POOL_PROGRAM], check=True, timeout=120)
