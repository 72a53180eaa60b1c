"""Protocols: TOML files that specify how a challenge is scored."""

import difflib
import os
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastseg.errors import FastsegError
from fastseg.settings.labels import parse_ids, parse_labels
from fastseg.settings.model import (
    LESION_OPTIONS,
    SETTINGS_OPTIONS,
    Label,
    LesionRules,
    Ranking,
    Settings,
)
from fastseg.settings.options import Option, collect_options, make_choice_type
from fastseg.volumes.model import normalize_name

BUILTIN_DIRECTORY = Path(__file__).with_name("builtin")


def _make_schema(options: list[Option]) -> dict[str, Any]:
    return {option.attribute: option for option in options if option.is_protocol_key}


# A schema is an option, a type, a list that holds its items' schema, or a dict of schemas by key.
_PROTOCOL_SCHEMA = _make_schema(SETTINGS_OPTIONS) | {
    "name": str,
    "description": str,
    "labels": dict,
    "lesions": _make_schema(LESION_OPTIONS),
    "ranking": _make_schema(collect_options(Ranking))
    | {"metrics": [str], "weights": [float], "tie_break": {"label": str, "metric": str}},
}
_LABEL_SCHEMA = {
    "ids": [int],
    "prediction_ids": [int],
    "tolerance": float,
    "crop_to_reference": Option(make_choice_type("all-slices", "without-last-slice")),
}
_TYPE_NAMES = {
    str: "a quoted string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    int | str: 'an integer or "none"',
    dict: "a table",
    list: "a list in square brackets",
}


def list_builtin_protocols() -> list[str]:
    return sorted(path.stem for path in BUILTIN_DIRECTORY.glob("*.toml"))


def find_protocol(protocol: str | os.PathLike[str]) -> Path:
    name = str(protocol)
    if name.lower() in list_builtin_protocols():
        return BUILTIN_DIRECTORY / f"{name.lower()}.toml"
    if not os.path.isfile(path := os.path.expanduser(name)):
        names = ", ".join(list_builtin_protocols())
        raise FastsegError(f"The protocol {name!r} is neither a file nor one of {names}.")
    return Path(path)


def parse_protocol(text: str, default_name: str) -> Settings:
    """Parse TOML `text`, validating each key, type and value."""
    try:
        table = _parse_value(tomllib.loads(text), _PROTOCOL_SCHEMA, "")
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise FastsegError(f"The protocol is not valid TOML: {error}.") from None
    if not table:
        raise FastsegError("The protocol is empty: expected at least one key.")
    table.pop("description", None)
    table["protocol"] = table.pop("name", default_name)
    table["lesions"] = LesionRules(**table.get("lesions", {}))
    if "labels" in table:
        table["labels"], ignore_id = _parse_label_table(table["labels"], table.get("background"))
        table.setdefault("ignore", ignore_id)
    if "ranking" in table:
        if (tie_break := table["ranking"].get("tie_break")) is not None:
            if "metric" not in tie_break:
                raise FastsegError("`ranking.tie_break` requires `metric`.")
            table["ranking"]["tie_break"] = (tie_break.get("label", "all"), tie_break["metric"])
        table["ranking"] = Ranking(**table["ranking"])
    return Settings(**table)


def _parse_label_table(
    table: dict[str, Any], background: Any
) -> tuple[tuple[Label, ...], int | None]:
    """Parse `[labels]`, which maps each name to an id, a list of ids or a `_LABEL_SCHEMA` table."""
    attributes_by_name, ids_by_name = {}, {}
    for name, value in table.items():
        key_path = f"labels.{name}"
        if isinstance(value, dict):
            is_single_id = type(value.get("ids")) is int
            attributes = _parse_value(
                value, _LABEL_SCHEMA | {"ids": int if is_single_id else [int]}, key_path
            )
            ids_by_name[name] = attributes.pop("ids", None)
            if "prediction_ids" in attributes:
                attributes["prediction_ids"] = parse_ids(attributes["prediction_ids"], name)
            attributes_by_name[normalize_name(name)] = attributes
        else:
            schema = [int] if isinstance(value, list) else int
            ids_by_name[name] = _parse_value(value, schema, key_path)
    labels, ignore_id = parse_labels(ids_by_name, Settings(background=background).background_id)
    return tuple(
        replace(label, **attributes_by_name.get(normalize_name(label.name), {}))
        for label in labels or ()
    ), ignore_id


def _parse_value(value: Any, schema: Any, key_path: str) -> Any:
    if isinstance(schema, Option):
        _parse_value(value, schema.value_type.toml_type, key_path)
        return schema.parse_value(value, f"`{key_path}`")
    expected_type: Any = type(schema) if isinstance(schema, list | dict) else schema
    if expected_type is float and type(value) is int:
        return float(value)
    if not isinstance(value, expected_type) or isinstance(value, bool) != (expected_type is bool):
        raise FastsegError(f"`{key_path}` must be {_TYPE_NAMES[expected_type]}, got {value!r}.")
    if isinstance(schema, list):
        return tuple(
            _parse_value(item, schema[0], f"{key_path}[{index}]")
            for index, item in enumerate(value)
        )
    if not isinstance(schema, dict):
        return value
    prefix = key_path and f"{key_path}."
    for key in value:
        if key not in schema:
            similar = difflib.get_close_matches(key.lower(), schema, 1)
            hint = f"Did you mean `{similar[0]}`?" if similar else f"Keys: {', '.join(schema)}."
            raise FastsegError(f"Unknown key `{prefix}{key}`. {hint}")
    return {key: _parse_value(item, schema[key], prefix + key) for key, item in value.items()}
