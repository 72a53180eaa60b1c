"""OME-Zarr's `multiscales` and `image-label` metadata, up to version 0.5."""

from typing import Any

import numpy as np

from fastseg.errors import InputError
from fastseg.volumes.zarr.geometry import Axis

_AXIS_TYPES = {"x": "space", "y": "space", "z": "space", "t": "time", "c": "channel"}


class ResolutionLevel:
    """One resolution of a multiscale image."""

    def __init__(self, multiscale: dict[str, Any], level: int, name: str) -> None:
        datasets = multiscale["datasets"]
        if not 0 <= level < len(datasets):
            raise InputError(
                name, f"it has no level {level}", f"Give a --level from 0 to {len(datasets) - 1}"
            )
        if "coordinateSystems" in multiscale:
            raise InputError(
                name,
                "it uses the coordinate systems of OME-Zarr 0.6, which are not supported",
                "Save it as OME-Zarr 0.5",
            )
        self.name = name
        self.path = validate_child_path(datasets[level]["path"])
        # Version 0.3 lists only names, and earlier ones imply them.
        axes = multiscale.get("axes", "tczyx")
        self.axes = [{"name": axis} if isinstance(axis, str) else axis for axis in axes]
        self.names = [axis["name"].lower() for axis in self.axes]
        self.scale, self.offset = np.ones(len(axes)), np.zeros(len(axes))
        self._has_scale = self._has_translation = False
        for owner in (datasets[level], multiscale):
            for transform in owner.get("coordinateTransformations") or ():
                self._apply_transform(transform)

    def _apply_transform(self, transform: dict[str, Any]) -> None:
        kind = transform["type"]
        if kind == "identity":
            return
        if kind not in ("scale", "translation") or kind not in transform:
            raise InputError(
                self.name,
                f"its coordinate transformation {kind!r} is not a listed scale or translation",
                "Save it with only those two, or resample it",
            )
        values = np.array(transform[kind], float).reshape(len(self.axes))
        with np.errstate(all="ignore"):  # what overflows is refused by `apply_axes`
            if kind == "scale":
                self.scale, self.offset = self.scale * values, self.offset * values
                self._has_scale = True
            else:
                self.offset = self.offset + values
                self._has_translation = True

    def split_axes(self, shape: tuple[int, ...]) -> tuple[list[int], int | None]:
        """Return the spatial axes and the channel axis."""
        if len(shape) != len(self.axes):
            raise ValueError(f"it names {len(self.axes)} axes for the shape {shape}")
        kinds = [
            axis.get("type") or _AXIS_TYPES.get(name)
            for axis, name in zip(self.axes, self.names, strict=True)
        ]
        space = [axis for axis, kind in enumerate(kinds) if kind == "space"]
        others = [axis for axis, kind in enumerate(kinds) if kind != "space" and shape[axis] > 1]
        if len(space) not in (2, 3):
            raise ValueError(f"{len(space)} of its axes are spatial, not 2 or 3")
        if [kinds[axis] for axis in others] not in ([], ["channel"]):
            lengths = ", ".join(f"{self.names[axis]} ({shape[axis]})" for axis in others)
            raise InputError(
                self.name,
                f"in addition to its spatial axes it has {lengths}",
                "Save each time point as its own store",
            )
        return space, others[0] if others else None

    def get_axis(self, index: int) -> Axis:
        axis = self.axes[index]
        orientation = axis.get("orientation") or ""  # RFC-4; some writers give the bare value
        return Axis(
            axis["name"],
            axis.get("unit") or "",
            float(self.scale[index]) if self._has_scale else None,
            float(self.offset[index]) if self._has_translation else None,
            orientation if isinstance(orientation, str) else orientation["value"],
        )


def validate_child_path(path: object) -> str:
    """Normalize a path from the metadata, which must stay inside the store."""
    parts = [part for part in str(path).split("/") if part not in ("", ".")]
    if not parts or ".." in parts or "\\" in str(path):
        raise ValueError(f"the path {path!r} is not a relative path inside the store")
    return "/".join(parts)


def parse_label_names(metadata: dict[str, Any]) -> dict[int, str]:
    """The specification leaves the keys of a label's properties free; these are in use."""
    names = {}
    for entry in (metadata.get("image-label") or {}).get("properties") or ():
        keys = [key for key in ("name", "label-name", "label", "class") if entry.get(key)]
        if keys and entry["label-value"] and isinstance(entry[keys[0]], str):
            names[int(entry["label-value"])] = entry[keys[0]]
    return names
