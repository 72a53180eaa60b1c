"""A store that xarray encoded gives the scores of the decoded array, or names the cause."""

import numpy as np
import pytest
import xarray as xr
import zarr

import fastseg
from fastseg.errors import InputError
from fastseg.volumes.zarr.files import DirectoryFiles
from tests.helpers import make_cube

MASK = make_cube(offset=7)

pytestmark = [
    pytest.mark.usefixtures("working_directory"),
    pytest.mark.parametrize("zarr_format", [2, 3]),
]


def save_dataset(values, zarr_format, coordinate_encoding=None, **encoding):
    dataset = xr.Dataset({"mask": (("z", "y", "x"), values)}, {"x": np.arange(16) / 2})
    encodings = {"mask": {"chunks": (5, 6, 7), **encoding}, "x": coordinate_encoding or {}}
    options = {"zarr_format": zarr_format, "consolidated": False}
    dataset.to_zarr("a.zarr", mode="w", encoding=encodings, **options)
    return xr.open_zarr("a.zarr", consolidated=False)["mask"]


@pytest.mark.parametrize(
    ("dtype", "key", "value"),
    [("u1", "_FillValue", 255), ("f4", "_FillValue", -0.1), ("i2", "missing_value", -1)],
)
def test_a_missing_value_is_refused_only_if_a_voxel_holds_it(zarr_format, dtype, key, value):
    values = np.roll(MASK, 1, 0).astype(dtype)
    decoded = save_dataset(values, zarr_format, **{key: value})
    assert fastseg.dice(MASK, "a.zarr") == fastseg.dice(MASK, decoded) == fastseg.dice(MASK, values)
    values[-1, -1, -1] = value
    with pytest.raises(InputError, match="NaN"):
        fastseg.dice(MASK, save_dataset(values, zarr_format, **{key: value}))
    with pytest.raises(InputError, match=f"holds {value}, its _FillValue or missing_value"):
        fastseg.dice(MASK, "a.zarr")


@pytest.mark.parametrize("can_list", [True, False])
def test_an_absent_chunk_of_missing_values_is_refused(zarr_format, can_list, monkeypatch):
    values = MASK.copy()
    values[:5, :6, :7] = 255
    fill = {"fill_value": 255} if zarr_format == 3 else {}
    save_dataset(values, zarr_format, _FillValue=255, **fill)
    stored = zarr.open_array("a.zarr/mask")
    assert stored.nchunks_initialized == stored.nchunks - 1
    if not can_list:
        monkeypatch.setattr(DirectoryFiles, "can_list", False)
        monkeypatch.setattr(DirectoryFiles, "list_keys", lambda *_: None)
    with pytest.raises(InputError, match="holds 255, its _FillValue"):
        fastseg.dice(MASK, "a.zarr/mask")


@pytest.mark.parametrize(
    ("fill", "attributes"), [(7, {}), (0, {"_ARRAY_DIMENSIONS": [*"zyx"]}), (0, {"_FillValue": 0})]
)
def test_an_ordinary_fill_value_is_an_id(zarr_format, fill, attributes):
    options = {"fill_value": fill, "attributes": attributes, "zarr_format": zarr_format}
    zarr.create_array("a.zarr", data=MASK * 7, **options)
    assert fastseg.dice(MASK * 7, "a.zarr") == 1


def test_packed_coordinates_are_refused(zarr_format):
    save_dataset(MASK, zarr_format, {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1})
    with pytest.raises(InputError, match="packed with scale_factor"):
        fastseg.dice(MASK, "a.zarr")


@pytest.mark.parametrize(
    "attributes", [{"add_offset": 1}, {"_Unsigned": "true"}, {"_FillValue": 1}]
)
def test_an_encoded_level_of_an_image_is_refused(zarr_format, attributes):
    multiscale = {
        "axes": [{"name": x, "type": "space"} for x in "zyx"],
        "datasets": [{"path": "0"}],
    }
    group = zarr.create_group(
        "a.zarr", zarr_format=zarr_format, attributes={"multiscales": [multiscale]}
    )
    group.create_array("0", data=MASK.astype("i1"), attributes=attributes)
    with pytest.raises(InputError, match=next(iter(attributes))):
        fastseg.dice(MASK, "a.zarr")


@pytest.mark.parametrize("option", ["ignore", "background"])
def test_a_missing_value_is_read_as_the_ignore_or_background_id(zarr_format, option):
    values, other = MASK.copy(), np.roll(MASK, 1, 0)
    values[:5, :6, :7] = values[tuple(np.argwhere(MASK)[0])] = 255  # an absent and a stored chunk
    fill = {"fill_value": 255} if zarr_format == 3 else {}
    save_dataset(values, zarr_format, _FillValue=255, **fill)
    options = {option: 255, "labels": [1]}
    size, overlap = other.sum(), other[values == 1].sum()
    ignored_count = other[values == 255].sum() * (option == "ignore")
    expected = 2 * overlap / ((values == 1).sum() + size - ignored_count)
    assert fastseg.dice("a.zarr", other, **options) == pytest.approx(expected)
    assert fastseg.dice(other, "a.zarr", **options) == fastseg.dice(other, values, **options)
    assert fastseg.dice("a.zarr", "a.zarr", **{option: 255}) == 1
    for prediction, changes in [
        ("a.zarr", {option: 254}),
        ("a.zarr", {"threshold": 0.5}),
        ({"liver": "a.zarr"}, {"labels": {"liver": 1}}),
    ]:
        with pytest.raises(InputError, match="holds 255, its _FillValue"):
            fastseg.dice(other, prediction, **options | changes)
    with pytest.raises(InputError, match="holds 255, its _FillValue"):
        fastseg.score(other, "a.zarr", metrics="lesion_ap", **options)
