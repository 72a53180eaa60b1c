import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import nibabel
import numpy as np
import pandas as pd
import pytest

import fastseg
from fastseg.engine import blocks
from fastseg.rle.box import Box
from fastseg.storage.checkpoints import CHECKPOINTS, decode_value, encode_value
from tests.brute import make_blobs

OPTIONS = {"metrics": "dice,hd95,assd,lesion_dice", "workers": 1}


def save_volume(path, seed):
    nibabel.Nifti1Image(make_blobs(seed, (30, 40, 44), 2, 2), np.eye(4)).to_filename(path)
    return path


@pytest.mark.parametrize("change", [None, "prediction", "row", "file"])
def test_interrupted_case_resumes_from_its_intact_blocks(tmp_path, monkeypatch, change):
    files = save_volume(tmp_path / "a.nii.gz", 1), save_volume(tmp_path / "b.nii.gz", 2)
    measure_block, measured_cores, directory = blocks.measure_block, [], tmp_path / "run"

    def record_block(pair, core, budget):
        if len(measured_cores) == interrupted_count:
            raise KeyboardInterrupt
        result = measure_block(pair, core, budget)
        measured_cores.append(core)
        return result

    monkeypatch.setattr(blocks, "measure_block", record_block)
    interrupted_count = 3
    with pytest.raises(KeyboardInterrupt):
        fastseg.score_cohort(*files, out=directory, memory="200kB", **OPTIONS)
    saved_cores, interrupted_count = set(measured_cores), None
    measured_cores.clear()
    if change == "prediction":
        os.utime(save_volume(files[1], 3), (1e9, 1e9))
    elif change == "row":
        with closing(sqlite3.connect(directory / CHECKPOINTS)) as database, database:
            database.execute("UPDATE tasks SET numbers = zeroblob(length(numbers))")
    elif change == "file":
        (directory / CHECKPOINTS).write_bytes(b"damaged" * 1000)
    run = fastseg.score_cohort(*files, out=directory, memory="200kB", **OPTIONS)
    assert saved_cores.isdisjoint(measured_cores) == (change is None)
    expected = fastseg.score_cohort(*files, **OPTIONS)
    pd.testing.assert_frame_equal(run.results.scores, expected.results.scores, check_exact=True)
    assert not (directory / CHECKPOINTS).exists()


KILLED_RUN = f"""
import itertools, os, signal, sys
import fastseg
from fastseg.engine import blocks

measure_block, block_counter = blocks.measure_block, itertools.count()

def measure_or_die(pair, core, budget):
    result = measure_block(pair, core, budget)
    if next(block_counter) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    print(core, flush=True)
    return result

blocks.measure_block = measure_or_die
fastseg.score_cohort(*sys.argv[1:3], out=sys.argv[3], memory="200kB", **{OPTIONS})
"""


@pytest.mark.skipif(os.name != "posix", reason="requires SIGKILL")
def test_case_resumes_from_its_saved_blocks_after_sigkill(tmp_path, monkeypatch):
    files = save_volume(tmp_path / "a.nii.gz", 1), save_volume(tmp_path / "b.nii.gz", 2)
    measure_block, measured_cores, directory = blocks.measure_block, [], tmp_path / "run"
    command = [sys.executable, "-c", KILLED_RUN, *files, directory]
    killed = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    saved_cores = set(killed.stdout.splitlines())
    assert len(saved_cores) == 3

    def record_block(pair, core, budget):
        measured_cores.append(str(core))
        return measure_block(pair, core, budget)

    monkeypatch.setattr(blocks, "measure_block", record_block)
    run = fastseg.score_cohort(*files, out=directory, memory="200kB", **OPTIONS)
    assert measured_cores
    assert saved_cores.isdisjoint(measured_cores)
    expected = fastseg.score_cohort(*files, **OPTIONS)
    pd.testing.assert_frame_equal(run.results.scores, expected.results.scores, check_exact=True)


def test_values_survive_encoding():
    value = [Box((0, 1, 2), (3, 4, 5)), {1, 2}, {"a": (None, np.inf)}, np.eye(3, dtype="u1")[:2]]
    encoded = json.dumps(encode_value(value, numbers := bytearray()))
    decoded = decode_value(json.loads(encoded), bytes(numbers))
    np.testing.assert_equal(decoded, value)
    assert decoded[0].shape == (3, 3, 3)


@pytest.mark.parametrize(
    "encoded",
    [{"builtins:print": []}, {"fastseg.rle.box:to_int_triple": []}, {"array": ["O", [1], 0]}],
)
def test_only_data_types_are_decoded(encoded):
    with pytest.raises(TypeError):
        decode_value(encoded, bytes(8))
