"""Rankings, comparisons and checks of metrics that have only a pooled score."""

import numpy as np
import pandas as pd
import pytest

import fastseg
from fastseg.errors import FastsegError
from tests.measurements.test_detection_maps import evaluate_directly, make_cases, save_cases

pytestmark = pytest.mark.filterwarnings("ignore:.*Run.problems:UserWarning")


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Return the directories by method, and each method's expected (AP, AUROC)."""
    directory, cases = tmp_path_factory.mktemp("maps"), make_cases(0)
    inverted = [(reference, (maps > 0) * (1.1 - maps).clip(0, 1)) for reference, maps in cases]
    paths, expected = {}, {}
    for name, method_cases in {"original": cases, "inverted": inverted}.items():
        (directory / name).mkdir()
        paths["gt"], paths[name] = save_cases(directory / name, method_cases)
        expected[name] = evaluate_directly(method_cases)[:2]
    return paths, expected


def score_methods(paths, *names, **options):
    predictions = {name: paths[name] for name in names}
    return fastseg.score_cohort(paths["gt"], predictions, protocol="picai", workers=1, **options)


def test_ranking_comparison_and_check_use_pooled_scores(cohort):
    paths, expected = cohort
    run = score_methods(paths, "original", "inverted")
    ranking = run.rank().set_index("method")
    assert ranking.score.to_dict() == pytest.approx({k: np.mean(v) for k, v in expected.items()})
    assert ranking.score.is_monotonic_decreasing
    assert ranking.rank_1_fraction.between(0.001, 0.999).all()
    difference = np.subtract(expected["inverted"], expected["original"])
    comparison = run.compare("original").query("label == 'all'")
    assert comparison.difference.tolist() == pytest.approx(difference)
    assert (comparison.ci_low < comparison.ci_high).all()
    assert comparison.n.eq(9).all()
    assert comparison.p.isna().all()
    baseline, method = sorted(expected, key=lambda name: -expected[name][0])
    for factor, passes in ((1.01, True), (0.99, False)):
        limits = {"lesion_ap": abs(difference[0]) * factor}
        checks = run.check_regression(baseline, max_regression=limits, format="table")
        assert checks[["method", "passed"]].iloc[0].tolist() == [method, passes]
    with pytest.raises(FastsegError, match="only a pooled score"):
        run.rank(scheme="significance")
    with pytest.raises(FastsegError, match="only a pooled score"):
        run.compare("original", per_case=True)


def test_merged_run_counts_the_lesions_of_a_lacking_case(cohort, tmp_path):
    paths = cohort[0] | {"omits": tmp_path / "omits"}
    paths["omits"].mkdir()
    for path in paths["original"].iterdir():
        if path.name != "c1.nii":
            (paths["omits"] / path.name).write_bytes(path.read_bytes())
    score_methods(paths, "inverted", out=tmp_path / "first")
    score_methods(paths, "omits", out=tmp_path / "second", skip_missing=True)
    merged = fastseg.open_run([tmp_path / "first", tmp_path / "second"])
    expected = score_methods(paths, "inverted", "omits")
    pd.testing.assert_frame_equal(merged.summary(), expected.summary())
    for scheme in ("mean-score", "mean-then-rank", "by-label"):
        assert merged.rank(scheme=scheme).method.tolist() == ["inverted", "omits"]
