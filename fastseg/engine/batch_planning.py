"""Divides a batch into stacks of cases with one geometry, and cases that are scored singly."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fastseg.engine.batch import BatchScores, RowChecksums, score_stack, supports_stacking
from fastseg.engine.evaluator import CaseEvaluator
from fastseg.engine.interpretation import interpret_layer, may_hold_gray_levels
from fastseg.engine.logits import apply_softmax
from fastseg.errors import InputError
from fastseg.measurements.confusion import ConfusionCounts
from fastseg.parallel.resources import BlockwiseRequiredError, Resources
from fastseg.parallel.schedulers import ThreadScheduler
from fastseg.rle.masks import PREDICTION
from fastseg.rle.runs import MemoryBudgetError
from fastseg.settings.model import Settings
from fastseg.volumes.batches import Batch
from fastseg.volumes.model import Layer, Segmentation, Volume

Spacing = tuple[float, ...] | None

# Stacking saves a fixed time per case, and may copy a strided batch, so large cases are left out.
_MAX_STACK_VOXELS = 1 << 24


class BatchEvaluator:
    """Scores one batch against its reference. Both have the same number of cases."""

    def __init__(
        self,
        sides: tuple[Batch, Batch],
        case_names: Sequence[object],
        spacings: Sequence[Spacing],
        settings: Settings,
        scheduler: ThreadScheduler,
    ) -> None:
        self._sides, self._case_names, self._spacings = sides, case_names, spacings
        self._settings, self._scheduler = settings, scheduler
        self._resources = scheduler.get_case_resources(1)

    def iterate_scores(self) -> Iterator[BatchScores]:
        """Yield the scores of all cases, in order."""
        step = _MAX_STACK_VOXELS // self._sides[0].case_voxels
        step = max(step * supports_stacking(self._settings), 1)
        for _, group in itertools.groupby(enumerate(self._list_geometries()), lambda item: item[1]):
            indices = [index for index, _ in group]
            for start in indices[::step]:
                stop = min(start + step, indices[-1] + 1)
                if stop - start > 1 and (scores := self._try_stack(start, stop)):
                    yield scores
                else:
                    yield from map(self._score_case, range(start, stop))

    def _list_geometries(self) -> Sequence[object]:
        """Return a key for each case. Equal keys mean equal distances and the same alignment."""
        affines = [side.affines for side in self._sides if side.affines is not None]
        if not affines:
            return self._spacings
        return [
            (spacing, first[:, :-1].tobytes()) if np.array_equal(first, last) else object()
            for spacing, first, last in zip(self._spacings, affines[0], affines[-1], strict=True)
        ]

    def _open_case(self, index: int) -> tuple[Settings, Segmentation, Segmentation]:
        settings = self._settings
        if self._spacings[index] != settings.spacing:
            settings = replace(settings, spacing=self._spacings[index])
        reference, prediction = (
            side.open_case(index, f"the {title} of case {self._case_names[index]}")
            for side, title in zip(self._sides, ("reference", "prediction"), strict=True)
        )
        prediction = apply_softmax(prediction, reference, settings)
        return settings, _make_segmentation(reference), _make_segmentation(prediction)

    def _try_stack(self, start: int, stop: int) -> BatchScores | None:
        """Return None if the cases must be scored singly, which also attributes any problem."""
        with suppress(InputError, MemoryBudgetError):
            settings, reference, prediction = self._open_case(start)
            evaluator = CaseEvaluator(reference, settings, self._resources, may_borrow_spacing=True)
            first = evaluator.align(prediction, RowChecksums())
            if not all(aligned.transform.as_stored for aligned in first.layers):
                return None
            if first.prediction[0].encoding.needs_sigmoid and not all(
                map(self._needs_sigmoid, range(start + 1, stop))
            ):
                return None
            stacks: list[Volume] = [
                side.select_cases(start, stop).open_stack(aligned.layer.volume)
                for side, aligned in zip(self._sides, first.layers, strict=True)
            ]
            if settings.threshold is not None and any(map(may_hold_gray_levels, stacks)):
                return None
            scores = score_stack(evaluator, first, stacks, self._resources)
            if scores.rows.problems or len(scores.rows.notes) > len(first.notes):
                return None
            for index in _find_filled_cases(scores, settings):
                self._score_case(start + index)
            return scores
        return None

    def _needs_sigmoid(self, index: int) -> bool:
        settings, _, prediction = self._open_case(index)
        return interpret_layer(prediction.layers[0], settings, True)[1].needs_sigmoid

    def _score_case(self, index: int) -> BatchScores:
        try:
            return self._measure_case(index, self._resources)
        except BlockwiseRequiredError:
            with self._scheduler:
                return self._measure_case(index, self._scheduler.get_block_resources())

    def _measure_case(self, index: int, resources: Resources) -> BatchScores:
        settings, reference, prediction = self._open_case(index)
        evaluator = CaseEvaluator(reference, settings, resources, may_borrow_spacing=True)
        try:
            result = evaluator.measure(prediction, ConfusionCounts(), RowChecksums())
            return BatchScores.from_result(result)
        except InputError:
            # A diverged network is a result; any other error would recur in every batch.
            values = self._sides[PREDICTION].data[index]
            if not (values != values).any():
                raise
            problem = InputError(prediction.name, "it holds NaN", "Check the model that wrote it")
            result = evaluator.measure(None, RowChecksums())
            return BatchScores.from_result(
                replace(result, problems=[problem, *result.problems]), "invalid"
            )


def _make_segmentation(volume: Volume) -> Segmentation:
    return Segmentation(volume.name, (Layer(volume),))


def _find_filled_cases(scores: BatchScores, settings: Settings) -> list[int]:
    """Return the cases in which one of several reference labels might be the background."""
    if settings.background is not None or settings.labels is not None:
        return []
    sizes = scores.rows.counts[:, 0] + scores.rows.counts[:, 2]
    large_rows = np.flatnonzero(2 * sizes > scores.rows.voxel_count)
    offsets = scores.offsets
    return [
        index
        for index in (offsets.searchsorted(large_rows, "right") - 1).tolist()
        if np.count_nonzero(sizes[offsets[index] : offsets[index + 1]]) > 1
    ]
