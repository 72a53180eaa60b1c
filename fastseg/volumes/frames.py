"""One time point of a 4D input, whose reader presents the time axis as channels."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from zlib_ng import zlib_ng

from fastseg.errors import InputError
from fastseg.volumes.derived import ChunkedChannel, DerivedVolume
from fastseg.volumes.locations import Frame
from fastseg.volumes.model import (
    ArrayVolume,
    ChunkedVolume,
    Segmentation,
    StreamVolume,
    Volume,
)

_MAX_CACHE_BYTES = 1 << 26
# A sequential file is decoded once per process instead of once per frame. Each entry holds the
# byte count and the compressed buffers of every frame.
_cache: OrderedDict[tuple[str, str], tuple[int, list[list[bytes]]]] = OrderedDict()
_cache_lock = threading.Lock()


class _StreamFrame(DerivedVolume, StreamVolume):
    def __init__(self, series: StreamVolume, frame: Frame, fingerprint: str) -> None:
        super().__init__(series, series.name)
        self.channels = 1
        self._series, self._index = series, frame.frame_index
        self._cache_key = str(frame.location), fingerprint

    def iterate_buffers(self) -> Iterator[np.ndarray]:
        with _cache_lock:
            entry = _cache.pop(self._cache_key, None)
            if entry:
                _cache[self._cache_key] = entry  # now the most recently used
        if entry is None:
            entry = _compress_frames(self._series)
            with _cache_lock:
                _cache[self._cache_key] = entry
                total_bytes = sum(byte_count for byte_count, _ in _cache.values())
                while len(_cache) > 2 and (total_bytes > _MAX_CACHE_BYTES or len(_cache) > 256):
                    total_bytes -= _cache.popitem(last=False)[1][0]
        for buffer in entry[1][self._index]:
            yield np.frombuffer(zlib_ng.decompress(buffer), self.dtype)


def count_frames(series: Segmentation) -> int:
    return series.layers[0].volume.channels


def select_frame(series: Segmentation, frame: Frame, fingerprint: str) -> Segmentation:
    """Return one frame of `series`. `fingerprint` must change whenever its files do."""
    if (frame_count := count_frames(series)) != frame.frame_count:
        raise InputError(
            series.name,
            f"its frame count is {frame_count}, but the reference's is {frame.frame_count}",
            "Save one label map for each frame of the reference",
        )
    layers = tuple(
        replace(layer, volume=_select_channel(layer.volume, frame, fingerprint))
        for layer in series.layers
    )
    return replace(series, layers=layers, is_frame=True)


def is_empty_frame(segmentation: Segmentation) -> bool:
    """Whether `segmentation` is a frame whose voxels are all 0."""
    return segmentation.is_frame and all(_is_zero(layer.volume) for layer in segmentation.layers)


def _select_channel(series: Volume, frame: Frame, fingerprint: str) -> Volume:
    index = frame.frame_index
    if series.channels == 1:
        return series
    if isinstance(series, ArrayVolume):
        volume = ArrayVolume(series.array[index : index + 1], series.grid, series.name)
        volume.scale = series.scale
        return volume
    if isinstance(series, ChunkedVolume):
        return ChunkedChannel(series, index, series.name)
    assert isinstance(series, StreamVolume)
    return _StreamFrame(series, frame, fingerprint)


def _compress_frames(series: StreamVolume) -> tuple[int, list[list[bytes]]]:
    frames: list[list[bytes]] = [[] for _ in range(series.channels)]
    for index, _, buffer in series.iterate_channel_buffers():
        frames[index].append(zlib_ng.compress(buffer.tobytes(), 1))
    return sum(len(part) for parts in frames for part in parts), frames


def _is_zero(volume: Volume) -> bool:
    slope, intercept = volume.scale

    def holds_label(values: np.ndarray) -> bool:
        extremes = np.array([values.min(), values.max()], float)
        return not np.abs(extremes * slope + intercept).max() <= volume.rounding

    if isinstance(volume, StreamVolume):
        return not any(map(holds_label, volume.iterate_buffers()))
    assert isinstance(volume, ChunkedVolume)
    stored = volume.list_stored_chunks()
    shape, chunk_shape = np.array(volume.grid.shape), np.array(volume.chunk_shape)
    if len(stored) < np.prod(-(-shape // chunk_shape)) and holds_label(np.array(volume.fill)):
        return False
    return not any(
        holds_label(chunk[tuple(map(slice, shape - chunk_shape * index))])
        for index, chunk in volume.read(stored)
    )
