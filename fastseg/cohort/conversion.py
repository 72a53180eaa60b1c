"""Convert a volume or a cohort to OME-Zarr, with one job per store."""

import logging
import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fastseg.cohort.conversion_jobs import ConversionJob, plan_jobs, validate_destination
from fastseg.cohort.execution.loop import map_cases
from fastseg.cohort.execution.tasks import check_worker_formats
from fastseg.cohort.images import describe_missing_scan, find_case_images
from fastseg.cohort.store_conversion import ConversionWarning, LabelTable, Outcome, convert_volume
from fastseg.errors import FastsegError, InputError
from fastseg.parallel.resources import Resources, get_memory_limit
from fastseg.parallel.schedulers import Scheduler, ThreadScheduler
from fastseg.parallel.selection import select_scheduler
from fastseg.parallel.shared_paths import require_shared_directory
from fastseg.redaction import sanitize_message
from fastseg.settings.boundary import public_function
from fastseg.settings.builder import make_settings
from fastseg.settings.label_files import declares_regions
from fastseg.settings.labels import parse_labels
from fastseg.storage.tables import Problem
from fastseg.volumes.model import Source, add_images
from fastseg.volumes.opening import FORMATS
from fastseg.volumes.zarr.blocks import BLOCK_BYTES

_WORKER_MEMORY = 2 * BLOCK_BYTES

_log = logging.getLogger("fastseg")


class Conversion(NamedTuple):
    written: list[Path]  # new stores, and those that were replaced
    kept: list[Path]  # stores that an earlier call made from the same source and options
    problems: list[Problem]


@public_function
def convert(
    source: Source,
    destination: str | os.PathLike[str],
    *,
    spacing: Any = None,
    labels: Any = None,
    level: int = 0,
    images: Source | None = None,
    rt_utils_contours: bool = False,
    progress: Callable[[int, int], None] | None = None,
    workers: int | None = None,
    memory: int | str | None = None,
    client: Any = None,
) -> Conversion:
    """Convert a volume to an OME-Zarr store, or a cohort to a directory of stores.

    Repeating a call resumes it, and replaces the stores whose source has changed since. Nothing
    else is overwritten.

    Parameters
    ----------
    source : path or array-like
        Any input that `score` accepts, or a directory or template of cases.
    destination : path
        The store, or for a cohort the directory that receives one store per case.
    spacing : float or sequence of float, optional
        The voxel size in mm, in the order of the source's axes. It replaces the source's.
    labels : optional
        The names, regions and ignore label to store, in any form that `score` accepts.
    level : int, default 0
        The resolution level to read from a multiscale source.
    images : path or image, optional
        The scan, or a directory or template of scans, whose grid structure sets and cropped
        files take.
    rt_utils_contours : bool, default False
        Include the pixels that a structure set's contours run through, as rt-utils means them.
    progress : callable, optional
        Called with the completed and total case counts. It replaces the progress bar.
    workers : int, optional
        The number of cores to use without a client. By default, all available cores.
    memory : int or str, optional
        Bytes, or a size such as "2GB". One local case is converted at a time for each 256 MiB.
    client : distributed.Client, optional
        A Dask client whose workers can read `source` and write `destination`.

    Returns
    -------
    Conversion
        The stores `written` by this call, those `kept` from an earlier one, and the `problems`
        of the cases that were not converted.

    Raises
    ------
    InputError
        If `source` is a single volume that cannot be converted.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> import fastseg
    >>> volume = np.ones((4, 4, 4), np.uint8)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     result = fastseg.convert(volume, f"{directory}/a.ome.zarr", spacing=(3, 1, 1))
    ...     print(result.written[0].name, fastseg.dice(volume, result.written[0]))
    a.ome.zarr 1.0
    """
    scheduler = select_scheduler(workers, memory, client)
    return convert_with_scheduler(
        scheduler, source, destination, spacing, labels, level, images, rt_utils_contours, progress
    )


def convert_with_scheduler(
    scheduler: Scheduler,
    source: Source,
    destination: str | os.PathLike[str],
    spacing: Any,
    labels: Any,
    level: int,
    images: Source | None,
    rt_utils_contours: bool,
    progress: Callable[[int, int], None] | None = None,
) -> Conversion:
    spacing_mm = make_settings(spacing=spacing, level=level).spacing
    parsed, ignore = parse_labels(labels)
    listed = [label for label in parsed or () if label.ids]
    names = {label.ids[0]: label.name for label in listed if label.name and len(label.ids) == 1}
    has_region_channels = declares_regions(labels)
    has_regions = has_region_channels or any(isinstance(label.key, str) for label in listed)
    regions = {str(label.key): label.ids for label in listed} if has_regions else {}
    table = LabelTable(names, regions, ignore, has_region_channels)
    jobs, problems, single = plan_jobs(source, validate_destination(destination))
    if isinstance(images, str | os.PathLike):
        scans = find_case_images(images, list(dict.fromkeys(job.id for job in jobs)))
        problems += [describe_missing_scan(x.id, images) for x in jobs if x.id not in scans]
        jobs = [job._replace(source=add_images(job.source, scans.get(job.id))) for job in jobs]
    elif single:
        jobs = [job._replace(source=add_images(job.source, images)) for job in jobs]
    elif images is not None:
        raise FastsegError(f"A cohort's --images must be a path, got {type(images).__name__}.")
    convert_case = partial(_convert_case, spacing_mm, table, level, rt_utils_contours)
    results = _run_jobs(convert_case, jobs, scheduler, progress)
    conversion = Conversion([], [], problems)
    for job, result in zip(jobs, results, strict=True):
        if isinstance(result, InputError):
            if single:
                raise result
            problems.append(Problem(job.method, job.id, *result.args))
        else:
            outcome, messages = result
            (conversion.kept if outcome == "kept" else conversion.written).append(job.store)
            if outcome == "replaced":
                _log.info(sanitize_message(f"Replaced {job.store}, whose source has changed."))
            for message in messages:
                warnings.warn(message, ConversionWarning, stacklevel=4)
    return conversion


def _run_jobs(
    convert_case: Callable[[ConversionJob, Resources], Any],
    jobs: list[ConversionJob],
    scheduler: Scheduler,
    progress: Callable[[int, int], None] | None,
) -> list[Any]:
    jobs = [job._replace(store=job.store.absolute()) for job in jobs]  # workers have their own cwd
    if isinstance(scheduler, ThreadScheduler):
        max_workers = (scheduler.memory or get_memory_limit() // 2) // _WORKER_MEMORY
        scheduler = ThreadScheduler(max(1, min(scheduler.workers, max_workers)))
    with ExitStack() as stack:
        if scheduler.is_remote and jobs:
            directory = next(filter(Path.is_dir, jobs[0].store.parents))
            convert_case = stack.enter_context(require_shared_directory(directory, convert_case))
        warm_up = partial(check_worker_formats, list(FORMATS))
        return map_cases(convert_case, jobs, scheduler, progress, warm_up)


def _convert_case(
    spacing: tuple[float, ...] | None,
    table: LabelTable,
    level: int,
    rt_utils_contours: bool,
    job: ConversionJob,
    _: Resources,
) -> tuple[Outcome, list[str]]:
    """Return warnings as values, because a remote worker's would not reach the caller."""
    messages: list[str] = []
    outcome = convert_volume(
        job.source,
        job.store,
        spacing=spacing,
        table=table,
        level=level,
        rt_utils_contours=rt_utils_contours,
        warn=messages.append,
    )
    return outcome, messages
