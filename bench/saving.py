"""Where benchmarks leave their results for `bench.publish`. A new run replaces the old one."""

import hashlib
import json
import os
import platform
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from fastseg.parallel.resources import count_usable_cores

_PACKAGES = "fastseg numba numpy scipy zarr dask nibabel exacta monai surface-distance medpy edt"


class Target(NamedTuple):
    """How many times as fast as a peer fastseg should be at a job."""

    mean: float | None = None  # the geometric mean over cases
    minimum: float | None = None  # in every case
    against: str | None = None  # None: the fastest peer in each case


class Figure(NamedTuple):
    """A script's row in the table of targets."""

    job: str
    target: str
    measured: str
    met: bool


def get_results_directory() -> Path:
    default = Path(__file__).parents[1] / ".benchmarks" / "results"
    return Path(os.environ.get("FASTSEG_BENCH_RESULTS", default))


def save_record(kind: str, name: str, record: dict[str, Any]) -> None:
    if "--smoke" in sys.argv and "FASTSEG_BENCH_RESULTS" not in os.environ:
        return  # tiny inputs must not replace real results
    digest = hashlib.sha256(name.encode()).hexdigest()[:8]
    path = (
        get_results_directory() / kind / f"{re.sub(r'[^a-z0-9]+', '-', name.lower())}-{digest}.json"
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        json.dumps({**record, "machine": describe_machine()}, indent=1), encoding="utf-8"
    )


def load_records(kind: str) -> list[dict[str, Any]]:
    paths = sorted((get_results_directory() / kind).glob("*.json"))
    return [json.loads(path.read_text(encoding="utf-8")) for path in paths]


def save_section(title: str, markdown: str, figures: Iterable[Figure] = ()) -> None:
    """Print a script's result, and keep it as a section of the benchmarks page."""
    print(f"## {title}\n\n{markdown}")
    module = getattr(sys.modules["__main__"].__spec__, "name", "bench")
    command = format_public_command(["python", "-m", module], sys.argv[1:])
    record = {"title": title, "markdown": markdown, "command": command}
    save_record(
        "sections",
        title,
        {**record, "figures": [(*figure[:3], bool(figure.met)) for figure in figures]},
    )


def format_public_command(program: list[str], arguments: Iterable[str]) -> str:
    """A command line without the directories of the machine that ran it."""
    hidden = (re.sub(r"^(--[\w-]+=)?(/|\.\./|~).*/(?=.)", r"\1", word) for word in arguments)
    return shlex.join([*program, *hidden])


def format_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], text_column_count: int = 1
) -> str:
    """A Markdown table, whose columns after the first `text_column_count` hold numbers."""
    rule = ["---" if index < text_column_count else "--:" for index in range(len(headings))]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (headings, rule, *rows))


def format_number(value: float) -> str:
    """Three digits, and never an exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 0.001 else "0"


def describe_machine() -> dict[str, str]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    versions = []
    for name in _PACKAGES.split():
        versions += [
            f"{name} {distribution.version}" for distribution in metadata.distributions(name=name)
        ][:1]
    return {
        "hardware": f"{model[1] if model else platform.machine()}, {count_usable_cores()} cores,"
        f" {psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}",
        "software": ", ".join([f"Python {platform.python_version()}", *versions]),
    }
