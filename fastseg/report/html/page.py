"""Write report.html, a self-contained file that needs no network access."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from fastseg.errors import FastsegError
from fastseg.metrics.table import find_metric
from fastseg.phrases import format_count, join_words
from fastseg.redaction import escape_control_characters
from fastseg.report.figures import drawing
from fastseg.report.figures.pictures import PictureRenderer
from fastseg.report.figures.selection import select_worst_rows
from fastseg.report.html import cells, listings, sections
from fastseg.report.html.lesions import build_lesion_section
from fastseg.report.html.ordering import list_case_metrics, order_methods, select_displayed_methods
from fastseg.report.html.paragraph import write_methods_paragraph
from fastseg.report.html.regressions import build_regression_section
from fastseg.report.text.caveats import describe_caveats, find_dropped_cases
from fastseg.stats.metadata import Meta
from fastseg.stats.rows import Rows, override_empty_reference, read_rows, resolve_metric_names
from fastseg.stats.subgroups import split_into_groups
from fastseg.stats.summary import summarize_rows
from fastseg.storage.schema import settings_from_json
from fastseg.storage.tables import STATUSES, Results, open_atomic

_MAX_TABLE_ROWS = 1000  # per table


def write_report(
    results: Results,
    path: str | os.PathLike[str],
    *,
    images: str | os.PathLike[str] | None = None,
    worst: int = 6,
    worst_by: str | None = None,
    baseline: str | None = None,
    methods: str | Sequence[str] | None = None,
    by: str | None = None,
    meta: Meta | None = None,
    patient: str | None = None,
    seed: int = 0,
    figures: str | os.PathLike[str] | None = None,
    empty_reference: str | None = None,
) -> Path:
    """Write the report. The options are those of `fastseg report`."""
    path = Path(path)
    if path.suffix.lower() not in (".html", ".htm"):
        raise FastsegError(f"The report path should end in .html or .htm, got {path}.")
    results = override_empty_reference(results, empty_reference)
    rows, settings = read_rows(results), settings_from_json(results.record["settings"])
    (cohort,) = split_into_groups(rows, meta=meta if patient else None, patient=patient, seed=seed)
    subgroups = split_into_groups(rows, by=by, meta=meta, patient=patient, seed=seed) if by else []
    worst_by = resolve_metric_names(results, [worst_by])[0] if worst_by else None
    method_order = order_methods(results, rows, cohort, baseline)
    displayed_methods = select_displayed_methods(rows, method_order, methods)
    worst_rows = select_worst_rows(rows, displayed_methods, worst_by, worst)
    summary = summarize_rows(rows, [cohort], counts_failures=True)
    key_metric = [*list_case_metrics(rows), *rows.metrics][0]
    exporter = drawing.FigureExporter(Path(figures).expanduser() if figures else None)
    renderer = PictureRenderer(results, rows, worst_by, images, exporter)
    with drawing.apply_style():
        content: dict[str, Any] = {
            "pictures": list(map(renderer.draw_row, worst_rows)),
            "worst_by": find_metric(worst_by or "dice").title,
            "lesions": build_lesion_section(
                results, rows, settings, method_order.order, displayed_methods, exporter
            ),
            **sections.build_label_section(rows, summary, displayed_methods, exporter),
            **sections.build_curve_sections(rows, displayed_methods, exporter),
            **sections.build_error_sections(results, rows, displayed_methods, exporter),
            **sections.build_comparison_section(
                results, rows, summary, cohort, method_order, displayed_methods, exporter
            ),
        }
        metric = worst_by or key_metric
        can_regress = find_metric(metric).better and not find_metric(metric).is_cohort_level
        if method_order.has_named_baseline and "baseline" in content and can_regress:
            baseline_index = rows.find_method(content["baseline"])
            content["regressions"] = build_regression_section(
                rows, cohort, baseline_index, displayed_methods, metric, renderer, worst
            )
    exporter.remove_stale_figures()
    paragraph = write_methods_paragraph(
        results,
        rows,
        settings,
        cohort.bootstrap,
        "patient" if patient or rows.default_patient else "case",
    )
    page = _load_template(rows).render(
        content,
        rows=rows,
        settings=settings,
        record=results.record,
        shown=[rows.methods[method] for method in displayed_methods],
        headline=sections.build_overview(rows, summary, method_order),
        caveats=describe_caveats(results, rows),
        failures=listings.count_failures(rows) | {"dropped": len(find_dropped_cases(results))},
        problems=listings.build_problems_table(results),
        misses=listings.build_misses_table(rows),
        subgroups=sections.build_subgroup_table(rows, subgroups, method_order.order)
        if by
        else None,
        case_data=listings.build_case_data(rows, key_metric),
        paragraph=" ".join(filter(None, [paragraph, *content.get("sentences", ())])),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(path) as file:
        file.write(page)
    return path


def _load_template(rows: Rows) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fastseg.report.html"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals |= {
        "format_count": format_count,
        "join_words": join_words,
        "get_first_direction": partial(cells.get_first_direction, metrics=[*rows.metrics, "dice"]),
        "list_row_scores": partial(cells.list_row_scores, rows),
        "label_titles": rows.get_label_titles(),
        "statuses": STATUSES,
        "mark": cells.MARK,
        "mark_note": cells.MARK_NOTE,
        "max_rows": _MAX_TABLE_ROWS,
    }
    return environment.get_template("report.html")
