import os
import unicodedata

import fsspec
import pytest

from fastseg.cohort.discovery import affixes
from fastseg.cohort.discovery.pairing import find_images, pair_files
from fastseg.errors import FastsegError


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_files(*paths):
    for path in " ".join(paths).split():
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        if not path.endswith("/"):
            open(path, "w").close()


def make_relative(files):
    if isinstance(files, dict):
        return {name: make_relative(path) for name, path in files.items()}
    return files and os.path.relpath(files)


def get_predictions(cohort, method=None):
    return {
        case.id: make_relative(case.predictions[method or cohort.methods[0]])
        for case in cohort.cases
    }


def get_causes(cohort):
    return [(problem.method, problem.case, problem.cause) for problem in cohort.problems]


def test_directories_pair_across_formats_and_ignore_other_files():
    create_files(
        "gt/0001.nii.gz gt/NA.nrrd gt/c10.mha gt/c2.hdr gt/c2.img gt/._NA.nrrd gt/README.md"
    )
    create_files(
        "p/0001.NII.GZ p/NA.zarr/zarr.json p/c10.nii p/c2.npy p/dataset.json p/plans.json p/logs/"
    )
    cohort = pair_files("gt/", "p/")
    assert list(get_predictions(cohort).items()) == [
        ("0001", "p/0001.NII.GZ"),
        ("c2", "p/c2.npy"),
        ("c10", "p/c10.nii"),
        ("NA", "p/NA.zarr"),
    ]
    assert (cohort.methods, cohort.problems, cohort.rule) == (("p",), [], "by name")
    assert os.path.isabs(cohort.cases[0].reference)


@pytest.mark.parametrize(
    ("reference_format", "prediction_format"),
    [
        ("c_{}", "c_{}_pred"),
        ("c_{}", "pred_c_{}"),
        ("c_{}", "unet-c_{}-fold0"),
        ("c_{}_gt", "c_{}"),
        ("c_{}_seg", "c_{}_pred"),
        ("gt_{}", "pred_{}"),
        ("label{}", "img{}"),
        ("amos_{}", "amos_{}_0000"),
        ("{}", "{}pred"),
    ],
)
@pytest.mark.parametrize("numbers", [["1", "2", "11"], ["0001"]])
def test_common_affix_is_detected(reference_format, prediction_format, numbers):
    create_files(
        *(
            f"gt/{reference_format.format(n)}.nii p/{prediction_format.format(n)}.nii"
            for n in numbers
        )
    )
    cohort = pair_files("gt", "p")
    assert get_predictions(cohort) == {
        reference_format.format(n): f"p/{prediction_format.format(n)}.nii" for n in numbers
    }
    assert "NAME" in cohort.rule


@pytest.mark.parametrize(
    ("reference_format", "prediction_format"),
    [
        ("a b", "c d"),
        ("case_01", "case_02"),
        ("train_1 train_2", "test_1 test_2"),
        ("amos_0001 amos_0002", "amos_0003 amos_0004"),
        ("case_1 case_2", "case_11 case_21"),
        ("p1-000 p2-000", "p1-001 p2-001"),
        ("1 2 3", "case_7_v2"),
        ("1 2 3", "case_7_2"),
        ("12 13", "12b 13b"),
        ("a b", "a_pred b_pred a_prob b_prob"),
    ],
)
def test_unrelated_names_are_not_paired_by_order(reference_format, prediction_format):
    create_files(*(f"gt/{name}.nii" for name in reference_format.split()))
    create_files(*(f"p/{name}.nii" for name in prediction_format.split()))
    with pytest.raises(FastsegError, match=r"template.*manifest"):
        pair_files("gt", "p")


def test_missing_and_extra_predictions_are_reported():
    create_files("gt/a.nii gt/b.nii gt/c.nii p/a_pred.nii p/b_pred.nii p/z_pred.nii p/mean.nii")
    cohort = pair_files("gt", "p")
    assert get_predictions(cohort) == {"a": "p/a_pred.nii", "b": "p/b_pred.nii", "c": None}
    assert get_causes(cohort) == [
        ("p", "c", "it has no prediction"),
        ("p", "mean", "it has no reference"),
        ("p", "z_pred", "it has no reference"),
    ]


def test_duplicate_case_files_are_reported_as_problems():
    create_files("gt/a.nii gt/b.nii gt/c.nii gt/c.mha p/a.nii p/a.nii.gz p/b.nii p/c.nii")
    cohort = pair_files("gt", "p")
    assert get_predictions(cohort) == {"a": None, "b": "p/b.nii"}
    assert [(p.method, p.case) for p in cohort.problems] == [("", "c"), ("p", "a")]
    assert get_predictions(pair_files("gt/{case}.nii", "p/{case}.nii.gz"))["a"] == "p/a.nii.gz"


def test_npz_files_are_selected_only_for_probabilities():
    create_files("gt/a.nii.gz p/a.nii.gz p/a.npz p/a.pkl p/a.png")
    assert get_predictions(pair_files("gt", "p")) == {"a": "p/a.nii.gz"}
    assert get_predictions(pair_files("gt", "p", probabilities=True)) == {"a": "p/a.npz"}


def test_nfc_and_nfd_file_names_are_paired():
    create_files("gt/é.nii", unicodedata.normalize("NFD", "p/é.nii"))
    assert get_predictions(pair_files("gt", "p"))["é"]


def test_single_volumes_pair_regardless_of_names():
    create_files("ref.nii.gz pred.mha other.nii store/zarr.json store/c/0 model/out.zarr/.zarray")
    assert get_predictions(pair_files("ref.nii.gz", "pred.mha"), "pred") == {"ref": "pred.mha"}
    assert pair_files("ref.nii.gz", ["pred.mha", "other.nii"]).methods == ("pred", "other")
    assert get_predictions(pair_files("store", "model/out.zarr/"), "model") == {
        "store": "model/out.zarr"
    }


def test_shell_expanded_globs_are_rejected():
    create_files("gt/a.nii gt/b.nii p/a.nii p/b.nii")
    with pytest.raises(FastsegError, match="quote each pattern"):
        pair_files("gt/a.nii", ["gt/b.nii", "p/a.nii", "p/b.nii"])


@pytest.mark.parametrize(
    ("files", "template", "case"),
    [
        ("gt/B-1/B-1-seg.nii.gz gt/B-1/B-1-t1c.nii.gz", "gt/{case}/{case}-seg.nii.gz", "B-1"),
        ("gt/k/segmentation.nii.gz gt/k/imaging.nii.gz", "gt/{case}/segmentation.nii.gz", "k"),
        ("gt/k/segmentation.nii.gz gt/k/imaging.nii.gz", "gt/*/segmentation.nii.gz", "k"),
        (
            "gt/P_1/s_2/SEG.nii.gz gt/P_1/s_2/CT.nii.gz",
            "gt/{patient}/{study}/SEG.nii.gz",
            "P_1_s_2",
        ),
        ("gt/sub-1/ses-2/anat/sub-1_ses-2_dseg.nii.gz", "gt/**/{case}_dseg.nii.gz", "sub-1_ses-2"),
        ("gt/sub-1/anat/sub-1_desc-x_dseg.nii.gz", "gt/{case}/anat/{case}_*_dseg.nii.gz", "sub-1"),
        ("gt/north/a.NII.GZ", "gt/{site}/{case}.nii.gz", "a"),
        ("gt/a.zarr/labels/m/zarr.json", "gt/{case}.zarr/labels/m", "a"),
        ("gt/a.nrrd gt/b.mha", "gt/*.nrrd", "a"),
    ],
)
def test_templates_and_globs_yield_expected_cases(files, template, case):
    create_files(files, f"p/{case}.nii")
    cohort = pair_files(template, "p")
    assert get_predictions(cohort) == {case: f"p/{case}.nii"}
    assert files.startswith(make_relative(cohort.cases[0].reference))


def test_custom_template_fields_pair_by_name_in_any_order():
    create_files("gt/a/t1/seg.nii gt/b/t1/seg.nii p/t1/a.nii p/t2/b.nii")
    cohort = pair_files("gt/{case}/{visit}/seg.nii", "p/{visit}/{case}.nii")
    assert get_predictions(cohort) == {"a_t1": "p/t1/a.nii", "b_t1": None}


def test_label_field_groups_one_file_per_structure():
    create_files("gt/c_1/seg/liver.nii gt/c_1/seg/kidney_left.nii p/c_1_kidney_left.nii")
    cohort = pair_files("gt/{case}/seg/{label}.nii", "p/{case}_{label}.nii")
    assert sorted(cohort.cases[0].reference) == ["kidney_left", "liver"]
    assert get_predictions(cohort) == {"c_1": {"kidney_left": "p/c_1_kidney_left.nii"}}
    assert [case.id for case in pair_files("gt/c_1/seg/{label}.nii", "p/{label}.nii").cases] == [
        "seg"
    ]
    with pytest.raises(FastsegError, match="ambiguous"):
        pair_files("p/{case}_{label}.nii", "p")


def test_nested_reference_directory_error_suggests_a_template():
    create_files("gt/B-1/B-1-seg.nii.gz gt/B-1/B-1-flair.nii.gz p/B-1.nii.gz")
    with pytest.raises(FastsegError, match=r"'gt/\{case\}/\{case\}-seg.nii.gz'"):
        pair_files("gt/", "p")


@pytest.mark.parametrize(
    ("files", "template"),
    [
        ("s1/ct.nii s1/segs/liver.nii s1/segs/lung.nii", "{case}/segs/{label}.nii"),
        ("s1/ct.nii s1/gt.nii", "{case}/gt.nii"),
        (" ".join(f"s1/organ{n}.nrrd" for n in range(9)), "{case}/{label}.nrrd"),
        ("p1/may/CT.nii p1/may/SEG.nii p2/june/SEG.nii", "{case}/{study}/SEG.nii"),
        ("s1/anat/s1_dseg.nii s2/ses-1/anat/s2_ses-1_dseg.nii", "**/anat/{case}_dseg.nii"),
    ],
)
def test_suggested_template_matches_every_mask_and_no_scan(files, template):
    create_files("p/a.nii", *(f"gt/{file}" for file in files.split()))
    with pytest.raises(FastsegError) as raised:
        pair_files("gt", "p")
    assert f"'gt/{template}'" in str(raised.value)


@pytest.mark.parametrize(
    "arguments", [["t/{method}/{case}.nii"], ["t/{method}/"], ["t/t1", "t/t2", "t/t10"]]
)
def test_unpairable_method_does_not_affect_other_methods(arguments):
    create_files(
        "gt/a.nii gt/b.nii t/t1/a.nii t/t1/b.nii t/t2/ t/t10/x.nii t/.git/a.nii t/notes.txt"
    )
    cohort = pair_files("gt", arguments)
    assert cohort.methods == ("t1", "t2", "t10")
    assert get_predictions(cohort, "t1") == {"a": "t/t1/a.nii", "b": "t/t1/b.nii"}
    assert get_predictions(cohort, "t2") == get_predictions(cohort, "t10") == {"a": None, "b": None}
    assert [problem.method for problem in cohort.problems if not problem.case] == ["t2", "t10"]


def test_unreadable_method_directory_does_not_affect_other_methods(monkeypatch):
    create_files("gt/a.nii t/open/a.nii t/locked/a.nii")
    scandir = os.scandir

    def scan_or_deny(path):
        if str(path).endswith("locked"):
            raise PermissionError("Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_or_deny)
    cohort = pair_files("gt", "t/{method}")
    assert (get_predictions(cohort, "open"), get_predictions(cohort, "locked")) == (
        {"a": "t/open/a.nii"},
        {"a": None},
    )
    assert "Permission denied" in cohort.problems[-1].cause


def test_reference_directory_is_excluded_from_methods():
    create_files("d/gt/a.nii d/ours/a.nii")
    assert pair_files("d/gt", "d/{method}/{case}.nii").methods == ("ours",)


def test_method_names_are_derived_from_paths():
    create_files("gt/a.nii unet/pred/a.nii swin/pred/a.nii lr=3/a.nii")
    assert pair_files("gt", ["unet/pred", "swin/pred/{case}.nii"]).methods == (
        "unet/pred",
        "swin/pred",
    )
    assert pair_files("gt", ["best=unet/pred", "lr=3", "x=lr=3"]).methods == ("best", "lr=3", "x")
    for twice in (["unet/pred", "unet/pred/"], ["x=unet/pred", "x=swin/pred"]):
        with pytest.raises(FastsegError, match="Duplicate method name"):
            pair_files("gt", twice)


@pytest.mark.parametrize("typo", ["typo", "typo.nii.gz", "typo/{case}.nii", "typo.zarr"])
def test_nonexistent_path_raises_an_error(typo):
    create_files("gt/a.nii")
    for arguments in (("gt", ["gt", typo]), (typo, "gt")):
        with pytest.raises(FastsegError, match=r"no file or directory .*typo"):
            pair_files(*arguments)
    assert os.listdir() == ["gt"]


def test_urls_are_listed_and_paired(tmp_path):
    root = f"memory://{tmp_path.name}"
    for name in ("gt/a.zarr", "gt/b.zarr", "p/a.zarr", "p/b"):
        fsspec.filesystem("memory").pipe(f"{root}/{name}/zarr.json", b"{}")
    for reference in (f"{root}/gt/", root + "/gt/{case}.zarr"):
        cases = pair_files(reference, f"{root}/p").cases
        assert [case.predictions["p"] for case in cases] == [f"{root}/p/a.zarr", f"{root}/p/b"]
    assert pair_files(f"{root}/gt/a.zarr", f"{root}/p/b").cases[0].reference == f"{root}/gt/a.zarr"


def test_affix_candidates_are_drawn_from_a_sample_of_names(monkeypatch):
    calls = []
    iterate_splits = affixes._iterate_splits
    monkeypatch.setattr(
        affixes, "_iterate_splits", lambda name: calls.append(name) or iterate_splits(name)
    )
    names = {f"case_{number}" for number in range(10_000)}
    pairs, _ = affixes.match_names(names, {f"{name}_pred" for name in names})
    assert pairs == {name: f"{name}_pred" for name in names}
    assert len(calls) < 1.1 * len(names)


def test_find_images_returns_the_first_channel():
    create_files("im/a_0001_0000.nii im/a_0001_0001.nii im/a_0002_0000.nii im/a_0002_0001.nii")
    assert make_relative(find_images("im", ["a_0001", "a_0002", "a_0003"])) == {
        "a_0001": "im/a_0001_0000.nii",
        "a_0002": "im/a_0002_0000.nii",
    }
    assert make_relative(find_images("im/{case}_0001.nii", ["a_0001"])) == {
        "a_0001": "im/a_0001_0001.nii"
    }


def pair_manifest(text):
    create_files("d/gt/1.nii d/gt/2.nii d/x/1.nii d/x/2.nii d/y/1.nii d/im/1.nii")
    with open("d/m.csv", "w", encoding="utf-8", newline="") as file:
        file.write(text)
    return pair_files("d/m.csv")


@pytest.mark.parametrize(
    "text",
    [
        "case,reference,X,Y,site,image\n01,gt/1.nii,x/1.nii,y/1.nii,a,im/1.nii\nNA,gt/2.nii,x/2.nii",
        "case,method,reference,prediction\n01,X,gt/1.nii,x/1.nii\n01,Y,gt/1.nii,y/1.nii\n"
        "NA,X,gt/2.nii,x/2.nii\n",
        "\ufeffOur cases, all sites;;;\r\n;;;\r\nCase ID; Reference ;X;Y\r\n"
        '01;gt\\1.nii;"x\\1.nii";y\\1.nii\r\n\r\nNA;gt\\2.nii;x\\2.nii;\r\n',
    ],
)
def test_manifest_layouts_yield_expected_pairs(text):
    cohort = pair_manifest(text)
    assert cohort.methods == ("X", "Y")
    assert get_predictions(cohort, "X") == {"01": "d/x/1.nii", "NA": "d/x/2.nii"}
    assert get_predictions(cohort, "Y") == {"01": "d/y/1.nii", "NA": None}


def test_manifest_lists_one_file_per_structure():
    rows = "case,label,reference,prediction\na,1,gt/1.nii,x/1.nii\na,2,gt/2.nii,x/2.nii"
    template = "case,reference,prediction\na,gt/{label}.nii,x/{label}.nii"
    for text in (rows, template):
        assert get_predictions(pair_manifest(text)) == {"a": {"1": "d/x/1.nii", "2": "d/x/2.nii"}}


def test_manifest_diagnosis_column_is_not_a_structure_column():
    cohort = pair_manifest("case,label,reference,prediction\n# a note\na,benign,gt/1.nii,x/1.nii")
    assert get_predictions(cohort) == {"a": "d/x/1.nii"}


def test_manifest_resolves_nfc_and_nfd_paths():
    create_files("d/é.nii")
    text = unicodedata.normalize("NFD", "reference,prediction\né.nii,é.nii")
    assert get_predictions(pair_manifest(text)) == {"é": "d/é.nii"}


def test_invalid_manifest_rows_are_reported_as_problems():
    cohort = pair_manifest(
        "case,reference,prediction\na,gt/1.nii,x/1.nii\na,gt/1.nii,y/1.nii\n"
        "b,gt/2.nii,x/9.nii\nc,gt/9.nii,x/1.nii\nd,gt/2.nii,x/2.nii"
    )
    assert get_predictions(cohort) == {"a": None, "b": None, "d": "d/x/2.nii"}
    assert [problem.case for problem in cohort.problems] == ["c", "a", "b"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\ngt/1.nii,x/1.nii", "needs a header"),
        ("case,reference,prediction\n", "no rows"),
        ("case,reference,prediction\n,gt/1.nii,x/1.nii", "line 2 has no case"),
        ("case,reference,prediction\na,gt/1.nii,x/1.nii,y", "line 2 has more cells"),
        ("reference,prediction\ngt/1.nii,x/1.nii\ny/1.nii,x/2.nii", "`case` column"),
        ("case,reference\na,gt/1.nii", "No predictions"),
    ],
)
def test_invalid_manifest_error_names_the_cause(text, message):
    with pytest.raises(FastsegError, match=message):
        pair_manifest(text)
