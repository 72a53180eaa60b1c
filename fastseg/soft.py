"""Metrics and losses of probabilities, summed in float64 in one pass.

Every function takes `reference` and `probabilities`, as arrays, CPU tensors or files:

- **Binary:** both have one shape. The reference is a mask, or holds targets between 0 and 1.
- **Several classes:** the probabilities have channels first, and channel 0 is the background.
  The reference is a label map, whose ids name the channels, or a one-hot array.
"""

from typing import Literal

from fastseg.engine.channel_sums import (
    Average,
    ChannelKind,
    ChannelSums,
    Loss,
    Score,
    Weights,
    validate_nonnegative,
)
from fastseg.errors import FastsegError
from fastseg.kernels.sums import FOCAL_OFF, FOCAL_ON, LOG_OFF, LOG_ON
from fastseg.metrics.soft import (
    GAMMA,
    make_dice_ratio,
    make_fbeta_ratio,
    make_iou_ratio,
)
from fastseg.settings.boundary import public_function
from fastseg.volumes.model import Source

__all__ = [
    "combined_loss",
    "cross_entropy",
    "dice",
    "dice_loss",
    "fbeta",
    "focal_loss",
    "iou",
    "iou_loss",
]


@public_function
def dice(
    reference: Source,
    probabilities: Source,
    *,
    squared: bool = True,
    average: Average = "macro",
    background: bool = False,
    channels: ChannelKind = None,
    class_weights: Weights = None,
) -> Score:
    """Compute soft Dice, 2 Σtp / (Σt² + Σp² + 1e-6). It is 1 if both inputs are all zero.

    Parameters
    ----------
    reference : array, tensor or path
        The targets t: a mask, values from 0 to 1, a label map or a one-hot array.
    probabilities : array, tensor or path
        The probabilities p: binary with the shape of `reference`, or with channels first.
    squared : bool
        If False, the denominator is Σt + Σp + 1e-6.
    average : {"macro", "micro", None}
        The mean over labels, the score of their pooled sums, or one value per label.
    background : bool
        Whether channel 0 counts as a label; for binary input, 1 - t against 1 - p.
    channels : {"exclusive", "independent"}, optional
        Softmax channels, or one sigmoid per mask, with no background channel. Either value
        declares that the first axis holds channels, which a 2D one-hot pair requires.
    class_weights : sequence of float, optional
        One weight per channel; for binary input, the background's and the foreground's.

    Returns
    -------
    float or pandas.Series
        A Series indexed by label if `average` is None.

    Examples
    --------
    >>> round(fastseg.soft.dice([[1, 0]], [[0.5, 0.5]]), 3)
    0.667
    """
    sums = ChannelSums(reference, probabilities, channels)
    return sums.compute_overlap(make_dice_ratio(squared), average, background, class_weights)[0]


@public_function
def iou(
    reference: Source,
    probabilities: Source,
    *,
    squared: bool = True,
    average: Average = "macro",
    background: bool = False,
    channels: ChannelKind = None,
    class_weights: Weights = None,
) -> Score:
    """Compute soft IoU, Σtp / (Σt² + Σp² - Σtp + 1e-6).

    Parameters
    ----------
    reference, probabilities, squared, average, background, channels, class_weights
        As for `dice`.

    Returns
    -------
    float or pandas.Series

    Examples
    --------
    >>> round(fastseg.soft.iou([[1, 0]], [[0.5, 0.5]]), 3)
    0.5
    """
    sums = ChannelSums(reference, probabilities, channels)
    return sums.compute_overlap(make_iou_ratio(squared), average, background, class_weights)[0]


@public_function
def fbeta(
    reference: Source,
    probabilities: Source,
    beta: float = 1.0,
    *,
    average: Average = "macro",
    background: bool = False,
    channels: ChannelKind = None,
    class_weights: Weights = None,
) -> Score:
    """Compute soft F-beta, (1 + β²) Σtp / (β² Σt + Σp + 1e-6).

    Parameters
    ----------
    reference, probabilities, average, background, channels, class_weights
        As for `dice`.
    beta : float
        The weight of recall relative to precision.

    Returns
    -------
    float or pandas.Series

    Examples
    --------
    >>> round(fastseg.soft.fbeta([[1, 0]], [[0.5, 0.5]], beta=2), 3)
    0.5
    """
    ratio = make_fbeta_ratio(validate_nonnegative("beta", beta))
    sums = ChannelSums(reference, probabilities, channels)
    return sums.compute_overlap(ratio, average, background, class_weights)[0]


@public_function
def dice_loss(
    reference: Source,
    probabilities: Source,
    *,
    squared: bool = True,
    average: Average = "macro",
    background: bool = False,
    channels: ChannelKind = None,
    class_weights: Weights = None,
    gradient: bool = False,
) -> Score:
    """Compute the Dice loss, 1 - `dice`.

    Parameters
    ----------
    reference, probabilities, squared, average, background, channels, class_weights
        As for `dice`.
    gradient : bool
        Also return the gradient with respect to `probabilities`, which must be in memory. It is
        float64 for float64 input, and float32 otherwise.

    Returns
    -------
    float, pandas.Series or tuple
        The loss, or with `gradient` the loss and its gradient.

    Examples
    --------
    >>> round(fastseg.soft.dice_loss([[1, 0]], [[0.5, 0.5]]), 3)
    0.333
    """
    sums = ChannelSums(reference, probabilities, channels, gradient=gradient)
    return sums.make_overlap_loss(
        *sums.compute_overlap(make_dice_ratio(squared), average, background, class_weights)
    )


@public_function
def iou_loss(
    reference: Source,
    probabilities: Source,
    *,
    squared: bool = True,
    average: Average = "macro",
    background: bool = False,
    channels: ChannelKind = None,
    class_weights: Weights = None,
    gradient: bool = False,
) -> Score:
    """Compute the IoU loss, 1 - `iou`.

    Parameters
    ----------
    reference, probabilities, squared, average, background, channels, class_weights, gradient
        As for `dice_loss`.

    Returns
    -------
    float, pandas.Series or tuple

    Examples
    --------
    >>> round(fastseg.soft.iou_loss([[1, 0]], [[0.5, 0.5]]), 3)
    0.5
    """
    sums = ChannelSums(reference, probabilities, channels, gradient=gradient)
    return sums.make_overlap_loss(
        *sums.compute_overlap(make_iou_ratio(squared), average, background, class_weights)
    )


@public_function
def cross_entropy(
    reference: Source,
    probabilities: Source,
    *,
    channels: ChannelKind = None,
    class_weights: Weights = None,
    gradient: bool = False,
) -> Loss:
    """Compute the mean over voxels of -w ln q, for the true class's weight w and probability q.

    -ln q is capped at 100, as in PyTorch's binary cross entropy.

    Parameters
    ----------
    reference, probabilities, channels, class_weights, gradient
        As for `dice_loss`.

    Returns
    -------
    float or tuple of float and numpy.ndarray

    Examples
    --------
    >>> round(fastseg.soft.cross_entropy([[1, 0]], [[0.5, 0.5]]), 3)
    0.693
    """
    sums = ChannelSums(reference, probabilities, channels, logs=True, gradient=gradient)
    return sums.attach_gradient(*sums.compute_mean_loss(LOG_ON, LOG_OFF, class_weights))


@public_function
def focal_loss(
    reference: Source,
    probabilities: Source,
    *,
    gamma: float = GAMMA,
    channels: ChannelKind = None,
    class_weights: Weights = None,
    gradient: bool = False,
) -> Loss:
    """Compute the focal loss, the mean over voxels of -w (1 - q)^gamma ln q (Lin et al., 2017).

    Parameters
    ----------
    reference, probabilities, channels, class_weights, gradient
        As for `cross_entropy`.
    gamma : float
        The focusing exponent; 0 gives the cross entropy.

    Returns
    -------
    float or tuple of float and numpy.ndarray

    Examples
    --------
    >>> round(fastseg.soft.focal_loss([[1, 0]], [[0.5, 0.5]]), 3)
    0.173
    """
    gamma = validate_nonnegative("gamma", gamma)
    sums = ChannelSums(reference, probabilities, channels, gamma=gamma, gradient=gradient)
    return sums.attach_gradient(*sums.compute_mean_loss(FOCAL_ON, FOCAL_OFF, class_weights))


@public_function
def combined_loss(
    reference: Source,
    probabilities: Source,
    *,
    cross_entropy_weight: float = 0.5,
    dice_weight: float = 0.5,
    squared: bool = True,
    average: Literal["macro", "micro"] = "macro",
    background: bool = False,
    channels: ChannelKind = None,
    class_weights: Weights = None,
    gradient: bool = False,
) -> Loss:
    """Compute a weighted sum of `cross_entropy` and `dice_loss`.

    Parameters
    ----------
    reference, probabilities, squared, average, background, channels, gradient
        As for `dice_loss`, except that `average` cannot be None.
    cross_entropy_weight, dice_weight : float
        The weights of the two terms.
    class_weights : sequence of float, optional
        The class weights of the cross entropy term.

    Returns
    -------
    float or tuple of float and numpy.ndarray

    Examples
    --------
    >>> round(fastseg.soft.combined_loss([[1, 0]], [[0.5, 0.5]]), 3)
    0.513
    """
    if average is None:
        raise FastsegError("average must be 'macro' or 'micro' for combined_loss, got None.")
    entropy_weight = validate_nonnegative("cross_entropy_weight", cross_entropy_weight)
    overlap_weight = validate_nonnegative("dice_weight", dice_weight)
    sums = ChannelSums(reference, probabilities, channels, logs=True, gradient=gradient)
    entropy, entropy_derivatives = sums.compute_mean_loss(LOG_ON, LOG_OFF, class_weights)
    dice_score, dice_derivatives = sums.compute_overlap(
        make_dice_ratio(squared), average, background, None
    )
    return sums.attach_gradient(
        entropy_weight * entropy + overlap_weight * (1 - dice_score),
        entropy_weight * entropy_derivatives - overlap_weight * dice_derivatives,
    )
