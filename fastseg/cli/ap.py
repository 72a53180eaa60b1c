"""`fastseg ap`: the average precision of detections."""

import logging
import sys

import click

from fastseg.cli.options import workers_option
from fastseg.errors import FastsegError
from fastseg.redaction import escape_control_characters

_log = logging.getLogger("fastseg")
_TABLE_EXTENSIONS = (".csv", ".tsv", ".txt")


@click.command("ap", short_help="Average precision of instance masks or boxes, as in COCO.")
@click.argument("reference")
@click.argument("predictions", nargs=-1)
@click.option(
    "--confidences",
    metavar="CSV",
    help="For volumes: the columns case, id and confidence, and optionally method and class.",
)
@click.option(
    "--reference-classes", metavar="CSV", help="For volumes: the columns case, id and class."
)
@click.option(
    "--iou",
    default="0.5,0.75",
    show_default=True,
    metavar="LIST",
    help="The IoU thresholds of AP, in addition to mAP@[.5:.95].",
)
@click.option(
    "--max-detections",
    type=click.IntRange(min=1),
    metavar="N",
    help="Keep the N most confident in each case and class (COCO: 100).  [default: all]",
)
@workers_option
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["table", "csv"]),
    default="table",
    show_default=True,
)
def command(
    reference: str,
    predictions: tuple[str, ...],
    confidences: str | None,
    reference_classes: str | None,
    iou: str,
    max_detections: int | None,
    workers: int | None,
    output_format: str,
) -> None:
    """Average precision of each method's detections, pooled over the cohort.

    \b
    Volumes of instance ids are paired as by `fastseg score`:
      fastseg ap gt/ ours/ --confidences confidences.csv
    Tables of boxes have the columns case, x_min, y_min, x_max and y_max, optionally
    z_min, z_max and class, and for predictions, confidence:
      fastseg ap reference.csv ours.csv baseline.csv
    """
    from fastseg.cohort.detection_files import read_boxes, read_masks
    from fastseg.parallel.resources import count_usable_cores
    from fastseg.report.text.average_precision import build_precision_table, compute_precision_frame
    from fastseg.report.text.terminal import print_tables
    from fastseg.storage.tables import write_table

    iou_thresholds = _parse_thresholds(iou)
    if confidences:
        thread_count = workers or count_usable_cores()
        detections = read_masks(
            reference, predictions, confidences, reference_classes, thread_count
        )
        _log.info("Paired the volumes %s.", detections.rule)
    elif (
        predictions
        and not reference_classes
        and all(path.lower().endswith(_TABLE_EXTENSIONS) for path in (reference, *predictions))
    ):
        detections = read_boxes(reference, predictions)
    else:
        raise FastsegError("Give CSV tables of boxes on both sides, or volumes with --confidences.")
    frame = compute_precision_frame(detections, iou_thresholds, max_detections)
    if output_format == "csv":
        write_table(frame, sys.stdout)
    else:
        print_tables([build_precision_table(frame, detections)])
    for method, name in frame.loc[frame["references"] == 0, ["method", "class"]].to_numpy():
        message = f"{method}: no reference has the class {name!r}, so it has no AP."
        _log.warning(escape_control_characters(message))
    for problem in detections.problems:
        location = ", ".join(filter(None, problem[:3]))
        _log.warning(escape_control_characters(f"{location}: {problem.cause}. {problem.remedy}."))
    if detections.problems:
        raise click.exceptions.Exit(1)


def _parse_thresholds(text: str) -> list[float]:
    from fastseg.cohort.detection import check_thresholds

    try:
        iou_thresholds = list(dict.fromkeys(map(float, text.split(","))))
    except ValueError:
        raise FastsegError(f"--iou must be numbers such as 0.1,0.5, got {text!r}.") from None
    return check_thresholds(iou_thresholds).tolist()
