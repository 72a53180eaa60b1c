"""A pair gets the same scores from every container, whole and in blocks."""

import nibabel
import numpy as np
import pandas as pd
import pytest

import fastseg
from fastseg.engine import block_planning
from fastseg.volumes.zarr import array as zarr_array
from tests.brute import make_blobs
from tests.engine.test_blocks import make_store
from tests.helpers import save_nifti

METRICS = "dice,mcc,hd95,assd,cldice,betti1_error,lesion_tp,lesion_fp,lesion_dice"


@pytest.mark.parametrize("fill_value", [0, 2])
@pytest.mark.parametrize("shape", [(40, 50), (6, 40, 50), (40, 50, 1), (1, 50, 40), (40, 1, 50)])
@pytest.mark.parametrize("seed", range(4))
def test_stores_with_unstored_chunks_equal_arrays(seed, shape, fill_value):
    random = np.random.default_rng(seed)
    reference, prediction = (make_blobs(seed + x, shape, 2, 1.5, 0.5) for x in (0, 9))
    chunks = tuple(int(min(size, random.integers(8, 24))) for size in shape)
    is_stored = random.random(-(-np.array(shape) // chunks)) < 0.6
    if not seed:  # only the first chunk
        is_stored.flat = np.arange(is_stored.size) == 0
    prediction[~np.kron(is_stored, np.ones(chunks, bool))[tuple(map(slice, shape))]] = fill_value
    store = make_store(prediction, chunks, fill_value=fill_value)
    options = {"spacing": 1, "metrics": METRICS, "connectivity": 6, "background": 0, "workers": 1}
    expected = fastseg.score(reference, prediction, **options)
    for memory in None, "30kB":
        actual = fastseg.score(reference, store, memory=memory, **options)
        pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize("shape", [(1, 60, 60), (60, 1, 60), (60, 60, 1)])
def test_a_file_of_one_slice_keeps_its_lesions_in_blocks(tmp_path, shape):
    mask = (np.random.default_rng(0).random(shape) < 0.3).astype(np.uint8)
    save_nifti(tmp_path / "a.nii.gz", mask)
    image = nibabel.Nifti1Image(mask, np.eye(4))
    table = fastseg.score(tmp_path / "a.nii.gz", image, metrics="lesion_f1", memory="30kB")
    assert table.lesion_f1[0] == 1


@pytest.mark.parametrize("memory", [None, "200kB"])
def test_calibration_counts_the_blocks_without_any_probability(memory):
    reference = np.zeros((100, 100, 100), np.uint8)
    reference[5:25, 5:25, 5:25] = 1
    probabilities = reference * np.random.default_rng(0).choice([0.01, 0.4, 0.9], reference.shape)
    table = fastseg.score(reference, probabilities, metrics="brier,ece", memory=memory)
    errors = reference - probabilities
    assert [table.brier[0], table.ece[0]] == pytest.approx([np.mean(errors**2), errors.mean()])


@pytest.mark.parametrize("memory", [None, "50kB"])
def test_unscored_ids_outside_the_reference_are_no_true_negatives(memory):
    reference, prediction = np.zeros((20, 30, 30), np.uint8), np.zeros((40, 30, 30), np.uint8)
    reference[5:15, 5:25, 5:25], prediction[30:] = 1, 2
    prediction[3:13, 5:25, 5:25] = np.random.default_rng(0).random((10, 20, 20)) < 0.8
    images = [nibabel.Nifti1Image(mask, np.eye(4)) for mask in (reference, prediction)]
    options = {"labels": [1], "resample": "nearest", "metrics": "accuracy,hd", "memory": memory}
    expected = np.mean(reference == prediction[:20])
    assert fastseg.score(*images, **options).accuracy[0] == pytest.approx(expected)


@pytest.mark.parametrize("axis", range(3))
def test_touching_instances_are_one_dilated_lesion_along_every_axis(axis):
    mask = np.zeros((8, 8, 8), np.uint8)
    mask[2, 2, 2:4] = 1, 2
    mask = np.ascontiguousarray(np.moveaxis(mask, 2, axis))
    options = {"instances": True, "lesion_matching": "dilation", "metrics": "lesion_tp"}
    assert fastseg.score(mask, mask, **options).lesion_tp[0] == 1


def test_a_store_of_very_many_chunks_may_be_one_block(monkeypatch):
    monkeypatch.setattr(zarr_array, "_MIN_HUGE_CHUNKS", 1)
    monkeypatch.setattr(block_planning, "MAX_UNSPLIT_VOXELS", 100)
    masks = [make_blobs(seed, (16, 16, 16), 1, 1.5, 0.5) for seed in range(2)]
    stores = [make_store(mask, (8, 8, 8)) for mask in masks]
    pd.testing.assert_frame_equal(fastseg.score(*stores, 1), fastseg.score(*masks, 1))
