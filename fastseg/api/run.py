"""Open and analyze a scored cohort."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from fastseg.errors import FastsegError
from fastseg.settings.boundary import public_function
from fastseg.settings.keywords import (
    CompareOptions,
    PathText,
    RankOptions,
    RegressionOptions,
    ReportOptions,
    SummaryOptions,
)
from fastseg.storage.tables import Results

if TYPE_CHECKING:
    import pandas as pd

    from fastseg.report.notebook import InlineReport
    from fastseg.report.text.outputs import Output


class Run:
    """A scored cohort, as `score_cohort` and `open_run` return it.

    Attributes
    ----------
    scores, problems, lesions, confusion, cases : pandas.DataFrame
        The tables of the run directory.
    directory : pathlib.Path or None
        The run directory, if the run was saved.
    """

    def __init__(self, results: Results, directory: Path | None = None) -> None:
        self.results = results
        self.directory = directory
        self.problems = results.problems
        self.cases = results.cases

    # These may be long, so they stay in a temporary file until they are used.
    @cached_property
    def scores(self) -> "pd.DataFrame":
        return self.results.scores

    @cached_property
    def lesions(self) -> "pd.DataFrame":
        return self.results.lesions

    @cached_property
    def confusion(self) -> "pd.DataFrame":
        return self.results.confusion

    def __repr__(self) -> str:
        methods, case_count = self.results.record["methods"], self.cases["case"].nunique()
        return f"Run(methods={methods}, cases={case_count}, problems={len(self.problems)})"

    def _repr_html_(self) -> str:
        from fastseg.report.notebook import format_run

        return format_run(repr(self), self.results)

    @public_function
    def show_report(self, **options: Unpack[ReportOptions]) -> "InlineReport":
        """Return the HTML report as an object that a notebook displays inline.

        Parameters
        ----------
        **options
            As for `report`.

        Examples
        --------
        >>> fastseg.score_cohort("gt", "ours", metrics="dice").show_report(worst=0)
        InlineReport()
        """
        from fastseg.report.notebook import render_report

        return render_report(self.results, **options)

    @public_function
    def summary(self, **options: Unpack[SummaryOptions]) -> "pd.DataFrame":
        """Compute statistics for each method, label and metric, with bootstrap intervals.

        Parameters
        ----------
        metrics : str or sequence of str, optional
            The metrics to include. By default, all.
        meta : path or pandas.DataFrame, optional
            A table with one row per case.
        by : str, optional
            A column of `meta`, or "size", that defines subgroups.
        patient : str, optional
            A column of `meta` whose values are resampled instead of cases.
        empty_reference : {"score", "skip"}, optional
            Overrides the run's setting.
        seed : int, optional
            The seed of the bootstrap.
        layout : {"long", "wide"}, optional
            "wide" returns text cells of mean ± SD, with methods as rows and labels as columns.
        baseline, per_case : str and bool, optional
            Return the table of `compare`. In the wide layout, `baseline` adds significance marks.
        out, format : path and str, optional
            Also write the table to a file: "csv", "json", "xlsx", "markdown", "latex" or "table".
            The default follows the extension. `format` alone prints the table.
        percent, decimals, compact : bool, int and bool, optional
            Show fractions as percentages, set the decimal places, or print metrics as columns.

        Examples
        --------
        >>> run = fastseg.score_cohort("gt", "ours", metrics="dice")
        >>> run.summary()["label"].astype(str).tolist()
        ['1', 'all']
        """
        from fastseg.report.text.outputs import build_summary_output

        return self._build_table(build_summary_output, options)

    def _build_table(
        self, build_output: Callable[..., "Output"], options: Mapping[str, Any]
    ) -> "pd.DataFrame":
        """Return the DataFrame of a command's output, and write it if `options` ask for that."""
        from fastseg.report.text.writing import resolve_destination, write_output

        options = dict(options)
        output_format, out = options.pop("format", None), options.pop("out", None)
        is_written = output_format is not None or out is not None
        destination = resolve_destination(output_format if is_written else "csv", out, options)
        output = build_output(self.results, **options)
        if is_written:
            write_output(output, destination)
        return output.frame

    @public_function
    def compare(self, baseline: str, **options: Unpack[CompareOptions]) -> "pd.DataFrame":
        """Compute each method's paired difference from a baseline, with a Wilcoxon test.

        Parameters
        ----------
        baseline : str
            The name of the method to compare with.
        per_case : bool, optional
            Return one row per case and label instead, the largest regression first. `metrics`
            then defaults to the run's first metric.
        **options
            As for `summary`.

        Examples
        --------
        >>> run = fastseg.score_cohort("gt", ["ours", "baseline"], metrics="dice")
        >>> float(run.compare("baseline")["difference"][0].round(2))
        0.2
        """
        return self.summary(baseline=baseline, **options)

    @public_function
    def check_regression(
        self, baseline: str | None = None, **options: Unpack[RegressionOptions]
    ) -> "pd.DataFrame":
        """Check each label's mean against limits. The column `passed` holds each check's result.

        Parameters
        ----------
        baseline : str, optional
            The name of the method to compare with. `max_regression` requires it.
        max_regression : mapping or str, optional
            For each "METRIC" or "LABEL:METRIC", how much worse than the baseline's a mean may be.
        require : mapping or str, optional
            With the same keys, the worst acceptable mean.
        method : str, optional
            The method to check. By default, all but the baseline.
        meta, patient, empty_reference, seed, out, format
            As for `summary`.

        Examples
        --------
        >>> run = fastseg.score_cohort("gt", ["ours", "baseline"], metrics="dice")
        >>> checks = run.check_regression("baseline", max_regression={"dice": 0.02})
        >>> bool(checks["passed"].all())
        True
        """
        from fastseg.report.text.outputs import build_check_output

        return self._build_table(build_check_output, {**options, "baseline": baseline})

    @public_function
    def rank(self, **options: Unpack[RankOptions]) -> "pd.DataFrame":
        """Rank the methods, best first, with bootstrap intervals for their ranks.

        Parameters
        ----------
        metrics : str or sequence of str, optional
            The metrics to rank by. By default, the protocol's, or all.
        scheme : str, optional
            "mean-then-rank", "rank-then-mean", "by-label", "significance" or "mean-score".
        weights : mapping, sequence or str, optional
            A positive weight for each metric, by name or in the order of `metrics`.
        pooled : bool, optional
            Use each label's pooled score instead of its mean over cases.
        tie_break : str or tuple of str, optional
            The metric, or the label and metric, whose mean decides a tie.
        meta, patient, empty_reference, seed, out, format
            As for `summary`.

        Examples
        --------
        >>> run = fastseg.score_cohort("gt", ["baseline", "ours"], metrics="dice")
        >>> run.rank()["method"].tolist()
        ['ours', 'baseline']
        """
        from fastseg.report.text.outputs import build_ranking_output

        return self._build_table(build_ranking_output, options)

    @public_function
    def report(self, path: PathText | None = None, **options: Unpack[ReportOptions]) -> Path:
        """Write the HTML report, and return its path.

        Parameters
        ----------
        path : path, optional
            The output file. By default, report.html in the run directory.
        images : path, optional
            A directory or template of the scans to draw the worst cases on.
        worst, worst_by : int and str, optional
            The number of worst cases to draw, and the metric that selects them.
        baseline, methods : str and sequence of str, optional
            The method to test against, and up to four methods to show in detail.
        figures : path, optional
            A directory in which each figure is also saved, as PDF and PNG.
        by, meta, patient, empty_reference, seed
            As for `summary`.

        Examples
        --------
        >>> fastseg.score_cohort("gt", "ours", metrics="dice", out="run").report(worst=0).name
        'report.html'
        """
        from fastseg.report.html.page import write_report

        if path is None:
            if self.directory is None:
                raise FastsegError(
                    "`path` is required, because the run was scored without --out or merged."
                )
            path = self.directory / "report.html"
        return write_report(self.results, Path(path).expanduser(), **options)

    @public_function
    def export_errors(
        self,
        case: str,
        out: PathText,
        *,
        method: str | None = None,
        labels: str | Sequence[int | str] | None = None,
    ) -> list[Path]:
        """Write one case's errors and surface distances as NIfTI files, and return the paths.

        Parameters
        ----------
        case : str
            The case id.
        out : path
            The output directory.
        method : str, optional
            The method's name. It is required if the run has several.
        labels : str or sequence of int or str, optional
            The ids or names of the labels to export. By default, all.

        Examples
        --------
        >>> fastseg.score_cohort("gt", "ours").export_errors("a", "errors")[0].name
        'a_ours_false_positives.nii.gz'
        """
        from fastseg.report.error_volumes import export_errors

        return export_errors(self.results, case, out, method=method, labels=labels)

    @public_function
    def nnunet_summary(self, method: str | None = None) -> dict[str, Any]:
        """Return one method's scores in the layout of nnU-Net's summary.json.

        Parameters
        ----------
        method : str, optional
            The method's name. It is required if the run has several.

        Examples
        --------
        >>> fastseg.score_cohort("gt", "ours").nnunet_summary()["foreground_mean"]["Dice"]
        1.0
        """
        from fastseg.report.text.nnunet import build_nnunet_summary

        return build_nnunet_summary(self.results, method)


@public_function
def open_run(directory: PathText | Sequence[PathText], *directories: PathText) -> Run:
    """Open a finished run without scoring it again.

    Parameters
    ----------
    directory : path or sequence of paths
        The run directory that `score_cohort` or `fastseg score --out` wrote.
    *directories : path
        More runs with equal settings and references, which are read as one with the first.

    Examples
    --------
    >>> run = fastseg.score_cohort("gt", "ours", metrics="dice", out="run")
    >>> fastseg.open_run("run").scores.equals(run.scores)
    True
    """
    from fastseg.stats.merging import read_runs

    paths = [
        *([directory] if isinstance(directory, str | os.PathLike) else directory),
        *directories,
    ]
    return Run(
        read_runs(paths), Path(paths[0]).expanduser().absolute() if len(paths) == 1 else None
    )
