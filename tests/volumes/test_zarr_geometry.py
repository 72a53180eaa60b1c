"""Orientation, named axes and geometry without units, from stores that zarr itself writes."""

import itertools

import nibabel
import numpy as np
import pytest
import zarr
from nibabel.affines import from_matvec

import fastseg
from fastseg.errors import InputError
from tests.dicom_files import Scan, make_box, write_structure_set
from tests.volumes.files import make_dicom_seg, save_dicom
from tests.volumes.zarr_stores import (
    create_ome_group,
    make_blobs,
    open_volume,
    read_whole_array,
    save_array,
    save_ome,
)

DIRECTIONS = {
    "R": "left-to-right",
    "L": "right-to-left",
    "A": "posterior-to-anterior",
    "P": "anterior-to-posterior",
    "S": "inferior-to-superior",
    "I": "superior-to-inferior",
}
MASK = (make_blobs((9, 9, 9)) > 1).astype("uint8")


def save_oriented(path, array, orientations, scale, translation=None, bare=False):
    """The arguments are in x, y, z order, and the store in z, y, x."""
    axes = [
        {"name": name, "type": "space", "unit": "millimeter"}
        | {"orientation": value if bare else {"type": "anatomical", "value": value}}
        for name, value in zip("zyx", orientations[::-1], strict=True)
    ]
    transforms = [{"type": "scale", "scale": list(map(float, scale))[::-1]}]
    if translation is not None:
        transforms += [{"type": "translation", "translation": list(map(float, translation))[::-1]}]
    datasets = [{"path": "0", "coordinateTransformations": transforms}]
    group = create_ome_group(path, {"multiscales": [{"axes": axes, "datasets": datasets}]}, "0.5")
    group.create_array("0", data=array.T)
    return path


def make_image(codes="RAS"):
    affine = np.diag([0.5, 2, 3, 1])
    affine[:3, 3] = [11, -20, 35]
    image = nibabel.Nifti1Image(MASK, affine)
    orientations = nibabel.orientations
    source, target = map(orientations.axcodes2ornt, ("RAS", codes))
    return image.as_reoriented(orientations.ornt_transform(source, target))


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("codes", ["RAS", "LPS", "LAS", "PIR", "SLA"])
def test_rfc4_orientation_gives_nibabels_affine(tmp_path, codes, bare):
    image = make_image(codes)
    scale = np.linalg.norm(image.affine[:3, :3], axis=0)
    translation = image.affine[:3, 3] @ image.affine[:3, :3] / scale  # along each axis
    orientations = [DIRECTIONS[code] for code in codes]
    save_oriented(tmp_path, np.asarray(image.dataobj), orientations, scale, translation, bare)
    np.testing.assert_allclose(open_volume(tmp_path).grid.affine[:, [2, 1, 0, 3]], image.affine)
    assert fastseg.dice(make_image(), tmp_path) == 1


@pytest.mark.parametrize("frame", [(1, 1, 1), (-1, -1, 1)])
@pytest.mark.parametrize("codes", ["RAS", "LAS", "PIR"])
def test_translation_may_be_the_origin_in_ras_or_lps(tmp_path, codes, frame):
    image = make_image(codes)
    scale, origin = np.linalg.norm(image.affine[:3, :3], axis=0), image.affine[:3, 3] * frame
    array, orientations = np.asarray(image.dataobj), [DIRECTIONS[code] for code in codes]
    store = save_oriented(tmp_path / "a", array, orientations, scale, origin)
    assert fastseg.dice(make_image(), store) == 1
    shifted = save_oriented(tmp_path / "b", array, orientations, scale, origin + 4)
    for reference in (make_image(), store):
        with pytest.raises(InputError):
            fastseg.dice(reference, shifted)


def test_stores_without_a_translation_are_reoriented(tmp_path):
    ras, lps = ([DIRECTIONS[code] for code in codes] for codes in ("RAS", "LPS"))
    reference = save_oriented(tmp_path / "a", MASK, ras, [1, 2, 3])
    same = save_oriented(tmp_path / "b", MASK[::-1, ::-1], lps, [1, 2, 3])
    mirrored = save_oriented(tmp_path / "c", MASK, lps, [1, 2, 3])
    assert fastseg.dice(reference, same) == 1
    assert fastseg.dice(reference, mirrored) == fastseg.dice(MASK, MASK[::-1, ::-1]) < 1


@pytest.mark.parametrize("codes", ["RAS", "LPS", "PIR"])
def test_convert_writes_the_orientation_for_other_readers(tmp_path, codes):
    fastseg.convert(make_image(codes), tmp_path / "a.zarr")
    group = zarr.open_group(tmp_path / "a.zarr", mode="r+")
    axes = group.attrs["ome"]["multiscales"][0]["axes"]
    assert [axis["orientation"]["value"] for axis in axes] == [DIRECTIONS[code] for code in codes]
    del group.attrs["fastseg"]
    assert fastseg.dice(make_image(), tmp_path / "a.zarr") == 1


def test_opposite_directions_outside_ras_are_not_the_same_grid(tmp_path):
    stores = [
        save_oriented(tmp_path / y, MASK, ["left-to-right", y, "rostral-to-caudal"], [1, 1, 1])
        for y in ("dorsal-to-ventral", "ventral-to-dorsal")
    ]
    with pytest.raises(InputError):
        fastseg.dice(*stores)


@pytest.mark.parametrize(
    "transform",
    [{"type": "scale", "scale": [2, 1, 1]}, {"type": "translation", "translation": [4, 0, 0]}],
)
def test_axes_without_units_are_checked(tmp_path, transform):
    axes, base = [(name, "space", None) for name in "zyx"], {"type": "scale", "scale": [4, 1, 1]}
    for name, transforms in {"a": [base], "same": [base], "other": [base, transform]}.items():
        save_ome(tmp_path / name, [MASK], axes, [transforms])
    assert fastseg.dice(tmp_path / "a", tmp_path / "same") == 1
    assert open_volume(tmp_path / "a").grid.spacing is None
    with pytest.raises(InputError):
        fastseg.dice(tmp_path / "a", tmp_path / "other")


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("names", [("z", "y", "x"), ("slice", "row", "column")])
def test_named_axes_match_by_name(zarr_format, names):
    def store_transposed(order):
        ordered = [names[axis] for axis in order]
        options = {"dimension_names": ordered}
        if zarr_format == 2:
            options = {"attributes": {"_ARRAY_DIMENSIONS": ordered}}
        return save_array({}, MASK.transpose(order), zarr_format=zarr_format, **options)

    for order in itertools.permutations(range(3)):
        assert fastseg.dice(store_transposed((0, 1, 2)), store_transposed(order)) == 1


def test_a_named_channel_axis_may_come_last_and_time_is_no_channel():
    array = make_blobs((9, 8, 3), "float32") / 4
    volume = open_volume(save_array({}, array, dimension_names=["y", "x", "channel"]))
    np.testing.assert_array_equal(read_whole_array(volume, 2), array[..., 2])
    with pytest.raises(InputError, match="2 time points"):
        open_volume(
            save_array({}, make_blobs((2, 3, 3, 3)), (2,) * 4, dimension_names=list("tzyx"))
        )


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_offset_and_resolution_attributes_define_the_grid(zarr_format):
    def store_with_attributes(**attributes):
        attributes = {"resolution": [40, 4, 4], "offset": [0, 0, 0]} | attributes
        return save_array({}, MASK, zarr_format=zarr_format, attributes=attributes)

    assert (
        fastseg.dice(store_with_attributes(), store_with_attributes())
        == fastseg.dice(MASK, store_with_attributes())
        == 1
    )
    for change in ({"offset": [160, 0, 0]}, {"resolution": [40, 8, 8]}):
        with pytest.raises(InputError):
            fastseg.dice(store_with_attributes(), store_with_attributes(**change))
    assert open_volume(store_with_attributes()).grid.spacing is None
    assert open_volume(store_with_attributes(units=["um"] * 3)).grid.spacing == (0.04, 0.004, 0.004)


def test_xarray_coordinates_define_the_grid(tmp_path):
    def save_dataset(name, array, x):
        save_array(tmp_path / name, array, name="mask", dimension_names=list("zyx"))
        save_array(tmp_path / name, x, (4,), name="x", dimension_names=["x"])
        return tmp_path / name

    x = np.arange(9) * 0.5
    reference = save_dataset("a.zarr", MASK, x)
    descending = save_dataset("b.zarr", MASK[..., ::-1], x[::-1])
    assert fastseg.dice(reference, descending) == fastseg.dice(reference, descending / "mask") == 1
    for name, other in {"shifted.zarr": x + 2, "uneven.zarr": x**2}.items():
        with pytest.raises(InputError):
            fastseg.dice(reference, save_dataset(name, MASK, other))


def test_the_path_of_a_level_keeps_its_geometry(tmp_path):
    axes = [(name, "space", "millimeter") for name in "zyx"]
    transforms = [[{"type": "scale", "scale": [step] * 3}] for step in (1, 2)]
    group = save_ome(tmp_path / "a.zarr", [MASK, MASK[::2, ::2, ::2]], axes, transforms)
    for source in (tmp_path / "a.zarr/s1", (tmp_path / "a.zarr/s1").as_uri(), group["s1"]):
        assert open_volume(source).grid.spacing == (2, 2, 2)


def save_transformed(path, scale, translation, unit=None):
    transforms = [
        {"type": "scale", "scale": scale},
        {"type": "translation", "translation": translation},
    ]
    save_ome(path, [MASK], [(name, "space", unit) for name in "xyz"], [transforms])
    return path


@pytest.mark.parametrize(
    ("scale", "translation"), [([2] * 3, [0] * 3), ([1] * 3, [4, 0, 0]), ([1, 1, -1], [0, 0, 8])]
)
def test_unitless_identity_is_compared_only_with_unitless_geometry(tmp_path, scale, translation):
    identity = save_transformed(tmp_path / "a", [1] * 3, [0] * 3)
    in_mm = save_transformed(tmp_path / "b", scale, translation, "millimeter")
    for other in (in_mm, MASK, make_image(), identity):
        assert fastseg.dice(identity, other) == fastseg.dice(other, identity) == 1
    unitless = save_transformed(tmp_path / "c", scale, translation)
    for resample in (None, "nearest"):
        with pytest.raises(InputError, match="placeholder"):
            fastseg.dice(unitless, identity, resample=resample)
    assert fastseg.dice(identity, unitless, ignore_geometry=True) == 1


def save_lps_store(path, array, step, translation):
    return save_oriented(path, array, [DIRECTIONS[code] for code in "LPS"], [step] * 3, translation)


@pytest.mark.parametrize("sign", [1, -1])
def test_resampling_uses_the_translation_that_fits(tmp_path, sign):
    fine = np.kron(MASK, np.ones((2, 2, 2), np.uint8))
    image = nibabel.Nifti1Image(fine, from_matvec(np.diag([-1.0, -1, 1]), [4, 4, 0]))
    store = save_lps_store(tmp_path / "a", fine, 1, [4 * sign, 4 * sign, 0])
    coarse = save_lps_store(tmp_path / "b", MASK, 2, [3.5 * sign, 3.5 * sign, 0.5])
    for reference in (image, store):
        assert fastseg.dice(reference, coarse, resample="nearest") == 1
    assert fastseg.dice(coarse, image, resample="nearest") == 1
    ambiguous = save_lps_store(tmp_path / "c", MASK[:4], 2, [3.5 * sign, 3.5 * sign, 0.5])
    with pytest.raises(InputError, match="several positions"):
        fastseg.dice(image, ambiguous, resample="nearest")


def test_contours_and_crops_use_the_translation_that_fits(tmp_path):
    scan, mask = Scan((9, 9, 9), (1, 1, 1), (-20, -30, 5)), np.zeros((9, 9, 9), np.uint8)
    mask[2:5, 3:7, 1:3] = 1
    store = {"a": save_lps_store(tmp_path / "a", mask, 1, scan.affine[:3, 3])}
    contours = write_structure_set(
        tmp_path / "rs.dcm", scan, {"a": make_box((2, 5), (3, 7), [1, 2])}
    )
    crop = save_dicom(tmp_path / "seg.dcm", make_dicom_seg({"a": mask}, scan.affine))
    for other in (contours, crop):
        assert fastseg.dice(other, store) == fastseg.dice(store, other) == 1
