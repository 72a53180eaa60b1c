import numpy as np
import pytest

from tests.helpers import invoke_cli, save_nifti

MASK = (np.random.default_rng(0).random((30, 30, 30)) < 0.5).astype(np.uint8)


@pytest.fixture(autouse=True)
def write_cohort(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory, suffix in (("gt", ""), ("ours", "_pred")):
        for case in "abcd":
            save_nifti(f"{directory}/{case}{suffix}.nii.gz", MASK)


def invoke_check(*options):
    result = invoke_cli("check", "gt", "ours", "--workers", "1", *options)
    return result.exit_code, result.output


@pytest.mark.parametrize("options", [[], ["--deep"], ["--deep", "--protocol", "brats2023-gli"]])
def test_valid_cohort_exits_0_and_writes_nothing(tmp_path, options):
    before = sorted(tmp_path.rglob("*"))
    status, text = invoke_check(*options)
    assert status == 0
    assert "4 cases and 1 method, paired by name, NAME with NAME_pred." in text
    assert "No problems" in text
    assert sorted(tmp_path.rglob("*")) == before


def test_list_shows_every_case():
    assert "d_pred" not in invoke_check()[1]
    assert "d_pred" in invoke_check("--list")[1]


@pytest.mark.parametrize("options", [[], ["--deep"]])
def test_each_problem_in_the_headers_is_shown_once(tmp_path, options):
    (tmp_path / "ours/a_pred.nii.gz").rename(tmp_path / "ours/z_pred.nii.gz")
    save_nifti("ours/b_pred.nii.gz", MASK, np.diag([2, 1, 1, 1]))
    (tmp_path / "gt/c.nii.gz").write_bytes(b"")
    status, text = invoke_check(*options)
    assert status == 1
    for part in ("no prediction", "no reference", "--resample nearest", "0 bytes", "4 problems"):
        assert text.count(part) == 1, text


def test_resample_option_accepts_grid_mismatch():
    save_nifti("ours/b_pred.nii.gz", MASK, np.diag([2, 1, 1, 1]))
    status, text = invoke_check("--resample", "nearest")
    assert status == 0
    assert "nearest neighbor (1 of 4 pairs)" in text


def test_shear_matters_only_for_distances():
    sheared = np.eye(4)
    sheared[0, 1] = 0.3
    for path in ("gt/a.nii.gz", "ours/a_pred.nii.gz"):
        save_nifti(path, MASK, sheared)
    assert "sheared" in invoke_check("--deep")[1]
    assert invoke_check("--metrics", "dice")[0] == 0


def test_only_a_deep_check_reads_the_voxels(tmp_path):
    save_nifti("ours/a_pred.nii.gz", MASK * 255)
    save_nifti("ours/b_pred.nii.gz", MASK * np.float32(0.7))
    truncated_path = tmp_path / "ours/c_pred.nii.gz"
    truncated_path.write_bytes(truncated_path.read_bytes()[:-200])
    assert invoke_check()[0] == 0
    status, text = invoke_check("--deep")
    assert status == 1
    for part in ("0 and 255", "--threshold", "ours, c: ", "3 problems"):
        assert part in text


def test_cohort_without_readable_reference_exits_2(tmp_path):
    for path in tmp_path.glob("gt/*"):
        path.write_bytes(b"")
    assert invoke_check()[0] == invoke_check("--deep")[0] == 2
    status, text = invoke_check("typo")
    assert status == 2
    assert "no file or directory" in text


def test_scans_are_matched_before_frames_are_split():
    for case in "abcd":
        save_nifti(f"ct/{case}.nii.gz", MASK)
        for path in (f"gt/{case}.nii.gz", f"ours/{case}_pred.nii.gz"):
            save_nifti(path, np.stack([MASK, MASK], axis=-1))
    options = "--split-frames", "--images", "ct"
    invoke_cli("score", "gt", "ours", "--workers", "1", *options, exit_code=0)
    status, text = invoke_check(*options)
    assert (status, text.partition(" and")[0]) == (0, "8 cases")
