"""Table studies in a line or two."""

from itertools import product

import numpy as np
from studies import finish, lawful, table_study

TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
GREATER = {"method": "sign_flip", "alternative": "greater"}
SIGNIFICANT = {"p": {"le": 0.05}}


def table(columns=None, labels=None, **keys):
    """Each key is a list of levels or a count. `labels` maps a key to a function of its level."""
    keys = {k: list(range(v)) if isinstance(v, int) else v for k, v in keys.items()}
    return {
        "columns": {k: TYPES[type(v[0])] for k, v in keys.items()} | (columns or {"y": "number"}),
        "keys": keys,
        "labels": {k: {str(v): of(v) for v in keys[k]} for k, of in (labels or {}).items()},
    }


def rows(design, **values):
    """Each array has one axis for each key, in order."""
    flat = {name: np.ravel(array).tolist() for name, array in values.items()}
    return [
        dict(zip(design["keys"], key, strict=True)) | {name: v[i] for name, v in flat.items()}
        for i, key in enumerate(product(*design["keys"].values()))
    ]


def endpoint(*steps, **fields):
    given = {"id": "e", "role": "primary", "from": "d", "value": "y", "unit": "u"}
    return given | {"steps": list(steps), "statistic": {"method": "mean"}} | fields


def step(name, by=None, **fields):
    return {"step": name} | ({} if by is None else {"by": by.split()}) | fields


def contrast(column, by, high=1, low=0):
    return step("contrast", by, column=column, high=high, low=low)


def groups(method, column, high=1, low=0):
    return {"method": method, "column": column, "high": high, "low": low}


def analyse(workspace, design, endpoints, name="t", **values):
    """It is exploratory, so that a design need not hold its level to be analysed."""
    study = table_study(workspace, design, endpoints, name, role="exploratory")
    return finish(workspace, study, rows(design, **values))


def refusal(workspace, study):
    """What `check` says as it refuses, on one line."""
    result = lawful(workspace, "check", study)
    assert result.exit_code == 2, result.output
    return " ".join(result.output.split())
