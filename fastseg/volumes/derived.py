"""Volumes that present other volumes: a channel, a frame, a stack or a zip member."""

from collections.abc import Iterator

import numpy as np

from fastseg.volumes.model import ChunkedVolume, Triple, Volume

_HEADER_ATTRIBUTES = (
    *("grid", "dtype", "channels", "picture", "palette", "scale"),
    *("shape_advice", "frame_of_reference"),
)


class DerivedVolume(Volume):
    """A volume that starts with the header attributes of `source`."""

    def __init__(self, source: Volume, name: str) -> None:
        self.name = name
        for attribute in _HEADER_ATTRIBUTES:
            setattr(self, attribute, getattr(source, attribute))


class ChunkedChannel(DerivedVolume, ChunkedVolume):
    """One channel of `source`."""

    def __init__(self, source: ChunkedVolume, channel: int, name: str) -> None:
        super().__init__(source, name)
        self.channels, self.chunk_shape, self.fill = 1, source.chunk_shape, source.fill
        self._source, self._channel = source, channel

    def allow_missing_value(self, id: int) -> None:
        self._source.allow_missing_value(id)

    def list_stored_chunks(self, channel: int = 0) -> np.ndarray:
        return self._source.list_stored_chunks(self._channel)

    def read(self, indices: np.ndarray, channel: int = 0) -> Iterator[tuple[Triple, np.ndarray]]:
        return self._source.read(indices, self._channel)
