"""The table of `fastseg ap`."""

import math
from collections import Counter

import pandas as pd

from fastseg.cohort.detection import (
    COCO,
    average_over_classes,
    check_thresholds,
    compute_precisions,
)
from fastseg.cohort.detection_files import CohortDetections
from fastseg.cohort.discovery.sorting import get_natural_sort_key
from fastseg.phrases import format_count, format_list
from fastseg.report.text.model import Table
from fastseg.report.text.numbers import BLANK


def compute_precision_frame(
    detections: CohortDetections, iou_thresholds: list[float], max_detections: int | None
) -> pd.DataFrame:
    """Return one row per method and class, and one per method for the class `all`."""
    thresholds, count = check_thresholds([*iou_thresholds, *COCO]), len(iou_thresholds)
    rows = []
    for method, cases in detections.methods.items():
        results = compute_precisions(cases, thresholds, max_detections)
        names = sorted((x for x in results if isinstance(x, str)), key=get_natural_sort_key)
        class_results = [
            *(results[name] for name in names),
            average_over_classes(results, len(thresholds)),
        ]
        rows += [
            [
                method,
                name,
                reference_count,
                prediction_count,
                *values[:count],
                values[count:].mean(),
            ]
            for name, (reference_count, prediction_count, values) in zip(
                [*names, "all"], class_results, strict=True
            )
        ]
    headings = (f"ap@{threshold:g}" for threshold in iou_thresholds)
    return pd.DataFrame(
        rows, columns=["method", "class", "references", "predictions", *headings, "map"]
    )


def build_precision_table(frame: pd.DataFrame, detections: CohortDetections) -> Table:
    cells = [
        [*map(str, row[:4]), *(BLANK if math.isnan(value) else f"{value:.3f}" for value in row[4:])]
        for row in frame.itertuples(index=False)
    ]
    notes = ["map is the mean AP at IoU 0.50, 0.55, ... 0.95."]
    if counts := Counter(problem.method or "the reference" for problem in detections.problems):
        sides = [f"{side} ({format_count(count, 'problem')})" for side, count in counts.items()]
        notes.append(
            f"Inputs have problems: {format_list(sides, 30)}. A missing or invalid prediction"
            " counts as an empty one, and a case with an unusable reference is left out."
        )
    return Table("Average precision", list(frame.columns), cells, 2, notes=notes)
