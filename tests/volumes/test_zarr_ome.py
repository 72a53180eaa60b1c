import nibabel
import numpy as np
import pytest

from fastseg.errors import InputError
from fastseg.volumes.zarr.store import open_zarr
from tests.volumes.zarr_stores import (
    create_ome_group,
    make_blobs,
    open_volume,
    read_whole_array,
    save_array,
    save_ome,
)

ZYX = [(name, "space", "millimeter") for name in "zyx"]
TC = [("t", "time", "second"), ("c", "channel", None)]
versions = pytest.mark.parametrize("version", ["0.4", "0.5"])


def make_scale(*values):
    return {"type": "scale", "scale": values}


def make_translation(*values):
    return {"type": "translation", "translation": values}


@versions
def test_affine_combines_units_levels_and_composed_transforms(tmp_path, version):
    axes = [("z", "space", "centimeter"), ("y", "space", "micrometer"), ("x", None, "mm")]
    levels = [make_blobs(), make_blobs()[:, ::2, ::2]]
    transforms = [[make_scale(1, 100, 3)], [make_scale(1, 200, 6), make_translation(2, 50, 1.5)]]
    outer = [make_scale(0.5, 2, 1), make_translation(1, 0, -10)]
    save_ome(tmp_path, levels, axes, transforms, version=version, outer=outer)
    assert open_volume(tmp_path).grid.spacing == pytest.approx((5, 0.2, 3))
    volume = open_volume(tmp_path, level=1)
    np.testing.assert_array_equal(read_whole_array(volume), levels[1])
    expected = [[0, 0, 6, -8.5], [0, 0.4, 0, 0.1], [5, 0, 0, 20], [0, 0, 0, 1]]
    np.testing.assert_allclose(volume.grid.affine, expected)
    assert volume.grid.xyz == (2, 1, 0) and not volume.grid.oriented
    with pytest.raises(InputError, match="--level from 0 to 1"):
        open_zarr(tmp_path, level=2)


@pytest.mark.parametrize("unit", [None, "pixel"])
def test_spacing_is_unknown_without_a_length_unit(tmp_path, unit):
    save_ome(tmp_path, [make_blobs()], [("z", "space", unit), *ZYX[1:]], [[make_scale(1, 2, 2)]])
    assert open_volume(tmp_path).grid.spacing is None


def test_axes_are_found_by_name_also_in_2d(tmp_path):
    save_ome(
        tmp_path, [make_blobs((9, 13))], ZYX[:0:-1], [[make_scale(2, 3), make_translation(4, 5)]]
    )
    grid = open_volume(tmp_path).grid
    assert (grid.shape, grid.axes, grid.xyz, grid.spacing) == (
        (1, 9, 13),
        (1, 2),
        (1, 2),
        (1, 2, 3),
    )
    assert (grid.affine @ [0, 1, 1, 1]).tolist() == [6, 8, 0, 1]


@versions
@pytest.mark.parametrize("channels", [1, 5])
def test_singleton_time_axis_is_dropped_and_channels_are_kept(tmp_path, version, channels):
    array = make_blobs((1, channels, 5, 6, 7))
    save_ome(tmp_path, [array], TC + ZYX, [[make_scale(9, 9, 3, 2, 1)]], version=version)
    volume = open_volume(tmp_path)
    assert (volume.channels, volume.grid.spacing) == (channels, (3, 2, 1))
    np.testing.assert_array_equal(read_whole_array(volume, channels - 1), array[0, -1])


@pytest.mark.parametrize(
    ("shape", "axes", "transform", "message"),
    [
        ((2, 1, 3, 3, 3), TC + ZYX, make_scale(1, 1, 1, 1, 1), r"t \(2\)"),
        ((3, 3, 3), ZYX, {"type": "rotation", "rotation": []}, "rotation"),
        ((3, 3, 3), ZYX, {"type": "scale", "path": "scales"}, "not a listed scale"),
        ((3, 3, 3), ZYX, make_scale(1, 1), "damaged"),
        ((3, 3, 3), ZYX, make_scale(0, 1, 1), "scale"),
        ((3, 3), ZYX, make_scale(1, 1, 1), "3 axes"),
    ],
)
def test_unsupported_axes_and_transforms_raise_input_error(
    tmp_path, shape, axes, transform, message
):
    save_ome(tmp_path, [make_blobs(shape)], axes, [[transform]])
    with pytest.raises(InputError, match=message):
        open_zarr(tmp_path)


@versions
@pytest.mark.parametrize("children", [["organs"], ["organs", "lesions"]])
def test_image_resolves_to_its_only_label_image(tmp_path, version, children):
    save_ome(tmp_path, [make_blobs(seed=9)], ZYX, [[make_scale(1, 1, 1)]], version=version)
    create_ome_group(tmp_path / "labels", {"labels": children}, version)
    properties = [{"label-value": 2, "name": "liver"}, {"label-value": 3, "area": 12}]
    for child in children:
        extra = {"image-label": {"properties": properties}}
        path = tmp_path / "labels" / child
        save_ome(path, [make_blobs()], ZYX, [[make_scale(1, 1, 1)]], version=version, extra=extra)
    sources = [tmp_path / "labels/organs"]
    if len(children) == 1:
        sources += [tmp_path, tmp_path / "labels"]
    else:
        with pytest.raises(InputError, match="labels/organs, labels/lesions"):
            open_zarr(tmp_path)
    for source in sources:
        (layer,) = open_zarr(source).layers
        assert layer.names == {2: "liver"}
        np.testing.assert_array_equal(read_whole_array(layer.volume), make_blobs())


def test_error_for_a_group_of_several_arrays_lists_them(tmp_path):
    for name in ("image", "mask"):
        save_array(tmp_path, make_blobs(), name=name)
    with pytest.raises(InputError, match="image, mask"):
        open_zarr(tmp_path)


@pytest.mark.parametrize("child", ["../other", ".", "loop"])
def test_escaping_and_cyclic_child_paths_are_rejected(tmp_path, child):
    save_array(tmp_path / "other", make_blobs())
    create_ome_group(tmp_path / "a", {"labels": [child]}, "0.5")
    (tmp_path / "a/loop").symlink_to(".")
    with pytest.raises(InputError):
        open_zarr(tmp_path / "a")


def test_the_level_applies_only_to_pyramids(tmp_path):
    save_array(tmp_path, make_blobs())
    assert open_volume(tmp_path, level=1).grid.shape == make_blobs().shape


@pytest.mark.parametrize(
    ("kind", "version", "as_string"),
    [(nibabel.Nifti1Image, "0.4", True), (nibabel.Nifti2Image, "0.5", False)],
)
def test_the_header_of_nifti_zarr_overrides_ome(tmp_path, kind, version, as_string):
    affine = np.array([[0, 0, -3, 10], [1, 0, 0, 20], [0, -2, 0, 30], [0, 0, 0, 1]], float)
    header = kind(make_blobs().T, affine).header
    header.set_slope_inter(2, 1)
    levels = [make_blobs(), make_blobs()[::2, ::2, ::2]]
    transforms = [[make_scale(5, 5, 5)], [make_scale(10, 10, 10), make_translation(2.5, 2.5, 2.5)]]
    group = save_ome(tmp_path, levels, ZYX, transforms, version=version)
    data = np.frombuffer(header.binaryblock, "S348" if as_string else "u1")
    group.create_array("nifti", data=data, chunks=data.shape)
    volume = open_volume(tmp_path)
    assert volume.grid.oriented and volume.scale == (2, 1) and volume.grid.spacing == (3, 2, 1)
    np.testing.assert_allclose(volume.grid.affine[:, [2, 1, 0, 3]], affine)
    coarse = open_volume(tmp_path, level=1).grid
    np.testing.assert_allclose(coarse.affine @ [0, 0, 1, 1], affine @ [2.5, 0.5, 0.5, 1])
    assert coarse.spacing == (6, 4, 2)
