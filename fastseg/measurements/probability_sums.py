"""Sums over probabilities and targets, from which soft metrics and losses follow."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fastseg import kernels
from fastseg.errors import InputError
from fastseg.kernels.sums import SUMS
from fastseg.measurements.contract import ProbabilityMeasurement

# How far a softmax may sum from 1: bfloat16's rounding, which mixed precision leaves in any dtype.
SUM_TOLERANCE = 2**-8
_SCALING_TOLERANCE = 1e-6  # a header's float32 slope can take 255/255 just past 1


class LossOptions(NamedTuple):
    """Which expensive sums to compute besides those of Dice."""

    logs: bool = False
    gamma: float = -1.0  # negative: no focal loss
    off: bool = True  # also the losses of background voxels


@dataclass(frozen=True)
class ProbabilitySums(ProbabilityMeasurement[np.ndarray]):
    """For each row, the sums that `kernels.sums` lists."""

    with_logs: bool = field(default=False, compare=False)
    focal_gamma: float = field(default=-1.0, compare=False)

    def combine_with(self, other: "ProbabilitySums") -> "ProbabilitySums":
        gamma = max(self.focal_gamma, other.focal_gamma)
        return ProbabilitySums(self.with_logs or other.with_logs, gamma)

    def sum_tile(self, probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
        sums, options = np.zeros(SUMS), LossOptions(self.with_logs, self.focal_gamma)
        add_sums(sums, probabilities, targets, 1, options)
        return sums


def to_floats(stored: np.ndarray, scale: tuple[float, float] = (1.0, 0.0)) -> np.ndarray:
    """Convert stored values to contiguous native floats, copying only where necessary."""
    if scale != (1.0, 0.0):
        values = stored.astype(float, order="C") * scale[0] + scale[1]
        clipped = values.clip(0, 1)
        return np.where(np.abs(values - clipped) <= _SCALING_TOLERANCE, clipped, values)
    size = min(stored.itemsize, 8) if stored.dtype.kind == "f" else 4
    return np.ascontiguousarray(stored, f"f{size}")


def to_kernel_input(values: np.ndarray) -> np.ndarray:
    """Numba has no float16, so kernels decode its bits."""
    return values.view(np.uint16) if values.itemsize == 2 else values


def add_sums(
    sums: np.ndarray, values: np.ndarray, reference: np.ndarray, label: int, options: LossOptions
) -> None:
    """Add 1D `values`, from `to_floats`, against as many uint8 ids or float targets."""
    stored = to_kernel_input(values)
    add = kernels.soft.get_sums_kernel(stored.dtype, reference.dtype)
    if not add(stored, reference, label, *options, sums):
        check_probabilities(values, "probabilities")
        raise make_label_error("reference", _find_invalid_probability(reference), 2)


def make_label_error(name: str, value: float, class_count: int) -> InputError:
    return InputError(
        name,
        f"it holds {value:g}, but the probabilities cover only the labels 0 to {class_count - 1}",
        "Give a channel for each label, the background first, or a reference that is 0 or 1",
    )


def check_probabilities(values: np.ndarray, name: str) -> None:
    # Comparing bits is faster, above all for float16; only -0.0 needs the second test.
    bits = f"u{values.itemsize}"
    if values.view(bits).max(initial=0) <= np.ones(1, values.dtype).view(bits)[0]:
        return
    if not 0 <= values.min() <= values.max() <= 1:
        value = _find_invalid_probability(values)
        remedy = "If these are logits, apply a sigmoid or softmax first"
        if value.is_integer():
            remedy += "; if labels, score them without soft metrics"
        raise InputError(name, f"it holds {value:.8g}, but probabilities lie in [0, 1]", remedy)


def _find_invalid_probability(values: np.ndarray) -> float:
    return float(values[~((values >= 0) & (values <= 1))][0])
