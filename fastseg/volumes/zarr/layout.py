"""The metadata of Zarr 2 and 3, read here because importing zarr takes longer than most cases."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastseg.errors import FastsegError, InputError
from fastseg.volumes.files import LFS_POINTER
from fastseg.volumes.limits import MAX_HEADER_BYTES
from fastseg.volumes.zarr.codecs import ChunkCodec
from fastseg.volumes.zarr.files import ByteRange, StoreFiles

MAX_CHUNK_BYTES = (1 << 31) - (1 << 20)  # about the most that Blosc or one read can take
MAX_OVERHANG_BYTES = 1 << 28  # a larger chunk may be at most 8 times the size of its array
MAX_CHUNKS = 1 << 32
MAX_CHUNKS_PER_SHARD = 1 << 22
ABSENT_CHUNK = 2**64 - 1  # its offset and length in a shard's index

# These run code that the store supplies, or build objects of any size from a few bytes.
_UNSAFE_CODECS = {"pickle", "json2", "msgpack2", "vlen-array", "vlen-bytes", "vlen-utf8"}
_NUMERIC_TYPES = r"[<>|][biuf][1248]|bool|(u?int|float)(8|16|32|64)"
_ARRAY_FIELDS = {
    *("zarr_format", "node_type", "shape", "data_type", "chunk_grid", "chunk_key_encoding"),
    *("fill_value", "codecs", "attributes", "storage_transformers", "dimension_names"),
}


class Node(NamedTuple):
    """An array or a group."""

    array: dict[str, Any] | None  # its metadata, if it is an array
    attributes: dict[str, Any]

    @property
    def ome(self) -> dict[str, Any]:
        """The OME-Zarr metadata, which versions before 0.5 store at the top level."""
        return self.attributes.get("ome", self.attributes)


@dataclass(frozen=True)
class Sharding:
    chunks: tuple[int, ...]  # in a shard, along each axis
    is_index_first: bool
    index_dtype: str
    has_index_checksum: bool


@dataclass(frozen=True)
class Layout:
    """The mapping from an array's chunks to keys and bytes."""

    shape: tuple[int, ...]
    fill: float
    codec: ChunkCodec  # of a chunk; with shards, of an inner chunk
    key_prefix: str
    separator: str
    sharding: Sharding | None = None
    is_separator_declared: bool = True  # early writers of Zarr 2 left it out, even where it was "/"

    @property
    def chunks(self) -> tuple[int, ...]:
        """The chunk count along each axis."""
        return tuple(-(-n // size) for n, size in zip(self.shape, self.codec.shape, strict=True))

    def format_key(self, index: list[int]) -> str:
        return self.key_prefix + self.separator.join(map(str, index))


@contextmanager
def translate_metadata_errors(name: str) -> Iterator[None]:
    """Raise InputError for metadata with a missing field or a field of the wrong type."""
    try:
        yield
    except FastsegError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        detail = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(
            name,
            f"its Zarr metadata is damaged or not supported ({detail})",
            "Copy the store again, or save it again with zarr's defaults",
        ) from error


def read_node(files: StoreFiles, prefix: str) -> Node | None:
    if (document := _read_json(files, prefix + "zarr.json")) is not None:
        is_array = {"array": True, "group": False}[document["node_type"]]
        return Node(document if is_array else None, document.get("attributes") or {})
    if (document := _read_json(files, prefix + ".zarray")) is not None:
        return Node(document, _read_json(files, prefix + ".zattrs") or {})
    if (attributes := _read_json(files, prefix + ".zattrs")) is not None:
        return Node(None, attributes)
    return None if _read_json(files, prefix + ".zgroup") is None else Node(None, {})


def read_consolidated(files: StoreFiles, prefix: str) -> dict[str, Any]:
    """Return the consolidated metadata of a group's members, by the keys of their own documents."""
    if document := _read_json(files, prefix + "zarr.json"):
        members = (document.get("consolidated_metadata") or {}).get("metadata", {})
        return {f"{prefix}{path}/zarr.json": member for path, member in members.items()}
    members = (_read_json(files, prefix + ".zmetadata") or {}).get("metadata", {})
    return {prefix + key: member for key, member in members.items()}


def _read_json(files: StoreFiles, key: str) -> dict[str, Any] | None:
    data = files.read(ByteRange(key, MAX_HEADER_BYTES + 1))
    if data is None:
        return files.consolidated.get(key)
    if len(data) > MAX_HEADER_BYTES:
        raise ValueError(f"{key} is larger than the limit of {MAX_HEADER_BYTES >> 20} MiB")
    if data.startswith(LFS_POINTER):
        raise InputError(files.name, f"{key} is a Git LFS pointer", "Run `git lfs pull`")
    try:
        return dict(json.loads(data))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{key} is not JSON: {error}") from error


def read_layout(document: dict[str, Any] | None) -> Layout:
    if document is None:
        raise ValueError("expected an array, got a group")
    layout = (
        _parse_v2_layout(document) if document["zarr_format"] == 2 else _parse_v3_layout(document)
    )
    codec = layout.codec
    if layout.separator not in (".", "/"):
        raise ValueError(f"separator must be '.' or '/', got {layout.separator!r}")
    array_bytes = math.prod(layout.shape) * codec.dtype.itemsize
    if codec.nbytes > min(MAX_CHUNK_BYTES, max(MAX_OVERHANG_BYTES, 8 * array_bytes)):
        raise ValueError(f"chunks of {codec.shape} are too large for the shape {layout.shape}")
    if math.prod(layout.chunks) > MAX_CHUNKS:
        raise ValueError(f"{layout.shape} in chunks of {codec.shape} is over 2^32 chunks")
    return layout


def _parse_v2_layout(document: dict[str, Any]) -> Layout:
    shape = _parse_shape(document["shape"])
    chunk = _parse_shape(document["chunks"], len(shape))
    dtype = _parse_dtype(document["dtype"])
    order = tuple(range(len(shape)))[:: {"C": 1, "F": -1}[document["order"]]]
    codecs = [*(document.get("filters") or ()), document["compressor"]]
    steps = tuple(_parse_codec_name(codec["id"], codec) for codec in codecs if codec)
    chunk_document = document | {"shape": chunk, "dimension_separator": "/"}
    codec = ChunkCodec(chunk, dtype, order, steps, chunk_document)
    separator = document.get("dimension_separator")
    fill = _parse_fill_value(document["fill_value"], dtype)
    return Layout(shape, fill, codec, "", separator or ".", None, bool(separator))


def _parse_v3_layout(document: dict[str, Any]) -> Layout:
    for field in document.keys() - _ARRAY_FIELDS:
        if not isinstance(document[field], dict) or document[field].get("must_understand", True):
            raise ValueError(f"unknown required field {field!r}")
    if document.get("storage_transformers"):
        raise ValueError("storage transformers are not supported")
    grid, options = _split_named_config(document["chunk_grid"])
    if grid != "regular":
        raise ValueError(f"expected a regular chunk grid, got {grid!r}")
    shape = _parse_shape(document["shape"])
    chunk = _parse_shape(options["chunk_shape"], len(shape))
    codecs, sharding = document["codecs"], None
    name, options = _split_named_config(codecs[0])
    if name == "sharding_indexed" and len(codecs) == 1:
        inner = _parse_shape(options["chunk_shape"], len(shape))
        if sharding := _parse_sharding(chunk, inner, options):
            chunk, codecs = inner, options["codecs"]
    codec = _parse_v3_codec(document, chunk, codecs)
    keys, options = _split_named_config(document["chunk_key_encoding"])
    separator = options.get("separator", {"default": "/", "v2": "."}[keys])
    prefix = "c" + separator if keys == "default" else ""
    fill = _parse_fill_value(document["fill_value"], codec.dtype)
    return Layout(shape, fill, codec, prefix, separator, sharding)


def _parse_sharding(
    shard: tuple[int, ...], inner: tuple[int, ...], options: dict[str, Any]
) -> Sharding | None:
    """Return None for an unusual index encoding, for which zarr reads whole shards."""
    if any(outer % size for outer, size in zip(shard, inner, strict=True)):
        raise ValueError(f"chunks of {inner} do not divide shards of {shard}")
    chunks = tuple(outer // size for outer, size in zip(shard, inner, strict=True))
    if math.prod(chunks) > MAX_CHUNKS_PER_SHARD:
        raise ValueError(f"a shard contains over {MAX_CHUNKS_PER_SHARD:,} chunks")
    names, settings = zip(*map(_split_named_config, options["index_codecs"]), strict=True)
    if names not in (("bytes",), ("bytes", "crc32c")):
        return None
    first = {"start": True, "end": False}[options.get("index_location", "end")]
    return Sharding(chunks, first, _parse_byte_order(settings[0]) + "u8", "crc32c" in names)


def _parse_v3_codec(
    document: dict[str, Any], chunk: tuple[int, ...], codecs: list[Any]
) -> ChunkCodec:
    dtype = _parse_dtype(document["data_type"])
    order = tuple(range(len(chunk)))
    steps = []
    for name, options in map(_split_named_config, codecs):
        if name == "transpose":
            if sorted(options["order"]) != sorted(order):
                raise ValueError(f"invalid transposition order {options['order']}")
            order = tuple(order[axis] for axis in options["order"])
        elif name == "bytes":
            dtype = dtype.newbyteorder(_parse_byte_order(options))  # type: ignore[arg-type]
        else:
            steps.append(_parse_codec_name(name, options))
    chunk_document = document | {
        "shape": chunk,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
        "chunk_key_encoding": {"name": "default"},
        "codecs": codecs,
        "attributes": {},
    }
    return ChunkCodec(chunk, dtype, order, tuple(steps), chunk_document)


def _parse_codec_name(name: str, options: dict[str, Any]) -> str:
    for inner in [*options.get("codecs", ()), *options.get("index_codecs", ())]:
        _parse_codec_name(*_split_named_config(inner))
    if (name := name.removeprefix("numcodecs.")) in _UNSAFE_CODECS:
        raise ValueError(f"the codec {name} is not safe to run")
    # Two settings change what the bytes mean. Under another name, the codec is left to zarr.
    if (name == "crc32c" and options.get("location", "end") != "end") or (
        name == "lzma" and options.get("format") == 3
    ):
        return f"unusual {name}"
    return name


def _split_named_config(entry: str | dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if isinstance(entry, str):
        return entry, {}
    return entry["name"], entry.get("configuration") or {}


def _parse_byte_order(options: dict[str, Any]) -> str:
    return {"little": "<", "big": ">"}[options.get("endian") or "little"]


def _parse_shape(values: list[int], count: int | None = None) -> tuple[int, ...]:
    is_positive = all(type(value) is int and value > 0 for value in values)
    if not is_positive or count not in (None, len(values)):
        raise ValueError(f"the shape {values} is not one positive integer per axis")
    return tuple(values)


def is_numeric(document: dict[str, Any]) -> bool:
    return bool(re.fullmatch(_NUMERIC_TYPES, str(document.get("data_type") or document["dtype"])))


def _parse_dtype(name: Any) -> np.dtype:
    if not re.fullmatch(_NUMERIC_TYPES, str(name)):
        raise ValueError(f"values of type {name} are not labels or probabilities")
    return np.dtype(name)


def _parse_fill_value(value: Any, dtype: np.dtype) -> float:
    if isinstance(value, str) and value.startswith("0x"):
        return np.frombuffer(bytes.fromhex(value[2:]), dtype.newbyteorder(">")).item()
    return dtype.type(value or 0).item()
