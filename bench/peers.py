"""Other implementations of Dice, HD95, ASSD and NSD at 2 mm, each called in its fastest way.

Each takes C-ordered volumes with the ids 1 to `count`, and returns `METRICS` for each label.
NaN stands for a value that the peer does not define as fastseg does.
"""

import importlib.util
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastseg.metrics.baseline import BASELINE_METRICS, iterate_cropped_masks, score_label_maps

METRICS = BASELINE_METRICS
TOLERANCE = 2 * (1 + 1e-6)  # fastseg's margin for the rounding of a header's spacing

Array = np.ndarray
Spacing = Sequence[float]


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def assert_scores_agree(scores: Any, expected: Array) -> None:
    """Raises unless a table of fastseg's holds every finite value of a peer's, to 1e-5."""
    is_finite = np.isfinite(expected)
    values = scores[METRICS[: expected.shape[1]]].to_numpy()
    np.testing.assert_allclose(values[is_finite], expected[is_finite], rtol=1e-5, atol=1e-9)


def make_exacta_metrics(surface: str | None) -> dict[str, Any]:
    """Return exacta's options for `METRICS`, or for Dice alone if `surface` is None."""
    distances = {"hd95": {}, "assd": {}, "nsd": {"tolerance": TOLERANCE}} if surface else {}
    return {"dice": {}} | {name: {"surface": surface, **x} for name, x in distances.items()}


def score_with_exacta(
    reference: Array, prediction: Array, count: int, spacing: Spacing, surface: str | None
) -> Array:
    from exacta.functional import evaluate

    metrics = make_exacta_metrics(surface)
    values = evaluate(
        prediction[None],
        reference[None],
        num_classes=count + 1,
        include_background=False,
        spacing=tuple(spacing),
        metrics=metrics,
    )
    return np.stack([np.asarray(values[name])[0] for name in metrics], axis=1)


def compute_numpy_dice(reference: Array, prediction: Array, count: int) -> Array:
    labels = range(1, count + 1)
    return np.array([[_compute_dice(reference == label, prediction == label)] for label in labels])


def _compute_dice(a: Array, b: Array) -> float:
    return 2 * np.count_nonzero(a & b) / (np.count_nonzero(a) + np.count_nonzero(b))


def _iterate_full_masks(
    reference: Array, prediction: Array, count: int
) -> Iterator[tuple[Array, Array]]:
    for label in range(1, count + 1):
        yield reference == label, prediction == label


def _make_label_scorer(masks: Callable[..., Any], score: Callable[..., Sequence[float]]) -> Any:
    def score_labels(reference: Array, prediction: Array, count: int, spacing: Spacing) -> Array:
        return np.array(
            [
                score(a, b, spacing) if a.any() and b.any() else [0, np.inf, np.inf, 0]
                for a, b in masks(reference, prediction, count)
            ]
        )

    return score_labels


def _summarize_distances(a: Array, b: Array, forward: Array, backward: Array) -> list[float]:
    both = np.concatenate([forward, backward])
    hd95 = max(np.percentile(forward, 95), np.percentile(backward, 95))
    return [_compute_dice(a, b), hd95, both.mean(), np.mean(both <= TOLERANCE)]


def _score_with_surface_distance(a: Array, b: Array, spacing: Spacing) -> list[float]:
    import surface_distance

    with warnings.catch_warnings(action="ignore"):
        result = surface_distance.compute_surface_distances(a, b, spacing)
    distances = np.concatenate([result["distances_gt_to_pred"], result["distances_pred_to_gt"]])
    areas = np.concatenate([result["surfel_areas_gt"], result["surfel_areas_pred"]])
    return [
        _compute_dice(a, b),
        surface_distance.compute_robust_hausdorff(result, 95),
        np.average(distances, weights=areas),
        surface_distance.compute_surface_dice_at_tolerance(result, TOLERANCE),
    ]


def _score_with_monai(a: Array, b: Array, spacing: Spacing) -> list[float]:
    """The step that MONAI's three surface metrics would each repeat, run once."""
    import torch

    # MONAI 1.6 decorates an unrelated network with this as it loads; PyTorch 2.16 dropped it.
    vars(torch.jit).setdefault("interface", lambda kind: kind)
    from monai.metrics.utils import get_edge_surface_distance

    with warnings.catch_warnings(action="ignore"):
        _, distances, _ = get_edge_surface_distance(
            torch.from_numpy(b), torch.from_numpy(a), spacing=list(spacing), symmetric=True
        )
    return _summarize_distances(a, b, *(np.asarray(directed, np.float64) for directed in distances))


def _score_with_medpy(a: Array, b: Array, spacing: Spacing) -> list[float]:
    """MedPy has no NSD, and pools its HD95: that is computed, but cannot be compared."""
    from medpy.metric import binary

    binary.hd95(b, a, spacing)
    return [binary.dc(b, a), np.nan, binary.assd(b, a, spacing), np.nan]


class Peer(NamedTuple):
    name: str
    module: str
    convention: str
    score: Callable[[Array, Array, int, Spacing], Array]


PEERS = [
    Peer("exacta", "exacta", "deepmind", partial(score_with_exacta, surface="surfels")),
    Peer(
        "surface-distance",
        "surface_distance",
        "deepmind",
        _make_label_scorer(_iterate_full_masks, _score_with_surface_distance),
    ),
    Peer("exacta", "exacta", "monai", partial(score_with_exacta, surface="voxels")),
    *(
        Peer("NumPy and SciPy", "scipy", name, partial(score_label_maps, convention=name))
        for name in ("deepmind", "monai")
    ),
    Peer("MONAI", "monai", "monai", _make_label_scorer(_iterate_full_masks, _score_with_monai)),
    # MedPy does not crop, and would take minutes on a CT.
    Peer(
        "MedPy, cropped",
        "medpy",
        "monai",
        _make_label_scorer(iterate_cropped_masks, _score_with_medpy),
    ),
]
