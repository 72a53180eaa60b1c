"""The layout of a vector of sums over probabilities. Importing it does not load Numba."""

# For target t and probability p. The last four are the losses of the foreground and of the
# background, without and with the focal factor.
SUMS = 10
VOXELS, T, TT, P, PP, TP, LOG_ON, LOG_OFF, FOCAL_ON, FOCAL_OFF = range(SUMS)

LARGEST_LOSS = 100.0  # of one voxel, as in PyTorch: a confident miss stays finite
