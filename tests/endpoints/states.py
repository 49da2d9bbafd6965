"""Endpoints on made-up states, with no model and no workspace."""

import numpy as np
import polars as pl

from lawful_prereg.checks.rehearsal import rehearse
from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.evaluate import evaluate
from lawful_prereg.endpoints.pipeline import run_pipeline
from lawful_prereg.errors import Problems
from lawful_prereg.measure.planning import describe_columns, labelled_axis
from lawful_prereg.spec.base import parse
from lawful_prereg.spec.endpoints import Endpoint, EndpointSet
from lawful_prereg.spec.lock import Column, Design, TablePlan
from lawful_prereg.spec.steps import Pipeline
from lawful_prereg.stats.random_generator import RandomGenerator
from lawful_prereg.store.frames import PlannedRows, sorted_by_key


class Data:
    def __init__(self, items=(), cohorts=None):
        self.items, self.cohorts, self.tables, self.frames = items, cohorts or {}, {}, {}

    def add(self, name, keys, **values):
        """`keys` maps each key to its levels' labels. A value is an array in the order of the
        sorted rows, or a function of those rows."""
        axes = [labelled_axis(key, levels) for key, levels in keys.items()]
        design = Design(repeats=[key for key in keys if key in ("layer", "lens")])
        fields = {"axes": axes, "design": design, "provenance": "computed", "chunks": []}
        table = TablePlan(columns=describe_columns(axes, {}), **fields)
        frame = sorted_by_key(PlannedRows(table).frame(), table)
        arrays = {k: np.asarray(v(frame) if callable(v) else v) for k, v in values.items()}
        kinds = {k: _column(array) for k, array in arrays.items()}
        self.tables[name] = TablePlan(columns=describe_columns(axes, kinds), **fields)
        self.frames[name] = frame.with_columns(pl.Series(k, v) for k, v in arrays.items())
        return self

    def context(self, carried, simulation=None):
        texts = {item.id: item.content for item in self.items}
        return Context(self.tables, self.frames.get, carried, simulation, texts, self.cohorts)

    def frame(self, *steps, value="state"):
        pipeline = parse(Pipeline, {"from": "d", "value": value, "steps": list(steps)}, "test")
        run_pipeline(pipeline, rehearsed := self.context({}, RandomGenerator(0)))
        return run_pipeline(pipeline, self.context(rehearsed.carried))

    def points(self, given):
        """Rehearse an endpoint, as a freeze does, and then evaluate it."""
        endpoint, problems = parse(Endpoint, given, "test").with_defaults(), Problems()
        spec = EndpointSet(items=[endpoint])
        rehearsal = rehearse(spec, self.tables, problems, self.items, self.cohorts)
        problems.raise_any()
        return evaluate(endpoint, self.context(rehearsal.contexts[endpoint.id].carried), 1).judged


def _column(array):
    if array.ndim == 2:
        return Column(type="vector", width=array.shape[1])
    return "string" if array.dtype.kind == "U" else "number"


def prompts(count, **labels):
    """Each label is a function of the prompt's number."""
    return {"prompt": {f"p{i:03}": {k: of(i) for k, of in labels.items()} for i in range(count)}}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)
