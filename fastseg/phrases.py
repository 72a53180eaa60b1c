"""Counts and lists as they are written in messages."""

from collections.abc import Sequence


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun`, which takes an "s" unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(texts: Sequence[object], limit: int = 5) -> str:
    """Join the first `limit` texts with commas, and append the number of omitted ones."""
    suffix = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(map(str, texts[:limit])) + suffix


def join_words(words: list[str]) -> str:
    """Join `words` as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
