"""fastseg with injected faults, as a command or as a Dask worker's preload.

Scoring a file kills the process if `.NAME.kill` exists beside it, raises if `.NAME.raise` does, and
blocks while `.NAME.wait` does. The command uses worker processes even for a small cohort.
"""

import os
import signal
import time
from pathlib import Path

from fastseg.cohort.execution import loop, runner, tasks
from fastseg.engine import case as engine

real_score_case = engine.score_case


def marker(path, fault):
    return Path(path).with_name(f".{Path(path).name}.{fault}")


def select_paths(*sources):
    return [source for source in sources if isinstance(source, str)]


def score_case(reference, predictions, settings, resources):
    for path in select_paths(reference, *predictions.values()):
        if marker(path, "kill").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        if marker(path, "raise").exists():
            raise ZeroDivisionError("[bold]planted[/bold]")
        if marker(path, "wait").exists():
            marker(path, "waiting").write_text(str(os.getpid()))
            while marker(path, "wait").exists():
                time.sleep(0.01)
    return real_score_case(reference, predictions, settings, resources)


def dask_setup(_):
    engine.score_case = score_case


def warm_up_worker(*arguments):
    engine.score_case = score_case
    tasks.warm_up_worker(*arguments)


if __name__ == "__main__":
    from fastseg.cli import main
    from tests.cohort import faulty  # workers import its functions by name

    engine.score_case = faulty.score_case
    runner.warm_up_worker = faulty.warm_up_worker
    loop._MIN_SECONDS_FOR_PROCESSES = float(os.getenv("MIN_SECONDS_FOR_PROCESSES", "0"))
    main(prog_name="fastseg")
