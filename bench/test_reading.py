"""Reading each format, against the library that people usually read it with.

Both sides decode every voxel and count those that are not zero.
"""

import operator

import nibabel as nib
import nrrd
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image
from zlib_ng import gzip_ng

import fastseg
from bench.pairs import make_organ_pair
from bench.saving import Target
from fastseg.volumes.opening import open_input
from tests.volumes import files


def count_with_itk(path):
    image = sitk.ReadImage(str(path))
    return np.count_nonzero(sitk.GetArrayViewFromImage(image))


def count_with_numpy(path):
    loaded = np.load(path)
    return np.count_nonzero(loaded if path.suffix == ".npy" else loaded[loaded.files[0]])


def count_with_pydicom(path):
    """Frames are of no use until each is put in its segment, at its position."""
    dataset = pydicom.dcmread(path)
    groups = dataset.PerFrameFunctionalGroupsSequence
    segments = [group.SegmentIdentificationSequence[0].ReferencedSegmentNumber for group in groups]
    heights = np.array([group.PlanePositionSequence[0].ImagePositionPatient[2] for group in groups])
    slices = np.rint((heights - heights.min()) / files.AFFINE[2, 2]).astype(int)
    masks = np.zeros((max(segments), slices.max() + 1, dataset.Rows, dataset.Columns), np.uint8)
    masks[np.array(segments) - 1, slices] = dataset.pixel_array
    return np.count_nonzero(masks)


LIBRARIES = {
    "nibabel": lambda path: np.count_nonzero(np.asarray(nib.load(path).dataobj).ravel("K")),
    "pynrrd": lambda path: np.count_nonzero(nrrd.read(str(path))[0].ravel("K")),
    "SimpleITK": count_with_itk,
    "NumPy": count_with_numpy,
    "tifffile": lambda path: np.count_nonzero(tifffile.imread(path)),
    "Pillow": lambda path: np.count_nonzero(np.asarray(Image.open(path))),
    "pydicom": count_with_pydicom,
}
FORMATS = {
    "NIfTI, gzip": ("one.nii.gz", "nibabel"),
    "NIfTI, raw": ("one.nii", "nibabel"),
    "MGZ": ("packed.mgz", "nibabel"),
    "NRRD, gzip": ("gzip.nrrd", "pynrrd"),
    "NRRD, raw": ("raw.nrrd", "pynrrd"),
    "Slicer, 3 layers": ("layers.seg.nrrd", "pynrrd"),
    "MetaImage, zlib": ("zlib.mha", "SimpleITK"),
    "MetaImage, raw": ("raw.mha", "SimpleITK"),
    ".npy": ("c.npy", "NumPy"),
    ".npz, compressed": ("packed.npz", "NumPy"),
    "TIFF, zlib": ("zlib.tiff", "tifffile"),
    "TIFF, raw": ("raw.tif", "tifffile"),
    "PNG, one slice": ("slice.png", "Pillow"),
    "DICOM SEG, 8 segments": ("binary.dcm", "pydicom"),
}


def count_with_fastseg(path):
    layers = open_input(path).layers
    return sum(
        np.count_nonzero(buffer) for layer in layers for buffer in layer.volume.iterate_buffers()
    )


@pytest.fixture(scope="module")
def labels(smoke):
    """Indexed x, y, z, as the files store them."""
    shape = (24, 48, 48) if smoke else (160, 512, 512)
    return make_organ_pair("CT", shape, 8, (2.5, 1.0, 1.0)).reference.T


def write_input(directory, name, labels):
    path = directory / name
    if name == "slice.png":
        Image.fromarray(labels.T[labels.shape[2] // 2]).save(path)
    elif name == "layers.seg.nrrd":
        layers = [labels * (labels % 3 == layer) for layer in range(3)]
        segments = [(f"organ {value}", value % 3, value) for value in range(1, 9)]
        files.write_slicer(path, layers, files.AFFINE, segments)
    elif name == "binary.dcm":
        masks = {f"organ {value}": labels == value for value in range(1, 9)}
        files.save_dicom(path, files.make_dicom_seg(masks, files.AFFINE))
    else:
        files.write(directory, name, labels)
    return path


@pytest.mark.parametrize("case", FORMATS)
def test_reading(compare, tmp_path, labels, case):
    name, library = FORMATS[case]
    path = write_input(tmp_path, name, labels)
    calls = {
        "fastseg": lambda: count_with_fastseg(path),
        "usual library": lambda: LIBRARIES[library](path),
    }
    counted = compare(
        "Reading one file",
        f"{case} ({library})",
        calls,
        agree=operator.eq,
        voxels=labels.size // (labels.shape[2] if name == "slice.png" else 1),
        targets=[Target(1, minimum=1)],
    )
    assert counted


@pytest.mark.parametrize("count", [10, 117])  # peak memory should be alike
def test_case_with_one_file_per_structure(compare, tmp_path, smoke, count):
    count, shape = (count // 20 + 1, (24, 48, 48)) if smoke else (count, (160, 256, 256))
    pair = make_organ_pair("CT", shape, count, (1.5, 1.5, 1.5))
    sides = [{}, {}]
    for index, volume in enumerate((pair.reference, pair.prediction)):
        for label in range(1, count + 1):
            mask = (volume == label).view(np.uint8).T
            path = files.write(tmp_path / f"{index}_{label}", "one.nii.gz", mask)
            sides[index][f"organ_{label}"] = path

    def score_case():
        scores = fastseg.score(*sides, metrics=["dice"])
        return (2 * scores.tp + scores.fp + scores.fn).sum()

    def decompress_files():
        """The least that any reader must do, by the fastest inflater, in pieces."""
        for path in (*sides[0].values(), *sides[1].values()):
            with gzip_ng.open(path) as file:
                while file.read(1 << 18):
                    pass

    foreground = np.count_nonzero(pair.reference) + np.count_nonzero(pair.prediction)
    compare(
        "Dice of a case with one file per structure",
        f"{count} structures a side",
        {"fastseg": score_case, "inflating alone, one core": decompress_files},
        agree=lambda voxel_count, _: voxel_count == foreground,
        voxels=2 * count * pair.reference.size,
        targets=[Target(0.67)],
    )
