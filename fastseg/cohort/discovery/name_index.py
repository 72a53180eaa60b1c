"""A directory's entries, searchable by prefix and suffix without a pass over all of them."""

from bisect import bisect_left
from functools import cached_property

Entry = tuple[str, str, bool]  # the text that patterns match, the name, and is_directory


class NameIndex:
    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries

    @cached_property
    def _by_prefix(self) -> list[tuple[str, Entry]]:
        return sorted((entry[0], entry) for entry in self.entries)

    @cached_property
    def _by_suffix(self) -> list[tuple[str, Entry]]:
        return sorted((entry[0][::-1], entry) for entry in self.entries)

    def find_candidates(self, prefix: str, suffix: str) -> list[Entry]:
        """Return the entries with `prefix` or those with `suffix`, whichever are fewer."""
        if not (prefix or suffix):
            return self.entries
        searches = [(self._by_prefix, prefix), (self._by_suffix, suffix[::-1])]
        ranges = [
            (rows, range(bisect_left(rows, (text,)), bisect_left(rows, (text + "\U0010ffff",))))
            for rows, text in searches
        ]
        rows, indices = min(ranges, key=lambda candidate: len(candidate[1]))
        return [rows[index][1] for index in indices]
