"""Ranking schemes and their stability, against pandas and SciPy."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fastseg import Run
from fastseg.errors import FastsegError
from fastseg.settings.builder import make_settings
from fastseg.stats.bootstrap import Bootstrap
from fastseg.stats.rank_stability import compute_kendall_tau
from fastseg.stats.ranking_schemes import compute_resampled_z
from fastseg.storage.schema import settings_to_json
from tests.report.runs import DIAGONAL, make_random_results, make_results_from_rows
from tests.stats.cohorts import make_random_cohort, score_arrays

pytestmark = pytest.mark.filterwarnings("ignore:.*Run.problems:UserWarning")


def get_column(ranking, column):
    return ranking.set_index("method")[column].sort_index().to_numpy()


def make_protocol_run(tmp_path, results, ranking):
    path = tmp_path / "rules.toml"
    path.write_text(f"metrics = {results.metrics}\n[ranking]\n{ranking}")
    results.record["settings"] = settings_to_json(make_settings(protocol=path))
    return Run(results)


def rank_by_label(scores):
    means = scores.replace(np.inf, DIAGONAL).groupby(["method", "label"])[["dice", "hd95"]].mean()
    ranks = (means * [-1, 1]).groupby("label").rank(method="min")
    return ((3 * ranks.dice + ranks.hd95) / 4).groupby("method").mean()


def compute_pooled_dice(scores):
    sums = scores.groupby(["method", "label"])[["tp", "fp", "fn"]].sum()
    return (2 * sums.tp / (2 * sums.tp + sums.fp + sums.fn)).groupby("method").mean()


def test_by_label_equals_weighted_mean_of_label_ranks():
    results = make_random_results(cases=9, labels=5, methods=4)
    ranking = Run(results).rank(scheme="by-label", weights="hd95=1,dice=3")
    assert get_column(ranking, "mean_rank") == pytest.approx(rank_by_label(results.scores))


@pytest.mark.parametrize(
    ("options", "compute_costs"),
    [
        ({"scheme": "by-label", "metrics": "dice,hd95", "weights": [3, 1]}, rank_by_label),
        ({"pooled": True, "metrics": "dice"}, lambda scores: -compute_pooled_dice(scores)),
    ],
)
def test_stability_equals_ranking_each_resample(monkeypatch, options, compute_costs):
    for module in ("bootstrap", "ranking_schemes"):
        monkeypatch.setattr(f"fastseg.stats.{module}.RESAMPLE_COUNT", 20)
    results = make_random_results(cases=7, labels=2, methods=3, seed=3)
    ranking, scores = Run(results).rank(**options), results.scores
    draw_counts = Bootstrap(np.arange(7), np.ones(7, bool), 0).get_case_weights(np.arange(7))
    ranks = np.array(
        [
            compute_costs(scores.loc[scores.index.repeat(counts[scores.case.astype(int)])])
            .round(10)
            .rank(method="min")
            for counts in draw_counts.T
        ]
    )
    assert len(np.unique(ranks, axis=0)) > 1
    for rank in (1, 2, 3):
        expected = (ranks == rank).mean(axis=0)
        assert get_column(ranking, f"rank_{rank}_fraction") == pytest.approx(expected)
    taus = [stats.kendalltau(row, get_column(ranking, "rank")).statistic for row in ranks]
    assert ranking.kendall_tau[0] == pytest.approx(np.nan_to_num(taus).mean())


def test_kendall_tau_is_blank_if_the_full_ranking_ties_all_methods():
    assert np.isnan(compute_kendall_tau(np.array([[1, 1], [1, 2]]))).all()


@pytest.mark.parametrize("case_count", [4, 9, 30, 70])
def test_significance_equals_one_sided_wilcoxon_tests(case_count):
    results = make_random_results(cases=case_count, labels=2, methods=5, seed=2)
    results.scores["dice"] = (results.scores.dice * 64).round() / 64  # exact ties and zeros
    means = results.scores.groupby(["method", "case"]).dice.mean().unstack().to_numpy()
    method = stats.PermutationMethod(n_resamples=512) if case_count < 10 else "auto"
    expected = [
        sum(
            stats.wilcoxon(row, other, alternative="greater", method=method).pvalue <= 0.05
            for other in np.delete(means, index, axis=0)
            if np.count_nonzero(row - other) > 4
        )
        / 4
        for index, row in enumerate(means)
    ]
    ranking = Run(results).rank(scheme="significance", metrics="dice")
    assert get_column(ranking, "score").tolist() == expected
    assert get_column(ranking, "rank").tolist() == list(
        stats.rankdata(np.negative(expected), "min")
    )
    assert any(expected) or case_count < 10


def test_resampled_statistic_equals_scipy_on_repeated_differences():
    rng = np.random.default_rng(0)
    gains, draw_counts = rng.integers(-4, 7, 25) / 4, rng.integers(0, 4, (25, 6), np.uint8)
    expected = [
        stats.wilcoxon(gains.repeat(counts), alternative="greater", method="asymptotic").zstatistic
        for counts in draw_counts.T
    ]
    assert compute_resampled_z(gains, draw_counts) == pytest.approx(expected)


def test_protocol_weights_ranks_and_breaks_ties_by_overall_mean(tmp_path):
    values = {"a": (0.7, 1, 1), "b": (0.8, 2, 2), "c": (0.1, 3, 3)}
    rows = [(method, "x", 1, "ok", *row) for method, row in values.items()]
    run = make_protocol_run(
        tmp_path,
        make_results_from_rows(rows, ["dice", "lesion_fp", "lesion_fn"]),
        'metrics = ["dice", "lesion_fp", "lesion_fn"]\nweights = [0.5, 0.25, 0.25]\n'
        'tie_break = { metric = "dice" }',
    )
    columns = ["method", "rank", "mean_rank"]
    assert run.rank()[columns].to_numpy().tolist() == [["b", 1, 1.5], ["a", 2, 1.5], ["c", 3, 3]]
    assert run.rank(weights=[1, 1, 1]).method.tolist() == ["a", "b", "c"]
    assert run.rank(metrics="lesion_fn,dice").mean_rank[0] == pytest.approx(4 / 3)


def test_protocol_ranks_by_mean_of_pooled_label_scores(tmp_path):
    results = make_random_results(methods=3)
    rules = 'scheme = "mean-score"\nmetrics = ["dice"]\npooled = true'
    ranking = make_protocol_run(tmp_path, results, rules).rank()
    assert get_column(ranking, "score") == pytest.approx(compute_pooled_dice(results.scores))
    assert ranking.score.is_monotonic_decreasing


def test_mean_score_averages_scores_instead_of_ranks():
    rows = [("a", "x", 1, "ok", 0.9, 0.5), ("b", "x", 1, "ok", 0.5, 0.6)]
    ranking = Run(make_results_from_rows(rows, ["dice", "nsd@2"])).rank(scheme="mean-score")
    assert ranking["rank"].tolist() == [1, 2]
    assert ranking.score.tolist() == pytest.approx([0.7, 0.55])


def test_protocol_without_a_ranking_says_so(tmp_path, capsys):
    make_protocol_run(tmp_path, make_random_results(methods=3), 'scheme = "none"').rank(
        format="markdown"
    )
    output = capsys.readouterr().out
    assert "The protocol rules defines no ranking" in output
    assert "Kendall's tau" in output


@pytest.mark.parametrize("empty_reference", ["score", "skip"])
def test_pooled_scores_equal_those_of_the_summary(tmp_path, empty_reference):
    metrics = "dice,specificity,mcc"
    run = score_arrays(tmp_path, *make_random_cohort(np.random.default_rng(0)), metrics=metrics)
    summary = run.summary(empty_reference=empty_reference).query("label in ['1', '2', '3']")
    expected = summary.groupby(["metric", "method"]).pooled.mean()
    ranking = run.rank(pooled=True, empty_reference=empty_reference)
    for metric in metrics.split(","):
        assert get_column(ranking, metric) == pytest.approx(expected[metric])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "1,2"}, "one weight for each of its 6 metrics"),
        ({"weights": "dice=0"}, "must be positive"),
        ({"weights": "dice=high"}, "finite number"),
        ({"weights": "dice=1", "metrics": "dice,iou"}, "name each of the metrics dice, iou"),
        ({"pooled": True, "metrics": "hd95"}, "hd95 has no pooled score"),
        ({"pooled": True, "scheme": "significance"}, "cannot use pooled scores"),
        ({"scheme": "mean-score"}, "one unit and direction"),
    ],
)
def test_invalid_rules_are_refused(options, message):
    with pytest.raises(FastsegError, match=message):
        Run(make_random_results()).rank(**options)


RULES = [
    *(
        {"scheme": scheme, "metrics": metric}
        for scheme in ("by-label", "significance", "mean-score")
        for metric in ("dice", "specificity", "hd95", "lesion_fp")
    ),
    *(
        {"scheme": scheme, "metrics": "dice,specificity", "pooled": True}
        for scheme in ("mean-then-rank", "by-label", "mean-score")
    ),
    {"scheme": "by-label", "weights": "dice=2,lesion_fp=1,hd95=1", "tie_break": "dice"},
    {"scheme": "mean-then-rank", "weights": "dice=2,lesion_fp=1,hd95=1", "tie_break": "dice"},
]


@pytest.mark.parametrize("seed", range(3))
def test_failed_or_spurious_prediction_never_improves_a_rank(tmp_path, monkeypatch, seed):
    for module in ("bootstrap", "ranking_schemes"):
        monkeypatch.setattr(f"fastseg.stats.{module}.RESAMPLE_COUNT", 2)
    references, methods = make_random_cohort(np.random.default_rng(seed), case_count=10)
    methods["c"] = [mask * (index % 4 == 0) for index, mask in enumerate(methods["c"])]
    index = next(i for i, mask in enumerate(references) if len(np.unique(mask)) < 4)
    spurious = methods["a"][index].copy()
    spurious[1, 0, 0] = min({1, 2, 3} - set(references[index].ravel()))
    options = [{}, {"absent": "perfect"}, {"empty_reference": "skip"}][seed]
    ranks = {}
    changes = {"none": methods["a"][index], "omit": None, "invalid": spurious[1:]}
    for change, prediction in (changes | {"invent": spurious}).items():
        methods["a"][index] = prediction
        run = score_arrays(
            tmp_path / change,
            references,
            methods,
            metrics="dice,specificity,hd95,lesion_fp",
            **options,
        )
        ranks[change] = [get_column(run.rank(**rules), "rank")[0] for rules in RULES]
    ranks = pd.DataFrame(ranks, index=map(str, RULES))
    assert ranks.ge(ranks["none"], axis=0).all(axis=None), ranks
    assert ranks.gt(ranks["none"], axis=0).any(axis=None)


@pytest.mark.parametrize("scheme", ["mean-then-rank", "by-label", "mean-score"])
def test_omitting_a_poor_case_cannot_win_on_pooled_scores(scheme):
    row = {"label": 1, "status": "ok", "tp": 90, "fp": 0, "fn": 10, "dice": 0.9}
    rows = [row | {"method": method, "case": "good"} for method in ("omits", "submits")]
    rows += [
        row | {"method": "omits", "case": "poor", "status": "missing", "tp": 0, "dice": 0},
        row | {"method": "submits", "case": "poor", "tp": 0, "fp": 900, "dice": 0},
    ]
    ranking = Run(make_results_from_rows(rows, ["dice"])).rank(scheme=scheme, pooled=True)
    assert ranking.method.tolist() == ["submits", "omits"]
    assert ranking.dice[0] < ranking.dice[1]
