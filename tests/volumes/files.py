"""Writes volumes with each format's usual library, and reads them back with fastseg.

Arrays here are indexed x, y, z, and affines map to RAS.
"""

import itertools

import nibabel as nib
import nrrd
import numpy as np
import pydicom
import SimpleITK as sitk
import tifffile
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, SegmentationStorage, generate_uid

from fastseg.volumes.geometry import compute_grid_transform
from fastseg.volumes.opening import open_input

AFFINE = np.array([[0.75, 0, 0, -30], [0, 1.25, 0, 12], [0, 0, 2.5, 40], [0, 0, 0, 1]])
TO_LPS = np.diag([-1.0, -1, 1, 1])
ORIENTATIONS = [
    np.column_stack([order, signs])
    for order in itertools.permutations(range(3))
    for signs in itertools.product((1, -1), repeat=3)
]


def make_labels(seed=0, shape=(13, 11, 7), dtype=np.uint8):
    """Labels 0 to 3 in blocks, without any symmetry."""
    coarse = np.random.default_rng(seed).integers(0, 4, [size // 2 + 1 for size in shape])
    return coarse[np.ix_(*(np.arange(size) // 2 for size in shape))].astype(dtype)


def tilt_affine(affine=AFFINE):
    return nib.affines.from_matvec(nib.eulerangles.euler2mat(0.3, -0.2, 0.1)) @ affine


def reorient_array(array, affine, orientation):
    reoriented_array = nib.orientations.apply_orientation(array, orientation)
    return reoriented_array, affine @ nib.orientations.inv_ornt_aff(orientation, array.shape)


def make_nibabel_writer(image_type):
    def write(path, array, affine):
        nib.save(image_type(array, affine, dtype=array.dtype), path)

    return write


def write_mgh(path, array, affine):
    nib.save(nib.MGHImage(array, affine), path)


def make_itk_writer(compress):
    def write(path, array, affine):
        image = sitk.GetImageFromArray(array.T, isVector=False)
        lps = (TO_LPS @ affine)[: array.ndim]
        spacing = np.linalg.norm(lps[:, : array.ndim], axis=0)
        image.SetSpacing(spacing.tolist())
        image.SetOrigin(lps[:, 3].tolist())
        image.SetDirection((lps[:, : array.ndim] / spacing).ravel().tolist())
        sitk.WriteImage(image, str(path), compress)

    return write


def make_pynrrd_writer(encoding):
    def write(path, array, affine):
        header = {
            "space": "right-anterior-superior",
            "space directions": affine[:3, :3].T,
            "space origin": affine[:3, 3],
            "encoding": encoding,
        }
        nrrd.write(str(path), array, header)

    return write


def write_slicer(path, layers, affine, segments):
    """`segments` holds (name, layer, value)."""
    lps = TO_LPS @ affine
    data, directions, kinds = layers[0], lps[:3, :3].T, ["domain"] * 3
    if len(layers) > 1:
        data, kinds = np.stack(layers), ["list", *kinds]
        directions = np.vstack([np.full(3, np.nan), directions])
    header = {
        "space": "left-posterior-superior",
        "space directions": directions,
        "space origin": lps[:3, 3],
        "kinds": kinds,
    }
    nrrd.write(str(path), data.astype(np.uint8), header)
    keys = "Segmentation_MasterRepresentation:=Binary labelmap\n"
    for index, (name, layer, value) in enumerate(segments):
        keys += f"Segment{index}_ID:=Segment_{index}\nSegment{index}_Name:={name}\n"
        if value is not None:
            keys += f"Segment{index}_Layer:={layer}\nSegment{index}_LabelValue:={value}\n"
    path.write_bytes(path.read_bytes().replace(b"\n\n", f"\n{keys}\n".encode(), 1))
    return path


def make_dataset(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def make_dicom_seg(masks, affine, kind="BINARY", has_slice_step=True):
    """Make a dataset with the frames of {name: mask} that are not empty, shuffled."""
    lps = TO_LPS @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    frames = [
        (number, z, mask[:, :, z].T)
        for number, mask in enumerate(masks.values(), 1)
        for z in range(mask.shape[2])
        if mask[:, :, z].any()
    ]
    frames = [frames[index] for index in np.random.default_rng(0).permutation(len(frames))]
    pixels = np.stack([frame for _, _, frame in frames]).astype(np.uint8)
    bits = 1 if kind == "BINARY" else 8
    measures = make_dataset(PixelSpacing=spacing[1::-1].round(6).tolist(), SliceThickness=5)
    if has_slice_step:
        measures.SpacingBetweenSlices = round(spacing[2], 6)
    cosines = (lps[:3, :2] / spacing[:2]).T.ravel().round(8).tolist()
    dataset = make_dataset(
        SOPClassUID=SegmentationStorage,
        SOPInstanceUID=generate_uid(entropy_srcs=["fastseg"]),
        SpecificCharacterSet="ISO_IR 192",
        Modality="SEG",
        SegmentationType=kind,
        MaximumFractionalValue=255,
        NumberOfFrames=len(frames),
        Rows=pixels.shape[1],
        Columns=pixels.shape[2],
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        PixelRepresentation=0,
        BitsAllocated=bits,
        BitsStored=bits,
        HighBit=bits - 1,
        PixelData=pydicom.pixels.pack_bits(pixels.ravel()) if bits == 1 else pixels.tobytes(),
        SegmentSequence=[
            make_dataset(SegmentNumber=number, SegmentLabel=name)
            for number, name in enumerate(masks, 1)
        ],
        SharedFunctionalGroupsSequence=[
            make_dataset(
                PixelMeasuresSequence=[measures],
                PlaneOrientationSequence=[make_dataset(ImageOrientationPatient=cosines)],
            )
        ],
        PerFrameFunctionalGroupsSequence=[
            make_dataset(
                SegmentIdentificationSequence=[make_dataset(ReferencedSegmentNumber=number)],
                PlanePositionSequence=[
                    make_dataset(ImagePositionPatient=(lps @ [0, 0, z, 1])[:3].round(4).tolist())
                ],
            )
            for number, z, _ in frames
        ],
    )
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    return dataset


def save_dicom(path, dataset):
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_dicom(path, array, affine):
    save_dicom(path, make_dicom_seg({"1": array}, affine, "LABELMAP"))


# Formats that keep an orientation, by file name.
ORIENTED = {
    "one.nii": make_nibabel_writer(nib.Nifti1Image),
    "one.nii.gz": make_nibabel_writer(nib.Nifti1Image),
    "two.nii": make_nibabel_writer(nib.Nifti2Image),
    "two.nii.gz": make_nibabel_writer(nib.Nifti2Image),
    "pair.hdr": make_nibabel_writer(nib.Nifti1Pair),
    "pair.hdr.gz": make_nibabel_writer(nib.Nifti2Pair),
    "itk.nii.gz": make_itk_writer(True),
    "plain.mgh": write_mgh,
    "packed.mgz": write_mgh,
    "raw.nrrd": make_itk_writer(False),
    "gzip.nrrd": make_itk_writer(True),
    "detached.nhdr": make_itk_writer(True),
    "bzip2.nrrd": make_pynrrd_writer("bzip2"),
    "text.nrrd": make_pynrrd_writer("ascii"),
    "raw.mha": make_itk_writer(False),
    "zlib.mha": make_itk_writer(True),
    "raw.mhd": make_itk_writer(False),
    "zlib.mhd": make_itk_writer(True),
}
BARE = {
    "c.npy": lambda path, array, _: np.save(path, np.ascontiguousarray(array)),
    "fortran.npy": lambda path, array, _: np.save(path, np.asfortranarray(array)),
    "stored.npz": lambda path, array, _: np.savez(path, array),
    "packed.npz": lambda path, array, _: np.savez_compressed(path, labels=array),
    "raw.tif": lambda path, array, _: tifffile.imwrite(path, array.T, photometric="minisblack"),
    "zlib.tiff": lambda path, array, _: tifffile.imwrite(
        path, array.T, photometric="minisblack", compression="zlib"
    ),
}
WRITERS = {**ORIENTED, **BARE, "map.dcm": write_dicom}


def write(directory, name, array, affine=AFFINE):
    directory.mkdir(exist_ok=True)
    WRITERS[name](directory / name, array, affine)
    return directory / name


def make_image(array, affine=AFFINE):
    return nib.Nifti1Image(array, affine, dtype=array.dtype)


def read_stored_array(volume):
    """Read all voxels as a (channels, slow, middle, fast) array."""
    values = np.concatenate([buffer.copy() for buffer in volume.iterate_buffers()])
    return values.reshape(volume.channels, *volume.grid.shape)


def transpose_to_user_order(array, grid):
    """Transpose an array from storage order to the user's axis order."""
    dropped = [axis for axis in range(3) if axis not in grid.axes]
    return array.transpose(*grid.axes, *dropped).reshape([grid.shape[axis] for axis in grid.axes])


def read_voxels(source, channel=0):
    volume = open_input(source).layers[0].volume
    return transpose_to_user_order(read_stored_array(volume)[channel], volume.grid)


def align_layer(grid_volume, layer, *, resample=False, ignore_geometry=False):
    """Return the voxels of `layer` on the grid of `grid_volume`, and the transform's note."""
    transform = compute_grid_transform(
        grid_volume, layer, resample=resample, ignore_geometry=ignore_geometry
    )
    values = read_stored_array(layer.volume)[0].transpose(transform.order)
    values = np.flip(values, np.flatnonzero(transform.flips))
    result = np.zeros(grid_volume.grid.shape, values.dtype)
    result[tuple(map(slice, transform.offset, np.add(transform.offset, values.shape)))] = values
    return transpose_to_user_order(result, grid_volume.grid), transform.note


def align_prediction(reference, prediction, **options):
    grid_volume = open_input(reference).layers[0].volume
    return align_layer(grid_volume, open_input(prediction).layers[0], **options)
