"""Direct queries about one pair, on this machine's cores or on a cluster."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from fastseg.engine.evaluator import CaseEvaluator
from fastseg.engine.results import PairResult
from fastseg.errors import FastsegError
from fastseg.measurements.confusion import ConfusionCounts
from fastseg.measurements.contract import Measurement, Result
from fastseg.parallel.resources import BlockwiseRequiredError, Resources, get_memory_limit
from fastseg.parallel.schedulers import Scheduler, ThreadScheduler
from fastseg.settings.model import Settings
from fastseg.volumes.model import Source
from fastseg.volumes.opening import open_input

MISSING_PREDICTION = object()  # is measured as an empty prediction


def evaluate_pair(
    reference: Source, prediction: Source, settings: Settings, *extra: Measurement, **resources: Any
) -> PairResult:
    return run_query(CaseEvaluator.measure, reference, prediction, settings, *extra, **resources)


def run_query(
    measure: Callable[..., Result],
    reference: Source,
    prediction: Source,
    settings: Settings,
    *extra: Measurement,
    workers: int | None = None,
    memory: int | str | None = None,
    client: Any = None,
) -> Result:
    """Return the result of `measure`, which is a method of `CaseEvaluator`."""
    opened_reference = open_input(reference, level=settings.level, name="reference")
    opened_prediction = None
    if prediction is not MISSING_PREDICTION:
        opened_prediction = open_input(prediction, level=settings.level, name="prediction")

    def measure_with(resources: Resources) -> Result:
        evaluator = CaseEvaluator(opened_reference, settings, resources, may_borrow_spacing=True)
        return measure(evaluator, opened_prediction, *extra)

    if memory is None and client is None and isinstance(reference, np.ndarray):
        memory = get_memory_limit() // 3  # a caller that holds the arrays has memory to spare
    scheduler: Scheduler = ThreadScheduler(workers, memory)
    with suppress(BlockwiseRequiredError):
        return measure_with(scheduler.get_case_resources(1))
    if client is not None:
        from fastseg.parallel.distributed import DistributedScheduler

        scheduler = DistributedScheduler(client, memory)
    with scheduler:
        return measure_with(scheduler.get_block_resources())


def count_overlaps(
    reference: Source, prediction: Source, settings: Settings | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the reference ids, predicted ids and voxel counts of all pairs but (0, 0)."""
    settings = replace(settings or Settings(), metrics=(), labels=())
    table = evaluate_pair(reference, prediction, settings, ConfusionCounts()).tally[
        ConfusionCounts()
    ]
    if table is None:
        raise FastsegError("Instances must be the ids of one volume, not layers or probabilities.")
    reference_ids, prediction_ids, voxel_counts = table.T
    return reference_ids, prediction_ids, voxel_counts
