"""`fastseg demo`."""

import shlex
from pathlib import Path

import click


@click.command("demo", short_help="Score a small synthetic cohort, and show the result.")
@click.option(
    "--out",
    "-o",
    metavar="DIR",
    default="fastseg-demo",
    show_default=True,
    help="The run directory.",
)
def command(out: str) -> None:
    """Make a small synthetic Zarr cohort in DIR, score two methods on it, and write the report."""
    from fastseg.api.cohort import score_with_scheduler
    from fastseg.cohort.demo import CASES, METHODS, NAMES, write_cohort
    from fastseg.parallel.schedulers import ThreadScheduler
    from fastseg.report.text.terminal import print_run
    from fastseg.settings.builder import make_settings
    from fastseg.storage.journal import Journal

    run_directory = Path(out).expanduser()
    cohort_directory = run_directory / "demo-cohort"
    # Opening the journal refuses a directory that holds anything but an earlier demo.
    with Journal(run_directory, make_settings(labels=NAMES)):
        click.echo(f"Making {CASES} synthetic abdominal CT cases in {cohort_directory}.", err=True)
        write_cohort(cohort_directory)
    reference = cohort_directory / "reference"
    predictions = {method: cohort_directory / method for method in METHODS}
    run, summary = score_with_scheduler(
        ThreadScheduler(), reference, predictions, run_directory, False, {"labels": NAMES}
    )
    print_run(run.results, summary, is_saved=True)
    report = run.report(images=cohort_directory / "scans", baseline="baseline")
    quoted_directory = shlex.quote(str(run_directory))
    click.echo(
        f"\nNext, try:\n  fastseg summary {quoted_directory} --baseline baseline\n"
        f"  fastseg rank {quoted_directory}\n"
        "  fastseg score YOUR_REFERENCES/ YOUR_PREDICTIONS/ --out run/\n"
        f"\nOpen the report, which has pictures of the worst cases: {report}"
    )
