"""Per-channel sums of probabilities, and the scores, losses and gradients derived from them."""

import copy
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np

from fastseg.engine.soft_arrays import ChannelArrays
from fastseg.errors import FastsegError
from fastseg.kernels.sums import PP, SUMS, TP, TT, VOXELS, P, T
from fastseg.measurements.probability_sums import SUM_TOLERANCE, LossOptions
from fastseg.metrics.soft import Ratio, is_absent
from fastseg.volumes.arrays import convert_to_array
from fastseg.volumes.formats.image_objects import has_geometry
from fastseg.volumes.formats.tensors import read_array, tensor_to_array
from fastseg.volumes.model import Source

_SAMPLED_VOXELS = 512
Average = Literal["macro", "micro"] | None
ChannelKind = Literal["exclusive", "independent"] | None
Weights = Sequence[float] | np.ndarray | None
Score = Any  # a float, or a Series by label
Loss = float | tuple[float, np.ndarray]

# `sums @ _COMPLEMENT` are the overlap sums of 1 - t and 1 - p.
_COMPLEMENT = np.zeros((SUMS, SUMS))
_COMPLEMENT[VOXELS, [T, TT, P, PP, TP]] = 1
_COMPLEMENT[T, [T, TT, TP]] = _COMPLEMENT[P, [P, PP, TP]] = -1, -2, -1
_COMPLEMENT[[TT, PP, TP], [TT, PP, TP]] = 1


class ChannelSums:
    """Per-channel sums. Each score is returned with its derivatives with respect to the sums."""

    def __init__(
        self,
        reference: Source,
        probabilities: Source,
        channels: ChannelKind,
        *,
        logs: bool = False,
        gamma: float = -1.0,
        gradient: bool = False,
    ) -> None:
        if channels not in (None, "exclusive", "independent"):
            raise FastsegError(f"channels must be 'exclusive' or 'independent', got {channels!r}.")
        self.gamma, self.gradient = gamma, gradient
        self.independent = channels == "independent"
        targets, values = (
            _get_array(reference, "reference"),
            _get_array(probabilities, "probabilities"),
        )
        if targets is not None and values is not None and _share_grid(reference, probabilities):
            self.shape = values.shape
            slabs: Iterable[tuple[np.ndarray, np.ndarray]] = [(targets, values)]
        elif gradient:
            raise FastsegError(
                "gradient=True needs NumPy arrays or tensors, not files, images, or MetaTensors"
                " with different affines."
            )
        else:
            from fastseg.engine.loading.dense import iterate_dense_slabs

            slabs = iterate_dense_slabs(reference, probabilities, channels)
        partial_sums = []
        for slab in slabs:
            self.arrays = _arrange_channels(*slab, channels)
            is_per_channel_binary = self.independent or len(self.arrays.probabilities) == 1
            partial_sums.append(
                self.arrays.compute_sums(LossOptions(logs, gamma, is_per_channel_binary))
            )
            if not self.independent:
                _check_channels(self.arrays, partial_sums[-1], channels)
        self.rows = sum(partial_sums[1:], partial_sums[0])
        self.exclusive = len(self.rows) > 1 and not self.independent

    def compute_overlap(
        self, ratio: Ratio, average: Average, background: bool, class_weights: Weights
    ) -> tuple[Score, np.ndarray]:
        if average not in ("macro", "micro", None):
            raise FastsegError(f"average must be 'macro', 'micro' or None, got {average!r}.")
        if background not in (True, False, None):
            raise FastsegError(f"background must be True or False, got {background!r}.")
        if background and len(self.rows) == 1 and not self.independent:
            both = copy.copy(self)
            both.rows = np.vstack([self.rows @ _COMPLEMENT, self.rows])
            score, derivatives = both.compute_overlap(ratio, average, True, class_weights)
            return score, derivatives[:1] @ _COMPLEMENT.T + derivatives[1:]
        first_channel = int(self.exclusive and not background)
        if average is None:
            if self.gradient:
                raise FastsegError("gradient=True requires a scalar loss, but average is None.")
            import pandas as pd

            labels = range(first_channel, len(self.rows)) if len(self.rows) > 1 else [1]
            scores = pd.Series(ratio(self.rows[first_channel:]), pd.Index(labels, name="label"))
            return scores, self.rows * 0
        if len(self.rows) == 1 and class_weights is None and not self.gradient:
            return float(ratio(self.rows)[0]), self.rows * 0  # on a patch, averaging would dominate
        weights = self._parse_class_weights(class_weights)[-len(self.rows) :]
        weights[:first_channel] = 0
        if not weights.any():
            raise FastsegError("class_weights is 0 for every scored label.")
        if average == "micro":
            total = (weights @ self.rows)[None] / weights.max()
            return float(ratio(total)[0]), np.outer(
                weights / weights.max(), ratio.compute_derivatives(total)
            )
        # As with hard labels, a label that is in neither input would inflate the mean.
        weights[is_absent(self.rows)] = 0
        if not weights.any():
            return 1.0, self.rows * 0
        weights /= weights.sum()
        derivatives = ratio.compute_derivatives(self.rows) if self.gradient else self.rows * 0
        return float(weights @ ratio(self.rows)), weights[:, None] * derivatives

    def compute_mean_loss(
        self, foreground_column: int, background_column: int, class_weights: Weights
    ) -> tuple[float, np.ndarray]:
        weights = self._parse_class_weights(class_weights) / self.rows[0, VOXELS]
        derivatives = np.zeros((len(self.rows), SUMS))
        if len(self.rows) == 1:
            derivatives[0, background_column], derivatives[0, foreground_column] = weights
        elif self.exclusive:
            derivatives[:, foreground_column] = weights
        else:
            derivatives[:, [foreground_column, background_column]] = weights[:, None] / len(weights)
        return float(np.vdot(derivatives, self.rows)), derivatives

    def make_overlap_loss(self, score: Score, derivatives: np.ndarray) -> Score:
        return self.attach_gradient(1 - score, -derivatives)

    def attach_gradient(self, value: float, derivatives: np.ndarray) -> Loss:
        if not self.gradient:
            return value
        return value, self.arrays.compute_gradient(derivatives, self.gamma).reshape(self.shape)

    def _parse_class_weights(self, class_weights: Weights) -> np.ndarray:
        class_count = max(len(self.rows), 2)
        if class_weights is None:
            return np.ones(class_count)
        try:
            shape = np.shape(class_weights)
        except ValueError:  # a ragged list, whose elements are checked below
            shape = (len(class_weights),)
        if shape != (class_count,):
            raise FastsegError(
                f"class_weights must be {class_count} numbers, the background's first,"
                f" got shape {shape}."
            )
        return np.array(
            [validate_nonnegative("Each of class_weights", weight) for weight in class_weights]
        )


def _sums_to_one(values: np.ndarray, total: float, axis: int = 0) -> bool:
    """Whether `values` sum to 1 along `axis`, by their `total` and at evenly spaced voxels."""
    count = values.size // values.shape[axis]
    if abs(total / count - 1) > SUM_TOLERANCE:
        return False
    values = np.moveaxis(values, axis, -1)
    indices = np.unravel_index(
        np.arange(0, count, count // _SAMPLED_VOXELS + 1 | 1), values.shape[:-1]
    )
    return bool(np.abs(values[indices].sum(1, float) - 1).max() <= SUM_TOLERANCE)


def _check_channels(arrays: ChannelArrays, sums: np.ndarray, channels: ChannelKind) -> None:
    """Raise if the values contradict reading `arrays` as binary input or as a softmax."""
    reference, probabilities = arrays.reference, arrays.probabilities
    reference_total, probability_total = sums[:, T].sum(), sums[:, P].sum()
    if len(probabilities) == 1:
        if channels == "exclusive":
            raise FastsegError(
                "channels='exclusive' needs at least 2 channels, but the probabilities were read as"
                " one. Pass one case with its channels first, or omit channels for binary input."
            )
        if (
            probabilities.ndim == 4
            and min(probabilities.shape[1:]) > 1
            and any(
                _sums_to_one(probabilities, probability_total, axis)
                and _sums_to_one(reference.reshape(probabilities.shape), reference_total, axis)
                for axis in (1, 3)
            )
        ):
            raise FastsegError(
                "Both inputs sum to 1 along one axis, so they fit the channels of a 2D image as"
                " well as a binary volume. For channels, pass (channels, H, W) with"
                " channels='exclusive'; for a volume, (1, D, H, W) with channels='independent'."
            )
    elif channels is None and not _sums_to_one(probabilities, probability_total):
        raise FastsegError(
            f"probabilities of shape {probabilities.shape} do not sum to 1 along axis 0. Pass one"
            " case at a time with its channels first; for one sigmoid per label pass"
            " channels='independent', or channels='exclusive' to score them as they are."
        )
    elif reference.shape == probabilities.shape:
        # Integer targets add up exactly; smoothed ones may have been rounded to float16.
        tolerance = 0 if reference_total == sums[:, TT].sum() else 1e-3
        has_unit_mean = math.isclose(reference_total, sums[0, VOXELS], rel_tol=tolerance)
        if not (has_unit_mean and _sums_to_one(reference, reference_total)):
            raise FastsegError(
                "The reference is not one-hot: its channels do not add up to 1. For masks that"
                " overlap or have no background channel, pass channels='independent'."
            )


def validate_nonnegative(name: str, value: float) -> float:
    with suppress(TypeError, ValueError, RuntimeError):  # the last from a tensor of several values
        if 0 <= value < math.inf:
            return float(value)
    raise FastsegError(f"{name} must be a number of at least 0, got {value!r}.")


def _share_grid(*sources: Source) -> bool:
    """False for two MetaTensors whose voxels must be aligned by their affines."""
    if not all(map(has_geometry, sources)):
        return True
    first, second = (read_array(source.affine) for source in sources)  # type: ignore[union-attr]
    spaces = {
        "LPS" in str((getattr(source, "meta", None) or {}).get("space")) for source in sources
    }
    return (
        len(spaces) == 1
        and first.size == second.size
        and np.allclose(first.ravel(), second.ravel(), atol=1e-4)
    )


def _get_array(source: Any, name: str) -> np.ndarray | None:
    """Return an array, list or tensor as a NumPy array, and None for any other source."""
    if hasattr(source, "detach"):
        source = tensor_to_array(source, "tensor")
    if not isinstance(source, np.ndarray | list | tuple):
        return None
    if np.ma.is_masked(source):
        raise FastsegError(
            "A masked array is ambiguous. Pass array.filled(0), or its unmasked values."
        )
    array = convert_to_array(source, name)
    if array.dtype.kind not in "biuf" or array.size == 0 or array.ndim == 0:
        raise FastsegError(
            f"Expected an array of numbers, not {array.dtype} of shape {array.shape}."
        )
    return array


def _arrange_channels(
    reference: np.ndarray, probabilities: np.ndarray, channels: ChannelKind
) -> ChannelArrays:
    shape = probabilities.shape
    if reference.shape == shape:
        if len(shape) == 4 or (channels and len(shape) in (2, 3)):
            return ChannelArrays(reference, probabilities)
        if len(shape) < 4:
            return ChannelArrays(reference[None], probabilities[None])
    elif reference.shape in (shape[1:], (1, *shape[1:])) and 1 < len(shape) <= 4:
        if shape[0] == 1:
            return ChannelArrays(reference[None], probabilities)
        if channels == "independent":
            raise FastsegError("channels='independent' needs a reference mask for each channel.")
        return ChannelArrays(reference.reshape(shape[1:]), probabilities)
    raise FastsegError(
        f"The reference has shape {reference.shape} and the probabilities {shape}. They need the"
        " same 2D or 3D shape, with any channels first and no batch axis."
    )
