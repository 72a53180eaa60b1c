"""Natural ordering of case, method and label names."""

import re


def get_natural_sort_key(name: str) -> tuple[list[tuple[int, str]], str]:
    """Return a sort key that orders `case_2` before `case_10`."""
    parts = re.split(r"([0-9]+)", name.casefold())
    digits = [part.lstrip("0") for part in parts]
    return [(len(digits[i]), digits[i]) if i % 2 else (0, p) for i, p in enumerate(parts)], name
