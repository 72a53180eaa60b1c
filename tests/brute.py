"""Brute-force implementations of the metrics, which share no code with fastseg."""

import itertools

import numpy as np
from scipy import ndimage
from scipy.spatial import cKDTree
from surface_distance import lookup_tables

CONVENTIONS = ["deepmind", "monai", "medpy", "itk"]
SURFACE_METRICS = ["hd", "hd95", "hd50", "hd0", "assd", "masd", "nsd@1.7"]


def make_blobs(seed, shape, labels=3, smooth=2.0, share=0.35):
    """Irregular labeled shapes, which may touch the edge and each other."""
    rng = np.random.default_rng(seed)
    fields = [ndimage.gaussian_filter(rng.normal(size=shape), smooth) for _ in range(labels)]
    strongest = np.max(fields, axis=0)
    foreground = strongest > np.quantile(strongest, 1 - share)
    return ((np.argmax(fields, axis=0) + 1) * foreground).astype(np.uint8)


def list_surface_points(mask, spacing, convention, ignored=None):
    """Return the positions in mm, and the weights."""
    ignored = np.zeros_like(mask) if ignored is None else ignored
    if convention != "deepmind":
        keep = mask & ~ignored
        if convention != "itk":
            keep &= ~ndimage.binary_erosion(mask) & ~ndimage.binary_dilation(ignored)
        return np.argwhere(keep) * spacing, np.ones(keep.sum())
    padded, codes, near_ignored = np.pad(mask, 1), 0, False
    for corner in itertools.product((0, 1), repeat=mask.ndim):
        window = tuple(slice(i, i + n + 1) for i, n in zip(corner, mask.shape, strict=True))
        codes = 2 * codes + padded[window].astype(int)
        near_ignored |= np.pad(ignored, 1)[window]
    areas = (
        lookup_tables.create_table_neighbour_code_to_surface_area
        if mask.ndim == 3
        else lookup_tables.create_table_neighbour_code_to_contour_length
    )(spacing)
    mixed = (codes > 0) & (codes < len(areas) - 1) & ~near_ignored
    return np.argwhere(mixed) * spacing, areas[codes[mixed]]


def drop_slice_axis(a, b, spacing):
    """A volume of one slice is a 2D image."""
    if a.ndim < 3 or 1 not in a.shape:
        return a, b, spacing
    axis = a.shape.index(1)
    return a.squeeze(axis), b.squeeze(axis), np.delete(spacing, axis)


def compute_surface_scores(a, b, spacing, convention, ignored=None):
    """`SURFACE_METRICS` of two masks."""
    a, b, spacing = drop_slice_axis(a, b, spacing)
    if not (a.any() and b.any()):
        return [np.inf] * 6 + [0.0]
    (from_a, weights_a), (from_b, weights_b) = (
        list_surface_points(m, spacing, convention, ignored) for m in (a, b)
    )
    sides = [
        (cKDTree(from_b).query(from_a)[0], weights_a),
        (cKDTree(from_a).query(from_b)[0], weights_b),
    ]
    mm, weights = (np.concatenate(both) for both in zip(*sides, strict=True))

    def compute_percentile(q):
        if convention == "medpy":
            return np.percentile(mm, q)
        if convention != "deepmind":
            return max(np.percentile(d, q) for d, _ in sides)
        return max(
            np.sort(d)[np.argmax(np.cumsum(w[d.argsort()]) / w.sum() >= q / 100 - 1e-12)]
            for d, w in sides
        )

    return [
        mm.max(),
        *map(compute_percentile, (95, 50, 0)),
        np.average(mm, weights=weights),
        np.mean([np.average(d, weights=w) for d, w in sides]),
        np.average(mm <= 1.7 * (1 + 1e-6), weights=weights),
    ]


def compute_boundary_iou(a, b, spacing, width):
    a, b, spacing = drop_slice_axis(a, b, spacing)
    inner = (slice(1, -1),) * a.ndim
    first, second = (
        m & (ndimage.distance_transform_edt(np.pad(m, 1), spacing)[inner] <= width * (1 + 1e-6))
        for m in (a, b)
    )
    return (first & second).sum() / (first | second).sum()


def count_overlap(a, b):
    return [(a & b).sum(), (b & ~a).sum(), (a & ~b).sum()]


def label_components(mask, connectivity=26):
    rank = {6: 1, 18: 2, 26: 3}[connectivity]
    return ndimage.label(mask, ndimage.generate_binary_structure(mask.ndim, rank))


def score_lesions_by_iou(reference, prediction, spacing, miss_mm):
    """tp, fp, fn, lesion Dice, PQ and lesion HD95 of two volumes of instance ids."""
    reference_ids, prediction_ids = (set(np.unique(side)) - {0} for side in (reference, prediction))
    matches, used = [], set()
    for lesion in sorted(reference_ids):
        for component in sorted(set(np.unique(prediction[reference == lesion])) - {0} - used):
            a, b = reference == lesion, prediction == component
            if (iou := (a & b).sum() / (a | b).sum()) >= 0.5:
                matches.append((iou, compute_surface_scores(a, b, spacing, "deepmind")[1]))
                used.add(component)
                break
    tp = len(matches)
    fp, fn = len(prediction_ids) - tp, len(reference_ids) - tp
    ious, hd95 = np.reshape(matches, (-1, 2)).T
    distance = (hd95.sum() + (fp + fn) * miss_mm) / (tp + fp + fn) if tp else np.inf
    dice = (2 * ious / (1 + ious)).sum() / (tp + fp + fn)
    return [tp, fp, fn, dice, ious.sum() / (tp + (fp + fn) / 2), distance]


def score_lesions_by_dilation(a, b, spacing, steps, min_volume_mm3):
    """tp, fp, fn, lesion Dice and lesion HD95 by the rules of BraTS 2023."""
    element = ndimage.generate_binary_structure(3, 2)
    dilated, reference_count = label_components(ndimage.binary_dilation(a, element, steps))
    prediction_ids, prediction_count = label_components(b)
    scores, all_matched_ids = [], set()
    for lesion in range(1, reference_count + 1):
        matched_ids = set(np.unique(prediction_ids[dilated == lesion])) - {0}
        all_matched_ids |= matched_ids
        reference, prediction = a & (dilated == lesion), np.isin(prediction_ids, list(matched_ids))
        if reference.sum() * np.prod(spacing) > min_volume_mm3:
            hd95 = compute_surface_scores(reference, prediction, spacing, "deepmind")[1]
            dice = 2 * (reference & prediction).sum() / (reference.sum() + prediction.sum())
            scores.append((bool(matched_ids), dice, hd95 if matched_ids else 374))
    tp, fp = sum(score[0] for score in scores), prediction_count - len(all_matched_ids)
    scored = [score[1:] for score in scores] + [(0, 374)] * fp
    return [tp, fp, len(scores) - tp, *np.mean(scored or [(1, 0)], axis=0)]
