"""Names that need escaping, and the compilation of LaTeX tables."""

import shutil
import subprocess

import pytest

NAMES = ["[a] & 5% #1_x", r"*\input{x}$^~", 'é<b>|"--', "肝臓 α≥\n"]


def compile_latex(text, directory):
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    (directory / "table.tex").write_text(text, encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-draftmode", "-interaction=nonstopmode", "table.tex"]
    process = subprocess.run(command, cwd=directory, capture_output=True, errors="replace")
    assert process.returncode == 0, process.stdout[-2000:]
    return process.stdout
