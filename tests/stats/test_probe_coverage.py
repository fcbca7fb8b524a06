"""A probe's intervals, on simulated texts. The truth is how the folds' probes do on new ones.

One test fits the shipped classifier. In the others a mean difference stands in, which is quicker.
"""

import numpy as np
import pytest
from scipy import special

from steerlens.data.relations import Relations
from steerlens.fitting.probing.metrics import FOLDS, FOLDS_THAT_SELECT, ClassMetrics, NumberMetrics
from steerlens.fitting.probing.validation import Recipe
from steerlens.stats.folds import make_folds

TRIALS, MANY = 300, 2000  # many, where a trial is cheap


def check_covers(intervals, truths, label, most=0.99):
    _, low, high = np.asarray(intervals, float).T
    coverage = np.mean((low <= truths) & (truths <= high))
    print(f"\n{label}: {coverage:.1%}", end="")
    assert 0.92 <= coverage <= most, label


def unrelated(classes):
    return Relations(classes, np.arange(len(classes)), ())


@pytest.mark.parametrize(("count", "width", "signal"), [(100, 64, 0), (100, 16, 0.7), (1200, 4, 1)])
def test_auroc_and_recall(count, width, signal):
    rng, classes = np.random.default_rng(0), np.arange(count) % 2
    metrics, folds = ClassMetrics(unrelated(classes), classes), make_folds(unrelated(classes), rng)
    found, gaps = [], []
    for _ in range(TRIALS):
        features, scores = rng.normal(size=(count, width)), np.zeros((count, 2))
        features[:, 0] += signal * (2 * classes - 1)
        for train, test in folds:
            direction = (2 * classes[train] - 1) @ features[train]
            direction /= np.linalg.norm(direction)
            scores[test, 1] = features[test] @ direction
            gaps.append(2 * signal * direction[0])
        found.append(metrics.intervals(scores))
    gaps = np.reshape(gaps, (TRIALS, -1))
    auroc, recall = special.ndtr(gaps / 2**0.5), special.ndtr(gaps - special.ndtri(0.99))
    check_covers([each["auroc"] for each in found], auroc.mean(1), "auroc")
    check_covers([each["recall_at_1pct"] for each in found], recall.mean(1), "recall", most=1)


@pytest.mark.parametrize("signal", [0, 1.5])
def test_unequal_classes_and_their_confusion(signal):
    rng, classes = np.random.default_rng(0), np.repeat([0, 1, 2, 3], [20, 30, 50, 100])
    metrics, folds = ClassMetrics(unrelated(classes), classes), make_folds(unrelated(classes), rng)
    means, members = signal * np.eye(4, 16), classes == np.arange(4)[:, None]
    new = means[:, None] + rng.normal(size=(4, 1000, 16))
    found, cells, truths = [], [], []
    for _ in range(TRIALS):
        features, scores = means[classes] + rng.normal(size=(200, 16)), np.zeros((200, 4))
        taken_for = []
        for train, test in folds:
            centres = members[:, train] @ features[train] / members[:, train].sum(1, keepdims=True)
            offsets = np.square(centres).sum(1) / 2
            scores[test] = features[test] @ centres.T - offsets
            taken_for.append((new @ centres.T - offsets).argmax(-1))
        truths.append((np.hstack(taken_for)[..., None] == np.arange(4)).mean(1))
        found.append(metrics.intervals(scores))
        cells.append(metrics.confusion(scores.argmax(1)).reshape(3, -1).T)
    accuracy = np.trace(truths, axis1=1, axis2=2) / 4
    check_covers([each["accuracy"] for each in found], accuracy, "accuracy")
    check_covers(np.concatenate(cells), np.ravel(truths), "confusion")
    if not signal:
        check_covers([each["auroc"] for each in found], 0.5, "auroc")
        check_covers([each["recall_at_1pct"] for each in found], 0.01, "recall", most=1)


@pytest.mark.parametrize(
    ("width", "signal", "penalty"), [(32, 0, 1e5), (32, 0, 100), (32, 1, 30), (4, 3, 1)]
)
def test_r2(width, signal, penalty):
    rng, related = np.random.default_rng(0), unrelated(np.zeros(100, int))
    folds, slopes, found, errors = make_folds(related, rng), signal * np.eye(width)[0], [], []
    for _ in range(MANY):
        features, scores = rng.normal(size=(100, width)), np.zeros((100, 1))
        targets = features @ slopes + rng.normal(size=100)
        for train, test in folds:
            x, mean = features[train], targets[train].mean()
            fitted = np.linalg.solve(x.T @ x + penalty * np.eye(width), (targets[train] - mean) @ x)
            scores[test, 0] = features[test] @ fitted + mean
            errors.append(1 + mean**2 + np.square(fitted - slopes).sum())
        found.append(NumberMetrics(related, targets).headline(scores))
    truths = 1 - np.reshape(errors, (MANY, -1)).mean(1) / (1 + signal**2)
    check_covers(found, truths, "r2", most=0.99 if signal else 1)


def test_a_lucky_coordinate_seldom_seems_to_beat_chance():
    rng, classes = np.random.default_rng(0), np.arange(100) % 2
    metrics = ClassMetrics(unrelated(classes), classes, FOLDS_THAT_SELECT)
    folds, found = make_folds(unrelated(classes), rng), []
    for _ in range(2 * TRIALS):
        features, scores = rng.normal(size=(100, 200)), np.zeros((100, 2))
        for train, test in folds:
            differences = (2 * classes[train] - 1) @ features[train]
            best = np.abs(differences).argmax()
            scores[test, 1] = features[test, best] * np.sign(differences[best])
        found.append(metrics.intervals(scores))
    for name in ("accuracy", "auroc"):
        check_covers([each[name] for each in found], 0.5, name)
        assert np.mean([each[name].low > 0.5 for each in found]) < 0.04


@pytest.mark.parametrize(("width", "signal", "k"), [(32, 0, None), (32, 0.8, None), (64, 0, 1)])
def test_the_shipped_classifier(width, signal, k):
    rng, classes = np.random.default_rng(0), np.arange(80) % 2
    metrics = ClassMetrics(unrelated(classes), classes, FOLDS_THAT_SELECT if k else FOLDS)
    folds, recipe = make_folds(unrelated(classes), rng), Recipe(2, (1.0,), (k,))
    means, found, rates = signal * np.outer([-1, 1], np.eye(width)[0]), [], []
    for _ in range(200):
        features, scores = means[classes] + rng.normal(size=(80, width)), np.zeros((80, 2))
        for train, test in folds:
            (linear,) = recipe.fit(features[train], classes[train], [])
            scores[test] = linear.scores(features[test])
            margins = linear.scores(means)[:, 1] * [-1, 1]
            rates.append(special.ndtr(margins / np.linalg.norm(linear.unscaled_weights[1])).mean())
        found.append(metrics.headline(scores))
    check_covers(found, np.reshape(rates, (200, -1)).mean(1), "accuracy", most=0.995)
