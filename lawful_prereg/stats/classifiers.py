"""Classifiers that are fitted for many labellings of the same vectors at once.

Each takes the training and test vectors and `targets`, one-hot as [classes, labellings, training
rows], and gives scores as [classes, labellings, test rows]. The vectors enter through a Gram matrix
or its factor, so a further labelling costs the same whatever their width.
"""

from collections.abc import Callable

import numpy as np

from lawful_prereg.stats.arrays import Floats, Ints, Undefined
from lawful_prereg.stats.vectors import SHORTEST, difference, unit

Scorer = Callable[[Floats, Floats, Floats], Floats]
_TIE = 1e-10
_GRADIENT = 1e-9
_CELLS_AT_ONCE = 1 << 21


def held_out_labels(vectors: Floats, folds: Ints, labels: Ints, scorer: Scorer) -> Ints:
    """For labels [labellings, rows], what each row is given when its fold is held out.

    A class with no training row is never given. Ties go to the lowest class.
    """
    classes, given = np.arange(labels.max() + 1), np.empty_like(labels)
    most = max(_CELLS_AT_ONCE // (len(classes) * len(folds)), 1)
    for fold in np.unique(folds):
        test = folds == fold
        for start in range(0, len(labels), most):
            part = slice(start, start + most)
            targets = labels[part][:, ~test] == classes[:, None, None]
            scores = scorer(vectors[~test], vectors[test], targets.astype(np.float64))
            scores = np.where(targets.any(axis=2, keepdims=True), scores, -np.inf)
            given[part, test] = (scores >= scores.max(axis=0) - _TIE).argmax(axis=0)
    return given


def centroid_scores(train: Floats, test: Floats, targets: Floats, idf: bool) -> Floats:
    """The cosine with each class's mean unit vector."""
    if idf:
        counts = (train != 0).sum(axis=0)
        weights = np.log(len(train) / np.maximum(counts, 1)) * (counts > 0)
        train, test = train * weights, test * weights
    train, test = unit(train), unit(test)
    squares = (_times(targets, train @ train.T) * targets).sum(axis=2, keepdims=True)
    return np.asarray(_times(targets, train @ test.T) / np.sqrt(np.maximum(squares, SHORTEST)))


def probe_scores(
    train: Floats, test: Floats, targets: Floats, method: str, penalty: float, scale: bool
) -> Floats:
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
    if method == "ridge":  # The columns are orthogonal.
        weights = _times(targets, train) / ((train * train).sum(axis=0) + penalties)
    else:  # Two softmax classes share out the one weight vector of binary logistic regression.
        binary = targets.any(axis=2).sum(axis=0) == 2
        weights = _logistic(train, targets, (1 + binary)[:, None] * penalties)
    return _times(weights, test.T)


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
