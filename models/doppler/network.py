"""Motion to a Doppler spectrum: one block across the points, then one across the frames."""

import torch
from torch import Tensor, nn

FRAMES, POINTS, HEADS, NARROW, WIDE = 32, 6, 8, 16, 32


def block(width: int) -> nn.TransformerEncoderLayer:
    return nn.TransformerEncoderLayer(
        width, HEADS, 4 * width, dropout=0.0, activation="gelu", batch_first=True, norm_first=True
    )


class Network(nn.Module):
    """[windows, frames, points, 3] in metres from the radar, to [windows, bins] in dB."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(3, NARROW)
        self.points = nn.Parameter(torch.randn(POINTS, NARROW))
        self.spatial = block(NARROW)
        self.project = nn.Linear(NARROW, WIDE)
        self.temporal = block(WIDE)
        self.readout = Readout()
        angles = torch.arange(FRAMES)[:, None] * 10_000 ** -(torch.arange(0, WIDE, 2) / WIDE)
        self.register_buffer("times", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))
        self.register_buffer("mean", torch.zeros(3))
        self.register_buffer("spread", torch.ones(3))

    def forward(self, motion: Tensor) -> Tensor:
        stream = self.embed((motion - self.mean) / self.spread) + self.points
        stream = self.spatial(stream.flatten(0, 1)).unflatten(0, (-1, FRAMES))
        stream = self.project(stream.transpose(1, 2)) + self.times
        return self.readout(self.pool("T", self.temporal(stream.flatten(0, 1))))

    # With `readout`, these two let the search skip the residual stream: see docs/circuits.md.

    def pool(self, block: str, tokens: Tensor) -> Tensor:
        """A block's tokens as [windows, frames, channels]: the mean over the points."""
        if block == "S":
            return tokens.unflatten(0, (-1, FRAMES)).mean(2)
        return tokens.unflatten(0, (-1, POINTS)).mean(1)

    def carry(self, block: str, write: Tensor) -> Tensor:
        """What a block's write to the stream adds to the readout's input."""
        return nn.functional.linear(write, self.project.weight) if block == "S" else write


class Readout(nn.Module):
    """Position k gives bin k."""

    def __init__(self) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(WIDE, 2 * WIDE), nn.GELU(), nn.Linear(2 * WIDE, 1))
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("spread", torch.ones(()))

    def forward(self, stream: Tensor) -> Tensor:
        return self.mlp(stream).squeeze(-1) * self.spread + self.mean
