"""Read the masks behind rows of scores.csv, and verify that they still give those rows."""

import pandas as pd

from fastseg.cohort.stored_inputs import get_case_sources
from fastseg.engine.error_masks import PairMasks, read_pair_masks
from fastseg.errors import FastsegError
from fastseg.metrics.averaging import FAILED_STATUSES
from fastseg.storage.schema import settings_from_json
from fastseg.storage.tables import Results


def read_scored_masks(results: Results, method: str, case: str, scores: pd.DataFrame) -> PairMasks:
    """Read the labels of `scores`, which are rows of `method` and `case`.

    A missing or invalid prediction is empty, as it was when it was scored.
    """
    reference, prediction = get_case_sources(results, method, case)
    if scores["status"].isin(FAILED_STATUSES).any():
        prediction = None
    settings, labels = settings_from_json(results.record["settings"]), scores["label"].tolist()
    masks = read_pair_masks(reference, prediction, settings, labels)
    counts = scores[["tp", "fp", "fn"]].to_numpy().tolist()
    if [masks.get_counts(label) for label in labels] != counts:
        subject = f"The files of the case {case!r}"
        if results.record["format_version"] == 1:
            subject += ", or fastseg's scoring rules,"
        raise FastsegError(f"{subject} have changed since they were scored.")
    return masks
