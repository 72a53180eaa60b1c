"""`fastseg benchmark`."""

import json
from typing import Any

import click

from fastseg.cli.options import GroupedCommand, images_option, make_choice, settings_options
from fastseg.phrases import format_count


@click.command(
    "benchmark", cls=GroupedCommand, short_help="Time and verify against NumPy and SciPy."
)
@click.argument("reference")
@click.argument("predictions", nargs=-1)
@click.option(
    "--cases",
    type=click.IntRange(min=1),
    default=5,
    show_default=True,
    help="The number of cases to sample.",
)
@click.option(
    "--repeats",
    type=click.IntRange(min=1),
    default=3,
    show_default=True,
    help="Timed calls for each pair.",
)
@click.option("--seed", default=0, show_default=True, help="The seed of the sample.")
@click.option(
    "--format",
    "output_format",
    type=make_choice("table", "json"),
    default="table",
    show_default=True,
)
@images_option
@settings_options
def command(
    reference: str, predictions: tuple[str, ...], output_format: str, **options: Any
) -> None:
    """Time Dice, HD95, ASSD and NSD on a sample of your cases, beside NumPy and SciPy.

    Both score the same arrays in memory. The exit status is 1 if their values differ or a sampled
    pair cannot be read.
    """
    from fastseg.api.benchmarking import run_benchmark
    from fastseg.report.text.model import Table
    from fastseg.report.text.terminal import print_tables

    if options.pop("metrics"):
        raise click.UsageError("benchmark times a fixed set of metrics, and takes no --metrics.")
    result = run_benchmark(reference, predictions, **options)
    if output_format == "json":
        click.echo(json.dumps(result, indent=2))
    else:
        columns = ["warm_up_seconds", "median_seconds", "p95_seconds"]
        rows = [
            [
                title,
                *(f"{1000 * result[name][column]:,.1f}" for column in columns),
                f"{result[name]['peak_memory_mb']:,.1f}",
                f"{ratio:.1f}x",
            ]
            for name, title, ratio in [
                ("fastseg", "fastseg", result["speedup"]),
                ("baseline", "NumPy and SciPy", 1),
            ]
        ]
        title = (
            f"{', '.join(result['metrics'])} ({result['convention']}) on"
            f" {format_count(result['pair_count'], 'pair')} in memory,"
            f" {format_count(result['core_count'], 'core')}"
        )
        header = ["", "warm-up (ms)", "median (ms)", "p95 (ms)", "peak memory (MB)", "speed"]
        differing = "; ".join(result["disagreements"])
        verdict = (
            f"The values DIFFER in: {differing}." if differing else "The values agree to 1e-5."
        )
        print_tables([Table(title, header, rows, notes=[verdict])])
    if result["disagreements"] or result["skipped"]:
        raise click.exceptions.Exit(1)


# `--metrics` is parsed only so that the error can explain why it is refused.
for parameter in command.params:
    if isinstance(parameter, click.Option) and parameter.name == "metrics":
        parameter.hidden = True
