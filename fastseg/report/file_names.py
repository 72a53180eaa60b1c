"""File names that are built from case ids, labels and method names."""

import hashlib
import re

_MAX_PART_BYTES = 60


def make_file_stem(*parts: str) -> str:
    """Join `parts` with `_` into a portable name without a directory or an extension.

    Spaces become `-`. If anything else is replaced or truncated, a hash keeps the name unique.
    """
    spaceless = [part.replace(" ", "-") for part in parts]
    cleaned = [
        re.sub(r"[^\w.-]+|^[.-]", "~", part).encode()[:_MAX_PART_BYTES].decode(errors="ignore")
        for part in spaceless
    ]
    if cleaned != spaceless:
        cleaned.append(hashlib.sha256(ascii(parts).encode()).hexdigest()[:6])
    return "_".join(cleaned)
