"""Progress with the time left: a bar in a terminal or a notebook, and log lines elsewhere."""

import logging
import sys
import threading
import time
from datetime import timedelta
from typing import Any, Self

_log = logging.getLogger("fastseg")
# The interval between log lines is a tenth of the elapsed time, within these limits.
_MIN_LINE_SECONDS, _MAX_LINE_SECONDS = 10.0, 60.0
_NOTEBOOK_REFRESH_SECONDS = 0.25


class Progress:
    """Counts cases, and below them the blocks of a large one.

    A bar appears with the first result, so that it cannot overwrite the workers' start-up messages.
    """

    def __init__(self, case_count: int, completed_count: int, enabled: bool = True) -> None:
        self.failed_count = 0  # of the cases that this run has completed
        self._case_count = case_count
        self._initial_count = self._completed_count = completed_count
        self._block_counts: tuple[int, int] | None = None  # completed, total
        self._start_time, self._refresh_time = time.monotonic(), -float("inf")
        self._stopped = threading.Event()
        self._bar: Any = None
        self._notebook_display: Any = None
        self._is_notebook = enabled and _is_notebook()
        if enabled and not self._is_notebook and sys.stderr is not None and sys.stderr.isatty():
            self._bar = _create_bar()
            self._case_task = self._bar.add_task(
                "Cases", total=case_count, completed=completed_count, failed=""
            )
            self._block_task = self._bar.add_task("Blocks", visible=False, failed="")
        self._logs_lines = enabled and not self._is_notebook and not self._bar

    def advance(self, case_count: int) -> None:
        self._completed_count += case_count
        self._block_counts = None
        if self._bar:
            failed = f"{self.failed_count:,} failed" if self.failed_count else ""
            self._bar.update(self._case_task, advance=case_count, failed=failed)
            self._bar.update(self._block_task, visible=False)
            self._bar.start()
        self._refresh_notebook()

    def update_blocks(self, completed_count: int, total: int) -> None:
        self._block_counts = completed_count, total
        if self._bar:
            update = self._bar.reset if completed_count == 1 else self._bar.update
            update(self._block_task, completed=completed_count, total=total, visible=True)
            self._bar.start()
        self._refresh_notebook()

    def format_line(self) -> str:
        elapsed_seconds = time.monotonic() - self._start_time
        completed_count = self._completed_count  # read once, since another thread advances it
        time_left = "time left unknown"
        if new_count := completed_count - self._initial_count:
            seconds_left = elapsed_seconds * (self._case_count - completed_count) / new_count
            time_left = f"{timedelta(seconds=round(seconds_left))} left"
        line = (
            f"{completed_count:,} of {self._case_count:,} cases done, {self.failed_count:,} failed,"
            f" {timedelta(seconds=round(elapsed_seconds))} elapsed, {time_left}"
        )
        if block_counts := self._block_counts:
            line += "; {:,} of {:,} block tasks of the current case done".format(*block_counts)
        return line + "."

    def _refresh_notebook(self, force: bool = False) -> None:
        if not self._is_notebook or (
            not force and time.monotonic() < self._refresh_time + _NOTEBOOK_REFRESH_SECONDS
        ):
            return
        self._refresh_time, line = time.monotonic(), self.format_line()
        bar = f'<progress value="{self._completed_count}" max="{self._case_count}"></progress>'
        bundle = {"text/html": f"{bar} {line}", "text/plain": line}
        if self._notebook_display:
            self._notebook_display.update(bundle, raw=True)
        else:
            display = sys.modules["IPython.display"].display
            self._notebook_display = display(bundle, raw=True, display_id=True)

    def _log_lines(self) -> None:
        """Runs on a timer, so that a long case or a wait for workers is not silent."""
        interval = _MIN_LINE_SECONDS
        while not self._stopped.wait(interval):
            _log.info(self.format_line())
            elapsed_seconds = time.monotonic() - self._start_time
            interval = min(max(elapsed_seconds / 10, _MIN_LINE_SECONDS), _MAX_LINE_SECONDS)

    def __enter__(self) -> Self:
        # Python 3.12 cannot start a thread after the main thread has returned.
        if self._logs_lines and threading.main_thread().is_alive():
            threading.Thread(target=self._log_lines, name="fastseg-progress", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        if self._bar:
            self._bar.stop()
        if self._notebook_display:
            self._refresh_notebook(force=True)


def _is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _create_bar() -> Any:
    from rich import console, progress

    return progress.Progress(
        "{task.description}",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        "elapsed,",
        progress.TimeRemainingColumn(),
        "left",
        "{task.fields[failed]}",
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        speed_estimate_period=600,
    )
