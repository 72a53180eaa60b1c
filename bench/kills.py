"""SIGKILL at random moments, for the client and for workers: python -m bench.kills"""

import random
import re
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import click
import psutil

from bench.memory import FASTSEG, run_process
from bench.saving import Figure, format_table, save_section
from bench.workloads import list_process_tree, start_dask_processes, write_small_cohort

Workers = Callable[[int], list[int]]  # their process ids, given the client's


@dataclass
class Trial:
    """Reruns one command while killing its processes, and compares each finished run."""

    command: list[str]
    out: Path
    workers: Workers
    counts: Counter[str] = field(default_factory=Counter)

    def run(self, expected_directory: Path, kills: int, generator: random.Random) -> None:
        max_delay = 0.6 * run_process(self.command).seconds
        kill_targets = generator.sample(["client", "worker"], counts=[kills, kills], k=2 * kills)
        while kill_targets:
            shutil.rmtree(self.out, ignore_errors=True)
            while not self._run_once(
                kill_targets, lambda: generator.uniform(0, max_delay), generator
            ):
                pass
            self._compare_tables(expected_directory)

    def _run_once(
        self, kill_targets: list[str], draw_delay: Callable[[], float], generator: random.Random
    ) -> bool:
        """Return whether the command ran to completion."""
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        with subprocess.Popen([*self.command, "--out", self.out], text=True, **pipes) as client:
            while kill_targets and client.poll() is None:
                time.sleep(draw_delay())
                pids = [client.pid] if kill_targets[-1] == "client" else self.workers(client.pid)
                if pids and client.poll() is None:
                    with suppress(psutil.NoSuchProcess):
                        psutil.Process(generator.choice(pids)).kill()
                        self.counts[kill_targets[-1]] += 1
                        if kill_targets.pop() == "client":
                            break
            errors = client.communicate()[1]
        assert client.returncode in (0, -9), errors
        self.counts["resumed"] += bool(re.search("^Resuming", errors, re.MULTILINE))
        return client.returncode == 0

    def _compare_tables(self, expected_directory: Path) -> None:
        actual_rows, expected_rows = (
            Counter((directory / "scores.csv").read_bytes().splitlines())
            for directory in (self.out, expected_directory)
        )
        tables = [path.name for path in expected_directory.glob("*.csv")]
        same = all(
            (expected_directory / name).read_bytes() == (self.out / name).read_bytes()
            for name in tables
        )
        wrong = (actual_rows - expected_rows).total() + (expected_rows - actual_rows).total()
        self.counts.update(finished=1, same=same, wrong=wrong)


def _list_worker_pids(pid: int) -> list[int]:
    """A process's workers, without the helper that multiprocessing starts beside them."""
    pids = []
    for child in list_process_tree(pid)[1:]:
        with suppress(psutil.NoSuchProcess):
            if child.cmdline() and "resource_tracker" not in " ".join(child.cmdline()):
                pids.append(child.pid)
    return pids


@click.command(help=__doc__)
@click.option("--cases", default=4000, show_default=True)
@click.option("--kills", default=5, show_default=True, help="Of each victim, on each scheduler.")
@click.option("--seed", default=0, show_default=True)
@click.option("--smoke", is_flag=True, help="A few cases and kills.")
def main(cases: int, kills: int, seed: int, smoke: bool) -> None:
    cases, kills = (200, 1) if smoke else (cases, kills)
    generator = random.Random(seed)
    with (
        tempfile.TemporaryDirectory() as scratch,
        start_dask_processes(Path(scratch, "dask"), 2) as dask,
    ):
        directory = Path(scratch)
        score = [*FASTSEG, "score", *map(str, write_small_cohort(directory, cases, ("a", "b")))]
        run_process([*score, "--out", directory / "clean"])
        local = Trial([*score, "--workers", "2"], directory / "local", _list_worker_pids)
        nannies = dask.started[1].pid
        remote = Trial(
            [*score, "--scheduler", dask.address],
            directory / "remote",
            lambda _: _list_worker_pids(nannies),
        )
        trials = {"Local workers": local, "`dask scheduler`": remote}
        for trial in trials.values():
            trial.run(directory / "clean", kills, generator)
    columns = {
        "client": "Client kills",
        "worker": "Worker kills",
        "resumed": "Resumed",
        "finished": "Runs finished",
        "same": "With identical tables",
        "wrong": "Rows lost, doubled or changed",
    }
    rows = [[name, *(trial.counts[key] for key in columns)] for name, trial in trials.items()]
    total = sum((trial.counts for trial in trials.values()), Counter())
    text = (
        f"{cases:,} cases and two methods. After each kill of the client the same command runs"
        " again, and every CSV file of a finished run is compared, byte for byte, with an unbroken"
        " run's."
    )
    figure = Figure(
        f"{total['client'] + total['worker']} kills at random moments",
        "no row lost, doubled or changed",
        f"{total['wrong']} rows",
        total["same"] == total["finished"],
    )
    save_section(
        "Kills", f"{text}\n\n{format_table(['Scheduler', *columns.values()], rows)}", [figure]
    )
    if not figure.met:
        raise click.ClickException(
            "The tables of an interrupted run differ from those of an uninterrupted run."
        )


if __name__ == "__main__":
    main()
