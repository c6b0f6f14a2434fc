import numpy as np
import pytest
import torch
from ignite.engine import Engine
from sklearn import metrics as sk

from demur.engines import grading_metrics, screening_metrics
from demur.targets import UNKNOWN, Target


def measured(metrics, outputs, truth):
    """As an evaluator gives them, after batches of unequal size."""
    engine = Engine(lambda _, batch: batch)
    for name, metric in metrics.items():
        metric.attach(engine, name)

    def batch(rows):
        parts = {"pred": outputs, "label": truth}
        return {name: {key: torch.tensor(values[rows]) for key, values in part.items()} for name, part in parts.items()}

    return engine.run([batch(slice(1)), batch(slice(1, None))]).metrics


def draw(targets, classes):
    """Logits, their probabilities, and labels of which the last target lacks a third."""
    rng = np.random.default_rng(0)
    labels = rng.integers(classes, size=(60, targets))
    logits = rng.normal(np.eye(classes)[labels])
    labels[:20, -1] = UNKNOWN
    return logits, torch.tensor(logits).softmax(-1).numpy(), labels


def mean_over_targets(measure, labels, predicted):
    pairs = zip(labels.T, predicted.swapaxes(0, 1), strict=True)
    return np.mean([measure(true[true != UNKNOWN], own[true != UNKNOWN]) for true, own in pairs])


@pytest.mark.parametrize("kind", ["logits", "nig"])
def test_qwk_and_accuracy_are_the_means_of_scikit_learns_over_two_graded_targets(kind):
    logits, _, labels = draw(2, 5)
    grades = logits.argmax(-1)
    gamma = grades + np.select([grades == 0, grades == 4], [-2, 3], -0.4)
    outputs = {"logits": logits} if kind == "logits" else {"nig": np.stack([gamma, *np.ones((3, 60, 2))], -1)}
    expected = {
        "qwk": mean_over_targets(lambda *pair: sk.cohen_kappa_score(*pair, weights="quadratic"), labels, grades),
        "accuracy": mean_over_targets(sk.accuracy_score, labels, grades),
    }
    assert measured(grading_metrics(5), outputs, {"label": labels}) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("classes", "ill_from", "area"),
    [
        (2, 1, lambda true, p: sk.roc_auc_score(true, p[:, 1])),
        (5, 2, lambda true, p: sk.roc_auc_score(true >= 2, p[:, 2:].sum(1))),
        (3, None, lambda true, p: sk.roc_auc_score(true, p, multi_class="ovr")),
    ],
    ids=["binary", "graded", "unordered"],
)
def test_auroc_is_the_mean_of_scikit_learns_over_the_targets(classes, ill_from, area):
    logits, probabilities, labels = draw(2, classes)
    metrics = screening_metrics([Target(name, classes, ill_from) for name in "ab"])
    expected = {"auroc": mean_over_targets(area, labels, probabilities)}
    assert measured(metrics, {"logits": logits}, {"label": labels}) == pytest.approx(expected)


def test_members_are_averaged_and_a_target_with_one_class_does_not_count():
    logits, probabilities, labels = draw(2, 2)
    labels[:, 1] = 0
    outputs = {"logits": np.stack([logits, logits], 1)}  # both targets have the two columns as their members
    expected = {"auroc": sk.roc_auc_score(labels[:, 0], probabilities[..., 1].mean(1))}
    assert measured(screening_metrics([Target("a"), Target("b")]), outputs, {"label": labels}) == pytest.approx(
        expected
    )


def test_with_boxes_the_key_metric_is_the_mean_of_auroc_and_ap():
    outputs = {
        "logits": np.array([[[0, 1.0]], [[0, -1.0]]]),
        "candidates": np.array([[[[0, 0, 9, 9, 0.6]]], [[[0, 0, 9, 9, 0.9]]]]),  # the false box is the surer
    }
    truth = {
        "label": np.array([[1], [0]]),
        "boxes": np.array([[[0, 0, 9, 9, 0.0]], [[0, 0, 1, 1, -1]]]),
        "located": np.full((2, 1), True),
    }
    metrics = screening_metrics([Target("fracture", boxes="own")])
    assert next(iter(metrics)) == "auroc_and_ap"
    assert measured(metrics, outputs, truth) == {"auroc_and_ap": 0.75, "auroc": 1, "ap": 0.5}


def test_a_network_that_only_tells_the_site_scores_no_better_than_chance():
    sites = np.repeat([0, 1], 10)
    labels = np.array([1] + [0] * 9 + [1] * 9 + [0])[:, None]
    outputs = {"logits": np.stack([0.0 * sites, sites], -1)[:, None]}
    assert measured(screening_metrics([Target("a")]), outputs, {"label": labels, "site": sites}) == {"auroc": 0.5}


def test_grades_are_scored_from_a_network_that_samples():
    logits, _, labels = draw(1, 5)
    outputs = {"logits": np.stack([logits, logits], 2)}
    accuracy = mean_over_targets(sk.accuracy_score, labels, logits.argmax(-1))
    assert measured(grading_metrics(5), outputs, {"label": labels})["accuracy"] == pytest.approx(accuracy)
