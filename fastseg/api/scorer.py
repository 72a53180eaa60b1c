"""Accumulate scores batch by batch, as in the validation loop of a network."""

import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from fastseg.api.batch_arguments import Spacings, parse_case_ids, parse_spacings
from fastseg.cohort.accumulation import CaseEntry, CaseKey, CaseStore, build_results
from fastseg.engine.batch import BatchScores
from fastseg.engine.batch_planning import BatchEvaluator
from fastseg.engine.evaluator import MissingSpacingError
from fastseg.errors import FastsegError
from fastseg.metrics.table import find_metric
from fastseg.parallel.schedulers import ThreadScheduler
from fastseg.settings.boundary import public_function, translate_flags
from fastseg.settings.builder import make_settings
from fastseg.settings.keywords import MetricNames, OverlapOptions, PathText
from fastseg.settings.overlap_defaults import (
    NO_SPACING_NOTE,
    select_overlap_metrics,
    uses_default_metrics,
)
from fastseg.storage.journal import Journal
from fastseg.volumes.batches import Batch, open_batches

if TYPE_CHECKING:
    from fastseg.api.run import Run

_log = logging.getLogger("fastseg")


class Scorer:
    """Scores batches of 2D or 3D cases, and keeps only their rows of scores.

    Parameters
    ----------
    spatial_dims : {2, 3}
        The number of spatial axes of a case.
    metrics : str or sequence of str, optional
        As for `score`.
    method : str
        The name of the method whose predictions are scored.
    **options
        `convention`, `labels`, `spacing`, `channels`, `threshold` and the other options of
        `score`, except `client` and `images`.

    Examples
    --------
    >>> scorer = fastseg.Scorer(spatial_dims=2, metrics="dice")
    >>> scorer.update(np.array([[[0, 1, 1, 1]]]), np.array([[[0, 0, 1, 1]]]))
    >>> scorer.compute_mean("dice")
    0.8
    """

    @public_function
    def __init__(
        self,
        spatial_dims: Literal[2, 3],
        metrics: MetricNames = None,
        *,
        method: str = "prediction",
        **options: Unpack[OverlapOptions],
    ) -> None:
        if spatial_dims not in (2, 3):
            raise FastsegError(f"spatial_dims must be 2 or 3, got {spatial_dims!r}.")
        keywords: dict[str, Any] = dict(options, metrics=metrics)
        if keywords.pop("client", None) is not None:
            raise FastsegError("A Scorer runs in its own process, so it takes no client.")
        if keywords.pop("images", None) is not None:
            raise FastsegError("A Scorer takes no images, since a batch has its own grid.")
        self.spatial_dims, self.method = int(spatial_dims), _validate_method(method)
        self._scheduler_arguments = keywords.pop("workers", None), keywords.pop("memory", None)
        ThreadScheduler(*self._scheduler_arguments)  # validates them
        self._initial_settings = make_settings(**keywords)
        self._uses_default_metrics = uses_default_metrics(keywords)
        self.reset()

    def __repr__(self) -> str:
        metrics = list(self._settings.metrics)
        return (
            f"Scorer(spatial_dims={self.spatial_dims}, metrics={metrics}, cases={self.case_count})"
        )

    @property
    def case_count(self) -> int:
        """The number of distinct cases; with several methods, the largest number."""
        return max((len(store.entries) for store in self._stores.values()), default=0)

    def reset(self) -> None:
        """Discard all cases, as before a new epoch."""
        self._settings = self._initial_settings
        self._stores: dict[str, CaseStore] = {}
        self._has_warned = False

    @public_function
    def update(
        self,
        reference: Any,
        prediction: Any,
        spacing: Spacings = None,
        case_ids: Any = None,
        *,
        method: str | None = None,
    ) -> None:
        """Score one batch. If this raises, none of its cases is added.

        Parameters
        ----------
        reference, prediction : array, tensor or list
            Label maps of shape (batch, *spatial), or (batch, channels, *spatial) with one-hot
            masks, probabilities or logits. A list holds cases of any shapes, without a batch axis.
        spacing : float or array, optional
            The voxel size in mm: one number, one per spatial axis, or of shape (batch,
            spatial_dims). By default, that of the `Scorer`, or else that of a MetaTensor.
        case_ids : sequence, optional
            One id per case. An id that is repeated counts once. By default, cases are numbered.
        method : str, optional
            The method's name, if it is not that of the `Scorer`.

        Examples
        --------
        >>> scorer = fastseg.Scorer(spatial_dims=2, metrics="hd")
        >>> labels = np.array([[[0, 1, 1]]])
        >>> logits = np.array([[[[2.5, 0.5, -1.0]], [[-1.0, 0.1, 3.0]]]])
        >>> scorer.update(labels, logits, spacing=0.5, case_ids=["a"])
        >>> scorer.compute_mean("hd")
        0.5
        """
        method = self.method if method is None else _validate_method(method)
        sides = [
            open_batches(source, self.spatial_dims, name)
            for source, name in ((reference, "reference"), (prediction, "prediction"))
        ]
        count, prediction_count = (sum(batch.case_count for batch in side) for side in sides)
        if count != prediction_count:
            raise FastsegError(
                f"The reference has {count} cases, but the prediction has {prediction_count}."
            )
        ids = parse_case_ids(case_ids, count)
        spacings = parse_spacings(spacing, self._settings.spacing, count, self.spatial_dims)
        settings = self._settings
        has_spacing = any(spacings) or any(x.affines is not None for side in sides for x in side)
        if self._uses_default_metrics and count and not (self._stores or has_spacing):
            settings = select_overlap_metrics(settings)
            _log.warning("Note: %s", translate_flags(NO_SPACING_NOTE))
        scheduler = ThreadScheduler(*self._scheduler_arguments)
        batches: list[BatchScores] = []
        for start, pair in _pair_batches(*sides):
            span = slice(start, start + pair[0].case_count)
            names = ids[span] if case_ids is not None else range(count)[span]
            evaluator = BatchEvaluator(pair, names, spacings[span], settings, scheduler)
            batches += evaluator.iterate_scores()
        problems = [problem for batch in batches for problem in batch.rows.problems]
        for problem in problems:
            if isinstance(problem, MissingSpacingError):
                raise problem
        entries = [(batch, index) for batch in batches for index in range(batch.case_count)]
        self._add_cases({method: (ids, entries)})
        self._settings = settings
        if problems and not self._has_warned:
            self._has_warned = True
            message = translate_flags(str(problems[0]))
            warnings.warn(f"{message} to_run().problems lists all problems.", stacklevel=3)

    @public_function
    def merge(self, other: "Scorer") -> Self:
        """Add the cases of another `Scorer` with the same settings, and return this one.

        Parameters
        ----------
        other : Scorer
            It is not changed. A case that both have counts once.

        Examples
        --------
        >>> first, second = (fastseg.Scorer(spatial_dims=2, metrics="dice") for _ in range(2))
        >>> first.update(np.ones((2, 4, 4)), np.ones((2, 4, 4)), case_ids=["a", "b"])
        >>> second.update(np.ones((2, 4, 4)), np.ones((2, 4, 4)), case_ids=["c", "a"])
        >>> first.merge(second).case_count
        3
        """
        if not isinstance(other, Scorer):
            raise TypeError(f"merge() takes a Scorer, got {type(other).__name__}.")
        options, other_options = (
            vars(each._settings if self._stores and other._stores else each._initial_settings)
            | {"spatial_dims": each.spatial_dims, "spacing": None}
            for each in (self, other)
        )
        if differences := [name for name in options if options[name] != other_options[name]]:
            raise FastsegError(f"Scorers that differ in {', '.join(differences)} cannot be merged.")
        settings = self._settings if self._stores else other._settings
        self._add_cases(
            {
                method: (list(store.entries), list(store.entries.values()))
                for method, store in other._stores.items()
            }
        )
        self._settings = replace(settings, spacing=self._settings.spacing)
        return self

    @public_function
    def compute_mean(self, metric: str, *, method: str | None = None) -> float:
        """Return a metric's overall mean, as in the summary's row `all`; NaN if it has no term.

        That is the mean over the labels of each label's mean over the cases.

        Parameters
        ----------
        metric : str
            One of the `Scorer`'s metrics.
        method : str, optional
            The method's name. It is required if there are several.

        Examples
        --------
        >>> scorer = fastseg.Scorer(spatial_dims=2, metrics="iou")
        >>> scorer.update(np.array([[[1, 1, 2, 2]]]), np.array([[[1, 0, 2, 2]]]))
        >>> scorer.compute_mean("iou")
        0.75
        """
        from fastseg.stats.overall import compute_direct_mean, compute_overall_mean

        settings, names = self._settings, [name.lower() for name in self._settings.metrics]
        if str(metric).lower() not in names:
            raise FastsegError(
                f"This Scorer has no metric {metric!r}. It has {', '.join(settings.metrics)}."
            )
        if not self._stores:
            return math.nan
        if method is None and len(self._stores) == 1:
            (method,) = self._stores
        if method not in self._stores:
            raise FastsegError(f"method must be one of {list(self._stores)}, got {method!r}.")
        store, definition = self._stores[method], find_metric(metric)
        # Building the tables takes longer than scoring a batch, so avoid it if it adds no rows.
        if settings.absent == "blank" and not (
            definition.scores_absent or definition.is_cohort_level
        ):
            rows = store.concatenate_rows(names.index(metric.lower()))
            if rows is not None:
                skips = settings.empty_reference == "skip" or settings.skips_empty_reference(metric)
                return compute_direct_mean(definition, skips, *rows)
        with Journal(None, settings) as journal:
            return compute_overall_mean(build_results({method: store}, settings, journal), metric)

    @public_function
    def to_run(self, out: PathText | None = None, *, overwrite: bool = False) -> "Run":
        """Return the cases so far as a `Run`, for summaries, comparisons and reports.

        Parameters
        ----------
        out : path, optional
            The run directory to write. By default, the run stays in memory.
        overwrite : bool
            Replace the run that `out` already holds.

        Examples
        --------
        >>> scorer = fastseg.Scorer(spatial_dims=2, metrics="dice", method="unet")
        >>> scorer.update(np.ones((3, 4, 4)), np.ones((3, 4, 4)))
        >>> scorer.to_run(out="run")
        Run(methods=['unet'], cases=3, problems=0)
        """
        from fastseg.api.run import Run
        from fastseg.storage.directories import JOURNAL, parse_output_directory
        from fastseg.storage.tables import write_results, write_table

        if not self._stores:
            raise FastsegError("This Scorer has no cases. Call update() before to_run().")
        directory = None if out is None else parse_output_directory(out).absolute()
        if (
            directory
            and not overwrite
            and any((directory / x).exists() for x in (JOURNAL, "run.json"))
        ):
            raise FastsegError(
                f"{directory} holds a run. Choose another --out, or add --overwrite."
            )
        with Journal(directory, self._settings, overwrite) as journal:
            run = Run(build_results(self._stores, self._settings, journal), directory)
            if directory:
                with journal.translate_io_errors():
                    write_table(run.summary(), directory / "summary.csv")
                    write_results(run.results, directory)
        if directory:
            # These cases cannot be scored again, so `score_cohort` must not resume the run.
            (directory / JOURNAL).unlink()
        return run

    def _add_cases(self, cases: dict[str, tuple[Sequence[CaseKey], Sequence[CaseEntry]]]) -> None:
        """Add all methods' cases, or none if any id is in conflict."""
        selections = {
            method: self._stores.get(method, CaseStore()).select_new_cases(ids, entries)
            for method, (ids, entries) in cases.items()
        }
        for method, (added, _) in selections.items():
            if added:
                self._stores.setdefault(method, CaseStore()).entries.update(added)
        if changed_ids := [id for _, ids in selections.values() for id in ids]:
            warnings.warn(
                f"The case {changed_ids[0]!r} was repeated with another prediction, and only the"
                " first counts. Call reset() before each epoch.",
                stacklevel=4,
            )


def _validate_method(method: str) -> str:
    if not isinstance(method, str) or not method.strip():
        raise FastsegError(f"method must be a non-empty string, got {method!r}.")
    return method


def _pair_batches(
    reference: list[Batch], prediction: list[Batch]
) -> Iterator[tuple[int, tuple[Batch, Batch]]]:
    """Yield pairs with equally many cases, each with the index of its first case."""
    if len(reference) != len(prediction):  # a list beside an array
        reference, prediction = (
            [x.select_cases(index, index + 1) for x in side for index in range(x.case_count)]
            for side in (reference, prediction)
        )
    return enumerate(zip(reference, prediction, strict=True))
