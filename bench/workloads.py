"""A cohort of small cases, and Dask's own programs on loopback. Tests use both too."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import nibabel
import numpy as np
import psutil

ROOT = Path(__file__).parents[1]
_DISTINCT_CASE_COUNT = 50  # further cases are copies of these


def make_small_pair(seed: int, size: int = 32, sides: int = 2) -> list[np.ndarray]:
    """Volumes with the labels 1 to 3, each a ball that moves a little from side to side."""
    random = np.random.default_rng(seed)
    position = np.indices((size,) * 3).T / size
    centers = np.array([(0.3, 0.3, 0.4), (0.7, 0.35, 0.6), (0.5, 0.75, 0.5)])
    volumes = [np.zeros((size,) * 3, np.uint8) for _ in range(sides)]
    for volume in volumes:
        for label, center in enumerate(centers + random.normal(0, 0.02, (3, 3)), 1):
            volume[np.linalg.norm(position - center, axis=-1) < random.uniform(0.15, 0.2)] = label
    return volumes


def save_nifti(path: Path, volume: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(volume, np.diag([0.8, 0.8, 2.0, 1.0])), path)


def write_small_cohort(
    directory: Path, cases: int, methods: Sequence[str] = ("ours",), size: int = 32
) -> list[Path]:
    """The directories of the reference and of each method, with case_0.nii.gz and so on."""
    sides = [directory / name for name in ("gt", *methods)]
    for case in range(min(cases, _DISTINCT_CASE_COUNT)):
        for side, volume in zip(sides, make_small_pair(case, size, len(sides)), strict=True):
            save_nifti(side / f"case_{case}.nii.gz", volume)
    for case in range(_DISTINCT_CASE_COUNT, cases):
        for side in sides:
            original = side / f"case_{case % _DISTINCT_CASE_COUNT}.nii.gz"
            (side / f"case_{case}.nii.gz").write_bytes(original.read_bytes())
    return sides


def wait_until(condition: Callable[[], object], seconds: float = 180) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Still waiting after {seconds} s.")
        time.sleep(0.01)


def list_process_tree(pid: int) -> list[psutil.Process]:
    """A process and its descendants, or nothing once it has ended."""
    try:
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def list_listening_addresses(pid: int) -> list[tuple[str, int]]:
    """The addresses on which a process and its descendants listen."""
    addresses = []
    for process in list_process_tree(pid):
        with suppress(psutil.NoSuchProcess):
            addresses += [
                connection.laddr[:2]
                for connection in process.net_connections()
                if connection.status == "LISTEN"
            ]
    return addresses


@dataclass
class DaskProcesses:
    file: Path  # the scheduler file
    started: list[subprocess.Popen] = field(default_factory=list)  # the scheduler comes first

    @property
    def address(self) -> str:
        return json.loads(self.file.read_text())["address"]

    def start(self, program: str, *options: str) -> None:
        command = [sys.executable, "-m", "dask", program, "--scheduler-file", str(self.file)]
        command += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        environment = {"PYTHONPATH": str(ROOT), "DASK_TEMPORARY_DIRECTORY": str(self.file.parent)}
        with open(self.file.with_name(f"{program}.log"), "ab") as log:
            process = subprocess.Popen(
                [*command, *options], stderr=log, env=os.environ | environment
            )
        self.started.append(process)


@contextmanager
def start_dask_processes(directory: Path, workers: int, *options: str) -> Iterator[DaskProcesses]:
    """`dask scheduler`, and `dask worker` with these options, once all have joined."""
    from distributed import Client

    directory.mkdir(parents=True, exist_ok=True)
    dask = DaskProcesses(directory / "scheduler.json")
    try:
        dask.start("scheduler", "--port", "0")
        if workers:
            dask.start("worker", "--nworkers", str(workers), "--nthreads", "1", *options)
        wait_until(dask.file.exists)
        with Client(scheduler_file=str(dask.file), set_as_default=False) as client:
            wait_until(lambda: len(client.nthreads()) == workers)
        yield dask
    finally:
        for started in dask.started:
            for process in list_process_tree(started.pid) if started.poll() is None else ():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            started.wait()
