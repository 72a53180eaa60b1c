"""FreeSurfer's MGH and MGZ. nibabel decodes the header's fields."""

import numpy as np
from nibabel.freesurfer.mghformat import DATA_OFFSET, MGHHeader

from fastseg.volumes.formats.grids import make_xyz_grid
from fastseg.volumes.limits import MAX_HEADER_BYTES
from fastseg.volumes.model import Layer, Segmentation
from fastseg.volumes.streams import FileVolume, Payload, detect_gzip, open_decoded, read_exactly


def read(path: str) -> Segmentation:
    codec = detect_gzip(path)
    with open_decoded(path, codec) as stream:
        header = MGHHeader(read_exactly(stream, DATA_OFFSET), check=False)
    # The higher bytes hold FreeSurfer's intent code, such as 1 for labels.
    if header["version"] & 0xFF != 1:
        raise ValueError(f"expected MGH header version 1, got {header['version'] & 0xFF}")
    *sizes, frame_count = header["dims"].tolist()
    with np.errstate(all="ignore"):
        grid = make_xyz_grid(
            path, sizes, affine=header.get_affine(), spacing=header["delta"].tolist()
        )
    # Scan parameters and tags follow the voxels.
    payload = Payload(path, codec, skip=DATA_OFFSET, footer=MAX_HEADER_BYTES)
    volume = FileVolume(path, grid, header.get_data_dtype(), payload, frame_count)
    return Segmentation(path, (Layer(volume),))
