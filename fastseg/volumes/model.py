"""The data model that every reader returns.

Inside fastseg all volumes are 3D and their axes are in *storage order*: the slowest axis first
and the contiguous one last. A 2D image has a leading axis of length 1.
"""

import math
import os
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np

Triple = tuple[int, int, int]
Value = TypeVar("Value")

# A path or URL; a NumPy, Zarr, Dask or xarray array, image object or tensor; or a mapping from
# structure names to any of these.
Source = str | os.PathLike[str] | Mapping[str, Any] | Any


@dataclass(frozen=True, eq=False)
class Grid:
    """The shape, axis order and physical position of a volume's voxels."""

    shape: Triple
    # The storage axis of each axis of the array as users see it: (2, 1, 0) for NIfTI and for
    # Fortran order, (1, 2) for a C-ordered 2D image.
    axes: tuple[int, ...] = (0, 1, 2)
    spacing: tuple[float, float, float] | None = None  # mm
    affine: np.ndarray | None = None  # 4x4, from a storage index to RAS; mm if `spacing` is set
    # False where the affine holds only a scale and an offset, as in plain OME-Zarr.
    oriented: bool = True
    # The storage axes that the format calls x, y and z, where it names them.
    xyz: tuple[int, ...] | None = None
    # The names of `axes`, where the container stores them (xarray's dims, Zarr's dimension_names).
    axis_names: tuple[str, ...] | None = None
    # xarray's coordinates along each storage axis, which need not be regular or numeric.
    coordinates: tuple[np.ndarray | None, ...] | None = None
    # Other affines that common libraries derive from this header and write into predictions.
    # They are used only to match the other grid, and do not affect `spacing`.
    alternate_affines: tuple[np.ndarray, ...] = ()

    @property
    def steps(self) -> tuple[float, float, float] | None:
        """The spacing in mm, or else in the affine's unknown unit."""
        if self.spacing is not None or self.affine is None:
            return self.spacing
        return to_triple(np.linalg.norm(self.affine[:3, :3], axis=0).tolist())

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def voxels(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class GridTransform:
    """The index transform from a volume to the reference's grid.

    Reference axis `a` runs along the volume's axis `order[a]`, backwards if `flips[a]`; after
    that, the volume's first voxel is the reference's voxel `offset`. Where `resample` is set it
    replaces all three: a 4x4 matrix from a reference index to this volume's continuous index.
    """

    order: Triple = (0, 1, 2)
    flips: tuple[bool, bool, bool] = (False, False, False)
    offset: Triple = (0, 0, 0)
    resample: np.ndarray | None = None
    note: str = ""  # for the user, without the file's name, so that equal notes can be counted

    @property
    def as_stored(self) -> bool:
        """Whether the volume's indices are the reference's."""
        moved = self.resample is not None or any(self.flips) or any(self.offset)
        return self.order == (0, 1, 2) and not moved


class Volume(ABC):
    """Voxels on a grid. Opening one reads only its header; a read that fails is an InputError."""

    name: str  # the path, for messages
    grid: Grid
    dtype: np.dtype  # as stored: boolean, integer or float, of either byte order
    channels: int = 1  # more than one only for probabilities
    # Set for PNG, TIFF and JPEG, whose 8-bit values may be gray levels rather than ids.
    picture: Literal["lossless", "lossy"] | None = None
    palette: np.ndarray | None = None  # (n, 3) colors, where the values are indices into them
    scale: tuple[float, float] = (1.0, 0.0)  # value = stored * scale[0] + scale[1]
    # Opens another level of the pyramid that this volume may belong to.
    open_level: Callable[..., "Segmentation"] | None = None
    # A cause and a remedy, where the format suggests why the shape differs from the reference's.
    shape_advice: tuple[str, str] | None = None
    # A cause and a remedy, where the grid is good for overlap but not for distances.
    distance_problem: tuple[str, str] | None = None
    # Set where the header omits the distance between slices, so that `grid` holds an estimate.
    has_estimated_step: bool = False
    # An array of shape (1, n, height, width), whose n planes may be slices or channels.
    has_batch_axis: bool = False
    has_declared_axes: bool = False  # the caller said which axis holds channels, as in a `Scorer`
    frame_of_reference: str = ""  # DICOM's FrameOfReferenceUID, where the file states it

    def fit_slice_step(self, other: Grid | None) -> bool:
        """Replace the estimate by the step of `other` if the slices fit it, or else restore it."""
        return False

    def allow_missing_value(self, id: int) -> None:
        """Read `id` as a label id, even if the format's metadata marks it as missing data."""
        return

    @property
    def rounding(self) -> float:
        """The tolerance for rounding a value to a label id; scaling errs by up to half a step."""
        step = 0.0 if self.dtype.kind == "f" else abs(self.scale[0])
        return min(0.01 + step / 2, 0.25) if step < 1 else 0.01


class StreamVolume(Volume):
    """A volume that is read sequentially."""

    @abstractmethod
    def iterate_buffers(self) -> Iterator[np.ndarray]:
        """Yield all voxels in storage order, channel by channel, as contiguous 1D arrays.

        A buffer is valid until the next is requested. Length and checksum are verified before
        the iterator ends.
        """

    def iterate_channel_buffers(self) -> Iterator[tuple[int, int, np.ndarray]]:
        """Yield the buffers, split between channels, each with its channel and offset in that."""
        position, voxel_count = 0, self.grid.voxels
        for buffer in self.iterate_buffers():
            while len(buffer):
                channel, offset = divmod(position, voxel_count)
                head, buffer = buffer[: voxel_count - offset], buffer[voxel_count - offset :]
                position += len(head)
                yield channel, offset, head


class ArrayVolume(StreamVolume):
    """A volume in memory, of which any part can be read."""

    array: np.ndarray  # (channels, *grid.shape); a view, which need not be contiguous

    def __init__(self, array: np.ndarray, grid: Grid, name: str) -> None:
        self.array = array
        self.grid = grid
        self.name = name
        self.dtype = array.dtype
        self.channels = len(array)

    def iterate_buffers(self) -> Iterator[np.ndarray]:
        for channel in self.array:
            yield from iterate_flat_buffers(channel)


def iterate_flat_buffers(array: np.ndarray, buffer_bytes: int = 1 << 19) -> Iterator[np.ndarray]:
    """Yield the values of `array` in C order; a strided one is copied `buffer_bytes` at a time."""
    if array.flags.c_contiguous or array.nbytes <= buffer_bytes:
        yield np.ascontiguousarray(array).reshape(-1)
        return
    row_count = buffer_bytes * len(array) // array.nbytes
    for start in range(0, len(array), row_count or 1):
        yield from iterate_flat_buffers(
            array[start : start + row_count] if row_count else array[start], buffer_bytes
        )


class ChunkedVolume(Volume):
    """A volume whose chunks can be read in any order, by several threads.

    Its pickle contains its location, but neither its data nor its list of chunks.
    """

    chunk_shape: Triple
    fill: float  # the stored value of every voxel of a chunk that is not stored

    @property
    def is_huge_and_dense(self) -> bool:
        """Whether each task should find its own chunks, because listing all would take long."""
        return False

    def select_stored_chunks(self, indices: np.ndarray, channel: int = 0) -> np.ndarray:
        """Return those of `indices` that are stored. Only a huge and dense volume supports it."""
        raise NotImplementedError

    @abstractmethod
    def list_stored_chunks(self, channel: int = 0) -> np.ndarray:
        """Return the (n, 3) int64 indices of the chunks that may differ from the fill value."""

    @abstractmethod
    def read(self, indices: np.ndarray, channel: int = 0) -> Iterator[tuple[Triple, np.ndarray]]:
        """Yield (index, chunk) for `indices`, in any order, with few chunks in memory at once.

        A chunk is a C-ordered 3D array, valid until the next is requested. It may extend past the
        grid's edge, with any values there. A chunk that is not stored is skipped,
        unless it is known to be lost, which is an InputError.
        """


@dataclass(frozen=True)
class Layer:
    """A volume and what its values mean. Labels in different layers may overlap."""

    volume: Volume
    names: Mapping[int, str] = field(default_factory=dict)
    structure: str | None = None  # set where the layer is one mask: every non-zero voxel is this
    cropped: bool = False  # by design it may cover only a part of the reference's grid
    number: int | None = None  # the file's segment number, where the layer is one structure
    is_annotated: bool = True  # False for a structure that is named, but was not drawn
    is_rasterized: bool = False  # its voxels were filled from a structure set's contours


@dataclass(frozen=True)
class Segmentation:
    """The layers of one reference or prediction."""

    name: str
    layers: tuple[Layer, ...]  # at least one; the first gives a reference's grid
    by_name: bool = False  # its ids are arbitrary, so its labels are matched by name
    notes: tuple[str, ...] = ()
    # Stored by `convert --labels`. A reference's values apply unless options override them.
    ignore: int | None = None
    regions: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # every label, in order
    has_region_channels: bool = False  # nnU-Net's regions_class_order: one sigmoid per region
    is_frame: bool = False  # one time point of a series
    slice_numbers: tuple[int, ...] = ()  # of a stack of 2D files
    # A reference's scan as it was given, and once `attach_scan` has opened it.
    images: Source | None = None
    scan: Volume | None = None

    @property
    def grid(self) -> Grid:
        return self.layers[0].volume.grid


@dataclass(frozen=True)
class SourceWithImages:
    """A reference together with its scan, which `open_input` accepts like any other source."""

    source: Source
    images: Source


def add_images(source: Source, images: Source | None) -> Source:
    return source if images is None else SourceWithImages(source, images)


def to_triple(values: Iterable[Value]) -> tuple[Value, Value, Value]:
    first, second, third = values
    return first, second, third


def unify_separators(name: str) -> str:
    """Normalize case and Unicode, but keep separators: `Optic-Nerve Lt` is `optic_nerve_lt`."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip().casefold())


def normalize_name(name: str) -> str:
    """Normalize case, Unicode and separators: `Optic-Nerve Lt` is `opticnervelt`."""
    # A separator between digits, or a minus sign, stays: `rib_1_1` is not `rib_11`.
    return re.sub(r"(?<=\D)_|_(?!\d)", "", unify_separators(name))
