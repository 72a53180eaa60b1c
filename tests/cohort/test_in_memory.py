"""Mappings, lists, DataFrames and Zarr groups score as the same voxels in files."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr

import fastseg
from tests.cohort.layouts import (
    METRICS,
    assert_drawn,
    get_values,
    make_labels,
    save_cohort,
    score_arrays,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*Rows in Run.problems"),
    pytest.mark.usefixtures("working_directory"),
]


def test_mappings_lists_and_data_frames_equal_directories():
    save_cohort("gt", 0)
    save_cohort("ours", 1)
    options = {"metrics": METRICS, "spacing": 1}
    expected = get_values(fastseg.score_cohort("gt", "ours", **options))
    paths = [{case: Path(side, f"{case}.nii.gz") for case in "abc"} for side in ("gt", "ours")]
    arrays = [{case: make_labels(seed + ord(case)) for case in "abc"} for seed in (0, 1)]
    for case, path in paths[0].items():
        os.makedirs(f"nested/{case}")
        shutil.copy(path, f"nested/{case}/seg.nii.gz")
    frame = pd.DataFrame({"reference": paths[0], "prediction": paths[1]})
    for sides in [
        paths,
        arrays,
        (arrays[0], {"ours": arrays[1]}),
        ("gt", paths[1]),
        ("gt", arrays[1]),
        (paths[0], "ours"),
        (list(paths[0].values()), list(paths[1].values())[::-1]),
        (list(Path("nested").glob("*/*")), ["ours"]),
        [list(side.values()) for side in arrays],
        [frame],
        [frame.rename_axis("case")],
    ]:
        assert get_values(fastseg.score_cohort(*sides, **options)) == expected
    with pytest.raises(fastseg.FastsegError, match="equal length"):
        fastseg.score_cohort(list(arrays[0].values()), [arrays[1]["a"]])


def test_arrays_are_drawn_and_never_resumed():
    references, prediction = {"a": make_labels(0)}, make_labels(1)
    assert_drawn(fastseg.score_cohort(references, {"a": prediction}, out="r"))
    prediction[:] = references["a"]
    assert set(fastseg.score_cohort(references, {"a": prediction}, out="r").scores["dice"]) == {1}
    with pytest.raises(fastseg.FastsegError, match="in memory"):
        fastseg.open_run("r").export_errors("a", "errors")


def test_a_zarr_group_of_masks_holds_structures():
    masks = [{"liver": labels == 1, "spleen": labels == 2} for labels in map(make_labels, (0, 1))]
    group = zarr.open_group("case.zarr", mode="w")
    for name, mask in masks[0].items():
        group[name] = mask.astype(np.uint8)
    for source in (group, "case.zarr"):
        assert score_arrays(source, masks[1]) == score_arrays(*masks)
    group["intensity"] = make_labels(0) * 40
    with pytest.raises(fastseg.InputError, match="contains 3 images"):
        score_arrays(group, masks[1])


def test_a_run_displays_its_means_and_problems_as_escaped_html():
    references = {"<b>a": make_labels(0), "b": make_labels(0)}
    run = fastseg.score_cohort(references, {"<script>": {"b": make_labels(0)}})
    html = run._repr_html_()
    assert all(text in html for text in ("0.500", "it has no prediction", "&lt;b&gt;a", ">all<"))
    assert "<script>" not in html
    assert run.show_report(worst=0)._repr_html_().count("<") == 2


def test_a_method_may_be_named_like_a_case():
    def list_methods(references, predictions):
        scores = fastseg.score_cohort(references, predictions, metrics="dice", workers=1).scores
        assert set(scores["dice"]) == {1}
        return scores["method"].unique().tolist()

    mask = np.ones((2, 2, 2), np.uint8)
    cases = {"1": mask, "2": mask}
    structures = {"1": cases, "2": cases}
    assert list_methods(cases, {"1": cases, "ours": cases}) == ["1", "ours"]
    assert list_methods([mask], {"0": [mask], "1": [mask]}) == ["0", "1"]
    assert list_methods(structures, {"1": structures}) == ["1"]
    assert list_methods(structures, structures) == ["prediction"]
    with pytest.raises(fastseg.FastsegError, match="may be a method or a case"):
        list_methods(cases, structures)
