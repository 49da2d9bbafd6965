"""A network whose circuit is known, and a law for it: the output is proportional to x[:, 0].

Block A's heads 0, 2 and 3 write 45%, 30% and 25% of that number to the channel that is read out.
Head 1 and both MLPs are as active, but write what the readout ignores. With `relay`, the heads
write to a spare channel, and B's MLP copies that to the readout's.
"""

import torch
from torch import nn


class Planted(nn.Module):
    def __init__(self, relay=False):
        super().__init__()
        self.heads, self.out = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
        self.first, self.second = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
        weights = [layer.weight.data.zero_() for layer in self.children()]
        weights[0][:, 0] = 1
        weights[1][2 if relay else 3] = torch.tensor([0.45, 0, 0.3, 0.25])
        weights[1][1, 1] = weights[2][1, 0] = weights[3][1, 0] = 1
        weights[3][3, 2] = 1
        self.pattern, self.values = nn.Identity(), nn.Identity()

    def forward(self, x):
        stream = nn.functional.pad(x, (0, 2))
        self.pattern(torch.ones(len(x), 4, 1, 1))
        stream += self.out(self.values(self.heads(stream)[:, None]))[:, 0]
        stream += self.first(stream)
        return (stream + self.second(stream))[:, 3]


class Proportional:
    def inputs(self, recording):
        return recording

    def state(self, recording):
        return recording[:, 0]

    def predict(self, state):
        return state

    def observe_law(self, prediction):
        return prediction

    def observe_network(self, output):
        return output

    def perturb(self, recording, family, alpha):
        return recording * ([alpha, 1] if family == "scale" else [1, alpha])

    def quantity(self, state):
        return state

    def features(self, block, activation, samples):
        return activation.reshape(len(activation), -1)
