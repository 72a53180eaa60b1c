"""Scores of one pair. The reference is always the first argument."""

import functools
import logging
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack

import numpy as np

from fastseg.engine.evaluator import CaseEvaluator, MissingSpacingError
from fastseg.engine.queries import run_query
from fastseg.engine.results import BatchedResult, PairResult
from fastseg.engine.scores import compute_all_rows
from fastseg.errors import FastsegError
from fastseg.measurements.confusion import ConfusionCounts
from fastseg.measurements.distances import SurfaceDistances
from fastseg.metrics.table import find_metric
from fastseg.metrics.tallies import Tally
from fastseg.settings.boundary import public_function, translate_error, translate_flags
from fastseg.settings.builder import make_settings
from fastseg.settings.keywords import (
    ConventionName,
    DistanceOptions,
    LabelSelection,
    MetricNames,
    OverlapOptions,
    ScoreOptions,
    Spacing,
)
from fastseg.settings.overlap_defaults import (
    NO_SPACING_NOTE,
    select_overlap_metrics,
    uses_default_metrics,
)
from fastseg.volumes.model import Source, add_images

if TYPE_CHECKING:
    import pandas as pd

Average = Literal["macro", "micro"] | None

_Result = TypeVar("_Result", bound=PairResult | BatchedResult)
_log = logging.getLogger("fastseg")
_MAX_MATRIX_LABELS = 10_000


@public_function
def score(
    reference: Source,
    prediction: Source,
    spacing: Spacing = None,
    labels: LabelSelection = None,
    metrics: MetricNames = None,
    convention: ConventionName = None,
    **options: Unpack[ScoreOptions],
) -> "pd.DataFrame":
    """Score a prediction against its reference, with one row per label.

    Parameters
    ----------
    reference, prediction : path, array, image or mapping
        A 2D or 3D segmentation: a path, a NumPy, Zarr, Dask or xarray array, an image object, a
        tensor, or a mapping from structure names to masks.
    spacing : float or sequence of float, optional
        The voxel size in mm, in the order of the array's axes. It overrides a file's spacing.
    labels : str, path, sequence or mapping, optional
        Ids, names, regions or a label file. By default, the labels in either volume.
    metrics : str or sequence of str, optional
        Metric names. The default is dice, iou, hd, hd95, assd and nsd@2; without a spacing, it is
        dice and iou.
    convention : {"deepmind", "monai", "medpy", "itk"}, optional
        The definition of surface distances. The default is "deepmind".
    **options
        The other options of `fastseg score`, with underscores for hyphens, such as `protocol`,
        `ignore`, `threshold`, `resample`, `workers` and `memory`; and `client` for a Dask cluster.
        `images` is the scan, whose grid a DICOM structure set or a cropped reference takes.

    Returns
    -------
    pandas.DataFrame
        The columns label, name, status, tp, fp and fn, then one column per metric.

    Examples
    --------
    >>> fastseg.score([[0, 1, 1, 1]], [[0, 0, 1, 1]], spacing=0.5, metrics="dice,hd")
       label name status  tp  fp  fn  dice   hd
    0      1          ok   2   0   1   0.8  0.5
    """
    import pandas as pd

    result = _evaluate_inputs(
        CaseEvaluator.measure_or_batch,
        reference,
        prediction,
        dict(options, spacing=spacing, labels=labels, metrics=metrics, convention=convention),
    )
    scores, settings = compute_all_rows(result), result.pair.settings
    has_integer_keys = all(isinstance(label, int) for label in scores.labels)
    names = _make_column_index(settings.metrics)
    text_dtype: Any = names.dtype
    columns = [
        np.array(scores.labels, np.int64 if has_integer_keys else object),
        pd.array(scores.names, text_dtype),
        pd.array(scores.status, text_dtype),
        *scores.counts.T,
        *scores.values.T,
    ]
    table = pd.DataFrame(dict(enumerate(columns)), copy=False)
    table.columns = names.copy()
    table.attrs["convention"] = settings.convention
    return table


@public_function
def dice(
    reference: Source,
    prediction: Source,
    *,
    average: Average = "macro",
    **options: Unpack[OverlapOptions],
) -> Any:
    """Compute the Dice coefficient, 2 TP / (2 TP + FP + FN). It is 1 for two empty masks.

    Parameters
    ----------
    reference, prediction : path, array, image or mapping
        The segmentations, as for `score`. Their labels are never merged.
    average : {"macro", "micro", None}
        The mean over labels, the score of their summed counts, or one value per label.
    **options
        The options of `score`, except `metrics`.

    Returns
    -------
    float or pandas.Series
        A Series indexed by label if `average` is None.

    Examples
    --------
    >>> fastseg.dice([[0, 1, 1, 1]], [[0, 0, 1, 1]])
    0.8
    """
    return _average_metric("dice", reference, prediction, average, options)


@public_function
def iou(
    reference: Source,
    prediction: Source,
    *,
    average: Average = "macro",
    **options: Unpack[OverlapOptions],
) -> Any:
    """Compute the intersection over union, TP / (TP + FP + FN). It is 1 for two empty masks.

    Parameters
    ----------
    reference, prediction, average, **options
        As for `dice`.

    Returns
    -------
    float or pandas.Series

    Examples
    --------
    >>> fastseg.iou([[1, 1, 2, 2]], [[1, 0, 2, 2]], average=None).to_dict()
    {1: 0.5, 2: 1.0}
    """
    return _average_metric("iou", reference, prediction, average, options)


@public_function
def fbeta(
    reference: Source,
    prediction: Source,
    beta: float = 1.0,
    *,
    average: Average = "macro",
    **options: Unpack[OverlapOptions],
) -> Any:
    """Compute the F-beta score, (1 + β²) TP / ((1 + β²) TP + β² FN + FP).

    Parameters
    ----------
    reference, prediction, average, **options
        As for `dice`.
    beta : float
        The weight of recall relative to precision.

    Returns
    -------
    float or pandas.Series

    Examples
    --------
    >>> round(fastseg.fbeta([[1, 1]], [[1, 0]], beta=2), 3)
    0.556
    """
    return _average_metric(f"fbeta@{beta}", reference, prediction, average, options)


@public_function
def hausdorff(
    reference: Source,
    prediction: Source,
    spacing: Spacing = None,
    percentile: float = 100,
    *,
    average: Average = "macro",
    **options: Unpack[DistanceOptions],
) -> Any:
    """Compute the Hausdorff distance: a percentile of the distances between the surfaces, in mm.

    It is 0 for two empty masks, and infinite if only one is empty.

    Parameters
    ----------
    reference, prediction, spacing
        As for `score`.
    percentile : float
        From 0 to 100; 95 gives HD95.
    average, **options
        As for `dice`. "micro" pools the surfaces of all labels.

    Returns
    -------
    float or pandas.Series

    Examples
    --------
    >>> fastseg.hausdorff([[1, 1, 1, 0]], [[1, 0, 0, 0]], spacing=0.5)
    1.0
    """
    metric_name = f"hd@{percentile}"
    return _average_metric(
        metric_name, reference, prediction, average, dict(options, spacing=spacing)
    )


@public_function
def surface_dice(
    reference: Source,
    prediction: Source,
    spacing: Spacing = None,
    tolerance: float = 2.0,
    *,
    average: Average = "macro",
    **options: Unpack[DistanceOptions],
) -> Any:
    """Compute the surface Dice (NSD): the fraction of both surfaces that is close to the other.

    Parameters
    ----------
    reference, prediction, spacing, average, **options
        As for `hausdorff`.
    tolerance : float
        The maximum distance in mm at which a surface point counts as correct.

    Returns
    -------
    float or pandas.Series

    Examples
    --------
    >>> fastseg.surface_dice([[1, 1, 1, 0]], [[1, 1, 0, 0]], spacing=1, tolerance=1)
    1.0
    """
    metric_name = f"nsd@{tolerance}"
    return _average_metric(
        metric_name, reference, prediction, average, dict(options, spacing=spacing)
    )


@public_function
def confusion_matrix(
    reference: Source, prediction: Source, **options: Unpack[OverlapOptions]
) -> "pd.DataFrame":
    """Count the voxels of each combination of reference label and predicted label.

    Parameters
    ----------
    reference, prediction, **options
        As for `dice`. Ids that `labels` omits count as background.

    Returns
    -------
    pandas.DataFrame
        One row per reference label and one column per predicted label, the background first.

    Examples
    --------
    >>> fastseg.confusion_matrix([[0, 1, 1, 1]], [[0, 0, 1, 1]]).to_numpy().tolist()
    [[1, 0], [1, 2]]
    """
    import pandas as pd

    result = _evaluate_inputs(
        CaseEvaluator.measure,
        reference,
        prediction,
        dict(options, metrics="dice"),
        ConfusionCounts(),
    )
    cells = result.list_confusion()
    if not cells:
        raise FastsegError(
            "confusion_matrix requires one label volume as reference and one as prediction."
        )
    labels, background = result.pair.settings.labels, cells[0][0]
    keys = {key for cell in cells for key in cell[:2]}
    if labels is not None:
        keys = {background, *(key for label in labels for key in label.ids or [label.key])}
    if len(keys) > _MAX_MATRIX_LABELS:
        raise FastsegError(
            f"A confusion matrix is limited to {_MAX_MATRIX_LABELS:,} labels, got {len(keys):,}."
            " Select some with labels=."
        )
    sorted_keys = sorted(keys, key=lambda key: (key != background, isinstance(key, str), key))
    indices = {key: index for index, key in enumerate(sorted_keys)}
    matrix = np.zeros((len(keys), len(keys)), np.int64)
    for reference_key, prediction_key, voxel_count in cells:
        matrix[indices.get(reference_key, 0), indices.get(prediction_key, 0)] += voxel_count
    return pd.DataFrame(
        matrix, pd.Index(sorted_keys, name="reference"), pd.Index(sorted_keys, name="prediction")
    )


@functools.lru_cache(maxsize=64)
def _make_column_index(metrics: tuple[str, ...]) -> "pd.Index":
    """Its dtype is pandas' default for text. Inferring that is a tenth of a small pair's time."""
    import pandas as pd

    return pd.Index(["label", "name", "status", "tp", "fp", "fn", *metrics])


def _evaluate_inputs(
    measure: Callable[..., _Result],
    reference: Source,
    prediction: Source,
    options: dict[str, Any],
    *extra_measurements: Any,
    stacklevel: int = 4,
) -> _Result:
    """Evaluate the pair, and report its problems as warnings and its notes as log records."""
    resources = {name: options.pop(name, None) for name in ("workers", "memory", "client")}
    source = add_images(reference, options.pop("images", None))
    settings = make_settings(**options)
    result = run_query(measure, source, prediction, settings, *extra_measurements, **resources)
    problems = [error for error in result.problems if not isinstance(error, MissingSpacingError)]
    if len(problems) < len(result.problems) and uses_default_metrics(options):
        pair = replace(result.pair, settings=select_overlap_metrics(result.pair.settings))
        result = replace(
            result, pair=pair, problems=problems, notes=[*result.notes, NO_SPACING_NOTE]
        )
    for problem in result.problems:
        if isinstance(problem, MissingSpacingError):
            raise problem
        warnings.warn(str(translate_error(problem)), stacklevel=stacklevel)
    for note in result.notes:
        _log.warning("Note: %s", translate_flags(note, (reference, prediction)))
    return result


def _average_metric(
    name: str, reference: Source, prediction: Source, average: Average, options: Mapping[str, Any]
) -> Any:
    if average not in ("macro", "micro", None):
        raise FastsegError(f'average must be "macro", "micro" or None, got {average!r}.')
    options = dict(options, metrics=name)
    measure = CaseEvaluator.measure_or_batch
    result = _evaluate_inputs(measure, reference, prediction, dict(options), stacklevel=5)
    scores, metric = compute_all_rows(result), find_metric(name)
    values = scores.values[:, 0]
    is_unannotated = np.array([status == "unannotated" for status in scores.status], bool)
    is_present = scores.counts.any(axis=1) & ~is_unannotated
    if average is None:
        import pandas as pd

        values = np.where(is_present | is_unannotated, values, metric.perfect)
        return pd.Series(values, pd.Index(scores.labels, name="label"), name=name)
    if not is_present.any():
        return math.nan if is_unannotated.any() and is_unannotated.all() else float(metric.perfect)
    if np.isnan(values[is_present]).all():
        return math.nan
    if average == "macro":
        return float(values[~np.isnan(values)].mean())
    pooled = _pool_batches(result, ~is_unannotated)
    histograms = pooled.results.get(SurfaceDistances())
    requests = [x for x in metric.measurements if isinstance(x, SurfaceDistances)]
    if histograms and histograms.binned_tables and any(x.percentiles for x in requests):
        # The pooled percentile may lie in other bins than those of each label's own.
        pooling = SurfaceDistances(0)  # keeps every distance, since batches are refined separately
        if isinstance(result, PairResult):
            is_pooled = ~is_unannotated & ~result.tally[pooling].is_undefined
            pooling = SurfaceDistances(0, (), (), tuple(np.flatnonzero(is_pooled).tolist()))
            measure = CaseEvaluator.measure
        result = _evaluate_inputs(measure, reference, prediction, options, pooling, stacklevel=5)
        pooled = _pool_batches(result, ~is_unannotated)
    return float(metric(pooled)[0])


def _pool_batches(result: PairResult | BatchedResult, is_selected: np.ndarray) -> Tally:
    pooled = None
    for batch in result.iterate_batches():
        selected, is_selected = np.split(is_selected, [len(batch.rows.labels)])
        pooled = batch.tally.pool_rows(selected, pooled)
    assert pooled is not None
    return pooled
