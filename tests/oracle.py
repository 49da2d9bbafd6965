"""Steering by hand, with none of the package's code."""

import torch


def blocks_of(network):
    count = network.config.get_text_config().num_hidden_layers
    return next(
        module
        for name, module in network.named_modules()
        if isinstance(module, torch.nn.ModuleList) and len(module) == count and "vision" not in name
    )


@torch.no_grad()
def log_probabilities(network, tokens, edits=()):
    """[positions, vocabulary]. Each edit is (layer, positions, function of one state)."""

    def hook_for(positions, change):
        def hook(_module, _inputs, output):
            states = output if torch.is_tensor(output) else output[0]
            for position in positions:
                states[0, position] = change(states[0, position])

        return hook

    handles = [blocks_of(network)[e[0]].register_forward_hook(hook_for(*e[1:])) for e in edits]
    try:
        ids = torch.tensor([tokens], device=network.device)
        return network(input_ids=ids).logits[0].cpu().double().log_softmax(-1)
    finally:
        for handle in handles:
            handle.remove()


def answer_logp(network, prompt, answer, edits=()):
    table = log_probabilities(network, [*prompt, *answer], edits)
    return sum(table[len(prompt) - 1 + i, token].item() for i, token in enumerate(answer))


def push(vector, amount, relative=True):
    return lambda state: state + amount * (state.norm() if relative else 1) * vector.to(state)
