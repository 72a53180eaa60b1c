import errno
import logging
import os
import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest
from distributed import Client

import fastseg
from bench.workloads import make_small_pair, save_nifti, start_dask_processes, write_small_cohort
from fastseg.cohort.execution import loop
from fastseg.cohort.store_conversion import convert_volume
from fastseg.engine import case as engine
from fastseg.errors import ExecutionError, FastsegError
from fastseg.settings.builder import make_settings
from fastseg.storage.journal import JOURNAL, Journal
from tests.cohort import faulty

pytestmark = pytest.mark.filterwarnings("ignore:.*Rows in Run.problems:UserWarning")


@pytest.fixture
def cohort(tmp_path):
    gt, *methods = write_small_cohort(tmp_path, 4, ("ours", "base"), size=16)
    return gt, methods


@pytest.fixture
def scored(monkeypatch):
    """The prediction files that reach the engine."""
    files = []

    def spy(reference, predictions, *rest):
        files.extend(
            "/".join(path.split("/")[-2:]) for path in faulty.select_paths(*predictions.values())
        )
        return faulty.score_case(reference, predictions, *rest)

    monkeypatch.setattr(engine, "score_case", spy)
    return files


def score(cohort, **options):
    return fastseg.score_cohort(*cohort, **{"workers": 1} | options)


def get_rows(run, method, case):
    return run.scores.query("method == @method and case == @case").set_index("label")


def make_volume(*labels):
    return np.array(labels, np.uint8).reshape(-1, 1, 1).repeat(2, 1).repeat(2, 2)


def write_cohort(directory, **sides):
    for side, cases in sides.items():
        for case, labels in cases.items():
            save_nifti(directory / side / f"{case}.nii.gz", make_volume(*labels))
    return directory / "gt", [directory / side for side in sides if side != "gt"]


def test_scores_match_brute_force_and_round_trip(cohort, tmp_path):
    run = score(cohort, out=tmp_path / "run")
    expected = []
    for side, method in enumerate(["ours", "base"], 1):
        for case in range(4):
            volumes = make_small_pair(case, 16, 3)
            for label in (1, 2, 3):
                a, b = volumes[0] == label, volumes[side] == label
                expected.append([method, f"case_{case}", label, (a & b).sum(), (b & ~a).sum()])
    assert run.scores[["method", "case", "label", "tp", "fp"]].to_numpy().tolist() == expected
    hits = run.confusion.query("reference == prediction and reference > 0")["voxels"].sum()
    assert hits == run.scores["tp"].sum()
    again = fastseg.open_run(tmp_path / "run")
    for name in ("scores", "problems", "cases", "confusion", "lesions"):
        pd.testing.assert_frame_equal(getattr(again, name), getattr(run, name))
    assert len(pd.read_csv(tmp_path / "run/summary.csv")) == len(run.summary()) == 2 * 4 * 6
    assert set(run.rank()["method"]) == {"ours", "base"}
    assert set(run.compare(baseline="base")["method"]) == {"ours"}
    assert len(run.nnunet_summary("ours")["metric_per_case"]) == 4


@pytest.mark.parametrize("min_seconds", [np.inf, 0], ids=["threads", "processes"])
def test_output_files_do_not_depend_on_worker_count(cohort, tmp_path, monkeypatch, min_seconds):
    monkeypatch.setattr(loop, "_MIN_SECONDS_FOR_PROCESSES", min_seconds)
    for workers in (1, 3):
        score(cohort, out=tmp_path / f"run{workers}", workers=workers, metrics="hd95,lesion_f1")
    for path in (tmp_path / "run1").glob("*.*s*"):
        if path.name != JOURNAL:
            assert path.read_bytes() == (tmp_path / "run3" / path.name).read_bytes()
    assert len(fastseg.open_run(tmp_path / "run3").lesions) >= 24


def test_failed_prediction_gets_worst_score_for_each_reference_label(tmp_path):
    cohort = write_cohort(
        tmp_path,
        gt={"a": (1, 0, 0), "b": (1, 2, 0), "c": (0, 0, 0)},
        honest={"a": (1, 0, 7), "b": (1, 2, 0), "c": (0, 0, 0)},
        failing={"b": (0, 2, 0), "c": (0, 0)},
    )
    run = score(cohort)
    assert get_rows(run, "honest", "a")["status"].to_dict() == {1: "ok", 7: "spurious"}
    assert get_rows(run, "honest", "c").empty
    for case, status, labels in [("a", "missing", [1, 2]), ("c", "invalid", [1, 2])]:
        failed = get_rows(run, "failing", case)
        assert failed["status"].to_dict() == dict.fromkeys(labels, status)
        assert failed[["dice", "hd95"]].to_numpy().tolist() == [[0, np.inf]] * len(labels)
    assert sorted(run.problems["case"]) == ["a", "c"]
    assert len(run.cases) == 6

    perfect = score(cohort, absent="perfect")
    assert get_rows(perfect, "honest", "c")["dice"].to_dict() == {1: 1, 2: 1}
    assert get_rows(perfect, "honest", "a")["status"].tolist() == ["ok", "absent", "spurious"]


def test_equivalent_names_share_one_spelling(tmp_path):
    for case, name in [("a", "Optic-Nerve"), ("b", "optic_nerve")]:
        save_nifti(tmp_path / f"gt/{case}/{name}.nii.gz", make_volume(1, 0))
    save_nifti(tmp_path / "p/b/OPTIC NERVE.nii.gz", make_volume(1, 1))
    run = score([f"{tmp_path}/{side}/{{case}}/{{label}}.nii.gz" for side in ("gt", "p")])
    assert run.scores[["label", "name", "status"]].to_numpy().tolist() == [
        ["Optic-Nerve", "Optic-Nerve", "missing"],
        ["optic_nerve", "Optic-Nerve", "ok"],
    ]


def test_unreadable_reference_excludes_its_case(cohort, tmp_path):
    score(cohort, out=tmp_path / "run")
    (cohort[0] / "case_1.nii.gz").write_bytes(b"not a volume")
    run = score(cohort, out=tmp_path / "run")
    assert set(run.scores["case"]) == set(run.cases["case"]) == {"case_0", "case_2", "case_3"}
    assert run.problems[["method", "case"]].to_numpy().tolist() == [["", "case_1"]]


@pytest.mark.parametrize(
    "error",
    [NameError("x"), MemoryError(), OSError(errno.EIO, "I/O error"), ExecutionError("Timed out.")],
)
def test_execution_failure_is_reported_unscored_and_resumable(
    cohort, tmp_path, scored, monkeypatch, error
):
    clean, out, spy = score(cohort), tmp_path / "run", engine.score_case
    failing_paths = [str(cohort[0] / "case_0.nii.gz"), str(cohort[1][1] / "case_2.nii.gz")]

    def score_or_fail(reference, predictions, *rest):
        if set(failing_paths) & set(faulty.select_paths(reference, *predictions.values())):
            raise error
        return spy(reference, predictions, *rest)

    monkeypatch.setattr(engine, "score_case", score_or_fail)
    with pytest.raises(ExecutionError, match=r"(?s)case_0: .*base, case_2: .*resumes"):
        score(cohort, out=out)
    assert sorted(os.listdir(out)) == [JOURNAL, "problems.csv"]
    assert pd.read_csv(out / "problems.csv")["file"].tolist() == failing_paths
    failing_paths.clear()
    scored.clear()
    run = score(cohort, out=out)
    assert scored == ["ours/case_0.nii.gz", "base/case_0.nii.gz", "base/case_2.nii.gz"]
    pd.testing.assert_frame_equal(run.scores, clean.scores)
    assert run.problems.empty


def test_file_replaced_during_reading_is_rescored(cohort, monkeypatch):
    reference, (ours, _) = cohort
    replacement_count = 1

    def score_and_replace(*arguments):
        nonlocal replacement_count
        scores = faulty.real_score_case(*arguments)
        if str(arguments[0]) == str(reference / "case_1.nii.gz") and replacement_count:
            replacement_count -= 1
            shutil.copy(reference / "case_1.nii.gz", ours)
            os.utime(ours / "case_1.nii.gz", (replacement_count, replacement_count))
        return scores

    monkeypatch.setattr(engine, "score_case", score_and_replace)
    assert get_rows(score(cohort), "ours", "case_1")["dice"].tolist() == [1, 1, 1]
    replacement_count = 100
    with pytest.raises(ExecutionError, match=r"ours/case_1\.nii\.gz: it changed while"):
        score(cohort)


def test_only_new_changed_and_failed_files_are_scored_again(cohort, tmp_path, scored):
    gt, (ours, base) = cohort
    out = tmp_path / "run"
    faulty.marker(ours / "case_3.nii.gz", "raise").touch()
    with pytest.raises(ExecutionError):
        score((gt, [ours]), out=out)
    faulty.marker(ours / "case_3.nii.gz", "raise").unlink()
    shutil.copy(gt / "case_1.nii.gz", ours)
    scored.clear()
    run = score((gt, [ours]), out=out)
    assert scored == ["ours/case_1.nii.gz", "ours/case_3.nii.gz"]
    assert get_rows(run, "ours", "case_1")["dice"].tolist() == [1, 1, 1]
    scored.clear()
    score(cohort, out=out)
    assert scored == [f"base/case_{case}.nii.gz" for case in range(4)]
    scored.clear()
    shutil.copy(base / "case_2.nii.gz", gt)
    run = score(cohort, out=out)
    assert scored == ["ours/case_2.nii.gz", "base/case_2.nii.gz"]
    pd.testing.assert_frame_equal(run.scores, score(cohort).scores)


def test_stale_tables_are_removed_on_interrupt(cohort, tmp_path, monkeypatch):
    out = tmp_path / "run"
    score(cohort, out=out)
    (out / "report.html").touch()
    (out / "mine.txt").touch()
    score(cohort, out=out)
    assert (out / "report.html").exists()
    shutil.copy(cohort[0] / "case_1.nii.gz", cohort[1][0])

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(engine, "score_case", interrupt)
    with pytest.raises(KeyboardInterrupt):
        score(cohort, out=out)
    assert sorted(os.listdir(out)) == [JOURNAL, "mine.txt"]
    with pytest.raises(FastsegError, match="not a finished run"):
        fastseg.open_run(out)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"convention": "monai"}, "convention was deepmind and is now monai"),
        ({"metrics": "dice,hd"}, "metrics was dice and is now dice,hd"),
        ({"labels": "1,2"}, "labels was 1 and is now 1,2"),
        ({"labels": {1: "liver"}}, "label 1's name was not set and is now liver"),
        ({"connectivity": 6}, "lesions connectivity was 26 and is now 6"),
    ],
)
def test_changed_settings_are_rejected_and_named(cohort, tmp_path, scored, changed, message):
    first = {"out": tmp_path / "run", "metrics": "dice", "labels": "1"}
    score(cohort, **first)
    before = (tmp_path / "run/scores.csv").read_bytes()
    with pytest.raises(FastsegError, match=f"{message}.*overwrite"):
        score(cohort, **first | changed)
    assert (tmp_path / "run/scores.csv").read_bytes() == before
    score(cohort, **first | changed, overwrite=True)
    assert len(scored) == 16


def test_concurrent_writer_is_rejected_even_with_overwrite(cohort, tmp_path):
    with Journal(tmp_path / "run", make_settings()), pytest.raises(FastsegError, match="in use"):
        score(cohort, out=tmp_path / "run", overwrite=True)
    assert score(cohort, out=tmp_path / "run").problems.empty


@pytest.mark.parametrize("name", ["thesis.tex", "scores.csv", "run.json"])
def test_unrelated_files_are_not_modified(cohort, tmp_path, name):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text("{}")
    for out in (tmp_path / "run", tmp_path / "run" / name):
        with pytest.raises(FastsegError, match="new or empty directory"):
            score(cohort, out=out, overwrite=True)
    assert [(path.name, path.read_text()) for path in (tmp_path / "run").iterdir()] == [
        (name, "{}")
    ]


@pytest.mark.parametrize("out", ["gt", "ours/run", "link/deep/run", "base/../gt/run"])
def test_output_directory_inside_input_is_rejected(cohort, tmp_path, out):
    (tmp_path / "link").symlink_to("base")
    gt, (ours, base) = cohort
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(FastsegError, match="lies in the input"):
        score((gt, [ours, f"other={base}"]), out=tmp_path / out)
    assert sorted(tmp_path.rglob("*")) == before


def test_corrupt_or_newer_run_requires_overwrite(cohort, tmp_path):
    out = tmp_path / "run"
    damages = {
        "format version 99": lambda: (out / "run.json").write_text(
            '{"format_version": 99, "versions": {"fastseg": "9"}}'
        ),
        "damaged": lambda: (out / JOURNAL).write_bytes(b"garbage" * 1000),
        "without its": (out / JOURNAL).unlink,
    }
    expected = score(cohort, out=out).scores
    for message, damage in damages.items():
        damage()
        with pytest.raises(FastsegError, match=message):
            score(cohort, out=out)
        pd.testing.assert_frame_equal(score(cohort, out=out, overwrite=True).scores, expected)


def test_run_without_results_leaves_no_directory(tmp_path):
    for side in ("gt", "p"):
        (tmp_path / side).mkdir()
        for case in "ab":
            np.save(tmp_path / side / f"{case}.npy", make_volume(1, 0))
    out = tmp_path / "runs/first"
    with pytest.raises(FastsegError, match="typo"):
        score((tmp_path / "gt", tmp_path / "typo"), out=out)
    with pytest.raises(FastsegError, match="spacing has 2 values"):
        score((tmp_path / "gt", tmp_path / "p"), out=out, spacing="1,2")
    assert not (tmp_path / "runs").exists()
    # A finished run stays, even if each of its pairs has a problem.
    run = score((tmp_path / "gt", tmp_path / "p"), out=out, metrics="dice,hd")
    assert run.problems["case"].tolist() == ["a", "b"]
    with pytest.raises(FastsegError, match="overwrite"):
        score((tmp_path / "gt", tmp_path / "p"), out=out, spacing=1)
    with pytest.raises(FastsegError, match="spacing has 2 values"):
        score((tmp_path / "gt", tmp_path / "p"), out=out, spacing="1,2", overwrite=True)
    assert fastseg.open_run(out).scores["dice"].tolist() == [1, 1]
    run = score((tmp_path / "gt", tmp_path / "p"), out=out, spacing=1, overwrite=True)
    assert run.scores["hd"].max() == 0


def test_case_exceeding_task_memory_is_scored_blockwise(tmp_path, monkeypatch):
    for case in range(2):
        for side, volume in zip(("gt", "p"), make_small_pair(case, 140), strict=True):
            convert_volume(volume, tmp_path / side / f"{case}.zarr", spacing=(2, 1, 1))
    cohort, blockwise_flags = (tmp_path / "gt", tmp_path / "p"), []
    expected = score(cohort)
    monkeypatch.setattr(loop, "_MIN_SECONDS_FOR_PROCESSES", np.inf)
    monkeypatch.setattr(engine, "warm_up", lambda _: None)

    def spy(reference, predictions, settings, resources):
        blockwise_flags.append(resources.map_tasks is not None)
        return faulty.real_score_case(reference, predictions, settings, resources)

    monkeypatch.setattr(engine, "score_case", spy)
    pd.testing.assert_frame_equal(score(cohort, workers=2, memory="1MB").scores, expected.scores)
    assert blockwise_flags.count(True) == 2
    with start_dask_processes(tmp_path / "dask", 1) as dask, Client(dask.address) as client:
        remote = fastseg.score_cohort(*cohort, client=client, memory="1MB")
        assert client.submit(abs, -1).result() == 1  # it is still the caller's to use
    pd.testing.assert_frame_equal(remote.scores, expected.scores)
    assert blockwise_flags.count(True) == 4


def test_batch_timeout_requeues_remaining_cases(tmp_path, monkeypatch, scored):
    cohort = write_small_cohort(tmp_path, 100, size=8)
    monkeypatch.setattr(loop, "_MAX_BATCH_SECONDS", 0)
    assert len(score(cohort, metrics="dice").cases) == len(scored) == len(set(scored)) == 100


def test_identical_notes_are_counted(cohort, caplog):
    for path in cohort[1][0].iterdir():
        nibabel.save(nibabel.load(path).as_reoriented([[0, -1], [1, 1], [2, 1]]), path)
    with caplog.at_level(logging.WARNING, "fastseg"):
        score(cohort)
    assert [message.endswith("(4 of 8 pairs).") for message in caplog.messages] == [True]


def test_unknown_predicted_id_produces_note(tmp_path):
    cohort = write_cohort(tmp_path, gt={"a": [1, 2, 3]}, new={"a": [1, 2, 3]}, old={"a": [1, 2, 4]})

    def get_notes(**options):
        return score(cohort, metrics="dice", **options).results.record["notes"]

    (note,) = get_notes(labels="TC=1+3,ET=3")
    assert note.startswith("old predicts ids that are in no reference and no label (4).")
    assert get_notes(labels="TC=1+3,ET=3", prediction_labels="3=4") == []
    assert get_notes()[0].startswith("old predicts labels that no reference holds (4).")
