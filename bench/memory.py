"""Peak memory of a call or a process. Compiled code allocates where tracemalloc cannot see."""

import compileall
import ctypes
import functools
import gc
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

FASTSEG = [sys.executable, "-m", "fastseg"]

# A child's peak RSS starts at its parent's RSS, so a small launcher process is the parent.
_LAUNCHER = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
seconds = time.perf_counter() - start
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(json.dumps([seconds, peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)]))
sys.exit(status)
"""


class Process(NamedTuple):
    seconds: float
    peak_mb: float  # of the largest process that it started, itself included
    stderr: str


@functools.cache
def _compile_bytecode() -> None:
    """An installed package has bytecode, which a checkout lacks under PYTHONDONTWRITEBYTECODE."""
    compileall.compile_dir(Path(__file__).parents[1] / "fastseg", quiet=1)


def run_process(command: Sequence[object], environment: Mapping[str, str] = {}) -> Process:
    """Run a command, which must succeed, from its start to its exit."""
    _compile_bytecode()
    process = subprocess.run(
        [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)],
        env={**os.environ, **environment},
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    if process.returncode:
        raise RuntimeError(f"{command} ended with status {process.returncode}:\n{process.stderr}")
    return Process(*json.loads(process.stdout), process.stderr)


def start_peak_memory_monitor() -> Callable[[], float | None]:
    """Return a function that gives the peak growth of the RSS since this call, in MB, on Linux."""
    gc.collect()
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or memory freed earlier would be used again unseen
        Path("/proc/self/clear_refs").write_text("5")
    except (OSError, AttributeError, TypeError):
        return lambda: None
    before = _read_peak_rss_mb()
    return lambda: max(0.0, _read_peak_rss_mb() - before)


def _read_peak_rss_mb() -> float:
    kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return int(kilobytes) * 1024 / 1e6
