import os

from click.testing import CliRunner

from bench import any_content


def test_smoke_mode_measures_and_verifies(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTSEG_BENCH_RESULTS", os.fspath(tmp_path))
    result = CliRunner().invoke(
        any_content.main, ["--smoke", "dense", "gzip"], catch_exceptions=False
    )
    assert "cells, against its tiles in memory | at most 2x" in result.output
    assert "against a tenth | at most 12x" in result.output
