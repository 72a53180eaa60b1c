"""Dense, noisy and huge volumes: python -m bench.any_content [JOB]..."""

import itertools
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import click
import nibabel
import numpy as np
import pandas as pd
import zarr
from zlib_ng import gzip_ng

import fastseg
from bench.memory import FASTSEG, Process, run_process
from bench.saving import Figure, format_number, format_table, save_section

_CELL_PITCH = 40.6  # voxels, which makes about 16,000 cells in 1024³
_TILE_SIZE = 256
_METRICS = "dice,hd95,assd,nsd@2"


def make_cell_tile(origin: tuple[int, ...], size: int, is_prediction: bool) -> np.ndarray:
    """A part of a warped lattice of touching cells. A prediction is up to 3 voxels off."""
    axes = [np.arange(start, start + size, dtype=np.float32) for start in origin]
    ids = np.ones((size,) * 3, np.uint16)
    for axis in range(3):
        along, across = axes[axis][:, None], axes[axis - 1][None]
        warp = 6 * np.sin(across / 17) + is_prediction * (1 + 2 * np.sin(across / 7))
        indices = ((along + warp).clip(0) / _CELL_PITCH).astype(np.uint16) * 26**axis
        ids += np.moveaxis(indices[..., None], (0, 1), (axis, (axis - 1) % 3))
    return ids


def write_dense_pair(directory: Path, side: int) -> tuple[list[Path], float]:
    """Write the stores, and return them with the CPU seconds of scoring their tiles in memory."""
    size, seconds = min(_TILE_SIZE, side), 0.0
    paths = [directory / "reference.zarr", directory / "prediction.zarr"]
    chunks = (size // 4,) * 3
    stores = [zarr.create_array(x, shape=(side,) * 3, chunks=chunks, dtype="u2") for x in paths]
    warm_up = [make_cell_tile((0, 0, 0), 64, x) for x in (False, True)]
    fastseg.score(*warm_up, 1, metrics=_METRICS, memory="100kB")
    for origin in itertools.product(range(0, side, size), repeat=3):
        tiles = [make_cell_tile(origin, size, x) for x in (False, True)]
        for store, tile in zip(stores, tiles, strict=True):
            store[tuple(slice(start, start + size) for start in origin)] = tile
        start_time = time.process_time()
        fastseg.score(*tiles, 1, metrics=_METRICS, workers=1)
        seconds += time.process_time() - start_time
    return paths, seconds


def measure_dense(directory: Path, scale: float) -> list[Figure]:
    side = _TILE_SIZE * round(4 * scale) or 64
    paths, tile_seconds = write_dense_pair(directory, side)
    start_time = time.process_time()
    cell_count = len(fastseg.score(*paths, 1, metrics=_METRICS, workers=1))
    seconds = time.process_time() - start_time
    job = f"Dense Zarr of {side}³ with {cell_count:,} cells, against its tiles in memory"
    return [_compare_times(job, seconds, tile_seconds, 2)]


def _compare_times(job: str, seconds: float, base_seconds: float, limit: float) -> Figure:
    ratio = seconds / base_seconds
    times = f"{format_number(seconds)} s against {format_number(base_seconds)} s"
    return Figure(job, f"at most {limit}x", f"{format_number(ratio)}x: {times}", ratio <= limit)


def _score_files(paths: list[Path], *options: object) -> tuple[Process, pd.DataFrame]:
    output_directory = Path(tempfile.mkdtemp(dir=paths[0].parent))
    process = run_process([*FASTSEG, "score", *paths, "--out", output_directory, *options])
    return process, pd.read_csv(output_directory / "scores.csv")


def _save_pair(directory: Path, arrays: list[np.ndarray], spacing: list[float]) -> list[Path]:
    paths = [directory / "reference.nii", directory / "prediction.nii"]
    for path, array in zip(paths, arrays, strict=True):
        nibabel.Nifti1Image(array, np.diag([*spacing, 1])).to_filename(path)
    return paths


def _score_within_limit(job: str, paths: list[Path], *options: str) -> tuple[Figure, pd.DataFrame]:
    process, scores = _score_files(paths, "--memory", "256MB", *options)
    measured = f"{process.peak_mb:.0f} MB, in {format_number(process.seconds)} s"
    return Figure(
        f"{job} under --memory 256MB", "under 600 MB", measured, process.peak_mb < 600
    ), scores


def write_noise_pair(directory: Path, side: int, slice_count: int) -> tuple[list[Path], int]:
    """Also return the number of true positive voxels."""
    random = np.random.default_rng(0)
    reference = np.zeros((side, side, slice_count), np.uint8)
    for label in range(1, 14):
        x, y, z = (random.random(3) * 0.75 * reference.shape).astype(int)
        reference[x : x + side // 10, y : y + side // 10, z : z + slice_count // 4] = label
    prediction = random.integers(0, 14, reference.shape, np.uint8)
    paths = _save_pair(directory, [reference, prediction], [0.68, 0.68, 1.3])
    return paths, int(np.count_nonzero((reference == prediction) & (reference > 0)))


def write_id_pair(directory: Path, side: int, layer_count: int) -> list[Path]:
    """Each id is a cube of 27 voxels, 18 of which the prediction has."""
    ids = np.arange(1, side * side * layer_count + 1, dtype=np.int32).reshape(-1, side, side)
    reference = ids.repeat(3, 0).repeat(3, 1).repeat(3, 2).T
    return _save_pair(directory, [reference, np.roll(reference, 1, 0)], [1, 1, 1])


def measure_noise(directory: Path, scale: float) -> list[Figure]:
    """A peak varies with the timing of the threads, so both sizes score equally many slices."""
    side, processes = round(512 * scale), []
    for slice_count in (*[32] * 10, 320):
        paths, true_positive_count = write_noise_pair(directory, side, slice_count)
        process, scores = _score_files(paths, "--memory", "256MB")
        assert scores["tp"].sum() == true_positive_count
        processes.append(process)
    *small, large = processes
    peaks, seconds = [x.peak_mb for x in small], float(np.median([x.seconds for x in small]))
    job = f"Noise of 14 labels on {side} x {side} x {{}} under --memory 256MB"
    peak_range = f"{min(peaks):.0f} to {max(peaks):.0f} MB in {len(peaks)} runs"
    return [
        Figure(job.format(32), "under 600 MB", peak_range, max(peaks) < 600),
        Figure(
            job.format(320), "no higher", f"{large.peak_mb:.0f} MB", large.peak_mb <= max(peaks)
        ),
        _compare_times(f"{job.format(320)}, against 32 slices", large.seconds, seconds, 12),
    ]


def measure_ids(directory: Path, scale: float) -> list[Figure]:
    side, seconds = round(100 * scale), []
    for layer_count in (max(side // 10, 1), side):
        paths = write_id_pair(directory, side, layer_count)
        process, scores = _score_files(paths)
        assert scores["tp"].tolist() == [18] * side * side * layer_count
        seconds.append(process.seconds)
    limited, limited_scores = _score_within_limit(f"{side**3:,} ids", paths)
    assert limited_scores.equals(scores)
    job = f"{side**3:,} ids, which peak at {process.peak_mb:,.0f} MB, against a tenth"
    return [_compare_times(job, seconds[1], seconds[0], 12), limited]


def write_planes(path: Path, side: int, planes: Iterable[np.ndarray]) -> int:
    """Write a .nii.gz one plane at a time, and return its voxel count."""
    header, voxel_count = nibabel.Nifti1Header(), 0
    header.set_data_shape((side,) * 3), header.set_data_dtype(np.uint8)
    header.set_sform(np.eye(4), 1), header.set_data_offset(352)
    with gzip_ng.open(path, "wb", compresslevel=2) as file:
        file.write(header.binaryblock + bytes(4))
        for plane in planes:
            voxel_count += np.count_nonzero(plane)
            file.write(plane.tobytes())
    return int(voxel_count)


def write_ball(path: Path, side: int, radius: float) -> int:
    offsets = np.square(np.arange(side, dtype=np.int32) - side // 2)
    in_plane = offsets[:, None] + offsets
    return write_planes(path, side, (in_plane < int(radius**2) - offset for offset in offsets))


def write_vessels(path: Path, side: int, amplitude: float) -> None:
    """Write a grid of winding tubes of radius 5, 50 voxels apart."""

    def make_plane(z: int) -> np.ndarray:
        shifts = amplitude * np.array([np.sin(z / 30), np.cos(z / 40)], np.float32)
        y, x = np.square((np.arange(side, dtype=np.float32) + shifts[:, None]) % 50 - 25)
        return y[:, None] + x < 25

    write_planes(path, side, map(make_plane, range(side)))


def measure_gzip(directory: Path, scale: float) -> list[Figure]:
    paths, seconds = [directory / "reference.nii.gz", directory / "prediction.nii.gz"], []
    for side in (round(737 * scale), round(1588 * scale)):
        outer_count = write_ball(paths[0], side, 0.45 * side)
        inner_count = write_ball(paths[1], side, 0.45 * side - 3)
        process, scores = _score_files(paths)
        assert [*scores["tp"], *scores["fn"]] == [inner_count, outer_count - inner_count]
        seconds.append(process.seconds)
    job = f"A .nii.gz of {format_number(side**3 / 1e9)} gigavoxels, against a tenth"
    return [_compare_times(job, seconds[1], seconds[0], 12)]


def measure_lesions(directory: Path, scale: float) -> list[Figure]:
    metrics, side = ("--metrics", "lesion_tp,lesion_fp,lesion_hd95"), round(512 * scale)
    paths = write_noise_pair(directory, side, 32)[0]
    noise, scores = _score_within_limit(
        f"Lesions of noise on {side} x {side} x 32", paths, *metrics
    )
    assert scores.equals(_score_files(paths, "--memory", "16GB", *metrics)[1])
    paths = write_id_pair(directory, side := round(100 * scale), side)
    instances, scores = _score_within_limit(
        f"{side**3:,} instances", paths, "--instances", *metrics
    )
    assert scores["lesion_tp"].item() == side**3
    paths, side = [path.with_suffix(".nii.gz") for path in paths], round(1200 * scale)
    for path, radius in zip(paths, (0.45 * side, 0.45 * side - 3), strict=True):
        write_ball(path, side, radius)
    ball, scores = _score_within_limit(f"One lesion that fills {side}³", paths, *metrics)
    assert 2 <= scores["lesion_hd95"].item() <= 4
    return [noise, instances, ball]


def measure_shapes(directory: Path, scale: float) -> list[Figure]:
    paths, side = (
        [directory / "reference.nii.gz", directory / "prediction.nii.gz"],
        round(1200 * scale),
    )
    for path, amplitude in zip(paths, (8, 12), strict=True):
        write_vessels(path, side, amplitude)
    jobs = [(f"clDice and Betti numbers of vessels in {side}³", paths)]
    paths = write_noise_pair(directory, side := round(1024 * scale), 16)[0]
    jobs.append((f"clDice and Betti numbers of noise on {side} x {side} x 16", paths))
    figures, metrics = [], ("--metrics", "cldice,betti0_error,betti1_error")
    for job, paths in jobs:
        figure, scores = _score_within_limit(job, paths, *metrics)
        assert scores.equals(_score_files(paths, "--memory", "16GB", *metrics)[1])
        figures.append(figure)
    return figures


_JOBS: dict[str, Callable[[Path, float], list[Figure]]] = {
    "dense": measure_dense,
    "noise": measure_noise,
    "ids": measure_ids,
    "lesions": measure_lesions,
    "shapes": measure_shapes,
    "gzip": measure_gzip,
}


@click.command(help=__doc__.splitlines()[0])
@click.argument("jobs", nargs=-1, type=click.Choice(list(_JOBS)))
@click.option("--scale", default=1.0, show_default=True, help="Multiplies each volume's sides.")
@click.option("--smoke", is_flag=True, help="Tiny volumes.")
def main(jobs: tuple[str, ...], scale: float, smoke: bool) -> None:
    for job in jobs or _JOBS:
        with tempfile.TemporaryDirectory() as directory:
            figures = _JOBS[job](Path(directory), 0.05 if smoke else scale)
        click.echo(format_table(["Job", "Target", "Measured"], [row[:3] for row in figures], 3))
        save_section(f"Any content: {job}", "", figures)


if __name__ == "__main__":
    main()
