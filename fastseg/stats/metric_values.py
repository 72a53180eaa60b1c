"""Parse options that give a number per metric, such as `dice=0.02,tumor:hd95=1`."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fastseg.errors import FastsegError
from fastseg.phrases import format_list
from fastseg.stats.rows import Rows
from fastseg.volumes.model import normalize_name


def parse_metric_values(
    value: str | Mapping[str, float] | Iterable[Any], flag: str
) -> list[tuple[str, float]]:
    """Return (name, number) pairs. The name is empty for a bare number."""
    if isinstance(value, Mapping):
        items = list(value.items())
    else:
        texts = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        parts = [part for text in texts for part in re.split("[,;]", str(text)) if part.strip()]
        items = [part.rpartition("=")[::2] for part in parts]
    try:
        terms = [(str(name).strip(), float(number)) for name, number in items]
    except (TypeError, ValueError):
        terms = []
    if not terms or not all(math.isfinite(number) for _, number in terms):
        raise FastsegError(
            f"{flag} must give a finite number for each metric, as in dice=0.5,hd95=2,"
            f" got {value!r}."
        )
    return terms


def select_labels(rows: Rows, label: str) -> np.ndarray:
    """Return a mask of the labels whose key or name is `label`. Raise if there is none."""
    spellings = zip(rows.labels, rows.names, strict=True)
    mask = np.array([normalize_name(label) in map(normalize_name, pair) for pair in spellings])
    if not mask.any():
        raise FastsegError(
            f"This run has no label {label!r}. It has {format_list(rows.labels, 30)}."
        )
    return mask
