"""The one place that decides what an input means: its axes, channels, gray levels and background.

An input that fits two readings is refused, with the option that settles it.
"""

import copy
from dataclasses import replace
from functools import partial

import numpy as np

from fastseg.engine.loading.channels import ChannelEvidence, iterate_channels, read_dense
from fastseg.engine.loading.layers import Encoding
from fastseg.engine.loading.scanning import are_ids, read_ids
from fastseg.errors import InputError
from fastseg.kernels.columns import HAS_NAN, NONZERO, NOT_IDS, OUT_OF_RANGE
from fastseg.measurements.probability_sums import SUM_TOLERANCE, to_floats
from fastseg.metrics.table import find_metric
from fastseg.rle.box import Box, to_int_triple
from fastseg.settings.model import Label, Settings
from fastseg.volumes.arrays import make_array_volume
from fastseg.volumes.formats.tensors import TensorVolume, build_volume
from fastseg.volumes.model import ArrayVolume, Layer, Segmentation, Volume

_MAX_FILE_CHANNELS = 32  # a bare 3D file with more planes is not tested for being one-hot
_MAX_PICTURE_IDS = 32  # more distinct values in a thresholded picture suggest probabilities
_NAME_THE_CHANNELS = (
    "Give --channels exclusive for one-hot or softmax channels with the background first, or"
    " --channels independent for one mask or sigmoid per label"
)


def apply_stored_labels(reference: Segmentation, settings: Settings) -> Settings:
    """`settings`, with a converted reference's regions and ignore label where none are given."""
    if settings.labels is not None or settings.lesions.instances:
        return settings
    if settings.ignore is None and reference.ignore is not None:
        settings = replace(settings, ignore=reference.ignore)
    if reference.regions:
        names = reference.layers[0].names
        labels = tuple(
            Label(ids[0], names.get(ids[0], ""), ids)
            if reference.has_region_channels and key == str(ids[0])
            else Label(key, key, ids)
            for key, ids in reference.regions.items()
        )
        settings = replace(settings, labels=labels)
    if reference.has_region_channels and settings.channels is None:
        settings = replace(settings, channels="regions")
    return settings


def resolve_axes(
    side: Segmentation, other: Segmentation | None, settings: Settings
) -> Segmentation:
    """Decide whether a 3D array without a header is a volume or the channels of a 2D image."""
    volume = side.layers[0].volume
    if not _is_bare(volume) or volume.grid.ndim != 3 or volume.channels > 1 or side.by_name:
        return side
    if (shape := _get_shape(volume))[0] == 1:
        return side
    may_be_rgb = shape[2] == 3 and volume.dtype == np.uint8 and settings.spacing is None
    if may_be_rgb and shape[1] > 1 and _read_array(volume).max() > 127:
        raise InputError(
            volume.name,
            f"its shape {shape} and values above 127 fit an RGB image as well as a volume",
            "For an image, map each color to an id in a 2D array; for a volume, give --spacing",
        )
    other_volume = other.layers[0].volume if other else None
    if not _has_channel_axis(volume, other_volume, settings):
        return side
    values = volume.tensor[0] if isinstance(volume, TensorVolume) else _read_array(volume)
    channels = build_volume(
        values, partial(make_array_volume, name=volume.name, has_channel_axis=True)
    )
    channels.scale = volume.scale
    return replace(side, layers=(replace(side.layers[0], volume=channels),))


def interpret_layer(
    layer: Layer, settings: Settings, is_prediction: bool
) -> tuple[Layer, Encoding]:
    """How a layer's values become labels. Under a threshold, this may read them."""
    volume = layer.volume
    background = 0 if layer.structure or layer.cropped else settings.background_id
    if is_prediction and any(find_metric(name).reads_detection_map for name in settings.metrics):
        return layer, _interpret_detection_map(layer, settings)
    is_thresholded = settings.threshold is not None
    are_soft = [
        is_prediction and find_metric(name).reads_probabilities for name in settings.metrics
    ]
    if volume.channels > 1:
        encoding = _interpret_channels(volume, settings, background)
        # Beside soft metrics alone, the counts use a threshold, which saves a pass.
        uses_threshold = is_thresholded or (any(are_soft) and all(are_soft))
        return layer, encoding._replace(
            takes_argmax=encoding.kind == "exclusive" and not uses_threshold
        )
    if any(are_soft) and not (all(are_soft) or is_thresholded):
        cause = "it has one channel, which has no argmax for the metrics that need labels"
        raise InputError(volume.name, cause, "Give --threshold 0.5")
    may_be_gray = _is_picture(volume) or (is_prediction and _is_unscaled_byte(volume))
    if is_thresholded and may_be_gray and _holds_gray_levels(volume, settings):
        volume = copy.copy(volume)
        volume.scale = (1 / 255, 0.0)
        return replace(layer, volume=volume), Encoding("probability")
    if any(are_soft) or (is_thresholded and not _holds_ids(volume, default=not is_prediction)):
        return layer, Encoding("probability")
    return layer, Encoding(background=background)


def check_channels(
    volume: Volume,
    encoding: Encoding,
    evidence: ChannelEvidence,
    settings: Settings,
    reference_may_overlap: bool,
) -> None:
    """Refuse channels whose values do not confirm the reading that was inferred for them."""
    if evidence.flags & HAS_NAN:
        raise InputError(volume.name, "its channels hold NaN", "Check the program that wrote it")
    if not (encoding.is_inferred and evidence.flags & NONZERO):
        return
    quantization = volume.channels * abs(volume.scale[0]) * (volume.scale != (1.0, 0.0))
    sums_to_one = evidence.sum_error <= SUM_TOLERANCE + quantization
    if evidence.flags & OUT_OF_RANGE:
        labels = settings.labels or ()
        fits_regions = len(labels) == volume.channels and any(len(x.ids) > 1 for x in labels)
        if not evidence.flags & NOT_IDS or volume.dtype.kind != "f":
            cause = "hold ids, as the frames of a time series do"
        elif reference_may_overlap or fits_regions:
            cause = "hold logits, but the reference's labels may overlap"
        else:
            return
    elif sums_to_one == (encoding.kind == "exclusive"):
        return
    elif sums_to_one:
        cause = (
            f"sum to 1, so the first may be the background or one of the {volume.channels} labels"
        )
    else:
        cause = "do not sum to 1 in every voxel"
    remedy = f"{_NAME_THE_CHANNELS}; for time points, score it as a cohort with --split-frames"
    raise InputError(volume.name, f"its {volume.channels} channels {cause}", remedy)


def check_gray_levels(volume: Volume, ids: np.ndarray, settings: Settings) -> None:
    """Refuse a picture that was read as ids, but holds compression or anti-aliasing artifacts."""
    are_ids_declared = settings.labels is not None or settings.lesions.instances
    if are_ids_declared or len(ids) < 2 or not _is_picture(volume):
        return
    if volume.picture == "lossy" or _are_gray_levels(set(ids.tolist())):
        raise InputError(
            volume.name,
            f"its {len(ids)} non-zero values are gray levels, as from JPEG compression,"
            " anti-aliasing or scaled probabilities, and not ids",
            "For a binary mask, give --threshold 0.5; if they are ids, list them with --labels",
        )


def may_hold_gray_levels(volume: Volume) -> bool:
    """Whether a threshold might read any part of `volume` as gray levels, or refuse it."""
    if volume.channels > 1 or not _is_unscaled_byte(volume):
        return False
    ids = read_ids(volume)
    return 255 in ids or len(ids) > _MAX_PICTURE_IDS


def _is_bare(volume: Volume) -> bool:
    grid = volume.grid
    has_header = grid.spacing or grid.xyz or grid.axis_names or grid.affine is not None
    return not (has_header or volume.has_declared_axes)


def _has_channel_axis(volume: Volume, other: Volume | None, settings: Settings) -> bool:
    shape = _get_shape(volume)
    if other and (other.channels > 1 or _get_shape(other) != shape):
        return _get_shape(other) in (shape[1:], (1, *shape[1:]), (*shape[1:], 1))
    if len(settings.spacing or ()) == 3:
        return False
    is_declared = settings.channels in ("exclusive", "independent")
    if 1 in shape and not (is_declared and _is_bare(other or volume)):
        return False  # a single slice
    if settings.channels is None:
        if _is_one_hot(volume):
            raise InputError(
                volume.name,
                f"it sums to 1 along its axis of length {shape[0]}, so it fits the channels of a"
                " 2D image as well as a volume",
                "For channels, give --channels exclusive; for a volume, give --spacing with three"
                " values",
            )
        return False
    sides = [volume, *filter(None, [other])]
    if other and settings.channels == "independent":
        has_masks = any(_read_array(side).max() <= 1 for side in sides)
        if has_masks and 1 in shape:
            raise InputError(
                volume.name,
                f"its shape {shape} fits {shape[0]} independent channels as well as a single slice",
                f"For channels, reshape both inputs to ({shape[0]}, 1, 1, {max(shape[1:])}); for a"
                " slice, give --spacing with three values",
            )
        return has_masks
    return any(map(_is_one_hot, sides))


def _interpret_detection_map(layer: Layer, settings: Settings) -> Encoding:
    volume, label_count = layer.volume, len(settings.labels or ())
    if volume.channels == 1 and (layer.structure or label_count < 2):
        return Encoding("probability")
    if volume.channels != label_count:
        raise InputError(
            volume.name,
            f"its channel count is {volume.channels} and the label count is {label_count or 1}, but"
            " a detection map has one for each label and none for the background",
            "List one label for each channel with --labels, as in lesion=1+2 for one channel",
        )
    return Encoding("independent")


def _interpret_channels(volume: Volume, settings: Settings, background: int | None) -> Encoding:
    labels = settings.labels or ()
    ids = (id for label in labels for id in label.prediction_ids or label.ids)
    has_channel_per_label = volume.channels == len(labels)
    if settings.channels == "independent" or (
        settings.channels == "regions" and has_channel_per_label
    ):
        first = next(next(iterate_channels(volume, Box.from_shape(volume.grid.shape))))
        values = to_floats(first[: 1 << 20], volume.scale)
        has_logits = volume.dtype.kind == "f" and bool(values.min() < 0 or values.max() > 1)
        return Encoding("independent", needs_sigmoid=has_logits)
    is_inferred = settings.channels != "exclusive"
    if is_inferred and has_channel_per_label and volume.channels <= max(ids, default=0):
        return Encoding("independent", is_inferred=True)  # too few channels for one per id
    return Encoding("exclusive", background, is_inferred)


def _get_shape(volume: Volume) -> tuple[int, ...]:
    return tuple(volume.grid.shape[axis] for axis in volume.grid.axes)


def _read_array(volume: Volume) -> np.ndarray:
    """A 3D volume's stored values, with the axes as users see them."""
    if isinstance(volume, ArrayVolume):
        return volume.array[0].transpose(volume.grid.axes)
    return read_dense(volume, Box.from_shape(volume.grid.shape))[0].transpose(volume.grid.axes)


def _is_one_hot(volume: Volume) -> bool:
    grid = volume.grid
    if isinstance(volume, TensorVolume):
        first_voxel = volume.tensor[0, :, 0, 0]
    elif isinstance(volume, ArrayVolume):
        first_voxel = _read_array(volume)[:, 0, 0]
    elif _get_shape(volume)[0] > _MAX_FILE_CHANNELS or grid.voxels > 1 << 26:
        return False
    else:
        column = to_int_triple(
            size if axis == grid.axes[0] else 1 for axis, size in enumerate(grid.shape)
        )
        first_voxel = read_dense(volume, Box.from_shape(column)).ravel()
    if not abs(sum(first_voxel.tolist()) - 1) <= SUM_TOLERANCE:
        return False
    array = _read_array(volume)
    if (
        array.min() < 0
        or not np.abs(array.sum(axis=0, dtype=np.float32) - 1).max() <= SUM_TOLERANCE
    ):
        return False
    # Without a batch axis, one filled plane of a volume is the likelier reading.
    return volume.has_batch_axis or 0 < array[0].mean(dtype=float) < 1


def _is_unscaled_byte(volume: Volume) -> bool:
    return volume.dtype == np.uint8 and volume.scale == (1.0, 0.0)


def _is_picture(volume: Volume) -> bool:
    return _is_unscaled_byte(volume) and bool(volume.picture or 1 in volume.grid.shape)


def _are_gray_levels(ids: set[int]) -> bool:
    return 255 in ids and not ids.isdisjoint(range(250, 255))


def _holds_gray_levels(volume: Volume, settings: Settings) -> bool:
    if volume.picture == "lossy":
        return True
    ids = read_ids(volume)
    if ids == {255} or _are_gray_levels(ids):
        return True
    if len(ids) > _MAX_PICTURE_IDS and _is_picture(volume) and len(settings.labels or ()) < 2:
        raise InputError(
            volume.name,
            f"its {len(ids)} non-zero values, up to {max(ids)}, may be ids or scaled probabilities",
            "Save probabilities as floats; for ids, leave out --threshold or give --labels",
        )
    return False


def _holds_ids(volume: Volume, default: bool) -> bool:
    """One method may submit labels where another submits probabilities."""
    if volume.dtype.kind != "f" and volume.scale == (1.0, 0.0):
        return True
    # Values of 0 and 1 alone mean the same either way, so the first other value decides.
    for buffer in next(iterate_channels(volume, Box.from_shape(volume.grid.shape))):
        for start in range(0, len(buffer), 1 << 20):
            values = to_floats(buffer[start : start + (1 << 20)], volume.scale)
            values = values[(values != 0) & (values != 1)]
            if len(values) and not are_ids(values, volume.rounding).all():
                return False
            if len(values) and values.min() < -1 and not default:  # whole-number logits
                return False
            if len(values) and values.max() > 1.5:
                return True
    return default
