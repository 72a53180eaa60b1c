"""The stored form of run.json, of its settings and of a journal entry.

A stored key never changes; the attribute that it maps to may. To store a new attribute, add one
`_Field`. Its `default` is the value that a run written before the attribute existed implies.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fastseg.errors import InputError
from fastseg.settings.model import Label, LesionRules, Ranking, Settings

# Version 2 changed the scoring rules, and added checksums to the tables and the journal.
FORMAT_VERSION = 2
TABLE_NAMES = ("scores", "cases", "problems", "lesions", "confusion", "statistics")

_REQUIRED: Any = object()


class _Field(NamedTuple):
    key: str
    attribute: str
    default: Any = _REQUIRED  # in stored form
    schema: _Schema | None = None  # of the value, or of each of its items


class _Schema:
    """Converts between objects and JSON values. Tuples are stored as lists."""

    def __init__(self, constructor: Callable[..., Any], *fields: _Field) -> None:
        self.constructor = constructor
        self.fields = fields

    def encode(self, value: Any) -> dict[str, Any]:
        return {
            field.key: _encode_value(getattr(value, field.attribute), field.schema)
            for field in self.fields
        }

    def decode(self, stored: Mapping[str, Any]) -> Any:
        return self.constructor(
            **{
                field.attribute: _decode_value(_get_stored_value(stored, field), field.schema)
                for field in self.fields
            }
        )


def _get_stored_value(stored: Mapping[str, Any], field: _Field) -> Any:
    return stored[field.key] if field.default is _REQUIRED else stored.get(field.key, field.default)


def _encode_value(value: Any, schema: _Schema | None) -> Any:
    if isinstance(value, tuple):
        return [_encode_value(item, schema) for item in value]
    return schema.encode(value) if schema and value is not None else value


def _decode_value(stored: Any, schema: _Schema | None) -> Any:
    if isinstance(stored, list):
        return tuple(_decode_value(item, schema) for item in stored)
    return schema.decode(stored) if schema and stored is not None else stored


_LABEL = _Schema(
    Label,
    _Field("key", "key"),
    _Field("name", "name"),
    _Field("ids", "ids"),
    _Field("prediction_ids", "prediction_ids"),
    _Field("tolerance", "tolerance"),
    _Field("scalar_id", "scalar_id", default=False),
    _Field("crop_to_reference", "crop_to_reference", default=None),
)
_LESION_RULES = _Schema(
    LesionRules,
    _Field("connectivity", "connectivity"),
    _Field("matching", "matching"),
    _Field("iou", "iou"),
    _Field("dilation", "dilation"),
    _Field("min_volume", "min_volume"),
    _Field("instances", "instances"),
    _Field("drop_duplicates", "drop_duplicates", default=False),
)
_RANKING = _Schema(
    Ranking,
    _Field("scheme", "scheme"),
    _Field("metrics", "metrics"),
    _Field("tie_break", "tie_break"),
    _Field("weights", "weights", default=[]),
    _Field("pooled", "pooled", default=False),
)
_SETTINGS = _Schema(
    Settings,
    _Field("metrics", "metrics"),
    _Field("convention", "convention"),
    _Field("labels", "labels", schema=_LABEL),
    _Field("label_overrides", "label_overrides", default=[], schema=_LABEL),
    _Field("label_aliases", "label_aliases", default=[]),
    _Field("strict_labels", "strict_labels", default=False),
    _Field("binarize", "binarize", default=False),
    _Field("background", "background", default=None),
    _Field("ignore", "ignore"),
    _Field("spacing", "spacing"),
    _Field("absent", "absent"),
    _Field("empty_reference", "empty_reference", default="score"),
    _Field("infinite_distance", "infinite_distance"),
    _Field("infinite_as_diagonal", "infinite_as_diagonal", default=False),
    _Field("empty_reference_metrics", "empty_reference_metrics", default=None),
    _Field("min_dice", "min_dice", default=[]),
    _Field("lesions", "lesions", schema=_LESION_RULES),
    _Field("threshold", "threshold"),
    _Field("channels", "channels", default=None),
    _Field("resample", "resample"),
    _Field("ignore_geometry", "ignore_geometry"),
    _Field("rt_utils_contours", "rt_utils_contours", default=None),
    _Field("level", "level"),
    _Field("protocol", "protocol"),
    _Field("ranking", "ranking", schema=_RANKING),
)
# Attributes of `PairScores` that are JSON values. Its arrays and problems are stored beside them.
_PAIR_FIELDS = (
    _Field("labels", "labels"),
    _Field("names", "names"),
    _Field("status", "status"),
    _Field("lesions", "lesions"),
    _Field("confusion", "confusion"),
    _Field("statistics", "statistics", default={}),
    _Field("notes", "notes"),
    _Field("annotated", "annotated", default=None),
    _Field("failure", "failure"),
    _Field("voxel_count", "voxel_count", default=0),
    _Field("reference_checksum", "reference_checksum", default=""),
)


def settings_to_json(settings: Settings) -> dict[str, Any]:
    """Return dicts and lists that compare equal after a round trip through JSON."""
    return _SETTINGS.encode(settings)


def settings_from_json(record: Mapping[str, Any]) -> Settings:
    return _SETTINGS.decode(record)


def pair_to_json(pair: Any) -> dict[str, Any]:
    """Return the stored form of a `PairScores`, without its `counts` and `values`."""
    stored = {field.key: getattr(pair, field.attribute) for field in _PAIR_FIELDS}
    stored["problems"] = [[error.file, error.cause, error.remedy] for error in pair.problems]
    return stored


def pair_from_json(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of `PairScores`, without `counts` and `values`."""
    attributes = {field.attribute: _get_stored_value(stored, field) for field in _PAIR_FIELDS}
    attributes["problems"] = [InputError(*problem) for problem in stored["problems"]]
    return attributes


def migrate_record(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return run.json, of any version up to `FORMAT_VERSION`, with every current key.

    | Key | Value |
    |---|---|
    | format_version | The version that the run was scored under; migration keeps it |
    | versions | The version of fastseg, Python and each library |
    | settings | `_SETTINGS` |
    | methods, pairing | The methods' names in table order; the rule that paired the files |
    | definitions, notes | Text for the reader |
    | columns | For each of `TABLE_NAMES`, each column's dtype |
    | checksums | Since version 2: the SHA-256 of each table's file |
    """
    record = dict(stored)
    record["settings"] = settings_to_json(settings_from_json(stored["settings"]))
    columns = {"statistics": {}, **stored["columns"]}
    record["columns"] = {name: dict(columns[name]) for name in TABLE_NAMES}
    record["checksums"] = {} if stored["format_version"] == 1 else dict(stored["checksums"])
    return record
