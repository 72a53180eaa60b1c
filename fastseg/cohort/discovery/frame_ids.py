"""The case ids of the frames that `--split-frames` creates."""

import re
from collections import defaultdict
from collections.abc import Collection


def format_frame_id(case: str, index: int) -> str:
    return f"{case}_frame{index}"


def count_frames_by_series(case_ids: Collection[str]) -> dict[str, int]:
    """Return each series' frame count; nothing unless `case_ids` are the frames of whole series."""
    counts: dict[str, int] = defaultdict(int)
    for case in case_ids:
        counts[re.sub(r"_frame[0-9]+$", "", case)] += 1
    expected = {format_frame_id(case, i) for case, count in counts.items() for i in range(count)}
    return dict(counts) if expected == set(case_ids) else {}
