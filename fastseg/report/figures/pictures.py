"""Draw rows of a run from its input files."""

import logging
import os
from dataclasses import dataclass, field

import numpy as np

from fastseg.cohort.images import find_case_images
from fastseg.cohort.stored_masks import read_scored_masks
from fastseg.engine.error_masks import PairMasks
from fastseg.errors import FastsegError
from fastseg.metrics.table import find_metric
from fastseg.report.figures import planes
from fastseg.report.figures.drawing import FigureExporter, Image, truncate_text
from fastseg.report.figures.panels import Panel, draw_panels
from fastseg.report.figures.scans import read_intensities
from fastseg.report.file_names import make_file_stem
from fastseg.settings.model import Settings
from fastseg.stats.rows import Rows
from fastseg.storage.schema import settings_from_json
from fastseg.storage.tables import Results

_SIDE_NAMES = ("reference", "prediction")
_log = logging.getLogger("fastseg")


@dataclass
class Picture:
    row: int
    baseline_row: int | None = None
    image: Image | None = None
    projection: Image | None = None
    projection_caption: str = ""
    notes: list[str] = field(default_factory=list)


class PictureRenderer:
    """Draws pictures over the scans in `images`. `metric` is the one that selected the rows."""

    def __init__(
        self,
        results: Results,
        rows: Rows,
        metric: str | None,
        images: str | os.PathLike[str] | None,
        exporter: FigureExporter,
    ) -> None:
        self._results, self._rows, self._exporter = results, rows, exporter
        self._settings = settings_from_json(results.record["settings"])
        self._prefers_farthest = metric is not None and find_metric(metric).is_distance
        self._scans = {} if images is None else find_case_images(images, rows.cases)

    def draw_row(self, row: int, baseline: int | None = None) -> Picture:
        """Draw `row`, and the method `baseline` in the same planes if it is given."""
        rows, picture = self._rows, Picture(row)
        if baseline is not None:
            baseline_rows = rows.find_rows(baseline, rows.case[row], rows.label[row])
            picture.baseline_row = next(iter(baseline_rows.tolist()), None)
        case = rows.cases[rows.case[row]]
        if self._scans and case not in self._scans:
            picture.notes.append("No scan was found for this case.")
        try:
            self._draw_images(picture, case, baseline)
        except FastsegError as error:
            picture.notes.append(f"No picture. {error}")
        for note in picture.notes:
            _log.warning("Case %s: %s", case, note)
        return picture

    def _draw_images(self, picture: Picture, case: str, baseline: int | None) -> None:
        rows, row = self._rows, picture.row
        method, scan = rows.methods[rows.method[row]], self._scans.get(case)
        name = make_file_stem(case, rows.get_label_titles()[rows.label[row]], method)
        pair = self._read_pair(method, case, row)
        label = self._results.scores["label"].iloc[row]
        masks = planes.Masks.from_pair(pair, label)
        masks_by_title, baseline_masks = {"": masks}, None
        if baseline is not None:
            baseline_name = rows.methods[baseline]
            baseline_pair = self._read_pair(baseline_name, case, picture.baseline_row)
            baseline_masks = planes.Masks.from_pair(baseline_pair, label).move_to_grid(masks.grid)
            masks_by_title = {baseline_name: baseline_masks, method: masks}
            name += f"_vs_{make_file_stem(baseline_name)}"

        min_voxel_count, unit = 64 if scan else 24, "mm" if masks.grid.spacing else "voxels"
        point = planes.find_largest_error(masks, baseline_masks)
        views = planes.compute_planes(masks, point, min_voxel_count)
        farthest = planes.find_farthest_error(pair, label)
        if farthest and planes.requires_projection(masks, views, farthest):
            self._draw_projection(picture, f"{name}_projection", masks, farthest)
        elif farthest and self._prefers_farthest:
            views = planes.compute_planes(masks, farthest.voxel, min_voxel_count)
        scans = scan and _read_backgrounds(scan, masks, views, self._settings, picture.notes)
        panel_rows = [
            [
                Panel(
                    _format_panel_title(title, view.title),
                    view.letters,
                    method_masks.sample_codes(view.voxels),
                    view.size,
                    scans[index] if isinstance(scans, list) else None,
                    view.crossing,
                )
                for index, view in enumerate(views)
            ]
            for title, method_masks in masks_by_title.items()
        ]
        picture.image = self._exporter.export_responsive(
            name, draw_panels, panel_rows, unit, format="png"
        )

    def _draw_projection(
        self, picture: Picture, name: str, masks: planes.Masks, error: planes.FarthestError
    ) -> None:
        panels = planes.compute_projections(masks, error)
        picture.projection = self._exporter.export_responsive(
            name, draw_panels, [panels], "mm", format="png"
        )
        picture.projection_caption = (
            f"The farthest error is circled: this part of the {_SIDE_NAMES[error.side]} lies"
            f" {error.format_distance()} from the {_SIDE_NAMES[1 - error.side]}. Both masks are"
            " projected whole."
        )

    def _read_pair(self, method: str, case: str, row: int | None) -> PairMasks:
        """Read the label of `row`. A correctly empty label may have no row in scores.csv."""
        scores = self._results.scores
        stored_rows = [row] if row is not None and row < len(scores) else []
        return read_scored_masks(self._results, method, case, scores.iloc[stored_rows])


def _format_panel_title(method: str, plane_title: str) -> str:
    if not method:
        return plane_title
    return ": ".join(filter(None, [truncate_text(method, 16), plane_title.replace(", slice", "")]))


def _read_backgrounds(
    scan: str,
    masks: planes.Masks,
    views: list[planes.Plane],
    settings: Settings,
    notes: list[str],
) -> list[np.ndarray] | None:
    voxels = [view.voxels.reshape(3, -1) for view in views]
    try:
        values = read_intensities(scan, masks.grid, np.hstack(voxels), settings)
    except FastsegError as error:
        notes.append(f"Drawn without the scan. {error}")
        return None
    parts = np.split(values, np.cumsum([indices.shape[1] for indices in voxels])[:-1])
    return [part.reshape(view.voxels.shape[1:]) for part, view in zip(parts, views, strict=True)]
