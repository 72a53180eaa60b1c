"""Contours against Matplotlib's point-in-polygon test and hand-made masks."""

import nibabel
import numpy as np
import pytest
from matplotlib.path import Path as Polygon
from scipy.spatial.transform import Rotation

import fastseg
from fastseg.engine.contours import rasterization
from fastseg.errors import InputError
from fastseg.volumes.run_volume import RunVolume
from tests.dicom_files import Scan, make_box, make_prism, write_series, write_structure_set
from tests.volumes.files import make_dicom_seg, save_dicom

SCAN = Scan()


def fill_by_brute_force(contours, size):
    mask = np.zeros(size, bool)
    centers = np.argwhere(np.ones(size[:2]))
    for contour in contours:
        is_inside = Polygon(contour[:, :2]).contains_points(centers).reshape(size[:2])
        mask[:, :, round(contour[0, 2])] ^= is_inside
    return mask


def count_errors(tmp_path, contours, image, scan=SCAN, **options):
    path = write_structure_set(tmp_path / "rs.dcm", scan, {"a": contours})
    table = fastseg.score({"a": image}, path, metrics="dice", **options)
    assert table["tp"][0] > 0
    return table["fp"][0], table["fn"][0]


def make_random_contours(seed):
    """Self-intersecting polygons that overlap each other."""
    rng = np.random.default_rng(seed)
    polygons = (rng.uniform(-0.9, np.add(SCAN.size[:2], -0.1), (9, 2)) for _ in range(16))
    return [make_prism(polygon, [index // 2])[0] for index, polygon in enumerate(polygons)]


@pytest.mark.parametrize("seed", range(6))
def test_random_polygons_on_an_oblique_series_follow_the_even_odd_rule(tmp_path, seed):
    scan = Scan(directions=Rotation.from_rotvec([seed, 0.4 * seed, -0.3]).as_matrix())
    contours = make_random_contours(seed)
    image = scan.make_image(fill_by_brute_force(contours, scan.size))
    images = write_series(tmp_path / "ct", scan)
    assert count_errors(tmp_path, contours, image, scan, images=images) == (0, 0)


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1), (1, 2, 0), (1, 0, 2)])
@pytest.mark.parametrize("sign", [1, -1])
def test_edges_through_pixel_centers_are_half_open_in_any_storage_order(tmp_path, axes, sign):
    contours = make_prism([(2, 3), (10, 3), (2, 11)], [1, 2])
    x, y, z = np.indices(SCAN.size)
    mask = (x >= 2) & (y >= 3) & (x + y < 13) & (z >= 1) & (z <= 2)
    image = SCAN.make_image(mask).as_reoriented(np.c_[axes, [sign] * 3])
    assert count_errors(tmp_path, contours, image) == (0, 0)


def test_edge_just_past_a_row_of_centers_includes_that_row(tmp_path):
    contours = make_prism([(1.5, 2.5), (5.5, 2.5), (5.5, 4.00002), (1.5, 4.00002)], [1])
    mask = np.zeros(SCAN.size)
    mask[2:6, 3:5, 1] = 1
    assert count_errors(tmp_path, contours, SCAN.make_image(mask)) == (0, 0)


def test_single_structure_matches_a_binary_mask_but_not_a_label_map(tmp_path):
    path = write_structure_set(tmp_path / "rs.dcm", SCAN, {"GTV": make_box((2, 6), (3, 5), [1])})
    mask = np.zeros(SCAN.size)
    mask[2:6, 3:5, 1] = 7
    assert fastseg.dice(path, SCAN.make_image(mask), average=None).to_dict() == {"GTV": 1}
    assert fastseg.dice(SCAN.make_image(mask), path, average=None).to_dict() == {7: 1}
    mask[0, 0, 0] = 1
    with pytest.raises(InputError, match="its ids have no names"):
        fastseg.dice(path, SCAN.make_image(mask))
    assert fastseg.dice(path, SCAN.make_image(mask), labels="GTV=7") == 1


def test_hole_and_keyhole_give_the_same_ring(tmp_path):
    outer, inner = make_box((2, 14), (2, 14), [1])[0], make_box((5, 9), (6, 10), [1])[0]
    keyhole = np.vstack([outer, outer[:1], inner[:1], inner[::-1]])
    ring = np.zeros(SCAN.size, bool)
    ring[2:14, 2:14, 1], ring[5:9, 6:10, 1] = True, False
    for contours in [outer, inner], [keyhole]:
        assert count_errors(tmp_path, contours, SCAN.make_image(ring)) == (0, 0)


def test_rt_utils_contours_include_their_boundary_pixels(tmp_path):
    outer = make_prism([(2, 2), (12, 2), (12, 8), (8, 12), (2, 12)], [1])
    hole = make_prism([(5, 4), (6, 5), (5, 6), (4, 5)], [1])
    line = make_prism([(16, 3), (20, 7)], [1])
    x, y, z = np.indices(SCAN.size)
    mask = (x >= 2) & (x <= 12) & (y >= 2) & (y <= 12) & (x + y <= 20) & ((x != 5) | (y != 5))
    image = SCAN.make_image((mask | (x >= 16) & (x <= 20) & (x - y == 13)) & (z == 1))
    contours = outer + hole + line
    assert count_errors(tmp_path, contours, image, rt_utils_contours="prediction") == (0, 0)
    assert count_errors(tmp_path, contours, image, rt_utils_contours="reference")[1] > 20


@pytest.mark.parametrize("spacing", [(0.75, 1.25, 2.5), (1.0, 0.5, 2.5), (0.8, 0.8, 2.5)])
def test_rt_utils_contours_with_exchanged_pixel_spacing_are_refused(tmp_path, spacing):
    scan, exchanged = Scan(spacing=spacing), Scan(spacing=(spacing[1], spacing[0], spacing[2]))
    mask = np.zeros(scan.size)
    mask[2:8, 3:7, 1] = 1
    contours = {"a": make_prism([(2, 3), (7, 3), (7, 6), (2, 6)], [1])}

    def score_dice(written_scan):
        path = tmp_path / "rs.dcm"
        write_structure_set(path, written_scan, contours, ManufacturerModelName="rt-utils")
        return fastseg.dice({"a": scan.make_image(mask)}, path, rt_utils_contours="prediction")

    assert score_dice(scan) == 1
    if exchanged != scan:
        with pytest.raises(InputError, match="row and column spacing exchanged"):
            score_dice(exchanged)


def test_scoring_decodes_no_dense_mask_and_is_equal_in_blocks(tmp_path, monkeypatch):
    paths = [
        write_structure_set(tmp_path / f"{seed}.dcm", SCAN, {"a": make_random_contours(seed)})
        for seed in (1, 2)
    ]
    masks = [
        SCAN.make_image(fill_by_brute_force(make_random_contours(x), SCAN.size)) for x in (1, 2)
    ]
    expected = fastseg.score(*({"a": mask} for mask in masks))
    monkeypatch.delattr(RunVolume, "iterate_buffers")
    for memory in "1GB", "20kB":
        assert fastseg.score(*paths, images=masks[0], memory=memory).equals(expected)


@pytest.mark.parametrize(
    ("contours", "message", "voxel_count"),
    [
        (make_box((20, 30), (0, 2), [1]), "reach outside the grid", 8),
        (make_box((2, 4), (0, 2), [7, 8]), "reach outside the grid", 4),
        (make_box((2, 4), (0, 2), [1.3, 2.3]), "between the grid's slices", 8),
        (make_box((2, 4), (0, 2), [1.4]), "between the grid's slices", 4),
        (make_box((2, 4), (0, 2), [0, 2, 4]), "skip slices throughout", 12),
    ],
)
def test_contours_that_do_not_fit_the_grid_are_reported(tmp_path, contours, message, voxel_count):
    structures = {"a": contours, "b": make_box((2, 4), (0, 2), [1])}
    path = write_structure_set(tmp_path / "rs.dcm", SCAN, structures)
    image = SCAN.make_image(np.zeros(SCAN.size))
    with pytest.warns(UserWarning, match=f"contours of a .*{message}"):
        assert fastseg.score(path, path, images=image, metrics="dice")["tp"][0] == voxel_count
    assert fastseg.dice(path, path, images=image, labels="b") == 1


def test_one_skipped_slice_is_a_note(tmp_path, caplog):
    path = write_structure_set(
        tmp_path / "rs.dcm", SCAN, {"a": make_box((2, 4), (0, 2), [0, 1, 3])}
    )
    assert fastseg.dice(path, path, images=SCAN.make_image(np.zeros(SCAN.size))) == 1
    assert "contours of a skip slices" in caplog.text


def test_tilted_contour_is_refused(tmp_path):
    tilted = np.array([(2, 2, 1), (12, 2, 1), (12, 12, 3), (2, 12, 3)])
    with pytest.raises(InputError, match="not flat"):
        count_errors(tmp_path, [tilted], SCAN.make_image(np.ones(SCAN.size)))


def test_perimeter_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(rasterization, "MAX_PERIMETER", 30)
    with pytest.raises(InputError, match="past the limit"):
        count_errors(tmp_path, make_box((0, 9), (0, 9), [1]), SCAN.make_image(np.ones(SCAN.size)))


def test_grid_without_a_position_is_refused_until_images_are_given(tmp_path):
    mask = np.zeros(SCAN.size, np.uint8)
    mask[2:6, 3:9, 1] = 1
    contours = make_box((2, 6), (3, 9), [1])
    with pytest.raises(InputError, match="images="):
        count_errors(tmp_path, contours, mask)
    images = nibabel.Nifti1Image(mask, SCAN.affine)
    assert count_errors(tmp_path, contours, mask, images=images) == (0, 0)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("shift", [0, 0.5])
def test_edges_through_pixel_centers_allow_for_a_float32_affine(tmp_path, sign, shift):
    scan = Scan(spacing=(0.7, 0.7, 2.5), origin=(-123.4, 56.7, -8.9))
    contours = make_prism(np.array([(2, 3), (10, 3), (2, 11)]) - shift, [1])
    x, y, z = np.indices(scan.size)
    mask = (x >= 2) & (y >= 3) & (x + y < 13 - 2 * shift) & (z == 1)
    path = tmp_path / "mask.nii"
    nibabel.save(scan.make_image(mask), path)
    nibabel.save(nibabel.load(path, mmap=False).as_reoriented(np.c_[:3, [sign] * 3]), path)
    assert count_errors(tmp_path, contours, path, scan) == (0, 0)


@pytest.mark.parametrize("offset", [0.08, 0.18, 0.4])
def test_nearer_of_two_planes_is_used(tmp_path, offset):
    contours = make_box((2, 9), (3, 9), [1 + offset]) + make_box((2, 6), (3, 5), [0.98])
    mask = np.zeros(SCAN.size)
    mask[2:6, 3:5, 1] = 1
    with pytest.warns(UserWarning, match="contours of a") as warnings:
        assert count_errors(tmp_path, contours, SCAN.make_image(mask)) == (0, 0)
    assert any("only the nearest" in str(warning.message) for warning in warnings)


def test_repeated_contour_counts_once_and_rounded_hole_is_kept(tmp_path):
    outer, hole = make_box((2, 14), (2, 14), [1])[0], make_box((5, 9), (6, 10), [1.04])[0]
    ring = np.zeros(SCAN.size, bool)
    ring[2:14, 2:14, 1], ring[5:9, 6:10, 1] = True, False
    for repeated in outer, hole, outer[[2, 1, 0, 3, 2]], np.add(outer, [0, 0, 0.01]):
        assert count_errors(tmp_path, [outer, hole, repeated], SCAN.make_image(ring)) == (0, 0)


def test_contours_of_one_slightly_tilted_plane_are_combined(tmp_path):
    contours = make_box((1, 4), (2, 6), [0.92]) + make_box((18, 22), (2, 6), [0.92])
    for contour in contours:
        contour[:, 2] += 0.007 * contour[:, 0]
    mask = np.zeros(SCAN.size)
    mask[1:4, 2:6, 1] = mask[18:22, 2:6, 1] = 1
    assert count_errors(tmp_path, contours, SCAN.make_image(mask)) == (0, 0)


@pytest.mark.parametrize("slices", [[0, 2, 6], [0, 3, 6], [2], range(8)])
def test_estimated_slice_step_drops_no_contours(tmp_path, slices):
    path = write_structure_set(tmp_path / "rs.dcm", SCAN, {"a": make_box((2, 4), (3, 5), range(8))})
    mask = np.zeros(SCAN.size, bool)
    mask[2:4, 3:5, slices] = True
    dataset = make_dicom_seg({"a": mask}, SCAN.affine, has_slice_step=False)
    seg = save_dicom(tmp_path / "seg.dcm", dataset)
    expected = pytest.approx(2 * len(slices) / (8 + len(slices)))
    assert fastseg.dice(path, seg) == expected
    assert fastseg.dice(seg, path) == expected


def test_prediction_grid_that_would_drop_reference_contours_is_refused(tmp_path):
    path = write_structure_set(tmp_path / "rs.dcm", SCAN, {"a": make_box((2, 4), (3, 5), range(5))})
    prediction = Scan(spacing=(0.75, 1.25, 5)).make_image(np.ones(SCAN.size))
    with pytest.raises(InputError, match="cannot hold the reference"):
        fastseg.dice(path, {"a": prediction})
