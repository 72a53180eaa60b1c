"""Text forms of the inputs that are not one file: a frame, a slice, and an object in memory.

A cohort identifies every input by text, which its journal hashes and cases.csv stores.
"""

import re
import uuid
from typing import Any, NamedTuple, Self

_FRAME_SUFFIX = re.compile(r"#frame=(\d{1,9})/(\d{1,9})$")
ZARR_NODE_FILES = ("zarr.json", ".zarray", ".zgroup")  # one of them marks an array or a group
ZARR_METADATA_FILES = (*ZARR_NODE_FILES, ".zattrs")
IN_MEMORY_PREFIX = "in-memory "
_SLICE_KEY = re.compile(r"(.*)#slice=(\d+)", re.DOTALL)


class InMemoryInput(str):
    """The name of an array, image or tensor in a cohort, which carries the object itself."""

    source: Any
    fingerprint: str

    def __new__(cls, name: str, source: Any = None, fingerprint: str = "") -> Self:
        instance = super().__new__(cls, name)
        instance.source = source
        # Hashing the voxels would take longer than scoring them, so no saved result is reused.
        instance.fingerprint = fingerprint or uuid.uuid4().hex
        return instance


class Frame(NamedTuple):
    location: str  # of the whole time series
    frame_index: int
    frame_count: int  # of the reference, which a prediction must equal


def is_lost_object(location: object) -> bool:
    """Whether `location` is only the name of an `InMemoryInput`, as cases.csv stores it."""
    return type(location) is str and location.startswith(IN_MEMORY_PREFIX)


def format_frame(frame: Frame) -> str:
    suffix = f"#frame={frame.frame_index}/{frame.frame_count}"
    return _rename_location(frame.location, frame.location + suffix)


def parse_frame(location: str) -> Frame | None:
    if not (match := _FRAME_SUFFIX.search(location)):
        return None
    series = _rename_location(location, location[: match.start()])
    return Frame(series, int(match[1]), int(match[2]))


def format_slice_key(structure: str, number: int) -> str:
    """Return a slice's key in a mapping of files. `structure` is "" for a label map."""
    return f"{structure}#slice={number}"


def parse_slice_key(key: object) -> tuple[str, int] | None:
    match = _SLICE_KEY.fullmatch(key) if isinstance(key, str) else None
    return (match[1], int(match[2])) if match else None


def _rename_location(location: str, name: str) -> str:
    if isinstance(location, InMemoryInput):
        return InMemoryInput(name, location.source, location.fingerprint)
    return name


def is_url(location: str) -> bool:
    return "://" in location
