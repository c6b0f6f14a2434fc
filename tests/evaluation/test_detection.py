import numpy as np
import pandas as pd
import pytest
from monai.data import box_utils
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from demur.evaluation.detection import Matches
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.metrics import views_together
from demur.imaging.geometry import overlaps
from demur.inference.answers import LEAST_SCORE, suppress
from demur.results.table import tidy
from demur.targets import Target
from demur.uncertainty import Promises


def random_boxes(rng, count):
    corners = rng.uniform(0, 40, (count, 2))
    return np.hstack([corners, corners + rng.uniform(10, 30, (count, 2))])


def scenes(seed):
    """Half the images are normal; true boxes overlap each other, and are found twice, once or not at all."""
    rng = np.random.default_rng(seed)
    true = [random_boxes(rng, rng.choice([0, 0, 0, 1, 2, 4])) for _ in range(40)]
    guesses = [np.vstack([t.repeat(rng.integers(0, 3, len(t)), 0), random_boxes(rng, rng.integers(3))]) for t in true]
    return [np.hstack([g + rng.uniform(-4, 4, g.shape), rng.random((len(g), 1))]) for g in guesses], true


@pytest.mark.parametrize("seed", range(4))
def test_average_precision_is_pycocotools(seed):
    predicted, true = scenes(seed)

    def entries(images):
        return [
            {"image_id": image, "category_id": 1, "bbox": [*box[:2], *(box[2:4] - box[:2])], "score": box[-1]}
            for image, boxes in enumerate(images)
            for box in boxes
        ]

    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(len(true))],
        "categories": [{"id": 1}],
        "annotations": [entry | {"id": n + 1, "iscrowd": 0, "area": 1} for n, entry in enumerate(entries(true))],
    }
    truth.createIndex()
    theirs = COCOeval(truth, truth.loadRes(entries(predicted)), "bbox")
    theirs.evaluate()
    theirs.accumulate()
    expected = theirs.eval["precision"][0, :, 0, 0, -1].mean()
    assert 0.1 < expected < 0.9
    assert Matches.of(predicted, true).average_precision(np.ones(len(true))) == pytest.approx(expected)


def test_a_weight_counts_an_image_that_many_times():
    (predicted, true), weights = scenes(0), np.random.default_rng(0).integers(0, 3, 40)
    repeated = [[images[index] for index in np.arange(40).repeat(weights)] for images in (predicted, true)]
    expected = Matches.of(*repeated, 0.3).metrics(np.ones(weights.sum()))
    assert Matches.of(predicted, true, 0.3).metrics(weights) == pytest.approx(expected, abs=0.02)


def test_a_false_box_on_a_normal_image_counts_in_ap_and_froc_but_not_among_the_ill_alone():
    box, none = [0, 0, 10, 10], np.empty((0, 4))
    predicted = [np.array([[*box, 0.9]]), np.array([[0, 0, 10, 8, 0.5]]), np.array([[*box, 0.1]]), np.empty((0, 5))]
    matches = Matches.of(predicted, [none, np.array([box]), np.array([box]), none], shown=0.3)
    assert matches.froc(np.ones(4), np.array([0.125, 0.25])).tolist() == [0, 1]
    expected = {"ap": 2 / 3, "ap_ill_only": 1, "box_iou": 0.4, "box_precision": 0.5, "box_recall": 0.5, "box_auroc": 0}
    assert matches.metrics(np.ones(4)) == pytest.approx(expected | {"froc": 0.8})


def test_with_no_true_box_ap_is_undefined_and_with_no_prediction_it_is_zero():
    assert np.isnan(Matches.of([np.ones((1, 5))], [np.empty((0, 4))]).average_precision(np.ones(1)))
    assert Matches.of([np.empty((0, 5))], [np.array([[0, 0, 1, 1]])]).metrics(np.ones(1))["ap"] == 0


def test_overlaps_and_suppression_are_monais():
    rng = np.random.default_rng(0)
    boxes, scores = random_boxes(rng, 30), rng.uniform(LEAST_SCORE, 1, 30)
    np.testing.assert_allclose(overlaps(boxes, boxes[:7]), box_utils.box_iou(boxes, boxes[:7]), atol=1e-5)
    kept = box_utils.non_max_suppression(boxes, scores, 0.3)
    np.testing.assert_array_equal(suppress(np.column_stack([boxes, scores]))[:, :4], boxes[kept])


def test_suppression_drops_a_box_with_a_low_score_though_nothing_overlaps_it():
    boxes = np.array([[0, 0, 9, 9, 0.049], [20, 0, 29, 9, 0.05], [40, 0, 49, 9, 0.9]])
    assert suppress(boxes)[:, 4].tolist() == [0.9, 0.05]
    assert suppress(boxes[:1]).shape == (0, 5)


def test_a_study_is_scored_by_the_mean_of_its_gradable_views():
    def together(table):
        return views_together(LabelledRows.of(table, Target("abnormal"), Promises()))

    rows = [("a", 0.1, 1), ("a", 0.3, 1), ("b", 0.9, 1), ("b", 0.3, 1), ("c", 0.2, 1), ("c", 0.9, 0)]
    table = pd.DataFrame(rows, columns=["study", "p1", "gradable"]).assign(target="abnormal", image=list("abcdef"))
    table = tidy(table.assign(p0=1 - table.p1, label=0))
    np.testing.assert_allclose(together(table).p_ill, [0.2, 0.6, 0.2])
    assert together(table.iloc[::2]) is None
    assert together(table.assign(study="1", patient=table.study)).prediction.tolist() == [0, 1, 0]
