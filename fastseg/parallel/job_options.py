"""Merges the command's job options with Dask's jobqueue.yaml. An option overrides the file."""

import os
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastseg.errors import FastsegError
from fastseg.parallel.resources import parse_memory

# Dask has no switch for its HTTP servers, so they get no pages and stay on loopback.
_LOOPBACK = "127.0.0.1:0"
# Dask tells glibc to hand back every freed array, whose pages the next case then faults in again.
# These are the values that glibc reaches by itself.
_MALLOC = f"MALLOC_MMAP_THRESHOLD_={32 << 20} MALLOC_TRIM_THRESHOLD_={64 << 20}"
# Keys of jobqueue.yaml that dask-jobqueue prefers to `cores` and `memory` in a job's header.
_CORE_KEYS = {"slurm": "job-cpu", "lsf": "ncpus"}
_MEMORY_KEYS = {"slurm": "job-mem", "lsf": "mem"}
_DEPRECATED_KEYS = {
    "job-script-prologue": "env-extra",
    "job-extra-directives": "job-extra",
    "worker-extra-args": "extra",
}


@dataclass(frozen=True)
class JobOptions:
    """What to ask the batch system for. Dask's jobqueue.yaml fills in what is None."""

    system: str
    jobs: int = 1
    cores: int | None = None
    memory: str | None = None
    walltime: str | None = None
    queue: str | None = None
    account: str | None = None
    interface: str | None = None
    directives: tuple[str, ...] = ()
    prologue: tuple[str, ...] = ()

    def build_options(self, directory: Path) -> dict[str, Any]:
        """Return the arguments of dask-jobqueue's cluster class, except `security`."""
        cores = self.cores or self.get_config("cores") or self._get_header_cores() or 2
        memory = self.memory or self.get_config("memory") or self._get_header_memory()
        hours, minutes = divmod(self._get_walltime_minutes(), 60)
        lifetime = self.get_lifetime_seconds()
        return {
            "name": "fastseg",
            "job_name": "fastseg",
            "cores": cores,
            "processes": 1,  # a job is matched to its worker by name
            "memory": f"{parse_memory(memory or f'{2 * cores}GiB')}B",
            "walltime": f"{hours:02}:{minutes:02}" + ("" if self.system == "lsf" else ":00"),
            "queue": self.queue,
            "account" if self.system in ("slurm", "pbs") else "project": self.account,
            "interface": self.interface,
            "python": self._get_python_command(),
            "job_extra_directives": self.list_directives(),
            "job_script_prologue": [
                f"export {_MALLOC}",
                *self._get_config_list("job-script-prologue"),
                *self.prologue,
                "export DASK_DISTRIBUTED__WORKER__HTTP__ROUTES='[]'",
            ],
            "worker_extra_args": [
                *self._get_config_list("worker-extra-args"),
                *("--no-dashboard", "--dashboard-address", _LOOPBACK),
                # A worker that retires by itself hands its tasks on, and none is blamed.
                *("--lifetime", f"{lifetime}s", "--lifetime-stagger", f"{lifetime // 30}s"),
            ],
            "protocol": "tls://",
            "log_directory": str(directory),
            "scheduler_options": {
                **self.get_config("scheduler-options", {}),
                "dashboard": False,
                "dashboard_address": _LOOPBACK,
            },
        }

    def build_config_overrides(self) -> dict[str, Any]:
        """Return Dask settings that unset the keys which `build_options` replaces."""
        overrides: dict[str | None, Any] = dict.fromkeys(_DEPRECATED_KEYS.values())
        if self.cores:
            overrides[_CORE_KEYS.get(self.system)] = None
        if self.memory:
            overrides[_MEMORY_KEYS.get(self.system)] = None
        if self.system == "pbs" and (spec := self.get_config("resource-spec")):
            if self.cores:
                spec = re.sub(r"\b(ncpus|ppn)=\d+", rf"\1={self.cores}", spec)
            if self.memory:
                spec = re.sub(r"\bmem=\w+", f"mem={-(-parse_memory(self.memory) >> 20)}mb", spec)
            overrides["resource-spec"] = spec
        return {f"jobqueue.{self.system}.{key}": value for key, value in overrides.items() if key}

    def list_directives(self) -> list[str]:
        return [*self._get_config_list("job-extra-directives"), *self.directives]

    def get_lifetime_seconds(self) -> int:
        """Return the age at which a worker retires: 90% of the walltime."""
        return self._get_walltime_minutes() * 54

    def get_config(self, key: str | None, default: Any = None) -> Any:
        import dask.config

        return dask.config.get(f"jobqueue.{self.system}.{key}", None) or default

    def _get_config_list(self, key: str) -> list[str]:
        values = self.get_config(key) or self.get_config(_DEPRECATED_KEYS[key], [])
        return [values] if isinstance(values, str) else list(values)

    def _get_header_cores(self) -> int:
        return int(self.get_config(_CORE_KEYS.get(self.system), 0))

    def _get_header_memory(self) -> str | int | None:
        """Return the memory in the job's header, so that the worker's limit does not exceed it."""
        memory = self.get_config(_MEMORY_KEYS.get(self.system))
        if self.system != "slurm":
            return memory  # LSF's key is in bytes
        match = re.fullmatch(r"([1-9]\d*)([KMGT]?)B?", str(memory).upper())
        return f"{match[1]}{match[2] or 'M'}iB" if match else None

    def _get_python_command(self) -> str:
        """jobqueue.yaml holds a shell command, such as `apptainer exec image.sif python`."""
        command = self.get_config("python") or sys.executable
        return shlex.quote(command) if os.path.isfile(command) else command

    def _get_walltime_minutes(self) -> int:
        if self.walltime:
            return _parse_walltime_option(self.walltime)
        return _parse_native_walltime(self.system, str(self.get_config("walltime", "00:30:00")))


def _parse_walltime_option(walltime: str) -> int:
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d)(?::([0-5]\d))?", walltime.strip())
    days, hours, minutes, _ = map(int, match.groups("0")) if match else (0, 0, 0, 0)
    if not (days or hours or minutes):
        raise FastsegError(
            f"--walltime must be at least one minute, as HH:MM, HH:MM:SS or D-HH:MM:SS,"
            f" got {walltime!r}."
        )
    return (days * 24 + hours) * 60 + minutes


def _parse_native_walltime(system: str, walltime: str) -> int:
    """Return the minutes of a time limit in the syntax of the batch system's submit command."""
    seconds = 0
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", walltime.strip()):
        fields = [int(field) for field in match[2].split(":")]
        units = [3600, 60, 1]
        if match[1] is None and len(fields) == 1:
            units = [60] if system in ("slurm", "lsf") else [1]
        elif match[1] is None and len(fields) == 2 and system in ("slurm", "pbs"):
            units = [60, 1]
        seconds = 86400 * int(match[1] or 0) + sum(map(int.__mul__, fields, units))
    if seconds < 60:
        raise FastsegError(
            f"The {system} walltime in jobqueue.yaml must be a finite limit of at least one"
            f" minute, such as '01:30:00' in quotes, got {walltime!r}. Correct it, or give"
            " --walltime."
        )
    return seconds // 60
