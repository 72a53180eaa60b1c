"""How much of each mask's skeleton lies inside the other mask.

No margin bounds thinning, so the blocks of a large pair return only bounding boxes. Tasks then read
the masks again, part by part, into packed volumes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from fastseg.measurements.box_reading import iterate_parts
from fastseg.measurements.boxes import BoundingBoxes
from fastseg.measurements.contract import (
    BlockData,
    CaseContext,
    MaskReader,
    MeasuredBlock,
    Measurement,
    list_labels,
)
from fastseg.measurements.memory_limit import check_memory, get_case_limit
from fastseg.measurements.restriction import restrict_to_each
from fastseg.measurements.skeletons import Bits, PackedVolume
from fastseg.measurements.spooled_skeletons import SpooledVolume
from fastseg.parallel.resources import Resources
from fastseg.parallel.threads import map_in_threads
from fastseg.rle.box import Box
from fastseg.rle.masks import LabelKey
from fastseg.rle.runs import MemoryBudgetError
from fastseg.volumes.model import Grid


class _Job(NamedTuple):
    """One mask to thin."""

    row: int
    side: int
    key: LabelKey
    volume: PackedVolume


@dataclass(frozen=True)
class Centerlines(Measurement[np.ndarray, np.ndarray]):
    """Per row and side, the fraction of its skeleton inside the other mask; 0 if one is empty."""

    def measure_block(self, block: BlockData) -> np.ndarray:
        boxes = BoundingBoxes().measure_block(block)
        if block.core != block.context.volume_box:
            return boxes
        jobs = _list_jobs(boxes, block.rows.labels, block.context.grid)
        if any(job.volume.required_bytes * block.thread_count > block.memory_bytes for job in jobs):
            raise MemoryBudgetError
        fractions = np.zeros((len(block.rows.labels), 2))

        def measure_job(job: _Job) -> None:
            sides = [job.volume.allocate_bits() for _ in block.masks]
            for bits, masks in zip(sides, block.masks, strict=True):
                job.volume.add_mask(bits, masks.get_mask(job.row), block.core)
            fractions[job.row, job.side] = _measure_fraction(job, sides)

        map_in_threads(measure_job, jobs, block.thread_count)
        return fractions

    def refine_partials(
        self, blocks: list[MeasuredBlock], reader: MaskReader, resources: Resources
    ) -> list[MeasuredBlock]:
        context, labels = reader.context, list_labels(blocks)
        if blocks[0].core == context.volume_box:
            return blocks
        jobs = _list_jobs(BoundingBoxes().merge_partials(blocks, len(labels)), labels, context.grid)
        shared: list[_Job] = []
        rounds: list[list[list[_Job]]] = []
        for job in jobs:
            if job.volume.required_bytes <= resources.memory:
                shared.append(job)
            else:  # it runs alone, with the memory of all workers
                rounds.append([[_fit_job(job, context, resources)]])
        fractions = np.zeros((len(labels), 2))
        for groups in filter(None, [list(_group_jobs(shared, resources)), *rounds]):
            boxes = [Box.enclose_boxes([job.volume.box for job in group]) for group in groups]
            tasks = list(zip(restrict_to_each(reader, boxes), groups, strict=True))
            keys = [("centerlines", [(job.key, job.side) for job in group]) for group in groups]
            results = resources.map_resumably(partial(_run_jobs, resources.memory), tasks, keys)
            for group, values in zip(groups, results, strict=True):
                fractions[[job.row for job in group], [job.side for job in group]] = values
        return [blocks[0]._replace(row_indices=np.arange(len(labels)), partial=fractions)]


def _list_jobs(boxes: np.ndarray, labels: list[LabelKey], grid: Grid) -> list[_Job]:
    """Return both sides of each row whose two masks have voxels."""
    jobs = []
    for row in np.flatnonzero(boxes.any(axis=2).all(axis=0)).tolist():
        for side, box in enumerate(map(Box.enclose_boxes, boxes[:, row])):
            jobs.append(_Job(row, side, labels[row], PackedVolume(box, grid)))
    return jobs


def _fit_job(job: _Job, context: CaseContext, resources: Resources) -> _Job:
    limit_bytes = get_case_limit(resources)
    if job.volume.required_bytes > limit_bytes and not job.volume.is_planar:
        job = job._replace(volume=SpooledVolume(job.volume.box, context.grid, limit_bytes // 2))
    check_memory(job.volume.required_bytes, "the centerlines of one label", context, resources)
    return job


def _group_jobs(jobs: list[_Job], resources: Resources) -> Iterator[list[_Job]]:
    """Yield jobs that share one pass over their voxels, so that every worker gets some."""
    total_bytes = sum(job.volume.required_bytes for job in jobs)
    max_bytes, start, group_bytes = min(resources.memory, total_bytes / resources.workers), 0, 0
    for index, job in enumerate(jobs):
        if group_bytes and group_bytes + job.volume.required_bytes > max_bytes:
            yield jobs[start:index]
            start, group_bytes = index, 0
        group_bytes += job.volume.required_bytes
    if jobs:
        yield jobs[start:]


def _run_jobs(memory_bytes: int, task: tuple[MaskReader, list[_Job]]) -> list[float]:
    reader, jobs = task
    if not isinstance(volume := jobs[0].volume, SpooledVolume):
        return list(map(_measure_fraction, jobs, _read_bits(reader, jobs, memory_bytes)))
    sides = [volume.allocate_bits() for _ in range(2)]
    for slab in volume.iterate_slabs():
        job = jobs[0]._replace(volume=slab)
        (slab_sides,) = _read_bits(reader.restrict_to(slab.box), [job], memory_bytes)
        for bits in sides:
            volume.add_slab(bits, slab, slab_sides.pop(0))
    return [_measure_fraction(jobs[0], sides)]


def _read_bits(reader: MaskReader, jobs: list[_Job], memory_bytes: int) -> list[list[Bits]]:
    """Return both sides' masks within each job's volume."""
    bits_by_job = [[job.volume.allocate_bits() for _ in range(2)] for job in jobs]
    corners = np.array([job.volume.box for job in jobs])
    for box, sides in iterate_parts(reader, Box.enclose_boxes(corners), memory_bytes / 2):
        is_reached = ((corners[:, 0] < box.high) & (corners[:, 1] > box.low)).all(axis=1)
        for index in np.flatnonzero(is_reached).tolist():
            for bits, masks in zip(bits_by_job[index], sides, strict=True):
                jobs[index].volume.add_mask(bits, masks.get_mask(jobs[index].key), box)
    return bits_by_job


def _measure_fraction(job: _Job, sides: list[Bits]) -> float:
    skeleton = job.volume.compute_skeleton(sides[job.side])
    inside_count = job.volume.count_shared_voxels(skeleton, sides[1 - job.side])
    return inside_count / job.volume.count_shared_voxels(skeleton, skeleton)
