"""Steps that transform, project, pair and classify vectors."""

import functools
import importlib.util
from dataclasses import replace

import numpy as np
import polars as pl

from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.group_steps import require
from lawful_prereg.endpoints.matching import among, partners
from lawful_prereg.endpoints.sheet import (
    DRAW,
    OTHER,
    VALUE,
    Sheet,
    codes,
    first_rows,
    group_ids,
    is_constant,
)
from lawful_prereg.errors import InvalidInput, show
from lawful_prereg.spec import array_steps, steps
from lawful_prereg.spec.base import MAX_ROWS
from lawful_prereg.stats import classifiers
from lawful_prereg.stats.arrays import Floats, Ints, snapped
from lawful_prereg.stats.vectors import (
    difference,
    mean_vectors,
    members,
    pairwise,
    principal_components,
    unit,
)

AXIS = "axis"
_TRUSTED_NEIGHBOURS = 5


def normalize(sheet: Sheet, step: array_steps.Normalize, context: Context) -> Sheet:
    return sheet.with_vectors(unit(sheet.vectors()))


def center(sheet: Sheet, step: array_steps.Center, context: Context) -> Sheet:
    vectors, ids = sheet.vectors(), context.groups(sheet, step.by)[1]
    return sheet.with_vectors(difference(vectors, mean_vectors(vectors, ids)[ids]))


def project(sheet: Sheet, fit: Sheet, step: steps.Project, context: Context) -> Sheet:
    """`fit` holds the rows of the step's own pipeline."""
    matched = [DRAW, *step.on] if DRAW in fit.planned else step.on
    vectors, fitting, on = sheet.vectors(), fit.vectors(), fit.keys(matched)
    if vectors.shape[1] != fitting.shape[1]:
        raise InvalidInput(
            f"the vectors have {vectors.shape[1]} coordinates here and {fitting.shape[1]} in "
            f"{step.from_}; make them in the same way, from one cohort's vocabulary"
        )
    both = "prompt" in sheet.planned & fit.planned
    if both and (shared := {*sheet.frame["prompt"]} & {*fit.frame["prompt"]}):
        raise InvalidInput(
            f"the prompt {show(min(shared))} would be scored on a direction that it helped to "
            "fit; fit on other prompts"
        )
    ids = group_ids(fit.frame, on)
    for repeat in context.tables[step.from_].design.repeats:
        pooled = repeat in fit.planned and not repeat.startswith("prompt.")
        if pooled and not is_constant(fit.frame[repeat], ids):
            raise InvalidInput(f"one direction would be fitted across {repeat}; add that to `on`")
    (column,), means = fit.keys([step.column]), []
    for side in (step.high, step.low):
        rows = among(fit.frame[column], steps.listed(side), bool(context.simulation)).to_numpy()
        present = np.bincount(ids[rows], minlength=ids.max() + 1) > 0
        require(fit, on, ids, present, f"has no {column} = {side!r}")
        means.append(mean_vectors(fitting[rows], ids[rows]))
    each = replace(fit, frame=fit.frame[first_rows(ids)])
    partner = partners(sheet, each, matched, step.from_)
    middle, direction = (means[0] + means[1]) / 2, unit(difference(*means))
    terms = (vectors - middle[partner]) * direction[partner]
    return sheet.with_data(snapped(terms.sum(axis=1), np.abs(terms).sum(axis=1)))


def pairs(sheet: Sheet, step: array_steps.Pairwise, context: Context) -> Sheet:
    (store, pointers), (key,) = sheet.stored(), sheet.keys([step.column])
    columns, ids = context.groups(sheet, step.by)
    sheet.require_one_each([*columns, key], "vector of")
    sizes, order = np.bincount(ids), codes(sheet.complete(key))
    require(sheet, columns, ids, sizes > 1, "has one vector, and so no pair")
    if (count := int((sizes * (sizes - 1)).sum())) > MAX_ROWS:
        raise InvalidInput(f"it would give {count:,} pairs; the limit is {MAX_ROWS:,}")
    found = []
    for rows in members(ids):
        rows = rows[order[rows].argsort()]
        one, other = np.nonzero(
            (np.not_equal if step.ordered else np.less).outer(*[order[rows]] * 2)
        )
        values = pairwise(step.step, store[pointers[rows]])
        found.append((rows[one], rows[other], values[one, other]))
    left, right, values = map(np.concatenate, zip(*found, strict=True))
    return paired(sheet, key, left, right).with_data(values)


def paired(sheet: Sheet, key: str, left: Ints, right: Ints) -> Sheet:
    """The left rows, with the key and labels of the right ones as `other` and `other.x`."""
    own = [c for c in sheet.frame.columns if c == key or c.startswith(f"{key}.")]
    names = {c: OTHER + c.removeprefix(key) for c in own if c in sheet.planned}
    others = sheet.frame.select(list(names)).rename(names)[right]
    frame = sheet.frame[left].with_columns(others)
    return replace(sheet, frame=frame, planned=sheet.planned | {*names.values()})


def classify(
    sheet: Sheet, step: array_steps.NearestCentroid | array_steps.Probe, context: Context
) -> Sheet:
    (store, pointers), (columns, ids) = sheet.stored(), context.groups(sheet, step.by)
    column, held = (sheet.keys([name])[0] for name in (step.column, step.hold_out))
    if column == held:
        raise InvalidInput(f"with each level of {column} held out, none could be predicted")
    context.compare(sheet, column)
    labels, folds = codes(sheet.complete(column)), codes(sheet.complete(held))
    if step.folds and step.folds > folds.max() + 1:
        raise InvalidInput(f"folds: {held} has only {folds.max() + 1} levels")
    folds = folds % step.folds if step.folds else folds
    for name, found in ((column, labels), (f"fold of {held}", folds)):
        varies = np.bincount(ids, found != found[first_rows(ids)][ids]) > 0
        require(sheet, columns, ids, varies, f"has only one {name}")
    if isinstance(step, array_steps.Probe):
        settings = step.model_dump(include={"method", "penalty", "scale"})
        fit = functools.partial(classifiers.probe, **settings)
    else:
        fit = functools.partial(classifiers.nearest_centroid, idf=step.idf)
    alike: dict[bytes, list[Ints]] = {}  # A null's draws differ in their labels alone.
    for rows in members(ids):
        alike.setdefault(pointers[rows].tobytes() + folds[rows].tobytes(), []).append(rows)
    given = np.empty_like(labels)
    for draws in map(np.array, alike.values()):
        vectors = store[pointers[draws[0]]]
        given[draws] = classifiers.held_out_labels(vectors, folds[draws[0]], labels[draws], fit)
    predicted = sheet.frame[column].gather(first_rows(labels)[given]).alias(VALUE)
    predicted = predicted if predicted.dtype == pl.String else predicted.cast(pl.Float64)
    return replace(sheet, frame=sheet.frame.with_columns(predicted))


def embed(sheet: Sheet, step: array_steps.Embed, context: Context) -> Sheet:
    vectors, (columns, ids) = sheet.vectors(), context.groups(sheet, step.by)
    if step.step == "umap" and not importlib.util.find_spec("umap"):
        raise InvalidInput("umap-learn is not installed; run `pip install lawful-prereg[umap]`")
    least = max(
        step.components if step.step == "pca" else max(step.components + 1, step.neighbors),
        2 * _TRUSTED_NEIGHBOURS * (step.report == "trustworthiness"),
    )
    require(sheet, columns, ids, np.bincount(ids) > least, f"needs more than {least} vectors")
    small, reports = np.empty((len(ids), step.components)), []
    for rows in members(ids):
        if step.step == "pca" or context.simulation:
            small[rows] = principal_components(vectors[rows], step.components)
        else:
            small[rows] = _umap(vectors[rows], step)
        if step.report == "variance":
            reports.append(small[rows].var(axis=0).sum() / vectors[rows].var(axis=0).sum())
        elif step.report == "trustworthiness":
            from sklearn.manifold import trustworthiness

            near = {"n_neighbors": _TRUSTED_NEIGHBOURS, "metric": "cosine"}
            reports.append(trustworthiness(vectors[rows], small[rows], **near))
    if reports:
        return context.collapse(sheet, columns, ids, np.array(reports))
    return sheet.with_vectors(small)


def _umap(vectors: Floats, step: array_steps.Embed) -> Floats:
    reducer = importlib.import_module("umap").UMAP(
        n_components=step.components,
        n_neighbors=step.neighbors,
        min_dist=step.min_distance,
        metric="cosine",
        random_state=step.seed,
        n_jobs=1,
    )
    return np.asarray(reducer.fit_transform(vectors))


def coordinates(sheet: Sheet, step: array_steps.Coordinates, context: Context) -> Sheet:
    vectors = sheet.vectors()
    if step.count > vectors.shape[1]:
        raise InvalidInput(f"count: the vectors have only {vectors.shape[1]} coordinates")
    rows, axes = np.divmod(np.arange(len(vectors) * step.count), step.count)
    frame = sheet.frame[rows].with_columns(pl.Series(sheet.fresh(AXIS), axes + 1))
    return replace(sheet, frame=frame, planned=sheet.planned | {AXIS}).with_data(
        vectors[rows, axes]
    )
