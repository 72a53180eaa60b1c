"""A converted input scores as its source does."""

import itertools
import json

import nibabel
import nrrd
import numpy as np
import pandas as pd
import pytest
import tifffile
import zarr
from click.testing import CliRunner
from PIL import Image

import fastseg
from fastseg.cli import main
from fastseg.cohort.store_conversion import ConversionWarning
from fastseg.errors import FastsegError, InputError
from fastseg.volumes.opening import open_input
from tests.volumes.zarr_stores import make_blobs, save_array, save_ome

METRICS = ["dice", "hd", "assd"]
DATASET = {"labels": {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}}

pytestmark = pytest.mark.filterwarnings("ignore:.*Rows in Run.problems:UserWarning")


def save_nifti(path, array, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array, np.eye(4) if affine is None else affine), path)
    return path


def save_source(container, directory, array, affine):
    directory.mkdir()
    path, ndim = directory / f"a.{container}", array.ndim
    names = list("xyz"[:ndim])
    if container == "nii.gz":
        save_nifti(path, array, affine)
    elif container == "nrrd":
        header = {"space": "RAS", "space directions": affine[:3, :ndim].T}
        nrrd.write(str(path), array, header | {"space origin": affine[:3, 3]})
    elif container == "npy":
        np.save(path, array)
    elif container == "tif":
        tifffile.imwrite(path, array.T, photometric="minisblack")
    elif container == "named.zarr":
        attributes = {"resolution": [3, 2, 1][:ndim], "offset": [5] * ndim}
        save_array(path, array, (4,) * ndim, dimension_names=names, attributes=attributes)
    elif container == "ome.zarr":
        axes = [(name, "space", "millimeter") for name in names[::-1]]
        save_ome(path, [array.T], axes, [[{"type": "scale", "scale": [3, 2, 1][:ndim]}]])
    elif container == "structures":
        files = {name: directory / f"{name}.nii" for name in "123"}
        return {
            name: save_nifti(file, (array == int(name)).astype("uint8"), affine)
            for name, file in files.items()
        }
    else:
        return np.asarray(array, order=container)
    return path


def score_or_refuse(*sides, **options):
    try:
        return fastseg.score(*sides, **options)
    except InputError:
        return None


def assert_same_outcome(actual, expected):
    assert (actual is None) == (expected is None)
    if expected is not None:
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-9)


CONTAINERS = ["nii.gz", "nrrd", "npy", "tif", "named.zarr", "ome.zarr", "structures", "C", "F"]


@pytest.mark.parametrize("shape", [(9, 9, 9), (7, 9, 12), (9, 9, 1), (9, 9)])
@pytest.mark.parametrize("container", CONTAINERS)
def test_conversion_preserves_scores_for_all_format_pairs(tmp_path, container, shape):
    random = np.random.default_rng([CONTAINERS.index(container), *shape])
    affine = np.eye(4)
    steps = random.uniform(0.5, 3, 3) * random.choice([-1, 1], 3)
    affine[:3] = np.column_stack([random.permutation(np.diag(steps)), random.normal(0, 50, 3)])
    arrays = [make_blobs(shape, seed=seed) for seed in random.integers(100, size=2)]
    source = save_source(container, tmp_path / "source", arrays[0], affine)
    store = fastseg.convert(source, tmp_path / "a.zarr").written[0]
    scored_count = 0
    for index, other_container in enumerate([container, "C", random.choice(CONTAINERS)]):
        other = save_source(other_container, tmp_path / str(index), arrays[1], affine)
        other_store = fastseg.convert(other, tmp_path / f"{index}.zarr").written[0]
        spacings = [None, random.uniform(0.5, 3, len(shape)).tolist()]
        for spacing, order in itertools.product(spacings, (1, -1)):
            options = {"metrics": METRICS, "spacing": spacing}
            expected = score_or_refuse(*(source, other)[::order], **options)
            scored_count += expected is not None
            for sides in ((store, other), (store, other_store)):
                assert_same_outcome(score_or_refuse(*sides[::order], **options), expected)
    assert scored_count >= 2


@pytest.mark.parametrize("container", ["npy", "npz", "F"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_conversion_preserves_probability_scores(tmp_path, container, dtype):
    reference = save_nifti(tmp_path / "a.nii", make_blobs((9, 9, 9)))
    array = np.random.default_rng(0).dirichlet([1] * 4, (9, 9, 9)).T.astype(dtype)
    source = tmp_path / f"b.{container}"
    if container == "npz":
        np.savez(source, probabilities=array)
    else:
        source = save_source(container, tmp_path / "source", array, None)
    store = fastseg.convert(source, tmp_path / "b.zarr").written[0]
    for options in ({"metrics": METRICS, "threshold": 0.5}, {"metrics": "soft_dice"}):
        expected = fastseg.score(reference, source, **options)
        pd.testing.assert_frame_equal(fastseg.score(reference, store, **options), expected)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.filterwarnings("ignore:.*no label in common")
def test_conversion_preserves_image_interpretation(tmp_path, dtype):
    pixels = np.array([0, 255, 251, 3], dtype)[make_blobs((20, 20))]
    Image.fromarray(pixels).save(source := tmp_path / "a.png")
    store = fastseg.convert(source, tmp_path / "a.zarr").written[0]
    original, converted = (open_input(path).layers[0].volume for path in (source, store))
    assert (converted.picture, converted.dtype.name) == (original.picture, dtype)
    for options in ({}, {"threshold": 0.5}):
        expected, actual = (
            score_or_refuse(pixels > 127, path, metrics="dice", **options)
            for path in (source, store)
        )
        assert_same_outcome(actual, expected)


def test_ignore_label_and_regions_survive_reconversion(tmp_path):
    (labels := tmp_path / "dataset.json").write_text(json.dumps(DATASET))
    fastseg.convert(make_blobs(), tmp_path / "a.zarr", labels=labels)
    fastseg.convert(tmp_path / "a.zarr", tmp_path / "b.zarr")
    for name in ("a.zarr", "b.zarr"):
        stored = open_input(tmp_path / name)
        assert stored.ignore == 3
        assert list(stored.regions.items()) == [("whole", (1, 2)), ("core", (2,))]
    with pytest.raises(InputError, match="converted with another"):
        fastseg.convert(tmp_path / "a.zarr", tmp_path / "b.zarr", labels="both=1+2")


@pytest.mark.parametrize("labels", [{1: "liver", 2: "spleen"}, {3: "liver"}, {1: "kidney"}])
def test_conflicting_label_names_are_rejected(tmp_path, labels):
    fastseg.convert(make_blobs(), tmp_path / "a.zarr", labels={1: "spleen", 2: "liver"})
    with pytest.raises(InputError, match=r"without (--)?labels"):
        fastseg.convert(tmp_path / "a.zarr", tmp_path / "b.zarr", labels=labels)
    fastseg.convert(tmp_path / "a.zarr", tmp_path / "b.zarr", labels={2: "Liver", 3: "aorta"})
    names = open_input(tmp_path / "b.zarr").layers[0].names
    assert names == {1: "spleen", 2: "liver", 3: "aorta"}


def test_skipped_probabilities_warn_with_working_remedy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mask = (make_blobs() > 1).astype("uint8")
    for side in ("gt", "ours"):
        save_nifti(tmp_path / side / "a.nii.gz", mask)
    foreground = np.where(mask.T, 0.7, 0.2).astype("float32")
    np.savez("ours/a.npz", probabilities=np.stack([1 - foreground, foreground]))
    with pytest.warns(ConversionWarning, match=r"a\.npz"):
        fastseg.convert("ours", "labels")
    result = CliRunner().invoke(main, ["convert", "ours", "labels"])
    assert result.exit_code == 0
    fastseg.convert(result.stderr.split("'")[1], "probabilities")
    expected = fastseg.score("gt/a.nii.gz", "ours/a.npz", metrics="soft_dice")
    actual = fastseg.score("gt/a.nii.gz", "probabilities/a.ome.zarr", metrics="soft_dice")
    pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize(
    ("source", "destination"),
    [
        ("teams/{method}/{case}.nii", "teams"),
        ("teams/{method}/{case}.nii", "teams/zarr"),
        ("teams/{case}/{label}.nii", "teams"),
        ("teams/**/*.nii", "teams/zarr"),
        ("teams/a", "link"),
        ("teams/a/1.nii", "teams/a"),
    ],
)
def test_destination_among_sources_is_rejected(tmp_path, monkeypatch, source, destination):
    monkeypatch.chdir(tmp_path)
    save_nifti(tmp_path / "teams/a/1.nii", make_blobs())
    (tmp_path / "link").symlink_to("teams/a")
    with pytest.raises(FastsegError, match="twice"):
        fastseg.convert(source, destination)
    assert not list(tmp_path.rglob("*.zarr"))
    assert fastseg.convert(source, "elsewhere/").written


def test_array_read_by_zarr_aligns_with_its_store(tmp_path):
    fastseg.convert(save_nifti(tmp_path / "a.nii", make_blobs((9, 9, 9))), tmp_path / "a.zarr")
    array = zarr.open_array(tmp_path / "a.zarr/0", mode="r")
    for prediction in (array, array[...]):
        assert (fastseg.score(tmp_path / "a.zarr", prediction, metrics="dice").dice == 1).all()


@pytest.mark.parametrize("x", [np.arange(9.0), np.arange(9.0) ** 2, np.array(list("abcdefghi"))])
def test_xarray_coordinates_are_kept(tmp_path, x):
    xarray = pytest.importorskip("xarray")
    coordinates = {"z": np.arange(9) * 2.0, "y": np.arange(9), "x": x}
    source = xarray.DataArray(make_blobs((9, 9, 9)), coordinates, ("z", "y", "x"))
    store = fastseg.convert(source, tmp_path / "a.zarr").written[0]
    reordered = source.isel(x=slice(None, None, -1)).transpose("x", "y", "z")
    assert (fastseg.score(store, reordered, metrics="dice").dice == 1).all()
    with pytest.raises(InputError):
        fastseg.score(store, source.assign_coords(z=source.z + 7), metrics="dice")


def test_alternate_affines_are_preserved(tmp_path):
    image = nibabel.Nifti1Image(make_blobs(), np.eye(4))
    image.header["pixdim"][1:4] = 1.25, 1.25, 10
    nibabel.Nifti1Image(make_blobs(), None, image.header).to_filename(tmp_path / "a.nii")
    fastseg.convert(tmp_path / "a.nii", tmp_path / "a.zarr")
    source, store = (open_input(tmp_path / name).grid for name in ("a.nii", "a.zarr"))
    assert source.alternate_affines and store.spacing == (10, 1.25, 1.25)
    np.testing.assert_array_equal(store.alternate_affines, source.alternate_affines)


def test_permuted_palettes_are_still_refused(tmp_path):
    red, green = (255, 0, 0), (0, 255, 0)
    for name, colors in {"a": red + green, "b": green + red}.items():
        image = Image.fromarray(make_blobs((20, 20)) % 3)
        image.putpalette((0, 0, 0, *colors))
        image.save(tmp_path / f"{name}.png")
        fastseg.convert(tmp_path / f"{name}.png", tmp_path / f"{name}.zarr")
    assert (fastseg.score(tmp_path / "a.zarr", tmp_path / "a.png", metrics="dice").dice == 1).all()
    with pytest.raises(InputError, match="palette index"):
        fastseg.score(tmp_path / "a.zarr", tmp_path / "b.zarr", metrics="dice")


@pytest.mark.filterwarnings("ignore:.*missing")
def test_reference_uses_stored_regions_and_ignore_label(tmp_path):
    (labels := tmp_path / "dataset.json").write_text(json.dumps(DATASET))
    reference = save_nifti(tmp_path / "gt/a.nii", make_blobs())
    save_nifti(tmp_path / "gt/unanswered.nii", make_blobs(seed=1))
    prediction = save_nifti(tmp_path / "ours/a.nii", np.where(make_blobs() == 3, 1, make_blobs()))
    store = fastseg.convert(tmp_path / "gt", tmp_path / "zarr", labels=labels).written[0]
    expected = fastseg.score(reference, prediction, labels=labels, metrics=METRICS)
    assert expected.dice.tolist() == [1, 1]
    pd.testing.assert_frame_equal(fastseg.score(store, prediction, metrics=METRICS), expected)
    runs = [
        fastseg.score_cohort(tmp_path / name, tmp_path / "ours", metrics="dice", **options)
        for name, options in (("gt", {"labels": labels}), ("zarr", {}))
    ]
    summaries = [run.summary().sort_values("label", ignore_index=True) for run in runs]
    pd.testing.assert_frame_equal(*summaries)


@pytest.mark.parametrize("first_region", [[1, 2, 3], 3])
def test_reference_keeps_the_channels_of_regions_class_order(tmp_path, first_region):
    regions = {"first": first_region, "second": 2, "third": 1}
    dataset = {"labels": {"background": 0, **regions}, "regions_class_order": [3, 2, 1]}
    (labels := tmp_path / "dataset.json").write_text(json.dumps(dataset))
    reference = make_blobs()
    logits = np.stack([np.where(np.isin(reference, ids), 4.0, -4.0) for ids in regions.values()])
    expected = fastseg.score(reference, logits, labels=labels, metrics="dice")
    assert expected.dice.tolist() == [1, 1, 1]
    fastseg.convert(reference, tmp_path / "a.zarr", labels=labels)
    fastseg.convert(tmp_path / "a.zarr", tmp_path / "b.zarr")
    for name in ("a.zarr", "b.zarr"):
        actual = fastseg.score(tmp_path / name, logits, metrics="dice")
        pd.testing.assert_frame_equal(actual, expected)
    assert fastseg.score(tmp_path / "a.zarr", logits, metrics="dice", labels=labels).equals(actual)
    fastseg.convert(tmp_path / "a.zarr", tmp_path / "c.zarr", labels="both=1+2")
    assert not open_input(tmp_path / "c.zarr").has_region_channels


@pytest.mark.parametrize("shape", [(20, 20), (9, 9, 3)])
def test_wide_ids_do_not_become_gray_levels(tmp_path, shape):
    array = np.array([0, 255, 251, 3], "int16")[make_blobs(shape)]
    store = fastseg.convert(array, tmp_path / "a.zarr").written[0]
    expected = fastseg.score(array, array, metrics="dice")
    pd.testing.assert_frame_equal(fastseg.score(store, store, metrics="dice"), expected)


def test_quantized_probabilities_still_sum_to_one(tmp_path):
    reference = save_nifti(tmp_path / "a.nii", make_blobs((9, 9, 9)))
    probabilities = np.random.default_rng(0).dirichlet([1] * 4, (9, 9, 9))
    image = nibabel.Nifti1Image(np.rint(probabilities * 20).astype("uint8"), np.eye(4))
    image.header.set_slope_inter(1 / 20, 0)
    nibabel.save(image, source := tmp_path / "b.nii")
    store = fastseg.convert(source, tmp_path / "b.zarr").written[0]
    expected = fastseg.score(reference, source, metrics=["dice", "soft_dice"])
    actual = fastseg.score(reference, store, metrics=["dice", "soft_dice"])
    pd.testing.assert_frame_equal(actual, expected)


def test_method_without_volumes_is_reported_as_problem(tmp_path):
    save_nifti(tmp_path / "teams/a/1.nii", make_blobs())
    (tmp_path / "teams/empty").mkdir()
    (tmp_path / "teams/dangling").symlink_to("nowhere")
    conversion = fastseg.convert(f"{tmp_path}/teams/{{method}}/{{case}}.nii", tmp_path / "out")
    assert len(conversion.written) == 1
    assert {"empty", "dangling"} <= {
        part for one in conversion.problems for part in one.file.split("/")
    }
