import numpy as np
import pandas as pd
import pytest
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from fastseg import FastsegError, boxes
from fastseg.measurements.boxes import BoundingBoxes
from fastseg.metrics.boxes import compute_box_giou, compute_box_iou
from fastseg.metrics.tallies import Tally


def make_random_boxes(rng, count, ndim=2):
    low = rng.integers(0, 12, (count, ndim))
    return np.hstack([low, low + rng.integers(3, 12, (count, ndim))])


def rasterize_box(box):
    mask = np.zeros((24,) * (len(box) // 2), bool)
    mask[tuple(map(slice, *np.reshape(box, (2, -1))))] = True
    return mask


@pytest.mark.parametrize("ndim", [2, 3])
def test_overlap_equals_counting_voxels(ndim):
    rng = np.random.default_rng(ndim)
    a, b = make_random_boxes(rng, 7, ndim), make_random_boxes(rng, 19, ndim)
    iou, giou = boxes.iou(a, b), boxes.giou(a, b)
    for i, j in np.ndindex(7, 19):
        union = rasterize_box(a[i]) | rasterize_box(b[j])
        hull = np.prod(np.ptp(np.argwhere(union), axis=0) + 1)
        assert iou[i, j] == (rasterize_box(a[i]) & rasterize_box(b[j])).sum() / union.sum()
        assert giou[i, j] == pytest.approx(iou[i, j] - 1 + union.sum() / hull)


def test_single_degenerate_and_empty_boxes_have_defined_overlap():
    assert boxes.iou([0, 0, 2, 2], [1, 1, 3, 3]) == 1 / 7
    assert boxes.iou([0, 0, 2, 2], [[0, 0, 2, 2], [5, 5, 5, 5]]).tolist() == [1, 0]
    assert boxes.giou([1, 1, 1, 1], [1, 1, 1, 1]) == 0
    assert boxes.iou([], [[0, 0, 1, 1]]).shape == (0, 1)


@pytest.mark.parametrize(
    "invalid_boxes",
    [[3, 3, 1, 1], [0, 0, 1], [0, 0, 1, np.nan], [[0, 0, 1, 1], [1]], [0, 0, 0, 1, 1, 1]],
)
def test_invalid_boxes_raise(invalid_boxes):
    with pytest.raises(FastsegError, match="box"):
        boxes.iou(invalid_boxes, [0, 0, 1, 1])


def test_label_box_metrics_match_formulas():
    corners = np.array([[[0, 0, 0, 2, 2, 2]] * 2, [[1, 1, 1, 3, 3, 3], [0] * 6]])
    tally = Tally(*np.zeros((3, 2)), 0, results={BoundingBoxes(): corners})
    assert compute_box_iou(tally).tolist() == [1 / 15, 0]
    assert compute_box_giou(tally) == pytest.approx([1 / 15 - 12 / 27, -1])


def compute_coco_precision(kind, references, predictions, limit=100):
    """pycocotools' AP for each IoU and class, from (case, class, fields) annotations."""
    sets = []
    for objects in references, predictions:
        coco = COCO()
        coco.dataset = {
            "images": [{"id": case, "height": 24, "width": 24} for case in range(6)],
            "categories": [{"id": category} for category in range(3)],
            "annotations": [
                {"id": n, "image_id": case, "category_id": category, "area": 1, "iscrowd": 0}
                | fields
                for n, (case, category, fields) in enumerate(objects, 1)
            ],
        }
        coco.createIndex()
        sets.append(coco)
    evaluation = COCOeval(*sets, kind)
    evaluation.params.maxDets = [limit]
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation.eval["precision"][:, :, :, 0, 0].mean(axis=1)


@pytest.mark.parametrize("limit", [3, 1000])
@pytest.mark.parametrize("seed", range(5))
def test_box_precision_matches_pycocotools(seed, limit):
    rng = np.random.default_rng(seed)
    counts = [0, 3, 8, 1, 150, 20]
    references = [make_random_boxes(rng, count) for count in counts]
    predictions = [
        np.vstack([b + rng.integers(0, 2, b.shape), make_random_boxes(rng, 4)]) for b in references
    ]
    predictions[3] = predictions[3][:0]
    scores = [rng.integers(0, 10, len(b)) / 10 for b in predictions]  # with ties
    reference_classes, prediction_classes = (
        [rng.integers(0, 3, len(b)) for b in side] for side in (references, predictions)
    )

    def make_annotations(side, categories):
        return [
            (
                case,
                categories[case][n],
                {
                    "bbox": [*box[:2], *(box[2:] - box[:2])],
                    "score": scores[case][n] if side is predictions else 1,
                },
            )
            for case in range(6)
            for n, box in enumerate(side[case].astype(float))
        ]

    expected = compute_coco_precision(
        "bbox",
        make_annotations(references, reference_classes),
        make_annotations(predictions, prediction_classes),
        limit,
    )
    options = {
        "reference_classes": reference_classes,
        "prediction_classes": prediction_classes,
        "max_detections": limit,
    }
    actual = boxes.average_precision(references, predictions, scores, iou=boxes.COCO, **options)
    assert 0 < actual == pytest.approx(expected.mean())
    class_precisions = boxes.average_precision(
        references, predictions, scores, average=None, **options
    )
    assert class_precisions == pytest.approx(dict(enumerate(expected[0])))


@pytest.mark.parametrize("seed", range(3))
def test_mask_precision_matches_pycocotools(seed, tmp_path):
    rng = np.random.default_rng(seed)
    references, predictions = np.zeros((2, 6, 24, 24), np.uint32)
    for case in range(1, 6):
        for instance, box in enumerate(make_random_boxes(rng, 7), 1):
            references[case][rasterize_box(box)] = instance
            predictions[case - (instance == 1)][rasterize_box(box + rng.integers(0, 2, 4))] = (
                2**31 + instance
            )
    scores = [{2**31 + n: rng.random() for n in range(1, 8)} for _ in range(6)]
    categories = {n: n % 2**31 % 3 for n in [*range(1, 8), *scores[0]]}

    def make_annotations(side):
        return [
            (
                case,
                categories[n],
                {
                    "segmentation": coco_masks.encode(np.asfortranarray(ids == n, np.uint8)),
                    "score": scores[case].get(n),
                },
            )
            for case, ids in enumerate(side)
            for n in np.unique(ids[ids > 0]).tolist()
        ]

    expected = compute_coco_precision(
        "segm", make_annotations(references), make_annotations(predictions)
    )
    np.save(tmp_path / "first.npy", predictions[0])
    options = dict.fromkeys(["reference_classes", "prediction_classes"], [categories] * 6)
    sources = [tmp_path / "first.npy", *predictions[1:]]
    actual = boxes.mask_average_precision(references, sources, scores, iou=boxes.COCO, **options)
    assert 0 < actual == pytest.approx(expected.mean())


def test_single_3d_case_matches_manual_precision():
    references = [[0, 0, 0, 2, 2, 2], [5, 5, 5, 7, 7, 7]]
    predictions = [[9, 9, 9, 10, 10, 10], [0, 0, 0, 2, 2, 1]]
    assert boxes.average_precision(references, predictions, [0.9, 0.5]) == pytest.approx(
        0.5 * 51 / 101
    )
    assert boxes.average_precision(references, predictions, [0.9, 0.5], iou=0.51) == 0
    assert boxes.average_precision(references, [], []) == 0
    assert np.isnan(boxes.average_precision([], predictions, [0.9, 0.5]))


def test_missing_prediction_counts_references_as_missed():
    ids = np.arange(4).reshape(2, 2)
    scores = dict.fromkeys([1, 2, 3], 1.0)
    assert boxes.mask_average_precision(ids, ids, scores) == 1
    assert boxes.mask_average_precision([ids, ids], [ids, None], [scores, {}]) == 51 / 101
    with pytest.raises(FastsegError, match="instance 3 has no confidence"):
        boxes.mask_average_precision(ids, ids, {1: 0.5, 2: 0.5})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"confidences": [np.nan]}, "finite"),
        ({"confidences": [1, 2]}, "each of the 1 boxes"),
        ({"confidences": [[1], [1]]}, "each case"),
        ({"iou": 50}, "IoU"),
        ({"reference_classes": ["a"]}, "one side"),
        ({"reference_classes": ["1"], "prediction_classes": [1]}, "text on one side"),
        ({"reference_classes": [np.nan], "prediction_classes": [np.nan]}, "NaN"),
        ({"confidences": None}, "must be a sequence"),
        ({"confidences": {"a": [1]}}, "must be a sequence"),
        ({"confidences": [[1]], "reference_classes": {0: 1}}, "list of one per case"),
        ({"max_detections": np.nan}, "max_detections must"),
    ],
)
def test_invalid_detections_raise_descriptive_errors(options, message):
    with pytest.raises(FastsegError, match=message):
        boxes.average_precision([[0, 0, 1, 1]], [[0, 0, 1, 1]], **{"confidences": [1]} | options)


def test_list_of_cases_is_not_stacked_into_one_volume():
    ids, scores = np.array([[1, 1, 0, 2]]), {1: 0.9, 2: 0.4}
    with pytest.raises(FastsegError, match="one mapping per case"):
        boxes.mask_average_precision([ids, 0 * ids], [ids, ids], scores)
    assert boxes.mask_average_precision(ids.tolist(), ids.tolist(), scores) == 1


def test_float32_threshold_matches_an_equal_iou():
    assert boxes.average_precision([[0, 0, 1, 10]], [[0, 0, 1, 6]], [1], iou=np.float32(0.6)) == 1


def test_classes_of_mixed_types_keep_their_values():
    box = [0, 0, 1, 1]
    classes = {"reference_classes": [1, "a"], "prediction_classes": [1]}
    results = boxes.average_precision([box, box], [box], [1], average=None, **classes)
    assert results == {1: 1, "a": 0}


def test_confidences_may_be_a_series_or_require_gradients():
    torch = pytest.importorskip("torch")
    reference, predictions = [[0, 0, 1, 1]], [[0, 0, 1, 1], [5, 5, 6, 6]]
    scores = list(torch.tensor([0.25, 0.5], requires_grad=True))
    for confidences in scores, pd.Series([0.25, 0.5], index=[7, 8]):
        assert boxes.average_precision(reference, predictions, confidences) == 0.5
    masks = np.array([[1, 0]]), np.array([[1, 2]])
    assert boxes.mask_average_precision(*masks, dict(enumerate(scores, 1))) == 0.5
