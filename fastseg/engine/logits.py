"""Converts a network's logits to probabilities, for soft metrics and thresholds."""

import numpy as np

from fastseg.engine.interpretation import check_channels, interpret_layer
from fastseg.engine.loading.channels import compute_argmax, get_float_dtype
from fastseg.kernels.columns import HAS_NAN, OUT_OF_RANGE
from fastseg.rle.box import Box
from fastseg.settings.builder import reads_probabilities
from fastseg.settings.model import Settings
from fastseg.volumes.model import ArrayVolume, Layer


def apply_softmax(
    prediction: ArrayVolume, reference: ArrayVolume, settings: Settings
) -> ArrayVolume:
    """Return `prediction`, or its softmax if it holds logits where probabilities are needed."""
    if prediction.channels == 1 or prediction.dtype.kind != "f":
        return prediction
    if not reads_probabilities(settings):
        return prediction
    encoding = interpret_layer(Layer(prediction), settings, is_prediction=True)[1]
    if encoding.kind != "exclusive":
        return prediction
    evidence = compute_argmax(prediction, Box.from_shape(prediction.grid.shape))[1]
    if evidence.flags & HAS_NAN or not evidence.flags & OUT_OF_RANGE:
        return prediction
    may_overlap = interpret_layer(Layer(reference), settings, False)[1].kind == "independent"
    check_channels(prediction, encoding, evidence, settings, may_overlap)
    logits = prediction.array.astype(get_float_dtype(prediction), order="C")
    maxima = logits.max(axis=0)
    # Where the maximum is infinite, the channels that reach it share the probability.
    is_maximum = logits == maxima
    np.subtract(logits, maxima, out=logits, where=~is_maximum)
    logits[is_maximum] = 0
    probabilities = np.exp(logits, out=logits)
    probabilities /= probabilities.sum(axis=0)
    return ArrayVolume(probabilities, prediction.grid, prediction.name)
