"""The surface that marching cubes puts in each 2x2x2 cell, derived from the cell's corners.

Voxel (z, y, x) of a cell is bit 4z + 2y + x of its pattern.
"""

import functools
import math

import numpy as np

Edge = tuple[int, int]  # a corner inside, then its neighbor outside
Vector = tuple[int, ...]

LOW_WEIGHT_BITS = 26  # a weight is kept as two integers, whose sums are exact
_STEPS = (4, 2, 1)
UNIT_WEIGHTS = np.tile([0, 1], (256, 1))


@functools.lru_cache(maxsize=64)
def compute_area_weights(spacing: tuple[float, float, float], ndim: int) -> np.ndarray:
    """Each pattern's area (its contour length in 2D) as high and low integers, in any one unit."""
    z, y, x = spacing
    if ndim == 2:
        diagonal = math.hypot(y, x) / 2
        # The contour cuts off single corners, or runs between two pairs of them.
        straight = {0b0011: x, 0b1100: x, 0b0101: y, 0b1010: y}
        cuts = (0, 1, 2, 1, 0)
        areas = np.tile([straight.get(p, cuts[p.bit_count()] * diagonal) for p in range(16)], 16)
    else:
        patterns, squared_normals = _list_triangles()
        sizes = np.sqrt((squared_normals * [(y * x) ** 2, (z * x) ** 2, (z * y) ** 2]).sum(axis=1))
        areas = np.bincount(patterns, sizes, 256)
    fixed_point = np.rint(areas * (2.0 ** (2 * LOW_WEIGHT_BITS) / areas.max())).astype(np.int64)
    return np.stack(np.divmod(fixed_point, 1 << LOW_WEIGHT_BITS), axis=1)


@functools.cache
def _list_triangles() -> tuple[np.ndarray, np.ndarray]:
    """Each triangle's pattern, and the squared components of its normal at unit spacing."""
    patterns, normals = [], []
    for pattern in range(1, 255):
        inside = pattern if pattern.bit_count() <= 4 else 255 - pattern
        for loop in _trace_loops(inside):
            for normal in _triangulate(tuple(map(_get_midpoint, loop))):
                patterns.append(pattern)
                normals.append(normal)
    return np.array(patterns), np.square(normals)


def _trace_loops(inside: int) -> list[tuple[Edge, ...]]:
    """The closed paths of cut edges. On a face with two diagonal corners, each is cut off alone."""
    cut = [(a, a ^ s) for a in range(8) for s in _STEPS if inside >> a & 1 > inside >> (a ^ s) & 1]

    def find_next_edge(edge: Edge, across: int) -> Edge:
        a, b = edge
        if not inside >> (a ^ across) & 1:
            return a, a ^ across
        return (b ^ across, b) if inside >> (b ^ across) & 1 else (a ^ across, b ^ across)

    loops = []
    while cut:
        loop = [cut.pop(0)]
        while True:
            a, b = loop[-1]
            candidates = [find_next_edge((a, b), step) for step in _STEPS if step != a ^ b]
            unused = [edge for edge in candidates if edge in cut]
            if not unused:
                break
            cut.remove(unused[0])
            loop.append(unused[0])
        loops.append(tuple(loop))
    return loops


@functools.cache
def _triangulate(points: tuple[Vector, ...]) -> list[Vector]:
    """The normals of a polygon's triangles. Of its triangulations, Lorensen's is the largest."""
    choices = [
        [
            *_triangulate(points[: apex + 1]),
            *_triangulate(points[apex:]),
            _compute_normal(points[0], points[apex], points[-1]),
        ]
        for apex in range(1, len(points) - 1)
    ]
    return max(choices, key=lambda normals: sum(math.hypot(*n) for n in normals), default=[])


def _compute_normal(a: Vector, b: Vector, c: Vector) -> Vector:
    u, v = ([end - start for start, end in zip(a, other, strict=True)] for other in (b, c))
    return u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], u[0] * v[1] - u[1] * v[0]


def _get_midpoint(edge: Edge) -> Vector:
    """In half voxels."""
    return tuple(bool(edge[0] & step) + bool(edge[1] & step) for step in _STEPS)
