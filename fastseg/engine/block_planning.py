"""Divides a pair that is too large for one task into blocks, and those among tasks."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastseg.engine.pair import AlignedPair
from fastseg.engine.partial_results import get_margin
from fastseg.measurements.contract import ProbabilityMeasurement
from fastseg.parallel.resources import Resources
from fastseg.rle.box import Box
from fastseg.volumes.model import ChunkedVolume

# In stored voxels of both sides. Blocks do not grow with the volume, so memory stays constant.
MAX_UNSPLIT_VOXELS = 1 << 31
_MAX_TASK_VOXELS = 1 << 29
_MAX_BLOCK_VOXELS = 1 << 27
_MIN_BLOCK_LENGTH = 20
_MAX_REGULAR_BLOCK_VOXELS = 1 << 26  # so that touching cells fit the default memory budget
_MAX_REGULAR_TASK_BLOCKS = 16
_DISPATCHES_PER_BLOCK = 30  # tasks that Dask dispatches in a twentieth of a block's time
_VOXELS_PER_BYTE = 8  # of the memory budget, for a block whose chunks are mostly not stored


class Plan(NamedTuple):
    tasks: list[Any]  # each task's blocks: a list of `Box`, or an array (blocks, 2, 3)
    thread_count: int = 1  # of each task


def requires_blocks(pair: AlignedPair, resources: Resources) -> bool:
    """Whether the pair's size alone rules out one task. Its content may do so later."""
    volume_box, max_voxels = pair.context.volume_box, _VOXELS_PER_BYTE * resources.memory
    # With `map_tasks` the case has already failed as one task, and a large one would again.
    if resources.map_tasks and volume_box.voxel_count > _MAX_BLOCK_VOXELS:
        return True
    if volume_box.voxel_count <= min(max_voxels, MAX_UNSPLIT_VOXELS // 2):
        return False
    if not _is_chunked(pair):
        # A file is not worth decoding twice, which it would be if one task turned out too small.
        is_huge = volume_box.voxel_count > MAX_UNSPLIT_VOXELS // 2
        return is_huge and any(x.is_sequential and x.encoding.kind == "ids" for x in pair.layers)
    stored_count = _count_stored_voxels(volume_box, _list_stored_boxes(pair))
    return stored_count > MAX_UNSPLIT_VOXELS or volume_box.voxel_count > max_voxels


def plan_tasks(pair: AlignedPair, resources: Resources) -> Plan:
    """The blocks cover all stored chunks, and little else."""
    volumes = [layer.layer.volume for layer in pair.layers]
    if all(isinstance(volume, ChunkedVolume) and volume.is_huge_and_dense for volume in volumes):
        return _plan_regular_tasks(pair, resources)
    stored, volume_box = _list_stored_boxes(pair), pair.context.volume_box
    max_stored = _MAX_BLOCK_VOXELS if _is_chunked(pair) else _MAX_TASK_VOXELS
    blocks = list(
        _divide_box(pair, volume_box, stored, max_stored, _VOXELS_PER_BYTE * resources.memory)
    )
    if len(blocks) == 1 and max(blocks[0][0].shape) > 1:  # it has already failed as one task
        return Plan([[half] for half in bisect_block(pair, blocks[0][0])])
    share = _count_stored_voxels(volume_box, stored) // (8 * resources.workers)
    tasks: list[list[Box]] = [[]]
    task_voxels = 0
    for box, stored_count in blocks or [(Box.from_shape((1, 1, 1)), 0)]:
        if task_voxels and task_voxels + stored_count > min(share, _MAX_TASK_VOXELS):
            tasks.append([])
            task_voxels = 0
        tasks[-1].append(box)
        task_voxels += stored_count
    return Plan(tasks)


def _plan_regular_tasks(pair: AlignedPair, resources: Resources) -> Plan:
    """Divide the whole grid into equal blocks, and give every worker equally many tasks."""
    volume_box, volume = pair.context.volume_box, pair.reference[0].layer.volume
    assert isinstance(volume, ChunkedVolume)
    max_voxels = min(
        _MAX_REGULAR_BLOCK_VOXELS / len(pair.layers), _VOXELS_PER_BYTE * resources.memory
    )
    counts = np.ones(3, np.int64)
    while volume_box.voxel_count / counts.prod() > max(max_voxels, _MIN_BLOCK_LENGTH**3):
        counts[np.argmax(volume_box.shape / counts)] += 1
    spans, has_margin = [], any(get_margin(pair, volume_box.add_margin((1, 1, 1)))[1])
    for length, count, size in zip(volume_box.shape, counts, volume.chunk_shape, strict=True):
        edges = np.arange(1, count) * length // count
        if length // count >= 2 * size:
            edges = _align_to_chunks(edges, size, has_margin)
        spans.append(np.array([[0, *edges], [*edges, length]]))
    indices = np.indices(tuple(counts)).reshape(3, -1)
    blocks = np.stack(
        [span[:, index].T for span, index in zip(spans, indices, strict=True)], axis=2
    )
    # The largest first, so that threads finish together.
    blocks = blocks[np.argsort((blocks[:, 0] - blocks[:, 1]).prod(axis=1), kind="stable")]
    wave_count = math.ceil(len(blocks) / resources.workers / _MAX_REGULAR_TASK_BLOCKS)
    is_short = wave_count == 1 or len(blocks) * _DISPATCHES_PER_BLOCK <= resources.workers**2
    if is_short and resources.threads_per_worker > 1 and len(blocks) >= resources.workers:
        return _plan_single_wave(blocks, resources.workers, resources.threads_per_worker)
    task_count = min(wave_count * resources.workers, len(blocks))
    # A task's blocks lie far apart, which evens out the content.
    return Plan([blocks[start::task_count] for start in range(task_count)])


def _plan_single_wave(blocks: np.ndarray, core_count: int, thread_count: int) -> Plan:
    """Give each worker one task for all its threads, since no other task hides Dask's overhead.

    The blocks that do not divide evenly are halved until each thread has at most one of them. The
    largest go to the tasks that start first.
    """
    task_count, remainder_count = core_count // thread_count, len(blocks) % core_count
    even_count = len(blocks) - remainder_count
    halved_count = min(remainder_count, core_count - remainder_count)
    even, halved, whole = np.split(blocks, [even_count, even_count + halved_count])
    halves, rows = halved.repeat(2, axis=0), 2 * np.arange(halved_count)
    axes = (halved[:, 1] - halved[:, 0]).argmax(axis=1)
    halves[rows, 1, axes] = halves[rows + 1, 0, axes] = halves[rows, :, axes].sum(axis=1) // 2
    remainder = np.concatenate([whole, halves])
    tasks = [
        np.concatenate([even[task::task_count], remainder[task * thread_count :][:thread_count]])
        for task in range(task_count)
    ]
    return Plan(tasks, thread_count)


def _align_to_chunks(edges: Any, chunk_length: int, has_margin: bool) -> Any:
    # Blocks with margins share one layer of chunks if split within it, but two if between.
    return edges // chunk_length * chunk_length + (chunk_length // 2 if has_margin else 0)


def _divide_box(
    pair: AlignedPair, box: Box, stored: np.ndarray, max_stored: float, max_voxels: int
) -> Iterator[tuple[Box, int]]:
    # A surface's corners lie up to one voxel past the stored voxels.
    stored = stored[((stored[:, 0] < box.high) & (stored[:, 1] + 1 > box.low)).all(axis=1)]
    if not len(stored):
        return
    box = Box.enclose_boxes(np.add(stored, [[0], [1]])).intersect(box)
    stored_count = _count_stored_voxels(box, stored)
    if (stored_count <= max_stored and box.voxel_count <= max_voxels) or is_indivisible(pair, box):
        yield box, stored_count
        return
    for half in bisect_block(pair, box):
        yield from _divide_box(pair, half, stored, max_stored, max_voxels)


def bisect_block(pair: AlignedPair, box: Box) -> tuple[Box, Box]:
    axis = int(np.argmax(box.shape))
    middle = (box.low[axis] + box.high[axis]) // 2
    volume = pair.reference[0].layer.volume
    if isinstance(volume, ChunkedVolume) and box.shape[axis] >= 3 * volume.chunk_shape[axis]:
        has_margin = any(get_margin(pair, box.split_at(axis, middle)[0])[1])
        middle = _align_to_chunks(middle, volume.chunk_shape[axis], has_margin)
    return box.split_at(axis, middle)


def is_indivisible(pair: AlignedPair, core: Box) -> bool:
    """Whether its halves would be mostly margin, and so no smaller."""
    axis = int(np.argmax(core.shape))
    return core.shape[axis] <= max(_MIN_BLOCK_LENGTH, get_margin(pair, core)[1][axis])


def _is_chunked(pair: AlignedPair) -> bool:
    return any(isinstance(layer.layer.volume, ChunkedVolume) for layer in pair.layers)


def _list_stored_boxes(pair: AlignedPair) -> np.ndarray:
    boxes, context = [layer.list_stored_boxes() for layer in pair.layers], pair.context
    if (
        any(layer.has_unstored_foreground for layer in pair.layers)
        or any(isinstance(each, ProbabilityMeasurement) for each in pair.measurements)
        or context.reference_box != context.volume_box
    ):
        boxes.append(np.array([context.volume_box]))
    return np.concatenate(boxes)


def _count_stored_voxels(box: Box, stored: np.ndarray) -> int:
    sizes = np.minimum(stored[:, 1], box.high) - np.maximum(stored[:, 0], box.low)
    return int(sizes.clip(0).prod(axis=1).sum())
