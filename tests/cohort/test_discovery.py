"""Links, output directories, URLs and manifests give the right methods and cases."""

import errno
import functools
import http.server
import os
import re
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from click.testing import CliRunner

import fastseg
from bench.workloads import save_nifti
from fastseg.cli import main
from fastseg.cohort.discovery import listing
from fastseg.cohort.discovery.pairing import Case, pair_files
from fastseg.cohort.execution import fingerprints
from fastseg.errors import ExecutionError, FastsegError

pytestmark = pytest.mark.filterwarnings("ignore:.*Rows in Run.problems")
MASK = np.ones((2, 3, 4), np.uint8)


@pytest.fixture(autouse=True)
def _in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_files(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def create_link(path, target):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).symlink_to(target)


def score_dice(*inputs, **options):
    return fastseg.score_cohort(*inputs, metrics="dice", workers=1, **options)


def invoke_cli(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.fixture
def host(tmp_path):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            return self.send_error(503) if "unavailable" in self.path else super().send_head()

        def log_message(self, *_):
            pass

    for side in ("gt", "pred"):
        for case in ("a", "b 2", "é%41"):
            zarr.create_array(f"{side}/{case}.zarr", data=MASK)
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("path", ["pred/", "pred/{case}.zarr"])
def test_percent_encoded_names_pair(host, path):
    run = score_dice("gt", f"http://{host}/{path}")
    assert run.scores.set_index("case")["dice"].to_dict() == {"a": 1, "b 2": 1, "é%41": 1}


@pytest.mark.parametrize("path", ["typo", "typo/{case}.zarr", "typo.zarr"])
def test_nonexistent_url_raises_an_error(host, tmp_path, path):
    for root in (f"http://{host}", tmp_path.as_uri()):
        with pytest.raises(FastsegError, match=r"no file or directory .*typo"):
            pair_files("gt", ["pred", f"{root}/{path}"])


@pytest.mark.parametrize("path", ["unavailable", "unavailable.zarr", "{method}/{case}"])
def test_server_error_is_not_reported_as_missing_prediction(host, path):
    os.mkdir("unavailable")
    with pytest.raises(ExecutionError, match="503"):
        pair_files("gt", f"http://{host}/{path}")


def test_eio_during_listing_is_not_reported_as_missing_prediction(monkeypatch):
    create_files("gt/a.nii", "teams/a/a.nii", "teams/b/a.nii")
    scandir = os.scandir

    def scan_or_fail(path):
        if path.endswith("teams/b"):
            raise OSError(errno.EIO, "Input/output error")
        return scandir(path)

    with monkeypatch.context() as patch, pytest.raises(ExecutionError, match="teams/b"):
        patch.setattr(os, "scandir", scan_or_fail)
        pair_files("gt", "teams/{method}")


@pytest.mark.parametrize(
    ("reference", "url"),
    [
        ("gt", "http://user:SECRET@{}/pred/"),
        ("gt", "http://user:SECRET@{}/typo/"),
        ("gt", "http://{}/pred/?token=SECRET/SECRET"),
        ("gt/a.zarr", "http://SECRET@{}/pred/a.zarr?token=SECRET/SECRET"),
    ],
)
def test_url_credentials_are_not_stored_or_printed(host, reference, url):
    inputs = reference, url.format(host), "--metrics", "dice", "--workers", "1"
    outputs = [invoke_cli("score", *inputs, "--out", "run").output for _ in range(2)]
    outputs += [invoke_cli("check", *inputs).output, invoke_cli("report", "run").output]
    outputs += [path.read_text("latin-1") for path in Path("run").glob("*")]
    assert not [output for output in outputs if "SECRET" in output]
    if "typo" not in url:
        run = fastseg.open_run("run")
        assert (set(run.scores["method"]), set(run.scores["dice"])) == ({"pred"}, {1})


def test_pair_key_depends_on_url_query_but_not_on_password(monkeypatch):
    def compute_identity(url):
        case = Case("a", "gt/a.nii", {"ours": url})
        return fingerprints.compute_pair_key(case, "ours"), fingerprints.read_fingerprints(
            case
        ).combine("ours")

    monkeypatch.setattr(fingerprints, "compute_fingerprint", lambda *_: "unchanged")
    assert compute_identity("ftp://u:first@host/a.zarr") == compute_identity(
        "ftp://u:second@host/a.zarr"
    )
    assert compute_identity("s3://bucket/a.zip?versionId=1") != compute_identity(
        "s3://bucket/a.zip?versionId=2"
    )


def test_dangling_method_link_is_reported():
    create_files("gt/a.nii", "teams/a/a.nii")
    create_link("teams/b", "../unmounted")
    cohort = pair_files("gt", "teams/{method}")
    assert cohort.methods == ("a", "b")
    assert "the target ../unmounted" in cohort.problems[-1].cause


@pytest.mark.parametrize("out", ["run", "results/today"])
@pytest.mark.parametrize("exists", [False, True])
def test_output_directory_is_excluded_from_methods(out, exists):
    for side in ("gt", "ours"):
        save_nifti(Path(side, "a.nii.gz"), MASK)
    if exists:
        os.makedirs(out)
    for directory in (out, out, "another"):
        run = score_dice("gt", "{method}/{case}.nii.gz", out=directory)
        assert (run.results.record["methods"], len(run.problems)) == (["ours"], 0)


def test_a_prediction_that_links_to_its_reference_is_invalid():
    for path in ("objects/equal.nii", "own/a.nii"):
        save_nifti(Path(path), MASK)
    create_link("gt/a.nii", "../objects/equal.nii")
    create_link("annex/a.nii", "../objects/equal.nii")
    create_link("file/a.nii", "../gt/a.nii")
    create_link("chain/a.nii", "../file/a.nii")
    create_link("directory", "gt")
    create_link("data/a.raw", "../gt/a.nii")
    Path("data/a.mhd").write_text(
        "NDims = 3\nDimSize = 2 3 4\nElementType = MET_UCHAR\nHeaderSize = -1\n"
        "ElementDataFile = a.raw\n"
    )
    linked = ["file", "chain", "directory", "data"]
    run = score_dice("gt", ["annex", "own", "gt", *linked])
    assert run.scores["status"].tolist() == ["ok"] * 3 + ["invalid"] * 4
    assert run.scores["dice"].tolist() == [1] * 3 + [0] * 4
    assert run.problems["method"].tolist() == linked
    assert "link to the reference" in invoke_cli("check", "gt", "file").output
    assert score_dice("gt/a.nii", "file/a.nii").scores["dice"].tolist() == [1]


def test_linked_chunks_and_hard_links_are_invalid():
    zarr.create_array("gt/a.zarr", data=MASK)
    zarr.create_array("p/a.zarr", shape=MASK.shape, dtype=MASK.dtype)
    create_link("p/a.zarr/c", "../../gt/a.zarr/c")
    save_nifti(Path("gt/b.nii"), MASK)
    os.link("gt/b.nii", "p/b.nii")
    assert score_dice("gt", "p").scores["status"].tolist() == ["invalid"] * 2


@pytest.mark.parametrize(
    ("headings", "expected"),
    [
        ("t2,prediction", ("prediction",)),
        ("sagittal,Prediction", ("Prediction",)),
        ("T1ce_path,ours", ("ours",)),
        ("unet_t2,ours", ("unet_t2", "ours")),
        ("prediction_t2,prediction", ("prediction_t2", "prediction")),
    ],
)
def test_manifest_scan_column_is_excluded_from_methods(caplog, headings, expected):
    create_files("a.nii", "b.nii", "c.nii")
    Path("cohort.csv").write_text(f"case,reference,{headings}\n1,a.nii,b.nii,c.nii\n")
    assert pair_files("cohort.csv").methods == expected
    assert ("is not scored" in caplog.text) == (len(expected) == 1)


@pytest.mark.parametrize("name", ["{case}_{label}", "{label}_{case}", "{label}/{case}"])
def test_a_manifest_of_templates_matches_each_file_a_few_times(name, monkeypatch):
    cases, calls, split = [f"c{index:03}" for index in range(60)], [], listing.split_extension
    for case in cases:
        for label in ("liver", "spleen"):
            path = Path(name.format(case=case, label=label) + ".nii")
            path.parent.mkdir(exist_ok=True)
            path.touch()
    cells = [name.replace("{case}", case) + ".nii" for case in cases]
    monkeypatch.setattr(listing, "split_extension", lambda text: calls.append(text) or split(text))
    cohort = pair_files(pd.DataFrame({"case": cases, "reference": cells, "prediction": cells}))
    assert [sorted(case.reference) for case in cohort.cases] == [["liver", "spleen"]] * 60
    assert len(calls) < 20 * 60


@pytest.mark.parametrize("slice_count", [2, 12])
def test_a_slice_template_is_suggested_for_slices(slice_count):
    create_files(*(f"gt/{case}/slice{i}.png" for case in "ab" for i in range(slice_count)))
    with pytest.raises(FastsegError, match="numbered slices") as raised:
        pair_files("gt", "gt")
    assert "'gt/{case}/slice{slice}.png'" in str(raised.value)


@pytest.mark.parametrize(
    "paths",
    [
        ["a/liver.nii", "a/spleen.nii", "b/liver.nii"],
        [f"p{index}/mask_{index + 100}.png" for index in range(10)],
    ],
)
def test_a_suggested_template_finds_every_mask(paths):
    create_files(*(f"gt/{path}" for path in paths))
    with pytest.raises(FastsegError) as raised:
        pair_files("gt", "gt")
    template = re.search("'(.*?)'", str(raised.value))[1]
    references = [case.reference for case in pair_files(template, template).cases]
    assert sum(len(files) if isinstance(files, dict) else 1 for files in references) == len(paths)


def test_a_jpeg_is_a_case_unless_it_is_a_preview():
    create_files("gt/a.jpg", "gt/b.JPEG", "gt/b.nii", "gt/c.jpg", "gt/c.png")
    names = [os.path.basename(case.reference) for case in pair_files("gt", "gt").cases]
    assert names == ["a.jpg", "b.nii", "c.png"]


def test_unexpected_error_exits_with_status_2_and_redacts_credentials(monkeypatch):
    def fail(*_, **__):
        raise KeyError("http://user:" + "secret".upper() + "@host")

    monkeypatch.setattr("fastseg.api.cohort.pair_files", fail)
    result = invoke_cli("score", "gt", "pred")
    assert (result.exit_code, "http://***@host" in result.stderr) == (2, True)


def test_deep_check_lists_unmatched_structure_names():
    for path in ("gt/a/liver", "gt/a/SpinalCord", "pred/a/liver", "pred/a/myelon"):
        save_nifti(Path(f"{path}.nii"), MASK)
    result = invoke_cli("check", "gt/{case}/{label}.nii", "pred/{case}/{label}.nii", "--deep")
    assert result.exit_code == 1
    assert re.search("Problem: .*SpinalCord.*myelon", result.stdout)


def test_an_affix_is_not_chosen_by_majority_if_another_reference_fits():
    create_files(*(f"gt/{name}.nii" for name in ("train_1", "train_2", "train_3", "test_1")))
    create_files("ours/1.nii")
    with pytest.raises(FastsegError, match="do not pair one to one"):
        pair_files("gt", "ours")


@pytest.mark.parametrize("template", ["*/{label}_mask.nii", "*_{label}.nii", "{label}/*.nii"])
def test_a_wildcard_id_excludes_the_structure(template):
    for case in "ab":
        create_files(*(f"gt/{template}".replace("*", case).format(label=label) for label in "ac"))
        create_files(f"ours/{case}.nii")
    cohort = pair_files(f"gt/{template}", "ours")
    assert {case.id: set(case.reference) for case in cohort.cases} == {
        key: {"a", "c"} for key in "ab"
    }
    assert not cohort.problems


def test_a_wildcard_id_may_equal_the_method():
    create_files("gt/1.nii", "gt/2.nii", "runs/1/1/seg.nii", "runs/1/2/seg.nii")
    assert not pair_files("gt", "runs/{method}/*/seg.nii").problems


def test_an_empty_method_beside_another_field_is_kept():
    create_files("gt/a.nii", "runs/x_fold0/a.nii", "runs/y_fold0/log.txt")
    assert pair_files("gt", "runs/{method}_fold{fold}/{case}").methods == ("x", "y")


def test_a_case_directory_without_a_reference_has_a_note(caplog):
    create_files("gt/a/1/seg.nii", "gt/b/1/Seg.nii", "ours/a_1.nii")
    assert len(pair_files("gt/{patient}/{study}/seg.nii", "ours").cases) == 1
    assert f"are not cases: 1, such as {Path('gt/b').absolute()}." in caplog.text


@pytest.mark.parametrize(
    ("template", "names"),
    [
        ("{patient}/{study}/{label}.nii", ("liver.nii", "spleen.nii")),
        ("{patient}/{study}/{slice}.png", ("1.png", "2.png")),
        ("{patient}/{study}/seg.nii", ("seg.nii", "seg.nii")),
        ("*/*/{label}.nii", ("liver.nii", "spleen.nii")),
    ],
)
def test_cases_with_one_joined_id_are_a_problem(template, names):
    for side in ("gt", "ours"):
        create_files(f"{side}/1/1_2/{names[0]}", f"{side}/1_1/2/{names[1]}")
        create_files(*(f"{side}/3/4_5/{name}" for name in names))
    cohort = pair_files(f"gt/{template}", f"ours/{template}")
    assert [case.id for case in cohort.cases] == ["3_4_5"]
    assert "1_1/2 and 1/1_2 are different cases" in str(cohort.problems)


def test_a_prediction_is_not_paired_by_a_joined_id_of_other_values():
    create_files("gt/1/1_2.nii", "gt/3/4.nii", "ours/1_1/2.nii", "ours/3/4.nii")
    cohort = pair_files("gt/{patient}/{study}", "ours/{patient}/{study}")
    assert "1_1/2 and 1/1_2 are different cases" in str(cohort.problems)
    assert "1_1/2.nii" not in str(cohort.cases)


@pytest.mark.parametrize("template", ["flat", "flat/{patient}_{study}", "flat/*"])
def test_a_joined_id_pairs_with_a_flat_file_name(template):
    create_files("gt/1/1_2.nii", "gt/3_3/4.nii", "flat/1_1_2.nii", "flat/3_3_4.nii")
    cohort = pair_files("gt/{patient}/{study}", template)
    assert [case.id for case in cohort.cases] == ["1_1_2", "3_3_4"]
    assert not cohort.problems
