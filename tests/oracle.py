"""Steering by hand, with none of the package's code."""

import torch


def blocks_of(network):
    """The text decoder's list of blocks."""
    count = network.config.get_text_config().num_hidden_layers
    return next(
        module
        for name, module in network.named_modules()
        if isinstance(module, torch.nn.ModuleList) and len(module) == count and "vision" not in name
    )


@torch.no_grad()
def log_probabilities(network, tokens, edits=()):
    """[positions, vocabulary]. Each edit is (layer, positions, function of one state), and changes
    that block's output. Edits of one state are made in the order given."""

    def hook_for(positions, change):
        def hook(_module, _inputs, output):
            states = output if torch.is_tensor(output) else output[0]
            for position in positions:
                states[0, position] = change(states[0, position])

        return hook

    handles = [
        blocks_of(network)[layer].register_forward_hook(hook_for(positions, change))
        for layer, positions, change in edits
    ]
    try:
        ids = torch.tensor([tokens], device=network.device)
        return network(input_ids=ids).logits[0].cpu().double().log_softmax(-1)
    finally:
        for handle in handles:
            handle.remove()


def answer_logp(network, prompt, answer, edits=()):
    """The log probability of the whole answer after the prompt."""
    table = log_probabilities(network, [*prompt, *answer], edits)
    return sum(table[len(prompt) - 1 + i, token].item() for i, token in enumerate(answer))


def push(vector, amount, relative=True):
    """The change that adds `amount` times the vector, and if `relative` times the state's norm."""
    return lambda state: state + amount * (state.norm() if relative else 1) * vector.to(state)


def ablate(vector):
    """The change that removes a state's component along the vector."""
    unit = vector / vector.norm()
    return lambda state: state - (state @ unit.to(state)) * unit.to(state)


def greedy(network, prompt, count, edits=()):
    """The likeliest `count` tokens, one whole pass each. Edits may reach past the prompt."""
    tokens = list(prompt)
    for _ in range(count):
        reached = [
            (layer, [position for position in positions if position < len(tokens)], change)
            for layer, positions, change in edits
        ]
        tokens.append(int(log_probabilities(network, tokens, reached)[-1].argmax()))
    return tuple(tokens[len(prompt) :])
