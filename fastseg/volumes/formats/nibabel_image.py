"""nibabel images. One that was loaded and is unchanged is streamed from its file."""

import os
from typing import Any

import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.nifti1 import Nifti1Header

from fastseg.volumes.formats import nifti
from fastseg.volumes.formats.grids import make_xyz_grid
from fastseg.volumes.formats.image_objects import make_volume, move_components_first
from fastseg.volumes.limits import MAX_HEADER_BYTES
from fastseg.volumes.model import Grid, Layer, Segmentation, Volume
from fastseg.volumes.streams import FileVolume, Payload, detect_gzip


def read_image(image: Any, name: str) -> Segmentation:
    header = image.header
    sizes, channels = nifti.split_sizes(tuple(map(int, image.shape)), name)
    is_nifti = isinstance(header, Nifti1Header)
    notes: tuple[str, ...] = ()
    # The affine may have been changed since the header was made.
    if is_nifti and (image.affine is None or np.allclose(image.affine, header.get_best_affine())):
        grid, notes = nifti.make_header_grid(header, sizes, name)
    else:
        grid = make_xyz_grid(name, sizes, affine=image.affine)
    names, label_notes = nifti.parse_label_names(
        item.content for item in getattr(header, "extensions", ())
    )
    volume = _make_file_volume(image, grid, channels, name) or make_volume(
        move_components_first(np.asarray(image.dataobj), len(sizes)), grid, name
    )
    return Segmentation(name, (Layer(volume, names),), notes=notes + label_notes)


def _make_file_volume(image: Any, grid: Grid, channels: int, name: str) -> Volume | None:
    """Stream the image's file if possible: that is faster, and verifies the checksum."""
    proxy = image.dataobj
    if type(proxy) is not ArrayProxy or proxy.order != "F":
        return None
    path = proxy.file_like
    if not isinstance(path, str) or path.lower().endswith((".bz2", ".zst")):
        return None
    payload = Payload(
        os.path.abspath(path), detect_gzip(path), skip=proxy.offset, footer=MAX_HEADER_BYTES
    )
    volume = FileVolume(name, grid, proxy.dtype, payload, channels)
    volume.scale = (float(proxy.slope), float(proxy.inter))
    return volume
