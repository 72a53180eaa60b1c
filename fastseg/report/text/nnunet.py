"""Export a run in the layout of nnU-Net v2's summary.json."""

import json
import math
from itertools import compress
from typing import Any

import numpy as np

from fastseg.stats.bootstrap import compute_mean
from fastseg.stats.rows import FAILED, UNANNOTATED, read_rows
from fastseg.storage.tables import Results

_FIELDS = ("Dice", "FN", "FP", "IoU", "TN", "TP", "n_pred", "n_ref")


def build_nnunet_summary(results: Results, method: str | None = None) -> dict[str, Any]:
    """Return one method's summary. As in nnU-Net, Dice and IoU of two empty masks are NaN."""
    rows = read_rows(results, results.metrics[:1])
    method_index = rows.find_method(method)
    rows = rows.select_rows(rows.method == method_index)
    counts = np.zeros((3, len(rows.cases), len(rows.labels)))
    counts[:, rows.case, rows.label] = rows.counts.T
    listed_labels = results.record["settings"].get("labels") or ()
    label_mask = rows.in_cohort | bool(listed_labels)
    tp, fp, fn = counts
    with np.errstate(invalid="ignore"):
        dice, iou = 2 * tp / (2 * tp + fp + fn), tp / (tp + fp + fn)
    tn = rows.voxels[method_index, :, None] - tp - fp - fn
    table = np.stack([dice, fn, fp, iou, tn, tp, tp + fp, tp + fn], axis=-1)
    failed = rows.select_rows(np.isin(rows.status, FAILED) & rows.in_cohort[rows.label])
    for field in ("Dice", "IoU"):
        table[failed.case, failed.label, _FIELDS.index(field)] = 0
    unannotated = rows.select_rows(rows.status == UNANNOTATED)
    table[unannotated.case, unannotated.label] = np.nan
    is_scored = rows.is_scored[method_index]
    table = table[is_scored][:, label_mask]
    keys_by_label = {
        str(label["key"]): _format_key(label) for label in listed_labels if label["ids"]
    }
    keys = [keys_by_label.get(label, label) for label in compress(rows.labels, label_mask)]
    files = results.cases[results.cases["method"] == rows.methods[method_index]].set_index("case")
    per_case = [
        {
            "metrics": {
                key: _build_metric_record(values)
                for key, values in zip(keys, case_table, strict=True)
            },
            "prediction_file": json.loads(str(files.at[case, "prediction"])),
            "reference_file": json.loads(str(files.at[case, "reference"])),
        }
        for case, case_table in zip(compress(rows.cases, is_scored), table, strict=True)
    ]
    means = compute_mean(table)
    return {
        "foreground_mean": dict(zip(_FIELDS, compute_mean(means).tolist(), strict=True)),
        "mean": {
            key: dict(zip(_FIELDS, values, strict=True))
            for key, values in zip(keys, means.tolist(), strict=True)
        },
        "metric_per_case": per_case,
    }


def _format_key(label: dict[str, Any]) -> str:
    """Return nnU-Net's key: the id, or the tuple of ids for a region declared as a list."""
    is_id = isinstance(label["key"], int) or label.get("scalar_id")
    return str(label["ids"][0] if is_id else tuple(label["ids"]))


def _build_metric_record(values: np.ndarray) -> dict[str, float]:
    pairs = zip(_FIELDS, values.tolist(), strict=True)
    return {
        name: value if name in ("Dice", "IoU") else 0 if math.isnan(value) else int(value)
        for name, value in pairs
    }
