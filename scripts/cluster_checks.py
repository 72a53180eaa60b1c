"""What hosts-check and slurm-check share."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.workloads import list_process_tree, wait_until

FASTSEG = [sys.executable, "-m", "fastseg"]


def capture_output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout


def run_ip_commands(*commands: str) -> None:
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


def check_condition(description: str, condition: object) -> None:
    print(f"{'ok    ' if condition else 'FAILED'} {description}", flush=True)
    if not condition:
        sys.exit(1)


def kill_process_tree(process: subprocess.Popen[Any]) -> None:
    for member in list_process_tree(process.pid) if process.poll() is None else ():
        with suppress(psutil.NoSuchProcess):
            member.kill()


@contextmanager
def start_process(*command: object, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    with (
        open(log, "w") as file,
        subprocess.Popen(list(map(str, command)), stdout=file, stderr=file) as process,
    ):
        try:
            yield process
        finally:
            kill_process_tree(process)


def check_exit(
    description: str, process: subprocess.Popen[Any], log: Path, status: int, text: str = ""
) -> None:
    """Wait for a fastseg command, print its messages, and check its exit status and output."""
    process.wait(900)
    output = log.read_text()
    print("".join(f"       | {line}\n" for line in output.splitlines()[-8:]), end="")
    check_condition(description, process.returncode == status and text in output)


def wait_for_results(run_directory: Path) -> None:
    """Block until the run has saved some results."""
    journal = run_directory / "fastseg.journal-wal"
    wait_until(lambda: journal.exists() and journal.stat().st_size > 200_000, 600)


def run_in_namespaces(flags: str, run_checks: Callable[[list[str]], None]) -> None:
    """Run the script again under `unshare flags`, whose namespaces vanish when it exits."""
    if sys.argv[1:2] != ["--inside"]:
        os.environ["PATH"] += ":/usr/sbin"
        os.execvp(
            "unshare", ["unshare", flags, sys.executable, sys.argv[0], "--inside", *sys.argv[1:]]
        )
    # A background job ignores SIGINT, which the commands under test would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    run_checks(sys.argv[2:])
