"""Failures of the machine are ExecutionErrors, and never blamed on a store."""

import errno
import json
import zipfile

import dask.array as da
import numpy as np
import pytest
import zarr

import fastseg
from fastseg.errors import ExecutionError, InputError
from fastseg.volumes.formats.dask_array import open_dask
from fastseg.volumes.zarr import codecs as zarr_codecs
from fastseg.volumes.zarr import files as zarr_files
from tests.volumes.zarr_stores import make_blobs, open_volume, read_whole_array, save_array

pytestmark = pytest.mark.filterwarnings("ignore:.*specification")


def make_failing_function(error):
    def raise_error(*_, **__):
        raise error

    return raise_error


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OSError(errno.EIO, "Input/output error"), ExecutionError),
        (OSError(errno.EMFILE, "Too many open files"), ExecutionError),
        (MemoryError(), ExecutionError),
        (NameError("undefined"), ExecutionError),
        (PermissionError(errno.EACCES, "Permission denied"), InputError),
    ],
)
def test_local_read_errors_are_classified_by_cause(tmp_path, monkeypatch, error, expected):
    save_array(tmp_path / "a.zarr", make_blobs())
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as store:
        zarr.create_array(store, data=make_blobs())
    volumes = [open_volume(tmp_path / name) for name in ("a.zarr", "a.zip")]
    monkeypatch.setattr(zarr_files, "open", make_failing_function(error), raising=False)
    monkeypatch.setattr(zipfile.ZipExtFile, "read", make_failing_function(error))
    for volume in volumes:
        with pytest.raises(expected):
            read_whole_array(volume)
    with pytest.raises(expected):
        open_volume(tmp_path / "a.zarr")


@pytest.mark.parametrize("error", [MemoryError(), NameError("undefined"), ImportError("zstd")])
def test_a_failed_decoder_is_not_a_corrupt_chunk(tmp_path, monkeypatch, error):
    save_array(tmp_path, make_blobs())
    monkeypatch.setitem(zarr_codecs._DECOMPRESSORS, "zstd", make_failing_function(error))
    with pytest.raises(ExecutionError) as caught:
        read_whole_array(open_volume(tmp_path))
    assert "corrupt" not in str(caught.value)


@pytest.mark.parametrize(
    ("zarr_format", "codec"),
    [(2, "imagecodecs_absent"), (3, "imagecodecs_absent"), (3, "numcodecs.pcodec")],
)
def test_missing_codec_is_named_in_the_error(tmp_path, zarr_format, codec):
    save_array(tmp_path, make_blobs(), zarr_format=zarr_format)
    file = tmp_path / {2: ".zarray", 3: "zarr.json"}[zarr_format]
    metadata = json.loads(file.read_text())
    if zarr_format == 2:
        metadata["compressor"] = {"id": codec}
    else:
        metadata["codecs"] = [{"name": codec, "configuration": {}}]
    file.write_text(json.dumps(metadata))
    with pytest.raises(ExecutionError, match=f"not installed.*{codec.split('.')[-1]}"):
        read_whole_array(open_volume(tmp_path))


@pytest.mark.parametrize("error", [MemoryError(), ConnectionResetError()])
def test_environment_error_in_a_dask_graph_raises_execution_error(error):
    lazy = da.from_array(make_blobs(), 4).map_blocks(
        make_failing_function(error), meta=make_blobs()
    )
    with pytest.raises(ExecutionError):
        fastseg.dice(make_blobs(), lazy)


def test_dask_reduction_is_computed_once_for_all_chunks():
    values, loads = np.random.default_rng(0).random((16, 16, 16)), []
    lazy = da.from_array(values, 4).map_blocks(lambda part: loads.append(1) or part, meta=values)
    volume = open_dask(lazy > lazy.mean(), "lazy").layers[0].volume
    np.testing.assert_array_equal(read_whole_array(volume), values > values.mean())
    assert len(loads) == lazy.npartitions
