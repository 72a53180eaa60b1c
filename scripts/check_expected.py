"""Check every value in each set's tables: python scripts/check_expected.py DATA_DIRECTORY

A set is a directory with reference/, prediction/ and any of expected.csv, challenges.csv and
shapes.csv. Their columns are case, label, optionally convention or protocol, and then columns of
scores.csv. A blank cell is not checked. A protocol with one label is given the union of all ids.
"""

import math
import sys
from collections.abc import Iterator
from pathlib import Path

import click
import pandas as pd

import fastseg
from fastseg.cohort.discovery.pairing import pair_files
from fastseg.settings.builder import read_protocol

TOLERANCES = {"convention": 1e-5, "protocol": 1e-6, "": 1e-5}  # relative
TABLE_NAMES = ["expected.csv", "challenges.csv", "shapes.csv"]
EXACT_COLUMNS = ["status", "tp", "fp", "fn"]


def iterate_differences(table: Path) -> Iterator[tuple[str, float, float]]:
    """Yield each expected value's description, relative error and tolerance."""
    directory, expected = table.parent, pd.read_csv(table, dtype=str, keep_default_na=False)
    option = next((name for name in TOLERANCES if name in expected), "")
    if not option:
        expected[option] = ""
    columns = expected.columns.drop(["case", "label", option])
    cases = {
        case.id: case
        for case in pair_files(directory / "reference", directory / "prediction").cases
    }
    for (case, choice), rows in expected.groupby(["case", option], sort=False):
        inputs = cases[case].reference, cases[case].predictions["prediction"]
        metrics = [name for name in columns if name not in EXACT_COLUMNS and any(rows[name])]
        options = {"metrics": metrics} | ({option: choice} if option else {})
        if option == "protocol" and len(labels := read_protocol(choice).labels or ()) == 1:
            options["labels"] = {labels[0].key: list(range(1, 256))}
        if option == "convention" and "absent" in set(rows.get("status", ())):
            options["labels"] = list(rows["label"])
        actual = {
            str(row["label"]): row for row in fastseg.score(*inputs, **options).to_dict("records")
        }
        for label in sorted(actual.keys() - set(rows["label"])):
            yield f"{case}, {choice}: the label {label} was not expected", math.inf, 0
        for row in rows.to_dict("records"):
            for column in filter(row.get, columns):
                value = actual.get(row["label"], {}).get(column, math.nan)
                text = f"{case}, {choice}, {row['label']}: {column} is {value}, not {row[column]}"
                tolerance = 0 if column in EXACT_COLUMNS else TOLERANCES[option]
                yield text, compute_relative_error(value, row[column]), tolerance


def compute_relative_error(value: float | str, expected: str) -> float:
    if isinstance(value, str) or value == float(expected):
        return math.inf if isinstance(value, str) and value != expected else 0
    error = abs(value / float(expected) - 1) if float(expected) else math.inf
    return math.inf if math.isnan(error) else error


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(data: Path) -> None:
    tables = sorted(
        path for name in TABLE_NAMES for path in [*data.glob(name), *data.glob(f"*/{name}")]
    )
    if not tables:
        raise click.UsageError(f"There is none of {TABLE_NAMES} in {data} or its subdirectories.")
    failed = False
    for table in tables:
        actual = list(iterate_differences(table))
        mismatches = [text for text, error, tolerance in actual if error > tolerance]
        max_error = max(error for _, error, _ in actual)
        matched = f"{len(actual) - len(mismatches):,} of {len(actual):,} values match"
        click.echo(
            "\n  ".join(
                [
                    f"{table.parent.name}/{table.name}: {matched}, within {max_error:.1e}",
                    *mismatches[:20],
                ]
            )
        )
        failed |= bool(mismatches)
    sys.exit(failed)


if __name__ == "__main__":
    main()
