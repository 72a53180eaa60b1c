"""A Zarr pair larger than memory, with known answers: python -m bench.larger_than_memory

The volume is a lattice of tiles with one ellipsoid each, and each column of tiles is a label. The
prediction moves every ellipsoid a little along x, and has one stray voxel of label 1 at the far
end of each layer. So the counts and the Hausdorff distances follow from the construction, and the
other distances are those of a single tile, which surface-distance computes.
"""

import dataclasses
import functools
import itertools
import math
import pickle
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import pandas as pd
import psutil
import surface_distance
import zarr
from numcodecs import Zstd

from bench.memory import FASTSEG, run_process
from bench.saving import Figure, format_number, format_table, save_section
from fastseg.engine.case import score_case
from fastseg.parallel.schedulers import ThreadScheduler
from fastseg.settings.builder import make_settings

SPACING = (1.5, 0.75, 0.75)
SHIFTS = (2, 3, 4, 5)  # voxels; labels take them in turn


class VolumeDesign(NamedTuple):
    tiles: tuple[int, int, int]
    side: int  # of a tile, which is 4 chunks

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(count * self.side for count in self.tiles)

    @property
    def radii(self) -> list[int]:
        return [round(self.side * share) for share in (0.2, 0.3, 0.35)]

    def make_tile(self, shift: int) -> np.ndarray:
        z, y, x = np.ogrid[(slice(-self.side // 2, self.side // 2),) * 3]
        steps = zip((z, y, x - shift), self.radii, strict=True)
        return sum((along / radius) ** 2 for along, radius in steps) <= 1


def get_label_shift(label: int) -> int:
    return SHIFTS[label % len(SHIFTS)]


def write_side(path: Path, design: VolumeDesign, predicted: bool) -> None:
    """Each distinct chunk is compressed once, and written to a file in every layer."""
    size = design.side // 4
    array = zarr.create_array(path, shape=design.shape, chunks=(size,) * 3, dtype="uint8")
    tiles = {shift: design.make_tile(shift) for shift in (SHIFTS if predicted else [0])}
    layers, rows, columns = design.tiles
    for label, (row, column) in enumerate(np.ndindex(rows, columns), 1):
        chunks = tiles[get_label_shift(label) if predicted else 0].reshape(
            4, size, 4, size, 4, size
        )
        for z, y, x in np.argwhere(chunks.any(axis=(1, 3, 5))):
            data = Zstd().encode(chunks[z, :, y, :, x] * np.uint8(label))
            for layer in range(layers):
                directory = path / f"c/{4 * layer + z}/{4 * row + y}"
                directory.mkdir(parents=True, exist_ok=True)
                (directory / str(4 * column + x)).write_bytes(data)
    for layer in range(layers if predicted else 0):
        array[layer * design.side + design.side // 2, design.side // 2, -1] = 1


@functools.cache
def measure_tile(side: int, shift: int) -> tuple[int, int, dict[str, np.ndarray]]:
    """The voxels in both ellipsoids and in only the reference's, and their surface distances."""
    reference, prediction = (VolumeDesign((1, 1, 1), side).make_tile(each) for each in (0, shift))
    distances = surface_distance.compute_surface_distances(reference, prediction, SPACING)
    return np.sum(reference & prediction), np.sum(reference & ~prediction), distances


def compute_expected_scores(design: VolumeDesign) -> pd.DataFrame:
    layers, rows, columns = design.tiles
    expected_scores = {}
    # From the tip of the first ellipsoid to the stray voxel's far face.
    stray_distance = (design.shape[2] - 1 - design.side // 2 - design.radii[2]) * SPACING[2]
    for label in range(1, rows * columns + 1):
        shift, stray = get_label_shift(label), label == 1
        tp, missed, distances = measure_tile(design.side, shift)
        distances = add_stray_voxel(distances, stray_distance) if stray else distances
        both = np.concatenate(
            [distances["distances_gt_to_pred"], distances["distances_pred_to_gt"]]
        )
        areas = np.concatenate([distances["surfel_areas_gt"], distances["surfel_areas_pred"]])
        expected_scores[label] = {
            "tp": layers * tp,
            "fp": layers * (missed + stray),
            "fn": layers * missed,
            "dice": 2 * tp / (2 * tp + 2 * missed + stray),
            "hd": stray_distance if stray else shift * SPACING[2],
            "hd95": surface_distance.compute_robust_hausdorff(distances, 95),
            "assd": np.average(both, weights=areas),
            "nsd@2": surface_distance.compute_surface_dice_at_tolerance(distances, 2),
        }
    return pd.DataFrame.from_dict(expected_scores, orient="index")


def add_stray_voxel(
    distances: dict[str, np.ndarray], stray_distance: float
) -> dict[str, np.ndarray]:
    """Each of a lone voxel's 8 corners holds one face of an octahedron."""
    area = math.hypot(*(a * b for a, b in itertools.combinations(SPACING, 2))) / 8
    corners = np.repeat([stray_distance - SPACING[2], stray_distance], 4)
    return distances | {
        "distances_pred_to_gt": np.append(distances["distances_pred_to_gt"], corners),
        "surfel_areas_pred": np.append(distances["surfel_areas_pred"], [area] * 8),
    }


def run_and_verify(
    sides: list[Path], workers: int, expected_scores: pd.DataFrame
) -> tuple[float, float]:
    """Run the command and check its answers. Returns seconds, and the peak MB of all processes."""
    out = Path(tempfile.mkdtemp(dir=sides[0].parent)) / "run"
    spacing = ",".join(map(str, SPACING))
    command = [*FASTSEG, "score", *sides, "--spacing", spacing, "--workers", workers, "--out", out]
    peak = 0.0
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_process, command)
        while wait([running], timeout=0.1).not_done:
            with suppress(psutil.NoSuchProcess):
                descendants = psutil.Process().children(recursive=True)
                peak = max(peak, sum(item.memory_info().rss for item in descendants) / 1e6)
    scores = pd.read_csv(out / "scores.csv", index_col="label")[expected_scores.columns]
    pd.testing.assert_frame_equal(scores, expected_scores, check_names=False, rtol=1e-9, atol=0)
    return running.result().seconds, max(peak, running.result().peak_mb)


def measure_traffic(sides: list[Path]) -> tuple[int, float, float]:
    """What a cluster would see: tasks, MB to and from them, and seconds spent outside them."""
    resources = ThreadScheduler(2).get_block_resources()
    tasks, moved, task_seconds = 0, 0, 0.0

    def map_and_count(
        function: Callable[[Any], Any], items: Sequence[Any], on_result: Any
    ) -> list[Any]:
        nonlocal tasks, task_seconds

        def count_result(index: int, result: Any) -> Any:
            nonlocal moved
            moved += len(pickle.dumps((function, items[index], result)))
            return on_result(index, result)

        start = time.perf_counter()
        results = resources.map_tasks(function, items, count_result)
        tasks += len(items)
        task_seconds += time.perf_counter() - start
        return results

    settings, start = make_settings(spacing=SPACING), time.perf_counter()
    score_case(
        sides[0], {"": sides[1]}, settings, dataclasses.replace(resources, map_tasks=map_and_count)
    )
    return tasks, moved / 1e6, time.perf_counter() - start - task_seconds


def measure_design(
    design: VolumeDesign, directory: Path | None, workers: Sequence[int]
) -> dict[int, list[float]]:
    """For each number of workers: seconds and peak MB, followed by the traffic."""
    with tempfile.TemporaryDirectory(dir=directory) as scratch:
        sides = [Path(scratch, "reference.zarr"), Path(scratch, "prediction.zarr")]
        for predicted, path in enumerate(sides):
            write_side(path, design, bool(predicted))
        expected_scores = compute_expected_scores(design)
        moved = measure_traffic(sides)  # first, since it also compiles the kernels
        return {
            count: [*run_and_verify(sides, count, expected_scores), *moved] for count in workers
        }


@click.command(help=__doc__.splitlines()[0])
@click.option("--layers", default=20, show_default=True, help="Each is 1.85 gigavoxels.")
@click.option(
    "--directory", type=click.Path(exists=True, path_type=Path), help="For 1 GB of stores."
)
@click.option("--smoke", is_flag=True, help="Tiny volumes.")
def main(layers: int, directory: Path | None, smoke: bool) -> None:
    full_design = VolumeDesign((2, 2, 3), 64) if smoke else VolumeDesign((layers, 10, 11), 256)
    partial_design = full_design._replace(
        tiles=(max(full_design.tiles[0] // 10, 1), *full_design.tiles[1:])
    )
    small, large = (
        measure_design(partial_design, directory, [2, 1]),
        measure_design(full_design, directory, [2, 1]),
    )
    rows = [
        [
            format_number(math.prod(design.shape) / 1e9),
            workers,
            format_number(seconds),
            format_number(peak),
        ]
        + (
            [f"{tasks:,}", format_number(moved), format_number(client)]
            if workers == 2
            else [""] * 3
        )
        for design, runs in ((partial_design, small), (full_design, large))
        for workers, (seconds, peak, tasks, moved, client) in runs.items()
    ]
    headings = [
        "Gigavoxels a side",
        "Workers",
        "Seconds",
        "Peak MB",
        "Tasks",
        "MB moved",
        "Client s",
    ]
    text = (
        f"The default metrics for a Zarr pair of"
        f" {' x '.join(map(str, full_design.shape))} voxels, with"
        f" {math.prod(full_design.tiles):,} ellipsoids in"
        f" {math.prod(full_design.tiles[1:])} labels, and for a"
        " part of it. Every answer is checked against the construction. Times are of the whole"
        " command, and memory is the sum over its processes. MB moved is what tasks are sent and"
        " return; client seconds are those spent outside tasks, which more workers cannot shorten."
    )
    (seconds, peak, *_), size = large[2], full_design.tiles[0] / partial_design.tiles[0]
    growth, memory_growth, speedup = (
        seconds / small[2][0],
        large[1][1] / small[1][1],  # two workers become processes only in a long run
        large[1][0] / seconds,
    )
    job = f"A Zarr pair of {format_number(math.prod(full_design.shape) / 1e9)} gigavoxels a side"
    figures = [
        Figure(f"{job}: memory", "under 2,000 MB", f"{format_number(peak)} MB", peak < 2000),
        Figure(
            f"One worker's memory at {size:g}x the voxels",
            "flat",
            f"{format_number(memory_growth)}x",
            memory_growth <= 1.25,
        ),
        Figure(
            f"Time at {size:g}x the voxels",
            f"at most {1.2 * size:g}x",
            f"{format_number(growth)}x",
            growth <= 1.2 * size,
        ),
        Figure("Two cores, one huge pair", "1.8x", f"{format_number(speedup)}x", speedup >= 1.8),
    ]
    save_section(
        "Larger than memory",
        f"{text}\n\n{format_table(headings, rows, text_column_count=0)}",
        figures,
    )


if __name__ == "__main__":
    main()
