"""From a volume's voxels to runs, the only step that visits every voxel."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from threading import Lock
from typing import NamedTuple

import numpy as np

from fastseg import kernels
from fastseg.errors import InputError
from fastseg.kernels.columns import CHANGE_COLUMNS, CHANGE_VOXEL, LABEL
from fastseg.parallel.threads import map_in_threads
from fastseg.rle.box import Box, to_int_triple
from fastseg.rle.runs import (
    BYTES_PER_RUN,
    RunAccumulator,
    count_voxels,
    fill_box,
    flip_runs,
    invert_runs,
)
from fastseg.volumes.model import (
    ArrayVolume,
    ChunkedVolume,
    StreamVolume,
    Triple,
    Volume,
    iterate_flat_buffers,
)
from fastseg.volumes.run_volume import RunVolume

_BATCH_SIZE = 1 << 16  # changes that are collected before they become runs
_MIN_SCAN_VALUES = 256  # distinct values; fewer are not taken for a scan's intensities
_MAX_SLAB_BYTES = 1 << 27
_MIN_BYTES_PER_THREAD = 1 << 23  # of an array; for less, dispatch costs more than it saves
_MAX_BYTES_PER_CHANGE = 512  # denser chunks cost more to join as runs than to copy as voxels


class VoxelRegion(NamedTuple):
    """Voxels that were read together, and their box on the volume's grid."""

    box: Box
    buffers: Iterable[np.ndarray]


def are_ids(values: np.ndarray, tolerance: float) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        is_integer = np.abs(values - np.rint(values)) <= tolerance
        return is_integer & (np.abs(values) < np.float64(2**62))


def scan_buffers(
    buffers: Iterable[np.ndarray], volume: Volume | None = None, first_voxel: int = 0
) -> Iterator[np.ndarray]:
    """Yield the runs of consecutive buffers in batches. Without `volume`, the values are ids."""
    changes = np.empty((_BATCH_SIZE, CHANGE_COLUMNS), np.int64)
    change_count, voxel_count = 0, first_voxel
    for buffer in buffers:
        data, dtype, offset = buffer.view(np.uint8), buffer.dtype, 0
        while offset < len(data):
            if change_count + kernels.scan.STRIDE > _BATCH_SIZE:
                # The last run may continue, so it opens the next batch.
                last = changes[change_count - 1]
                yield _build_runs(changes[: change_count - 1], dtype, last[CHANGE_VOXEL], volume)
                changes[0], change_count = last, 1
            offset, change_count = kernels.scan.find_changes(
                data, dtype.itemsize, offset, voxel_count, changes, change_count
            )
        voxel_count += len(buffer)
    if change_count:
        yield _build_runs(changes[:change_count], dtype, voxel_count, volume)


def get_chunk_box(volume: ChunkedVolume, index: Iterable[int]) -> Box:
    (z, y, x), (depth, height, width) = to_int_triple(index), volume.chunk_shape
    low = z * depth, y * height, x * width
    return Box(low, (low[0] + depth, low[1] + height, low[2] + width))


def read_stored_runs(
    volume: Volume,
    box: Box,
    stored_chunks: np.ndarray | None,
    run_budget: float,
    thread_count: int = 1,
) -> np.ndarray:
    """Return the runs of non-zero ids within `box`, on its own grid."""
    if volume.channels > 1:
        cause = f"it has {volume.channels} channels, where one volume of labels was expected"
        raise InputError(volume.name, cause, "Take the argmax over its channels first")
    if isinstance(volume, ArrayVolume):
        return _read_array_runs(volume, box, run_budget, thread_count)
    runs, covered = RunAccumulator(box, run_budget), RunAccumulator(box, run_budget)
    if isinstance(volume, RunVolume):
        runs.add_runs(volume.runs, Box.from_shape(volume.grid.shape))
        return runs.collect_runs()
    # Where unstored chunks are not background, it matters which chunks were read.
    is_filled = (
        isinstance(volume, ChunkedVolume) and volume.fill * volume.scale[0] + volume.scale[1]
    )
    for region in _read_regions(volume, box, stored_chunks, run_budget * BYTES_PER_RUN / 2):
        for batch in scan_buffers(region.buffers, volume):
            runs.add_runs(batch, region.box)
        if is_filled:
            covered.add_runs(fill_box(region.box, region.box), region.box)
    if is_filled and len(gaps := invert_runs(covered.collect_runs(), box)):
        assert isinstance(volume, ChunkedVolume)
        gaps[:, LABEL] = _convert_to_ids(np.array([volume.fill]), volume)
        runs.add_runs(gaps[gaps[:, LABEL] != 0], box)
    return runs.collect_runs()


def _read_array_runs(
    volume: ArrayVolume, box: Box, run_budget: float, thread_count: int
) -> np.ndarray:
    """Scan in memory order, with one range of planes per thread."""
    array, runs, lock = volume.array[0][box.slices], RunAccumulator(box, run_budget), Lock()
    flips = [stride < 0 for stride in array.strides]
    if any(flips):
        array = np.flip(array, tuple(itertools.compress(range(3), flips)))
    part_count = max(min(thread_count, array.nbytes // _MIN_BYTES_PER_THREAD), 1)

    def scan_part(part: int) -> None:
        start, stop = (len(array) * index // part_count for index in (part, part + 1))
        buffers = iterate_flat_buffers(array[start:stop])
        for batch in scan_buffers(buffers, volume, start * math.prod(box.shape[1:])):
            with lock:
                runs.add_runs(batch, box)

    map_in_threads(scan_part, range(part_count), part_count)
    return flip_runs(runs.collect_runs(), box.shape, flips)


def read_ids(volume: Volume) -> set[int]:
    """Return the distinct non-zero ids that a volume stores."""
    ids: set[int] = set()
    stored_chunks = volume.list_stored_chunks() if isinstance(volume, ChunkedVolume) else None
    for region in _read_regions(volume, Box.from_shape(volume.grid.shape), stored_chunks):
        for runs in scan_buffers(region.buffers, volume):
            ids.update(np.unique(runs[:, LABEL]).tolist())
    return ids


def _read_regions(
    volume: Volume, box: Box, stored_chunks: np.ndarray | None, max_slab_bytes: float = 0
) -> Iterator[VoxelRegion]:
    """Yield regions that cover at least the stored part of `box`. A stream is one region."""
    if isinstance(volume, ChunkedVolume):
        assert stored_chunks is not None
        yield from _read_chunk_regions(volume, box, stored_chunks, max_slab_bytes)
    else:
        assert isinstance(volume, StreamVolume)
        yield VoxelRegion(Box.from_shape(volume.grid.shape), volume.iterate_buffers())


def _read_chunk_regions(
    volume: ChunkedVolume, box: Box, stored_chunks: np.ndarray, max_slab_bytes: float
) -> Iterator[VoxelRegion]:
    """Yield each chunk, or one slab for a layer of chunks with dense content."""
    by_layer = stored_chunks[stored_chunks[:, 0].argsort(kind="stable")]
    stored_counts = Counter(by_layer[:, 0].tolist())
    # Dropping planes is free, but cropping rows would copy.
    planes = Box((box.low[0], 0, 0), (box.high[0], *volume.grid.shape[1:]))
    (depth, height, width), chunks = volume.chunk_shape, volume.read(by_layer)
    for layer, group in itertools.groupby(chunks, lambda item: item[0][0]):
        slab = Box((layer * depth, 0, 0), ((layer + 1) * depth, *box.high[1:])).intersect(box)
        index, chunk = next(group)
        # The chunk stays valid until the next one is requested.
        items = itertools.chain([(index, chunk)], group)  # noqa: B031
        if (
            slab.shape[2] > width
            and stored_counts.pop(layer, 0) * height * width >= math.prod(slab.shape[1:])
            and volume.fill == 0  # as is the slab wherever this group has no chunk
            and volume.scale[1] == 0
            and slab.voxel_count * chunk.itemsize <= min(max_slab_bytes, _MAX_SLAB_BYTES)
            and _is_dense(chunk[len(chunk) // 2])
        ):
            yield _assemble_slab(volume, slab, items)
            continue
        for index, chunk in items:
            chunk_box = get_chunk_box(volume, index)
            region = chunk_box.intersect(planes)
            yield VoxelRegion(region, iterate_flat_buffers(chunk[region.get_slices_in(chunk_box)]))


def _is_dense(plane: np.ndarray) -> bool:
    change_count = np.count_nonzero(plane[:, 1:] != plane[:, :-1])
    return bool(change_count * _MAX_BYTES_PER_CHANGE >= plane.nbytes)


def _assemble_slab(
    volume: ChunkedVolume, slab: Box, chunks: Iterable[tuple[Triple, np.ndarray]]
) -> VoxelRegion:
    values = np.zeros(slab.shape, volume.dtype)
    # For each axis and chunk index, the shared slices of the slab and of the chunk.
    planes, rows, columns = (
        {
            index: (
                slice(max(index * size - low, 0), (index + 1) * size - low),
                slice(max(low - index * size, 0), high - index * size),
            )
            for index in range(low // size, -(-high // size))
        }
        for low, high, size in zip(*slab, volume.chunk_shape, strict=True)
    )
    for (z, y, x), chunk in chunks:
        if z in planes and y in rows and x in columns:
            target, source = zip(planes[z], rows[y], columns[x], strict=True)
            values[target] = chunk[source]
    return VoxelRegion(slab, [values.reshape(-1)])


def _build_runs(
    changes: np.ndarray, dtype: np.dtype, end: int, volume: Volume | None
) -> np.ndarray:
    stored = changes.view(dtype)[:, 8 // dtype.itemsize]
    runs = kernels.scan.convert_changes_to_runs(changes, _convert_to_ids(stored, volume), end)
    if volume and dtype.itemsize > 1:
        _check_not_scan(runs, volume.name)
    return runs


def _convert_to_ids(stored: np.ndarray, volume: Volume | None) -> np.ndarray:
    if volume is None or (stored.dtype.kind != "f" and volume.scale == (1.0, 0.0)):
        return stored.astype(np.int64)
    with np.errstate(all="ignore"):
        values = stored.astype(np.float64) * volume.scale[0] + volume.scale[1]
    if (is_valid := are_ids(values, volume.rounding)).all():
        return np.rint(values).astype(np.int64)
    value = values[~is_valid][0]
    if not abs(value) < 2.0**62:
        remedy = "Save integer labels, with 0 for the background"
    elif values.min() >= 0 and values.max() <= 1 and not are_ids(values, 0.1).all():
        remedy = "If these are probabilities, give --threshold 0.5"
    else:
        remedy = (
            "If these are labels with rounding errors, round them, and resample labels by nearest"
            " neighbor only; for probabilities give --threshold 0.5, after a sigmoid for logits"
        )
    text = "NaN" if math.isnan(value) else f"{value:.6g}"
    raise InputError(volume.name, f"it holds {text}, which is not a label", remedy)


def _check_not_scan(runs: np.ndarray, name: str) -> None:
    """Refuse intensities: hundreds of recurring values that change at nearly every voxel.

    An untrained network's output does so too, but its ids are positive and have no order.
    """
    if len(runs) < 4096 or count_voxels(runs[::16]) > 1.5 * len(runs[::16]):
        return
    values = runs[:, LABEL]
    if np.ptp(values) < _MIN_SCAN_VALUES:
        return
    distinct = np.unique(values)
    is_smooth = np.median(np.abs(np.diff(values))) < 0.5 * np.median(np.abs(values - values[::-1]))
    if _MIN_SCAN_VALUES < len(distinct) < len(values) / 3 and (is_smooth or distinct[1] < 0):
        raise InputError(
            name,
            f"it holds intensities, from {distinct[0]} to {distinct[-1]}, and not labels",
            "Give the segmentation, and not the scan",
        )
