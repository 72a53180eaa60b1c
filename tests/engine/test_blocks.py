import nibabel
import numpy as np
import pandas as pd
import pytest
import zarr

import fastseg
from fastseg.engine import block_planning
from fastseg.engine.case import score_case
from fastseg.parallel.resources import BlockwiseRequiredError, Resources
from fastseg.settings.builder import make_settings
from tests.brute import CONVENTIONS, make_blobs

METRICS = "dice,specificity,hd,hd95,assd,masd,nsd@2,boundary_iou@1.5,box_giou"
METRICS += ",lesion_tp,lesion_fp,lesion_dice,lesion_hd95,pq"
SPACING = (1.5, 0.7, 0.9)


def map_serially(function, items, on_result):
    return [on_result(index, function(item)) for index, item in enumerate(items)]


def make_store(array, chunks, **options):
    return zarr.create_array({}, data=array, chunks=chunks, **options)


def score_in_blocks(reference, prediction, memory, **options):
    """The pair's rows, and how many tasks each round took."""
    rounds = []

    def map_tasks(function, items, on_result):
        rounds.append(len(items))
        return map_serially(function, items, on_result)

    resources = Resources(memory, map_tasks=map_tasks, workers=2)
    case = score_case(reference, {"": prediction}, make_settings(**options), resources)
    assert not case.pairs[""].problems
    return case.pairs[""], rounds


def assert_blockwise_scores_equal(arrays, inputs, memory, **options):
    options = {"metrics": METRICS, "spacing": SPACING[-arrays[0].ndim :]} | options
    whole, rounds = score_in_blocks(*arrays, 1 << 30, **options)
    assert not rounds
    split, rounds = score_in_blocks(*inputs, memory, **options)
    assert rounds[0] > 1
    assert (split.labels, split.status) == (whole.labels, whole.status)
    assert split.confusion == whole.confusion
    np.testing.assert_array_equal(split.counts, whole.counts)
    np.testing.assert_array_equal(split.values, whole.values)
    np.testing.assert_equal(split.lesions, whole.lesions)
    return rounds


@pytest.mark.parametrize("seed", range(16))
def test_scores_do_not_depend_on_chunks_or_blocks(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(24, 50, 3).tolist()) if seed % 5 else (150, 170)
    share = rng.choice([0.01, 0.1, 0.6])
    arrays = [make_blobs([seed, side], shape, 3, rng.uniform(1, 4), share) for side in (0, 1)]
    inputs = [
        make_store(array, tuple(rng.integers(7, 30, len(shape)).tolist()), fill_value=fill)
        for array, fill in zip(arrays, rng.choice([0, 0, 2], 2).tolist(), strict=True)
    ]
    memory = int(rng.integers(15_000, 40_000))
    assert_blockwise_scores_equal(arrays, inputs, memory, convention=CONVENTIONS[seed % 4])


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_distance_is_exact_when_nearest_surface_is_many_chunks_away(convention):
    reference, prediction = np.zeros((2, 64, 64, 320), np.uint8)
    reference[8:16, 8:16, 8:16] = prediction[48:, 40:48, 300:] = prediction[2, 60, 200] = 1
    reference[20:60, 16:56, 100:180] = prediction[38:42, 30:34, 130:140] = 2
    reference[0, 0, 319] = 3
    inputs = (
        make_store(reference, (8, 8, 8)),
        make_store(prediction, (4, 8, 16), shards=(16, 16, 64)),
    )
    rounds = assert_blockwise_scores_equal(
        (reference, prediction), inputs, 40_000, convention=convention
    )
    assert len(rounds) >= 2


def test_regions_and_ignored_voxels_in_blocks():
    arrays = [make_blobs(seed, (30, 40, 50), 4) for seed in (1, 2)]
    inputs = [make_store(array, (9, 10, 11)) for array in arrays]
    assert_blockwise_scores_equal(arrays, inputs, 60_000, labels="A=1+2,B=2+3,C=9", ignore=4)


def test_arrays_and_files_over_memory_budget_are_scored_blockwise(tmp_path):
    reference, prediction = (make_blobs(seed, (30, 40, 50), 2, 1.5) for seed in (1, 2))
    arrays = reference, np.asfortranarray(prediction)
    assert_blockwise_scores_equal(arrays, arrays, 200_000)
    flipped = np.diag([-1.0, 1, 1, 1])
    flipped[0, 3] = 29
    files = tmp_path / "a.nii.gz", tmp_path / "b.nii.gz"
    nibabel.Nifti1Image(reference, np.eye(4)).to_filename(files[0])
    nibabel.Nifti1Image(prediction[::-1], flipped).to_filename(files[1])
    whole = score_in_blocks(*files, 1 << 30)[0]
    split, rounds = score_in_blocks(*files, 200_000)
    assert rounds
    np.testing.assert_array_equal(split.values, whole.values)


def test_task_count_depends_on_stored_chunks_not_shape():
    reference, prediction = (
        zarr.create_array({}, shape=(40_000,) * 3, chunks=(32,) * 3, dtype="u1") for _ in "ab"
    )
    reference[:10, :10, :10] = prediction[:10, :10, :10] = prediction[-1, -1, -1] = 1
    rows, rounds = score_in_blocks(reference, prediction, 1 << 28, metrics="hd", spacing=1)
    assert rows.counts.tolist() == [[1000, 1, 0]]
    assert rows.values[0, 0] == pytest.approx(39_990 * 3**0.5)
    assert sum(rounds) <= 4


def test_empty_stores_in_blocks():
    empty = zarr.create_array({}, shape=(9000,) * 3, chunks=(64,) * 3, dtype="u1")
    assert fastseg.score(empty, empty, 1, [1], METRICS).status.tolist() == ["absent"]


def test_large_case_raises_blockwise_required_error(monkeypatch):
    monkeypatch.setattr(block_planning, "MAX_UNSPLIT_VOXELS", 1000)
    volume = make_store(make_blobs(0, (20, 20, 20)), (5, 5, 5))
    with pytest.raises(BlockwiseRequiredError):
        score_case(volume, {"": volume}, make_settings(metrics="dice"), Resources(1 << 30))


def test_scores_do_not_depend_on_worker_count():
    reference, prediction = (make_blobs(seed, (60, 130, 140), 2, 5) for seed in (1, 2))
    expected = fastseg.score(reference, prediction, SPACING, workers=1)
    for options in ({"workers": 2}, {"workers": 7}, {"workers": 3, "memory": "3MB"}):
        found = fastseg.score(reference, prediction, SPACING, **options)
        pd.testing.assert_frame_equal(found, expected, check_exact=True)
