"""Train the network and draw the recordings, beside this file."""

from pathlib import Path

import numpy as np
import torch
from pendulum import Network, Pendulum
from safetensors.torch import save_model

HERE, STEPS = Path(__file__).parent, 300
random, law = np.random.default_rng(0), Pendulum()
torch.manual_seed(0)
network = Network()
optimizer = torch.optim.Adam(network.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, STEPS)
for _ in range(STEPS):
    batch = random.uniform(0.1, 3, (64, 2))
    periods = torch.tensor(law.predict(law.state(batch)))
    optimizer.zero_grad()
    (network(torch.tensor(batch).float())[:, 0] - periods).square().mean().backward()
    optimizer.step()
    schedule.step()
save_model(network, HERE / "weights.safetensors")
(HERE / "data").mkdir(exist_ok=True)
for name in ("search", *"abcdefgh"):
    np.save(HERE / "data" / f"{name}.npy", random.uniform(0.8, 1.8, (32, 2)))
