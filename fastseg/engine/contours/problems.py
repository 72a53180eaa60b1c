"""Reports contours that do not fit their grid or their scan, for the structures that are scored."""

from collections import defaultdict
from collections.abc import Callable

from fastseg.engine.contours.rasterization import Finding, RasterizedVolume
from fastseg.engine.label_resolver import LabelResolver, format_keys
from fastseg.errors import InputError
from fastseg.rle.masks import PREDICTION, REFERENCE
from fastseg.volumes.model import Segmentation

_SCAN_REMEDY = "Give --images with the complete series on which they were drawn"
_LABELS_REMEDY = f"{_SCAN_REMEDY}, or select other structures with --labels"
_MESSAGES = {
    Finding.NOT_FLAT: ("do not lie in the planes of the grid's slices", _LABELS_REMEDY),
    Finding.OUTSIDE_GRID: ("reach outside the grid", _LABELS_REMEDY),
    Finding.BETWEEN_SLICES: (
        "lie between the grid's slices, and were moved to the nearest",
        _LABELS_REMEDY,
    ),
    Finding.SHARES_SLICES: (
        "have several planes near one slice, of which only the nearest was used",
        _LABELS_REMEDY,
    ),
    Finding.SKIPS_MOST_SLICES: (
        "skip slices throughout, and were not interpolated",
        f"{_SCAN_REMEDY}, or interpolate them in the planning system",
    ),
}
_MAX_LISTED_NAMES = 20


def find_pair_problems(
    reference: Segmentation,
    prediction: Segmentation | None,
    resolver: LabelResolver,
    ignores_frames: bool,
    notes: list[str],
) -> list[InputError]:
    """Return the problems of both sides' contours, and append lesser findings to `notes`."""
    problems: list[InputError] = []
    anchor = reference.scan
    for side, segmentation in ((REFERENCE, reference), (PREDICTION, prediction)):
        if segmentation is None:
            continue
        first = segmentation.layers[0].volume
        has_contours = isinstance(first, RasterizedVolume)
        if side == REFERENCE and has_contours and reference.scan is None:
            _check_borrowed_grid(reference, resolver)
        if has_contours or isinstance(anchor, RasterizedVolume):
            problems += find_contour_problems(
                segmentation,
                lambda index, side=side: bool(resolver.resolve_keys(side, index, 1)),  # type: ignore[misc]
                anchor.frame_of_reference if anchor and not ignores_frames else "",
                "the scan" if anchor is reference.scan else "the reference",
                notes,
            )
        if not (anchor and anchor.frame_of_reference):
            anchor = first
    return problems


def _check_borrowed_grid(reference: Segmentation, resolver: LabelResolver) -> None:
    """Raise if a prediction's grid would drop contours of a scored reference structure."""
    for index, layer in enumerate(reference.layers):
        findings = getattr(layer.volume, "findings", ())
        if Finding.SHARES_SLICES in findings and resolver.resolve_keys(REFERENCE, index, 1):
            cause = (
                f"contours of {layer.structure} have several planes near one slice of the"
                " prediction's grid, so that grid cannot hold the reference"
            )
            raise InputError(reference.name, cause, _SCAN_REMEDY)


def find_contour_problems(
    segmentation: Segmentation,
    is_scored: Callable[[int], bool],
    frame_of_reference: str,
    frame_owner: str,
    notes: list[str],
) -> list[InputError]:
    """Check the layers whose index satisfies `is_scored`. Raise if a contour is not flat."""
    names: dict[Finding, set[str]] = defaultdict(set)
    frames = set()
    for index, layer in enumerate(segmentation.layers):
        if layer.is_annotated and is_scored(index):
            frames.add(layer.volume.frame_of_reference)
            for finding in getattr(layer.volume, "findings", ()):
                names[finding].add(str(layer.structure))
    problems = []
    if frame_of_reference and frames - {"", frame_of_reference}:
        problems.append(
            InputError(
                segmentation.name,
                f"its frame of reference differs from that of {frame_owner}, so their coordinates"
                " may not correspond",
                "Check that both belong to one scan of one patient; if anonymization changed only"
                " the FrameOfReferenceUID, give --ignore-geometry",
            )
        )
    for finding, (description, remedy) in _MESSAGES.items():
        if finding in names:
            cause = f"contours of {format_keys(names[finding], _MAX_LISTED_NAMES)} {description}"
            problems.append(InputError(segmentation.name, cause, remedy))
            if finding is Finding.NOT_FLAT:
                raise InputError(segmentation.name, f"{cause}: they are not flat", remedy)
    if skipping := names.get(Finding.SKIPS_SLICES):
        listed = format_keys(skipping, _MAX_LISTED_NAMES)
        notes.append(f"contours of {listed} skip slices, which were left empty")
    return problems
