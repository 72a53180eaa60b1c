import nibabel
import numpy as np
import pytest

import fastseg
from fastseg.engine.case import score_case
from fastseg.parallel.resources import Resources
from fastseg.settings.builder import make_settings
from tests import brute
from tests.brute import SURFACE_METRICS, make_blobs
from tests.volumes.files import write_slicer

REFERENCE, PREDICTION = (make_blobs(seed, (10, 20, 30), 4, share=0.6) for seed in (0, 1))
SPACING = (2, 0.7, 1)


def assert_rows(table, masks):
    assert table.label.tolist() == list(masks)
    for row, (a, b) in zip(table.to_numpy(), masks.values(), strict=True):
        expected = brute.count_overlap(a, b) + brute.compute_surface_scores(
            a, b, SPACING, "deepmind"
        )
        assert row[3:].tolist() == pytest.approx(expected)


def score_surfaces(reference, prediction, **options):
    return fastseg.score(reference, prediction, SPACING, metrics=SURFACE_METRICS, **options)


def test_regions_may_overlap():
    regions = {"whole": [1, 2, 3], "core": [1, 3]}
    masks = {k: (np.isin(REFERENCE, ids), np.isin(PREDICTION, ids)) for k, ids in regions.items()}
    assert_rows(score_surfaces(REFERENCE, PREDICTION, labels=regions), masks)


def test_ignored_voxels_are_excluded_from_counts():
    kept = REFERENCE != 4
    masks = {i: ((i == REFERENCE) & kept, (i == PREDICTION) & kept) for i in (1, 2, 3, 4)}
    table = score_surfaces(REFERENCE, PREDICTION, ignore=4)
    assert table[["tp", "fp", "fn"]].to_numpy().tolist() == [
        brute.count_overlap(*m) for m in masks.values()
    ]
    accuracy = fastseg.score(REFERENCE, PREDICTION, metrics="accuracy", ignore=4).accuracy[0]
    assert accuracy == pytest.approx(np.equal(*masks[1])[kept].mean())


def test_the_prediction_may_use_the_ignored_id_for_a_label():
    options = {"labels": "a=1", "prediction_labels": "a=2", "ignore": 2}
    assert fastseg.dice([[0, 1, 1, 2]], [[0, 2, 2, 2]], **options) == 1


def test_prediction_labels_translate_ids():
    table = score_surfaces(
        REFERENCE, PREDICTION * 10, labels=[1, 2], prediction_labels={1: 10, 2: 30}
    )
    assert_rows(table, {1: (REFERENCE == 1, PREDICTION == 1), 2: (REFERENCE == 2, PREDICTION == 3)})


def test_a_tolerance_for_each_label():
    options = {"labels": [1, 2], "tolerances": {1: 1, 2: 3}, "metrics": "nsd,nsd@1,nsd@3"}
    table = fastseg.score(REFERENCE, PREDICTION, SPACING, **options)
    assert table.nsd.tolist() == [table["nsd@1"][0], table["nsd@3"][1]]
    assert table.nsd[0] != table["nsd@3"][0]


def test_structures_match_by_name_and_keep_their_overlaps():
    reference_items = {"Optic-Nerve": REFERENCE > 1, "lens": REFERENCE > 2, "eye": REFERENCE == 1}
    prediction_items = {"optic_nerve": (PREDICTION > 1) * 255, "Lens": PREDICTION > 2}
    masks = {
        "Optic-Nerve": (REFERENCE > 1, PREDICTION > 1),
        "eye": (REFERENCE == 1, PREDICTION < 0),
        "lens": (REFERENCE > 2, PREDICTION > 2),
    }
    assert_rows(score_surfaces(reference_items, prediction_items), masks)


def test_structures_against_a_label_map():
    names = {1: "liver", 2: "spleen"}
    masks = {i: (i == REFERENCE, i == PREDICTION) for i in names}
    assert_rows(
        score_surfaces(REFERENCE, {n: masks[i][1] for i, n in names.items()}, labels=names), masks
    )
    assert_rows(
        score_surfaces({n: masks[i][0] for i, n in names.items()}, PREDICTION, labels=names), masks
    )
    with pytest.raises(fastseg.InputError, match="labels"):
        score_surfaces(REFERENCE, {"liver": PREDICTION == 1})


def test_failures_get_the_worst_scores():
    settings = make_settings(metrics="dice,specificity,hd95,mcc,lesion_fn", spacing=1)
    methods = {"good": [[1, 0]], "none": None, "misshapen": [[1, 0, 0]], "nan": [[np.nan, 0]]}
    case = score_case([[1, 0]], methods, settings, Resources(1 << 30))
    assert [rows.status for rows in case.pairs.values()] == [
        ["ok"],
        ["missing"],
        *[["invalid"]] * 2,
    ]
    for method in list(methods)[1:]:
        assert case.pairs[method].values.tolist() == [[0, 0, np.inf, -1, 1]]
    assert "shape" in case.pairs["misshapen"].problems[0].cause
    with pytest.raises(fastseg.InputError, match="reference"):
        score_case([[np.nan, 0]], {"good": [[1, 0]]}, settings, Resources(1 << 30))


def test_label_name_is_refused_for_input_without_names():
    named = {"liver": REFERENCE == 1}
    for sides in (REFERENCE, PREDICTION), (named, PREDICTION), (REFERENCE, named):
        with pytest.raises(fastseg.InputError, match="liver cannot be found"):
            score_surfaces(*sides, labels=["liver"])
    assert fastseg.dice(named, REFERENCE * 2, labels=["liver"], prediction_labels="liver=2") == 1


@pytest.mark.parametrize(
    ("labels", "words"),
    [(None, "only the prediction has Segment_1"), (["liver"], "prediction is matched by name")],
)
def test_unmatched_names_are_reported(labels, words):
    methods = {"strange": {"Segment_1": [[1, 0]]}, "good": {"Liver": [[1, 0]]}}
    settings = make_settings(metrics="dice", labels=labels)
    pairs = score_case({"liver": [[1, 0]]}, methods, settings, Resources(1 << 30)).pairs
    assert words in str([*pairs["strange"].problems, *pairs["strange"].notes])
    assert not pairs["good"].notes


def make_image_with_swapped_ids():
    entries = '<Label Key="2">liver</Label><Label Key="1">spleen</Label>'
    table = f"<CaretExtension><LabelTable>{entries}</LabelTable></CaretExtension>"
    swapped = nibabel.Nifti1Image(np.uint8([0, 2, 1, 0, 0])[REFERENCE], np.eye(4))
    swapped.header.extensions.append(nibabel.nifti1.Nifti1Extension(0, table.encode()))
    return swapped


def test_stored_prediction_names_override_label_table_ids():
    swapped, labels = make_image_with_swapped_ids(), {1: "liver", 2: "spleen"}
    assert fastseg.dice(REFERENCE, swapped, labels=labels) == 1
    assert fastseg.dice({"liver": REFERENCE == 1}, swapped, labels={1: "liver"}) == 1
    assert fastseg.dice(REFERENCE, swapped, labels=labels, prediction_labels={1: 1, 2: 2}) == 0


def test_a_label_table_may_not_contradict_the_references_own():
    swapped = make_image_with_swapped_ids()
    with pytest.raises(fastseg.InputError, match="gives liver the id 2"):
        fastseg.dice(swapped, REFERENCE, labels={1: "liver"})
    for labels in ["liver"], {2: "liver"}:
        table = fastseg.score(swapped, swapped, metrics="dice", labels=labels)
        assert table.tp.tolist() == [(REFERENCE == 1).sum()]


def test_a_segments_value_is_not_the_id_of_another_name(tmp_path):
    segments = [("spleen", 0, 1), ("liver", 0, 2)]
    path = write_slicer(tmp_path / "a.seg.nrrd", [REFERENCE % 3], np.eye(4), segments)
    liver = REFERENCE % 3 == 2
    for sides in (path, liver), (liver, path), (path, path):
        table = fastseg.score(*sides, metrics="dice", labels={1: "liver"})
        assert table[["tp", "fp", "fn"]].to_numpy().tolist() == [[liver.sum(), 0, 0]]


def test_prediction_labels_and_tolerances_select_no_labels():
    reference, prediction = [[1, 0, 2, 2]], [[0, 0, 4, 4]]
    assert fastseg.dice(reference, prediction, prediction_labels="2=4") == 0.5
    with pytest.warns(UserWarning, match="no value for the labels 1"):
        table = fastseg.score(reference, [[0, 0, 2, 2]], 1, tolerances="2=1", metrics="dice,nsd")
    assert table[["label", "dice", "nsd"]].to_numpy().tolist() == [[1, 0, 0], [2, 1, 1]]
    with pytest.warns(UserWarning, match="another meaning"):
        assert fastseg.dice(reference, [[2, 0, 0, 0]], prediction_labels="1=2") == 0.5


def test_blank_tolerance_raises_input_error(tmp_path):
    (tmp_path / "t.csv").write_text("label,tolerance\n1,1.5\n2,\n")
    with pytest.raises(fastseg.InputError, match="line 3 has no tolerance for '2'"):
        make_settings(tolerances=tmp_path / "t.csv")


@pytest.mark.parametrize("labels", [None, [1, 2]])
def test_prediction_labels_apply_to_segments(labels, tmp_path):
    segments = [("a", 0, 1), ("b", 0, 2)]
    path = write_slicer(tmp_path / "p.seg.nrrd", [REFERENCE % 3], np.eye(4), segments)
    swapped = np.uint8([0, 2, 1])[REFERENCE % 3]
    assert fastseg.dice(swapped, path, labels=labels, prediction_labels="1=2,2=1") == 1


def test_names_match_without_separators_and_the_rest_are_listed():
    mask = [[1, 0]]
    reference = {"Spinal_Cord": mask, "rib_1_1": mask}
    with pytest.warns(
        UserWarning, match=r"reference has rib_1_1 .*; only the prediction has rib_11"
    ):
        dice = fastseg.dice(reference, {"SpinalCord": mask, "rib_11": mask}, average=None)
    assert dice.to_dict() == {"Spinal_Cord": 1, "rib_11": 0, "rib_1_1": 0}


def test_another_spacing_modifies_a_protocol():
    assert make_settings(protocol="kits23", spacing=1).protocol == "kits23 (modified)"
