"""Keeps a number of batch jobs queued or running, and gives up when they cannot become workers.

dask-jobqueue formats, submits and cancels a job. It notices only the loss of a connected worker,
so the batch system's queue is polled for jobs that end before their worker connects.
"""

import asyncio
import getpass
import logging
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastseg.parallel.job_options import JobOptions
from fastseg.parallel.schedulers import SchedulerLostError

_log = logging.getLogger("fastseg")
_POLL_SECONDS = 0.5
_MIN_QUERY_SECONDS, _MAX_QUERY_SECONDS = 5.0, 60.0  # between queue queries; grows with a job's age
_COMMAND_TIMEOUT_SECONDS = 120
_QUERY_FAILURE_TIMEOUT_SECONDS = 3600
_RESTART_TIMEOUT_SECONDS = 15  # for a nanny to restart its worker
_MAX_START_ATTEMPTS = 3  # per requested job
_RESUBMISSION_DELAYS_SECONDS = (2, 4, 8, 16, 32)
_LOG_LINE_COUNT = 15
# SLURM's reasons and SGE's state for a queued job that does not start without intervention.
_BLOCKED_PATTERN = re.compile(
    r"\b(Partition(TimeLimit|NodeLimit|Config)|BadConstraints|DependencyNeverSatisfied"
    r"|Invalid(Account|QOS)|(QOS|Assoc)Max\w+Per(Job|Node)\w*|launch failed requeued held|Eqw)\b"
)


@dataclass
class _SubmittedJob:
    job: Any  # of dask-jobqueue
    submit_time: float
    last_connected_time: float | None = None


class JobSupervisor:
    """Its coroutines run on the event loop of `cluster`, whose scheduler is in this process."""

    def __init__(self, cluster: Any, options: JobOptions, log_directory: Path) -> None:
        self.error: Exception | None = None  # why no worker will connect any more
        self._cluster, self._options, self._log_directory = cluster, options, log_directory
        self._jobs: dict[str, _SubmittedJob] = {}  # by worker name
        self._submitted_count = self._start_failure_count = self._rejection_count = 0
        self._start_failure = ""
        self._next_submit_time = 0.0
        self._query_time = self._query_success_time = time.monotonic()
        self._is_stopping = False
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Submit the initial jobs. A rejection raises, since it usually means a wrong option."""
        self._task = asyncio.create_task(self._submit_missing_jobs())
        await self._task
        self._task = asyncio.create_task(self._supervise())

    async def stop(self) -> None:
        """Cancel all jobs, including one whose submission is in progress."""
        self._is_stopping = True
        if self._task:
            await asyncio.wait([self._task])
        await asyncio.gather(*map(self._cancel_job, list(self._jobs)))

    async def _supervise(self) -> None:
        try:
            while not self._is_stopping:
                await self._remove_disconnected_jobs()
                await self._remove_failed_jobs()
                await self._resubmit_jobs()
                await asyncio.sleep(_POLL_SECONDS)
        except Exception as error:
            self.error = error

    async def _submit_missing_jobs(self) -> None:
        spec = self._cluster.new_spec
        while len(self._jobs) < self._options.jobs and not self._is_stopping:
            name = f"fastseg-{self._submitted_count}"
            self._submitted_count += 1
            job = spec["cls"](self._cluster.scheduler_address, name=name, **spec["options"])
            await asyncio.wait_for(job.start(), _COMMAND_TIMEOUT_SECONDS)
            self._jobs[name] = _SubmittedJob(job, time.monotonic())
            self._rejection_count = 0

    async def _cancel_job(self, name: str) -> None:
        closing = asyncio.create_task(self._jobs.pop(name).job.close())
        await asyncio.wait([closing], timeout=_COMMAND_TIMEOUT_SECONDS)

    def _update_connection_times(self) -> None:
        for worker in self._cluster.scheduler.workers.values():
            if submitted := self._jobs.get(worker.name):
                if submitted.last_connected_time is None:
                    self._start_failure_count = 0
                submitted.last_connected_time = time.monotonic()

    async def _remove_disconnected_jobs(self) -> None:
        self._update_connection_times()
        deadline = time.monotonic() - _RESTART_TIMEOUT_SECONDS
        for name, submitted in list(self._jobs.items()):
            if (submitted.last_connected_time or deadline) < deadline:
                await self._cancel_job(name)
                self._start_failure_count = 0

    async def _remove_failed_jobs(self) -> None:
        """Query the queue for jobs whose worker has never connected."""
        now = time.monotonic()
        waiting = {name: job for name, job in self._jobs.items() if not job.last_connected_time}
        if not waiting:
            self._query_time = self._query_success_time = now
            return
        age = now - max(submitted.submit_time for submitted in waiting.values())
        if now - self._query_time < min(max(age / 10, _MIN_QUERY_SECONDS), _MAX_QUERY_SECONDS):
            return
        self._query_time = now
        if age < _MIN_QUERY_SECONDS / 2 or (queue := await self._query_queue()) is None:
            return
        self._update_connection_times()
        for name, submitted in waiting.items():
            job_id = submitted.job.job_id
            blocked = _BLOCKED_PATTERN.search(queue.get(job_id, ""))
            if submitted.last_connected_time or (job_id in queue and not blocked):
                continue
            await self._cancel_job(name)
            self._start_failure_count += 1
            self._start_failure = (
                f"The batch system does not start job {job_id}, for the reason {blocked[0]}."
                if blocked
                else f"Job {job_id} ended before its worker connected. {self._read_log(job_id)}"
            )
            if self._start_failure_count == 1:
                _log.warning("Job %s failed to start a worker. Submitting another.", job_id)

    async def _query_queue(self) -> dict[str, str] | None:
        """Return the queue's line for each unfinished job id, or None if the command fails."""
        command = _build_query_command(self._options)
        try:
            output = await asyncio.to_thread(_run_query, command)
        except OSError as error:
            is_overdue = (
                self._query_time > self._query_success_time + _QUERY_FAILURE_TIMEOUT_SECONDS
            )
            if is_overdue and not self._cluster.scheduler.workers:
                raise SchedulerLostError(
                    f"No worker is connected, and {command[0]} has failed for"
                    f" {_QUERY_FAILURE_TIMEOUT_SECONDS} s: {error}"
                ) from error
            return None
        self._query_success_time = self._query_time
        return dict(re.findall(r"^ *(\d+)(.*)$", output, re.MULTILINE))

    async def _resubmit_jobs(self) -> None:
        system = self._options.system
        if self._start_failure_count >= _MAX_START_ATTEMPTS * self._options.jobs:
            if self._jobs:
                return
            raise SchedulerLostError(
                f"{self._start_failure_count} {system} jobs in a row failed to start a worker."
                f" {self._start_failure}"
            )
        if time.monotonic() < self._next_submit_time:
            return
        try:
            await self._submit_missing_jobs()
        except (RuntimeError, ValueError, OSError) as error:
            reason, delays = describe_submission_error(error), _RESUBMISSION_DELAYS_SECONDS
            if self._rejection_count >= len(delays) and not self._jobs:
                raise SchedulerLostError(
                    f"No job is left, and {system} rejected {self._rejection_count + 1}"
                    f" submissions in a row: {reason}"
                ) from error
            if not self._rejection_count:
                _log.warning("A replacement job was rejected, and will be retried: %s", reason)
            delay = delays[min(self._rejection_count, len(delays) - 1)]
            self._next_submit_time = time.monotonic() + delay
            self._rejection_count += 1

    def _read_log(self, job_id: str) -> str:
        # SLURM and LSF end a log's stem with the id, PBS starts it so, and SGE appends `.o<id>`.
        pattern = re.compile(rf"-{job_id}\.(err|out)$|^{job_id}\.|\.[eo]{job_id}$")
        for path in sorted(self._log_directory.iterdir()):
            if pattern.search(path.name) and (text := path.read_text(errors="replace").strip()):
                lines = text.splitlines()[-_LOG_LINE_COUNT:]
                return "\n  ".join([f"Its log {path} ends with:", *lines])
        return (
            f"It wrote no log to {self._log_directory}. If the nodes cannot write there, set"
            " shared-temp-directory in jobqueue.yaml."
        )


def _build_query_command(options: JobOptions) -> list[str]:
    if options.system != "slurm":
        return ["bjobs"] if options.system == "lsf" else ["qstat", "-u", getpass.getuser()]
    # A job that a directive sends to another cluster is listed only there.
    directives = " ".join(["", *options.list_directives()])
    clusters = re.findall(r" (?:-M *|--clusters?[= ])(\S+)", directives)
    command = ["squeue", "--all", "--noheader", "--format=%i %r", f"--user={getpass.getuser()}"]
    return command + [f"--clusters={name}" for name in clusters[-1:]]


def _run_query(command: list[str]) -> str:
    import subprocess

    try:
        process = subprocess.run(
            command, capture_output=True, text=True, timeout=_COMMAND_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired as error:
        raise TimeoutError(error) from error
    if process.returncode and "No unfinished job" not in process.stderr:  # bjobs, for no job
        raise OSError(process.stderr.strip())
    return process.stdout


def describe_submission_error(error: Exception) -> str:
    """Return the batch system's own message from an error of dask-jobqueue."""
    message = str(error.__cause__ or error).rpartition("stderr:")[2].strip()
    return message or "the command failed without a message, or timed out"
