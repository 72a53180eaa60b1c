"""Sequential reading of voxels from raw and compressed files."""

from fastseg.volumes.streams.decoders import Codec, detect_gzip, open_decoded, read_exactly
from fastseg.volumes.streams.file_volumes import ChannelVolume, FileVolume, InterleavedVolume
from fastseg.volumes.streams.payload import Payload, TailPayload

__all__ = [
    "ChannelVolume",
    "Codec",
    "FileVolume",
    "InterleavedVolume",
    "Payload",
    "TailPayload",
    "detect_gzip",
    "open_decoded",
    "read_exactly",
]
