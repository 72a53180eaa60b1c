"""Add what discovery knows about the cases to a run's results."""

import json

from fastseg.cohort.discovery.pairing import Cohort
from fastseg.storage.batched_tables import get_string_dtype
from fastseg.storage.tables import Results
from fastseg.volumes.locations import InMemoryInput


def add_case_metadata(results: Results, cohort: Cohort) -> None:
    """Add a text column to `results.cases` for each template field, and the cohort's notes."""
    import pandas as pd

    results.record["notes"][:0] = cohort.notes
    if cohort.has_frames:
        results.record["split_frames"] = True
    results.in_memory_inputs = {
        json.dumps(files): files
        for case in cohort.cases
        for files in (case.reference, *case.predictions.values())
        if isinstance(files, InMemoryInput)
    }
    metadata = {case.id: case.metadata for case in cohort.cases if case.metadata}
    if not metadata:
        return
    rows = []
    for method, case in results.cases[["method", "case"]].to_numpy().tolist():
        fields_by_side = metadata.get(case, {})
        rows.append(fields_by_side.get(method, {}) | fields_by_side.get("", {}))
    for name in dict.fromkeys(name for row in rows for name in row):
        column = f"{name}_field" if name in results.cases else name
        results.cases[column] = pd.array([row.get(name, "") for row in rows], get_string_dtype())
