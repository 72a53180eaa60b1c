"""A small cohort on disk, and `fastseg score` as a process that can be made to fail."""

import subprocess
import sys
from contextlib import contextmanager

import fastseg
from bench.workloads import ROOT, wait_until, write_small_cohort
from tests.cohort.faulty import marker

CASES = 24
COMMAND = [sys.executable, "-m", "tests.cohort.faulty", "score"]


class Cohort:
    def __init__(self, directory):
        self.gt, self.ours, self.base = write_small_cohort(directory, CASES, ("ours", "base"), 16)
        self.out = directory / "run"
        self.arguments = [*map(str, (self.gt, self.ours, self.base)), "--out", str(self.out)]
        fastseg.score_cohort(self.gt, [self.ours, self.base], out=directory / "clean", workers=1)
        self.expected_scores = (directory / "clean/scores.csv").read_bytes()

    def read_scores(self):
        return (self.out / "scores.csv").read_bytes()

    def run(self, *options, **run_options):
        command = [*COMMAND, *self.arguments, *options]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, **run_options)

    @contextmanager
    def start_blocked_run(self, *options):
        """Start a run that saves some cases and blocks in one; yield that worker's process id."""
        path, log = self.gt / "case_12.nii.gz", self.out / "fastseg.journal-wal"
        marker(path, "wait").touch()
        with subprocess.Popen(
            [*COMMAND, *self.arguments, *options],
            cwd=ROOT,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                waiting = marker(path, "waiting")
                wait_until(lambda: waiting.exists() and waiting.read_text())
                wait_until(lambda: log.stat().st_size > 100_000)
                yield process, int(waiting.read_text()), marker(path, "wait").unlink
            finally:
                process.kill()
