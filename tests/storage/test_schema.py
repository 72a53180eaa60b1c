"""data/format_1.zip holds a run directory and converted stores that fastseg 0.1 wrote.

The references are a = [1, 1, 0, 2] and b = [1, 0, 0, 0], each 2 x 2 voxels across, with 2 mm
along the first axis. The method `ours` predicts [1, 0, 0, 2] for a, and nothing for b.
"""

import dataclasses
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import nibabel
import numpy as np
import pytest

import fastseg
from fastseg.settings.builder import make_settings
from fastseg.storage import schema
from fastseg.storage.journal import JOURNAL, decode_record
from fastseg.storage.records import PairScores


@pytest.fixture
def released(tmp_path):
    with zipfile.ZipFile(Path(__file__).parent / "data/format_1.zip") as archive:
        archive.extractall(tmp_path)
    return tmp_path


def test_every_attribute_has_a_stored_key():
    for stored in (schema._SETTINGS, schema._LABEL, schema._LESION_RULES, schema._RANKING):
        expected = {field.name for field in dataclasses.fields(stored.constructor)}
        assert {field.attribute for field in stored.fields} == expected
    expected = {field.name for field in dataclasses.fields(PairScores)}
    stored_separately = {"counts", "values", "problems", "pages"}
    assert {field.attribute for field in schema._PAIR_FIELDS} == expected - stored_separately


def test_version_1_tables_are_read_completely(released):
    run = fastseg.open_run(released / "run")
    assert run.scores[["case", "name", "status", "dice", "hd"]].to_numpy().tolist() == [
        ["a", "liver", "ok", 2 / 3, 2],
        ["a", "tumor", "ok", 1, 0],
        ["b", "liver", "missing", 0, np.inf],
        ["b", "tumor", "missing", 0, np.inf],
    ]
    assert list(map(len, (run.cases, run.problems, run.lesions))) == [2, 1, 3]
    assert run.confusion.query("reference == prediction == 1")["voxels"].tolist() == [4]
    expected = make_settings(metrics="dice,hd,lesion_f1", labels="liver=1,tumor=2")
    assert schema.settings_from_json(run.results.record["settings"]) == expected
    overall = run.summary().query("label == 'all' and metric == 'dice'")
    assert overall["mean"].item() == pytest.approx((1 / 3 + 1 / 2) / 2)
    assert "liver" in run.report(worst=0).read_text()


def test_version_1_journal_entries_decode(released):
    with closing(sqlite3.connect(released / "run" / JOURNAL)) as database:
        rows = database.execute("SELECT text, numbers FROM results").fetchall()
    pairs = {saved.pair.failure: saved.pair for saved in (decode_record(*row) for row in rows)}
    assert pairs[""].counts.tolist() == [[4, 0, 4], [4, 0, 0]]
    assert pairs["missing"].values[:, 0].tolist() == [0, 0]


def test_version_1_store_preserves_voxels_and_geometry(released):
    array = np.array([1, 1, 0, 2], np.uint8).reshape(-1, 1, 1).repeat(2, 1).repeat(2, 2)
    nibabel.save(nibabel.Nifti1Image(array, np.diag([2.0, 1, 1, 1])), released / "a.nii")
    run = fastseg.score_cohort(released / "converted/a.ome.zarr", released / "a.nii")
    assert run.scores[["tp", "fp", "fn"]].to_numpy().tolist() == [[8, 0, 0], [4, 0, 0]]
    assert run.cases["voxel_mm3"].item() == 2


@pytest.mark.parametrize("is_finished", [True, False])
def test_version_1_results_are_neither_reused_nor_deleted(released, is_finished):
    out, stores = released / "run", released / "converted"
    if not is_finished:
        (out / "run.json").unlink()
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(fastseg.FastsegError, match=r"format version 1.*overwrite"):
        fastseg.score_cohort(stores, stores, out=out, workers=1)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before
    fastseg.score_cohort(stores, stores, out=out, workers=1, overwrite=True)
    run = fastseg.open_run(out)
    assert (run.results.record["format_version"], set(run.scores["dice"])) == (2, {1})
