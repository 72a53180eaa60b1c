"""The display of a metric's values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fastseg.errors import FastsegError
from fastseg.metrics.table import find_metric

BLANK = "–"
_MAX_DECIMALS = 15


def get_decimals(metric: str) -> int:
    definition = find_metric(metric)
    return 2 if definition.unit or (definition.is_lesion_wise and definition.worst is None) else 3


@dataclass(frozen=True)
class NumberFormat:
    percent: bool = False  # applies to the metrics without a unit whose perfect value is 1
    decimals: int | None = None  # None: by the metric

    def __post_init__(self) -> None:
        if self.decimals is not None and self.decimals not in range(_MAX_DECIMALS + 1):
            raise FastsegError(
                f"--decimals must be an integer from 0 to {_MAX_DECIMALS}, got {self.decimals!r}."
            )

    def format_heading(self, metric: str) -> str:
        definition = find_metric(metric)
        unit = "%" if self._is_percentage(metric) else definition.unit
        return f"{definition.title} ({unit})" if unit else definition.title

    def format_number(self, value: float, metric: str, sign: str = "") -> str:
        if math.isnan(value):
            return BLANK
        factor, decimals = (100, 1) if self._is_percentage(metric) else (1, get_decimals(metric))
        if self.decimals is not None:
            decimals = int(self.decimals)
        return f"{value * factor:{sign}z.{decimals}f}"

    def format_interval(self, low: float, high: float, metric: str) -> str:
        if math.isnan(low):
            return BLANK
        return f"[{self.format_number(low, metric)}, {self.format_number(high, metric)}]"

    def format_mean_and_sd(self, row: Mapping[str, Any]) -> str:
        mean, sd = (self.format_number(row[name], row["metric"]) for name in ("mean", "sd"))
        return mean if sd == BLANK else f"{mean} ± {sd}"

    def _is_percentage(self, metric: str) -> bool:
        return self.percent and find_metric(metric).perfect == 1 and not find_metric(metric).unit


DEFAULT_FORMAT = NumberFormat()
format_heading = DEFAULT_FORMAT.format_heading
format_number = DEFAULT_FORMAT.format_number
format_interval = DEFAULT_FORMAT.format_interval
