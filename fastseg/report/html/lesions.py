"""The report's section on lesions, from lesions.csv."""

from typing import Any

import numpy as np
import pandas as pd

from fastseg.metrics.table import find_metric
from fastseg.report.figures import curves
from fastseg.report.figures.drawing import FigureExporter
from fastseg.report.html.paragraph import describe_lesion_rules
from fastseg.report.text.model import Table
from fastseg.report.text.numbers import BLANK, format_number
from fastseg.settings.model import Settings
from fastseg.stats.rows import ALL, Rows
from fastseg.stats.subgroups import format_size_bins
from fastseg.storage.tables import Results
from fastseg.volumes.model import normalize_name

_STATUS_NAMES = {"missed": "missed", "spurious": "false", "matched": "matched"}  # in list order
_COUNT_HEADER = ["matched", "missed", "false", "detected", "precision"]
_SIZE_EDGES = {"mL": (0.01, 0.1, 1, 10), "voxels": (10, 100, 1_000, 10_000)}
_MAX_LISTED_LESIONS = 1000


def build_lesion_section(
    results: Results,
    rows: Rows,
    settings: Settings,
    methods: list[int],
    displayed_methods: list[int],
    exporter: FigureExporter,
) -> dict[str, Any] | None:
    """Return the section's content, or None if the run has no lesion metric."""
    if not any(find_metric(name).is_lesion_wise for name in rows.metrics):
        return None
    lesions, unit = _read_lesions(results, rows)
    overall = lesions[rows.in_cohort[lesions["label"].to_numpy(int)]]
    totals = _count_by(overall, "method").reindex(methods, fill_value=0)
    section: dict[str, Any] = {
        "rule": describe_lesion_rules(settings.lesions),
        "totals": [
            {"method": rows.methods[method], **counts}
            for method, counts in zip(methods, totals.to_dict("records"), strict=True)
        ],
    }
    if lesions.empty:
        return section
    titles, bin_names = [*rows.get_label_titles(), ALL], format_size_bins(_SIZE_EDGES[unit], unit)
    by_label = _count_by(
        pd.concat([lesions, overall.assign(label=len(rows.labels))]), "label", "method"
    )
    by_size = _count_by(overall, "bin", "method")
    return section | {
        "by_label": _build_count_table(by_label, "label", titles, rows, methods),
        "by_size": _build_count_table(by_size, "volume", bin_names, rows, methods),
        "figure": exporter.export_responsive(
            "lesion-detection",
            curves.plot_detection_by_size,
            by_size,
            bin_names,
            rows,
            displayed_methods,
        ),
        "list": _build_lesion_list(lesions, unit, rows),
    }


def _read_lesions(results: Results, rows: Rows) -> tuple[pd.DataFrame, str]:
    """Return the counted lesions, with indices for `method` and `label`, and their size unit."""
    if results.lesions.empty:
        return pd.DataFrame(columns=["method", "label", "status"]), "mL"
    lesions = results.lesions[results.lesions["status"].isin(_STATUS_NAMES)].copy()
    label_indices = rows.index_labels()
    codes, labels = pd.factorize(lesions["label"])
    lesions["label"] = np.array([label_indices[normalize_name(str(x))] for x in labels], int)[codes]
    lesions["method"] = pd.Index(rows.methods).get_indexer(pd.Index(lesions["method"]))
    case_indices = pd.Index(rows.cases).get_indexer(pd.Index(lesions["case"]))
    keys = pd.MultiIndex.from_arrays([lesions["method"], case_indices, lesions["label"]])
    excluded = [column[rows.excluded] for column in (rows.method, rows.case, rows.label)]
    lesions = lesions[~keys.isin(pd.MultiIndex.from_arrays(excluded))].copy()
    lesions["status"] = lesions["status"].map(_STATUS_NAMES)
    unit, lesions["size"] = "mL", lesions["volume_mm3"] / 1000
    if lesions["size"].isna().any():
        voxel_counts = lesions["reference_voxels"]
        unit = "voxels"
        lesions["size"] = voxel_counts.where(voxel_counts > 0, lesions["prediction_voxels"])
    lesions["bin"] = np.digitize(lesions["size"], _SIZE_EDGES[unit])
    return lesions, unit


def _count_by(lesions: pd.DataFrame, *keys: str) -> pd.DataFrame:
    flags = {name: lesions["status"] == name for name in _COUNT_HEADER[:3]}
    return lesions[list(keys)].assign(**flags).groupby(list(keys)).sum()


def _build_count_table(
    counts: pd.DataFrame, heading: str, names: list[str], rows: Rows, methods: list[int]
) -> Table:
    def format_fraction(count: int, other_count: int) -> str:
        return f"{count / (count + other_count):.0%}" if count + other_count else BLANK

    is_comparison = len(methods) > 1
    records = counts.reset_index().to_numpy().tolist()
    cells = [
        [
            names[key],
            *[rows.methods[method]] * is_comparison,
            *(f"{count:,}" for count in (matched, missed, false)),
            format_fraction(matched, missed),
            format_fraction(matched, false),
        ]
        for key, method, matched, missed, false in sorted(
            records, key=lambda record: (record[0], methods.index(record[1]))
        )
    ]
    header = [heading, *["method"] * is_comparison, *_COUNT_HEADER]
    return Table("Lesions", header, cells, 1 + is_comparison)


def _build_lesion_list(lesions: pd.DataFrame, unit: str, rows: Rows) -> Table:
    """List the missed, the false and then the matched lesions, each the largest first."""
    order = np.lexsort(
        (
            -lesions["size"],
            pd.Index(list(_STATUS_NAMES.values())).get_indexer(pd.Index(lesions["status"])),
        )
    )
    titles, is_comparison = rows.get_label_titles(), len(rows.methods) > 1
    cells = [
        [
            row["case"],
            titles[row["label"]],
            *[rows.methods[row["method"]]] * is_comparison,
            row["status"],
            ", ".join(f"{row[axis]:.0f}" for axis in "ijk" if not np.isnan(row[axis])),
            f"{row['size']:,.3f}" if unit == "mL" else f"{row['size']:,}",
            format_number(row["dice"], "dice"),
        ]
        for row in lesions.iloc[order[:_MAX_LISTED_LESIONS]].to_dict("records")
    ]
    header = ["case", "label", *["method"] * is_comparison, "status", "center (voxel index)"]
    table = Table("Lesions", [*header, f"volume ({unit})", "Dice"], cells, len(header))
    if len(cells) < len(lesions):
        table.notes.append(f"The first {len(cells):,} of {len(lesions):,}; lesions.csv has all.")
    return table
