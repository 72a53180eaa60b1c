"""The summary and the report of a very large run, and what summary.csv costs a real one.

python -m bench.large_report [--cases 10000] [--labels 117] [--tables]

--tables times the comparisons, rankings and checks of two such runs instead.
"""

import argparse
import json
import shutil
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd

import fastseg
from bench.memory import FASTSEG, run_process
from bench.pairs import make_organ_pair
from bench.saving import Figure, format_number, format_table, save_section
from fastseg.storage.tables import Results, write_results, write_table
from tests.report.runs import DIAGONAL, make_random_results, make_results

TABLE_COMMANDS = {
    "wide": "summary --baseline model_0 --layout wide --format latex",
    "json": "summary --format json",
    "xlsx": "summary --baseline model_0 --format xlsx",
    "per-case": "summary --baseline model_0 --per-case --format csv",
    "per-case-json": "summary --baseline model_0 --per-case --format json",
    "check": "check-regression --baseline model_0 --max-regression dice=1 --require hd95=999",
    "by-label": "rank --scheme by-label",
    "significance": "rank --scheme significance",
    "pooled": "rank --pooled",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--labels", type=int, default=117)
    parser.add_argument("--tables", nargs="*", choices=list(TABLE_COMMANDS))
    options = parser.parse_args()
    if options.tables is not None:
        _measure_tables(options.cases, options.labels, options.tables or list(TABLE_COMMANDS))
        return
    with tempfile.TemporaryDirectory() as name:
        run = Path(name, "run")
        write_results(_make_large_run(Path(name), options.cases, options.labels), run)
        summary, report = (run_process([*FASTSEG, job, run]) for job in ("summary", "report"))
        page = (run / "report.html").read_text(encoding="utf-8")
        assert "data:image/png" in page and "No picture" not in page, "pictures must be timed"
        small = _measure_summary_time(
            Path(name, "small"), (32, 32, 32), 3, max(options.cases // 10, 5)
        )
        ct = _measure_summary_time(
            Path(name, "ct"), (512, 512, 120), 21, max(options.cases // 200, 5)
        )
    megabytes = len(page.encode()) / 1e6
    size = f"{options.cases:,} cases of {options.labels} labels"
    commands = [
        ["`fastseg summary`", format_number(summary.seconds), format_number(summary.peak_mb), ""],
        [
            "`fastseg report`",
            format_number(report.seconds),
            format_number(report.peak_mb),
            format_number(megabytes),
        ],
    ]
    fractions = [summary / (total - summary) for _, total, summary in (small, ct)]
    shares = [
        [title, format_number(total), format_number(summary * 1000), f"{fraction:.1%}"]
        for (title, total, summary), fraction in zip((small, ct), fractions, strict=True)
    ]
    worst = max(fractions)
    markdown = (
        f"Whole processes, on generated scores for {size}, with the default metrics.\n\n"
        + format_table(["Command", "Seconds", "Peak MB", "File, MB"], commands)
        + "\n\nComputing and writing `summary.csv`, as a share of the rest of `score_cohort`"
        " in a warm process:\n\n"
        + format_table(["Cohort", "Run, s", "Summary, ms", "Adds"], shares)
    )
    seconds, report_seconds = (
        f"{format_number(process.seconds)} s" for process in (summary, report)
    )
    figures = [
        Figure(f"Summary of {size}", "under 20 s", seconds, summary.seconds < 20),
        Figure(
            f"Report of {size}",
            "under 60 s and 20 MB",
            f"{report_seconds}, {format_number(megabytes)} MB",
            report.seconds < 60 and megabytes < 20,
        ),
        Figure("summary.csv in a cohort run", "adds under 5%", f"{worst:.1%}", worst < 0.05),
    ]
    save_section("Summaries and reports", markdown, figures)


def _measure_tables(cases: int, labels: int, names: list[str]) -> None:
    """Time each command on two run directories with one method each."""
    size = f"{cases:,} cases of {labels} labels"
    with tempfile.TemporaryDirectory() as directory:
        runs = []
        for method, scores in make_random_results(cases, labels, methods=2).scores.groupby(
            "method"
        ):
            runs.append(Path(directory, method))
            write_results(make_results(scores), runs[-1])
        processes = {
            command: run_process(
                [*FASTSEG, *command.split(), *runs, "--out", Path(directory, "table.txt")]
            )
            for command in map(TABLE_COMMANDS.get, names)
        }
    rows = [
        [f"`{command}`", format_number(process.seconds), format_number(process.peak_mb)]
        for command, process in processes.items()
    ]
    slowest = max(process.seconds for process in processes.values())
    save_section(
        "Tables of two large runs",
        f"Whole processes, on two run directories of generated scores for {size}.\n\n"
        + format_table(["Command", "Seconds", "Peak MB"], rows),
        [
            Figure(
                f"Slowest table of {size}",
                "under 20 s",
                f"{format_number(slowest)} s",
                slowest < 20,
            )
        ],
    )


def _make_large_run(directory: Path, cases: int, labels: int) -> Results:
    """Generated scores, in which the first cases are of real CT-sized files and are the worst."""
    results = make_random_results(cases, labels, methods=1)
    pair = make_organ_pair("ct", (512, 512, 120), 6, (1, 1, 2))
    results.scores["tp"] += 3 * (results.scores["fp"] + results.scores["fn"])
    results.scores["status"] = "ok"
    paths = {side: directory / f"{side}.nii.gz" for side in ("reference", "prediction")}
    shifted = np.roll(pair.prediction, 25, axis=0)
    for side, voxels in zip(paths, (pair.reference, shifted), strict=True):
        nibabel.Nifti1Image(voxels, np.diag([*pair.spacing, 1])).to_filename(paths[side])
        results.cases[side] = json.dumps(str(paths[side]))
    counts = fastseg.score(*paths.values(), metrics=["dice"])
    for case, row in enumerate(counts.itertuples()):
        index = case * labels + row.label - 1
        results.scores.loc[index, ["tp", "fp", "fn"]] = row.tp, row.fp, row.fn
        results.scores.loc[index, "hd"] = DIAGONAL  # the report also draws the largest distance
    reference, prediction = (index.ravel() for index in np.indices((labels + 1,) * 2))
    voxels = 1 + 10**8 // (1 + 20 * np.abs(reference - prediction)) ** 2
    results.confusion = pd.DataFrame(
        {"method": "model_0", "reference": reference, "prediction": prediction, "voxels": voxels}
    )
    return results


def _measure_summary_time(
    directory: Path, shape: tuple[int, int, int], labels: int, cases: int
) -> tuple[str, float, float]:
    """A cohort's title, the seconds of its run, and those of the summary within it."""
    sides = [directory / "reference", directory / "prediction"]
    for side in sides:
        side.mkdir(parents=True)
    make_organ_pair("case", shape, labels, (1, 1, 2)).save(*(side / "0.nii.gz" for side in sides))
    fastseg.score_cohort(*sides)
    for side in sides:
        for case in range(1, cases):
            shutil.copy(side / "0.nii.gz", side / f"{case}.nii.gz")
    start = time.perf_counter()
    run = fastseg.score_cohort(*sides, out=directory / "run")
    middle = time.perf_counter()
    write_table(run.summary(), directory / "summary.csv")
    title = f"{cases:,} cases of {' x '.join(map(str, shape))}, {labels} labels"
    return title, middle - start, time.perf_counter() - middle


if __name__ == "__main__":
    main()
