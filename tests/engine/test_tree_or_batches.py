"""When the shared path builds a tree."""

import pytest
import tiny
import torch

from lawful_prereg.engine import shared
from lawful_prereg.engine.model import LanguageModel
from lawful_prereg.engine.request import Point, Request
from lawful_prereg.engine.runner import Engine


@pytest.mark.parametrize(("other", "trees"), [((9, 8, 7, 6), 0), ((1, 2, 3, 6), 1)])
def test_a_tree_is_built_only_where_it_saves_work(other, trees, monkeypatch):
    built, tree_pass = [], shared.TreePass
    monkeypatch.setattr(shared, "TreePass", lambda *given: built.append(1) or tree_pass(*given))
    engine = Engine(LanguageModel(tiny.network("llama")), "shared")
    requests = [Request(tokens, (), ((Point(2), 3),)) for tokens in ((1, 2, 3, 4), other)]
    got, plain = engine.read(requests), engine.plain.read(requests)
    assert len(built) == trees
    torch.testing.assert_close(got.states[got.rows[1]], plain.states[plain.rows[1]])
