from dataclasses import dataclass

from fastseg.measurements.restriction import restrict_to_each
from fastseg.rle.box import Box


@dataclass
class CountingReader:
    positions: list
    scanned_counts: list

    def restrict_to(self, box):
        self.scanned_counts.append(len(self.positions))
        inside = [z for z in self.positions if box.low[0] <= z < box.high[0]]
        return CountingReader(inside, self.scanned_counts)


def test_result_equals_direct_restriction_with_far_fewer_scans():
    boxes = [Box((4 * index - 1, 0, 0), (4 * index + 5, 1, 1)) for index in range(501)]
    reader = CountingReader(list(range(2000)), [])
    actual = [each.positions for each in restrict_to_each(reader, boxes)]
    assert sum(reader.scanned_counts) < 25 * 2000
    assert actual == [reader.restrict_to(box).positions for box in boxes]
