"""Match two sets of names that may differ by a prefix or suffix such as `_pred`."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

# If both names have an affix, the reference's must state its role: `a_seg` pairs with
# `a_pred`, but `train_1` does not pair with `test_1`.
_ROLE_PATTERN = re.compile(
    r"(?:[\W_]*(?:gt|ground|truth|true|ref|reference|d?segs?|segmentations?|labels?|masks?|manual"
    r"|annotations?|expert|target))+[\W_]*",
    re.IGNORECASE,
)
_TOKEN = re.compile(r"\d+|[^\W\d_]+")
_SAMPLE_SIZE = 200  # names from which candidate affixes are drawn


class Affix(NamedTuple):
    prefix: str = ""
    suffix: str = ""

    def strip_from(self, names: Collection[str]) -> dict[str, str]:
        """Map each stripped name to the original, for the `names` that have this affix."""
        first, length = len(self.prefix), len(self.prefix) + len(self.suffix)
        return {
            name[first : len(name) - len(self.suffix)]: name
            for name in names
            if len(name) > length and name.startswith(self.prefix) and name.endswith(self.suffix)
        }

    def __str__(self) -> str:
        return f"{self.prefix}NAME{self.suffix}"


def match_names(references: Collection[str], others: Collection[str]) -> tuple[dict[str, str], str]:
    """Return a one-to-one mapping of names and its rule; empty if the two best rules tie."""
    if exact_matches := {name: name for name in references if name in others}:
        return exact_matches, "by name"
    rules = [(Affix(), affix) for affix in _find_common_affixes(others, references)]
    rules += [(affix, Affix()) for affix in _find_common_affixes(references, others)]
    if not rules and (role := _find_role_affix(references)):
        rules = [
            (role, affix) for affix in _find_common_affixes(others, role.strip_from(references))
        ]
    candidates = []
    for reference_affix, other_affix in rules:
        reference_cores = reference_affix.strip_from(references)
        other_cores = other_affix.strip_from(others)
        pairs = {
            name: other_cores[core] for core, name in reference_cores.items() if core in other_cores
        }
        is_majority = 2 * len(reference_cores) > len(references)
        is_majority &= 2 * len(other_cores) >= len(others)
        if _has_alternative_reference(references, reference_affix, other_cores):
            continue
        if is_majority and (len(pairs) > 1 or not _contains_number(reference_affix, other_affix)):
            candidates.append((pairs, f"by name, {reference_affix} with {other_affix}"))
    candidates.sort(key=lambda candidate: -len(candidate[0]))
    if not candidates or (len(candidates) > 1 and len(candidates[0][0]) == len(candidates[1][0])):
        return {}, ""
    return candidates[0]


def _has_alternative_reference(
    references: Collection[str], affix: Affix, cores: Collection[str]
) -> bool:
    """Whether a reference without `affix` has one of `cores`: `1` may be `train_1` or `test_1`."""
    if all(_ROLE_PATTERN.fullmatch(text) for text in affix if text):
        return False
    names = set(references).difference(affix.strip_from(references).values())
    return any(core in cores for name in names for core, _ in _iterate_splits(name))


def _contains_number(*affixes: Affix) -> bool:
    """Whether an affix contains a number: `case_7_2` may be a different case from `case_7`."""
    texts = (text for affix in affixes for text in affix if text != "_0000")
    return any(re.search(r"(?<![^\W_])\d", text) for text in texts)


def _iterate_splits(name: str) -> Iterator[tuple[str, Affix]]:
    """Yield (core, affix) for each contiguous range of word and number tokens in `name`."""
    tokens = list(_TOKEN.finditer(name))
    for index, first in enumerate(tokens):
        for last in tokens[index:]:
            affix = Affix(name[: first.start()], name[last.end() :])
            # `pred001` is case 001, but `case_7_v2` is not case 2, nor `12b` case 12.
            splits_identifier = affix.prefix[-1:].isalnum() and not affix.prefix.isalpha()
            if not splits_identifier and not re.match(r"\d|[^\W_]{1,2}(?![^\W_])", affix.suffix):
                yield name[first.start() : last.end()], affix


def _find_common_affixes(longer: Collection[str], shorter: Collection[str]) -> list[Affix]:
    """Return the 4 affixes that most often reduce a name in `longer` to one in `shorter`."""
    affix_counts: Counter[Affix] = Counter()
    sample_count = 0
    for name in sorted(longer):
        affixes = [affix for core, affix in _iterate_splits(name) if core in shorter]
        affix_counts.update(affixes)
        sample_count += bool(affixes)
        if sample_count == _SAMPLE_SIZE:
            break
    return [affix for affix, _ in affix_counts.most_common(4)]


def _find_role_affix(references: Collection[str]) -> Affix | None:
    """Return the longest role affix, such as `_seg` or `gt_`, that all references have."""
    affixes = [
        affix
        for _, affix in _iterate_splits(min(references, default=""))
        if any(affix)
        and all(_ROLE_PATTERN.fullmatch(text) for text in affix if text)
        and len(affix.strip_from(references)) == len(references)
    ]
    return max(affixes, key=lambda affix: len("".join(affix)), default=None)
