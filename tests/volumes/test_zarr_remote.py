"""Stores on a web server and on moto's S3, both started here on loopback."""

import ftplib
import functools
import http.server
import itertools
import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
import threading
import time
import traceback
import uuid
from pathlib import Path
from typing import ClassVar

import fsspec
import numpy as np
import pandas as pd
import pytest
import zarr
from fsspec.implementations.local import LocalFileSystem
from moto.server import ThreadedMotoServer

from fastseg.cohort.conversion import convert
from fastseg.errors import ExecutionError, InputError
from fastseg.volumes.zarr import files as zarr_files
from fastseg.volumes.zarr.store import compute_zarr_fingerprint, open_zarr
from tests.volumes.zarr_stores import (
    list_chunk_files,
    make_blobs,
    open_volume,
    read_whole_array,
    save_array,
)

sharding = pytest.mark.parametrize("shards", [None, (8, 10, 12)])


@pytest.fixture(autouse=True)
def disable_retry_delays(monkeypatch):
    monkeypatch.setattr(zarr_files, "RETRY_DELAYS_SECONDS", (0, 0, 0))


class Handler(http.server.SimpleHTTPRequestHandler):
    """Ignores ranges by default, and first answers with the statuses in `server.failures`."""

    def do_GET(self):
        if statuses := self.server.failures.get(self.path):
            self.send_error(statuses.pop())
        elif self.server.serves_ranges and (span := self.headers["Range"]):
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            body = Path(self.translate_path(self.path)).read_bytes()[first : last + 1]
            self.send_response(206)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
        else:
            super().do_GET()

    def do_HEAD(self):
        self.send_error(403)  # a presigned URL is valid for one method

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64
    serves_ranges = False


@pytest.fixture
def web(tmp_path):
    with Server(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        server.failures, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@sharding
def test_http_store_is_read_without_a_listing(tmp_path, web, shards):
    save_array(tmp_path / "a.zarr", make_blobs(), shards=shards)
    url = f"{web.url}/a.zarr"
    for source in (url, f"{url}/?token=1", zarr.open_array(url, mode="r")):
        volume = pickle.loads(pickle.dumps(open_volume(source)))
        np.testing.assert_array_equal(read_whole_array(volume), make_blobs())
    # Without a listing, the store always counts as changed.
    assert compute_zarr_fingerprint(url) != compute_zarr_fingerprint(url)


@sharding
def test_a_failed_read_is_retried_and_then_reported(tmp_path, web, shards):
    save_array(tmp_path / "a.zarr", make_blobs(), shards=shards)
    for source in (f"{web.url}/a.zarr", zarr.open_array(f"{web.url}/a.zarr", mode="r")):
        web.failures["/a.zarr/c/0/0/0"] = [503, 500]
        np.testing.assert_array_equal(read_whole_array(open_volume(source)), make_blobs())
        for status in (503, 403):
            web.failures["/a.zarr/c/0/0/0"] = [status] * 100  # fsspec may also retry each attempt
            with pytest.raises(ExecutionError, match=f"c/0/0/0 could not be read.*{status}"):
                read_whole_array(open_volume(source))


def test_a_converted_store_reports_a_lost_chunk_without_a_listing(tmp_path, web):
    array = make_blobs((130, 130, 70))
    convert(array, tmp_path / "a.zarr")
    volume = pickle.loads(pickle.dumps(open_volume(f"{web.url}/a.zarr")))
    np.testing.assert_array_equal(read_whole_array(volume), array)
    list_chunk_files(tmp_path / "a.zarr")[-1].unlink()
    with pytest.raises(InputError, match="was written, but is missing"):
        read_whole_array(volume)


def test_a_missing_separator_is_refused_and_the_remedy_works(tmp_path, web):
    array = make_blobs()
    array[:8] = 0  # the first requests find nothing
    for separator in "./":
        path = tmp_path / f"{ord(separator)}.zarr"
        save_array(
            path, array, zarr_format=2, chunk_key_encoding={"name": "v2", "separator": separator}
        )
        declared = (path / ".zarray").read_text()
        metadata = json.loads(declared)
        del metadata["dimension_separator"]
        (path / ".zarray").write_text(json.dumps(metadata))
        if separator == "/":
            for source in (path, f"{web.url}/{path.name}"):
                with pytest.raises(InputError, match='Set "dimension_separator": "/"'):
                    read_whole_array(open_volume(source))
            (path / ".zarray").write_text(declared)
        np.testing.assert_array_equal(
            read_whole_array(open_volume(f"{web.url}/{path.name}")), array
        )


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_consolidated_metadata_names_the_members(tmp_path, web, zarr_format):
    save_array(tmp_path / "a.zarr", make_blobs(), name="deep/mask", zarr_format=zarr_format)
    zarr.consolidate_metadata(tmp_path / "a.zarr")
    np.testing.assert_array_equal(read_whole_array(open_volume(f"{web.url}/a.zarr")), make_blobs())
    (tmp_path / "a.zarr/deep/mask" / {2: ".zarray", 3: "zarr.json"}[zarr_format]).unlink()
    np.testing.assert_array_equal(read_whole_array(open_volume(f"{web.url}/a.zarr")), make_blobs())


@sharding
def test_store_is_read_through_a_caching_file_system(tmp_path, web, shards):
    save_array(tmp_path / "a.zarr", make_blobs(), shards=shards)
    for url in (f"{web.url}/a.zarr", (tmp_path / "a.zarr").as_uri()):
        np.testing.assert_array_equal(
            read_whole_array(open_volume(f"simplecache::{url}")), make_blobs()
        )
    shutil.copytree(tmp_path / "a.zarr", tmp_path / "b.zarr")
    web.failures["/b.zarr/c/0/0/0"] = [503] * 50
    with pytest.raises(ExecutionError, match="503"):
        read_whole_array(open_volume(f"simplecache::{web.url}/b.zarr"))


def test_presigned_zip_is_read_and_its_errors_are_classified(tmp_path, web):
    save_array(tmp_path / "a.zarr", make_blobs(), name="mask")
    shutil.make_archive(tmp_path / "a.zarr", "zip", tmp_path / "a.zarr")
    web.serves_ranges = True
    url = f"{web.url}/a.zarr.zip"
    for source in (f"{url}?signature=a/b.zip", f"{url}/mask?signature=1", f"zip://::{url}"):
        np.testing.assert_array_equal(read_whole_array(open_volume(source)), make_blobs())
    for status in (403, 503):
        web.failures["/a.zarr.zip"] = [status] * 50
        with pytest.raises(ExecutionError, match=str(status)):
            open_volume(url)
    with pytest.raises(InputError, match="does not exist"):
        open_volume(f"{web.url}/typo.zip?signature=1")
    (tmp_path / "text.zip").write_text("no archive " * 10)
    with pytest.raises(InputError, match="not a zip file"):
        open_volume(f"{web.url}/text.zip")


def test_a_server_that_is_down_is_not_an_absent_store():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for scheme, name in itertools.product(("http", "ftp"), ("a.zarr", "a.zip")):
            url = f"{scheme}://user:hunter2@127.0.0.1:{unused.getsockname()[1]}/{name}"
            with pytest.raises(ExecutionError) as caught:
                open_zarr(url)
            assert "hunter2" not in "".join(traceback.format_exception(caught.value))


class SingleConnectionFileSystem(LocalFileSystem):
    """Like FTP: it serves one request at a time, and a failure may be called "not found"."""

    protocol = "single"
    connection = threading.Lock()
    failures: ClassVar = {}

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("single://"))

    def send_request(self, path):
        if not self.connection.acquire(blocking=False):
            pytest.fail("two requests share the connection")
        time.sleep(0.001)
        self.connection.release()
        if errors := self.failures.get(path.partition(".zarr/")[2]):
            raise FileNotFoundError(path) from errors.pop()

    def ls(self, path, **options):
        self.send_request(path)
        return super().ls(path, **options)

    def cat_file(self, path, *arguments, **options):
        self.send_request(path)
        return super().cat_file(path, *arguments, **options)


@pytest.mark.parametrize("path", ["c/2", "c/2/2", "c/0/0/0"])
@pytest.mark.parametrize("error", [ConnectionResetError(), ftplib.error_temp("421 Timeout")])
def test_a_failed_nested_listing_or_read_is_never_background(tmp_path, path, error):
    fsspec.register_implementation("single", SingleConnectionFileSystem, clobber=True)
    save_array(tmp_path / "a.zarr", make_blobs())
    url, failures = f"single://{tmp_path}/a.zarr", SingleConnectionFileSystem.failures
    for source in (url, zarr.open_array(url, mode="r", zarr_format=3)):
        failures[path] = [error] * 2
        np.testing.assert_array_equal(read_whole_array(open_volume(source)), make_blobs())
        failures[path] = [error] * 4
        with pytest.raises(ExecutionError, match=type(error).__name__):
            read_whole_array(open_volume(source))
        failures.clear()


@sharding
def test_a_listing_that_fails_silently_is_never_background(tmp_path, monkeypatch, shards):
    save_array(tmp_path / "a.zarr", make_blobs(), shards=shards)
    list_directory = LocalFileSystem.ls
    monkeypatch.setattr(
        LocalFileSystem,
        "ls",
        lambda self, path, **options: (
            [] if "c/0" in path else list_directory(self, path, **options)
        ),
    )
    np.testing.assert_array_equal(
        read_whole_array(open_volume((tmp_path / "a.zarr").as_uri())), make_blobs()
    )


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in {
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": endpoint,
            "FSSPEC_S3_ENDPOINT_URL": endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
        yield fsspec.filesystem("s3", use_listings_cache=False)
    server.stop()


@pytest.fixture
def bucket(s3):
    name = uuid.uuid4().hex
    s3.mkdir(name)
    return f"s3://{name}"


@sharding
def test_s3_store_is_read_and_fingerprinted(tmp_path, s3, bucket, shards):
    save_array(tmp_path / "a.zarr", make_blobs(), shards=shards)
    url = f"{bucket}/a.zarr"
    s3.put(str(tmp_path / "a.zarr"), url, recursive=True)
    volume, fingerprint = open_volume(url), compute_zarr_fingerprint(url)
    np.testing.assert_array_equal(
        volume.list_stored_chunks(), open_volume(tmp_path / "a.zarr").list_stored_chunks()
    )
    np.testing.assert_array_equal(
        read_whole_array(pickle.loads(pickle.dumps(volume))), make_blobs()
    )
    np.testing.assert_array_equal(
        read_whole_array(open_volume(zarr.open_array(url, mode="r"))), make_blobs()
    )
    assert compute_zarr_fingerprint(url) == fingerprint
    s3.rm(f"{url}/c/0/0/0")
    assert compute_zarr_fingerprint(url) != fingerprint
    with pytest.raises(InputError, match="was listed, but is missing"):
        read_whole_array(volume)


def test_zip_on_s3_is_read(tmp_path, s3, bucket):
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as store:
        zarr.create_array(store, data=make_blobs(), chunks=(4, 5, 6))
    s3.put(str(tmp_path / "a.zip"), f"{bucket}/a.zip")
    np.testing.assert_array_equal(read_whole_array(open_volume(f"{bucket}/a.zip")), make_blobs())


def test_a_failed_listing_is_not_an_empty_store(tmp_path, s3, bucket, monkeypatch):
    save_array(tmp_path / "a.zarr", make_blobs(), (8, 10, 12))
    s3.put(str(tmp_path / "a.zarr"), f"{bucket}/a.zarr", recursive=True)

    def raise_error(error, *_, **__):
        raise error

    volume = open_volume(f"{bucket}/a.zarr")
    monkeypatch.setattr(
        volume.array.files.system, "find", functools.partial(raise_error, TimeoutError)
    )
    with pytest.raises(ExecutionError, match="list of files could not be read"):
        volume.list_stored_chunks()
    monkeypatch.setattr(
        volume.array.files.system, "find", functools.partial(raise_error, PermissionError)
    )
    np.testing.assert_array_equal(read_whole_array(volume), make_blobs())


def test_opening_a_missing_url_creates_no_objects(s3, bucket):
    for url in (f"{bucket}/typo.zarr", f"{bucket}-typo/a.zarr", "unheard-of://a.zarr"):
        with pytest.raises(InputError):
            open_zarr(url)
    assert s3.ls(bucket) == []


def test_the_command_scores_a_cohort_on_s3_and_names_a_lost_chunk(tmp_path, s3, bucket):
    for side in ("gt", "ours"):
        for case in "ab":
            convert(make_blobs(), tmp_path / f"study/{side}/{case}.zarr", spacing=1)
    list_chunk_files(tmp_path / "study/ours/b.zarr")[0].unlink()
    s3.put(str(tmp_path / "study"), f"{bucket}/study", recursive=True)
    sides, out = [f"{bucket}/study/gt", f"{bucket}/study/ours"], tmp_path / "run"
    command = [sys.executable, "-m", "fastseg", "score", *sides, "--metrics", "dice", "--out", out]
    process = subprocess.run([*command, "--workers", "2"], capture_output=True, text=True)
    assert process.returncode == 1, process.stderr
    scores = pd.read_csv(out / "scores.csv")[["case", "status", "dice"]].drop_duplicates()
    assert scores.values.tolist() == [["a", "ok", 1], ["b", "invalid", 0]]
    assert "was written, but is missing" in (out / "problems.csv").read_text()
