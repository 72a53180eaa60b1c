"""What PNG, JPEG and TIFF masks share: gray values stored as colors, and the Orientation tag."""

import numpy as np

from fastseg.errors import InputError
from fastseg.volumes.palettes import COLOR_REMEDY

ORIENTATION_TAG = 274


def extract_gray(pixels: np.ndarray, name: str) -> np.ndarray:
    """Return one value per pixel from gray and alpha, RGB or RGBA samples on the last axis."""
    sample_count = pixels.shape[-1]
    color_count = 1 if sample_count == 2 else 3
    values = np.ascontiguousarray(pixels[..., 0])
    is_gray = sample_count <= 4 and all(
        np.array_equal(values, pixels[..., color]) for color in range(1, color_count)
    )
    # A mask could be drawn in the alpha channel alone, which would read as empty or as full.
    if is_gray and sample_count in (2, 4):
        alpha = pixels[..., -1]
        is_gray = alpha.min() == alpha.max() or np.array_equal(alpha != 0, values != 0)
    if not is_gray:
        cause = "the image has color or transparency, and colors are not label ids"
        raise InputError(name, cause, COLOR_REMEDY)
    return values


def is_transposed(orientation: int) -> bool:
    return orientation in (5, 6, 7, 8)


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Undo a TIFF or Exif Orientation on the last two axes, so that row 0 is the top."""
    if is_transposed(orientation):
        pixels = pixels.swapaxes(-1, -2)
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[..., ::row_step, ::column_step]


def has_shuffled_grays(palette: np.ndarray) -> bool:
    """Whether an optimizer has put gray values into a palette, so that the grays are the ids."""
    return bool(palette[0, 0] and not palette.min() and (palette == palette[:, :1]).all())
