"""A pendulum's period, T = 2π √(L / g), and a network that predicts it."""

import numpy as np
from torch import nn

GRAVITY = 9.81


class Pendulum:
    """A recording is [samples, 2]: each pendulum's length in metres and mass in kilograms."""

    def inputs(self, recording):
        return recording

    def state(self, recording):
        return recording[:, 0]

    def predict(self, length):
        return 2 * np.pi * np.sqrt(length / GRAVITY)

    def observe_law(self, period):
        return period

    def observe_network(self, output):
        return output[:, 0]

    def perturb(self, recording, family, alpha):
        return recording * {"length": [alpha, 1], "mass": [1, alpha]}[family]


class Network(nn.Module):
    """Each of the two quantities is a token, and the period is read from the mass's."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Conv1d(2, 32, 1, groups=2)
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.out = nn.Linear(16, 1)

    def forward(self, pendulums):
        tokens = self.embed(pendulums[..., None]).reshape(-1, 2, 16)
        return self.out(self.encoder(tokens)[:, 1])
