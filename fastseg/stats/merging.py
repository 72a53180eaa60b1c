"""Read several run directories as one run."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastseg.errors import FastsegError
from fastseg.stats.missing_cases import add_missing_cases
from fastseg.stats.references import require_equal_references
from fastseg.storage.batched_tables import concatenate_tables
from fastseg.storage.schema import TABLE_NAMES
from fastseg.storage.tables import Results, read_results


def read_runs(directories: Sequence[str | os.PathLike[str]]) -> Results:
    """Read runs with equal settings and references. A case that a method lacks is `missing`."""
    paths = [Path(directory).expanduser() for directory in directories]
    if not paths:
        raise FastsegError("Expected at least one run directory, got none.")
    if len(paths) == 1:
        return read_results(paths[0])
    if len({path.resolve() for path in paths}) < len(paths):
        raise FastsegError(f"A run directory is given twice: {', '.join(map(str, paths))}.")
    names = [Path(os.path.abspath(path)).name for path in paths]
    if len(set(names)) < len(names):
        names = [path.as_posix() for path in paths]
    return merge_runs(dict(zip(names, map(read_results, paths), strict=True)))


def merge_runs(runs: Mapping[str, Results]) -> Results:
    """Merge `runs`, whose keys identify them in messages and qualify ambiguous method names."""
    _require_equal_settings(runs)
    require_equal_references(runs)
    parts = _qualify_method_names(runs)
    record = parts[0].record | {
        "methods": list(dict.fromkeys(name for part in parts for name in part.record["methods"])),
        "notes": [f"{name}: {note}" for name, run in runs.items() for note in run.record["notes"]],
    }
    tables: dict[str, Any] = {
        name: concatenate_tables([getattr(part, name) for part in parts]) for name in TABLE_NAMES
    }
    tables["problems"] = tables["problems"].drop_duplicates(ignore_index=True)
    tables["confusion"] = (
        tables["confusion"]
        .groupby(["method", "reference", "prediction"], sort=False, as_index=False)
        .sum()
    )
    merged = Results(**tables, record=record)
    has_equal_cases = len({frozenset(part.cases["case"]) for part in parts}) == 1
    return merged if has_equal_cases else add_missing_cases(merged)


def _require_equal_settings(runs: Mapping[str, Results]) -> None:
    (first_name, first), *others = runs.items()
    for name, run in others:
        if first.record["format_version"] != run.record["format_version"]:
            older = min(first_name, name, key=lambda key: runs[key].record["format_version"])
            raise FastsegError(
                f"{first_name} and {name} have different format versions, whose scoring rules"
                f" differ. Score the methods of {older} again with this version of fastseg."
            )
        expected, actual = (
            dict(
                _flatten_settings(record["settings"]), split_frames=bool(record.get("split_frames"))
            )
            for record in (first.record, run.record)
        )
        differences = [
            f"{key} is {_format_value(expected.get(key))} in {first_name}"
            f" and {_format_value(actual.get(key))} in {name}"
            for key in expected | actual
            if expected.get(key) != actual.get(key)
        ]
        if differences:
            raise FastsegError(
                f"The runs have different settings: {'; '.join(differences[:5])}."
                " Score them with the same options."
            )


def _flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value), without the differences that cannot affect a comparison."""
    for key, value in settings.items():
        if key in ("labels", "label_overrides"):
            # Prediction ids translate one method's numbering, so they may differ between runs.
            labels = [
                label for label in value or () if key == "labels" or label["prediction_ids"] is None
            ]
            yield key, sorted({str(label["key"]) for label in labels}) or None
            for label in labels:
                for attribute in sorted(label.keys() - {"prediction_ids", "scalar_id"}):
                    yield f"{key}.{label['key']}.{attribute}", label[attribute]
        elif isinstance(value, dict):
            yield from _flatten_settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, sorted(value) if prefix + key == "metrics" else value


def _format_value(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)


def _qualify_method_names(runs: Mapping[str, Results]) -> list[Results]:
    """Rename a method to RUN/METHOD if several runs scored one case under its name."""
    case_sets = defaultdict(list)
    for run in runs.values():
        for method in run.record["methods"]:
            case_sets[method].append(set(run.cases["case"]))
    ambiguous = {
        method for method, sets in case_sets.items() if sum(map(len, sets)) > len(set.union(*sets))
    }
    parts = []
    for run_name, run in runs.items():
        names = {name: f"{run_name}/{name}" for name in run.record["methods"] if name in ambiguous}
        if duplicates := case_sets.keys() & set(names.values()):
            raise FastsegError(f"Two methods would be named {min(duplicates)}. Rename {run_name}.")
        tables: dict[str, Any] = {
            name: table.assign(method=table["method"].replace(names))
            for name in TABLE_NAMES
            if names and "method" in (table := getattr(run, name))
        }
        methods = [names.get(name, name) for name in run.record["methods"]]
        parts.append(replace(run, **tables, record=run.record | {"methods": methods}))
    return parts
