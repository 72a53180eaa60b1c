"""Readers and geometry: every input becomes a `Segmentation`."""
