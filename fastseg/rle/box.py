"""A half-open box of voxels, in storage order."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fastseg.volumes.model import Triple


def to_int_triple(values: Iterable[Any]) -> Triple:
    z, y, x = values
    return int(z), int(y), int(x)


class Box(NamedTuple):
    low: Triple
    high: Triple

    @classmethod
    def from_shape(cls, shape: Triple) -> "Box":
        return cls((0, 0, 0), shape)

    @classmethod
    def enclose_boxes(cls, boxes: Any) -> "Box":
        """Return the smallest box that contains `boxes`, each a low corner and a high corner."""
        corners = np.reshape(boxes, (-1, 2, 3))
        low, high = corners[:, 0].min(axis=0), corners[:, 1].max(axis=0)
        return cls(to_int_triple(low), to_int_triple(high))

    @property
    def shape(self) -> Triple:
        low, high = self
        return high[0] - low[0], high[1] - low[1], high[2] - low[2]

    @property
    def voxel_count(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.low, self.high))

    def get_offset_in(self, other: "Box") -> Triple:
        low, origin = self.low, other.low
        return low[0] - origin[0], low[1] - origin[1], low[2] - origin[2]

    def get_slices_in(self, other: "Box") -> tuple[slice, ...]:
        """Return this box as slices of an array that covers `other`."""
        spans = zip(self.get_offset_in(other), self.shape, strict=True)
        return tuple(slice(start, start + size) for start, size in spans)

    def add_margin(self, margin: Triple) -> "Box":
        return Box(
            to_int_triple(low - size for low, size in zip(self.low, margin, strict=True)),
            to_int_triple(high + size for high, size in zip(self.high, margin, strict=True)),
        )

    def intersect(self, other: "Box") -> "Box":
        """Return the common part, which has no voxels if the boxes are disjoint."""
        (a, b), (c, d) = self, other
        z, y, x = max(a[0], c[0]), max(a[1], c[1]), max(a[2], c[2])
        high = max(z, min(b[0], d[0])), max(y, min(b[1], d[1])), max(x, min(b[2], d[2]))
        return Box((z, y, x), high)

    def split_at(self, axis: int, index: int) -> tuple["Box", "Box"]:
        end = to_int_triple(index if other == axis else self.high[other] for other in range(3))
        start = to_int_triple(index if other == axis else self.low[other] for other in range(3))
        return Box(self.low, end), Box(start, self.high)

    def bisect_longest_axis(self) -> tuple["Box", "Box"]:
        axis = int(np.argmax(self.shape))
        return self.split_at(axis, (self.low[axis] + self.high[axis]) // 2)
