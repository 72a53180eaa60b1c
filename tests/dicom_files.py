"""Writers of DICOM series and structure sets, for the tests, the docs and the benchmarks."""

from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
from pydicom import Dataset, FileMetaDataset
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag
from pydicom.uid import (
    CTImageStorage,
    ImplicitVRLittleEndian,
    RTDoseStorage,
    RTPlanStorage,
    RTStructureSetStorage,
    generate_uid,
)

PATIENT_NAME, BIRTH_DATE = "Quillfeather^Ottoline", "19570423"


@dataclass
class Scan:
    """A grid with sizes and spacings along x, y and z, and directions in LPS."""

    size: tuple = (24, 20, 8)
    spacing: tuple = (0.75, 1.25, 2.5)
    origin: tuple = (-10.0, 4.0, -30.0)
    directions: tuple = ((1, 0, 0), (0, 1, 0), (0, 0, 1))
    frame_uid: str = "1.2.3.1"
    series_uid: str = "1.2.3.2"

    def to_patient(self, indices):
        return np.multiply(indices, self.spacing) @ self.directions + self.origin

    @property
    def affine(self):
        affine = np.eye(4)
        affine[:3] = np.c_[np.transpose(self.directions) * self.spacing, self.origin]
        return np.diag([-1, -1, 1, 1]) @ affine

    def make_image(self, mask):
        return nibabel.Nifti1Image(np.asarray(mask, np.uint8), self.affine)


def make_prism(polygon, slices):
    """Return one contour of (x, y, z) indices on each slice."""
    return [np.c_[polygon, np.full(len(polygon), z)] for z in slices]


def make_box(x_range, y_range, slices):
    """Return the contours that enclose exactly the pixels of two half-open ranges."""
    (left, right), (top, bottom) = np.subtract([x_range, y_range], 0.5)
    return make_prism([(left, top), (right, top), (right, bottom), (left, bottom)], slices)


def make_dataset(sop_class, modality, **elements):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    dataset.update(
        {
            "SOPClassUID": sop_class,
            "SOPInstanceUID": generate_uid(),
            "Modality": modality,
            "PatientName": PATIENT_NAME,
            "PatientBirthDate": BIRTH_DATE,
            "SeriesDescription": PATIENT_NAME,
            "StudyInstanceUID": "1.2.3.3",
            **elements,
        }
    )
    return dataset


def save_dataset(dataset, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def format_decimals(values):
    return [f"{value:.6f}" for value in np.ravel(values)]


def write_series(directory, scan, intensities=None, name="CT.{}.dcm"):
    """Write one file per slice, numbered in an order other than that of the slices."""
    intensities = np.zeros(scan.size) if intensities is None else intensities
    for number, z in enumerate(np.random.default_rng(0).permutation(scan.size[2])):
        dataset = make_dataset(
            CTImageStorage,
            "CT",
            SeriesInstanceUID=scan.series_uid,
            FrameOfReferenceUID=scan.frame_uid,
            ImagePositionPatient=format_decimals(scan.to_patient([0, 0, z])),
            ImageOrientationPatient=format_decimals(scan.directions[:2]),
            PixelSpacing=format_decimals(scan.spacing[1::-1]),
            SliceThickness=scan.spacing[2],
            RescaleSlope=1,
            RescaleIntercept=-1024,
        )
        pixels = np.ascontiguousarray(intensities[:, :, z].T + 1024, np.uint16)
        dataset.set_pixel_data(pixels, "MONOCHROME2", 16)
        save_dataset(dataset, Path(directory, name.format(number)))
    return directory


def make_structure_set(scan, structures, **elements):
    """`structures` maps names to contours in indices. A contour of one vertex is a POINT."""
    rois, roi_contours = [], []
    for index, (name, contours) in enumerate(structures.items()):
        roi, item = Dataset(), Dataset()
        roi.ROINumber = item.ReferencedROINumber = 2 * index + 3
        roi.ROIName, roi.ReferencedFrameOfReferenceUID = name, scan.frame_uid
        if contours:
            item.ContourSequence = [_make_contour(scan.to_patient(x)) for x in contours]
        rois.append(roi)
        roi_contours.insert(0, item)  # the two sequences need not have the same order
    frame, study, series = Dataset(), Dataset(), Dataset()
    series.SeriesInstanceUID, frame.FrameOfReferenceUID = scan.series_uid, scan.frame_uid
    study.RTReferencedSeriesSequence, frame.RTReferencedStudySequence = [series], [study]
    return make_dataset(
        RTStructureSetStorage,
        "RTSTRUCT",
        SpecificCharacterSet="ISO_IR 192",
        ReferencedFrameOfReferenceSequence=[frame],
        StructureSetROISequence=rois,
        ROIContourSequence=roi_contours,
        **elements,
    )


def write_structure_set(path, scan, structures, **elements):
    return save_dataset(make_structure_set(scan, structures, **elements), path)


def write_export(directory, scan, structures, intensities=None):
    """Write a patient's directory: a series, a structure set, a plan and a dose."""
    write_series(directory, scan, intensities)
    write_structure_set(Path(directory, "RS.1.dcm"), scan, structures)
    save_dataset(make_dataset(RTPlanStorage, "RTPLAN"), Path(directory, "RP.1.dcm"))
    save_dataset(make_dataset(RTDoseStorage, "RTDOSE"), Path(directory, "RD.1.dcm"))
    return directory


def _make_contour(points):
    contour = Dataset()
    contour.ContourGeometricType = "CLOSED_PLANAR" if len(points) > 1 else "POINT"
    contour.NumberOfContourPoints = len(points)
    text = "\\".join(format_decimals(points)).encode()
    text += b" " * (len(text) % 2)
    # A raw element is written as it is, which is much faster than one object per number.
    tag = Tag("ContourData")
    contour[tag] = RawDataElement(tag, "DS", len(text), text, 0, True, True)
    contour.set_original_encoding(True, True, contour._character_set)
    return contour
