"""A block's masks on the whole volume's grid, where those of different blocks can be joined."""

from functools import partial
from typing import NamedTuple

import numpy as np

from fastseg.measurements.contract import BlockData
from fastseg.rle.runs import move_runs


class JoinedMasks(NamedTuple):
    """Runs or intervals on the whole volume's grid."""

    reference: list[np.ndarray]  # by row
    prediction: list[np.ndarray]
    ignored: np.ndarray


def collect_masks(
    block: BlockData, reference: list[np.ndarray], prediction: list[np.ndarray]
) -> JoinedMasks:
    """Move each row's runs, and the ignored ones, from a block's grid to the volume's."""
    move = partial(move_runs, source=block.core, target=block.context.volume_box)
    return JoinedMasks([*map(move, reference)], [*map(move, prediction)], move(block.ignored))
