"""Formats that crop and overlap by design: Slicer's .seg.nrrd and DICOM SEG."""

import numpy as np
import pytest
from nibabel.affines import from_matvec
from numpy.testing import assert_array_equal
from pydicom.uid import DeflatedExplicitVRLittleEndian, ImplicitVRLittleEndian, RLELossless

from fastseg.errors import InputError
from fastseg.volumes.geometry import find_common_grid
from fastseg.volumes.opening import open_input
from tests.volumes import files
from tests.volumes.files import (
    AFFINE,
    align_layer,
    make_dicom_seg,
    make_image,
    make_labels,
    save_dicom,
    write_slicer,
)

CROP = np.s_[2:11, 1:8, 2:6]
CROPPED = AFFINE @ from_matvec(np.eye(3), [2, 1, 2])


def make_padded_labels(seed):
    labels = np.zeros_like(make_labels())
    labels[CROP] = make_labels(seed)[CROP]
    return labels


def read_aligned_masks(reference, source):
    """Return each segment's mask on the reference's grid, by name."""
    grid_volume, masks = open_input(reference).layers[0].volume, {}
    segmentation = open_input(source)
    assert segmentation.by_name
    for layer in segmentation.layers:
        values = align_layer(grid_volume, layer)[0]
        masks |= {name: values == value for value, name in layer.names.items()}
        masks |= {layer.structure: values} if layer.structure else {}
    return masks


def assert_same_masks(actual, expected):
    assert actual.keys() == expected.keys()
    for name, mask in expected.items():
        assert_array_equal(actual[name], mask, name)


@pytest.mark.parametrize("orientation", files.ORIENTATIONS[::7])
def test_slicer_layers_are_aligned_and_named(tmp_path, orientation):
    first, affine = files.reorient_array(make_padded_labels(0)[CROP], CROPPED, orientation)
    second, _ = files.reorient_array(make_padded_labels(1)[CROP] == 1, CROPPED, orientation)
    segments = [("côte: left", 0, 1), ("b", 0, 2), ("c", 0, 3), ("overlap", 1, 1)]
    path = write_slicer(tmp_path / "a.seg.nrrd", [first, second], affine, segments)
    expected = {name: make_padded_labels(layer) == value for name, layer, value in segments}
    assert_same_masks(read_aligned_masks(make_image(make_labels()), path), expected)


def test_legacy_slicer_file_has_one_layer_per_segment(tmp_path):
    masks = {"a": make_padded_labels(0) == 1, "b": make_padded_labels(1) == 1}
    layers = [mask[CROP] for mask in masks.values()]
    path = write_slicer(tmp_path / "a.seg.nrrd", layers, CROPPED, [(n, 0, None) for n in masks])
    assert_same_masks(read_aligned_masks(make_image(make_labels()), path), masks)


def test_empty_slicer_file_matches_any_grid(tmp_path):
    path = write_slicer(tmp_path / "a.seg.nrrd", [np.zeros((1, 1, 1))], np.eye(4), [("a", 0, 1)])
    assert not read_aligned_masks(make_image(make_labels()), path)["a"].any()
    assert (
        find_common_grid(open_input(path), open_input(make_image(make_labels()))).grid.voxels
        == make_labels().size
    )


@pytest.mark.parametrize(("shift", "cause"), [(0.5, "voxels off"), (-3, "reaches outside")])
def test_misaligned_or_out_of_bounds_crop_is_rejected(tmp_path, shift, cause):
    affine = CROPPED @ from_matvec(np.eye(3), [shift, 0, 0])
    path = write_slicer(
        tmp_path / "a.seg.nrrd", [make_padded_labels(0)[CROP]], affine, [("a", 0, 1)]
    )
    with pytest.raises(InputError, match=cause):
        read_aligned_masks(make_image(make_labels()), path)


def test_a_cropped_reference_is_widened_to_the_prediction(tmp_path):
    path = write_slicer(
        tmp_path / "a.seg.nrrd", [make_padded_labels(0)[CROP]], CROPPED, [("a", 0, 1)]
    )
    reference = open_input(path)
    prediction = open_input(
        make_image(*files.reorient_array(make_labels(1), AFFINE, files.ORIENTATIONS[29]))
    )
    grid_volume = find_common_grid(reference, prediction)
    assert_array_equal(align_layer(grid_volume, reference.layers[0])[0], make_padded_labels(0))
    assert_array_equal(align_layer(grid_volume, prediction.layers[0])[0], make_labels(1))
    assert find_common_grid(reference) is reference.layers[0].volume


def make_masks_with_empty_slices():
    masks = {"côte": make_labels(0) == 1, "overlap": make_labels(1) > 0, "empty": make_labels() > 9}
    for mask in masks.values():
        mask[:, :, [0, 3, 4]] = False
    return masks


@pytest.mark.parametrize("has_slice_step", [True, False])
@pytest.mark.parametrize("orientation", files.ORIENTATIONS[:8:3])
def test_dicom_frames_are_ordered_by_position(tmp_path, has_slice_step, orientation):
    affine = files.tilt_affine()
    reoriented_masks = {
        name: files.reorient_array(mask, affine, orientation)
        for name, mask in make_masks_with_empty_slices().items()
    }
    masks = {name: mask for name, (mask, _) in reoriented_masks.items()}
    dataset = make_dicom_seg(masks, reoriented_masks["empty"][1], has_slice_step=has_slice_step)
    path = save_dicom(tmp_path / "a.dcm", dataset)
    assert_same_masks(
        read_aligned_masks(make_image(make_labels(), affine), path), make_masks_with_empty_slices()
    )


def test_single_dicom_frame_aligns_regardless_of_thickness(tmp_path):
    mask = (make_labels() > 0) & (np.arange(7) == 3)
    path = save_dicom(tmp_path / "a.dcm", make_dicom_seg({"a": mask}, AFFINE, has_slice_step=False))
    assert_same_masks(read_aligned_masks(make_image(make_labels()), path), {"a": mask})
    reference, prediction = open_input(path), open_input(make_image(make_labels()))
    assert_array_equal(
        align_layer(find_common_grid(reference, prediction), reference.layers[0])[0], mask
    )


@pytest.mark.parametrize("syntax", [ImplicitVRLittleEndian, RLELossless])
def test_fractional_dicom_preserves_values_and_scale(tmp_path, syntax):
    fractions = {
        name: mask * make_labels(2) * 85 for name, mask in make_masks_with_empty_slices().items()
    }
    dataset = make_dicom_seg(fractions, AFFINE, "FRACTIONAL")
    if syntax.is_compressed:
        dataset.compress(syntax)
    dataset.file_meta.TransferSyntaxUID = syntax
    path = save_dicom(tmp_path / "a.dcm", dataset)
    assert_same_masks(read_aligned_masks(make_image(make_labels()), path), fractions)
    assert open_input(path).layers[0].volume.scale == (1 / 255, 0)


def pack_bits(pixels):
    """Pack as DICOM PS3.5 8.1.1 defines: the first pixel is the lowest bit of the first byte."""
    number = sum(int(pixel) << index for index, pixel in enumerate(pixels.flat))
    return number.to_bytes((pixels.size + 7) // 8, "little")


@pytest.mark.parametrize("shape", [(3, 2, 5), (3, 3, 7), (7, 5, 4), (7, 1, 17)])
def test_binary_dicom_frames_start_within_a_byte(tmp_path, shape):
    mask = np.random.default_rng(0).integers(0, 2, shape, np.uint8)
    mask[0, 0] = 1
    dataset = make_dicom_seg({"a": mask}, np.eye(4))
    groups = dataset.PerFrameFunctionalGroupsSequence
    frames = mask.T[[int(x.PlanePositionSequence[0].ImagePositionPatient[2]) for x in groups]]
    dataset.PixelData = pack_bits(frames)
    assert_array_equal(files.read_voxels(save_dicom(tmp_path / "a.dcm", dataset)), mask)
    dataset.PixelData = b"".join(map(pack_bits, frames))
    with pytest.raises(InputError, match="padded to whole bytes"):
        open_input(save_dicom(tmp_path / "padded.dcm", dataset))


@pytest.mark.parametrize(
    ("shape", "writer", "last_index", "cause"),
    [
        ((3, 2, 2), "highdicom0.28.2", 0, "highdicom wrote it"),
        ((3, 2, 2), "other", -1, "non-zero bits after"),
        ((3, 3, 2), "other", -1, "non-zero bits after"),
        ((7, 2, 4), "other", -1, "non-zero bits after"),
    ],
)
def test_padded_dicom_frames_of_the_packed_length_are_refused(
    tmp_path, shape, writer, last_index, cause
):
    mask = np.zeros(shape, np.uint8)
    mask[last_index, last_index] = 1
    dataset = make_dicom_seg({"a": mask}, np.eye(4))
    packed = pack_bits(mask.T)
    dataset.PixelData = packed + b"0" * (len(packed) % 2)  # as highdicom pads an odd length
    assert_array_equal(files.read_voxels(save_dicom(tmp_path / "a.dcm", dataset)), mask)
    padded = b"".join(map(pack_bits, mask.T))
    assert len(padded) == len(dataset.PixelData)
    dataset.PixelData, dataset.file_meta.ImplementationVersionName = padded, writer
    with pytest.raises(InputError, match=f"{cause}.* padded to whole bytes"):
        open_input(save_dicom(tmp_path / "padded.dcm", dataset))


def test_packed_dicom_frames_may_end_with_the_character_zero(tmp_path):
    mask = np.zeros((7, 2, 4), np.uint8)
    mask[6, 0] = 1  # no bit is set where a padded frame would have its padding
    dataset = make_dicom_seg({"a": mask}, np.eye(4))
    dataset.PixelData = pack_bits(mask.T) + b"0"
    assert_array_equal(files.read_voxels(save_dicom(tmp_path / "a.dcm", dataset)), mask)


def move_first_frame(dataset, height):
    plane = dataset.PerFrameFunctionalGroupsSequence[0].PlanePositionSequence[0]
    plane.ImagePositionPatient[2] = height


@pytest.mark.parametrize(
    ("modify_dataset", "cause"),
    [
        (lambda dataset: setattr(dataset, "Modality", "RTSTRUCT"), "RTSTRUCT, not a segmentation"),
        (lambda dataset: move_first_frame(dataset, 43.6), "not evenly spaced"),
        (lambda dataset: move_first_frame(dataset, 2.5e7), "slices, past the limit"),
        (lambda dataset: setattr(dataset, "Rows", 4000), "truncated, or its header is wrong"),
        (
            lambda dataset: setattr(
                dataset.file_meta, "TransferSyntaxUID", DeflatedExplicitVRLittleEndian
            ),
            "dcmconv",
        ),
    ],
)
def test_unsupported_or_invalid_dicom_is_rejected(tmp_path, modify_dataset, cause):
    dataset = make_dicom_seg(make_masks_with_empty_slices(), AFFINE)
    modify_dataset(dataset)
    with pytest.raises(InputError, match=cause):
        open_input(save_dicom(tmp_path / "a.dcm", dataset))
