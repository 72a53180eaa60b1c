import os
import pty
import select
import subprocess
import sys

import pytest

from fastseg.cohort.execution.progress import Progress
from tests.helpers import invoke_cli


def test_single_pair_prints_scores_and_writes_nothing(cohort, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    result = invoke_cli("score", "gt/case_0.nii.gz", "gt/case_0.nii.gz", "--metrics", "dice")
    assert (result.exit_code, result.stderr) == (0, "")
    assert result.stdout.count("1.000") >= 3
    assert sorted(tmp_path.rglob("*")) == before


def test_problems_exit_1_with_control_characters_escaped(cohort):
    (cohort.ours / "case_3.nii.gz").rename(cohort.ours / "[red]\x1b[2J.nii.gz")
    result = invoke_cli("score", *cohort.arguments)
    assert result.exit_code == 1
    assert "ours, case_3" in result.stderr
    assert "[red]\\x1b[2J.nii.gz" in result.stderr
    assert "\x1b" not in result.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--metrics", "dyce"], "dyce"),
        (["--memory", "4"], "as in 2GB"),
        (["--jobs", "3"], "--jobs needs --cluster"),
        (["--workers", "2", "--scheduler", "s.json"], "only one of"),
        (["--scheduler", "s.json"], "neither a scheduler file"),
        (["--scheduler", ""], "neither a scheduler file"),
        (["typo/"], "typo"),
    ],
)
def test_invalid_arguments_exit_2_and_create_nothing(cohort, options, message):
    result = invoke_cli("score", *cohort.arguments, *options)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert not cohort.out.exists()


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "fastseg", "--help"]
    completed = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in completed.stderr.splitlines()}
    assert "score" in completed.stdout
    assert not imported & {"numpy", "numba", "pandas", "dask", "zarr"}


def test_nifti_pair_imports_no_unused_library(cohort):
    exit_hook = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    command = [sys.executable, "-c", f"{exit_hook}; from fastseg.cli import main; main()", "score"]
    files = [side / "case_0.nii.gz" for side in (cohort.gt, cohort.ours)]
    completed = subprocess.run([*command, *files], capture_output=True, text=True, check=True)
    assert "nibabel" in completed.stderr.split()
    assert not set(completed.stderr.split()) & {"dask", "distributed", "zarr", "matplotlib"}


def test_progress_bar_requires_terminal(monkeypatch, capsys):
    with Progress(10, 2) as progress:
        progress.advance(3)
    assert capsys.readouterr().err == ""
    monkeypatch.setenv("TERM", "xterm")
    controller_descriptor, terminal_descriptor = pty.openpty()
    with open(terminal_descriptor, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        with Progress(10, 2) as progress:
            progress.advance(3)
            progress.update_blocks(1, 40)
        output = ""
        while "1/40" not in output and select.select([controller_descriptor], [], [], 10)[0]:
            output += os.read(controller_descriptor, 1 << 16).decode(errors="replace")
    os.close(controller_descriptor)
    assert all(text in output for text in ("5/10", "1/40", "left"))


def test_every_method_with_a_problem_is_named(cohort):
    (cohort.ours / "case_3.nii.gz").unlink()
    result = invoke_cli("score", *cohort.arguments, f"twin={cohort.ours}")
    assert "ours, case_3" in result.stderr
    assert "twin, case_3" in result.stderr
