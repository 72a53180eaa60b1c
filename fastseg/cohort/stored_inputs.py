"""Reopen the inputs of a finished run. Pictures and `export-errors` use only this module."""

import json

from fastseg.errors import FastsegError
from fastseg.redaction import REDACTED
from fastseg.storage.tables import Results
from fastseg.volumes.locations import is_lost_object, is_url
from fastseg.volumes.model import Source, add_images


def get_case_sources(results: Results, method: str, case: str) -> tuple[Source, Source | None]:
    """Return the reference and the prediction of one row of cases.csv, for `open_input`.

    The prediction is None if it was missing.
    """
    cases = results.cases
    row = cases[(cases["method"] == method) & (cases["case"] == case)].iloc[0]
    images = row["images"] if isinstance(row.get("images"), str) else "null"
    for location in (row["reference"], row["prediction"], images):
        if REDACTED in location and is_url(location):
            raise FastsegError("The URL's credentials are not stored.")
    reference, prediction = (
        results.in_memory_inputs.get(cell) or json.loads(cell)
        for cell in (row["reference"], row["prediction"])
    )
    if reference is None or any(map(is_lost_object, (reference, prediction))):
        raise FastsegError(f"The case {case!r} was scored in memory, so it has no files to reopen.")
    return add_images(reference, json.loads(images)), prediction
