"""Compilation, start-up and the memory of a large pair: python -m bench.startup"""

import statistics
import sys
import tempfile
from pathlib import Path

import click

from bench import pairs
from bench.memory import FASTSEG, Process, run_process
from bench.saving import Figure, format_number, format_table, save_section

_LIBRARIES = ["click", "numba", "nibabel", "pandas", "dask", "scipy", "rich", "zarr", "fsspec"]
# Runs the command, and lists what it imported.
_LIST_IMPORTS_SCRIPT = """
import atexit, runpy, sys
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
runpy.run_module("fastseg", run_name="__main__")
"""


def save_pair(pair: pairs.Pair, directory: Path) -> list[object]:
    paths = [directory / pair.name / f"{side}.nii.gz" for side in ("reference", "prediction")]
    pair.save(*paths)
    return ["score", *paths]


def compare_with_imports(arguments: list[object], rounds: int) -> tuple[Process, Process, str]:
    """The command, and a bare import of the libraries that it loads, taking turns."""
    loaded = run_process([sys.executable, "-c", _LIST_IMPORTS_SCRIPT, *arguments]).stderr.split()
    imports = "import " + ", ".join(name for name in _LIBRARIES if name in loaded)
    commands = [*FASTSEG, *arguments], [sys.executable, "-c", imports]
    runs = zip(*([run_process(item) for item in commands] for _ in range(rounds)), strict=True)
    command, baseline = (statistics.median_low(item) for item in runs)
    return command, baseline, imports


@click.command(help=__doc__)
@click.option("--rounds", default=9, show_default=True)
@click.option("--smoke", is_flag=True, help="Tiny volumes, and the kernels as they are cached.")
def main(rounds: int, smoke: bool) -> None:
    shape = (24, 40, 40) if smoke else (1400, 512, 512)
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch)
        small = save_pair(pairs.make_organ_pair("small", (48, 64, 64), 3, (2, 1, 1)), directory)
        large = save_pair(pairs.make_organ_pair("large", shape, 24, (1, 0.8, 0.8)), directory)
        empty_cache = {} if smoke else {"NUMBA_CACHE_DIR": str(directory / "cache")}
        cold = run_process([*FASTSEG, *small], empty_cache)
        warm, baseline, imports = compare_with_imports(small, rounds)
        run_process([*FASTSEG, *large])  # so that no compilation counts as scoring
        large_run = run_process([*FASTSEG, *large])
    large_pair = f"A {'x'.join(map(str, shape[::-1]))} `.nii.gz` pair with 24 labels"
    runs = {
        "A small pair, the first run after installing": cold,
        "A small pair, kernels cached": warm,
        f"`{imports}`": baseline,
        large_pair: large_run,
    }
    rows = [
        [name, format_number(run.seconds), format_number(run.peak_mb)] for name, run in runs.items()
    ]
    ratio, compile_seconds = warm.seconds / baseline.seconds, cold.seconds - warm.seconds
    figures = [
        Figure(
            "The command on one small pair, against importing its libraries",
            "within 1.5x",
            f"{format_number(ratio)}x",
            ratio <= 1.5,
        ),
        Figure(
            "The first run's compilation",
            "under 20 s",
            f"{compile_seconds:.1f} s",
            compile_seconds < 20,
        ),
        Figure(large_pair, "under 500 MB", f"{large_run.peak_mb:.0f} MB", large_run.peak_mb < 500),
    ]
    text = "`fastseg score` with the default metrics, from the start of the process to its exit."
    markdown = f"{text}\n\n{format_table(['Run', 'Seconds', 'Peak MB'], rows)}"
    save_section("Start-up, cold and warm, and memory", markdown, figures)


if __name__ == "__main__":
    main()
