import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from fastseg.errors import InputError
from fastseg.volumes.opening import open_input
from tests.volumes.files import (
    align_prediction,
    make_image,
    make_labels,
    read_voxels,
)


def make_palette_image(indices, palette):
    picture = Image.fromarray(indices)
    picture.putpalette(palette)
    return picture


LABELS_2D = make_labels(shape=(13, 11))
OPAQUE = np.full_like(LABELS_2D, 255)


@pytest.mark.parametrize(
    ("picture", "expected"),
    [
        (Image.fromarray(LABELS_2D), LABELS_2D),
        (Image.fromarray(LABELS_2D > 1), LABELS_2D > 1),
        (Image.fromarray(LABELS_2D * np.uint16(1000)), LABELS_2D * np.uint16(1000)),
        (Image.fromarray(np.dstack([LABELS_2D] * 3)), LABELS_2D),
        (Image.fromarray(np.dstack([LABELS_2D] * 3 + [OPAQUE])), LABELS_2D),
        (Image.fromarray(np.dstack([LABELS_2D, OPAQUE])), LABELS_2D),
        (make_palette_image(LABELS_2D, [0, 0, 0, 9, 0, 0, 0, 9, 0, 0, 0, 9]), LABELS_2D),
    ],
)
@pytest.mark.parametrize("extension", ["png", "tif"])
def test_png_and_tiff_modes_decode_to_label_ids(tmp_path, picture, expected, extension):
    picture.save(tmp_path / f"mask.{extension}")
    assert_array_equal(read_voxels(tmp_path / f"mask.{extension}").astype(int), expected)


def test_permuted_gray_palette_decodes_to_gray_values(tmp_path):
    make_palette_image(LABELS_2D % 2, [255] * 3 + [0] * 3).save(tmp_path / "mask.png")
    assert_array_equal(read_voxels(tmp_path / "mask.png"), np.where(LABELS_2D % 2, 0, 255))


@pytest.mark.parametrize(
    "samples", [[LABELS_2D, LABELS_2D, OPAQUE], [LABELS_2D * 0] * 3 + [LABELS_2D]]
)
@pytest.mark.parametrize("extension", ["png", "tif"])
def test_color_images_are_rejected(tmp_path, samples, extension):
    Image.fromarray(np.dstack(samples)).save(tmp_path / f"mask.{extension}")
    with pytest.raises(InputError, match="colors are not label ids"):
        read_voxels(tmp_path / f"mask.{extension}")


def test_16_bit_color_png_is_rejected(tmp_path):
    color = sitk.GetImageFromArray(np.dstack([LABELS_2D] * 3).astype(np.uint16), isVector=True)
    sitk.WriteImage(color, str(tmp_path / "mask.png"))
    with pytest.raises(InputError, match="16-bit color"):
        open_input(tmp_path / "mask.png")


def test_tiff_stacks_are_read_for_every_codec_and_writer(tmp_path):
    stack = make_labels(shape=(5, 40, 36))
    for page in stack:
        tifffile.imwrite(tmp_path / "appended.tif", page, append=True)
    tifffile.imwrite(tmp_path / "tiled.tif", stack, tile=(16, 16), compression="lzw")
    for codec in ("lzw", "packbits", "zstd", "zlib"):
        tifffile.imwrite(tmp_path / f"{codec}.tif", stack, rowsperstrip=7, compression=codec)
    tifffile.imwrite(tmp_path / "predictor.tif", stack, compression="zlib", predictor=True)
    first, *other_pages = map(Image.fromarray, stack)
    first.save(tmp_path / "pillow.tif", save_all=True, append_images=other_pages)
    sitk.WriteImage(sitk.GetImageFromArray(stack), str(tmp_path / "itk.tif"), True)
    for path in tmp_path.iterdir():
        assert_array_equal(read_voxels(path), stack, str(path))
        assert open_input(path).grid.spacing is None


def test_tiff_spacing_is_read_from_imagej_and_ome_metadata(tmp_path):
    metadata = {"axes": "ZYX", "spacing": 2500, "unit": "um"}
    resolution = (1 / 750, 1 / 1250)
    tifffile.imwrite(
        tmp_path / "a.tif", make_labels().T, imagej=True, metadata=metadata, resolution=resolution
    )
    metadata = {"axes": "ZYX", "PhysicalSizeX": 750, "PhysicalSizeY": 1250, "PhysicalSizeZ": 2.5}
    tifffile.imwrite(
        tmp_path / "a.ome.tif", make_labels().T, metadata={**metadata, "PhysicalSizeZUnit": "mm"}
    )
    for path in tmp_path.iterdir():
        assert_allclose(open_input(path).grid.spacing, (2.5, 1.25, 0.75))
        assert_array_equal(align_prediction(make_image(make_labels()), path)[0], make_labels())


def write_ome_tiff(path, channels, content):
    """Write 8 x 8 planes as channels, with `content` in the OME element."""
    description = f'<?xml version="1.0"?><OME UUID="urn:uuid:0">{content}</OME>'
    tifffile.imwrite(path, channels, description=description, metadata=None)
    return path


def format_ome_image(uuids):
    locations = "".join(
        f'<TiffData FirstC="{index}" IFD="{index}" PlaneCount="1">'
        f'<UUID FileName="other.tif">urn:uuid:{uuid}</UUID></TiffData>'
        for index, uuid in enumerate(uuids)
    )
    return (
        '<Image><Pixels DimensionOrder="XYZCT" Type="uint8" SizeX="8" SizeY="8" SizeZ="1" '
        f'SizeC="2" SizeT="1">{locations}</Pixels></Image>'
    )


@pytest.mark.parametrize("uuids", ["00", "11"])
def test_ome_tiff_never_reads_another_file(tmp_path, uuids):
    channels = make_labels(shape=(2, 8, 8)) + np.uint8([0, 1])[:, None, None]
    tifffile.imwrite(tmp_path / "other.tif", channels + 9)
    path = write_ome_tiff(tmp_path / "a.ome.tif", channels, format_ome_image(uuids))
    assert_array_equal([read_voxels(path, channel) for channel in range(2)], channels)


def test_ome_tiff_of_several_files_is_rejected(tmp_path):
    path = tmp_path / "a.ome.tif"
    write_ome_tiff(path, make_labels(shape=(2, 8, 8)), format_ome_image("01"))
    with pytest.raises(InputError, match="several files"):
        open_input(path)


def test_ome_tiff_with_a_companion_metadata_file_is_read_as_a_plain_stack(tmp_path):
    stack, content = make_labels(shape=(2, 8, 8)), '<BinaryOnly MetadataFile="a.companion.ome"/>'
    assert_array_equal(read_voxels(write_ome_tiff(tmp_path / "a.ome.tif", stack, content)), stack)
