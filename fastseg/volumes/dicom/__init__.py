"""DICOM structure sets, image series, and the export directories that hold both."""
