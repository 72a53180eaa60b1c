"""Bit depths, JPEG, and palettes whose indices are not ids."""

import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps

from fastseg.errors import InputError
from fastseg.volumes.opening import open_input
from fastseg.volumes.palettes import check_palettes
from tests.volumes.files import make_labels, read_voxels

IDS = make_labels(shape=(12, 16))
BLACK, RED, GREEN, BLUE = (0, 0, 0), (200, 0, 0), (0, 200, 0), (0, 0, 200)


@pytest.fixture(params=["png", "tif", "memory"])
def make_source(request, tmp_path):
    def save_palette_image(ids, colors, stem="a"):
        pil_image = Image.fromarray(ids)
        pil_image.putpalette(np.ravel(colors).tolist())
        if request.param == "memory":
            return pil_image
        pil_image.save(tmp_path / f"{stem}.{request.param}")
        return tmp_path / f"{stem}.{request.param}"

    return save_palette_image


@pytest.mark.parametrize("depth", [1, 2, 4, 8])
def test_gray_samples_are_ids_at_every_depth(tmp_path, depth):
    ids = IDS % 2 if depth == 1 else IDS
    bits = np.unpackbits(ids[:, :, None], axis=2)[:, :, -depth:].reshape(12, -1)
    rows = np.pad(np.packbits(bits, axis=1), ((0, 0), (1, 0)))
    content = b"\x89PNG\r\n\x1a\n"
    header = b"IHDR" + struct.pack(">IIB4x", 16, 12, depth)
    for chunk in header, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND":
        content += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    (tmp_path / "a.png").write_bytes(content)
    assert_array_equal(read_voxels(tmp_path / "a.png"), ids)


@pytest.mark.parametrize("name", ["a.jpg", "a.JPEG", "renamed.png"])
def test_jpeg_is_marked_lossy_and_exif_orientation_is_applied(tmp_path, name):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(IDS * 80).save(tmp_path / name, "JPEG", exif=exif)
    with Image.open(tmp_path / name) as pil_image:
        for source in tmp_path / name, pil_image:
            assert open_input(source).layers[0].volume.picture == "lossy"
            assert_array_equal(read_voxels(source), ImageOps.exif_transpose(pil_image))


@pytest.mark.parametrize(
    ("colors", "cause"),
    [
        ([RED, BLACK, GREEN, BLUE], "black has the palette index 1"),
        ([BLACK, RED, GREEN, RED], "indices 1 and 3"),
    ],
)
def test_ambiguous_palette_is_rejected(make_source, colors, cause):
    with pytest.raises(InputError, match=cause):
        read_voxels(make_source(IDS, colors))


def test_unused_palette_entries_are_ignored(make_source):
    source = make_source(IDS, [BLACK, RED, GREEN, BLUE, BLACK, RED])
    assert_array_equal(read_voxels(source), IDS)
    assert open_input(source).layers[0].volume.picture == "lossless"


def test_conflicting_reference_and_prediction_palettes_are_rejected(make_source):
    reference = open_input(make_source(IDS, [BLACK, RED, GREEN, BLUE]))
    check_palettes(reference, open_input(make_source(IDS % 2, [BLACK, RED], "subset")))
    check_palettes(reference, open_input(make_source(IDS % 2, [BLACK, (9, 9, 0)], "other")))
    with pytest.raises(InputError, match=r"\(0, 200, 0\) has the palette index 1, but 2"):
        check_palettes(reference, open_input(make_source(IDS % 2, [BLACK, GREEN], "permuted")))


def test_color_remedy_produces_label_ids(tmp_path):
    colors = [BLACK, RED, GREEN, BLUE]
    pil_image = Image.fromarray(np.uint8(colors)[IDS])
    with pytest.raises(InputError) as error_info:
        open_input(pil_image)
    ids = np.zeros_like(IDS)
    for label_id, color in enumerate(colors):
        namespace = {
            "numpy": np,
            "image": pil_image,
            "ids": ids,
            "color": color,
            "label_id": label_id,
        }
        exec(error_info.value.remedy.partition(": ")[2], namespace)
    Image.fromarray(ids).save(tmp_path / "a.png")
    assert_array_equal(read_voxels(tmp_path / "a.png"), IDS)
