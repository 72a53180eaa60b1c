"""A whole cohort, from the start of the process to its exit: python -m bench.cohort"""

import json
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import click
import nibabel
import pandas as pd

from bench import pairs, peers
from bench.memory import FASTSEG, Process, run_process
from bench.saving import Figure, format_number, format_table, save_section
from fastseg.parallel.resources import count_usable_cores

SIDES = ("reference", "prediction")
FORMATS = {"nifti": (".nii.gz", "nibabel", 30), "zarr": ("Zarr", "zarr", 20)}


def iterate_source_pairs(
    root: Path, data: list[Path], smoke: bool
) -> Iterator[tuple[str, list[Path]]]:
    for name, cases in pairs.find_data_sets(data).items():
        for case in cases if "synthetic" not in name else ():
            yield f"{name}_{case.id}", [Path(case.reference), Path(case.predictions["prediction"])]
    for name, make in {} if data else pairs.make_pair_generators(smoke).items():
        paths = [root / "generated" / side / f"{name}.nii.gz" for side in SIDES]
        make().save(*paths)
        yield name, paths


def prepare_cohorts(root: Path, data: list[Path], copies: int, smoke: bool) -> int:
    """Lay out root/nifti and root/zarr, each case `copies` times, and return the case count."""
    spacings = {}
    for name, paths in iterate_source_pairs(root, data, smoke):
        name = name.replace(".", "_")
        for side, path in zip(SIDES, paths, strict=True):
            (root / "once/nifti" / side).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, root / "once/nifti" / side / f"{name}{''.join(path.suffixes[-2:])}")
        zooms = [float(step) for step in nibabel.load(paths[0]).header.get_zooms()[::-1]]
        spacings |= {f"{copy}_{name}": zooms for copy in range(copies)}
    (root / "spacings.json").write_text(json.dumps(spacings))
    for side in SIDES:
        run_process([*FASTSEG, "convert", root / "once/nifti" / side, root / "once/zarr" / side])
    for path in root.glob("once/*/*/*"):
        link = partial(shutil.copytree, copy_function=os.link) if path.is_dir() else os.link
        directory = root / path.parent.relative_to(root / "once")
        directory.mkdir(parents=True, exist_ok=True)
        for copy in range(copies):
            link(path, directory / f"{copy}_{path.name}")
    return len(spacings)


def run_fastseg(directory: Path, workers: int) -> Process:
    shutil.rmtree(directory / "run", ignore_errors=True)  # or the run would resume
    options = [
        "--metrics",
        ",".join(peers.METRICS),
        "--workers",
        workers,
        "--out",
        directory / "run",
    ]
    return run_process([*FASTSEG, "score", *(directory / side for side in SIDES), *options])


def run_peer(directory: Path, workers: int) -> Process:
    # The peer is told each case's ids, so that it measures no unused class.
    rows = pd.read_csv(directory / "run/scores.csv")
    rows.groupby("case")["label"].agg(list).to_json(directory / "labels.json")
    command = [
        sys.executable,
        "-m",
        "bench.peer_cohort",
        directory,
        directory / "peer.csv",
        workers,
    ]
    process = run_process(command, {"OMP_NUM_THREADS": "1"})
    scores, expected = (
        pd.read_csv(directory / name, index_col=["case", "label"]).sort_index()
        for name in ("run/scores.csv", "peer.csv")
    )
    assert scores.index.equals(expected.index), "fastseg and exacta found other labels"
    peers.assert_scores_agree(scores, expected.to_numpy())
    return process


def measure_median(run: Callable[[], Process], rounds: int) -> Process:
    runs = [run() for _ in range(rounds)]
    seconds = statistics.median(process.seconds for process in runs)
    return Process(seconds, max(process.peak_mb for process in runs), "")


def measure_programs(directory: Path, rounds: int, peer_rounds: int) -> dict[str, Process]:
    cores = count_usable_cores()
    run_fastseg(directory, cores)  # compiles the kernels, and fills the page cache for both
    runs = {
        f"fastseg, --workers {workers}": measure_median(
            partial(run_fastseg, directory, workers), rounds
        )
        for workers in sorted({cores, min(2, cores), 1}, reverse=True)
    }
    if peer_rounds and peers.is_installed("exacta"):
        runs["peer"] = measure_median(partial(run_peer, directory, cores), peer_rounds)
    return runs


@click.command(help=__doc__)
@click.option("--data", multiple=True, type=click.Path(exists=True, path_type=Path))
@click.option("--copies", default=10, show_default=True, help="Times that each case is repeated.")
@click.option("--rounds", default=3, show_default=True)
@click.option("--peer-rounds", default=1, show_default=True)
@click.option("--smoke", is_flag=True, help="Tiny volumes.")
def main(data: list[Path], copies: int, rounds: int, peer_rounds: int, smoke: bool) -> None:
    rows, figures = [], []
    with tempfile.TemporaryDirectory() as scratch:
        count = prepare_cohorts(Path(scratch), data, copies, smoke)
        for directory, (title, reader, target) in FORMATS.items():
            runs = measure_programs(Path(scratch, directory), rounds, peer_rounds)
            best = next(iter(runs.values())).seconds
            for name, (seconds, peak_mb, _) in runs.items():
                name = f"{reader} and exacta" if name == "peer" else name
                numbers = map(format_number, (seconds, count / seconds, peak_mb))
                rows.append([title, name, *numbers, f"{format_number(seconds / best)}x"])
            if "peer" in runs:
                job = f"A cohort of {title}, whole process, against {reader} and exacta"
                figures.append(make_ratio_figure(job, runs["peer"].seconds / best, target))
            if two := runs.get("fastseg, --workers 2"):
                gain = runs["fastseg, --workers 1"].seconds / two.seconds
                figures.append(make_ratio_figure(f"Two cores, a cohort of {title}", gain, 1.8))
    headings = ["Format", "Program", "Seconds", "Cases/s", "Peak MB a process", "Time"]
    text = (
        f"Dice, HD95, ASSD and NSD for {count} cases: {count // copies}"
        f" {'real' if data else 'generated'} pairs, each {copies} times. Times include start-up and"
        " writing the results, with the files in the page cache. The peer runs one process a core,"
        " and both give the same values."
    )
    save_section(
        "A cohort", f"{text}\n\n{format_table(headings, rows, text_column_count=2)}", figures
    )


def make_ratio_figure(job: str, ratio: float, target: float) -> Figure:
    return Figure(job, f"{target}x", f"{format_number(ratio)}x", ratio >= target)


if __name__ == "__main__":
    main()
