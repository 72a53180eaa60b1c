import json
import pickle
import subprocess
import sys
import zipfile

import dask.array as da
import numcodecs
import numpy as np
import pytest
import zarr
from zarr import codecs

from fastseg.errors import ExecutionError, InputError
from fastseg.volumes.arrays import split_channels
from fastseg.volumes.formats.dask_array import open_dask
from fastseg.volumes.zarr.store import compute_zarr_fingerprint, open_zarr
from tests.volumes.zarr_stores import (
    list_chunk_files,
    make_blobs,
    open_volume,
    read_whole_array,
    save_array,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(specification|disables partial)")


def make_v2_options(compressor=None, **options):
    return {"zarr_format": 2, "compressors": compressor, **options}


def make_shard_options(inner, **options):
    shards = codecs.ShardingCodec(chunk_shape=(2, 5, 3), codecs=inner, **options)
    return {"serializer": shards, "compressors": None}


def make_numcodec_config(name, **configuration):
    return {"name": f"numcodecs.{name}", "configuration": configuration}


PLAIN = [codecs.BytesCodec()]
LAYOUTS = {
    "default": {},
    "raw": {"compressors": None},
    "gzip": {"compressors": codecs.GzipCodec()},
    "blosc": {"compressors": codecs.BloscCodec(cname="lz4", shuffle="bitshuffle")},
    "checksums": {"compressors": [codecs.ZstdCodec(checksum=True), codecs.Crc32cCodec()]},
    "checksum alone": {"compressors": codecs.Crc32cCodec()},
    "checksum inside": {"compressors": [codecs.Crc32cCodec(), codecs.ZstdCodec()]},
    "two compressors": {"compressors": [codecs.GzipCodec(), codecs.ZstdCodec()]},
    "big-endian": {"serializer": codecs.BytesCodec(endian="big")},
    "transposed": {"filters": codecs.TransposeCodec(order=(1, 2, 0))},
    "transposed twice": {
        "filters": [codecs.TransposeCodec(order=(1, 2, 0)), codecs.TransposeCodec(order=(0, 2, 1))]
    },
    "dotted keys": {"chunk_key_encoding": {"name": "default", "separator": "."}},
    "old keys": {"chunk_key_encoding": {"name": "v2", "separator": "."}},
    "delta": {"filters": [make_numcodec_config("delta", dtype="<i2")]},
    "numcodecs lz4": {"compressors": [make_numcodec_config("lz4")]},
    "shards": {"shards": (8, 10, 12)},
    "index first": make_shard_options(PLAIN, index_location="start"),
    "index unchecked": make_shard_options(PLAIN, index_codecs=PLAIN),
    "transposed in shards": make_shard_options([codecs.TransposeCodec(order=(2, 0, 1)), *PLAIN]),
    "nested shards": make_shard_options([codecs.ShardingCodec(chunk_shape=(1, 5, 3))]),
    "compressed shards": make_shard_options(PLAIN) | {"compressors": codecs.GzipCodec()},
    "v2 raw": make_v2_options(),
    "v2 blosc": make_v2_options(numcodecs.Blosc()),
    "v2 zstd, F order": make_v2_options(numcodecs.Zstd(), order="F"),
    "v2 zlib, nested": make_v2_options(
        numcodecs.Zlib(), chunk_key_encoding={"name": "v2", "separator": "/"}
    ),
    "v2 lz4": make_v2_options(numcodecs.LZ4()),
    "v2 bz2": make_v2_options(numcodecs.BZ2()),
    "v2 lzma": make_v2_options(numcodecs.LZMA()),
    "v2 delta, F order": make_v2_options(
        numcodecs.Zstd(), filters=[numcodecs.Delta("<i2")], order="F"
    ),
    "v2 no fill": make_v2_options(fill_value=None),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_round_trips_and_detects_truncation(tmp_path, layout):
    array = make_blobs(dtype="int16")
    save_array(tmp_path, array, **LAYOUTS[layout])
    np.testing.assert_array_equal(read_whole_array(open_volume(tmp_path)), array)
    file = list_chunk_files(tmp_path)[0]
    data = file.read_bytes()
    for length in (0, 3, len(data) // 2, len(data) - 1):
        file.write_bytes(data[:length])
        with pytest.raises(InputError, match="corrupt"):
            read_whole_array(open_volume(tmp_path))


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    ("dtype", "fill"),
    [("bool", True), ("i1", -3), (">u2", 7), ("u8", 2**63 + 1), ("f2", 2), (">f4", np.nan)],
)
def test_dtypes_and_fill_values_round_trip(tmp_path, zarr_format, dtype, fill):
    array = make_blobs(dtype=dtype, fill=fill)
    save_array(tmp_path, array, fill_value=fill, zarr_format=zarr_format)
    volume = open_volume(tmp_path)
    assert len(volume.list_stored_chunks()) < 36
    np.testing.assert_array_equal(read_whole_array(volume), array)


@pytest.mark.parametrize("shards", [None, (8, 10, 12)])
def test_only_stored_chunks_are_listed(tmp_path, shards):
    array = np.zeros((16, 20, 24), "uint8")
    array[0, 0, 0] = array[9, 6, 23] = 1
    save_array(tmp_path, array, shards=shards)
    assert open_volume(tmp_path).list_stored_chunks().tolist() == [[0, 0, 0], [2, 1, 3]]


@pytest.mark.parametrize("options", [{}, make_v2_options(order="F")])
@pytest.mark.parametrize(
    "shape", [(9, 13), (1, 9, 13), (1, 7, 9, 13), (7, 9, 13, 1), (1, 1, 1, 4, 1)]
)
def test_axes_match_those_of_the_array_in_memory(tmp_path, shape, options):
    array = make_blobs(shape)
    save_array(tmp_path, array, (4,) * len(shape), **options)
    expected = array.reshape(split_channels(shape, "")[1])
    np.testing.assert_array_equal(read_whole_array(open_volume(tmp_path)), expected)
    lazy = open_dask(da.from_array(array, 4), "lazy").layers[0].volume
    np.testing.assert_array_equal(read_whole_array(lazy), expected)


@pytest.mark.parametrize("options", [{}, make_v2_options(order="F"), {"shards": (4, 8, 5, 6)}])
def test_leading_axis_is_read_as_channels(tmp_path, options):
    array = make_blobs((3, 11, 14, 19), "float32") / 4
    save_array(tmp_path, array, (2, 4, 5, 6), **options)
    for volume in (open_volume(tmp_path), open_dask(da.from_array(array, 5), "").layers[0].volume):
        assert volume.channels == 3
        np.testing.assert_array_equal(
            [read_whole_array(volume, channel) for channel in range(3)], array
        )


@pytest.mark.parametrize("shards", [None, (8, 10, 12)])
def test_zarr_objects_zip_files_and_urls_read_the_same_voxels(tmp_path, shards):
    array = make_blobs()
    save_array(tmp_path / "a.zarr", array, shards=shards, name="deep/mask")
    with zarr.storage.ZipStore(tmp_path / "flat.zip", mode="w") as store:
        zarr.create_array(store, data=array, chunks=(4, 5, 6), shards=shards)
    with zipfile.ZipFile(tmp_path / "directory.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for file in (tmp_path / "a.zarr").rglob("*"):
            archive.write(file, file.relative_to(tmp_path))
    url = (tmp_path / "a.zarr/deep/mask").as_uri()
    save_array(f"memory://{tmp_path.name}", array, shards=shards)
    with zarr.storage.ZipStore(tmp_path / "flat.zip", mode="r") as store:
        for source in (
            tmp_path / "a.zarr",
            zarr.open_group(tmp_path / "a.zarr", mode="r"),
            zarr.open_array(tmp_path / "a.zarr", path="deep/mask", mode="r"),
            save_array({}, array, shards=shards),
            save_array({}, array, shards=shards, name="deep/mask"),
            zarr.open_array(store, mode="r"),
            tmp_path / "flat.zip",
            tmp_path / "directory.zip",
            tmp_path / "directory.zip/deep/mask",
            (tmp_path / "flat.zip").as_uri(),
            url,
            f"memory://{tmp_path.name}",
            zarr.open_array(url, mode="r"),
        ):
            volume = open_volume(source)
            np.testing.assert_array_equal(read_whole_array(volume), array)
            np.testing.assert_array_equal(
                read_whole_array(pickle.loads(pickle.dumps(volume))), array
            )


def test_pickled_volume_is_small_and_reads_without_listing(tmp_path, monkeypatch):
    save_array(tmp_path, np.ones((8, 8, 8), "uint8"), (2, 2, 2))
    volume = open_volume(tmp_path)
    before = pickle.dumps(volume)
    indices = volume.list_stored_chunks()
    assert len(pickle.dumps(volume)) == len(before) < 2000
    monkeypatch.setattr("os.scandir", None)
    monkeypatch.setattr("os.listdir", None)
    assert len(list(pickle.loads(before).read(indices[:5]))) == 5


def test_default_codecs_are_read_without_importing_zarr(tmp_path):
    save_array(tmp_path, make_blobs())
    script = (
        "import sys; from fastseg.volumes.opening import open_input;"
        "v = open_input(sys.argv[1]).layers[0].volume; assert list(v.read(v.list_stored_chunks()));"
        "assert not {'zarr', 'fsspec', 'dask', 'nibabel'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


@pytest.mark.parametrize("shards", [None, (8, 10, 12)])
def test_chunk_deleted_after_listing_raises_input_error(tmp_path, shards):
    save_array(tmp_path, make_blobs(), shards=shards)
    volume = open_volume(tmp_path)
    indices = volume.list_stored_chunks()
    list_chunk_files(tmp_path)[0].unlink()
    with pytest.raises(InputError, match="was listed, but is missing"):
        list(pickle.loads(pickle.dumps(volume)).read(indices))


@pytest.mark.parametrize("filters", [None, [numcodecs.Delta("u1")]])
@pytest.mark.parametrize("length", [119, 121, 1 << 22])
@pytest.mark.parametrize("name", ["zstd", "blosc", "lz4", "gzip", "bz2"])
def test_wrong_decoded_size_raises_input_error(tmp_path, name, length, filters):
    codec = numcodecs.get_codec({"id": name})
    save_array(tmp_path, np.ones((4, 5, 6), "uint8"), **make_v2_options(codec, filters=filters))
    (tmp_path / "0.0.0").write_bytes(codec.encode(np.ones(length, "uint8")))
    with pytest.raises(InputError, match="corrupt") as caught:
        read_whole_array(open_volume(tmp_path))
    assert length < 1000 or "reshape" not in str(caught.value)  # it was never inflated


@pytest.mark.parametrize("value", [0xA5, 0x5A])
def test_last_voxel_equal_to_the_zstd_sentinel_is_decoded(tmp_path, value):
    save_array(tmp_path, np.full((4, 5, 6), value, "uint8"))
    assert (read_whole_array(open_volume(tmp_path)) == value).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"chunks": [4096, 4096, 4096]}, "too large"),
        ({"chunks": [1024, 1024, 1024]}, "too large"),
        ({"chunks": [0, 5, 6]}, "shape"),
        ({"chunks": [4, 5]}, "shape"),
        ({"shape": [2**40] * 3}, "2\\^32 chunks"),
        ({"shape": [11]}, "shape"),
        ({"dtype": "|O"}, "not labels"),
        ({"fill_value": 300}, "damaged"),
        ({"compressor": {"id": "pickle"}}, "not safe"),
        ({"dimension_separator": "/"}, "separator"),
    ],
)
def test_invalid_metadata_raises_input_error(tmp_path, change, message):
    save_array(tmp_path, make_blobs(), **make_v2_options())
    file = tmp_path / ".zarray"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(InputError, match=message):
        read_whole_array(open_volume(tmp_path))


def test_undeclared_nested_keys_raise_input_error(tmp_path):
    save_array(tmp_path, make_blobs(), **LAYOUTS["v2 zlib, nested"])
    file = tmp_path / ".zarray"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"dimension_separator": None}))
    with pytest.raises(InputError, match="separator"):
        read_whole_array(open_volume(tmp_path))


@pytest.mark.parametrize("kind", ["checksums", "checksum inside", "shards", "zip"])
def test_corruption_under_a_checksum_never_changes_voxels(tmp_path, kind):
    array = make_blobs()
    options = LAYOUTS["checksums"] | LAYOUTS.get(kind, {})
    source = tmp_path / ("a.zip" if kind == "zip" else "a.zarr")
    if kind == "zip":
        with zarr.storage.ZipStore(source, mode="w") as store:
            zarr.create_array(store, data=array, chunks=(4, 5, 6), compressors=None)
    else:
        save_array(source, array, **options)
    file = source if kind == "zip" else list_chunk_files(source)[0]
    data, caught = file.read_bytes(), 0
    for position in range(0, len(data), 3):
        file.write_bytes(data[:position] + bytes([data[position] ^ 0x11]) + data[position + 1 :])
        try:
            np.testing.assert_array_equal(read_whole_array(open_volume(source)), array)
        except InputError:
            caught += 1
    assert caught > len(data) // 6


@pytest.mark.parametrize("layout", ["default", "shards", "v2 blosc"])
def test_corrupt_metadata_raises_only_fastseg_errors(tmp_path, layout):
    save_array(tmp_path, make_blobs(), **LAYOUTS[layout])
    file = tmp_path / (".zarray" if "v2" in layout else "zarr.json")
    data, generator, caught = file.read_bytes(), np.random.default_rng(0), 0
    for _ in range(150):
        changed = bytearray(data)
        changed[generator.integers(len(data))] = generator.choice(list(b'0179-."a[{ '))
        file.write_bytes(changed)
        try:
            read_whole_array(open_volume(tmp_path))
        except InputError:
            caught += 1
        except ExecutionError as error:
            assert "codec that is not installed" in str(error)
    assert caught > 50


def test_opening_a_missing_store_creates_no_files(tmp_path):
    for name in ("typo.zarr", "typo.zip", (tmp_path / "typo.zarr").as_uri()):
        with pytest.raises(InputError, match=r"no such|no Zarr"):
            open_zarr(name if "://" in name else tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_fingerprint_changes_when_a_chunk_changes(tmp_path):
    stored = save_array(tmp_path, make_blobs())
    fingerprints = [compute_zarr_fingerprint(tmp_path), compute_zarr_fingerprint(tmp_path)]
    stored[0, 0, 0] = 9
    fingerprints.append(compute_zarr_fingerprint(tmp_path))
    list_chunk_files(tmp_path)[-1].unlink()
    fingerprints.append(compute_zarr_fingerprint(tmp_path))
    assert fingerprints[0] == fingerprints[1] and len(set(fingerprints)) == 3


def test_dask_computes_only_the_requested_irregular_chunks():
    array, calls = make_blobs(), []
    lazy = da.from_array(array, ((2, 6, 3), (14,), (1, 0, 18)))
    np.testing.assert_array_equal(
        read_whole_array(open_dask(lazy + 1, "").layers[0].volume), array + 1
    )
    counted = da.from_array(array, 4).map_blocks(lambda chunk: calls.append(1) or chunk, meta=array)
    volume = open_dask(counted, "").layers[0].volume
    assert not calls
    assert len(list(volume.read(volume.list_stored_chunks()[:3]))) == len(calls) == 3


@pytest.mark.parametrize(
    "transform", [lambda chunk: chunk[1:], lambda chunk: chunk / 2, lambda _: 1 / 0]
)
def test_dask_chunk_with_wrong_shape_or_dtype_raises_input_error(transform):
    lazy = da.from_array(make_blobs(), 4).map_blocks(transform, meta=make_blobs())
    with pytest.raises(InputError, match="chunk"):
        read_whole_array(open_dask(lazy, "lazy").layers[0].volume)
