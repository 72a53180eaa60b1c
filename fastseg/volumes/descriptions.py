"""Grids and their differences as text, for error messages."""

import numpy as np

from fastseg.volumes.model import Grid, Triple


def describe_grid(grid: Grid) -> str:
    """Describe a grid, with its axes in the order of the user's array."""
    parts = ["shape " + " x ".join(str(grid.shape[axis]) for axis in grid.axes)]
    if grid.axis_names:
        parts.append(f"axes ({', '.join(grid.axis_names)})")
    unit = " mm" if grid.spacing else ""
    if (steps := grid.steps) is not None:
        parts.append("spacing " + " x ".join(f"{steps[axis]:.6g}" for axis in grid.axes) + unit)
    if grid.affine is not None:
        origin = ", ".join(f"{round(value, 5) + 0.0:.7g}" for value in grid.affine[:3, 3])
        parts.append(f"origin ({origin}){unit}")
        letters, tilt = find_orientation(grid.affine, grid.axes)
        tilt_text = f" tilted by {tilt:.3g} degrees" if tilt > 1e-3 else ""
        parts.append(f"orientation {letters}{tilt_text}" if grid.oriented else "no orientation")
    return ", ".join(parts)


def find_orientation(affine: np.ndarray, axes: tuple[int, ...]) -> tuple[str, float]:
    """Return the nearest axis codes, such as RAS, and the largest tilt from them in degrees."""
    letters, tilt = "", 0.0
    for direction in affine[:3, axes].T:
        world_axis = np.abs(direction).argmax()
        letters += ("RAS" if direction[world_axis] > 0 else "LPI")[world_axis]
        cosine = min(abs(direction[world_axis]) / np.linalg.norm(direction), 1.0)
        tilt = max(tilt, np.degrees(np.arccos(cosine)))
    return letters, tilt


def describe_difference(expected: np.ndarray, actual: np.ndarray, shape: Triple, unit: str) -> str:
    """Name the differences between two affines of one index space, however small they are."""
    axes = [axis for axis in range(3) if shape[axis] > 1]
    columns = [affine[:3, axes] for affine in (expected, actual)]
    lengths = [np.linalg.norm(vectors, axis=0) for vectors in columns]
    chord = np.linalg.norm(columns[0] / lengths[0] - columns[1] / lengths[1], axis=0).max(initial=0)
    angle = np.degrees(2 * np.arcsin(min(chord / 2, 1)))
    percent = 100 * np.abs(lengths[1] / lengths[0] - 1).max(initial=0)
    distance = np.linalg.norm(expected[:3, 3] - actual[:3, 3])
    parts = {
        f"the origins differ by {distance:.3g}{unit}": distance > 1e-3 * lengths[0].min(initial=1),
        f"the spacings differ by {percent:.3g}%": percent > 1e-4,
        f"the axis directions differ by {angle:.3g} degrees": angle > 1e-4,
    }
    return ", ".join(text for text, differs in parts.items() if differs)
