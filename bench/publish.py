"""Write docs/benchmarks.md and docs/speed.svg from the saved results: python -m bench.publish"""

from collections.abc import Iterable
from pathlib import Path

import click

from bench.chart import draw_chart
from bench.saving import Figure, format_table, get_results_directory, load_records
from bench.tables import Record, format_verdict, group_by_job, summarize_job

_TEMPLATE = Path(__file__).with_name("benchmarks.template.md")


def render_page(comparisons: list[Record], sections: list[Record]) -> str:
    machines = dict.fromkeys(tuple(x["machine"].values()) for x in (*comparisons, *sections))
    headings = ["Job", "Cases", "fastseg, ms", "Other programs: mean (least)", "Target"]
    rows = [summarize_job(job, records) for job, records in group_by_job(comparisons).items()]
    return _TEMPLATE.read_text(encoding="utf-8").format(
        machines="\n".join(f"- Hardware: {x}\n- Software: {y}" for x, y in machines),
        commands=_format_commands(comparisons),
        comparisons=format_table(headings, rows, text_column_count=len(headings)),
        sections="\n\n".join(map(_format_section, sections)),
    )


def _format_section(section: Record) -> str:
    figures = [Figure(*figure) for figure in section["figures"]]
    rows = [[*figure[:3], format_verdict(figure.met)] for figure in figures]
    parts = [f"## {section['title']}", _format_commands([section]), section["markdown"].strip()]
    if rows:
        parts.append(format_table(["Goal", "Target", "Measured", "Result"], rows, 4))
    return "\n\n".join(filter(None, parts))


def _format_commands(records: Iterable[Record]) -> str:
    return "\n".join(["```sh", *dict.fromkeys(record["command"] for record in records), "```"])


@click.command(help=__doc__)
@click.option("--docs", default=Path(__file__).parents[1] / "docs", type=click.Path(path_type=Path))
def main(docs: Path) -> None:
    comparisons, sections = load_records("comparisons"), load_records("sections")
    if not comparisons and not sections:
        raise click.ClickException(
            f"{get_results_directory()} holds no results. Run `pytest bench` first."
        )
    docs.mkdir(parents=True, exist_ok=True)
    chart = draw_chart(group_by_job(comparisons), docs / "speed.svg")
    (docs / "benchmarks.md").write_text(render_page(comparisons, sections), encoding="utf-8")
    click.echo(f"Wrote {docs / 'benchmarks.md'}{' and speed.svg' * chart}")


if __name__ == "__main__":
    main()
