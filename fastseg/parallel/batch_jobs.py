"""A Dask cluster of a batch system's jobs, on dask-jobqueue, with mutual TLS."""

from __future__ import annotations

import logging
import os
import shlex
import shutil
import signal
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastseg.errors import FastsegError
from fastseg.parallel.job_options import JobOptions

if TYPE_CHECKING:
    from fastseg.parallel.distributed import Connection

SYSTEMS = {"slurm": "SLURMCluster", "pbs": "PBSCluster", "lsf": "LSFCluster", "sge": "SGECluster"}

_log = logging.getLogger("fastseg")


class BatchJobs(JobOptions):
    """Job options that can be submitted."""

    @contextmanager
    def submit(self) -> Iterator[Connection]:
        """Keep the jobs queued or running for as long as the connection is open."""
        import dask.config
        from distributed import Client

        from fastseg.parallel.distributed import Connection
        from fastseg.parallel.job_supervisor import JobSupervisor, describe_submission_error

        cluster_class = self._import_cluster_class()
        self.build_options(Path())  # refuses a wrong option before anything is created
        directory = self._create_private_directory()
        with ExitStack() as stack:
            stack.callback(_remove_if_empty, directory)
            key_directory = stack.enter_context(tempfile.TemporaryDirectory(dir=directory))
            options, security = self.build_options(directory), _create_security(Path(key_directory))
            # Each new job reads the configuration again, so the overrides last for the whole run.
            overrides = self.build_config_overrides()
            overrides["distributed.scheduler.http.routes"] = []
            stack.enter_context(dask.config.set(overrides))
            try:
                cluster = stack.enter_context(cluster_class(security=security, **options))
                supervisor = JobSupervisor(cluster, self, directory)
                stack.callback(cluster.sync, supervisor.stop)
                cluster.sync(supervisor.start)
            except (RuntimeError, ValueError, TimeoutError) as error:
                reason = describe_submission_error(error)
                raise FastsegError(
                    f"The {self.system} jobs could not be submitted: {reason}"
                ) from error
            _log.info(
                "Submitted %d %s jobs. Their logs are in %s.", self.jobs, self.system, directory
            )
            client = stack.enter_context(Client(cluster))
            yield Connection(client, lambda: supervisor.error, self.get_lifetime_seconds())

    def _import_cluster_class(self) -> Any:
        sigint_handler = signal.getsignal(signal.SIGINT)
        try:
            import cryptography  # noqa: F401
            import dask_jobqueue
        except ImportError as error:
            raise FastsegError(
                f'--cluster needs {error.name}. Install fastseg\'s extra: pip install ".[cluster]"'
            ) from error
        # Importing dask-jobqueue makes Ctrl-C exit with status 0, as if the run had succeeded.
        signal.signal(signal.SIGINT, sigint_handler)
        cluster_class = getattr(dask_jobqueue, SYSTEMS[self.system])
        if not shutil.which(cluster_class.job_cls.submit_command):
            raise FastsegError(
                f"--cluster {self.system} needs {cluster_class.job_cls.submit_command}, which is"
                " not on the PATH. Run fastseg on a node of the cluster that can submit jobs."
            )
        return cluster_class

    def _create_private_directory(self) -> Path:
        """Create a directory that the nodes share, and that only this user can read."""
        from platformdirs import user_cache_dir

        shared = self.get_config("shared-temp-directory") or user_cache_dir("fastseg")
        parent = Path(os.path.expandvars(shared)).expanduser().absolute()
        if shlex.quote(str(parent)) != str(parent):
            raise FastsegError(
                f"Job scripts cannot quote the directory {parent}."
                " In Dask's jobqueue.yaml, set"
                " shared-temp-directory to a path without spaces or special characters."
            )
        parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="jobs-", dir=parent))


def _create_security(key_directory: Path) -> Any:
    """Return a TLS configuration whose new key and certificate are files in `key_directory`."""
    from distributed import Security

    temporary = Security.temporary().get_tls_config_for_role("worker")
    for name in ("cert", "key"):
        (key_directory / name).touch(0o600)
        (key_directory / name).write_text(temporary[name])
    paths = {
        f"tls_{role}_{name}": str(key_directory / name)
        for role in ("client", "scheduler", "worker")
        for name in ("cert", "key")
    }
    return Security(require_encryption=True, tls_ca_file=str(key_directory / "cert"), **paths)


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
