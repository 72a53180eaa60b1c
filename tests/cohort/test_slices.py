"""Numbered 2D images score as the volume that they form."""

import pandas as pd
import pytest
from PIL import Image

import fastseg
from tests.cohort.layouts import (
    METRICS,
    assert_drawn,
    get_values,
    make_labels,
    run_command,
    save_nifti,
    save_slices,
    score_arrays,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*Rows in Run.problems"),
    pytest.mark.usefixtures("working_directory"),
]


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("c_1/{}.png", "{case}/{slice}.png"),
        ("c_1/s7_{}.tif", "{case}/{slice}"),
        ("c_1_{}.png", "{case}_{slice}.png"),
    ],
)
def test_slices_stack_in_numeric_order(name, template):
    reference, prediction = make_labels(0), make_labels(1)
    save_slices(f"gt/{name}", reference)
    save_slices(f"ours/{name}", prediction)
    options = {"metrics": METRICS, "spacing": (3, 1, 2)}
    run = fastseg.score_cohort(f"gt/{template}", f"ours/{template}", **options)
    expected = score_arrays(reference, prediction, (3, 1, 2))
    assert get_values(run, case="c_1") == expected
    fastseg.convert(f"ours/{template}", "stores")
    assert get_values(fastseg.score_cohort(f"gt/{template}", "stores", **options)) == expected


def test_the_suggested_slice_template_scores_and_draws():
    save_slices("gt/a/mask_{}.png", make_labels(0))
    save_slices("ours/a/mask_{}.png", make_labels(1))
    with pytest.raises(fastseg.FastsegError, match="template 'gt/") as error:
        fastseg.score_cohort("gt", "ours")
    template = str(error.value).split("'")[1]
    run = fastseg.score_cohort(template, template.replace("gt", "ours"), metrics=METRICS, spacing=1)
    assert get_values(run) == score_arrays(make_labels(0), make_labels(1))
    assert_drawn(run)
    manifest = pd.DataFrame({"case": ["a"], "gt": "gt/a/{slice}.png", "pred": "ours/a/{slice}.png"})
    assert get_values(fastseg.score_cohort(manifest, metrics=METRICS, spacing=1)) == get_values(run)


def test_irregular_slices_are_problems():
    labels = make_labels(0)[:3]
    for case, numbers in {"shifted": ([0, 1, 2], [1, 2, 3]), "gap": ([1, 2, 10],) * 2}.items():
        save_slices(f"gt/{case}/{{}}.png", labels, numbers[0])
        save_slices(f"ours/{case}/{{}}.png", labels, numbers[1])
    for case in ("shape", "text", "twice"):
        for side in ("gt", "ours"):
            save_slices(f"{side}/{case}/{{}}.png", labels)
    save_slices("ours/shape/{}.png", labels[:1, 1:])
    save_slices("ours/text/preview.png", labels[:1])
    save_slices("ours/twice/0{}.png", labels[:1])
    sides = "gt/{case}/{slice}.png", "ours/{case}/{slice}.png"
    run = fastseg.score_cohort(*sides, metrics=METRICS, spacing=1)
    causes = dict(run.problems[["case", "cause"]].to_numpy().tolist())
    expected = {
        "shifted": "slice 0",
        "gap": "10 follows 2",
        "shape": "shape differs",
        "text": "no number",
        "twice": "duplicate slice 0",
    }
    assert {case: text for case, text in expected.items() if text in causes[case]} == expected
    assert run.scores["dice"].tolist() == [1, 1] + [0] * 8
    assert run.scores["hd95"][:2].isna().all()
    assert [problem.case for problem in fastseg.convert(sides[0], "stores").problems] == ["gap"]


def test_default_metrics_without_a_spacing_are_the_overlap_ones(caplog):
    labels = make_labels(0)
    table = fastseg.score(Image.fromarray(labels[1]), labels[2])
    assert list(table)[6:] == ["dice", "iou"]
    assert "spacing=" in caplog.text
    with pytest.raises(fastseg.InputError, match="no voxel spacing"):
        fastseg.score(labels, labels, metrics="dice,hd")
    save_slices("gt/{}.png", labels[1:3])
    save_slices("ours/{}.png", labels[3:5])
    for command in ("score", "check"):
        result = run_command(command, "gt", "ours")
        assert (result.exit_code, "--spacing" in result.output + caplog.text) == (0, True)
    assert "hd95" in fastseg.score_cohort("gt", "ours", spacing=1).scores
    for side in ("gt", "ours"):
        save_nifti(f"{side}/2.nii.gz", labels)
    assert len(fastseg.score_cohort("gt", "ours").problems) == 2
