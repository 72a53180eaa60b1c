"""The declaration of an option, and the value types that parse and validate one."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

from fastseg.errors import FastsegError


@dataclass(frozen=True)
class ValueType:
    """Converts command-line text, a Python value or a TOML value to the value of a field."""

    description: str  # completes "NAME must be ..."
    convert: Callable[[Any], Any]  # raises TypeError or ValueError for an invalid value
    toml_type: Any  # a type, or a list that holds the type of its items
    is_valid: Callable[[Any], bool] = lambda value: True
    choices: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Option:
    """Declares a field as a command-line option, a Python keyword and a protocol key."""

    value_type: ValueType
    help_group: str | None = None  # None: a protocol key only
    help: str = ""
    metavar: str = ""  # defaults to the choices
    keyword: str = ""  # defaults to the field's name
    is_protocol_key: bool = True  # the key is the field's name
    changes_scores: bool = True  # overriding it marks a protocol as modified
    # `collect_options` sets these two from the field.
    attribute: str = ""
    default: Any = None

    @property
    def flag(self) -> str:
        return "--" + self.keyword.replace("_", "-")

    def parse_value(self, value: Any, name: str = "") -> Any:
        """Convert and validate `value`. An error names the option as `name`, or by its flag."""
        with suppress(TypeError, ValueError, OverflowError):
            if self.value_type.is_valid(converted := self.value_type.convert(value)):
                return converted
        raise FastsegError(
            f"{name or self.flag} must be {self.value_type.description}, got {value!r}."
        )


def collect_options(model: type) -> list[Option]:
    """Return the options in the `Annotated` fields of the dataclass `model`."""
    return [
        replace(
            option,
            keyword=option.keyword or field.name,
            attribute=field.name,
            default=field.default,
        )
        for field in fields(model)
        for option in getattr(field.type, "__metadata__", ())
    ]


def is_sequence(value: Any) -> bool:
    """Return whether `value` is an iterable other than a string or a 0-dimensional array."""
    is_scalar = isinstance(value, str) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not is_scalar


def convert_integer(value: Any) -> int:
    if not (number := float(value)).is_integer():
        raise ValueError(value)
    return int(number)


def convert_spacing(value: Any) -> tuple[float, ...]:
    if isinstance(value, str):
        value = re.findall(r"[^\s,;x×()\[\]]+", value)
    return tuple(map(float, value if is_sequence(value) else [value]))


def convert_metric_names(value: Any) -> tuple[str, ...]:
    """Split a string or a sequence into names, without case-insensitive duplicates."""
    text = ",".join(map(str, value)) if is_sequence(value) else str(value)
    names: dict[str, str] = {}
    for name in re.findall(r"[^\s,;]+", text):
        names.setdefault(name.lower(), name)
    return tuple(names.values())


def make_number_type(description: str, is_valid: Callable[[float], bool]) -> ValueType:
    return ValueType(description, float, float, is_valid)


def make_integer_type(description: str, is_valid: Callable[[int], bool]) -> ValueType:
    return ValueType(description, convert_integer, int, is_valid)


def make_choice_type(*choices: Any) -> ValueType:
    """Return a type that accepts the listed integers, or the listed strings in any letter case."""
    item_type = type(choices[0])
    convert = convert_integer if item_type is int else str.lower
    description = " or ".join(map(repr, choices))
    return ValueType(description, convert, item_type, choices.__contains__, choices)


BOOLEAN = ValueType("True or False", lambda value: bool([False, True].index(value)), bool)
INTEGER = ValueType("an integer", convert_integer, int)
# For a value whose meaning depends on other options. `make_settings` parses it.
DEFERRED = ValueType("", lambda value: value, None)
