"""Complete merged runs that have different cases, so that they equal one run of all cases."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd

from fastseg.cohort.discovery.pairing import Case, Cohort
from fastseg.cohort.discovery.sorting import get_natural_sort_key
from fastseg.errors import FastsegError
from fastseg.metrics import averaging
from fastseg.metrics.table import find_metric
from fastseg.settings.model import Settings
from fastseg.stats.references import find_difference, normalize_labels
from fastseg.storage.schema import TABLE_NAMES, settings_from_json
from fastseg.storage.tables import Results
from fastseg.volumes.model import normalize_name

_PAIR_COLUMNS = ["method", "case"]
_ROW_COLUMNS = [*_PAIR_COLUMNS, "key"]  # `key` is the normalized label
_PLACEHOLDER = {"key": "1", "label": 1, "name": ""}  # shows a failure where no case has a label


def add_missing_cases(results: Results) -> Results:
    """Return `results` with every case for every method; the added predictions are `missing`."""
    settings = settings_from_json(results.record["settings"])
    cases = results.cases.drop_duplicates("case").drop(columns="method").assign(prediction="null")
    methods = pd.DataFrame({"method": results.cases["method"].unique()})
    pairs = pd.concat([results.cases, methods.merge(cases, how="cross")], ignore_index=True)
    pairs = pairs.drop_duplicates(_PAIR_COLUMNS)
    missing = pairs.iloc[len(results.cases) :]

    scores = results.scores.assign(key=normalize_labels(results.scores["label"]))
    structures = scores[(scores["tp"] + scores["fn"] > 0) | (scores["status"] == "unannotated")]
    structures = structures.drop_duplicates(["case", "key"]).drop(columns="method")
    added = missing[_PAIR_COLUMNS].merge(structures)
    added = added.assign(
        status=added["status"].where(added["status"] == "unannotated", "missing"),
        tp=0,
        fp=0,
        fn=added["tp"] + added["fn"],
    )
    added = _fill_values(added, results.metrics, settings)
    tables = {name: getattr(results, name) for name in TABLE_NAMES}
    requires_references = any(
        metric.worst is None or metric.is_lesion_wise or metric.pooled_function
        for metric in map(find_metric, settings.metrics)
    )
    if len(missing) and requires_references:
        measured = _score_references(results, missing, settings)
        values = added[_ROW_COLUMNS].merge(
            measured.scores.assign(key=normalize_labels(measured.scores["label"])), how="left"
        )
        added[results.metrics] = values[results.metrics].to_numpy()
        for name in set(TABLE_NAMES) - {"scores", "cases", "problems", "confusion"}:
            if len(table := getattr(measured, name)):
                table = missing[_PAIR_COLUMNS].merge(table)
                tables[name] = pd.concat([tables[name], table]) if len(tables[name]) else table
    # An unannotated frame stays so for the labels that only another run has.
    is_unannotated = (scores["status"] == "unannotated").groupby(scores["case"]).all()
    frames = is_unannotated.index[is_unannotated & bool(results.record.get("split_frames"))]
    statuses = pd.concat(
        [
            pairs.loc[pairs["case"].isin(frames), _PAIR_COLUMNS].assign(status="unannotated"),
            missing[_PAIR_COLUMNS].assign(status="missing"),
            scores.loc[
                scores["status"].isin(averaging.FAILED_STATUSES), [*_PAIR_COLUMNS, "status"]
            ],
            pairs[_PAIR_COLUMNS].assign(status="absent"),
        ]
    ).drop_duplicates(_PAIR_COLUMNS)
    scores = pd.concat([scores, added]) if len(added) else scores
    tables["scores"] = _add_empty_rows(scores, structures, statuses, results.metrics, settings)
    tables["cases"] = pairs
    problems = missing[_PAIR_COLUMNS].assign(
        file="",
        cause="this method's run lacks the case, which another run has",
        remedy="Score every method on the same cases",
    )
    tables["problems"] = pd.concat([results.problems, problems], ignore_index=True)
    orders = {
        "method": results.record["methods"],
        "case": sorted(cases["case"], key=get_natural_sort_key),
        "key": [normalize_name(str(label.key)) for label in settings.labels or ()]
        or sorted(tables["scores"]["key"].unique(), key=get_natural_sort_key),
    }
    for name in ("scores", "cases"):
        original = getattr(results, name)
        tables[name] = _sort_rows(tables[name], orders)[original.columns].astype(original.dtypes)
    return replace(results, **tables)


def _add_empty_rows(
    scores: pd.DataFrame,
    structures: pd.DataFrame,
    statuses: pd.DataFrame,
    metrics: list[str],
    settings: Settings,
) -> pd.DataFrame:
    """Rebuild the rows that depend on the cohort's labels, as `CohortLabels` does for one run.

    `statuses` gives each pair the status of a label that neither of its volumes holds.
    """
    counts = Counter(structures.loc[structures["status"] != "unannotated", "key"])
    labels = scores.drop_duplicates("key")[["key", "label", "name"]]
    cohort_labels = labels[labels["key"].isin(counts)].sort_values("label") if counts else labels
    is_failed = scores["status"].isin(averaging.FAILED_STATUSES)
    scores = scores[~is_failed | (scores["fn"] > 0)]
    if settings.labels or settings.absent != "perfect":
        statuses = statuses[statuses["status"] != "absent"]
    has_instance_ids = averaging.has_instance_ids(counts.values(), settings.absent)
    unannotated = scores[scores["status"] == "unannotated"]
    if has_instance_ids:
        has_structures = structures.loc[structures["status"] != "unannotated", "case"]
        statuses = statuses[~statuses["case"].isin(has_structures)]
        labels = cohort_labels[: 1 + unannotated["key"].nunique()]
    elif not settings.labels:
        labels = cohort_labels if len(cohort_labels) else labels.reindex([0]).fillna(_PLACEHOLDER)
    added = statuses.merge(labels, how="cross").assign(tp=0, fp=0, fn=0)
    if has_instance_ids:  # each pair gets the first label that its case annotates
        added = pd.concat([unannotated, added]).drop_duplicates(_ROW_COLUMNS)[len(unannotated) :]
        added = added.drop_duplicates(_PAIR_COLUMNS)
    if len(added):
        scores = pd.concat([scores, _fill_values(added, metrics, settings)])
    return scores.drop_duplicates(_ROW_COLUMNS)


def _fill_values(rows: pd.DataFrame, metrics: list[str], settings: Settings) -> pd.DataFrame:
    """Return `rows` with the scores that their statuses imply."""
    definitions = list(map(find_metric, metrics))
    values = np.empty((len(rows), len(metrics)))
    for status in rows["status"].unique():
        values[rows["status"] == status] = averaging.get_empty_values(
            definitions, status, settings.absent, settings.infinite_distance
        )
    return rows.assign(**dict(zip(metrics, values.T, strict=True)))


def _score_references(merged: Results, missing: pd.DataFrame, settings: Settings) -> Results:
    """Score `missing` against empty predictions, for values such as the count of missed lesions."""
    # Deferred, because the engine imports Numba.
    from fastseg.cohort.execution.runner import run_cohort
    from fastseg.parallel.schedulers import ThreadScheduler
    from fastseg.storage.journal import Journal

    methods = tuple(missing["method"].unique())
    cases = [
        Case(
            row["case"],
            json.loads(row["reference"]),
            dict.fromkeys(methods),
            images=json.loads(row.get("images") or "null"),
        )
        for row in missing.drop_duplicates("case").to_dict("records")
    ]
    try:
        with Journal(None, settings, False) as journal:
            cohort = Cohort(methods, cases, [], "")
            results = run_cohort(cohort, settings, journal, ThreadScheduler(None, None))
        problems = results.problems[~results.problems["case"].isin(results.cases["case"])]
        if len(problems):
            raise FastsegError("{file}: {cause}.".format_map(problems.iloc[0]))
        if difference := find_difference({"the runs": merged, "its files": results}, settings):
            raise FastsegError(f"It has changed: {difference}.")
    except FastsegError as error:
        raise FastsegError(
            f"{methods[0]} lacks the case {cases[0].id}, which another run has. The lesion and"
            " volume scores of a missing case require its reference, which cannot be used."
            f" Score every method on the same cases. {error}"
        ) from error
    return results


def _sort_rows(table: pd.DataFrame, orders: dict[str, list[str]]) -> pd.DataFrame:
    codes = [
        pd.Index(values, dtype=object).get_indexer(pd.Index(table[column], dtype=object))
        for column, values in orders.items()
        if column in table
    ]
    return table.take(np.lexsort(codes[::-1])).reset_index(drop=True)
