"""A run whose labels, lesions and tables exceed the memory limit equals one where they fit."""

import pickle
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import fastseg
from fastseg.cli import main
from fastseg.cohort.execution import assembly, confusion_totals
from fastseg.engine import evaluator, label_batches, paging
from fastseg.measurements import distance_bins, memory_limit
from fastseg.stats import id_ranges
from fastseg.storage import batched_tables
from fastseg.storage.directories import JOURNAL
from fastseg.storage.schema import TABLE_NAMES

SHAPE = (12, 24, 40)
SPACING = (1.3, 0.7, 0.9)
SMALL = {"memory": "300kB", "workers": 1}
pytestmark = pytest.mark.filterwarnings("ignore:.*Run.problems")


@pytest.fixture
def shrink_limits(monkeypatch):
    """Return a function that shrinks every limit, and returns the list of batched results."""

    def measure_and_record(*arguments):
        results.append(label_batches.measure_label_batches(*arguments))
        return results[-1]

    def shrink():
        monkeypatch.setattr(memory_limit, "_MIN_LIMIT_BYTES", 0)
        monkeypatch.setattr(evaluator, "measure_label_batches", measure_and_record)
        monkeypatch.setattr(label_batches, "_MIN_RANGE_COUNT", 3)
        monkeypatch.setattr(label_batches, "_MAX_UNMERGED_BLOCKS", 2)
        monkeypatch.setattr(paging, "_PAGE_LESION_COUNT", 37)
        monkeypatch.setattr(paging, "_PAGE_CELL_COUNT", 50)
        monkeypatch.setattr(confusion_totals, "_READ_CELL_COUNT", 7)
        monkeypatch.setattr(id_ranges, "_RANGE_ID_COUNT", 150)
        for module in (assembly, batched_tables, confusion_totals):
            monkeypatch.setattr(module, "BATCH_ROW_COUNT", 100)
        return results

    results = []
    return shrink


def make_cells(seed):
    """Return 400 touching cells with scattered ids, and a shifted prediction with other errors."""
    random = np.random.default_rng(seed)
    ids = random.permutation(np.arange(3, 3 * 500, 3))[:400].reshape(4, 10, 10)
    reference = np.zeros(SHAPE, np.int32)
    reference[:, 2:22, :] = ids.repeat(3, 0).repeat(2, 1).repeat(4, 2)
    prediction = np.roll(reference, (1, 1), (0, 2))
    prediction[prediction % 7 == 0] += 1
    return reference, prediction


def make_noise(seed):
    random = np.random.default_rng(seed)
    reference = random.integers(1, 9, (2, 2, 4), np.uint8).repeat(6, 0).repeat(12, 1).repeat(10, 2)
    return reference, random.integers(0, 10, SHAPE, np.uint8) * (random.random(SHAPE) < 0.6)


def save_cohort(directory, make_pair, case_count):
    """The method `partial` lacks the first case, and its second prediction is invalid."""
    for case in range(case_count):
        reference, prediction = make_pair(case)
        for name, array in {"gt": reference, "full": prediction, "partial": reference}.items():
            (directory / name).mkdir(exist_ok=True)
            if name != "partial" or case:
                np.save(
                    directory / name / f"{case}.npy",
                    array[1:] if (name, case) == ("partial", 1) else array,
                )
    return directory / "gt", [directory / "full", directory / "partial"]


def assert_equal_runs(found, expected):
    for name in TABLE_NAMES:
        path = f"{name}.csv"
        if (expected / path).exists():
            assert (found / path).read_text() == (expected / path).read_text(), name
    assert (found / "run.json").read_text() == (expected / "run.json").read_text()
    summaries = (pd.read_csv(x / "summary.csv", dtype={"label": str}) for x in (found, expected))
    pd.testing.assert_frame_equal(*summaries, rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize(
    ("make_pair", "case_count", "options"),
    [
        (make_cells, 5, {"metrics": "dice,specificity,hd95,volume_error_ml"}),
        (make_cells, 2, {"metrics": "dice,nsd", "absent": "perfect", "tolerances": {3: 1}}),
        (make_cells, 2, {"metrics": "mcc,assd", "ignore": 6, "empty_reference": "skip"}),
        (make_cells, 2, {"metrics": "lesion_hd95,cldice,betti0_error,box_iou"}),
        (make_noise, 2, {"metrics": "lesion_f1,lesion_nsd@1", "connectivity": 6}),
        (
            make_noise,
            2,
            {"metrics": "pq", "connectivity": 6, "labels": "h=8,b=1+2,a=1,c=3,d=4,e=5,f=6,g=7"},
        ),
    ],
)
def test_run_does_not_depend_on_the_limit(tmp_path, shrink_limits, make_pair, case_count, options):
    inputs, options = save_cohort(tmp_path, make_pair, case_count), options | {"spacing": 0.7}
    expected = fastseg.score_cohort(*inputs, out=tmp_path / "whole", **options)
    batched = shrink_limits()
    found = fastseg.score_cohort(*inputs, out=tmp_path / "batched", **SMALL, **options)
    assert any(len(result.batches) > 1 for result in batched)
    assert_equal_runs(tmp_path / "batched", tmp_path / "whole")
    found = pickle.loads(pickle.dumps(found))
    for name in ("scores", "lesions", "confusion"):
        pd.testing.assert_frame_equal(getattr(found, name), getattr(expected, name))


def test_pair_in_batches_has_the_counts_of_its_voxels(shrink_limits):
    (reference, prediction), batched = make_cells(0), shrink_limits()
    table = fastseg.score(reference, prediction, metrics="dice", **SMALL).set_index("label")
    assert len(batched[0].batches) > 1
    assert table.index.tolist() == np.union1d(reference, prediction)[1:].tolist()
    for label, row in table.iterrows():
        assert row.tp == np.sum((reference == label) & (prediction == label))
        assert row.fp + row.fn == np.sum((reference == label) != (prediction == label))
    assert fastseg.dice(reference, prediction, **SMALL) == table["dice"].mean()


def test_probabilities_are_summed_once_for_all_batches(shrink_limits):
    reference = make_noise(0)[0]
    probabilities = np.random.default_rng(0).random((9, *SHAPE)) ** 8
    probabilities /= probabilities.sum(axis=0)
    options = {"metrics": "soft_dice,ece,lesion_fp", "connectivity": 6}
    expected = fastseg.score(reference, probabilities, **options)
    batched = shrink_limits()
    found = fastseg.score(reference, probabilities, **SMALL, **options)
    assert len(batched[0].batches) > 1
    pd.testing.assert_frame_equal(found, expected, rtol=1e-12)


def test_problems_of_a_batched_pair_are_reported_once(shrink_limits):
    (reference, _), batched = make_cells(0), shrink_limits()
    with pytest.warns(
        UserWarning, match="no label in common: it has 4, .*, \\.\\.\\. where"
    ) as caught:
        fastseg.dice(reference, reference + (reference > 0), **SMALL)
    assert (len(caught), len(batched)) == (1, 1)


def test_terminal_output_does_not_depend_on_the_limit(tmp_path, shrink_limits):
    reference, methods = save_cohort(tmp_path, make_cells, 2)
    arguments = ["score", str(reference), *map(str, methods), "--metrics", "dice,iou"]
    expected = CliRunner().invoke(main, arguments).stdout
    shrink_limits()
    assert "The first 20 labels are shown" in expected
    assert CliRunner().invoke(main, [*arguments, "--memory", "300kB"]).stdout == expected


def test_damaged_page_is_scored_again_and_no_stale_page_remains(tmp_path, shrink_limits):
    reference, (method, _) = save_cohort(tmp_path, make_cells, 1)
    options = {"metrics": "dice", "out": tmp_path / "run", **SMALL}

    def execute_statement(statement):
        with closing(sqlite3.connect(tmp_path / "run" / JOURNAL)) as database, database:
            return database.execute(statement).fetchall()

    batched = shrink_limits()
    expected = fastseg.score_cohort(reference, method, **options).scores
    pd.testing.assert_frame_equal(
        fastseg.score_cohort(reference, method, **options).scores, expected
    )
    assert len(batched) == 1
    execute_statement("UPDATE results SET text = '[]' WHERE key = (SELECT max(key) FROM results)")
    pd.testing.assert_frame_equal(
        fastseg.score_cohort(reference, method, **options).scores, expected
    )
    assert len(batched) == 2
    for directory in (reference, method):
        np.save(directory / "0.npy", np.ones(SHAPE, np.uint8))
    assert len(fastseg.score_cohort(reference, method, **options).scores) == 1
    assert execute_statement("SELECT count(*) FROM results") == [(1,)]


@pytest.mark.parametrize("is_binned", [False, True])
def test_micro_averages_do_not_depend_on_batches(shrink_limits, monkeypatch, is_binned):
    def compute_averages(**options):
        options["average"] = "micro"
        return [
            fastseg.dice(*pair, **options),
            fastseg.surface_dice(*pair, SPACING, 1.5, **options),
            *(fastseg.hausdorff(*pair, SPACING, percentile=x, **options) for x in (60, 95)),
        ]

    reference = make_cells(0)[0]
    pair = reference, np.roll(reference, (1, 3), (0, 2))
    expected, batched_results = compute_averages(), shrink_limits()
    if is_binned:
        monkeypatch.setattr(distance_bins, "_MIN_BINNED_ENTRIES", 1)
        monkeypatch.setattr(distance_bins, "_BYTES_PER_ENTRY", 1 << 20)
    assert compute_averages(**SMALL) == expected
    assert np.isfinite(expected).all()
    assert len(batched_results) == 4 + 2 * is_binned
