"""The Markdown tables of saved comparisons."""

from collections.abc import Iterable
from statistics import geometric_mean
from typing import Any

from bench.saving import Target, format_number, format_table
from fastseg.cohort.discovery.sorting import get_natural_sort_key

Record = dict[str, Any]


def group_by_job(records: Iterable[Record]) -> dict[str, list[Record]]:
    jobs: dict[str, list[Record]] = {}
    for record in sorted(records, key=lambda record: get_natural_sort_key(record["case"])):
        jobs.setdefault(record["job"], []).append(record)
    return dict(sorted(jobs.items(), key=lambda job: get_natural_sort_key(job[0])))


def list_peers(records: list[Record]) -> list[str]:
    names = dict.fromkeys(name for record in records for name in record["timings"])
    return [name for name in names if name != "fastseg"]


def compute_speedups(records: list[Record], peer: str | None) -> dict[str, float]:
    """The peer's median time over fastseg's, by case. None is each case's fastest peer."""
    speedups = {}
    for record in records:
        times = {name: timing["median"] for name, timing in record["timings"].items()}
        fastseg_time = times.pop("fastseg")
        if peer_time := (times.get(peer) if peer else min(times.values(), default=None)):
            speedups[record["case"]] = peer_time / fastseg_time
    return speedups


def format_job_section(records: list[Record]) -> str:
    """fastseg's times and each peer's ratio by case, then each one's overall figures."""
    names = list_peers(records)
    by_peer = {name: compute_speedups(records, name) for name in names}
    cases = []
    for record in records:
        fastseg_time = record["timings"]["fastseg"]
        times = [format_number(fastseg_time[key] * 1e3) for key in ("first", "median", "p95")]
        others = [_format_ratio(by_peer[name].get(record["case"])) for name in names]
        cases.append([record["case"], *times, _format_throughput([record], "fastseg"), *others])
    headings = ["Case", "First call, ms", "Median, ms", "p95, ms", "Mvoxel/s", *names]
    overall = [
        "", "Cases", "Time against fastseg", "Least", "Median, ms", "p95, ms", "Mvoxel/s", "Peak MB"
    ]  # fmt: skip
    rows = [_summarize_program(records, name) for name in ("fastseg", *names)]
    parts = [format_table(overall, rows), format_table(headings, cases)]
    if count := sum(record["disturbed"] for record in records):
        parts.append(f"**Other processes were busy during {count} of these cases.**")
    return "\n\n".join(parts)


def summarize_job(job: str, records: list[Record]) -> list[object]:
    """One row: fastseg's time, each peer's mean and least ratio, and whether targets are met."""
    ratios = []
    for name in list_peers(records):
        speedups = compute_speedups(records, name).values()
        mean, least = _format_ratio(geometric_mean(speedups)), _format_ratio(min(speedups))
        ratios.append(f"{name} {mean}" + f" ({least})" * (len(speedups) > 1))
    milliseconds = (
        geometric_mean(record["timings"]["fastseg"]["median"] for record in records) * 1e3
    )
    targets = evaluate_targets(records)
    if count := sum(record["disturbed"] for record in records):
        job += f" (other processes were busy during {count} of the cases)"
    return [
        job,
        str(len(records)),
        format_number(milliseconds),
        "; ".join(ratios),
        "; ".join(targets),
    ]


def format_verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def evaluate_targets(records: list[Record]) -> list[str]:
    verdicts = []
    for target in dict.fromkeys(Target(*item) for record in records for item in record["targets"]):
        target_records = [record for record in records if target in map(tuple, record["targets"])]
        goals = [(target.mean, "mean"), (target.minimum, "each")]
        requirement = ", ".join(f"{goal:.3g}x {word}" for goal, word in goals if goal)
        speedups = compute_speedups(target_records, target.against).values()
        is_met = (
            bool(speedups)
            and geometric_mean(speedups) >= (target.mean or 0)
            and min(speedups) >= (target.minimum or 0)
        )
        verdict = format_verdict(is_met) if speedups else "not run"
        verdicts.append(f"{requirement} against {target.against or 'the fastest'}: {verdict}")
    return verdicts


def _summarize_program(records: list[Record], name: str) -> list[object]:
    records = [record for record in records if name in record["timings"]]
    timings = [record["timings"][name] for record in records]
    speedups = list(compute_speedups(records, name).values())
    peaks = [timing["peak_mb"] for timing in timings if timing["peak_mb"] is not None]
    return [
        name,
        len(records),
        _format_ratio(geometric_mean(speedups)) if speedups else "",
        _format_ratio(min(speedups, default=None)),
        *(
            format_number(geometric_mean(t[key] for t in timings) * 1e3)
            for key in ("median", "p95")
        ),
        _format_throughput(records, name),
        f"{max(peaks):,.0f}" if peaks else "",
    ]


def _format_throughput(records: list[Record], name: str) -> str:
    rates = [item["voxels"] / item["timings"][name]["median"] for item in records if item["voxels"]]
    return format_number(geometric_mean(rates) / 1e6) if rates else ""


def _format_ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{format_number(ratio)}x"
