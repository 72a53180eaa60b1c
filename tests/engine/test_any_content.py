import io
import pickle

import dask.array as da
import nibabel
import numpy as np
import pandas as pd
import pytest

import fastseg
from fastseg.engine.case import score_case
from fastseg.engine.loading import scanning
from fastseg.engine.loading.spooling import RunSpool
from fastseg.engine.queries import evaluate_pair
from fastseg.measurements import distance_bins
from fastseg.measurements.distances import SurfaceDistances
from fastseg.metrics.table import find_metric
from fastseg.parallel.resources import Resources
from fastseg.rle.box import Box, to_int_triple
from fastseg.rle.runs import decode_runs
from fastseg.settings.builder import make_settings
from fastseg.spools import SpoolFile
from fastseg.volumes.formats import dask_array
from fastseg.volumes.model import ArrayVolume, Grid
from fastseg.volumes.streams import Payload
from tests.brute import CONVENTIONS, make_blobs
from tests.engine.test_blocks import make_store, map_serially

SPACING = (1.3, 0.68359, 0.71)


def copy_by_pickling(value):
    return pickle.loads(pickle.dumps(value))


def make_noise_pair():
    reference = np.zeros((12, 48, 44), np.uint8)
    reference[2:6, 3:12, 4:11], reference[5:11, 30:44, 20:42] = 1, 2
    return reference, np.random.default_rng(0).integers(0, 4, reference.shape, np.uint8)


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_binned_histograms_give_the_same_scores(monkeypatch, convention):
    monkeypatch.setattr(distance_bins, "_MIN_BINNED_ENTRIES", 8)
    options = {
        "spacing": SPACING,
        "metrics": "hd,hd95,hd50,hd0,assd,masd,nsd@6.5,nsd",
        "tolerances": {label: 3 * label * SPACING[2] for label in (1, 2, 3)},
        "convention": convention,
    }
    pair = make_noise_pair()
    found = fastseg.score(*pair, memory="1MB", workers=1, **options)
    pd.testing.assert_frame_equal(found, fastseg.score(*pair, **options), check_exact=True)


def test_histograms_are_binned_unless_every_distance_is_requested(monkeypatch):
    monkeypatch.setattr(distance_bins, "_MIN_BINNED_ENTRIES", 8)
    pair, settings = make_noise_pair(), make_settings(spacing=SPACING, metrics="assd")
    binned, complete = (
        evaluate_pair(*pair, settings, *extra, memory="1MB", workers=1).tally[SurfaceDistances()]
        for extra in ([], [SurfaceDistances()])
    )
    assert 3 * len(binned.entries) < len(complete.entries)


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4"])
def test_file_is_decoded_once_for_all_blocks_on_remote_workers(tmp_path, monkeypatch, dtype):
    arrays = [make_blobs(seed, (30, 40, 50), 2, 2).astype(dtype) for seed in (1, 2)]
    paths = [tmp_path / "a.nii.gz", tmp_path / "b.nii.gz"]
    for array, path in zip(arrays, paths, strict=True):
        array[array == 2] = np.iinfo(dtype).min or 200
        nibabel.Nifti1Image(array, np.eye(4)).to_filename(path)
    settings, task_counts, decoded_paths = make_settings(metrics="dice,hd"), [], []
    expected = score_case(paths[0], {"": paths[1]}, settings, Resources(1 << 30)).pairs[""]
    read_values = Payload.read_values

    def record_read(payload, *arguments):
        decoded_paths.append(payload.path)
        return read_values(payload, *arguments)

    def map_pickled(function, items, on_result):
        task_counts.append(len(items))
        return map_serially(function, map(copy_by_pickling, items), on_result)

    monkeypatch.setattr(Payload, "read_values", record_read)
    resources = Resources(200_000, map_tasks=map_pickled)
    found = score_case(paths[0], {"": paths[1]}, settings, resources).pairs[""]
    assert sum(task_counts) > 8
    assert len(decoded_paths) <= 4  # once as a single task, which fails, and once for the blocks
    assert found.labels == expected.labels
    np.testing.assert_array_equal(found.values, expected.values)


@pytest.mark.parametrize("fill", [0, 3])
@pytest.mark.parametrize("memory", ["1GB", "2MB"])
def test_dense_chunks_give_the_counts_of_their_voxels(fill, memory):
    random = np.random.default_rng(fill)
    arrays = [random.integers(0, 5, (21, 33, 14), np.int16).repeat(5, axis=2) for _ in "ab"]
    arrays[0][8:16, :10, 16:32] = fill  # a chunk that is not stored
    stores = [make_store(array, (8, 10, 16), fill_value=fill) for array in arrays]
    table = fastseg.score(*stores, metrics="dice", memory=memory, workers=1)
    for row in table.itertuples():
        reference, prediction = (array == row.label for array in arrays)
        assert row.tp == np.sum(reference & prediction)
        assert (row.tp + row.fn, row.tp + row.fp) == (reference.sum(), prediction.sum())
    assert len(table) == 4


def test_shared_dask_reduction_is_computed_once(monkeypatch):
    monkeypatch.setattr(dask_array, "_BATCH_BYTES", 1)
    values, loaded_shapes = np.random.default_rng(0).random((16, 16, 16)), []

    def load_chunk(chunk):
        loaded_shapes.append(chunk.shape)
        return chunk

    lazy = da.from_array(values, chunks=4).map_blocks(load_chunk, meta=np.empty((0, 0, 0)))
    assert fastseg.dice(values > values.mean(), lazy > lazy.mean()) == 1
    assert len(loaded_shapes) <= 2 * lazy.npartitions


@pytest.mark.parametrize("convention", ["deepmind", "itk"])
def test_many_ids_do_not_depend_on_blocks(convention):
    reference = np.arange(1, 721, dtype=np.int32).reshape(8, 9, 10)
    reference = reference.repeat(3, axis=0).repeat(4, axis=1).repeat(5, axis=2)
    pair = reference, np.roll(reference, (1, 2), axis=(0, 2))
    options = {"spacing": SPACING, "metrics": "dice,hd95,assd", "convention": convention}
    found = fastseg.score(*pair, memory="1MB", workers=1, **options)
    pd.testing.assert_frame_equal(found, fastseg.score(*pair, **options), check_exact=True)


def test_few_runs_with_many_distinct_distances_are_scored_in_blocks():
    reference, prediction = np.zeros((2, 2, 800, 800), np.uint8)
    reference[:], prediction[0, 0, 0] = 1, 1
    settings = make_settings(spacing=(1.3, 0.68359, 0.70711), metrics="hd95,assd")
    whole, split = (
        evaluate_pair(reference, prediction, settings, memory=memory, workers=1).tally
        for memory in ("4GB", "64MB")
    )
    assert 20 * len(split[SurfaceDistances()].entries) < len(whole[SurfaceDistances()].entries)
    for metric in map(find_metric, settings.metrics):
        assert metric(split) == metric(whole)


@pytest.mark.parametrize("run_length", [1, 3, 500])
def test_spooled_runs_equal_the_voxels_of_any_box(monkeypatch, run_length):
    monkeypatch.setattr(scanning, "_BATCH_SIZE", 700)
    random = np.random.default_rng(run_length)
    array = random.integers(0, 4, 9 * 20 * 75 // run_length, np.uint8).repeat(run_length)
    array = array.reshape(9, 20, 75)
    array[4, 3:6], array[6, 8:12] = 2, 0
    volume = ArrayVolume(array[None], Grid(array.shape), "noise")
    spool = RunSpool.from_volume(volume, SpoolFile(io.BytesIO()))
    for _ in range(100):
        low = random.integers(0, array.shape)
        box = Box(to_int_triple(low), to_int_triple(random.integers(low, array.shape) + 1))
        runs = spool.read_runs(box, np.inf)
        np.testing.assert_array_equal(decode_runs(runs, box.shape), array[box.slices])


@pytest.mark.parametrize("is_remote", [False, True])
def test_file_of_probabilities_is_decoded_once_for_local_blocks(tmp_path, monkeypatch, is_remote):
    reference = make_blobs(1, (30, 40, 50), 2, 2)
    values = np.eye(3)[make_blobs(2, reference.shape, 2, 2)]
    values += np.random.default_rng(0).random(values.shape) / 2
    paths = [tmp_path / "a.nii.gz", tmp_path / "b.nii.gz"]
    values = (values / values.sum(axis=-1, keepdims=True)).astype("f4")
    for array, path in zip((reference, values), paths, strict=True):
        nibabel.Nifti1Image(array, np.eye(4)).to_filename(path)
    settings, decoded_paths = make_settings(metrics="dice,hd,soft_dice"), []
    expected = score_case(paths[0], {"": paths[1]}, settings, Resources(1 << 30)).pairs[""]
    read_values = Payload.read_values

    def record_read(payload, *arguments):
        decoded_paths.append(payload.path)
        return read_values(payload, *arguments)

    def map_tasks(function, items, on_result):
        return map_serially(
            function, map(copy_by_pickling, items) if is_remote else items, on_result
        )

    monkeypatch.setattr(Payload, "read_values", record_read)
    resources = Resources(300_000, map_tasks=map_tasks)
    found = score_case(paths[0], {"": paths[1]}, settings, resources).pairs[""]
    assert (len(decoded_paths) <= 5) != is_remote
    assert found.labels == expected.labels == [1, 2]
    np.testing.assert_allclose(found.values, expected.values, rtol=1e-12)
