"""Capture, patching, readout and generation with nnsight and TransformerLens.

Each is batched, stops at the deepest layer read, and unembeds only the last position.
"""

import functools

import common
import torch
from safetensors.torch import load_file
from transformer_lens.tools.analysis.jacobian_lens import JacobianLens

LAST_ONLY = ("unembed.hook_in", lambda states, hook: states[:, -1:])


class Nnsight:
    def __init__(self, name):
        self.model = common.load_nnsight(name)
        self.blocks = self.model.transformer.h if "gpt2" in name else self.model.model.layers

    def state(self, layer, heads):
        return self.blocks[layer].attn.c_proj.input if heads else self.blocks[layer].output

    def states(self, ids, layer, heads=False):
        with self.model.trace(ids, use_cache=False) as tracer:
            states = self.state(layer, heads).save()
            tracer.stop()
        return states

    def patched(self, ids, layer, heads, change):
        with self.model.trace(ids, logits_to_keep=1, use_cache=False):
            change(self.state(layer, heads))
            logits = self.model.lm_head.output.save()
        return logits[:, -1]

    def generated(self, ids, layer, change, count):
        with self.model.generate(ids, max_new_tokens=count, do_sample=False):
            change(self.state(layer, False))
            tokens = self.model.generator.output.save()
        return tokens  # noqa: RET504  (nnsight fills it in when the block ends.)


class TransformerLens:
    def __init__(self, name):
        self.model = common.load_transformer_lens(name)

    def hook(self, layer, heads, change):
        def hooked(states, hook):
            if states.shape[1] > 1:
                change(states.flatten(2))
            return states

        return f"blocks.{layer}.{'attn.hook_z' if heads else 'hook_out'}", hooked

    def states(self, ids, layer, heads=False):
        seen = []
        hooks = [self.hook(layer, heads, seen.append)]
        self.model.run_with_hooks(ids, fwd_hooks=hooks, stop_at_layer=layer + 1)
        return seen[0]

    def patched(self, ids, layer, heads, change):
        hooks = [self.hook(layer, heads, change), LAST_ONLY]
        return self.model.run_with_hooks(ids, fwd_hooks=hooks)[:, -1]

    def generated(self, ids, layer, change, count):
        with self.model.hooks(fwd_hooks=[self.hook(layer, False, change), LAST_ONLY]):
            return self.model.generate(ids, max_new_tokens=count, do_sample=False, verbose=False)


def capture(tool, job):
    def batch(prompts):
        width = max(map(len, prompts))
        ids = torch.tensor([p + [0] * (width - len(p)) for p in prompts])
        return tool.states(ids, job["layer"])[range(len(ids)), [len(p) - 1 for p in prompts]]

    prompts = job["prompts"]
    return lambda: torch.cat([batch(prompts[i : i + 8]) for i in range(0, len(prompts), 8)]).norm(
        dim=1
    )


def patch(tool, job):
    """The donors' states are read beforehand, and that is not timed."""
    heads, batches = job["heads"], []
    for ids, donors, layer, (positive, negative) in job["batches"]:
        given = torch.stack([donor_state(tool, tuple(d), layer, bool(heads)) for d in donors])
        mask = torch.eye(heads or 1).repeat_interleave(given.shape[1] // (heads or 1), dim=1).bool()
        rows = torch.tensor([ids] * (heads or len(donors)))
        batches.append((rows, layer, given, mask, positive, negative))

    def margins(ids, layer, given, mask, positive, negative):
        def change(states):
            states[:, -1] = torch.where(mask, given, states[:, -1])

        logp = tool.patched(ids, layer, bool(heads), change).log_softmax(-1)
        return logp[:, positive] - logp[:, negative]

    return lambda: torch.cat([margins(*batch) for batch in batches])


@functools.cache
@torch.no_grad()
def donor_state(tool, ids, layer, heads):
    return tool.states(torch.tensor([ids]), layer, heads)[0, -1]


def readout(tool, job):
    stored = [load_file(file) for file in job["lenses"]]
    matrices = [{n: found[f"layer.{n}"] for n in job["layers"]} for found in stored]
    lenses = [JacobianLens(m, n_prompts=1, d_model=tool.model.cfg.d_model) for m in matrices]

    def logits(ids, lens, use):
        options = {"layers": job["layers"], "positions": [-1], "use_jacobian": use, "top_k": 5}
        found = lens.readout(tool.model, torch.tensor([ids]), **options).lens_topk_values
        return torch.cat([found[layer] for layer in job["layers"]])

    ways = [(lenses[0], False), *((lens, True) for lens in lenses)]
    return lambda: torch.cat(
        [torch.stack([logits(ids, *way) for way in ways], 1).flatten() for ids in job["prompts"]]
    )


def generate(tool, job):
    ids, pushes = torch.tensor(job["prompts"]), torch.tensor(job["pushes"])

    def change(states):
        states[:, -1] += states[:, -1].norm(dim=-1, keepdim=True) * pushes

    return lambda: tool.generated(ids, job["layer"], change, job["count"])[:, ids.shape[1]]


@functools.cache
def loaded(kind, name):
    tool = kind(name)
    common.timed(lambda: tool.states(torch.tensor([[5, 6, 7]]), 1))  # To warm up.
    return tool


KINDS = {"capture": capture, "patch": patch, "readout": readout, "generate": generate}
TOOLS = {"nnsight": Nnsight, "TransformerLens": TransformerLens}
common.reply(
    {
        name: {
            tool: common.timed(KINDS[job["kind"]](loaded(kind, job["model"]), job))
            for tool, kind in TOOLS.items()
            if job["kind"] != "readout" or tool == "TransformerLens"
        }
        for name, job in common.job().items()
    }
)
