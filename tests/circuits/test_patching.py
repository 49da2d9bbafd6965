import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn

from lawful_prereg.errors import InvalidInput
from lawful_prereg.measure.circuits.patching import cached, probes
from lawful_prereg.measure.circuits.patching.network import Network
from lawful_prereg.measure.circuits.patching.session import PatchingConfig, PatchingSession
from lawful_prereg.spec.circuit import AttentionHeads, EncoderLayers, Mlp

SEMANTICS = ["hold", "recompute"]
STACK = [EncoderLayers(kind="encoder_layer", name="L", module="encoder.layers", layers=2, heads=2)]
EVERYTHING = frozenset(range(6))
BASE, MOVED = np.random.default_rng(0).normal(size=(2, 5, 5, 3)).astype(np.float32)


class Stack(nn.Module):
    def __init__(self, norm_first=True, batch_first=True, masked=False):
        super().__init__()
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first, norm_first=norm_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.embed, self.out = nn.Linear(3, 8), nn.Linear(8, 1)
        self.batch_first, self.masked = batch_first, masked
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.4)

    def forward(self, x):
        masks = {}
        if self.masked:
            masks["mask"] = torch.ones(5, 5, dtype=torch.bool).triu(1)
            masks["src_key_padding_mask"] = (torch.arange(5) == 2).expand(len(x), 5)
        if self.batch_first:
            return self.out(self.encoder(self.embed(x), **masks)[:, -1])
        return self.out(self.encoder(self.embed(x.transpose(0, 1)), **masks)[-1])


def config_of(module, semantics, blocks=STACK):
    return PatchingConfig(
        Network(copy.deepcopy(module), blocks), lambda out: out[:, 0], semantics, batch=3
    )


@torch.no_grad()
def by_hand(module, patched, hold, half=None):
    """A pre-norm stack written out, with `half` ("qk" or "val") of the patched heads moved."""

    def run(x, source=None, base=None):
        stream, seen = module.embed(torch.tensor(x)), {}

        def site(number, value):
            seen[number] = value
            if source and number in patched:
                return source[number]
            return base[number] if base and hold else value

        for depth, layer in enumerate(module.encoder.layers):
            attention, heads = layer.self_attn, []
            mixed = layer.norm1(stream) @ attention.in_proj_weight.T + attention.in_proj_bias
            for head in range(2):
                q, k, v = (part[..., 4 * head : 4 * head + 4] for part in mixed.chunk(3, -1))
                number, pattern = 3 * depth + head, (q @ k.mT / 2).softmax(-1)
                seen["qk", number], seen["val", number] = pattern, v
                heads.append(site(number, pattern @ v))
                if half and source and number in patched:
                    w, u = ((source if h == half else base)[h, number] for h in ("qk", "val"))
                    heads[-1] = w @ u
            stream = stream + attention.out_proj(torch.cat(heads, -1))
            mlp = layer.linear2(layer.linear1(layer.norm2(stream)).relu())
            stream = stream + site(3 * depth + 2, mlp)
        return module.out(stream[:, -1])[:, 0].numpy(), seen

    return run(BASE, run(MOVED)[1], run(BASE)[1])[0]


@pytest.mark.parametrize("semantics", SEMANTICS)
def test_both_paths_match_a_transformer_written_out_for_every_set(semantics):
    module = Stack()
    config = config_of(module, semantics)
    sessions = [(b := PatchingSession(r, BASE), b.sources(MOVED)) for r in (config, config.plain)]
    for size in range(7):
        for patched in map(frozenset, itertools.combinations(range(6), size)):
            wanted = by_hand(module, patched, semantics == "hold")
            for session, sources in sessions:
                assert session.patch(patched, sources) == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize("semantics", SEMANTICS)
def test_qk_and_val_match_a_transformer_written_out(semantics):
    module, cases = Stack(), [frozenset({0}), frozenset({1, 4})]
    found = PatchingSession(config_of(module, semantics), BASE).patch_qk_val(
        MOVED, [(c, frozenset()) for c in cases]
    )
    wanted = [
        [by_hand(module, c, semantics == "hold", h) for h in ("qk", "val", None)] for c in cases
    ]
    assert found == pytest.approx(np.array(wanted), abs=1e-5)


@pytest.mark.parametrize("options", list(itertools.product([True, False], repeat=3)))
def test_any_encoder_stack_works_as_it_is(options):
    module = Stack(*options).eval()
    config = config_of(module, "recompute")
    fast, plain = PatchingSession(config, BASE), PatchingSession(config.plain, BASE)
    with torch.no_grad():
        assert fast.base == pytest.approx(module(torch.tensor(BASE))[:, 0].numpy(), abs=1e-5)
    for patched in map(frozenset, ({1}, {1, 5}, {0, 1, 3}, {2, 4})):
        wanted = plain.patch(patched, plain.sources(MOVED))
        assert fast.patch(patched, fast.sources(MOVED)) == pytest.approx(wanted, abs=1e-5)
    halves = fast.patch_qk_val(BASE, [(frozenset({0, 3}), frozenset())])
    assert halves[0] == pytest.approx(np.tile(fast.base, (3, 1)), abs=1e-5)


def test_the_identities_of_patching():
    outputs = {}
    for semantics in SEMANTICS:
        session = PatchingSession(config_of(Stack(), semantics), BASE)
        sources = session.sources(MOVED)
        assert (session.patch(frozenset(), sources) == session.base).all()
        assert (session.patch(frozenset({1, 5}), session.sources(BASE)) == session.base).all()
        outputs[semantics] = session.patch(EVERYTHING, sources)
        assert np.abs(outputs[semantics] - session.unpatched(sources)).max() > 0.01
    assert (outputs["hold"] == outputs["recompute"]).all()


@pytest.mark.parametrize(("semantics", "patched"), [("hold", range(7)), ("recompute", [6])])
def test_patching_the_embedding_too_gives_the_counterfactual_output(semantics, patched):
    blocks = [*STACK, Mlp(kind="mlp", name="input", module="embed")]
    session = PatchingSession(config_of(Stack(), semantics, blocks), BASE)
    sources = session.sources(MOVED)
    assert session.patch(frozenset(patched), sources) == pytest.approx(session.unpatched(sources))


@pytest.mark.parametrize("semantics", SEMANTICS)
@pytest.mark.parametrize("kept", [0, 4])
def test_pooling_matches_the_plain_path_whatever_is_remembered(
    shipped, monkeypatch, semantics, kept
):
    monkeypatch.setattr(cached, "_KEPT", kept)
    random, config = np.random.default_rng(1), shipped.config(semantics)
    base, moved = random.normal(size=(2, 2, 32, 6, 3)) + np.array([5, 0, 0])
    fast, plain = PatchingSession(config, base), PatchingSession(config.plain, base)
    sources = fast.sources(moved), plain.sources(moved)
    assert (fast.patch(frozenset(), sources[0]) == fast.base).all()
    sets = [np.flatnonzero(random.random(18) < share).tolist() for share in np.linspace(0.1, 1, 8)]
    for patched in map(frozenset, [[3, 17], [3], [3, 9], [3, 8], range(17), *sets]):
        wanted = plain.patch(patched, sources[1])
        assert fast.patch(patched, sources[0]) == pytest.approx(wanted, abs=2e-3)
    cases = [(frozenset({2, 11}), frozenset({12, 17}))]
    assert fast.patch_qk_val(moved, cases) == pytest.approx(
        plain.patch_qk_val(moved, cases), abs=2e-3
    )


def test_probe_features_are_the_components_own():
    module = Stack().eval()
    config = config_of(module, "hold")
    means = probes.head_means(config, BASE)
    found = probes.features(
        config, BASE, lambda _, a, n: a.reshape(25 * n // 5, -1), means, {0, 2, 4}
    )
    assert means["L0"] == pytest.approx(np.hstack([found["L0.h0"], found["L0.h1"]]).mean(0))
    assert (found["circuit"] == np.hstack([found["L0.h0"], found["L1.h1"]])).all()
    with torch.no_grad():
        layer, stream = module.encoder.layers[0], module.embed(torch.tensor(BASE)).flatten(0, 1)
        ablated = stream + layer.self_attn.out_proj(torch.tensor(means["L0"]).float())
        mlp = layer.linear2(layer.linear1(layer.norm2(ablated)).relu())
    assert found["L0.input"] == pytest.approx(stream.numpy(), abs=1e-5)
    assert found["L0.MLP.ablated"] == pytest.approx(mlp.numpy(), abs=1e-5)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (Mlp(kind="mlp", name="A", module="embde"), 'did you mean "embed"'),
        (Mlp(kind="mlp", name="A", module="encoder.layers"), "never calls"),
        (AttentionHeads(kind="heads", name="A", module="out", heads=3), "divides into 3"),
        (STACK[0].model_copy(update={"heads": 4}), "has 2 heads, not 4"),
        (EncoderLayers(kind="encoder_layer", name="A", module="out", heads=2), "is a Linear"),
    ],
)
def test_a_misnamed_component_is_refused(block, message):
    with pytest.raises(InvalidInput, match=message):
        PatchingSession(config_of(Stack(), "hold", [block]), BASE)
