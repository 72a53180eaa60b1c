"""Inodes and scoring time of one file per structure: python -m bench.structure_stores"""

import tempfile
import time
from pathlib import Path
from unittest import mock

import click
import numpy as np

import fastseg
from bench.saving import format_number, format_table, save_section
from bench.workloads import save_nifti
from fastseg.volumes.zarr import writer


def write_structures(directory: Path, structure_count: int, shift: int) -> str:
    """Write one case of balls in a 256 x 256 x 128 volume, and return its template."""
    random, shape = np.random.default_rng(0), (256, 256, 128)
    ball = np.square(np.indices((48,) * 3) - 24).sum(axis=0) < 22**2
    for index in range(structure_count):
        mask = np.zeros(shape, np.uint8, order="F")
        corner = random.integers(0, np.subtract(shape, 50)) + shift
        mask[tuple(slice(start, start + 48) for start in corner)] = ball
        save_nifti(directory / "case" / f"structure_{index}.nii.gz", mask)
    return f"{directory}/{{case}}/{{label}}.nii.gz"


def measure_layout(directory: Path, sides: list[str]) -> list[str]:
    """Return the inodes and allocated kB of `directory`, and the CPU seconds of scoring."""
    paths, times = list(directory.rglob("*")), []
    for _ in range(3):
        start_time = time.process_time()
        fastseg.score_cohort(*sides, metrics="dice,hd95", workers=1)
        times.append(time.process_time() - start_time)
    kilobytes = sum(path.stat().st_blocks for path in paths) * 0.512
    return [f"{len(paths):,}", format_number(kilobytes), format_number(min(times))]


def measure_conversion(directory: Path, templates: list[str]) -> list[str]:
    sides, start_time = [f"{directory}/gt", f"{directory}/ours"], time.process_time()
    for template, side in zip(templates, sides, strict=True):
        fastseg.convert(template, side, workers=1)
    seconds = (time.process_time() - start_time) / 2
    return [*measure_layout(directory / "gt", sides), format_number(seconds)]


@click.command(help=__doc__)
@click.option("--smoke", is_flag=True, help="A few structures.")
def main(smoke: bool) -> None:
    structure_count = 3 if smoke else 117
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        templates = [write_structures(root / f"side{x}", structure_count, x) for x in (0, 1)]
        rows = [["`.nii.gz` files", *measure_layout(root / "side0", templates), ""]]
        with mock.patch.object(writer, "_get_stack_key", return_value=None):
            rows.append(["An array per structure", *measure_conversion(root / "a", templates)])
        rows.append(["One sharded array", *measure_conversion(root / "b", templates)])
    table = format_table(["Layout", "Inodes", "kB on disk", "Scoring, s", "Converting, s"], rows)
    text = f"One case of {structure_count} structures on 256 x 256 x 128 voxels; CPU time."
    save_section("One file per structure", f"{text}\n\n{table}")


if __name__ == "__main__":
    main()
