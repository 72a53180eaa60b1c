"""Tables of regressions: by case, and the result of the release check."""

import pandas as pd

from fastseg.metrics.table import find_metric
from fastseg.phrases import format_count
from fastseg.report.text.model import Record, Table, get_label_title, list_group_columns
from fastseg.report.text.notes import describe_failed_regressions, describe_missing_intervals
from fastseg.report.text.numbers import BLANK, NumberFormat, get_decimals
from fastseg.stats.regression_check import FAILED_CASES, MAX_REGRESSION

_MAX_ROW_COUNT = 1000


def build_case_tables(cases: pd.DataFrame, baseline: str, numbers: NumberFormat) -> list[Table]:
    """Build one table per metric of the rows of `compare_cases` that got worse."""
    keys = [*list_group_columns(cases.columns), "method", "case"]
    header = [*keys, "label", "status", "value", "baseline", "difference"]
    output_tables = []
    for metric, rows in cases.groupby("metric", sort=False):
        metric, worse = str(metric), rows[rows["regression"] > 0]
        records = worse.head(_MAX_ROW_COUNT).to_dict("records")
        cells = [
            [
                *(row[key] for key in keys),
                get_label_title(row),
                row["status"],
                *(numbers.format_number(row[name], metric) for name in ("value", "baseline_value")),
                numbers.format_number(row["difference"], metric, "+"),
            ]
            for row in records
        ]
        notes = [
            f"Of {format_count(len(rows), 'score')}, {len(worse):,} got worse and"
            f" {(rows['regression'] < 0).sum():,} got better.",
            *describe_failed_regressions(records),
        ]
        if len(worse) > _MAX_ROW_COUNT:
            notes.append(f"The first {_MAX_ROW_COUNT:,} are shown; the format csv has every row.")
        title = f"{numbers.format_heading(metric)}, regressions from {baseline}"
        output_tables.append(Table(title, header, cells, len(keys) + 2, notes=notes))
    return output_tables or [Table(f"Regressions from {baseline}", header, [])]


def build_check_tables(checks: pd.DataFrame) -> list[Table]:
    """Build a table of the failed checks, or of all checks of the means if none failed."""
    failed = checks[~checks["passed"]]
    means = failed if len(failed) else checks
    means = means[means["check"] != FAILED_CASES]
    header = ["method", "label", "metric", "limit", "worst cases", "n", "mean", "baseline"]
    header += ["difference", "95% CI"]
    table = Table(
        f"FAILED: {len(failed):,} of {format_count(len(checks), 'check')}"
        if len(failed)
        else f"Passed: {format_count(len(checks), 'check')}",
        header,
        [_format_check(row) for row in means.to_dict("records")],
        5,
    )
    for row in failed[failed["check"] == FAILED_CASES].to_dict("records"):
        scope = f" that {row['baseline']} has" if row["baseline"] else ""
        table.notes.append(
            f"{row['method']} has no valid prediction for {format_count(row['n'], 'case')}{scope}:"
            f" {row['worst_cases']}."
        )
    if means["mean"].isna().any():
        table.notes.append("A blank mean fails every limit.")
    if len(means):
        table.notes.append(
            "An interval is of the paired difference, or of the mean if no difference is shown."
        )
    table.notes += describe_missing_intervals(means.to_dict("records"))
    return [table]


def _format_check(row: Record) -> list[str]:
    metric, numbers = row["metric"], NumberFormat(decimals=get_decimals(row["metric"]) + 1)
    if row["check"] == MAX_REGRESSION:
        limit = f"regression <= {row['limit']:g}"
    else:
        limit = f"mean {'<=' if find_metric(metric).better == 'lower' else '>='} {row['limit']:g}"
    return [
        *(row["method"], get_label_title(row), metric, limit, row["worst_cases"] or BLANK),
        f"{row['n']:,}",
        *(numbers.format_number(row[name], metric) for name in ("mean", "baseline_mean")),
        numbers.format_number(row["difference"], metric, "+"),
        numbers.format_interval(row["ci_low"], row["ci_high"], metric),
    ]
