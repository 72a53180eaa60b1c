"""Synthetic `Results`, for tests that need no volumes."""

import numpy as np
import pandas as pd

from fastseg import Run
from fastseg.settings.model import Settings
from fastseg.storage.schema import settings_to_json
from fastseg.storage.tables import SCORE_COLUMNS, Problem, Results

DIAGONAL = 500.0


def make_results_from_rows(rows, metrics=("dice", "hd95"), *, voxel_mm3=None, settings=None):
    """Rows are (method, case, label, status, *metric values), or dicts of scores.csv's columns."""
    keys = ["method", "case", "label", "status", *metrics]
    counts = {"name": "", "tp": 1, "fp": 1, "fn": 1}
    records = [
        counts | (row if isinstance(row, dict) else dict(zip(keys, row, strict=True)))
        for row in rows
    ]
    for record, row in zip(records, rows, strict=True):
        if not isinstance(row, dict) and record["status"] in ("spurious", "absent"):
            record.update(tp=0, fn=0, fp=int(record["status"] == "spurious"))
    scores = pd.DataFrame(records, columns=[*SCORE_COLUMNS, *metrics])
    return make_results(scores.astype(dict.fromkeys(metrics, float)), voxel_mm3, settings)


def make_results(scores, voxel_mm3=None, settings=None):
    methods, ids = list(scores["method"].unique()), list(scores["case"].unique())
    cases = pd.DataFrame(
        [(method, case) for method in methods for case in ids], columns=["method", "case"]
    )
    cases["voxels"] = 10_000_000
    cases["voxel_mm3"] = [(voxel_mm3 or {}).get(case, 1.0) for case in cases["case"]]
    cases["diagonal_mm"] = DIAGONAL
    cases["reference"], cases["prediction"] = '"/nowhere/reference.nii.gz"', '"/nowhere/p.nii.gz"'
    settings = settings_to_json(Settings()) | (settings or {})
    record = {"format_version": 1, "methods": methods, "settings": settings}
    record |= {"versions": {"fastseg": "0.1.0"}, "definitions": {}, "notes": []}
    confusion = pd.DataFrame(columns=["method", "reference", "prediction", "voxels"])
    problems = pd.DataFrame(columns=list(Problem._fields), dtype="str")
    return Results(scores, cases, problems, pd.DataFrame(), confusion, record)


def make_random_results(cases=12, labels=3, methods=2, seed=0):
    """A plausible run of the default metrics: later methods are worse, small labels harder."""
    rng = np.random.default_rng(seed)
    method, case, label = (index.ravel() for index in np.indices((methods, cases, labels)))
    size = (10 ** rng.uniform(2, 5.5, labels) * rng.lognormal(0, 0.3, (cases, labels)))[case, label]
    error = rng.lognormal(0, 0.5, len(size)) * rng.lognormal(0, 0.3, cases)[case]
    error = np.minimum(error * (1 + method / 8) * 2 / np.cbrt(size), 0.95)
    missed = rng.random(len(size)) < 0.01
    tp = np.where(missed, 0, size * (1 - error)).astype(int)
    fp, fn = np.where(missed, 0, size * error).astype(int), size.astype(int) - tp
    distance = np.where(missed, np.inf, error * 20 * rng.lognormal(0, 0.4, len(size)))
    scores = pd.DataFrame(
        {
            "method": np.array([f"model_{index}" for index in range(methods)], object)[method],
            "case": np.array([f"{index:04}" for index in range(cases)], object)[case],
            "label": label + 1,
            "name": np.array([f"organ_{index + 1}" for index in range(labels)], object)[label],
            "status": np.array(["ok", "missed"], object)[missed.astype(int)],
            "tp": tp,
            "fp": fp,
            "fn": fn,
            "dice": 2 * tp / (2 * tp + fp + fn),
            "iou": tp / (tp + fp + fn),
            "hd": distance * 2,
            "hd95": distance,
            "assd": distance / 4,
            "nsd@2": np.where(missed, 0, 1 - error**2),
        }
    )
    return make_results(scores)


def compare_methods(results, baseline, **options):
    return Run(results).compare(baseline, **options)


def rank_methods(results, **options):
    return Run(results).rank(**options)
