"""Reads a layer's voxels as runs on the reference's grid."""
