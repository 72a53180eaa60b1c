"""The arguments of `Scorer.update` that have a value for each case."""

import numbers
import os
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from fastseg.cohort.accumulation import CaseKey
from fastseg.engine.batch_planning import Spacing
from fastseg.errors import FastsegError
from fastseg.settings.model import OPTIONS_BY_KEYWORD
from fastseg.volumes.formats.tensors import read_array

Spacings = Any  # a number, or a sequence, array or tensor with one or two axes


def parse_case_ids(case_ids: Any, case_count: int) -> list[CaseKey]:
    """Return each case's id as text, or else a key that only a copy of this batch shares."""
    if case_ids is None:
        token = os.urandom(16)
        return [(token, index) for index in range(case_count)]
    values = _to_python(case_ids)
    if isinstance(values, str) or not isinstance(values, Iterable):
        values = [values]
    is_ordered = not isinstance(values, Set | Mapping)
    values = [value if type(value) is str else _to_python(value) for value in values]
    if len(values) != case_count or not is_ordered:
        raise FastsegError(f"case_ids must be a sequence of {case_count} ids, one for each case.")
    for value in values:
        if not isinstance(value, str | numbers.Integral | os.PathLike) or value == "":
            raise FastsegError(f"case_ids must hold integers or non-empty strings, got {value!r}.")
    return list(map(str, values))


def parse_spacings(
    spacing: Spacings, default: Spacing, case_count: int, spatial_dims: int
) -> list[Spacing]:
    """Return each case's spacing. A sequence of numbers always runs over the spatial axes."""
    parse = OPTIONS_BY_KEYWORD["spacing"].parse_value
    if spacing is None:
        return [default] * case_count
    values = _to_python(spacing)
    if not isinstance(values, list) or not any(isinstance(row, list) for row in values):
        return [parse(values)] * case_count
    lengths = {len(row) if isinstance(row, list) else 0 for row in values}
    # PyTorch's default collation turns the cases' tuples into one tensor per axis.
    may_be_collated = (
        isinstance(spacing, list | tuple)
        and all(hasattr(row, "detach") for row in spacing)
        and (len(values), lengths) == (spatial_dims, {case_count})
        and not np.array_equal(values, np.transpose(values))
    )
    if may_be_collated:
        raise FastsegError(
            f"spacing is a list of {spatial_dims} tensors, as a DataLoader collates tuples. Pass"
            " torch.stack(spacing, dim=1) for one tensor per axis, or dim=0 for one per case."
        )
    if (len(values), lengths) != (case_count, {spatial_dims}):
        raise FastsegError(
            f"A spacing for each case must have the shape ({case_count}, {spatial_dims}), got"
            f" {len(values)} rows of length {' or '.join(map(str, sorted(lengths)))}."
        )
    if any(isinstance(value, list) for row in values for value in row):
        raise FastsegError("spacing must have at most 2 axes: the cases, then the spatial axes.")
    parsed = {row: parse(row) for row in set(map(tuple, values))}
    return [parsed[tuple(row)] for row in values]


def _to_python(value: Any) -> Any:
    """Convert arrays and tensors, also within sequences, to lists and Python scalars."""
    if isinstance(value, list | tuple):
        return list(map(_to_python, value))
    return read_array(value).tolist() if hasattr(value, "dtype") else value
