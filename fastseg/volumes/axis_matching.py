"""Match the axes of two grids by name or by order, without using their affines."""

from fastseg.volumes.model import Grid, Triple

CHANNEL_NAMES = ("c", "c^", "channel", "channels", "class", "classes")  # `c^` is funlib's
TIME_NAMES = ("t", "time")


def get_xyz(grid: Grid) -> tuple[int, ...] | None:
    """Return the storage axes x, y and z, if the format or `axis_names` identifies them."""
    if grid.xyz or not grid.axis_names:
        return grid.xyz
    axes, names = _index_axes_by_name(grid), "xyz"[: grid.ndim]
    return tuple(axes[name] for name in names) if axes.keys() == set(names) else None


def find_shared_axes(target: Grid, source: Grid) -> dict[int, int]:
    """Map each storage axis of `target` to the one in `source` that has the same name."""
    if not (target.axis_names or source.axis_names):
        return {}
    source_axes = _index_axes_by_name(source)
    return {
        axis: source_axes[name]
        for name, axis in _index_axes_by_name(target).items()
        if name in source_axes
    }


def match_axes(target: Grid, source: Grid) -> Triple:
    """Return the `source` axis for each `target` axis: by name, or else in array order."""
    shared = find_shared_axes(target, source)
    target_xyz, source_xyz = get_xyz(target), get_xyz(source)
    target_axes, source_axes = (
        (target_xyz, source_xyz) if target_xyz and source_xyz else (target.axes, source.axes)
    )
    target_unmatched = [axis for axis in target_axes if axis not in shared]
    source_unmatched = [axis for axis in source_axes if axis not in shared.values()]
    if len(target_axes) != len(source_axes):
        # A 2D image stands for a volume with an axis of length 1, the last if there are several.
        axes_2d, axes_3d, shape, missing_axis = (
            (target_unmatched, source_unmatched, source.shape, 3 - sum(target_axes))
            if len(target_axes) == 2
            else (source_unmatched, target_unmatched, target.shape, 3 - sum(source_axes))
        )
        singleton_indices = [index for index, axis in enumerate(axes_3d) if shape[axis] == 1]
        axes_2d.insert(singleton_indices[-1] if singleton_indices else 2, missing_axis)
    elif len(target_axes) == 2:
        target_unmatched.append(3 - sum(target_axes))
        source_unmatched.append(3 - sum(source_axes))
    matched = shared | dict(zip(target_unmatched, source_unmatched, strict=True))
    return matched[0], matched[1], matched[2]


def _index_axes_by_name(grid: Grid) -> dict[str, int]:
    if grid.axis_names:
        return dict(zip(map(str.casefold, grid.axis_names), grid.axes, strict=True))
    return dict(zip("xyz", grid.xyz or (), strict=False))
