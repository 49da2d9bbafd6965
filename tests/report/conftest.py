import shutil

import numpy as np
import pytest
from endpoints.kit import GREATER, SIGNIFICANT, contrast, endpoint, groups, rows, step, table
from report.awkward import ALL, TEXTS
from studies import DIRECTIONS, RANKED, STEER, finish, steering_study, table_study

from lawful_prereg import Workspace

STATES = {"role": "exploratory", "from": "states", "value": "state", "unit": "prompt"}


@pytest.fixture(scope="session")
def _awkward(tmp_path_factory):
    workspace = Workspace.init(tmp_path_factory.mktemp("awkward") / "workspace")
    design = table(u=TEXTS, arm=["=1+1", "<script>"], labels={"u": lambda u: {"side": len(u) % 2}})
    effect = contrast("arm", "u", "=1+1", "<script>")
    ruled = {"interval": {"resamples": 200}, "test": GREATER, "pass_if": SIGNIFICANT}
    endpoints = [
        endpoint(effect, id="the_effect", description=ALL, leave_out="u", **ruled),
        endpoint(id="curve", role="secondary", over="arm", statistic=groups("auc", "side")),
        endpoint(step("arithmetic", op="log"), effect, id="undefined", role="exploratory"),
    ]
    choice = {"id": "pick", "from": "d", "value": "y", "steps": [step("mean", "u")]}
    choice |= {"choose": "u", "best": "max", "ties": "lowest"}
    words = {"title": ALL, "hypothesis": ALL, "claim_limits": ALL}
    waivers = [{"check": "dependent_units", "reason": ALL}]
    manifest = {"items": endpoints, "selections": [choice]}
    table_study(workspace, design, manifest, waivers=waivers, **words)
    values = np.random.default_rng(0).normal(size=(len(TEXTS), 2)) + np.array([3, 0])
    finish(workspace, "t", rows(design, y=values))
    workspace.report("t")
    return workspace


@pytest.fixture
def awkward(_awkward, tmp_path):
    """The reported table study `t`, whose every text is markup of some kind."""
    return Workspace(shutil.copytree(_awkward.root, tmp_path / "awkward"))


@pytest.fixture(scope="session")
def measured(tmp_path_factory, model):
    """The reported study `s` on a tiny model, with each kind of figure."""
    workspace = Workspace.init(tmp_path_factory.mktemp("measured") / "workspace")
    prompts = [
        {
            "id": f"{family}-{thing}",
            "text": f"{opening} the {thing} here felt",
            "labels": {"family": family, "thing": thing},
            "tracked": ["fire", "ice"],
        }
        for family, opening in (("a", "Note"), ("b", "After a while,"), ("c", "<script> =1+1 $x$"))
        for thing in ("cup", "coin", "tile")
    ]
    both, answers = {"layers": "both"}, {"answers": STEER["answers"]}
    top = {"kind": "readout", "read": "top", "lenses": ["direct"]} | both
    donors = [{"id": "next", "same": ["family"], "next": "thing"}]
    measurements = [
        STEER | both,
        {"id": "heads", "kind": "patch", "sites": ["head"], "donors": donors} | both | answers,
        top | {"id": "terms", "read": "terms"},
        top | {"id": "tokens", "position": "all", "top": 8},
        {"id": "states", "kind": "capture", "layers": "last"},
    ]
    nearest = [step("cosine", ""), step("nearest", "prompt")]
    alike = step("indicator", match={"other.family": {"same_as": "prompt.family"}})
    words = [
        step("where", match={"prompt": "a-cup", "position": 1}),
        step("ranked_words", "prompt layer"),
        step("streams", "prompt"),
    ]
    listed = {"from": "tokens", "value": "text", "unit": ["prompt", "layer"]}
    shown = STATES | {"cluster": "prompt.family"}
    endpoints = [
        RANKED,
        endpoint(*nearest, alike, id="graph", **shown),
        endpoint(step("pca", ""), step("coordinates"), id="map", over="axis", **shown),
        endpoint(*words, id="words", **STATES | listed),
    ]
    steering_study(
        workspace,
        model,
        measurements=measurements,
        prompts=prompts,
        layers={"both": {"layers": [1, 2]}, "last": {"layers": [3]}},
        directions=[DIRECTIONS[0] | {"positive": ["flame"], "negative": ["snow"]}, DIRECTIONS[1]],
        endpoints=endpoints,
        role="exploratory",
    )
    finish(workspace, "s")
    workspace.report("s")
    return workspace
