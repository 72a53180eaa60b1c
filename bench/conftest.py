"""The options of `pytest bench`, and the fixtures `compare` and `pair`."""

import copy
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from bench import pairs, saving
from bench.memory import start_peak_memory_monitor

_RECORDS = pytest.StashKey[list]()


def pytest_addoption(parser):
    option = parser.getgroup("fastseg benchmarks").addoption
    option(
        "--data",
        action="append",
        default=[],
        type=Path,
        metavar="DIRECTORY",
        help="a set with reference/ and prediction/, or a directory of sets; may be repeated",
    )
    option("--cases", type=int, metavar="N", help="use the first N pairs of each set")
    option("--peers", metavar="NAMES", help="run only peers whose name starts with one of these")
    option("--seconds", type=float, default=1.0, help="time to spend on each call's rounds")
    option("--smoke", action="store_true", help="small generated volumes, one round")


def pytest_generate_tests(metafunc):
    if "pair" in metafunc.fixturenames:
        options = metafunc.config.option
        loaders = pairs.find_pair_loaders(
            options.data, options.cases
        ) or pairs.make_pair_generators(options.smoke)
        metafunc.parametrize(
            "pair", loaders.values(), ids=list(loaders), indirect=True, scope="session"
        )


@pytest.fixture(scope="session")
def pair(request):
    """Each real pair of --data, or else each generated one."""
    loaded = request.param()
    if not len(loaded.labels):
        pytest.skip("both volumes are empty")
    return loaded


@pytest.fixture(scope="session")
def smoke(pytestconfig):
    """Whether the run only shows that the code works."""
    return pytestconfig.option.smoke


@pytest.fixture(scope="session")
def is_peer_selected(pytestconfig):
    """Whether --peers asks for the peer of this name."""
    names = (pytestconfig.option.peers or "").lower().split(",")
    return lambda name: name.lower().startswith(("fastseg", *names))


@pytest.fixture
def compare(benchmark, pytestconfig, is_peer_selected):
    """Time fastseg beside its peers, after checking that they give its answer.

    compare(job, case, {"fastseg": call, "peer": call}, agree=check_results, voxels=N)

    `agree` returns whether two answers agree, or raises. The cases of one job share a table, and
    `targets` are its rows in the table of targets. Each call's first run is the warm-up.
    """
    options = pytestconfig.option
    # pytest-benchmark's fixture times one callable, so the others get copies of it.
    template, unused = copy.copy(benchmark), [benchmark]

    def compare_calls(job, case, calls, *, agree, voxels=None, targets=()):
        timings, start_time, other_cpu_seconds = {}, time.perf_counter(), _get_other_cpu_seconds()
        for name in sorted(filter(is_peer_selected, calls), key=lambda name: name != "fastseg"):
            start = time.perf_counter()
            result = calls[name]()
            first = time.perf_counter() - start
            if name == "fastseg":
                fastseg_result = result
            else:
                verdict = agree(fastseg_result, result)
                assert verdict is None or np.all(verdict), (
                    f"{name}:\n{result}\nfastseg:\n{fastseg_result}"
                )
            del result
            timer = unused.pop() if unused else copy.copy(template)
            timer.group, timer.name, timer.fullname = f"{job}: {case}", name, f"{job}/{case}/{name}"
            if timer.enabled:
                seconds = 0 if options.smoke else options.seconds
                timer.extra_info = timings[name] = _measure_call(timer, calls[name], first, seconds)
        if timings:
            record = {
                "job": job,
                "case": case,
                "voxels": voxels and int(voxels),
                "timings": timings,
            }
            command = saving.format_public_command(["pytest"], pytestconfig.invocation_params.args)
            elapsed = time.perf_counter() - start_time
            record["disturbed"] = (
                _get_other_cpu_seconds() - other_cpu_seconds > 0.05 + 0.15 * elapsed
            )
            record |= {"targets": list(targets), "command": command}
            saving.save_record("comparisons", f"{job}/{case}", record)
            pytestconfig.stash.setdefault(_RECORDS, []).append(record)
        return fastseg_result

    return compare_calls


def _get_other_cpu_seconds():
    """CPU time of other processes. Beside them, OpenMP peers run up to 100 times as slowly."""
    machine, process_times = psutil.cpu_times(), psutil.Process().cpu_times()
    return machine.user + machine.system - sum(process_times[:4])


def _measure_call(timer, call, first, seconds):
    typical = first
    if first < seconds or timer.name == "fastseg":  # a first call may have compiled or imported
        start = time.perf_counter()
        call()
        typical = time.perf_counter() - start
    min_rounds = 5 if typical < seconds else 1
    rounds = min(max(min_rounds, int(seconds / typical)), 2000)
    peak = start_peak_memory_monitor()
    timer.pedantic(call, rounds=rounds)
    median, p95 = np.percentile(timer.stats.stats.data, [50, 95])
    return {"first": first, "median": median, "p95": p95, "rounds": rounds, "peak_mb": peak()}


def pytest_terminal_summary(terminalreporter, config):
    from bench.tables import format_job_section, group_by_job

    for job, records in group_by_job(config.stash.get(_RECORDS, [])).items():
        terminalreporter.write_line(f"\n## {job}\n\n{format_job_section(records)}")
