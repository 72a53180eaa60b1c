"""Reading Zarr in several layouts, against tensorstore and zarr.

Both sides open the store, decode it and count the voxels that are not zero. fastseg does so on one
thread, since scoring reads several stores or blocks at once. tensorstore defaults to every core.
"""

import itertools
import operator
from functools import partial

import numcodecs
import numpy as np
import pytest
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec, GzipCodec, ZstdCodec
from zarr.storage import LocalStore, ZipStore

from bench.pairs import make_organ_pair
from bench.peers import is_installed
from bench.saving import Target
from fastseg.cohort.conversion import convert
from fastseg.volumes.opening import open_input

CUBE = (64, 64, 64)
LAYOUTS = {
    "as fastseg convert writes it": None,
    "32³ chunks, zstd": {"chunks": (32, 32, 32)},
    "64³ chunks, zstd": {"chunks": CUBE},
    "128³ chunks, zstd": {"chunks": (128, 128, 128)},
    "slices, zstd": {"chunks": (1, 512, 512)},
    "64³ chunks, Blosc LZ4": {"chunks": CUBE, "compressors": BloscCodec(cname="lz4")},
    "64³ chunks, gzip": {"chunks": CUBE, "compressors": GzipCodec()},
    "64³ chunks in shards": {"chunks": CUBE, "shards": (256, 256, 256)},
    "64³ chunks in a zip": {"chunks": CUBE},
    "Zarr 2, Blosc": {"chunks": CUBE, "zarr_format": 2, "compressors": numcodecs.Blosc()},
    "a checksum inside zstd": {"chunks": CUBE, "compressors": [Crc32cCodec(), ZstdCodec()]},
    "two compressors, which fastseg leaves to zarr": {
        "chunks": CUBE,
        "compressors": [GzipCodec(), ZstdCodec()],
    },
}


@pytest.fixture(scope="module")
def labels(smoke):
    return make_organ_pair(
        "CT", (24, 48, 48) if smoke else (160, 512, 512), 8, (2.5, 1.0, 1.0)
    ).reference


def open_store(path, mode):
    return ZipStore(path, mode=mode) if path.suffix == ".zip" else LocalStore(path)


def count_with_fastseg(path):
    volume = open_input(path).layers[0].volume
    return sum(np.count_nonzero(chunk) for _, chunk in volume.read(volume.list_stored_chunks()))


def count_with_zarr(path):
    with open_store(path, "r") as store:
        node = zarr.open(store, mode="r")
        return np.count_nonzero((node["0"] if isinstance(node, zarr.Group) else node)[...])


def count_with_tensorstore(path, chunk_slices, context=None):
    """Only the stored chunks are read, and listing them is not timed."""
    import tensorstore

    array = tensorstore.open(
        f"{path.as_uri()}/|auto", read=True, context=tensorstore.Context(context or {})
    ).result()
    futures = [array[slices].read() for slices in chunk_slices]
    return sum(np.count_nonzero(future.result()) for future in futures)


def list_stored_slices(path):
    array = zarr.open_array(path, mode="r")
    values = array[...]
    slices_by_axis = (
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(array.shape, array.chunks, strict=True)
    )
    return [slices for slices in itertools.product(*slices_by_axis) if values[slices].any()]


@pytest.mark.parametrize("case", LAYOUTS)
def test_reading_zarr(compare, tmp_path, labels, case):
    path = tmp_path / ("labels.zip" if "a zip" in case else "labels.zarr")
    if LAYOUTS[case] is None:
        convert(labels, path)
    else:
        with open_store(path, "w") as store:
            zarr.create_array(store, data=labels, **LAYOUTS[case])
    calls = {"fastseg": partial(count_with_fastseg, path), "zarr": partial(count_with_zarr, path)}
    if is_installed("tensorstore") and path.is_dir():
        array_path = path / "0" if LAYOUTS[case] is None else path
        chunk_slices = list_stored_slices(array_path)
        calls["tensorstore"] = partial(count_with_tensorstore, array_path, chunk_slices)
        one_thread = {"data_copy_concurrency": {"limit": 1}}
        calls["tensorstore, one decoding thread"] = partial(calls["tensorstore"], one_thread)
    counted = compare(
        "Reading one Zarr store",
        case,
        calls,
        agree=operator.eq,
        voxels=labels.size,
        targets=[Target(1, minimum=1)],
    )
    assert counted == np.count_nonzero(labels)
