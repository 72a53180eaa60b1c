"""Palette images, whose indices are ids only if each color has one index and black has 0."""

from collections.abc import Iterable, Iterator

import numpy as np

from fastseg.errors import InputError
from fastseg.volumes.model import ChunkedVolume, Segmentation, StreamVolume, Volume

# Converting each image to grayscale or to its own palette would number the colors differently.
COLOR_REMEDY = (
    "Map colors to ids with one table for all files and save the ids in grayscale: "
    "rgb = numpy.asarray(image.convert('RGB')); ids[(rgb == color).all(axis=-1)] = label_id"
)
_BLACK = (0, 0, 0)


def check_palette(palette: np.ndarray, indices: Iterable[int], name: str) -> None:
    """Raise InputError if the used `indices` cannot be ids. Unused entries are often padding."""
    index_by_color: dict[tuple[int, ...], int] = {_BLACK: 0}
    for index in indices:
        color = _get_color(palette, index)
        if color == _BLACK and index:
            cause = f"black has the palette index {index}, not 0, so its indices are not label ids"
            raise InputError(name, cause, COLOR_REMEDY)
        if index_by_color.setdefault(color, index) != index:
            cause = f"the color {color} has the palette indices {index_by_color[color]} and {index}"
            raise InputError(name, cause, COLOR_REMEDY)


def check_palettes(reference: Segmentation, prediction: Segmentation | None) -> None:
    """Raise InputError if a color has different palette indices in the two inputs."""
    layers = reference.layers[0], (prediction or reference).layers[0]
    first, second = layers[0].volume, layers[1].volume
    if first.palette is None or second.palette is None:
        return
    if any(layer.structure for layer in layers) or np.array_equal(first.palette, second.palette):
        return
    first_used, first_all = _index_colors(first.palette, first)
    second_used, second_all = _index_colors(second.palette, second)
    for color in first_used | second_used:
        if (
            color in first_all
            and color in second_all
            and first_all[color].isdisjoint(second_all[color])
        ):
            raise InputError(
                second.name,
                f"the color {color} has the palette index {min(second_all[color])}, "
                f"but {min(first_all[color])} in {first.name}",
                COLOR_REMEDY,
            )


def find_used_indices(pixels: np.ndarray) -> set[int]:
    return set(np.unique(pixels).astype(int).tolist())


def _read_buffers(volume: Volume) -> Iterator[np.ndarray]:
    if isinstance(volume, ChunkedVolume):  # a converted picture, padded with its fill value
        yield np.array([volume.fill])
        yield from (chunk for _, chunk in volume.read(volume.list_stored_chunks()))
    else:
        assert isinstance(volume, StreamVolume)
        yield from volume.iterate_buffers()


def _get_color(palette: np.ndarray, index: int) -> tuple[int, ...]:
    # Decoders draw an index past the end of the palette in black.
    return tuple(palette[index].tolist()) if index < len(palette) else _BLACK


def _index_colors(
    palette: np.ndarray, volume: Volume
) -> tuple[dict[tuple[int, ...], set[int]], dict[tuple[int, ...], set[int]]]:
    """Return the indices of the used colors, and of all colors other than black padding."""
    indices = sorted(set().union(*map(find_used_indices, _read_buffers(volume))))
    used = {_get_color(palette, index): {index} for index in indices}
    indices_by_color: dict[tuple[int, ...], set[int]] = {}
    for index, color in enumerate(palette.tolist()):
        if any(color):
            indices_by_color.setdefault(tuple(color), set()).add(index)
    return used, indices_by_color | used
