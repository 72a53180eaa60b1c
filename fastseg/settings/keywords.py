"""The types of the Python API's keyword options. A test compares them with the declarations.

A `TypedDict` must not repeat a named parameter, so each kind of function has its own subclass.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Union

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

PathText = str | os.PathLike[str]
Spacing = Union[float, str, Sequence[float], "np.ndarray", None]
LabelSelection = int | PathText | Iterable[Any] | None
MetricNames = str | Iterable[str] | None
ConventionName = Literal["deepmind", "monai", "medpy", "itk"] | None
EmptyReference = Literal["score", "skip"] | None


class ScoreOptions(TypedDict, total=False):
    """The options of `score`, apart from its named parameters."""

    protocol: PathText | None
    background: int | Literal["none"] | None
    ignore: int | None
    prediction_labels: PathText | Iterable[Any] | None
    label_aliases: PathText | Mapping[str, str | Iterable[str]] | None
    tolerances: float | PathText | Mapping[Any, float] | Sequence[str] | None
    absent: Literal["blank", "perfect"] | None
    empty_reference: EmptyReference
    threshold: float | None
    channels: Literal["exclusive", "independent"] | None
    resample: Literal["nearest"] | None
    ignore_geometry: bool | None
    rt_utils_contours: Literal["reference", "prediction", "both"] | None
    level: int | None
    images: Any
    connectivity: Literal[6, 18, 26] | None
    min_lesion_volume: float | None
    lesion_matching: Literal["iou", "optimal", "overlap", "dilation"] | None
    lesion_iou: float | None
    instances: bool | None
    workers: int | None
    memory: int | str | None
    client: Any


class DistanceOptions(ScoreOptions, total=False):
    labels: LabelSelection
    convention: ConventionName


class OverlapOptions(DistanceOptions, total=False):
    spacing: Spacing


class RaterOptions(OverlapOptions, total=False):
    metrics: MetricNames
    skip_missing: bool


class CohortOptions(RaterOptions, total=False):
    split_frames: bool


class BootstrapOptions(TypedDict, total=False):
    meta: Union[PathText, "pd.DataFrame", None]
    patient: str | None
    seed: int
    empty_reference: EmptyReference


class TableOptions(BootstrapOptions, total=False):
    format: Literal["table", "csv", "markdown", "latex", "json", "xlsx"] | None
    out: PathText | None


class CompareOptions(TableOptions, total=False):
    by: str | None
    metrics: str | Sequence[str] | None
    per_case: bool
    layout: Literal["long", "wide"]
    compact: bool
    percent: bool
    decimals: int | None


class SummaryOptions(CompareOptions, total=False):
    baseline: str | None


class RankOptions(TableOptions, total=False):
    metrics: str | Sequence[str] | None
    scheme: (
        Literal["mean-then-rank", "rank-then-mean", "by-label", "significance", "mean-score"] | None
    )
    tie_break: str | tuple[str, str] | None
    weights: str | Sequence[float] | Mapping[str, float] | None
    pooled: bool | None


class RegressionOptions(TableOptions, total=False):
    max_regression: str | Sequence[str] | Mapping[str, float] | None
    require: str | Sequence[str] | Mapping[str, float] | None
    method: str | None


class ReportOptions(BootstrapOptions, total=False):
    images: PathText | None
    worst: int
    worst_by: str | None
    baseline: str | None
    methods: str | Sequence[str] | None
    by: str | None
    figures: PathText | None
