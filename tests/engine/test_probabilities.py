import itertools

import nibabel
import numpy as np
import pytest
import zarr

import fastseg
from fastseg import FastsegError, soft
from fastseg.engine.case import score_case
from fastseg.parallel.resources import Resources
from fastseg.settings.model import Settings
from tests import soft_formulas as formulas
from tests.volumes import files

SOFT = ["soft_dice", "soft_fbeta@2", "cross_entropy", "focal_loss", "combined_loss"]
AFFINE = np.diag([1.0, 1.5, 2, 1])


def make_softmax_pair(shape=(22, 27, 31), dtype="f4"):
    """Labels 0 to 3 in blocks, and a softmax that mostly agrees with them."""
    random = np.random.default_rng(0)
    coarse = random.choice(4, [size // 5 + 2 for size in shape], p=[0.7, 0.1, 0.1, 0.1])
    labels = np.kron(coarse, np.ones((5, 5, 5), int))[tuple(map(slice, shape))].astype(np.uint8)
    scores = 6 * np.equal.outer(np.arange(4), np.roll(labels, 1, 0)) + random.random((4, *shape))
    return labels, (scores / scores.sum(0)).astype(dtype)


def compute_expected_scores(mask, p):
    t, p = mask.astype(float), p.astype(float)
    others = formulas.cross_entropy, formulas.focal_loss, formulas.combined_loss
    return [formulas.dice(t, p), formulas.fbeta(t, p, 2), *(f(t, p) for f in others)]


def assert_soft_scores(table, masks, channels, rel=1e-11):
    rows = [compute_expected_scores(mask, p) for mask, p in zip(masks, channels, strict=True)]
    np.testing.assert_allclose(table[SOFT], rows, rtol=rel)


def assert_label_scores(table, labels, p):
    assert_soft_scores(table, [labels == label for label in (1, 2, 3)], p[1:])
    assert table["tp"].tolist() == [((labels == n) & (p[n] >= 0.5)).sum() for n in (1, 2, 3)]
    assert table["fp"].tolist() == [((labels != n) & (p[n] >= 0.5)).sum() for n in (1, 2, 3)]


def make_image(array, affine=AFFINE):
    return nibabel.Nifti1Image(np.moveaxis(array, 0, -1) if array.ndim == 4 else array, affine)


def write_store(path, array, chunks, fill=0):
    zarr.create_array(path, data=array, chunks=chunks, fill_value=fill)
    return path


@pytest.mark.parametrize("form", ["array", "npz", "fortran", "nifti", "zarr"])
def test_soft_scores_do_not_depend_on_container(form, tmp_path):
    labels, p = make_softmax_pair(dtype="f2" if form == "npz" else "f4")
    reference, source = labels, p
    if form in ("npz", "nifti"):
        nibabel.save(make_image(labels), reference := tmp_path / "reference.nii.gz")
    if form == "npz":  # as nnU-Net saves it
        np.savez_compressed(
            source := tmp_path / "p.npz", probabilities=p.transpose(0, 3, 2, 1).copy()
        )
    elif form == "fortran":
        np.save(source := tmp_path / "p.npy", np.asfortranarray(p.astype(">f4")))
    elif form == "nifti":
        nibabel.save(make_image(p), source := tmp_path / "p.nii.gz")
    elif form == "zarr":
        source = write_store(tmp_path / "p.zarr", p, (2, 8, 16, 10))
    assert_label_scores(fastseg.score(reference, source, metrics=SOFT), labels, p)
    for function in soft.combined_loss, soft.focal_loss:
        weights = {"class_weights": [1, 2, 3, 4]}
        assert function(reference, source, **weights) == pytest.approx(
            function(labels, p, **weights), rel=1e-12
        )


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("flips", [(1, 1, 1), (-1, 1, 1), (1, -1, -1)])
def test_orientations(order, flips):
    labels, p = make_softmax_pair()
    turned = make_image(p).as_reoriented(np.transpose([order, flips]))
    assert_label_scores(fastseg.score(make_image(labels), turned, metrics=SOFT), labels, p)
    table = fastseg.score(make_image(labels), turned, metrics=SOFT, labels={"both": [1, 3]})
    assert_soft_scores(table, [np.isin(labels, [1, 3])], [p[1] + p[3]])


@pytest.mark.parametrize("fill", [0, 0.75])
@pytest.mark.parametrize("memory", ["1GB", "600kB"])
@pytest.mark.parametrize("chunks", [(7, 9, 11), (16, 32, 8)])
def test_chunks_blocks_and_the_ignore_label(fill, memory, chunks, tmp_path):
    labels, p = make_softmax_pair((40, 36, 33))
    p[1:, 7:, :18] = fill
    source = write_store(tmp_path / "p.zarr", p, (1, *chunks), fill)
    options = {
        "labels": {"a": [1], "ab": [1, 2]},
        "ignore": 3,
        "spacing": 1,
        "channels": "exclusive",
    }
    table = fastseg.score(
        labels, source, metrics=[*SOFT, "hd95"], threshold=0.6, memory=memory, **options
    )
    kept = labels != 3
    masks = (labels == 1)[kept], (labels > 0)[kept]
    assert_soft_scores(table, masks, [p[1][kept], np.minimum(p[1] + p[2], 1)[kept]])
    hard = fastseg.score(
        labels, np.where(p[1] >= 0.6, 1, 2 * (p[2] >= 0.6)), metrics="hd95", **options
    )
    assert table[hard.columns].equals(hard)


def test_a_stream_in_blocks(tmp_path):
    labels, p = make_softmax_pair()
    nibabel.save(make_image(p), path := tmp_path / "p.nii")
    table = fastseg.score(
        make_image(labels), path, metrics=SOFT, labels={"whole": [1, 2, 3]}, memory="100kB"
    )
    assert_soft_scores(table, [labels > 0], [np.minimum(p[1] + p[2] + p[3], 1)])


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_the_threshold_itself_is_foreground(dtype):
    p = np.array([[0.7, 0.69], [-0.0, 1]], dtype)
    assert fastseg.dice(np.eye(2), p, threshold=0.7) == 1


def test_threshold_does_not_change_label_maps():
    labels, _ = make_softmax_pair()
    other = np.roll(labels, 1, 0)
    assert fastseg.dice(labels, other, threshold=0.5) == fastseg.dice(labels, other) < 1


def test_scaled_bytes(tmp_path):
    labels, p = make_softmax_pair()
    stored = np.uint8(p[1] / p[1].max() * 255)
    scaled = make_image(stored)
    scaled.header.set_slope_inter(1 / 255, 0)
    nibabel.save(scaled, path := tmp_path / "p.nii")
    table = fastseg.score(make_image(np.uint8(labels == 1)), path, metrics=SOFT)
    assert_soft_scores(table, [labels == 1], [stored / 255], rel=1e-6)


def test_resampling():
    labels, p = make_softmax_pair((20, 24, 30))
    coarse = AFFINE @ nibabel.affines.from_matvec(2 * np.eye(3), [0.5, 0.5, 0.5])
    small = p[:, :16:2, ::2, ::2]
    table = fastseg.score(
        make_image(labels), make_image(small, coarse), metrics=SOFT, resample="nearest"
    )
    large = np.pad(np.kron(small, np.ones((1, 2, 2, 2))), [(0, 0), (0, 4), (0, 0), (0, 0)])
    assert_label_scores(table, labels, large)


def test_a_channel_for_each_region():
    labels, p = make_softmax_pair()
    regions = {"whole": [1, 2, 3], "core": [2, 3], "enhancing": [3]}
    sigmoids = np.stack([p[ids].sum(0) for ids in regions.values()])
    table = fastseg.score(labels, sigmoids, metrics=SOFT, labels=regions)
    assert_soft_scores(table, [np.isin(labels, ids) for ids in regions.values()], sigmoids)
    assert_soft_scores(fastseg.score(labels, p[2], metrics=SOFT, labels=[2]), [labels == 2], [p[2]])


def test_soft_metrics_with_one_file_per_structure():
    labels, p = make_softmax_pair()
    table = fastseg.score({"a": labels == 1, "b": labels == 2}, {"a": p[1]}, metrics=SOFT)
    assert_soft_scores(table, [labels == 1, labels == 2], [p[1], 0 * p[1]])


@pytest.mark.parametrize(
    ("highest", "channels", "labels", "words"),
    [
        (3, [1, 2, 3], None, "do not sum to 1"),
        (2, [1, 2, 3], None, "do not sum to 1"),
        (3, [0, 1, 2, 3], [1, 2, 3, 4], "first may be the background"),
    ],
)
@pytest.mark.parametrize("memory", ["1GB", "100kB"])
@pytest.mark.parametrize("options", [{"metrics": SOFT}, {"metrics": "dice", "threshold": 0.5}])
def test_shifted_channels_are_refused(highest, channels, labels, words, memory, options):
    reference, p = make_softmax_pair()
    with pytest.raises(FastsegError, match=words):
        fastseg.score(
            reference.clip(0, highest),
            (p**3 / (p**3).sum(0))[channels],
            labels=labels,
            memory=memory,
            **options,
        )


def test_failures_score_no_better_than_any_answer(tmp_path):
    labels, p = make_softmax_pair()
    nibabel.save(make_image(p), cut := tmp_path / "p.nii.gz")
    cut.write_bytes(cut.read_bytes()[:-4])
    logits = p.copy()
    logits[0, -1, -1, -1] = -3
    wrong = np.float32(~np.equal.outer(np.arange(4), labels))
    methods = {"cut": cut, "logits": logits, "missing": None, "wrong": wrong}
    pairs = score_case(labels, methods, Settings(tuple(SOFT)), Resources(1 << 30)).pairs
    assert [pair.status[0] for pair in pairs.values()][:3] == ["invalid", "invalid", "missing"]
    assert "logits" in pairs["logits"].problems[0].remedy
    for pair in pairs.values():
        np.testing.assert_allclose(pair.values, [[0, 0, 100, 100, 50.5]] * 3)
    with pytest.raises(FastsegError, match="logits"):
        fastseg.dice(labels, logits, threshold=0.5)


def test_references_that_do_not_fit_a_file_of_probabilities(tmp_path):
    labels, p = make_softmax_pair()
    np.save(path := tmp_path / "p.npy", p[:3])
    with pytest.raises(FastsegError, match="only the labels 0 to 2"):
        soft.dice(labels, path)
    with pytest.raises(FastsegError, match="stands for the reference's label 3"):
        fastseg.dice(labels, path, channels="exclusive")


@pytest.mark.parametrize("flip", [1, -1])
@pytest.mark.parametrize("labels", [{1: "a", 2: "b"}, {"whole": [1, 2]}])
def test_voxels_outside_a_crop_have_probability_zero(tmp_path, flip, labels):
    reference, _ = make_softmax_pair()
    crop = np.s_[3:15, 5:20, 2:28]
    guess = np.roll(reference, 1, 0) % 3
    part = make_image(guess).slicer[crop].as_reoriented([[1, flip], [0, 1], [2, 1]])
    data = np.asarray(part.dataobj)
    segments = [("1", 0, 1), ("2", 1, 1)]
    path = files.write_slicer(
        tmp_path / "p.seg.nrrd", [data == 1, data == 2], part.affine, segments
    )
    table = fastseg.score(make_image(reference), path, metrics=SOFT, labels=labels, ignore=3)
    padded, kept = np.zeros_like(guess), reference != 3
    padded[crop] = guess[crop]
    rows = [[1, 2]] if "whole" in labels else [[1], [2]]
    assert_soft_scores(
        table, *([np.isin(side, ids)[kept] for ids in rows] for side in (reference, padded))
    )


def test_misplaced_channels_get_a_remedy_that_works():
    labels, p = make_softmax_pair()
    with pytest.raises(FastsegError, match="channels first"):
        fastseg.score(labels, np.moveaxis(p, 0, -1), metrics=SOFT)
    assert_label_scores(fastseg.score(labels[0], p[:, 0], metrics=SOFT), labels[0], p[:, 0])
    assert_label_scores(fastseg.score(labels[0], p[:, :1], metrics=SOFT), labels[0], p[:, 0])
