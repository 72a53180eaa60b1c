"""A missing, invalid or spurious prediction improves no metric, and no protocol's result."""

import numpy as np
import pytest

import fastseg
from fastseg.metrics.table import METRICS, find_metric
from fastseg.settings.builder import read_protocol
from fastseg.settings.protocols import list_builtin_protocols
from tests.helpers import save_nifti

pytestmark = pytest.mark.filterwarnings("ignore:.*Run.problems:UserWarning")
CHANGES = ["omit", "invalid", "invent"]
NAMES = [name.replace("hd@", "hd95").replace("@", "@1") for name in METRICS]


def get_input_kind(name):
    metric = find_metric(name)
    if metric.reads_detection_map:
        return "detections"
    return "probabilities" if metric.reads_probabilities else "labels"


def make_prediction(rng, reference, ids, kind):
    labels = np.roll(reference, rng.integers(3), 1) * (rng.random((9, 1, 1)) < 0.7)
    labels[-1, -1, -1] = rng.choice([0, *ids]) * reference.any()
    if kind == "labels":
        return labels.astype(np.int16)
    return ((labels > 0) * rng.uniform(0.55, 1, labels.shape)).astype(np.float32)


def score_changed_methods(directory, seed, ids, kind, **options):
    """Score a method, and copies of it that each differ from it in one case."""
    rng, case_count = np.random.default_rng(seed), 6
    references = np.zeros((case_count, 9, 8, 7), np.int16)
    for index, id in enumerate(ids):
        references[: case_count - 2, 2 * index + 1, 1:5, 1:6] = id
    predictions = [make_prediction(rng, reference, ids, kind) for reference in references]
    methods = {"gt": list(references), "original": predictions}
    # The last two references are empty; one already has a false lesion that a failure would hide.
    predictions[-2][0, :2, :2] = ids[-1]
    for change in CHANGES:
        for index in [-1] if change == "invent" else [seed % 3, -2]:
            invented = predictions[index].copy()
            invented[4, 4, 4] = ids[0]
            changed = methods[f"{change}{index}"] = list(predictions)
            changed[index] = {"omit": None, "invalid": invented[1:], "invent": invented}[change]
    for name, cases in methods.items():
        for index, case in enumerate(cases):
            if case is not None:
                save_nifti(directory / name / f"{index}.nii", case)
    paths = [directory / name for name in methods]
    return fastseg.score_cohort(paths[0], paths[1:], workers=1, **options)


def assert_original_ranks_first(run, **options):
    ranks = run.rank(**options).set_index("method")["rank"]
    assert ranks["original"] == 1, options


def assert_no_change_improves_a_result(run):
    summary = run.summary().query("label == 'all'").set_index(["metric", "method"])["mean"]
    comparison = run.compare("original")
    for name in run.results.metrics:
        if not (metric := find_metric(name)).better:
            continue
        costs = metric.sign * summary[name]
        assert costs.notna().all(), name
        if metric.worst is None:  # a failure is scored as empty, and loses by its rank instead
            costs = costs[["original", "invent-1"]]
        assert costs["original"] <= costs.min() + 1e-12, name
        assert not comparison[comparison.metric == name].win_count.sum(), name
        assert_original_ranks_first(run, metrics=name, scheme="mean-then-rank")


@pytest.mark.parametrize("kind", sorted(set(map(get_input_kind, NAMES))))
@pytest.mark.parametrize(
    ("seed", "options"), list(enumerate([{}, {"absent": "perfect"}, {"empty_reference": "skip"}]))
)
def test_failure_improves_no_metric(tmp_path, kind, seed, options):
    names = [name for name in NAMES if get_input_kind(name) == kind]
    if options.get("empty_reference"):  # AUROC is undefined without negative cases
        names = [name for name in names if name != "case_auroc"]
    ids = [1, 2] if kind == "labels" else [1]
    if "nsd" in names:
        options = options | {"tolerances": dict.fromkeys(ids, 1)}
    assert_no_change_improves_a_result(
        score_changed_methods(tmp_path, seed, ids, kind, metrics=names, **options)
    )


@pytest.mark.parametrize("protocol", list_builtin_protocols())
def test_failure_improves_no_protocol_result(tmp_path, protocol):
    settings = read_protocol(protocol)
    ids = sorted({id for label in settings.labels or () for id in label.ids})[-4:] or [1, 2]
    kind = get_input_kind(settings.metrics[0])
    run = score_changed_methods(tmp_path, 3, ids, kind, protocol=protocol)
    assert_no_change_improves_a_result(run)
    assert_original_ranks_first(run)
