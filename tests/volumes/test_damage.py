"""A damaged file yields voxels or an InputError, and never wrong voxels if it has a checksum."""

import gzip
import io
import struct
import tracemalloc
import zipfile
import zlib

import nibabel as nib
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

from fastseg.errors import InputError
from fastseg.volumes import limits
from fastseg.volumes.opening import open_input
from tests.volumes import files
from tests.volumes.files import AFFINE, make_labels, read_stored_array

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # pydicom's, on damaged values

NAMES = [*files.WRITERS, "mask.png", "layers.seg.nrrd", "binary.dcm"]
CHECKSUMMED = {
    *(name for name in NAMES if name.endswith(("gz", ".npz", ".png"))),
    *("gzip.nrrd", "bzip2.nrrd", "layers.seg.nrrd", "detached.nhdr", "zlib.mha", "zlib.mhd"),
}


def write_input(directory, name):
    if name == "mask.png":
        Image.fromarray(make_labels(shape=(40, 30))).save(directory / name)
    elif name == "layers.seg.nrrd":
        files.write_slicer(
            directory / name, [make_labels(0), make_labels(1)], AFFINE, [("a", 0, 1), ("b", 1, 1)]
        )
    elif name == "binary.dcm":
        files.save_dicom(directory / name, files.make_dicom_seg({"a": make_labels() == 1}, AFFINE))
    else:
        files.write(directory, name, make_labels())
    return directory / name


def read_layers(path):
    """Return the bytes of each layer, or None if reading raises InputError."""
    try:
        return [read_stored_array(layer.volume).tobytes() for layer in open_input(path).layers]
    except InputError as error:
        assert error.cause and error.remedy
        return None


@pytest.mark.parametrize("name", NAMES)
def test_truncated_file_is_rejected_or_read_correctly(tmp_path, name):
    path = write_input(tmp_path, name)
    expected = read_layers(path)
    assert expected
    for file in sorted(tmp_path.iterdir()):
        content = file.read_bytes()
        for length in {*np.random.default_rng(0).integers(len(content), size=30), len(content) - 1}:
            file.write_bytes(content[:length])
            assert read_layers(path) in (None, expected), (file.name, length)
        file.write_bytes(content)


@pytest.mark.parametrize("name", NAMES)
def test_corrupt_byte_yields_voxels_or_input_error(tmp_path, name):
    path = write_input(tmp_path, name)
    expected, rng = read_layers(path), np.random.default_rng(1)
    for file in sorted(tmp_path.iterdir()):
        content = file.read_bytes()
        for offset in rng.integers(len(content), size=60):
            damaged = bytearray(content)
            damaged[offset] ^= int(rng.integers(1, 256))
            file.write_bytes(damaged)
            result = read_layers(path)
            assert name not in CHECKSUMMED or result in (None, expected), (file.name, offset)
        file.write_bytes(content)


def test_gzip_checksum_is_verified_for_paths_and_nibabel_images(tmp_path):
    path = files.write(tmp_path, "one.nii.gz", make_labels(shape=(64, 64, 64)))
    damaged = bytearray(path.read_bytes())
    damaged[-6] ^= 1
    path.write_bytes(damaged)
    for source in (path, nib.load(path)):
        with pytest.raises(InputError, match="CRC"):
            files.read_voxels(source)


def make_nifti_header(shape, offset=544):
    header = nib.Nifti2Header()
    header.set_data_dtype(np.uint8)
    header["dim"][:4] = (3, *shape)
    header["vox_offset"] = offset
    return header.binaryblock + bytes(4)


def make_npy_header(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        file, {"descr": "u1", "fortran_order": False, "shape": shape}
    )
    return file.getvalue()


def make_npz(content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("labels.npy", content)
    return file.getvalue()


def make_png(width, height):
    def make_chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = b"IHDR" + struct.pack(">IIB4x", width, height, 8)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        map(make_chunk, [header, b"IDAT" + zlib.compress(b""), b"IEND"])
    )


def make_tiff(description):
    file = io.BytesIO()
    tifffile.imwrite(file, make_labels(shape=(8, 8)), description=description, metadata=None)
    return file.getvalue()


OME = (
    '<?xml version="1.0"?><OME><Image><Pixels DimensionOrder="XYZCT" Type="uint8" SizeX="8" '
    'SizeY="8" SizeZ="200000000" SizeC="1" SizeT="1"><TiffData/></Pixels></Image></OME>'
)
NRRD = b"NRRD0004\ntype: uchar\ndimension: 3\nencoding: gzip\nsizes: %s\n\n"
MHA = (
    b"NDims = 3\nDimSize = %s\nElementType = MET_UCHAR\nCompressedData = True\n"
    b"ElementDataFile = LOCAL\n"
)
ZEROS = bytes(1 << 25)
INVALID_SIZES = {
    "axis.nii": (lambda: make_nifti_header((2**31, 1, 1)), "past the limit"),
    "voxels.nii": (lambda: make_nifti_header((2**20,) * 3), "past the limit"),
    "bytes.nii": (lambda: make_nifti_header((2**13,) * 3), "past the limit"),
    "negative.nii": (lambda: make_nifti_header((-4, -4, 4)), "no voxels"),
    "header.nii": (lambda: make_nifti_header((4, 4, 4), 2**40), "bytes of header"),
    "claim.nii.gz": (lambda: gzip.compress(make_nifti_header((2000,) * 3)), "cannot hold"),
    "bomb.nii.gz": (lambda: gzip.compress(make_nifti_header((4, 4, 4)) + ZEROS, 1), "more data"),
    "claim.nrrd": (lambda: NRRD % b"2000 2000 2000" + gzip.compress(b""), "cannot hold"),
    "bomb.nrrd": (lambda: NRRD % b"4 4 4" + gzip.compress(ZEROS, 1), "more data"),
    "claim.mha": (lambda: MHA % b"2000 2000 2000" + zlib.compress(b""), "cannot hold"),
    "bomb.mha": (lambda: MHA % b"4 4 4" + zlib.compress(ZEROS, 1), "more data"),
    "claim.npy": (lambda: make_npy_header((2000,) * 3), "cannot hold"),
    "header.npz": (
        lambda: make_npz(b"\x93NUMPY\x02\x00\xff\xff\xff\x7f" + ZEROS),
        "bytes of header",
    ),
    "bomb.npz": (lambda: make_npz(make_npy_header((4, 4, 4)) + ZEROS), "more data"),
    "claim.ome.tif": (lambda: make_tiff(OME), "more planes than the file has"),
    "claim.tif": (lambda: make_tiff('{"shape": [200000000, 8, 8]}'), "cannot hold"),
    "limit.png": (lambda: make_png(50_000, 50_000), "past the limit"),
    "claim.png": (lambda: make_png(20_000, 20_000), "too small"),
}


@pytest.mark.parametrize("name", INVALID_SIZES)
def test_invalid_sizes_and_decompression_bombs_are_rejected_in_bounded_memory(tmp_path, name):
    make_content, cause = INVALID_SIZES[name]
    (tmp_path / name).write_bytes(make_content())
    assert read_layers(tmp_path / name) is None  # and the reader is imported
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=cause):
            files.read_voxels(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 1 << 21
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["case.nrrd", "case.mha"])
def test_unterminated_text_header_is_rejected(tmp_path, name):
    (tmp_path / name).write_bytes(b"NRRD0004\n" + b"a" * limits.MAX_HEADER_BYTES)
    with pytest.raises(InputError, match="bytes of header"):
        open_input(tmp_path / name)


def test_short_trailing_padding_is_accepted(tmp_path):
    path = files.write(tmp_path, "one.nii", make_labels())
    path.write_bytes(path.read_bytes() + bytes(15))
    assert_array_equal(files.read_voxels(path), make_labels())
