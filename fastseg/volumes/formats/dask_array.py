"""A Dask array as a volume, computed in batches of chunks on the thread that reads it."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
from dask.core import get_dependencies
from dask.local import get_sync

from fastseg.errors import ExecutionError, InputError
from fastseg.volumes.limits import check_dtype
from fastseg.volumes.model import ChunkedVolume, Layer, Segmentation, Triple
from fastseg.volumes.zarr.axes import AxisMap, infer_axes

_BATCH_BYTES = 1 << 25  # chunks of one batch share their dependencies
_MAX_NEIGHBOR_COUNT = 27  # a chunk with an overlap is needed by this many others
_MAX_SMALL_BYTES = 1 << 10


def open_dask(array: Any, name: str) -> Segmentation:
    if not hasattr(array, "chunks"):
        raise InputError(name, f"a Dask {type(array).__name__} is not a volume", "Pass an array")
    if any(map(math.isnan, array.shape)):
        raise InputError(name, "its shape is unknown", "Pass array.compute_chunk_sizes()")
    check_dtype(array.dtype, name)
    return Segmentation(name, (Layer(DaskVolume(array, name)),))


class _SharedGraph:
    """A task graph that keeps the results on which many chunks depend, such as a mean."""

    def __init__(self, array: Any) -> None:
        self._tasks = dict(array.__dask_graph__())
        self._dependencies = {key: get_dependencies(self._tasks, key) for key in self._tasks}
        self._dependent_counts = Counter(
            key for keys in self._dependencies.values() for key in keys
        )
        self._results: dict[Hashable, Any] = {}

    def compute_keys(self, keys: list[Any]) -> list[Any]:
        tasks, pending = {}, list(keys)
        while pending:
            if (key := pending.pop()) in self._results:
                tasks[key] = (partial(self._results.get, key),)
            elif key not in tasks:
                tasks[key] = self._tasks[key]
                pending += self._dependencies[key]
        callback = None, None, None, self._keep_shared_result, None
        return list(get_sync(tasks, keys, callbacks=[callback]))

    def _keep_shared_result(self, key: Any, result: Any, *_: Any) -> None:
        count = self._dependent_counts[key]
        is_small = getattr(result, "nbytes", math.inf) <= _MAX_SMALL_BYTES
        if count > _MAX_NEIGHBOR_COUNT or (count > 1 and is_small):
            self._results[key] = result


class DaskVolume(ChunkedVolume):
    """A Dask array. Its pickle contains the graph, including any in-memory source data."""

    fill = 0

    def __init__(self, array: Any, name: str) -> None:
        self.name = name
        self.dtype = array.dtype
        self._array = array.rechunk(array.chunksize)  # irregular chunks become regular
        self._axes = AxisMap(range(array.ndim), *infer_axes(array.shape, name), array.chunksize)
        self.grid = self._axes.make_grid(array.shape)
        self.channels = self._axes.count_channels(array.shape)
        self.chunk_shape = self._axes.select_spatial(array.chunksize)

    @cached_property
    def _graph(self) -> _SharedGraph:
        return _SharedGraph(self._array)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_graph"}

    def list_stored_chunks(self, channel: int = 0) -> np.ndarray:
        return (
            np.indices(self._axes.select_spatial(self._array.numblocks), np.int64).reshape(3, -1).T
        )

    def read(self, indices: np.ndarray, channel: int = 0) -> Iterator[tuple[Triple, np.ndarray]]:
        chunk_bytes = math.prod(self._array.chunksize) * self.dtype.itemsize
        batch_size, channel_index = (
            max(_BATCH_BYTES // chunk_bytes, 1),
            self._axes.make_channel_index(channel),
        )
        for start in range(0, len(indices), batch_size):
            batch = indices[start : start + batch_size]
            chunks = self._compute_chunks(self._axes.to_array_indices(batch, channel))
            for index, chunk in zip(batch.tolist(), chunks, strict=True):
                yield tuple(index), np.ascontiguousarray(chunk[channel_index], self.dtype)

    def _compute_chunks(self, indices: list[list[int]]) -> Iterator[np.ndarray]:
        keys = [(self._array.name, *index) for index in indices]
        try:
            chunks = self._graph.compute_keys(keys)
        except (MemoryError, OSError) as error:
            raise ExecutionError(
                f"{self.name}: computing its chunks failed ({error!r})."
            ) from error
        except Exception as error:  # the graph is the user's code
            cause = f"computing its chunks failed ({type(error).__name__}: {error})"
            raise InputError(self.name, cause, "Check that array.compute() works") from error
        return map(self._check_chunk, map(np.asarray, chunks), map(tuple, indices))

    def _check_chunk(self, chunk: np.ndarray, index: tuple[int, ...]) -> np.ndarray:
        shape = tuple(
            sizes[chunk_index] for sizes, chunk_index in zip(self._array.chunks, index, strict=True)
        )
        if chunk.shape != shape or not np.can_cast(chunk.dtype, self.dtype):
            raise InputError(
                self.name,
                f"its chunk {index} is {chunk.dtype} {chunk.shape}, "
                f"but the array declares {self.dtype} {shape}",
                "Give map_blocks the right dtype and chunks",
            )
        return chunk
