"""Work that blocks cannot split is refused if it exceeds `memory`, and done with a larger value."""

import numpy as np
import pandas as pd
import pytest

import fastseg
from fastseg.engine import block_planning, blocks
from fastseg.engine.queries import evaluate_pair
from fastseg.measurements import betti_numbers, distance_bins, memory_limit
from fastseg.measurements.betti_numbers import BettiNumbers
from fastseg.measurements.distance_histograms import DistanceHistograms
from fastseg.measurements.lesions import Lesions
from fastseg.settings.builder import make_settings
from tests.brute import CONVENTIONS, make_blobs
from tests.engine.test_any_content import SPACING, make_noise_pair
from tests.engine.test_blocks import make_store
from tests.measurements.test_shapes import BETTI_ERRORS, count_betti_numbers


@pytest.fixture
def exact_limit(monkeypatch):
    monkeypatch.setattr(memory_limit, "_MIN_LIMIT_BYTES", 0)
    monkeypatch.setattr(betti_numbers, "_MAX_PLANE_VOXELS", 1000)


def make_noise(shape, fraction=0.5):
    return (np.random.default_rng(0).random(shape) < fraction).astype(np.uint8)


def make_dots():
    return (np.indices((40, 40, 40)) % 2 == 0).all(axis=0)


@pytest.mark.parametrize(
    ("volume", "metric", "subject"),
    [
        (make_dots(), "lesion_tp", "its blocks' results"),
        (np.eye(2, dtype=np.uint8).repeat(300, 0).repeat(300, 1), "cldice", "centerl"),
        (make_noise((60, 60, 120)), "betti1_error", "the Betti numbers of two planes"),
    ],
)
def test_refusal_names_its_cause_and_more_memory_resolves_it(exact_limit, volume, metric, subject):
    with pytest.raises(fastseg.ExecutionError, match=f"{subject}.* limit of 1 MB.*larger .*memory"):
        fastseg.score(volume, volume, 1, metrics=metric, memory="1MB", workers=1)
    assert fastseg.score(volume, volume, 1, metrics=metric, memory="20MB")[metric].notna().all()


def test_refusal_precedes_most_blocks(exact_limit, monkeypatch):
    volume, measure_block, measured_cores = (
        np.tile(make_dots(), (64, 1, 1)),
        blocks.measure_block,
        [],
    )

    def record_block(pair, core, budget):
        result = measure_block(pair, core, budget)
        measured_cores.extend([core] * (Lesions() in pair.measurements))
        return result

    monkeypatch.setattr(blocks, "measure_block", record_block)
    with pytest.raises(fastseg.ExecutionError, match="its blocks' results"):
        fastseg.score(volume, volume, metrics="lesion_tp", memory="1MB", workers=1)
    assert 0 < sum(core.voxel_count for core in measured_cores) < volume.size / 10


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(("label_count", "memory"), [(1, "250kB"), (14, "2MB")])
def test_cldice_of_noise_does_not_depend_on_blocks(exact_limit, label_count, memory, workers):
    pair = np.random.default_rng(0).integers(0, label_count + 1, (2, 24, 64, 70), np.uint8)
    pair[1][pair[1] == 3] = 0
    whole, split = (
        fastseg.score(*pair, metrics="cldice", memory=x, workers=workers) for x in (None, memory)
    )
    assert 0 < whole.cldice[0] < 1
    pd.testing.assert_frame_equal(split, whole, check_exact=True)


@pytest.mark.parametrize("order", "CF")
def test_cldice_of_a_label_whose_bits_exceed_the_limit(exact_limit, order):
    pair = [np.asarray(make_blobs(x, (70, 90, 100), 1, 4, 0.4), order=order) for x in range(2)]
    whole, split = (fastseg.score(*pair, metrics="cldice", memory=x) for x in (None, "200kB"))
    assert 0 < whole.cldice[0] < 1
    pd.testing.assert_frame_equal(split, whole, check_exact=True)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(("smooth", "fraction"), [(0.1, 0.9), (1, 0.9), (2, 0.3)])
@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2)])
def test_betti_numbers_of_slabs_match_scipy(exact_limit, axes, smooth, fraction, workers):
    shape = (150, 14, 16)
    arrays = [np.minimum(make_blobs(seed, shape, 5, smooth, fraction), 3) for seed in range(2)]
    arrays[0][:10] = arrays[1][:10] = arrays[1][70:90] = 0
    arrays[1][100:140], arrays[1][101:139, 1:-1, 1:-1] = 2, 0  # one cavity in many slabs
    stores = [make_store(array.transpose(axes), (10, 8, 8)) for array in arrays]
    settings = make_settings(metrics="betti0_error")
    result = evaluate_pair(*stores, settings, memory=300_000 * workers, workers=workers)
    expected = [[count_betti_numbers(x == label) for x in arrays] for label in result.rows.labels]
    np.testing.assert_array_equal(result.tally[BettiNumbers()], expected)


@pytest.mark.parametrize(("shape", "label_count"), [((400, 300), 1), ((50, 50, 50), 12)])
def test_betti_numbers_of_noise_whose_slices_exceed_the_limit(exact_limit, shape, label_count):
    reference = np.random.default_rng(0).integers(0, label_count + 1, shape, np.uint8)
    table = fastseg.score(reference, 0 * reference, metrics=BETTI_ERRORS, memory="1MB", workers=1)
    expected = [count_betti_numbers(reference == label) for label in table.label]
    np.testing.assert_array_equal(table[BETTI_ERRORS], expected)


@pytest.mark.parametrize(
    "rules",
    [
        {"protocol": "picai"},
        {"lesion_matching": "dilation"},
        {"instances": True, "lesion_iou": 0.01},
    ],
)
def test_detection_maps_do_not_depend_on_blocks(rules):
    reference = make_blobs(1, (30, 44, 42), 1, 1.2, 0.04)
    candidates = np.maximum(np.roll(reference, 1, -1), make_blobs(2, reference.shape, 1, 1.0, 0.04))
    confidences = candidates * np.random.default_rng(0).random(reference.shape)
    options = {"metrics": "lesion_ap,froc@5", "workers": 1, **rules}
    whole, split = (
        fastseg.score(reference, confidences, memory=x, **options) for x in (None, "50kB")
    )
    assert whole.lesion_ap[0] > 0
    pd.testing.assert_frame_equal(split, whole, check_exact=True)


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_micro_averaged_distances_are_exact_with_bins(monkeypatch, convention):
    monkeypatch.setattr(distance_bins, "_MIN_BINNED_ENTRIES", 8)
    pool_rows, were_binned = DistanceHistograms.pool_rows, []

    def record_pooling(histograms, *arguments):
        were_binned.append(histograms.binned_tables is not None)
        return pool_rows(histograms, *arguments)

    monkeypatch.setattr(DistanceHistograms, "pool_rows", record_pooling)
    pair = make_noise_pair()
    options = {"labels": [1, 2], "average": "micro", "convention": convention, "workers": 1}
    options["spacing"] = SPACING
    for function, extra in (
        (fastseg.hausdorff, {"percentile": 95}),
        (fastseg.hausdorff, {"percentile": 60}),
        (fastseg.surface_dice, {"tolerance": 6.5}),
    ):
        expected = function(*pair, **extra, **options)
        assert function(*pair, memory="1MB", **extra, **options) == expected
    assert were_binned == [False, True, True] * 2 + [False, True]


@pytest.mark.parametrize("metrics", ["dice,hd95,assd,box_iou", "hd,lesion_f1"])
def test_tasks_merge_only_the_blocks_that_need_no_refinement(monkeypatch, metrics):
    reference = make_blobs(0, (96, 64, 64), 3, 2, 0.5)
    prediction = np.roll(reference, 1, 0)
    prediction[:20][prediction[:20] == 2] = 0  # some distances exceed their block's margin
    merge_final_results, counts = blocks.merge_final_results, []

    def record_counts(pair, results):
        merged = merge_final_results(pair, results)
        counts.append((len(results), len(merged)))
        return merged

    monkeypatch.setattr(blocks, "merge_final_results", record_counts)
    monkeypatch.setattr(block_planning, "MAX_UNSPLIT_VOXELS", 1000)
    monkeypatch.setattr(block_planning, "_MAX_BLOCK_VOXELS", 20_000)
    stores = [make_store(array, (8, 8, 8)) for array in (reference, prediction)]
    split = fastseg.score(*stores, 1, metrics=metrics, workers=1)
    measured_count, returned_count = np.sum(counts, axis=0)
    assert 1 < len(counts) < returned_count
    assert (returned_count < measured_count) == ("lesion" not in metrics)
    whole = fastseg.score(reference, prediction, 1, metrics=metrics)
    pd.testing.assert_frame_equal(split, whole, check_exact=True)
