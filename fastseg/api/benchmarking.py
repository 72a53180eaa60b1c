"""Times fastseg beside the NumPy and SciPy baseline on a user's own cases."""

import logging
import random
import time
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Unpack

import numpy as np

from fastseg.api.pair import score
from fastseg.cohort.discovery.pairing import pair_files
from fastseg.cohort.images import assign_images
from fastseg.engine.queries import evaluate_pair
from fastseg.engine.results import PairResult
from fastseg.errors import FastsegError, InputError
from fastseg.metrics.baseline import BASELINE_METRICS, score_label_maps
from fastseg.metrics.table import find_metric
from fastseg.parallel.resources import count_usable_cores, get_memory_limit
from fastseg.rle.runs import decode_runs, sort_runs, to_runs
from fastseg.settings.boundary import public_function
from fastseg.settings.builder import make_settings, reads_probabilities
from fastseg.settings.keywords import ConventionName, OverlapOptions
from fastseg.volumes.model import add_images

_log = logging.getLogger("fastseg")
_BYTES_PER_VOXEL = 16  # of both label maps and the baseline's temporaries


class _LabelMaps(NamedTuple):
    reference: np.ndarray
    prediction: np.ndarray
    label_count: int


@public_function
def benchmark(
    reference: Any,
    predictions: Any = (),
    *,
    cases: int = 5,
    repeats: int = 3,
    seed: int = 0,
    **options: Unpack[OverlapOptions],
) -> dict[str, Any]:
    """Time Dice, HD95, ASSD and NSD at 2 mm beside a NumPy and SciPy baseline, and compare values.

    Both score the same label maps in memory, on the same cores; reading the files is not timed.
    Without a voxel spacing only Dice is timed.

    Parameters
    ----------
    reference, predictions
        A cohort, as for `score_cohort`.
    cases
        The number of cases to sample. Each is timed for every method.
    repeats
        The number of timed calls for each pair, after one that is not counted.
    seed
        The seed of the sample.
    **options
        The options of `score`, other than `metrics`.

    Returns
    -------
    dict
        `speedup` is the baseline's time over fastseg's, each summed over the pairs' medians.
        `values_agree` is whether all values agree to 1e-5. `fastseg` and `baseline` each hold
        `warm_up_seconds`, `median_seconds`, `p95_seconds` and `peak_memory_mb`.

    Examples
    --------
    >>> import fastseg, numpy as np, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     np.save(f"{directory}/a.npy", np.tri(8))
    ...     result = fastseg.benchmark(f"{directory}/a.npy", f"{directory}/a.npy", spacing=1)
    >>> result["values_agree"]
    True
    """
    return run_benchmark(reference, predictions, cases=cases, repeats=repeats, seed=seed, **options)


def run_benchmark(
    reference: Any, predictions: Any, *, cases: int, repeats: int, seed: int, **options: Any
) -> dict[str, Any]:
    if min(cases, repeats) < 1:
        raise FastsegError(f"cases and repeats must be at least 1, not {cases} and {repeats}.")
    resources = {key: options.pop(key, None) for key in ("workers", "memory", "client")}
    images = options.pop("images", None)
    settings = make_settings(**options)
    # These metrics say that a prediction holds probabilities or confidences.
    soft_metrics = [
        name
        for name in settings.metrics
        if find_metric(name).reads_probabilities or find_metric(name).reads_detection_map
    ]
    settings = replace(settings, metrics=("dice", *soft_metrics))
    cohort = pair_files(reference, predictions, probabilities=reads_probabilities(settings))
    cohort = assign_images(cohort, images)
    paired = [
        case for case in cohort.cases if any(x is not None for x in case.predictions.values())
    ]
    timings: dict[str, list[list[float]]] = {"fastseg": [], "baseline": []}
    peak_bytes = dict.fromkeys(timings, 0)
    metric_count, disagreements, errors = 1, [], []
    for case in random.Random(seed).sample(paired, min(cases, len(paired))):
        for method, source in case.predictions.items():
            if source is None:
                continue
            try:
                result = evaluate_pair(
                    add_images(case.reference, case.images), source, settings, **resources
                )
            except InputError as error:
                errors.append(str(error))
                _log.warning("Skipped %s", error)
                continue
            groups, spacing = list(_decode_label_maps(result)), result.pair.context.grid.spacing
            if not groups:
                continue
            arguments: tuple[list[_LabelMaps], Any, Any] = (
                groups,
                spacing and spacing[-groups[0].reference.ndim :],
                settings.convention,
            )
            calls = {
                "fastseg": partial(_score_with_fastseg, *arguments, resources["workers"]),
                "baseline": partial(_score_with_baseline, *arguments),
            }
            values = []
            for name, call in calls.items():
                timings[name].append([_time_call(call) for _ in range(1 + repeats)])
                scores, peak = _trace_call(call)
                peak_bytes[name] = max(peak_bytes[name], peak)
                values.append(scores)
            metric_count = max(metric_count, values[0].shape[1])
            if not np.allclose(values[0], values[1], rtol=1e-5, atol=1e-9):
                disagreements.append(f"{method}, {case.id}")
    if not timings["fastseg"]:
        raise FastsegError(" ".join(["No sampled pair has a label to score.", *errors[:1]]))
    seconds = {name: np.array(rows)[:, 1:] for name, rows in timings.items()}
    totals = {name: np.median(rows, axis=1).sum() for name, rows in seconds.items()}
    return {
        "speedup": float(totals["baseline"] / totals["fastseg"]),
        "values_agree": not disagreements,
        "disagreements": disagreements,
        "skipped": errors,
        "pair_count": len(timings["fastseg"]),
        "metrics": BASELINE_METRICS[:metric_count],
        "convention": settings.convention,
        "core_count": count_usable_cores(),
        **{
            name: {
                "warm_up_seconds": timings[name][0][0],
                "median_seconds": float(np.median(seconds[name])),
                "p95_seconds": float(np.percentile(seconds[name], 95)),
                "peak_memory_mb": peak_bytes[name] / 1e6,
            }
            for name in timings
        },
    }


def _decode_label_maps(result: PairResult) -> Iterator[_LabelMaps]:
    """Yield the pair as label maps. Labels that overlap go into separate maps."""
    context, tally = result.pair.context, result.tally
    box = context.volume_box
    if box.voxel_count * _BYTES_PER_VOXEL > get_memory_limit():
        raise FastsegError(f"{context.name} has {box.voxel_count:,} voxels: too many for NumPy.")
    sides = result.pair.read_masks(box)[0]
    groups: list[list[np.ndarray]] = []  # each side's runs
    label_counts: list[int] = []
    for row in np.flatnonzero(tally.tp + tally.fp + tally.fn):
        masks = [side.get_mask(result.rows.labels[row]) for side in sides]
        fitting = (i for i, group in enumerate(groups) if not any(map(_has_overlap, masks, group)))
        if (index := next(fitting, len(groups))) == len(groups):
            groups.append([to_runs(mask[:0]) for mask in masks])
            label_counts.append(0)
        label_counts[index] += 1
        groups[index] = [
            sort_runs(np.concatenate([runs, to_runs(mask, label_counts[index])]))
            for runs, mask in zip(groups[index], masks, strict=True)
        ]
    for group, count in zip(groups, label_counts, strict=True):
        arrays = (decode_runs(runs, box.shape, np.min_scalar_type(count).type) for runs in group)
        reference, prediction = (array[0] if len(array) == 1 else array for array in arrays)
        yield _LabelMaps(reference, prediction, count)


def _has_overlap(mask: np.ndarray, runs: np.ndarray) -> bool:
    starts, stops = runs[:, 0], runs[:, 1]
    return bool((starts.searchsorted(mask[:, 1]) > stops.searchsorted(mask[:, 0], "right")).any())


def _score_with_fastseg(
    groups: list[_LabelMaps], spacing: Any, convention: ConventionName, workers: int | None
) -> np.ndarray:
    metrics = BASELINE_METRICS if spacing else ["dice"]
    tables = [
        score(
            reference,
            prediction,
            spacing or (1,) * reference.ndim,
            range(1, label_count + 1),
            metrics,
            convention,
            workers=workers,
        )
        for reference, prediction, label_count in groups
    ]
    return np.column_stack([np.hstack([table[name] for table in tables]) for name in metrics])


def _score_with_baseline(groups: list[_LabelMaps], spacing: Any, convention: str) -> np.ndarray:
    return np.vstack([score_label_maps(*group, spacing, convention) for group in groups])


def _time_call(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _trace_call(call: Callable[[], np.ndarray]) -> tuple[np.ndarray, int]:
    """Return the result, and the peak bytes that Python, NumPy and Numba allocated for it."""
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
