"""The digest of keys, fingerprints and checksums."""

import hashlib


def compute_digest(*parts: object, size: int = 16) -> bytes:
    """Hash each part's bytes, or its `ascii` form. Run directories store it, so it is fixed."""
    encoded = (x if isinstance(x, bytes | bytearray) else ascii(x).encode() for x in parts)
    return hashlib.blake2b(b"\0".join(encoded), digest_size=size).digest()
