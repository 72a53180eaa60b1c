"""What a metric is a function of. Every array has one entry per row."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastseg.measurements.contract import Measurement, Result
from fastseg.measurements.conventions import CONVENTIONS, Convention
from fastseg.measurements.distances import SurfaceDistances


@dataclass(frozen=True)
class Tally:
    """Overlap metrics need only the counts, which may be sums or physical volumes.

    `tally[measurement]` is the result of a measurement that the metric lists.
    """

    tp: np.ndarray
    fp: np.ndarray
    fn: np.ndarray
    total: np.ndarray | float  # the voxels that count, background included
    voxel_mm3: float = 1.0
    convention: Convention = CONVENTIONS["deepmind"]
    tolerances: np.ndarray | None = None  # mm
    results: Mapping[Measurement, Any] = field(default_factory=dict)

    def __getitem__(self, measurement: Measurement[Any, Result]) -> Result:
        return self.results[measurement]

    def pool_rows(self, is_selected: np.ndarray, previous: "Tally | None" = None) -> "Tally":
        """Return the counts and distances of the selected rows as one row, for a micro average.

        `previous` is the result for earlier rows of the same pair.
        """
        counts = np.stack([self.tp, self.fp, self.fn])[:, is_selected].sum(axis=1, keepdims=True)
        total = self.total * is_selected.sum()
        if previous:
            counts += np.stack([previous.tp, previous.fp, previous.fn])
            total = total + previous.total
        results: dict[Measurement, Any] = {}
        if (key := SurfaceDistances()) in self.results:
            results[key] = self[key].pool_rows(is_selected, previous[key] if previous else None)
        tp, fp, fn = counts
        return Tally(tp, fp, fn, total, self.voxel_mm3, self.convention, results=results)
