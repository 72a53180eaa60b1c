"""A paragraph for a paper's methods section, which states the definitions that a run used."""

import re
from collections.abc import Iterator

from fastseg.measurements.conventions import find_convention
from fastseg.metrics.table import find_metric
from fastseg.phrases import format_count, join_words
from fastseg.report.text.caveats import describe_exclusions, find_dropped_cases
from fastseg.settings.model import LesionRules, Settings
from fastseg.stats.bootstrap import MIN_UNIT_COUNT, RESAMPLE_COUNT, Bootstrap
from fastseg.stats.rows import Rows
from fastseg.storage.tables import Results

# By the metric's name without its parameter, for which `{}` stands.
_FULL_NAMES = {
    "dice": "the Dice similarity coefficient",
    "iou": "the intersection over union (IoU)",
    "jaccard": "the Jaccard index",
    "f1": "the F1 score",
    "f2": "the F2 score",
    "fbeta": "the F{} score",
    "mcc": "the Matthews correlation coefficient (MCC)",
    "rvd": "the relative volume difference (RVD)",
    "hd": "the Hausdorff distance (HD)",
    "hd@": "the {}% Hausdorff distance (HD{})",
    "assd": "the average symmetric surface distance (ASSD)",
    "masd": "the mean average surface distance (MASD)",
    "asd": "the average surface distance (ASD)",
    "nsd": "the normalized surface Dice (NSD)",
    "nsd@": "the normalized surface Dice (NSD) at a tolerance of {} mm",
    "boundary_iou": "the boundary intersection over union at a width of {} mm",
    "box_iou": "the intersection over union of bounding boxes",
    "box_giou": "the generalized intersection over union of bounding boxes",
    "lesion_tp": "the number of detected lesions",
    "lesion_fp": "the number of false lesions",
    "lesion_fn": "the number of missed lesions",
    "lesion_f1": "the lesion-wise F1 score",
    "lesion_dice": "the lesion-wise Dice similarity coefficient",
    "lesion_hd95": "the lesion-wise 95% Hausdorff distance (HD95)",
    "lesion_nsd": "the lesion-wise normalized surface Dice (NSD) at a tolerance of {} mm",
    "lesion_ap": "the lesion-level average precision (AP)",
    "case_auroc": "the case-level area under the receiver operating characteristic curve (AUROC)",
    "froc": "the lesion sensitivity at {} false lesions per case",
    "pq": "the panoptic quality (PQ)",
    "cldice": "the centerline Dice (clDice)",
    "apl": "the added path length (APL) at a tolerance of {} mm",
    "ece": "the expected calibration error (ECE)",
    "ace": "the average calibration error (ACE)",
    "brier": "the Brier score",
}


def write_methods_paragraph(
    results: Results, rows: Rows, settings: Settings, bootstrap: Bootstrap, unit: str
) -> str:
    """Return the paragraph. `unit` is the resampling unit: "case" or "patient"."""
    version = results.record.get("versions", {}).get("fastseg", "")
    protocol = f", under the protocol {settings.protocol}" if settings.protocol else ""
    metrics = join_words(list(map(_spell_out_metric, rows.metrics)))
    labels = format_count(int(rows.in_cohort.sum()), "label")
    sentences = [
        f"Segmentations of {labels} in {format_count(len(rows.cases), 'case')}"
        f" were scored with fastseg {version}{protocol}.",
        f"The {'metrics were' if len(rows.metrics) > 1 else 'metric was'} {metrics}.",
        *_describe_inputs(results, rows, settings),
        *_describe_metrics(rows, settings),
        *_describe_empty_masks(rows, settings),
    ]
    if not all(find_metric(name).is_cohort_level for name in rows.metrics):
        sentences.append(
            "Scores were averaged over cases for each label, and these means were then averaged"
            " over labels."
        )
    if any(find_metric(name).is_poolable for name in rows.metrics):
        sentences.append("Pooled scores were computed from overlap volumes summed over cases.")
    if titles := [m.title for m in map(find_metric, rows.metrics) if m.is_cohort_level]:
        sentences.append(f"Detections were pooled over all cases for {join_words(titles)}.")
    if bootstrap.unit_count >= MIN_UNIT_COUNT:
        sentences.append(
            "Confidence intervals (95%) were computed by the expanded percentile method from"
            f" {RESAMPLE_COUNT:,} bootstrap resamples of {unit}s (seed {bootstrap.seed})."
        )
    return " ".join(sentences)


def _spell_out_metric(name: str) -> str:
    metric = find_metric(name)
    stem = re.sub(r"^hd(?=\d)", "hd@", name.lower()).partition("@")[0]
    keys = [f"{stem}@", stem] if metric.parameter is not None else [stem]
    title = metric.title
    default = "the " + (
        title if title.startswith(("Betti", "Tversky")) else title[0].lower() + title[1:]
    )
    text = next((_FULL_NAMES[key] for key in keys if key in _FULL_NAMES), default)
    return text.replace("{}", f"{metric.parameter or 0:g}")


def _describe_inputs(results: Results, rows: Rows, settings: Settings) -> Iterator[str]:
    if dropped_cases := find_dropped_cases(results):
        yield f"Cases with an unusable reference (n = {len(dropped_cases):,}) were excluded."
    regions = [label for label in settings.labels or () if len(label.ids) > 1]
    if regions:
        unions = [
            f"{region.name or region.key} ({', '.join(map(str, region.ids))})" for region in regions
        ]
        yield f"Regions were unions of label ids: {join_words(unions)}."
    if settings.binarize:
        yield "All non-background label ids were merged into one label."
    cropped = [label for label in settings.labels or () if label.crop_to_reference]
    if cropped:
        names = join_words([label.name or str(label.key) for label in cropped])
        yield f"For {names}, both masks were cropped to the slices that the reference spans."
    if settings.ignore is not None:
        yield f"Voxels with the reference label {settings.ignore} were ignored."
    if settings.threshold is not None:
        yield f"Probabilities of at least {settings.threshold:g} counted as foreground."
    if settings.resample:
        yield "Predictions on another grid were resampled to the reference's by nearest neighbor."
    if settings.ignore_geometry:
        yield "Volumes were compared voxel for voxel, regardless of their headers."
    if settings.spacing:
        yield f"The voxel spacing was set to {' × '.join(f'{s:g}' for s in settings.spacing)} mm."


def _describe_metrics(rows: Rows, settings: Settings) -> Iterator[str]:
    names = {name.lower().partition("@")[0] for name in rows.metrics}
    metrics = [find_metric(name) for name in rows.metrics]
    if any(metric.depends_on_convention for metric in metrics):
        points, _, percentiles = find_convention(settings.convention).description.partition("; ")
        yield f"Distances were measured {points} (the “{settings.convention}” convention)."
        if any(re.search(r"hd[@\d]", name.lower()) for name in rows.metrics):
            yield f"For the Hausdorff distance, {percentiles}."
    if "assd" in names:
        yield "ASSD is the mean of the distances from each surface to the other, taken together."
    if "masd" in names:
        yield "MASD is the mean of the two directed mean distances."
    if "nsd" in names:
        yield "NSD is the fraction of both surfaces that lies within the tolerance of the other."
    if "nsd" in map(str.lower, rows.metrics):
        tolerances = [
            f"{label.tolerance:.4g} mm for {label.name or label.key}"
            for label in settings.labels or ()
        ]
        yield f"The tolerance was {join_words(tolerances)}."
    for name, dice in settings.min_dice:
        title = find_metric(name).title
        yield f"{title} was set to its worst value where the Dice coefficient was below {dice:g}."
    if any(metric.is_lesion_wise or metric.reads_detection_map for metric in metrics):
        yield describe_lesion_rules(settings.lesions)


def describe_lesion_rules(rules: LesionRules) -> str:
    definition = "instance ids" if rules.instances else f"{rules.connectivity}-connected components"
    one_to_one = (
        "Predicted and reference lesions were matched one to one at an intersection over union of"
        f" at least {rules.iou:g}"
    )
    matching = {
        "iou": f"{one_to_one}, in descending order of that overlap.",
        "optimal": f"{one_to_one}, maximizing the sum of 1 + IoU over the matches.",
        "overlap": "A reference lesion was counted as detected if it overlapped the prediction, and"
        " a predicted lesion as false if it did not overlap the reference.",
        "dilation": "A predicted lesion was matched to each reference lesion that it overlapped"
        f" after {format_count(rules.dilation, 'dilation')} of the reference.",
    }[rules.matching]
    if rules.drop_duplicates:
        matching += " An unmatched prediction that reached that overlap was not counted as false."
    excluded = f" Lesions of at most {rules.min_volume:g} mm³ were excluded."
    return f"Lesions were defined as {definition}. {matching}{excluded * bool(rules.min_volume)}"


def _describe_empty_masks(rows: Rows, settings: Settings) -> Iterator[str]:
    metrics, skips_empty = [find_metric(name) for name in rows.metrics], rows.skips_empty_references
    location = (
        "the reference only" if skips_empty else "only one of the reference and the prediction"
    )
    text = f"A structure that was present in {location} was assigned an overlap of 0"
    if any(metric.is_distance for metric in metrics):
        fixed_mm = settings.infinite_distance
        text += " and a distance " + (
            f"of {fixed_mm:g} mm (for a failed prediction, at least the image diagonal)"
            if fixed_mm
            else "equal to the image diagonal (2,500 mm if the reference was cropped)"
        )
    yield text + "."
    if settings.empty_reference_metrics is not None and not skips_empty:
        titles = [find_metric(name).title for name in settings.empty_reference_metrics]
        yield (
            "A label that the reference did not contain was excluded from all metrics"
            f"{f' except {join_words(titles)}' if titles else ''}."
        )
    absent = "A structure that was absent from both"
    if skips_empty:
        yield "A label was excluded from each case whose reference did not contain it."
    elif settings.absent == "perfect":
        yield f"{absent} was scored as perfect."
    elif rows.enumerable and (titles := [m.title for m in metrics if m.scores_absent]):
        yield (
            f"{absent} was scored as perfect for {join_words(titles)}, and was excluded from the"
            " means of other metrics."
        )
    else:
        yield f"{absent} was excluded from the means."
    yield from describe_exclusions(rows)
    if count := int(rows.failed.sum()):
        titles = [metric.title for metric in metrics if metric.worst is None]
        rule = "were scored as empty masks" if titles else "were assigned the worst scores"
        if 0 < len(titles) < len(metrics):
            rule += f" for {join_words(titles)}, and were assigned the worst scores otherwise"
        yield f"Missing or invalid predictions (n = {count:,}) {rule}."
