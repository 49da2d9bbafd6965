"""Classifiers that are fitted for many labellings of the same vectors at once.

Each takes the training and test vectors, does all that no label affects, and gives a `Scorer`. That
takes labels as [labellings, training rows] and the classes' sizes as [classes, labellings], and
gives scores as [classes, labellings, test rows]. A labelling costs no more for vectors that are
wider than they are many.
"""

import functools
from collections.abc import Callable

import numpy as np

from lawful_prereg.stats.arrays import Floats, Ints, Undefined
from lawful_prereg.stats.vectors import SHORTEST, class_cells, class_sums, difference, one_hot, unit

Scorer = Callable[[Ints, Floats], Floats]
Classifier = Callable[[Floats, Floats], Scorer]
_TIE = 1e-10
_GRADIENT = 1e-9
_CELLS_AT_ONCE = 1 << 21
_SMALL_CLASS = 24
"""Where no class holds more than one row in so many, its pairs are quicker to look up than sum."""
_MOST_IN_GRAM = 4096


def held_out_labels(vectors: Floats, folds: Ints, labels: Ints, classifier: Classifier) -> Ints:
    """For labels [labellings, rows], what each row is given when its fold is held out.

    A class with no training row is never given. Ties go to the lowest class.
    """
    classes, given = int(labels.max()) + 1, np.empty_like(labels)
    most = max(_CELLS_AT_ONCE // (classes * len(folds)), 1)
    for fold in np.unique(folds):
        test = folds == fold
        scorer = classifier(vectors[~test], vectors[test])
        for start in range(0, len(labels), most):
            part = slice(start, start + most)
            known = labels[part][:, ~test]
            scores = scorer(known, sizes := _by_class(known, classes))
            scores[sizes == 0] = -np.inf
            given[part, test] = (scores >= scores.max(axis=0) - _TIE).argmax(axis=0)
    return given


def nearest_centroid(train: Floats, test: Floats, idf: bool) -> Scorer:
    """The cosine with each class's mean unit vector."""
    if idf:
        counts = (train != 0).sum(axis=0)
        weights = np.log(len(train) / counts[counts > 0])
        train, test = (part[:, counts > 0] * weights for part in (train, test))
    train, test = unit(train), unit(test)
    products = functools.cache(lambda: (train @ train.T, train @ test.T))

    def scores(labels: Ints, sizes: Floats) -> Floats:
        classes, largest = len(sizes), int(sizes.max())
        small = largest * _SMALL_CLASS <= len(train) <= _MOST_IN_GRAM
        if train.shape[1] < len(train) and not small:
            sums = class_sums(labels, classes, train)
            squares, dots = (sums * sums).sum(axis=2), _times(sums, test.T)
        else:
            gram, across = products()
            dots = class_sums(labels, classes, across)
            if small:
                squares = _small_class_squares(labels, classes, largest, gram)
            else:
                own = np.take_along_axis(class_sums(labels, classes, gram), labels[None], axis=0)
                squares = _by_class(labels, classes, own)
        dots /= np.sqrt(np.maximum(squares, SHORTEST))[:, :, None]
        return dots

    return scores


def _small_class_squares(labels: Ints, classes: int, largest: int, gram: Floats) -> Floats:
    """The squared length of each class's sum, from the products of its pairs of rows."""
    order, ordered = np.argsort(labels), np.sort(labels)
    shares = gram.diagonal()[order]
    for gap in range(1, largest):
        fellows = ordered[:, gap:] == ordered[:, :-gap]
        shares[:, gap:] += 2 * fellows * gram.take(order[:, gap:] * len(gram) + order[:, :-gap])
    return _by_class(ordered, classes, shares)


def probe(train: Floats, test: Floats, method: str, penalty: float, scale: bool) -> Scorer:
    """Linear scores with an unpenalised intercept, in the training rows' principal axes."""
    mean = train.mean(axis=0)
    train, test = difference(train, mean), test - mean
    if scale:
        spread = train.std(axis=0)
        train, test = (part / np.where(spread > 0, spread, 1) for part in (train, test))
    left, values, right = np.linalg.svd(train, full_matrices=False)
    train, test = (
        np.column_stack([part, np.ones(len(part))]) for part in (left * values, test @ right.T)
    )
    penalties = np.append(np.full(len(values), penalty), 0.0)

    def scores(labels: Ints, sizes: Floats) -> Floats:
        targets = one_hot(labels, len(sizes))
        if method == "ridge":  # The columns are orthogonal.
            weights = _times(targets, train) / ((train * train).sum(axis=0) + penalties)
        else:  # Two softmax classes share out the one weight vector of binary logistic regression.
            binary = (sizes > 0).sum(axis=0) == 2
            weights = _logistic(train, targets, (1 + binary)[:, None] * penalties)
        return _times(weights, test.T)

    return scores


def _by_class(labels: Ints, classes: int, values: Floats | None = None) -> Floats:
    """[classes, labellings]: the sum of the members' values, or else their number."""
    weights = None if values is None else values.ravel()
    sums = np.bincount(class_cells(labels), weights, classes * len(labels))
    return np.asarray(sums, dtype=np.float64).reshape(classes, -1)


def _times(stack: Floats, matrix: Floats) -> Floats:
    return np.asarray(np.tensordot(stack, matrix, axes=1))


def _dot(left: Floats, right: Floats) -> Floats:
    """One number for each labelling, shaped to broadcast."""
    return np.asarray(np.einsum("cdi,cdi->d", left, right)[:, None])


def _logistic(design: Floats, targets: Floats, penalties: Floats) -> Floats:
    """Softmax regression by Newton's method, halving each step until the loss falls."""
    absent = np.where(targets.any(axis=2, keepdims=True), 0.0, -1e3)
    lengths = np.sqrt((design * design).sum(axis=0) + penalties)

    def judged(weights: Floats) -> tuple[Floats, Floats]:
        logits = _times(weights, design.T) + absent
        logits -= logits.max(axis=0)
        logits -= np.log(np.exp(logits).sum(axis=0))
        return _dot(weights * penalties, weights) / 2 - _dot(targets, logits), np.exp(logits)

    weights = np.zeros((*targets.shape[:2], design.shape[1]))
    loss, chances = judged(weights)
    for _ in range(200):
        gradient = _times(chances - targets, design) + penalties * weights
        unfinished = np.abs(gradient / lengths).max(axis=(0, 2))[:, None] > _GRADIENT
        if not unfinished.any():
            return weights
        move = _newton_step(design, chances, penalties, gradient * unfinished)
        for _ in range(50):
            lower, chances = judged(weights - move)
            if not (worse := lower > loss * (1 + 1e-12) + 1e-12).any():
                break
            move = np.where(worse, move / 2, move)
        weights, loss = weights - move, lower
    raise Undefined("the logistic probe does not converge; raise its penalty")


def _newton_step(design: Floats, chances: Floats, penalties: Floats, gradient: Floats) -> Floats:
    """Solve Hessian × step = gradient roughly, by preconditioned conjugate gradients."""
    curvature = (chances * (1 - chances)).sum(axis=0).mean(axis=1, keepdims=True)
    diagonal = curvature * (design * design).sum(axis=0) + penalties + SHORTEST
    step, residual, search = np.zeros_like(gradient), gradient.copy(), gradient / diagonal
    size = first = _dot(residual, search)
    for _ in range(50):
        if not (active := size > 1e-3 * first).any():
            break
        change = chances * _times(search, design.T)
        bent = _times(change - chances * change.sum(axis=0), design) + penalties * search
        length = active * size / np.maximum(_dot(search, bent), 1e-300)
        step += length * search
        residual -= length * bent
        scaled, before = residual / diagonal, np.maximum(size, 1e-300)
        size = _dot(residual, scaled)
        search = scaled + active * size / before * search
    return step
