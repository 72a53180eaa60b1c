import nibabel
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from PIL import Image
from scipy import ndimage

import fastseg
from fastseg.report.file_names import make_file_stem
from tests.brute import make_blobs
from tests.helpers import invoke_cli, save_nifti

AFFINE = np.array([[0, -0.5, 0, 9], [0, 0, 2, -4], [1.5, 0, 0, 7], [0, 0, 0, 1]])
REFERENCE = make_blobs(0, (14, 70, 9), smooth=2).astype(np.uint8)
PREDICTION = np.roll(REFERENCE, (1, 3), (0, 1))


def score_pair(directory, reference=REFERENCE, prediction=PREDICTION, affine=AFFINE, **options):
    save_nifti(directory / "gt" / "a.nii.gz", reference, AFFINE)
    save_nifti(directory / "ours" / "a.nii.gz", prediction, affine)
    options = {"metrics": "dice,hd", "out": directory / "run"} | options
    return fastseg.score_cohort(directory / "gt", directory / "ours", **options)


def read_volume(directory, kind, layer=1, case="a"):
    suffix = f"_{layer}" if layer > 1 else ""
    return np.asarray(nibabel.load(directory / f"{case}_ours_{kind}{suffix}.nii.gz").dataobj)


def assert_counts_equal_scores(run, directory, case="a"):
    table = pd.read_csv(directory / f"{case}_ours_labels.csv")
    counts = [
        [
            (read_volume(directory, kind, row.layer, case) == row.value).sum()
            for kind in ("false_positives", "false_negatives")
        ]
        for row in table.itertuples()
    ]
    expected = run.scores.loc[run.scores["case"] == case, ["fp", "fn"]].to_numpy()
    assert counts == expected.tolist()
    assert expected.any()
    return table


def test_command_writes_errors_on_the_reference_grid(tmp_path):
    flipped = nibabel.Nifti1Image(PREDICTION, AFFINE).as_reoriented([[2, -1], [0, 1], [1, -1]])
    labels = {1: 'left "upper" lobe', 2: "b", 3: "c"}
    score_pair(tmp_path, REFERENCE, np.asarray(flipped.dataobj), flipped.affine, labels=labels)
    out = tmp_path / "errors"
    result = invoke_cli("export-errors", tmp_path / "run", "a", "--out", out)
    assert sorted(result.stdout.splitlines()) == sorted(map(str, out.iterdir()))
    differs = REFERENCE != PREDICTION
    assert (read_volume(out, "false_positives") == PREDICTION * differs).all()
    assert (read_volume(out, "false_negatives") == REFERENCE * differs).all()
    expected = sitk.ReadImage(tmp_path / "gt" / "a.nii.gz")
    for path in out.glob("*.nii.gz"):
        assert np.allclose(nibabel.load(path).affine, AFFINE)
        assert sitk.ReadImage(path).IsSameImageGeometryAs(expected)
    assert "\n1 left_upper_lobe 255 64 64 255\n" in (out / "a_ours_slicer.ctbl").read_text()
    assert '\n1 255 64 64 1 1 1 "left upper lobe"\n' in (out / "a_ours_itksnap.txt").read_text()


@pytest.mark.parametrize("convention", ["deepmind", "monai", "itk"])
def test_regions_with_an_ignore_label_match_counts_and_hd(tmp_path, convention):
    reference = REFERENCE.copy()
    reference[:, 20:25] = 9
    options = {"labels": "WT=1+2+3,TC=1+3,ED=2", "ignore": 9, "convention": convention}
    run = score_pair(tmp_path, reference, **options)
    run.export_errors("a", out := tmp_path / "errors")
    assert assert_counts_equal_scores(run, out)["layer"].tolist() == [1, 2, 2]
    for label, hd in run.scores[["label", "hd"]].to_numpy():
        run.export_errors("a", out, labels=[label])
        volumes = [read_volume(out, f"{side}_distances") for side in ("reference", "prediction")]
        assert np.max(volumes) == pytest.approx(hd)
    assert not list(out.glob("*_2.nii.gz"))


def test_distances_equal_a_distance_transform(tmp_path):
    run = score_pair(tmp_path, convention="monai")
    run.export_errors("a", tmp_path / "errors", labels="2")
    reference, prediction = (
        (array == 2) & ~ndimage.binary_erosion(array == 2) for array in (REFERENCE, PREDICTION)
    )
    expected = ndimage.distance_transform_edt(~reference, (1.5, 0.5, 2)) * prediction
    assert np.allclose(read_volume(tmp_path / "errors", "prediction_distances"), expected)


def test_overlapping_structure_files_get_separate_layers(tmp_path):
    for side, array in {"gt": REFERENCE, "ours": PREDICTION}.items():
        for name, mask in {"organ": array > 0, "tumor": array == 1}.items():
            save_nifti(tmp_path / side / "a" / f"{name}.nii.gz", mask.astype(np.uint8), AFFINE)
    gt, ours = (f"{tmp_path}/{side}/{{case}}/{{label}}.nii.gz" for side in ("gt", "ours"))
    run = fastseg.score_cohort(gt, {"ours": ours})
    run.export_errors("a", tmp_path / "errors")
    assert assert_counts_equal_scores(run, tmp_path / "errors")["layer"].tolist() == [1, 2]
    with pytest.raises(fastseg.FastsegError, match="outside the inputs"):
        run.export_errors("a", tmp_path / "ours" / "a")


def test_resampled_false_positives_outside_the_reference_are_kept(tmp_path):
    affine = AFFINE @ nibabel.affines.from_matvec(np.eye(3), [-3.2, 0, 0])
    run = score_pair(tmp_path, affine=affine, resample="nearest")
    paths = run.export_errors("a", tmp_path / "errors")
    assert_counts_equal_scores(run, tmp_path / "errors")
    assert np.allclose(nibabel.load(paths[0]).affine @ [3, 0, 0, 1], AFFINE[:, 3])


def test_missing_prediction_is_exported_as_empty(tmp_path):
    save_nifti(tmp_path / "gt" / "b.nii.gz", REFERENCE, AFFINE)
    with pytest.warns(UserWarning, match="Missing or invalid"):
        run = score_pair(tmp_path)
    run.export_errors("b", out := tmp_path / "errors")
    assert (read_volume(out, "false_negatives", case="b") == REFERENCE).all()
    distances = read_volume(out, "reference_distances", case="b")
    assert distances.max() == pytest.approx(run.cases["diagonal_mm"][0])


def test_png_without_a_spacing_keeps_its_axes(tmp_path):
    for side, array in {"gt": REFERENCE, "ours": PREDICTION}.items():
        (tmp_path / side).mkdir()
        Image.fromarray(array[..., 4]).save(tmp_path / side / "a.png")
    run = fastseg.score_cohort(tmp_path / "gt", tmp_path / "ours", metrics="dice")
    run.export_errors("a", out := tmp_path / "errors")
    expected = (REFERENCE * (REFERENCE != PREDICTION))[..., 4]
    assert np.array_equal(read_volume(out, "false_negatives"), expected)
    assert not list(out.glob("*distances*"))


def test_invalid_requests_and_changed_files_are_refused(tmp_path):
    run, out = score_pair(tmp_path), tmp_path / "errors"
    save_nifti(tmp_path / "ours" / "a.nii.gz", REFERENCE, AFFINE)
    for case, options, message in [
        ("b", {}, "no scored case 'b'"),
        ("a", {"method": "x"}, "no method 'x'"),
        ("a", {"labels": "1,7"}, "no label '7'"),
        ("a", {}, "have changed"),
    ]:
        with pytest.raises(fastseg.FastsegError, match=message):
            run.export_errors(case, out, **options)
    assert not out.exists()


def test_file_stems_are_portable_and_unique():
    stems = [make_file_stem(case, "m") for case in ("../a", "a/b", "a:b", "肝" * 99, "肝" * 98)]
    assert len(set(stems)) == 5
    assert all(len(stem.encode()) < 99 and not {"/", ":"} & set(stem) for stem in stems)
    assert make_file_stem("case_07", "left kidney") == "case_07_left-kidney"
