"""Column indices of the tables that kernels exchange. Importing this module does not load Numba."""

# Runs, in flat voxel indices. Intervals have only the first two columns, as do the spans that
# select one mask's rows from a table of intervals.
RUN_COLUMNS = 3
START, STOP, LABEL = range(RUN_COLUMNS)

# An overlay of two tables of runs: START, STOP, then each table's label, or 0.
OVERLAY_COLUMNS = 4
OVERLAY_FIRST_LABEL, OVERLAY_SECOND_LABEL = range(2, OVERLAY_COLUMNS)

# Pairs of labels or components, with the number of voxels that they share.
PAIR_COLUMNS = 3
PAIR_FIRST, PAIR_SECOND, PAIR_VOXEL_COUNT = range(PAIR_COLUMNS)

# Confusion counts of a pair of masks.
CONFUSION_COLUMNS = 3
TRUE_POSITIVES, FALSE_POSITIVES, FALSE_NEGATIVES = range(CONFUSION_COLUMNS)

# Changes: each voxel whose bytes differ from those of the previous voxel.
CHANGE_COLUMNS = 2
CHANGE_VOXEL, CHANGE_VALUE = range(CHANGE_COLUMNS)

# Segments: runs split at the ends of image rows, with the index of the run.
SEGMENT_COLUMNS = 5
SEGMENT_Z, SEGMENT_Y, SEGMENT_X_START, SEGMENT_X_STOP, SEGMENT_RUN = range(SEGMENT_COLUMNS)

# Half-open bounding boxes.
BOX_COLUMNS = 6
Z_START, Y_START, X_START, Z_STOP, Y_STOP, X_STOP = range(BOX_COLUMNS)

# Extents: the half-open ranges of rows and bits that hold one plane's points.
EXTENT_COLUMNS = 4
EXTENT_Y_START, EXTENT_Y_STOP, EXTENT_X_START, EXTENT_X_STOP = range(EXTENT_COLUMNS)

# Neighbors: the flat offset back to an adjacent earlier image row, and the reach along x.
NEIGHBOR_OFFSET, NEIGHBOR_REACH = range(2)

# Moments of a component: its voxel count and the sums of its coordinates.
MOMENT_COLUMNS = 4
MOMENT_VOXEL_COUNT, MOMENT_Z, MOMENT_Y, MOMENT_X = range(MOMENT_COLUMNS)

# Histogram entries. SQUARED_DISTANCE holds the bits of a float64.
ENTRY_COLUMNS = 4
HISTOGRAM, SQUARED_DISTANCE, WEIGHT_HIGH, WEIGHT_LOW = range(ENTRY_COLUMNS)

# The two integer parts of the weight of each corner pattern.
AREA_HIGH, AREA_LOW = range(2)

# Distance jobs: a result row, its span in each side's intervals, and the part of it to search.
JOB_COLUMNS = 7
(
    JOB_ROW,
    JOB_REFERENCE_START,
    JOB_REFERENCE_STOP,
    JOB_PREDICTION_START,
    JOB_PREDICTION_STOP,
    JOB_PART,
    JOB_PART_COUNT,
) = range(JOB_COLUMNS)

# Listed points, one row per 64-bit word. POINT_OFFSET is the index of the word's first point.
POINT_COLUMNS = 5
POINT_Z, POINT_Y, POINT_WORD, POINT_BITS, POINT_OFFSET = range(POINT_COLUMNS)

# Kinds of points. A corner has the index of the voxel after it; the shell lies just outside.
CORNERS, BOUNDARY, VOXELS, SHELL = range(4)

# Flags of channels: some value is NaN, outside [0, 1], not a valid id, not 0.
HAS_NAN, OUT_OF_RANGE, NOT_IDS, NONZERO = 1, 2, 4, 8
