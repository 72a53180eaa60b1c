import threading

import dask.array
import numpy as np
import pandas as pd

import fastseg
from bench.workloads import make_small_pair
from fastseg.cohort.execution import loop
from fastseg.cohort.store_conversion import convert_volume
from fastseg.engine import block_planning
from fastseg.parallel.processes import ProcessScheduler


def test_long_blockwise_case_moves_to_processes(tmp_path, monkeypatch):
    for side, volume in zip(("gt", "p"), make_small_pair(0, 140), strict=True):
        convert_volume(volume, tmp_path / side / "a.zarr", spacing=(2, 1, 1))
    cohort, start, starts = (tmp_path / "gt", tmp_path / "p"), ProcessScheduler.start_processes, []
    expected = fastseg.score_cohort(*cohort)

    def start_and_wait(scheduler, warm_up, wait):
        starts.append(wait)
        start(scheduler, warm_up, wait=True)

    monkeypatch.setattr(ProcessScheduler, "start_processes", start_and_wait)
    monkeypatch.setattr(
        loop._CaseLoop,
        "_estimate_remaining_seconds",
        lambda self: 10 * bool(self._blockwise_cases and self._remaining_count > 1),
    )
    for name in "MAX_UNSPLIT_VOXELS", "_MAX_BLOCK_VOXELS":
        monkeypatch.setattr(block_planning, name, 200_000)
    pd.testing.assert_frame_equal(fastseg.score_cohort(*cohort, workers=2).scores, expected.scores)
    assert starts


def test_input_that_cannot_be_pickled_stays_on_a_thread(monkeypatch):
    lock, mask = threading.Lock(), np.tri(8, dtype=np.uint8)
    lazy = dask.array.from_array(mask).map_blocks(lambda block: lock and block, dtype=mask.dtype)
    monkeypatch.setattr(loop, "_MIN_SECONDS_FOR_PROCESSES", 0)
    run = fastseg.score_cohort(
        {"a": mask, "b": mask}, {"m": {"a": lazy, "b": mask}}, metrics="dice", workers=2
    )
    assert run.scores["dice"].tolist() == [1, 1]
