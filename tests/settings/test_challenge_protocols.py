"""The rules that only protocol files set, through the built-in protocols that use them."""

import nibabel
import numpy as np
import pytest

import fastseg
from fastseg.errors import FastsegError
from fastseg.settings.builder import make_settings, read_protocol
from fastseg.settings.protocols import list_builtin_protocols
from fastseg.storage.schema import settings_from_json, settings_to_json
from tests.stats.cohorts import get_means, make_mask, score_arrays


@pytest.mark.parametrize("name", list_builtin_protocols())
def test_builtin_protocol_is_stored_unchanged(name):
    settings = make_settings(protocol=name)
    assert settings == read_protocol(name) == settings_from_json(settings_to_json(settings))
    assert settings.protocol == name


@pytest.mark.parametrize("memory", ["1GB", "60kB"])
def test_cropped_label_scores_like_sliced_arrays(memory):
    reference, prediction = np.zeros((2, 24, 26, 44), np.uint8)
    reference[4:12, 4:12, 9:30], prediction[5:15, 3:11, 2:41] = 5, 5
    reference[16:20, 4:8, 9:30], prediction[16:20, 4:8, 2:41] = 1, 1
    options = {"spacing": (1, 1.5, 2), "memory": memory, "workers": 1}
    table = fastseg.score(reference, prediction, protocol="flare22", **options).set_index("label")
    for label, slices, nsd in (5, slice(9, 29), "nsd@2"), (1, slice(None), "nsd@5"):
        masks = (side[:, :, slices] == label for side in (reference, prediction))
        expected = fastseg.score(*masks, (1, 1.5, 2), metrics=["dice", nsd]).iloc[0, -2:]
        assert table.loc[label, ["dice", "nsd"]].tolist() == pytest.approx(expected.tolist())


def test_crop_follows_the_third_axis_of_a_file_and_keeps_a_single_slice(tmp_path):
    reference, prediction = np.zeros((2, 6, 7, 8), np.uint8)
    reference[1:3, 1:3, 2:6], prediction[1:3, 1:3] = 6, 6
    reference[4, 4, 3] = 10
    for name, array in ("gt.nii", reference), ("ours.nii", prediction):
        nibabel.Nifti1Image(array, np.eye(4)).to_filename(tmp_path / name)
    table = fastseg.score(tmp_path / "gt.nii", tmp_path / "ours.nii", protocol="flare22")
    rows = table.set_index("label").loc[[6, 10], ["tp", "fp", "fn", "dice"]]
    assert rows.to_numpy().tolist() == [[12, 0, 0, 1], [0, 0, 1, 0]]


@pytest.mark.parametrize(("shift", "expected"), [(4, 1), (5, 0)])
def test_nsd_is_zero_below_the_minimum_dice(shift, expected):
    reference = np.zeros((3, 3, 12), np.uint8)
    reference[1, 1, :5] = 1
    table = fastseg.score(reference, np.roll(reference, shift, 2), 1, protocol="flare22")
    assert table.nsd[0] == expected


def test_an_infinite_distance_is_written_as_the_diagonal_in_voxels():
    image = nibabel.Nifti1Image(np.full((3, 4, 12), 11, np.uint8), np.diag([0.3, 0.3, 0.3, 1]))
    empty = nibabel.Nifti1Image(np.zeros((3, 4, 12), np.uint8), image.affine)
    table = fastseg.score(image, empty, protocol="toothfairy2").set_index("label")
    assert len(table) == 42
    assert table.hd95[[11, 12]].tolist() == [13, 0]


def test_only_listed_metrics_count_where_the_reference_is_empty(tmp_path):
    references = [make_mask(1, 1), make_mask(), make_mask()]
    methods = {
        "noisy": [make_mask(1), make_mask(1), make_mask()],
        "quiet": [make_mask(1), make_mask(), make_mask()],
    }
    run = score_arrays(tmp_path, references, methods, protocol="autopet", metrics=None)
    assert get_means(run) == pytest.approx({"noisy": 2 / 3, "quiet": 2 / 3})
    assert get_means(run, "lesion_fn_ml") == pytest.approx({"noisy": 0.016, "quiet": 0.016})
    assert get_means(run, "lesion_fp_ml") == pytest.approx({"noisy": 0.016 / 3, "quiet": 0})
    assert run.summary(metrics="dice").pooled.tolist() == pytest.approx([2 / 3] * 4)
    assert run.scores.query("case != 'c0'")[["dice", "lesion_fn_ml"]].isna().all(axis=None)
    assert run.compare("quiet").query("label == 'all'").n.tolist() == [1, 3, 1]
    assert run.rank().method.tolist() == ["quiet", "noisy"]


@pytest.mark.parametrize("labels", [None, "lesion"])
def test_binarize_merges_every_id(labels):
    table = fastseg.score([[2, 5, 0]], [[3, 3, 3]], protocol="picai", metrics="dice", labels=labels)
    assert table[["label", "dice"]].to_numpy().tolist() == [["lesion", 0.8]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("min_dice = { nsd = 2 }", "from 0 to 1"),
        ("min_dice = { lesion_fp = 0.2 }", "no worst value"),
        ('empty_reference_metrics = ["dyce"]', "Unknown metric"),
        ("infinite_as_diagonal = true\ninfinite_distance = 3", "not both"),
        ("binarize = true\nlabels = { a = 1, b = 2 }", "one label"),
        ('labels.a = { ids = 1, crop_to_reference = "yes" }', "all-slices"),
        ('metrics = ["ece"]\nlabels.a = { ids = 1, crop_to_reference = "all-slices" }', "masks"),
    ],
)
def test_an_impossible_rule_is_named(tmp_path, text, message):
    (tmp_path / "rules.toml").write_text(text)
    with pytest.raises(FastsegError, match=message):
        read_protocol(tmp_path / "rules.toml")
