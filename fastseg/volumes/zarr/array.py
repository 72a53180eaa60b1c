"""A Zarr array as a volume: lists the chunks that are stored, and decodes only those."""

import math
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from fastseg.errors import ExecutionError, InputError
from fastseg.volumes.limits import MAX_LAYERS, check_limit, check_shape
from fastseg.volumes.model import ChunkedVolume, Triple
from fastseg.volumes.zarr.axes import AxisMap
from fastseg.volumes.zarr.cf_encoding import check_packing, parse_missing_values
from fastseg.volumes.zarr.codecs import strip_checksum
from fastseg.volumes.zarr.files import ByteRange, StoreFiles
from fastseg.volumes.zarr.layout import (
    ABSENT_CHUNK,
    Node,
    read_layout,
    read_node,
    translate_metadata_errors,
)
from fastseg.volumes.zarr.record import parse_recorded_chunks

MAX_UNLISTED_FILES = 1 << 24  # each costs a request
_MIN_HUGE_CHUNKS = 1 << 17  # listing them and planning their blocks takes about two seconds
_MIN_DENSITY = 1 / 8  # at which looking for the absent chunks costs less than scoring the others
_SAMPLE_SIZE = 64
_SPAN_GAP = 1 << 16  # bytes; inner chunks with a smaller gap share a request
_SPAN_BYTES = 1 << 22  # the size after which a new request starts
_CHUNK_KEY_PATTERN = re.compile(r"^(?:c|(?:c[./])?\d+(?:[./]\d+)*)$", re.MULTILINE)


class ZarrArray:
    """The chunks of an array with any number of axes, by their indices in the array's order."""

    def __init__(self, files: StoreFiles, prefix: str, node: Node, name: str) -> None:
        self.files = files
        self.prefix = prefix
        self.name = name
        self.layout = read_layout(node.array)
        check_packing(node, self.layout, name)
        self.missing_values = parse_missing_values(node, self.layout)
        self._recorded = parse_recorded_chunks(node.attributes, self.layout, name)

    def __getstate__(self) -> dict[str, Any]:
        cached = "_recorded", "stored_chunks"
        return {key: value for key, value in vars(self).items() if key not in cached}

    @cached_property
    def _recorded(self) -> np.ndarray:
        """The flat indices of the chunks that `convert` wrote, read again after unpickling."""
        with translate_metadata_errors(self.name):
            # On a worker that lacks the store, every chunk would otherwise be background.
            if (node := read_node(self.files, self.prefix)) is None:
                raise self._make_deleted_file_error("its metadata")
            return parse_recorded_chunks(node.attributes, self.layout, self.name)

    @cached_property
    def is_huge_and_dense(self) -> bool:
        """Decided from a fixed sample of chunks. No score depends on it."""
        counts = self.layout.chunks
        if math.prod(counts) < _MIN_HUGE_CHUNKS or not self.files.can_list:
            return False
        sample = np.random.default_rng(0).integers(counts, size=(_SAMPLE_SIZE, len(counts)))
        return bool(self.find_stored(sample).mean() >= _MIN_DENSITY)

    def find_stored(self, indices: np.ndarray) -> np.ndarray:
        """Return whether each chunk exists, without listing any directory."""
        layout, sharding = self.layout, self.layout.sharding
        file_indices, inner = np.divmod(indices, sharding.chunks if sharding else 1)
        file_indices, groups = np.unique(file_indices, axis=0, return_inverse=True)
        keys = [self.prefix + layout.format_key(index) for index in file_indices.tolist()]
        contents = self.files.read_all([ByteRange(key, 1, 0) for key in keys])
        exists = np.array([data is not None for data in contents], bool)
        is_stored = exists[groups := groups.ravel()]
        if sharding:
            tables = self._read_shard_indices(file_indices[exists].tolist())
            for group, table in zip(np.flatnonzero(exists), tables, strict=True):
                offsets = table[tuple(inner[groups == group].T)][:, 0]
                is_stored[groups == group] = offsets != ABSENT_CHUNK
        flat = np.ravel_multi_index(tuple(indices.T), layout.chunks)
        if len(lost := indices[~is_stored & _is_in_sorted(flat, self._recorded)]):
            raise self._make_lost_chunk_error(lost[0].tolist())
        return is_stored

    @cached_property
    def stored_chunks(self) -> np.ndarray:
        """The indices of existing chunks, or of all possible ones if keys cannot be listed."""
        indices = self._list_files()
        if sharding := self.layout.sharding:
            inner = [np.empty((0, indices.shape[1]), np.int64)]
            tables = self._read_shard_indices(indices.tolist())
            for shard, table in zip(indices, tables, strict=True):
                inner.append(np.argwhere(table[..., 0] != ABSENT_CHUNK) + shard * sharding.chunks)
            indices = np.concatenate(inner)
        indices = indices[(indices < self.layout.chunks).all(axis=1)]
        flat = np.ravel_multi_index(tuple(indices.T), self.layout.chunks)
        order = np.argsort(flat)
        if len(lost := self._recorded[~_is_in_sorted(self._recorded, flat[order])]):
            raise self._make_lost_chunk_error(
                np.array(np.unravel_index(lost[0], self.layout.chunks)).tolist()
            )
        return indices[order]

    def read(self, indices: list[list[int]]) -> Iterator[tuple[int, np.ndarray]]:
        """Yield chunks in storage order, each with its position in `indices`."""
        if not indices:
            return
        with translate_metadata_errors(self.name):
            try:
                decode = self.layout.codec.create_decoder()
            except Exception as error:
                self._raise_environment_error(error)
                raise
        read_encoded = self._read_inner_chunks if self.layout.sharding else self._read_chunk_files
        for position, data in read_encoded(indices):
            if data is None:
                self._check_missing_chunk(indices[position])
                continue
            try:
                chunk = decode(data)
            except Exception as error:  # each codec has errors of its own
                self._raise_environment_error(error)
                raise self._make_corruption_error(
                    self._describe_chunk(indices[position]), error
                ) from error
            yield position, chunk

    def read_vector(self) -> np.ndarray:
        """Read all values of a 1D array."""
        layout = self.layout
        values = np.full((*layout.chunks, *layout.codec.shape), layout.fill, layout.codec.dtype)
        indices = self.stored_chunks.tolist()
        for position, chunk in self.read(indices):
            values[indices[position][0]] = chunk
        return values.ravel()[: layout.shape[0]]

    def _raise_environment_error(self, error: Exception) -> None:
        """Raise ExecutionError unless the stored bytes can have caused the decoder's `error`."""
        # zarr and numcodecs each have an UnknownCodecError, and a plugin may fail to import.
        if isinstance(error, ImportError) or type(error).__name__ == "UnknownCodecError":
            raise ExecutionError(
                f"{self.name}: it requires a codec that is not installed ({error})."
                " Install the package that provides it, or save the store with zstd."
            ) from error
        if isinstance(error, MemoryError | NameError | AttributeError | AssertionError):
            raise ExecutionError(f"{self.name}: decoding failed ({error!r}).") from error

    def _list_files(self) -> np.ndarray:
        layout = self.layout
        ndim = len(layout.shape)
        depth = layout.format_key([0] * ndim).count("/") + 1
        keys = self.files.list_keys(self.prefix, depth)
        if keys is None:
            chunks_per_file = layout.sharding.chunks if layout.sharding else 1
            counts = (-(-np.array(layout.chunks) // chunks_per_file)).tolist()
            if math.prod(counts) > MAX_UNLISTED_FILES:
                raise InputError(
                    self.name,
                    f"its keys cannot be listed, and {math.prod(counts):,} are too many to request",
                    "Download it, or use a URL that can be listed, such as s3://",
                )
            indices = np.indices(counts).reshape(ndim, -1).T
            if not layout.is_separator_declared and ndim > 1:
                self._check_separator(indices)
            return indices
        names = _CHUNK_KEY_PATTERN.findall("\n".join(dict.fromkeys(keys)))
        number = r"(?:0|[1-9]\d{0,17})"
        pattern = re.compile(
            re.escape(layout.key_prefix) + re.escape(layout.separator).join([number] * ndim)
        )
        for name in names:
            if not pattern.fullmatch(name):
                raise self._make_key_error(name)
        digits = " ".join(names).replace("c", "").replace(layout.separator, " ")
        return np.array(digits.split(), np.int64).reshape(-1, ndim)

    def _check_separator(self, indices: np.ndarray) -> None:
        """Without a listing, chunks under the other separator would all read as background."""
        for batch in np.array_split(indices, -(-len(indices) // 8)):
            keys = [separator.join(map(str, index)) for index in batch for separator in "./"]
            contents = self.files.read_all([ByteRange(self.prefix + key, 1, 0) for key in keys])
            existing_keys = [
                key for key, data in zip(keys, contents, strict=True) if data is not None
            ]
            if nested := [key for key in existing_keys if "/" in key]:
                raise self._make_key_error(nested[0])
            if existing_keys:
                return

    def _make_key_error(self, key: str) -> InputError:
        expected = self.layout.format_key([0] * len(self.layout.shape))
        separator = "." if self.layout.separator == "/" else "/"
        field = "separator" if self.layout.key_prefix else "dimension_separator"
        return InputError(
            self.name,
            f"it contains the chunk key {key}, but its metadata declares keys like {expected}",
            f'Set "{field}": "{separator}" in the metadata, or save the store again',
        )

    def _read_chunk_files(self, indices: list[list[int]]) -> Iterator[tuple[int, bytes | None]]:
        max_encoded_bytes, key = self.layout.codec.max_encoded_bytes, self.layout.format_key
        byte_ranges = [ByteRange(self.prefix + key(index), max_encoded_bytes) for index in indices]
        return enumerate(self.files.read_all(byte_ranges))

    def _read_inner_chunks(self, indices: list[list[int]]) -> Iterator[tuple[int, bytes | None]]:
        assert self.layout.sharding
        shards, inner_indices = np.divmod(indices, self.layout.sharding.chunks)
        members: dict[tuple[int, ...], list[int]] = {}
        for position, shard in enumerate(shards.tolist()):
            members.setdefault(tuple(shard), []).append(position)
        byte_ranges, contents = [], []
        tables = self._read_shard_indices([list(shard) for shard in members])
        for (shard, positions), table in zip(members.items(), tables, strict=True):
            entries = sorted(
                zip(*table[tuple(inner_indices[positions].T)].T.tolist(), positions, strict=True)
            )
            yield from ((position, None) for start, _, position in entries if start == ABSENT_CHUNK)
            for span in _group_byte_ranges(
                [entry for entry in entries if entry[0] != ABSENT_CHUNK]
            ):
                first, end = span[0][0], max(start + length for start, length, _ in span)
                byte_ranges.append(
                    ByteRange(self.prefix + self.layout.format_key(list(shard)), end - first, first)
                )
                contents.append(span)
        for byte_range, span, data in zip(
            byte_ranges, contents, self.files.read_all(byte_ranges), strict=True
        ):
            if data is None or len(data) != byte_range.length:
                reason = f"truncated: expected {byte_range.length} bytes, got {len(data or ())}"
                raise self._make_corruption_error(f"shard {byte_range.key}", reason)
            for start, length, position in span:
                yield position, data[start - span[0][0] : start - span[0][0] + length]

    def _read_shard_indices(self, shards: list[list[int]]) -> Iterator[np.ndarray]:
        """Yield, for each shard, the offset and length of each of its chunks."""
        sharding = self.layout.sharding
        assert sharding
        length = 16 * math.prod(sharding.chunks) + 4 * sharding.has_index_checksum
        start = 0 if sharding.is_index_first else -length
        byte_ranges = [
            ByteRange(self.prefix + self.layout.format_key(shard), length, start)
            for shard in shards
        ]
        for byte_range, data in zip(byte_ranges, self.files.read_all(byte_ranges), strict=True):
            if data is None:
                if self.files.can_list:
                    raise self._make_deleted_file_error(f"shard {byte_range.key}")
                yield np.broadcast_to(np.uint64(ABSENT_CHUNK), (*sharding.chunks, 2))
                continue
            try:
                if len(data) != length:
                    raise ValueError(f"truncated: expected {length} bytes, got {len(data)}")
                data = strip_checksum(data) if sharding.has_index_checksum else data
                table = np.frombuffer(data, sharding.index_dtype).reshape(-1, 2)
                used = table[(table != ABSENT_CHUNK).any(axis=1)]
                if (
                    used >= np.array([1 << 62, self.layout.codec.max_encoded_bytes], np.uint64)
                ).any():
                    raise ValueError("an offset or length is out of range")
            except ValueError as error:
                raise self._make_corruption_error(
                    f"the index of shard {byte_range.key}", error
                ) from error
            yield table.reshape(*sharding.chunks, 2)

    def _check_missing_chunk(self, index: list[int]) -> None:
        """Raise InputError if a listing or the record says that this absent chunk exists."""
        if self.files.can_list or self.layout.sharding:
            raise self._make_deleted_file_error(self._describe_chunk(index))
        if _is_in_sorted(np.ravel_multi_index(index, self.layout.chunks), self._recorded):
            raise self._make_lost_chunk_error(index)

    def _describe_chunk(self, index: list[int]) -> str:
        if sharding := self.layout.sharding:
            shard = np.floor_divide(index, sharding.chunks).tolist()
            return f"chunk {tuple(index)} in {self.prefix}{self.layout.format_key(shard)}"
        return f"chunk {self.prefix}{self.layout.format_key(index)}"

    def _make_corruption_error(self, subject: str, reason: object) -> InputError:
        return InputError(
            self.name, f"{subject} is corrupt ({reason})", "Copy or save the store again"
        )

    def _make_deleted_file_error(self, subject: str) -> InputError:
        return InputError(
            self.name,
            f"{subject} was listed, but is missing",
            "Run again once nothing is writing to the store, or copy it again",
        )

    def _make_lost_chunk_error(self, index: list[int]) -> InputError:
        return InputError(
            self.name,
            f"{self._describe_chunk(index)} was written, but is missing",
            "Copy the store again, or convert its source again",
        )


def _is_in_sorted(values: Any, ordered: np.ndarray) -> np.ndarray:
    return ordered.searchsorted(values) != ordered.searchsorted(values, "right")


def _group_byte_ranges(entries: list[tuple[int, int, int]]) -> list[list[tuple[int, int, int]]]:
    """Group sorted (start, length, position) entries that one request should read."""
    spans: list[list[tuple[int, int, int]]] = []
    for entry in entries:
        span = spans[-1] if spans else None
        if span and entry[0] <= min(sum(span[-1][:2]) + _SPAN_GAP, span[0][0] + _SPAN_BYTES):
            span.append(entry)
        else:
            spans.append([entry])
    return spans


class ZarrVolume(ChunkedVolume):
    def __init__(self, array: ZarrArray, space: list[int], channel_axis: int | None) -> None:
        shape, codec = array.layout.shape, array.layout.codec
        self.array = array
        self.name = array.name
        self.dtype = codec.dtype
        self.fill = array.layout.fill
        self._axes = AxisMap(codec.order, space, channel_axis, codec.shape)
        self.grid = self._axes.make_grid(shape)
        self.channels = self._axes.count_channels(shape)
        self.chunk_shape = self._axes.select_spatial(codec.shape)
        check_shape(self.grid.shape, self.name)
        check_limit(self.channels, MAX_LAYERS, "channels", self.name)

    @property
    def is_huge_and_dense(self) -> bool:
        return self.fill not in self.array.missing_values and self.array.is_huge_and_dense

    def allow_missing_value(self, id: int) -> None:
        self.array.missing_values = [value for value in self.array.missing_values if value != id]

    def select_stored_chunks(self, indices: np.ndarray, channel: int = 0) -> np.ndarray:
        array_indices = np.array(self._axes.to_array_indices(indices, channel))
        return indices[self.array.find_stored(array_indices)]

    def list_stored_chunks(self, channel: int = 0) -> np.ndarray:
        indices = self._axes.to_volume_indices(self.array.stored_chunks, channel)
        if len(indices) < math.prod(self._axes.select_spatial(self.array.layout.chunks)):
            self._check_missing_values(self.fill)
        return indices

    def read(self, indices: np.ndarray, channel: int = 0) -> Iterator[tuple[Triple, np.ndarray]]:
        """A chunk that `list_stored_chunks` returned and that is then not found is an error."""
        triples, selection = indices.tolist(), self._axes.make_channel_index(channel)
        shape, read_count = self._axes.select_spatial(self.array.layout.shape), 0
        for position, stored in self.array.read(self._axes.to_array_indices(indices, channel)):
            chunk = np.ascontiguousarray(stored[selection])
            if self.array.missing_values:  # beyond the array's edge, a chunk holds the fill value
                extent = shape - indices[position] * self.chunk_shape
                self._check_missing_values(chunk[tuple(map(slice, extent))])
            read_count += 1
            yield tuple(triples[position]), chunk
        if read_count < len(indices):
            self._check_missing_values(self.fill)

    def _check_missing_values(self, values: np.ndarray | float) -> None:
        for missing_value in self.array.missing_values:
            if np.any(values == missing_value):
                raise InputError(
                    self.name,
                    f"it holds {missing_value:g}, its _FillValue or missing_value, which marks"
                    " voxels without data",
                    "To score it as a label map, give that id to --ignore or --background; or open"
                    " it with xarray and pass array.fillna(0)",
                )
