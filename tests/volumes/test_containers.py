"""A mask and its geometry give equal scores in every container."""

import numpy as np
import pytest
import SimpleITK as sitk
import xarray as xr
import zarr
from nibabel.affines import from_matvec
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import fastseg
from fastseg.errors import InputError
from fastseg.volumes.geometry import find_common_grid
from fastseg.volumes.opening import open_input
from tests.volumes import files
from tests.volumes.files import (
    AFFINE,
    ORIENTATIONS,
    align_prediction,
    make_image,
    make_labels,
    reorient_array,
)

METRICS = ["dice", "hd95", "nsd@2"]


def get_scores(reference, prediction, **options):
    table = fastseg.score(reference, prediction, metrics=METRICS, labels=[1, 2, 3], **options)
    return table[METRICS].to_numpy()


def make_data_array(labels, affine=AFFINE, units="mm", dims="xyz"):
    coordinates = {
        dim: (dim, affine[axis, 3] + affine[axis, axis] * np.arange(size), {"units": units})
        for axis, (dim, size) in enumerate(zip(dims, labels.shape, strict=True))
    }
    return xr.DataArray(labels, coordinates, list(dims))


@pytest.mark.parametrize("seed", range(4))
def test_3d_scores_do_not_depend_on_container(tmp_path, seed):
    rng = np.random.default_rng(seed)
    shape = (8, 8, 8) if seed % 2 else tuple(rng.integers(6, 12, 3))
    masks, spacing = (
        [make_labels(seed, shape), make_labels(seed + 9, shape)],
        rng.uniform(0.5, 3, 3),
    )
    affine = from_matvec(np.diag(spacing), rng.uniform(-50, 50, 3))
    expected = get_scores(*masks, spacing=spacing)
    assert 0 < expected[:, 0].min() < 1

    def make_sources(mask, directory):
        for name in files.ORIENTED:
            transposed = reorient_array(mask, affine, ORIENTATIONS[rng.integers(48)])
            yield files.write(directory, name, *transposed)
        yield sitk.ReadImage(str(directory / "gzip.nrrd"))
        fastseg.convert(directory / "raw.mha", directory / "a.ome.zarr")
        yield directory / "a.ome.zarr"

    references = list(make_sources(masks[0], tmp_path / "reference"))
    for index, prediction in enumerate(make_sources(masks[1], tmp_path / "prediction")):
        scores = get_scores(references[(index + seed + 1) % len(references)], prediction)
        assert_allclose(scores, expected, rtol=1e-5, err_msg=str(prediction))
    unoriented = [files.write(tmp_path, name, masks[1]) for name in files.BARE]
    unoriented.append(make_data_array(masks[1], affine).transpose(*rng.permutation(list("xyz"))))
    for prediction in unoriented:
        assert_allclose(get_scores(make_image(masks[0], affine), prediction), expected, rtol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_2d_scores_do_not_depend_on_container(tmp_path, seed):
    reference, prediction = make_labels(seed, (12, 12)), make_labels(seed + 9, (12, 12))
    expected = get_scores(reference, prediction, spacing=1)
    picture = Image.fromarray(prediction)
    sources = [picture, sitk.GetImageFromArray(prediction), prediction]
    sources.append(xr.DataArray(prediction.T, dims=["x", "y"]))
    for extension in "png", "tif":
        picture.save(tmp_path / f"a.{extension}")
        sources.append(tmp_path / f"a.{extension}")
    for source in sources:
        assert_allclose(get_scores(Image.fromarray(reference), source, spacing=1), expected)


def test_metatensor_affine_is_used(tmp_path):
    transforms = pytest.importorskip("monai.transforms")
    from monai.data import MetaTensor, list_data_collate

    path = files.write(
        tmp_path, "one.nii.gz", *reorient_array(make_labels(), AFFINE, ORIENTATIONS[29])
    )
    loaded = transforms.LoadImage()(path)
    ras = transforms.Orientation("RAS", labels=None)(
        transforms.EnsureChannelFirst()(loaded.clone())
    )
    lps = MetaTensor(make_labels(), meta={"affine": files.TO_LPS @ AFFINE, "space": "LPS"})
    for tensor in loaded, ras, ras.bfloat16(), list_data_collate([ras]), lps:
        assert_array_equal(align_prediction(make_image(make_labels()), tensor)[0], make_labels())
    with pytest.raises(InputError, match="batch of 2"):
        open_input(list_data_collate([ras, ras]))
    with pytest.raises(InputError, match="origins differ"):
        align_prediction(
            make_image(make_labels()), MetaTensor(make_labels(), affine=AFFINE + np.eye(4, k=3))
        )


def test_metatensor_channels_are_never_slices():
    data = pytest.importorskip("monai.data")
    one_hot = np.stack([make_labels(shape=(9, 9)) == value for value in range(4)]).astype(
        np.float32
    )
    for tensor in data.MetaTensor(one_hot), data.list_data_collate([data.MetaTensor(one_hot)]):
        volume = open_input(tensor).layers[0].volume
        assert (volume.channels, volume.grid.ndim) == (4, 2)
    # This may be a 2D batch, so the default affine does not declare its axes.
    assert open_input(data.MetaTensor(one_hot[None])).grid.xyz is None


def test_torchio_affine_is_used():
    torchio = pytest.importorskip("torchio")
    labels, affine = reorient_array(make_labels(), AFFINE, ORIENTATIONS[29])
    label_map = torchio.LabelMap(tensor=labels[None].copy(), affine=affine)
    assert_array_equal(align_prediction(make_image(make_labels()), label_map)[0], make_labels())


def test_ants_image_geometry_is_used(tmp_path):
    path = files.write(
        tmp_path, "raw.mha", *reorient_array(make_labels(), files.tilt_affine(), ORIENTATIONS[29])
    )
    source = sitk.ReadImage(str(path))

    class AntsImage:
        origin, spacing = source.GetOrigin(), source.GetSpacing()
        direction = np.reshape(source.GetDirection(), (3, 3))

        def numpy(self):
            return sitk.GetArrayFromImage(source).T

    assert_array_equal(
        align_prediction(make_image(make_labels(), files.tilt_affine()), AntsImage())[0],
        make_labels(),
    )


@pytest.mark.parametrize("dims", ["xyz", "uvw"])
@pytest.mark.parametrize("coordinates", ["mm", "", "irregular", "partial"])
def test_xarray_is_aligned_by_dims_and_coordinates(dims, coordinates):
    labels, first = make_labels(shape=(6, 6, 6)), dims[0]
    array = make_data_array(labels, units=coordinates, dims=dims)
    if coordinates == "irregular":
        array = array.assign_coords({first: [0, 1, 3, 7, 8, 20]})
    elif coordinates == "partial":
        array = array.drop_vars(dims[1])
    assert (open_input(array).grid.spacing is not None) == (coordinates == "mm")
    transposed = array.isel({first: slice(None, None, -1)}).transpose(dims[1], dims[2], first)
    for other in transposed, transposed.copy(data=transposed.to_numpy().copy()):
        assert_array_equal(align_prediction(array, other)[0], labels)
    with pytest.raises(InputError, match=r"(origins|coordinates) differ"):
        align_prediction(array, transposed.assign_coords({first: transposed[first] + 2}))


def test_xarray_coordinates_are_checked_against_oriented_image():
    for scale in 1, 1000:  # without units, coordinates in microns fit too
        affine = np.diag([scale] * 3 + [1]) @ AFFINE
        array = make_data_array(make_labels(), affine, units="")
        assert_array_equal(align_prediction(make_image(make_labels()), array)[0], make_labels())
    with pytest.raises(InputError, match="no orientation"):
        align_prediction(make_image(make_labels()), array.isel(y=slice(None, None, -1)))
    with pytest.raises(InputError, match="spacing differs"):
        align_prediction(make_image(make_labels()), array.assign_coords(x=array.x * 2))


def test_xarray_channels_are_found_by_name():
    array = xr.DataArray(np.zeros((1, 5, 6, 3)), dims=["time", "y", "x", "channel"])
    volume = open_input(array).layers[0].volume
    assert (volume.channels, volume.grid.axis_names) == (3, ("y", "x"))


def test_subvoxel_shift_adds_note_and_rotation_error_reports_angle():
    shifted = AFFINE @ from_matvec(np.eye(3), [0.4, 0, 0])
    assert (
        "half a voxel"
        in align_prediction(make_image(make_labels()), make_image(make_labels(), shifted))[1]
    )
    rotation = from_matvec(
        [[np.cos(0.1), -np.sin(0.1), 0], [np.sin(0.1), np.cos(0.1), 0], [0, 0, 1]]
    )
    pair = [
        make_image(make_labels(), matrix @ np.diag([2, 2, 2, 1]))
        for matrix in (rotation, rotation.T)
    ]
    with pytest.raises(InputError, match=r"; the axis directions differ by 11\.5 degrees\)"):
        align_prediction(*pair)


def test_common_grid_keeps_spacing_of_cropped_reference(tmp_path):
    path = files.write_slicer(
        tmp_path / "a.seg.nrrd", [make_labels()[:, :, :1]], AFFINE, [("a", 0, 1)]
    )
    reference = open_input(path)
    grid_volume = find_common_grid(
        reference, open_input(make_image(make_labels(), AFFINE @ np.diag([2, 2, 2, 1])))
    )
    assert_allclose(grid_volume.grid.spacing, (2.5, 1.25, 0.75))
    assert_array_equal(
        files.align_layer(grid_volume, reference.layers[0])[0][:13, :11, 0], make_labels()[:, :, 0]
    )


def write_pyramid(path, labels, factors):
    group = zarr.create_group(str(path))
    datasets = []
    for level, factor in enumerate(factors):
        group.create_array(str(level), data=labels[::factor, ::factor, ::factor])
        transforms = [{"type": "scale", "scale": [factor] * 3}]
        datasets.append({"path": str(level), "coordinateTransformations": transforms})
    axes = [{"name": name, "type": "space", "unit": "millimeter"} for name in "zyx"]
    group.attrs["ome"] = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": datasets}]}
    return path


def test_shared_pyramid_level_remedies_resolve_mismatch(tmp_path):
    labels = make_labels(shape=(12, 12, 12))
    fine = write_pyramid(tmp_path / "fine.zarr", labels, [1, 2, 4])
    other = write_pyramid(tmp_path / "other.zarr", labels, [3, 2])
    coarse = write_pyramid(tmp_path / "coarse.zarr", labels, [2, 4])
    for prediction in other, labels[::2, ::2, ::2]:
        with pytest.raises(InputError, match=r"give (--level |level=)1"):
            fastseg.dice(fine, prediction)
        assert (get_scores(fine, prediction, level=1)[:, 0] == 1).all()
    with pytest.raises(InputError, match=r"fine\.zarr has .* fastseg convert (--level |level=)1"):
        fastseg.dice(fine, coarse)
    fastseg.convert(fine, tmp_path / "level.ome.zarr", level=1)
    assert fastseg.dice(tmp_path / "level.ome.zarr", coarse) == 1
