"""The settings that determine the scores. A run directory records exactly one `Settings`.

An `Option` in a field's annotation declares its command-line option, Python keyword, protocol key
and validation. A new option also needs a line in `storage/schema.py` and one in `keywords.py`.
"""

from dataclasses import dataclass, field
from math import inf
from typing import Annotated, Literal

from fastseg.measurements.conventions import CONVENTIONS
from fastseg.settings.options import (
    BOOLEAN,
    DEFERRED,
    INTEGER,
    Option,
    ValueType,
    collect_options,
    convert_integer,
    convert_metric_names,
    convert_spacing,
    make_choice_type,
    make_integer_type,
    make_number_type,
)

DEFAULT_METRICS = ("dice", "iou", "hd", "hd95", "assd", "nsd@2")
MAX_DILATION = 32
RANKING_SCHEMES = ("mean-then-rank", "rank-then-mean", "by-label", "significance", "mean-score")
CASE_SCHEMES = ("rank-then-mean", "significance")  # those that compare single cases

# The sections of `--help`.
METRIC_GROUP = "Metrics"
LABEL_GROUP = "Labels"
GEOMETRY_GROUP = "Geometry"
PROBABILITY_GROUP = "Probabilities"
LESION_GROUP = "Lesions"


@dataclass(frozen=True)
class Label:
    """One row to score: an id, a region (a union of ids) or a structure found by its name."""

    key: int | str  # the `label` column: the id, or the region's or structure's name
    name: str = ""
    ids: tuple[int, ...] = ()  # empty for a structure known by name alone
    prediction_ids: tuple[int, ...] | None = None  # where the prediction uses other ids
    tolerance: float | None = None  # mm, for the metric `nsd`
    # One id that was written without a list, among regions. nnU-Net's summary keys it apart.
    scalar_id: bool = field(default=False, compare=False)
    # Both masks are cut to the reference's slices: all of them, or all but the last one.
    crop_to_reference: Literal["all-slices", "without-last-slice"] | None = None


@dataclass(frozen=True)
class LesionRules:
    """The rules for finding and matching lesions: a protocol's `[lesions]` table."""

    connectivity: Annotated[
        int,
        Option(make_choice_type(6, 18, 26), LESION_GROUP, "The voxel connectivity of one lesion."),
    ] = 26
    matching: Annotated[
        Literal["iou", "optimal", "overlap", "dilation"],
        Option(
            make_choice_type("iou", "optimal", "overlap", "dilation"),
            LESION_GROUP,
            "How lesions match: one to one by the highest IoU first (iou) or by the best total"
            " (optimal), by any shared voxel (overlap), or as in BraTS 2023 (dilation).",
            metavar="RULE",
            keyword="lesion_matching",
        ),
    ] = "iou"
    iou: Annotated[
        float,
        Option(
            make_number_type("a number from 0 to 1", lambda iou: 0 <= iou <= 1),
            LESION_GROUP,
            "The minimum IoU at which two lesions match.",
            metavar="IOU",
            keyword="lesion_iou",
        ),
    ] = 0.5
    dilation: Annotated[
        int,
        Option(make_integer_type(f"from 0 to {MAX_DILATION}", lambda n: 0 <= n <= MAX_DILATION)),
    ] = 0
    min_volume: Annotated[
        float,
        Option(
            make_number_type("a volume of 0 mm³ or more", lambda volume: 0 <= volume < inf),
            LESION_GROUP,
            "Drop lesions of at most this volume.",
            metavar="MM3",
            keyword="min_lesion_volume",
        ),
    ] = 0.0
    instances: Annotated[
        bool, Option(BOOLEAN, LESION_GROUP, "Treat the ids as instances of one class, not labels.")
    ] = False
    # An unmatched predicted lesion that reaches `iou` with any reference lesion is not false.
    drop_duplicates: Annotated[bool, Option(BOOLEAN)] = False


@dataclass(frozen=True)
class Ranking:
    """The scheme for ranking methods: a protocol's `[ranking]` table."""

    # "none" states that the protocol defines no ranking.
    scheme: Annotated[str, Option(make_choice_type(*RANKING_SCHEMES, "none"))] = "mean-then-rank"
    metrics: tuple[str, ...] = ()
    tie_break: tuple[str, str] | None = None  # a label, or "all", and a metric
    weights: tuple[float, ...] = ()  # one per metric; empty for equal weights
    # Whether each label's pooled score replaces its mean over cases.
    pooled: Annotated[bool, Option(BOOLEAN)] = False


@dataclass(frozen=True)
class Settings:
    """All parameters that determine the scores of a pair."""

    metrics: Annotated[
        tuple[str, ...],
        Option(
            ValueType("at least one metric name", convert_metric_names, [str], bool),
            METRIC_GROUP,
            f"Metrics, separated by commas.  [default: {','.join(DEFAULT_METRICS)}]",
            metavar="NAMES",
            changes_scores=False,
        ),
    ] = DEFAULT_METRICS
    convention: Annotated[
        str,
        Option(
            make_choice_type(*CONVENTIONS), METRIC_GROUP, "The definition of surface distances."
        ),
    ] = "deepmind"
    labels: Annotated[
        tuple[Label, ...] | None,
        Option(
            DEFERRED,
            LABEL_GROUP,
            "Ids (1,2,5-9), regions (WT=1+2+3,ET=3) or a label file such as dataset.json."
            "  [default: all labels in the volumes]",
            metavar="IDS|FILE",
        ),
    ] = None
    # Prediction ids and tolerances are stored in `labels`. Without `labels` they are stored here,
    # where they select nothing.
    label_overrides: Annotated[
        tuple[Label, ...],
        Option(
            DEFERRED,
            LABEL_GROUP,
            "The predictions' ids where they differ (3=4,liver=5+6), or their label file.",
            metavar="LABEL=ID,...|FILE",
            keyword="prediction_labels",
            is_protocol_key=False,
            changes_scores=False,
        ),
        Option(
            DEFERRED,
            METRIC_GROUP,
            "A tolerance for each label, for the metric nsd.",
            metavar="LABEL=MM,...|FILE",
            keyword="tolerances",
            is_protocol_key=False,
            changes_scores=False,
        ),
    ] = ()
    # Groups of names that stand for one structure, each with the name of its row first.
    label_aliases: Annotated[
        tuple[tuple[str, ...], ...],
        Option(
            DEFERRED,
            LABEL_GROUP,
            "A CSV table of other names for structures, with the columns name and alias.",
            metavar="FILE",
            is_protocol_key=False,
            changes_scores=False,
        ),
    ] = ()
    # Whether a reference id outside `labels` is reported as a problem.
    strict_labels: Annotated[bool, Option(BOOLEAN, changes_scores=False)] = False
    # Whether every id but the background belongs to one label.
    binarize: Annotated[bool, Option(BOOLEAN)] = False
    background: Annotated[
        int | Literal["none"] | None,  # None: 0, unless the reference contradicts it
        Option(
            ValueType(
                'an integer or "none"',
                lambda value: "none" if str(value).lower() == "none" else convert_integer(value),
                int | str,
            ),
            LABEL_GROUP,
            "The id that is not scored; none scores every id.  [default: 0]",
            metavar="ID|none",
        ),
    ] = None
    ignore: Annotated[
        int | None,
        Option(INTEGER, LABEL_GROUP, "Exclude voxels where the reference has this id.", "ID"),
    ] = None
    spacing: Annotated[
        tuple[float, ...] | None,
        Option(
            ValueType(
                "one to three positive numbers, in mm",
                convert_spacing,
                [float],
                lambda sizes: 1 <= len(sizes) <= 3 and all(0 < size < inf for size in sizes),
            ),
            GEOMETRY_GROUP,
            "Voxel size, in the order of the array's axes; 1 gives voxel units.",
            metavar="MM,MM,MM",
        ),
    ] = None
    absent: Annotated[
        Literal["blank", "perfect"],
        Option(
            make_choice_type("blank", "perfect"),
            METRIC_GROUP,
            "The score of a label that is in neither volume.",
        ),
    ] = "blank"
    empty_reference: Annotated[
        Literal["score", "skip"],
        Option(
            make_choice_type("score", "skip"),
            METRIC_GROUP,
            "Whether a label that a case's reference lacks enters means, tests and rankings.",
        ),
    ] = "score"
    # The value that is written in place of an infinite distance.
    infinite_distance: Annotated[
        float | None, Option(make_number_type("a positive distance in mm", lambda mm: 0 < mm < inf))
    ] = None
    infinite_as_diagonal: Annotated[bool, Option(BOOLEAN)] = False
    # The only metrics that score a label which the reference lacks; None for all metrics.
    empty_reference_metrics: Annotated[
        tuple[str, ...] | None,
        Option(ValueType("a list of metric names", convert_metric_names, [str])),
    ] = None
    # (metric, Dice) pairs: the metric has its worst value where a row's Dice is lower.
    min_dice: Annotated[
        tuple[tuple[str, float], ...],
        Option(
            ValueType(
                "a table of metric names and numbers from 0 to 1",
                lambda table: tuple((name, float(dice)) for name, dice in table.items()),
                dict,
                lambda pairs: all(0 <= dice <= 1 for _, dice in pairs),
            )
        ),
    ] = ()
    lesions: LesionRules = LesionRules()
    threshold: Annotated[
        float | None,
        Option(
            make_number_type("a number above 0 and at most 1", lambda value: 0 < value <= 1),
            PROBABILITY_GROUP,
            "Convert probabilities to labels: P or more is foreground.",
            metavar="P",
        ),
    ] = None
    # Only a dataset.json sets "regions": independent if there is one channel per label.
    channels: Annotated[
        Literal["exclusive", "independent", "regions"] | None,
        Option(
            make_choice_type("exclusive", "independent"),
            PROBABILITY_GROUP,
            "Whether channels compete for a voxel (softmax) or are separate masks (sigmoid)."
            "  [default: inferred from their values]",
        ),
    ] = None
    resample: Annotated[
        Literal["nearest"] | None,
        Option(
            make_choice_type("nearest"),
            GEOMETRY_GROUP,
            "Resample a prediction with a different grid onto the reference's grid.",
        ),
    ] = None
    ignore_geometry: Annotated[
        bool,
        Option(
            BOOLEAN,
            GEOMETRY_GROUP,
            "Compare arrays of equal shape voxel by voxel, regardless of their headers.",
        ),
    ] = False
    rt_utils_contours: Annotated[
        Literal["reference", "prediction", "both"] | None,
        Option(
            make_choice_type("reference", "prediction", "both"),
            GEOMETRY_GROUP,
            "The side whose RTSTRUCT contours run through the centers of boundary pixels, as"
            " rt-utils writes them. Those pixels count as inside.",
            is_protocol_key=False,
            changes_scores=False,
        ),
    ] = None
    level: Annotated[
        int,
        Option(
            make_integer_type("an integer of 0 or more", lambda level: level >= 0),
            GEOMETRY_GROUP,
            "The level of an OME-Zarr pyramid.  [default: 0, the finest]",
            metavar="N",
            is_protocol_key=False,
        ),
    ] = 0
    protocol: Annotated[
        str | None,  # the protocol's name
        Option(
            DEFERRED,
            METRIC_GROUP,
            "A challenge's rules: a built-in name such as kits23, isles22 or picai, or a TOML file."
            " Other options override it.",
            metavar="NAME|FILE",
            is_protocol_key=False,
            changes_scores=False,
        ),
    ] = None
    ranking: Ranking | None = None

    def skips_empty_reference(self, metric_name: str) -> bool:
        """Whether `empty_reference_metrics` leaves this metric out where a reference is empty."""
        names = self.empty_reference_metrics
        return names is not None and metric_name.lower() not in map(str.lower, names)

    @property
    def background_id(self) -> int | None:
        """The id that is not scored; None if every id is."""
        return None if self.background == "none" else self.background or 0


SETTINGS_OPTIONS = collect_options(Settings)
LESION_OPTIONS = collect_options(LesionRules)
# The options of the command line and of the Python API.
OPTIONS_BY_KEYWORD = {
    option.keyword: option for option in SETTINGS_OPTIONS + LESION_OPTIONS if option.help_group
}
