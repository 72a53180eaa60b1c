"""PNG and JPEG masks, and PIL images."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from fastseg.errors import InputError
from fastseg.volumes.files import translate_read_errors
from fastseg.volumes.formats.pictures import (
    ORIENTATION_TAG,
    apply_orientation,
    extract_gray,
    has_shuffled_grays,
    is_transposed,
)
from fastseg.volumes.limits import (
    DAMAGED_REMEDY,
    MAX_PLANE_BYTES,
    check_dtype,
    check_limit,
    check_shape,
)
from fastseg.volumes.model import ArrayVolume, Grid, Layer, Segmentation, StreamVolume
from fastseg.volumes.palettes import COLOR_REMEDY, check_palette, find_used_indices

_MAX_PIXELS_PER_BYTE = 8 * 1032  # deflate's maximum ratio, at one bit per pixel
# Pillow multiplies 2-bit and 4-bit gray samples by these factors.
_DEPTH_FACTORS = {"L;2": 85, "L;4": 17}


class PictureVolume(StreamVolume):
    def __init__(self, path: str) -> None:
        self.name = path
        with _open_file(path) as image:
            _check_image(image, path)
            width, height = image.size[:: -1 if is_transposed(_get_orientation(image)) else 1]
            sample_count = len(image.getbands())
            self.dtype = np.dtype("<u2" if image.mode == "I;16" else np.uint8)
            self.picture = "lossy" if image.format == "JPEG" else "lossless"
            self.palette = _get_id_palette(image)
        check_shape((height, width), path)
        size = height * width * sample_count * self.dtype.itemsize
        check_limit(size, MAX_PLANE_BYTES, "bytes of pixels", path)
        if height * width > os.path.getsize(path) * _MAX_PIXELS_PER_BYTE:
            raise InputError(
                path, f"the file is too small for {width} x {height} pixels", DAMAGED_REMEDY
            )
        self.grid = Grid((1, height, width), (1, 2), xyz=(2, 1))

    def iterate_buffers(self) -> Iterator[np.ndarray]:
        with translate_read_errors(self.name, "PNG or JPEG"):
            # Decoding alone skips the checksums of a PNG's pixel chunks.
            with _open_file(self.name) as image:
                image.verify()
            with _open_file(self.name) as image:
                values = _decode_pixels(image, self.name)
            yield np.ascontiguousarray(values, self.dtype).reshape(self.grid.voxels)


def read(path: str) -> Segmentation:
    return Segmentation(path, (Layer(PictureVolume(path)),))


def read_image(image: Any, name: str) -> Segmentation:
    _check_image(image, name)
    check_shape(image.size, name)
    values = _decode_pixels(image, name)
    check_dtype(values.dtype, name)
    grid = Grid((1, values.shape[0], values.shape[1]), (1, 2), xyz=(2, 1))
    volume = ArrayVolume(values[None, None], grid, name)
    volume.picture = "lossy" if image.format == "JPEG" else "lossless"
    volume.palette = _get_id_palette(image)
    return Segmentation(name, (Layer(volume),))


def _open_file(path: str) -> Any:
    """Open a PNG or JPEG, detected by content. Image.open would add its own size limit."""
    with open(path, "rb") as file:
        is_jpeg = file.read(2) == b"\xff\xd8"
    return JpegImageFile(path) if is_jpeg else PngImageFile(path)


def _get_raw_mode(image: Any) -> str:
    """Return the sample layout of a PNG that is not yet decoded."""
    return str(image.tile[0].args) if image.format == "PNG" and image.tile else ""


def _get_orientation(image: Any) -> int:
    return image.getexif().get(ORIENTATION_TAG, 1) if image.format == "JPEG" else 1


def _check_image(image: Any, name: str) -> None:
    if getattr(image, "n_frames", 1) > 1:
        cause = f"multi-frame images are not supported: expected 1 frame, got {image.n_frames}"
        raise InputError(name, cause, "Save a stack as TIFF or NIfTI, and give its path")
    if len(image.getbands()) > 1 and "16" in _get_raw_mode(image):
        # Pillow keeps only the high byte of these, in which small ids are 0.
        raise InputError(
            name, "16-bit color images are not supported", "Save one channel as grayscale"
        )
    if len(image.getbands()) > 1 and image.mode not in ("LA", "RGB", "RGBA"):
        raise InputError(name, f"the color mode {image.mode} is not supported", COLOR_REMEDY)


def _get_palette(image: Any) -> np.ndarray | None:
    if image.mode != "P" or image.palette is None:
        return None
    # getpalette() would decode the pixels, which opening a PNG must not do.
    is_encoded = _get_raw_mode(image) and image.palette.rawmode == "RGB"
    colors = np.array(list(image.palette.palette) if is_encoded else image.getpalette(), np.uint8)
    return colors.reshape(-1, 3) if len(colors) else None


def _get_id_palette(image: Any) -> np.ndarray | None:
    palette = _get_palette(image)
    return None if palette is None or has_shuffled_grays(palette) else palette


def _decode_pixels(image: Any, name: str) -> np.ndarray:
    factor = _DEPTH_FACTORS.get(_get_raw_mode(image))
    pixels = np.asarray(image)
    if factor:
        pixels = pixels // factor
    elif image.mode == "1":
        pixels = pixels.view(np.uint8) != 0  # Pillow's True is the byte 255
    elif pixels.ndim == 3:
        pixels = extract_gray(pixels, name)
    elif (palette := _get_palette(image)) is not None:
        if has_shuffled_grays(palette):
            return palette[pixels, 0]
        check_palette(palette, sorted(find_used_indices(pixels)), name)
    return apply_orientation(pixels, _get_orientation(image))
