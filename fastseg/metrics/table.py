"""Every metric, by name. A new one is an entry here and a function of a `Tally`."""

import difflib
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf, isfinite, nan
from typing import Any, Literal

import numpy as np

from fastseg.errors import FastsegError
from fastseg.measurements.betti_numbers import BettiNumbers
from fastseg.measurements.boundary_bands import BoundaryBands
from fastseg.measurements.boxes import BoundingBoxes
from fastseg.measurements.calibration import Calibration
from fastseg.measurements.centerlines import Centerlines
from fastseg.measurements.contract import Measurement, ProbabilityMeasurement
from fastseg.measurements.detection_maps import DetectionMaps
from fastseg.measurements.lesions import Lesions
from fastseg.measurements.path_length import AddedPathLength
from fastseg.measurements.probability_sums import ProbabilitySums
from fastseg.measurements.statistics import PooledSums, select_row_sums
from fastseg.metrics import boxes, calibration, detection, lesions, overlap, shape, soft, surface
from fastseg.metrics.tallies import Tally


@dataclass(frozen=True)
class Metric:
    """Only these fields steer behavior; a metric's name, title and unit never do."""

    title: str  # for tables and figures; `{}` stands for the parameter
    function: Callable[..., np.ndarray]
    # What the engine must measure besides the counts. A function is given the metric's parameter.
    requires: tuple[Measurement | Callable[[float], Measurement], ...] = ()
    unit: str = ""
    better: Literal["higher", "lower"] | None = "higher"  # None: it cannot rank methods
    perfect: float = 1.0  # for two empty masks
    worst: float | None = 0.0  # for a missing or invalid prediction; None: as if it were empty
    parameter: float | None = None
    # An invented label can score well, so means also count correctly empty labels, as perfect.
    scores_absent: bool = False
    uses_voxel_volume: bool = False
    uses_tolerances: bool = False  # `Tally.tolerances`, one for each label
    max_parameter: float = inf
    # A function of `PooledSums`: the statistics of `requires`, summed over cases.
    pooled_function: Callable[..., np.ndarray] | None = None
    is_cohort_level: bool = False  # a cohort has a pooled value only, and none for each case

    @functools.cached_property
    def measurements(self) -> tuple[Measurement, ...]:
        return tuple(
            each if isinstance(each, Measurement) else each(self.parameter or 0.0)
            for each in self.requires
        )

    @property
    def sign(self) -> int:
        """The factor that turns a value into a cost, for which lower is better."""
        return 1 if self.better == "lower" else -1

    @property
    def is_distance(self) -> bool:
        """Whether a miss is infinite, and so counts as the scan's diagonal in a mean."""
        return self.worst == inf

    @functools.cached_property
    def requires_surface_grid(self) -> bool:
        return any(each.requires_surface_grid for each in self.measurements)

    @property
    def requires_spacing(self) -> bool:
        return self.uses_voxel_volume or self.requires_surface_grid

    @property
    def depends_on_convention(self) -> bool:
        return any(each.depends_on_convention for each in self.measurements)

    @property
    def is_poolable(self) -> bool:
        """Whether it is a function of the counts alone, which can be summed over cases."""
        return not self.requires

    @property
    def is_lesion_wise(self) -> bool:
        return Lesions() in self.measurements

    @functools.cached_property
    def reads_probabilities(self) -> bool:
        return any(isinstance(each, ProbabilityMeasurement) for each in self.measurements)

    @functools.cached_property
    def reads_detection_map(self) -> bool:
        return DetectionMaps() in self.measurements

    def pool_sums(self, sums: PooledSums) -> np.ndarray:
        assert self.pooled_function is not None
        return self.pooled_function(sums, *([] if self.parameter is None else [self.parameter]))

    def __call__(self, tally: Tally) -> np.ndarray:
        if self.parameter is None:
            return self.function(tally)
        return self.function(tally, self.parameter)


_LESIONS = (Lesions(),)
_SOFT_SUMS = (ProbabilitySums(),)
_LOG_SUMS = (ProbabilitySums(with_logs=True),)
_make_distance = functools.partial(
    Metric, requires=(surface.DISTANCES,), unit="mm", better="lower", perfect=0, worst=inf
)
_make_amount = functools.partial(Metric, better=None, perfect=0, worst=None, scores_absent=True)
_make_volume = functools.partial(_make_amount, unit="mL", uses_voxel_volume=True)
_make_loss = functools.partial(Metric, better="lower", perfect=0, worst=soft.WORST_LOSS)


def _make_lesion_count(title: str, name: str, **fields: Any) -> Metric:
    return _make_amount(title, lambda tally: lesions.sum_lesions(tally, name), _LESIONS, **fields)


def _make_pooled(
    title: str, function: Callable[..., np.ndarray], measurement: Measurement, **fields: Any
) -> Metric:
    """Return a metric of sufficient statistics. A row's value is that of its case alone."""

    def compute_rows(tally: Tally, *parameters: float) -> np.ndarray:
        histograms = measurement.get_statistics(tally[measurement])
        totals = np.broadcast_to(tally.total, len(tally.tp)).tolist()
        row_sums = (select_row_sums(histograms, *entry) for entry in enumerate(totals))
        return np.array([function(sums, *parameters)[0] for sums in row_sums], float)

    return Metric(title, compute_rows, (measurement,), pooled_function=function, **fields)


_make_volume_error = functools.partial(_make_volume, better="lower")
_make_detection = functools.partial(
    _make_pooled, measurement=DetectionMaps(), perfect=nan, worst=None, is_cohort_level=True
)
_make_calibration = functools.partial(
    _make_pooled, measurement=Calibration(), better="lower", perfect=0, worst=1, scores_absent=True
)

# A name that ends in `@` takes a number.
METRICS = {
    "dice": Metric("Dice", overlap.compute_dice),
    "f1": Metric("F1", overlap.compute_dice),
    "iou": Metric("IoU", overlap.compute_iou),
    "jaccard": Metric("Jaccard", overlap.compute_iou),
    "precision": Metric("Precision", overlap.compute_precision),
    "recall": Metric("Recall", overlap.compute_recall),
    "sensitivity": Metric("Sensitivity", overlap.compute_recall),
    "specificity": Metric("Specificity", overlap.compute_specificity, scores_absent=True),
    "accuracy": Metric("Accuracy", overlap.compute_accuracy, scores_absent=True),
    "mcc": Metric("MCC", overlap.compute_mcc, worst=-1),
    "f2": Metric("F2", overlap.compute_fbeta, parameter=2),
    "fbeta@": Metric("F{}", overlap.compute_fbeta),
    "tversky@": Metric("Tversky at {}", overlap.compute_tversky, max_parameter=1),
    "reference_ml": _make_volume("Reference volume", overlap.compute_reference_ml),
    "prediction_ml": _make_volume("Predicted volume", overlap.compute_prediction_ml),
    "volume_error_ml": _make_volume_error("Volume error", overlap.compute_volume_error_ml),
    "rvd": _make_amount("RVD", overlap.compute_rvd, scores_absent=False),
    "volume_similarity": Metric("Volume similarity", overlap.compute_volume_similarity),
    "hd": _make_distance("HD", surface.compute_hd),
    "hd@": _make_distance(
        "HD{}", surface.compute_hd, max_parameter=100, requires=(surface.request_percentile,)
    ),
    "assd": _make_distance("ASSD", surface.compute_assd),
    "asd": _make_distance("ASD", surface.compute_asd),
    "masd": _make_distance("MASD", surface.compute_masd),
    "nsd": Metric("NSD", surface.compute_nsd_by_label, (surface.DISTANCES,), uses_tolerances=True),
    "nsd@": Metric("NSD at {} mm", surface.compute_nsd, (surface.limit_search,)),
    "boundary_iou@": Metric(
        "Boundary IoU at {} mm", surface.compute_boundary_iou, (BoundaryBands,)
    ),
    "apl@": _make_amount(
        "APL at {} mm", shape.compute_added_path_length, (AddedPathLength,), "mm", better="lower"
    ),
    "cldice": Metric("clDice", shape.compute_cldice, (Centerlines(),)),
    **{
        f"betti{dimension}_error": _make_amount(
            f"Betti {dimension} error",
            shape.compute_betti_error,
            (BettiNumbers(),),
            better="lower",
            parameter=dimension,
        )
        for dimension in range(3)
    },
    "box_iou": Metric("Box IoU", boxes.compute_box_iou, (BoundingBoxes(),)),
    "box_giou": Metric("Box GIoU", boxes.compute_box_giou, (BoundingBoxes(),), worst=-1),
    "lesion_tp": _make_lesion_count("Lesions found", "tp"),
    "lesion_fp": _make_lesion_count("False lesions", "fp", better="lower"),
    "lesion_fn": _make_lesion_count("Lesions missed", "fn", better="lower"),
    "lesion_precision": Metric("Lesion precision", lesions.compute_lesion_precision, _LESIONS),
    "lesion_recall": Metric("Lesion recall", lesions.compute_lesion_recall, _LESIONS),
    "lesion_f1": Metric("Lesion F1", lesions.compute_lesion_f1, _LESIONS),
    "lesion_dice": Metric("Lesion-wise Dice", lesions.compute_lesion_dice, _LESIONS),
    "lesion_hd95": _make_distance(
        "Lesion-wise HD95", lesions.compute_lesion_hd95, requires=(Lesions(with_distances=True),)
    ),
    "lesion_nsd@": Metric(
        "Lesion-wise NSD at {} mm", lesions.compute_lesion_nsd, (lesions.request_lesion_nsd,)
    ),
    "lesion_count_error": _make_amount(
        "Lesion count error",
        lesions.compute_lesion_count_error,
        (Lesions(with_count_error=True),),
        better="lower",
    ),
    "lesion_fp_ml": _make_volume_error(
        "False lesion volume", lesions.compute_lesion_fp_ml, _LESIONS
    ),
    "lesion_fn_ml": _make_volume_error(
        "Missed lesion volume", lesions.compute_lesion_fn_ml, _LESIONS
    ),
    "lesion_ap": _make_detection("Lesion AP", detection.compute_lesion_ap),
    "case_auroc": _make_detection("Case AUROC", detection.compute_case_auroc),
    "froc@": _make_detection("Sensitivity at {} FP/case", detection.compute_froc_sensitivity),
    "pq": Metric("PQ", lesions.compute_pq, _LESIONS),
    "soft_dice": Metric("Soft Dice", soft.compute_soft_dice, _SOFT_SUMS),
    "soft_fbeta@": Metric("Soft F{}", soft.compute_soft_fbeta, _SOFT_SUMS),
    "ece": _make_calibration("ECE", calibration.compute_ece),
    "ace": _make_calibration("ACE", calibration.compute_ace),
    "brier": _make_calibration("Brier score", calibration.compute_brier),
    "cross_entropy": _make_loss("Cross entropy", soft.compute_cross_entropy, _LOG_SUMS),
    "focal_loss": _make_loss(
        "Focal loss", soft.compute_focal_loss, (ProbabilitySums(focal_gamma=soft.GAMMA),)
    ),
    "combined_loss": _make_loss(
        "Combined loss", soft.compute_combined_loss, _LOG_SUMS, worst=soft.WORST_COMBINED_LOSS
    ),
}


@functools.lru_cache(maxsize=256)
def find_metric(name: str) -> Metric:
    """The metric that a column is named after, such as `dice`, `hd95` or `nsd@2`."""
    stem, separator, number = re.sub(r"^hd(?=\d)", "hd@", name.lower()).partition("@")
    if stem + separator not in METRICS:
        raise FastsegError(_describe_unknown_metric(name, stem))
    metric = METRICS[stem + separator]
    if not separator:
        return metric
    parameter = float(number) if re.fullmatch(r"(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", number) else inf
    if not isfinite(parameter) or parameter > metric.max_parameter:
        expected = "a number, 0 or more"
        if isfinite(metric.max_parameter):
            kind = "percentile" if metric.is_distance else "number"
            expected = f"a {kind} up to {metric.max_parameter:g}"
        raise FastsegError(f"In the metric {name!r}, {number!r} must be {expected}.")
    return replace(metric, title=metric.title.format(number), parameter=parameter)


def _get_example_parameter(key: str) -> str:
    return "2" if METRICS[key].max_parameter >= 2 else "0.3"


def _describe_unknown_metric(name: str, stem: str) -> str:
    if f"{stem}@" in METRICS:
        example = _get_example_parameter(f"{stem}@")
        return f"The metric {name!r} needs a number, as in {stem}@{example}."
    names = [
        key.replace("hd@", "hd95").replace("@", f"@{_get_example_parameter(key)}")
        for key in METRICS
    ]
    # Only a likely typo gets a hint: a short or loosely similar name is often another metric.
    close = difflib.get_close_matches(name.lower(), names, 1, 0.75) if len(name) > 3 else []
    hint = f" Did you mean {close[0]}?" if close else ""
    return f"Unknown metric {name!r}.{hint} The metrics are {', '.join(names)}."
