"""Last-token steering with nnsight, TransformerLens, and a hand-written KV-cache loop.

Each unembeds only the last position, and gives the answers' log probabilities and the KL.
"""

import common
import torch

JOB = common.job()
LAYER, PUSHES = JOB["layer"], torch.tensor(JOB["pushes"])
"""A row of PUSHES is a direction times a dose, as a share of the state's norm."""
BATCH = 20


def pushed(states, pushes):
    return states[:, -1] + states[:, -1].norm(dim=-1, keepdim=True) * pushes


def read(logits):
    logp = logits.log_softmax(-1)
    clean = logp[JOB["unedited"]]
    kl = (clean.exp() * (clean - logp)).sum(-1, keepdim=True)
    return torch.cat([logp[:, JOB["answers"]], kl], dim=1)


def with_nnsight(model, ids, pushes):
    with model.trace(torch.tensor([ids] * len(pushes)), logits_to_keep=1, use_cache=False):
        states = model.model.layers[LAYER].output
        states[:, -1] = pushed(states, pushes)
        logits = model.lm_head.output.save()
    return logits[:, -1]


def with_transformer_lens(model, ids, pushes):
    def edit(states, hook):
        states[:, -1] = pushed(states, pushes)
        return states

    hooks = [(f"blocks.{LAYER}.hook_out", edit), ("ln_final.hook_in", lambda s, hook: s[:, -1:])]
    return model.run_with_hooks(torch.tensor([ids] * len(pushes)), fwd_hooks=hooks)[:, -1]


def with_cache(model, ids, pushes):
    def edit(_module, _inputs, states):
        states[:, -1] = pushed(states, pushes)

    cache = model.model(torch.tensor([ids[:-1]]), use_cache=True).past_key_values
    cache.batch_repeat_interleave(len(pushes))
    with model.model.layers[LAYER].register_forward_hook(edit):
        return model(torch.tensor([ids[-1:]] * len(pushes)), past_key_values=cache).logits[:, -1]


def measure(model, step, prompts, batch):
    def rows(ids):
        return read(torch.cat([step(model, ids, pushes) for pushes in PUSHES.split(batch)]))

    common.timed(lambda: step(model, prompts[0][-8:], PUSHES[:2]))  # To warm up.
    return common.timed(lambda: torch.cat([rows(ids) for ids in prompts]))


everything, name = JOB["prompts"], JOB["model"]
subset = everything[: JOB["subset"]]
common.reply(
    {
        "nnsight": measure(common.load_nnsight(name), with_nnsight, subset, BATCH),
        "TransformerLens": measure(
            common.load_transformer_lens(name), with_transformer_lens, subset, BATCH
        ),
        "KV-cache loop": measure(
            common.load_transformers(name), with_cache, everything, len(PUSHES)
        ),
    }
)
