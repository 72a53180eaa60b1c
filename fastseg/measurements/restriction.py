"""Restricts a pair to each task's box, without scanning all of its stored chunks for each."""

from collections.abc import Iterator, Sequence
from typing import Protocol, Self, TypeVar

import numpy as np

from fastseg.rle.box import Box


class _Restrictable(Protocol):
    def restrict_to(self, box: Box) -> Self: ...


Reader = TypeVar("Reader", bound=_Restrictable)
_BRANCH_COUNT = 4


def restrict_to_each(reader: Reader, boxes: Sequence[Box]) -> Iterator[Reader]:
    """Yield `reader.restrict_to(box)` for each box, via the bounding boxes of consecutive ones.

    For boxes in the order of a recursive bisection, the time is O(chunks * log(boxes)).
    """
    if len(boxes) <= _BRANCH_COUNT:
        yield from map(reader.restrict_to, boxes)
        return
    step = -(-len(boxes) // _BRANCH_COUNT)
    for start in range(0, len(boxes), step):
        group = boxes[start : start + step]
        yield from restrict_to_each(reader.restrict_to(Box.enclose_boxes(np.array(group))), group)
