"""Train the shipped network on simulated radar: `python models/doppler/train.py OUT.safetensors`.

The seed fixes the walkers, the first weights and the batches. It runs on one thread, so that one
machine gives the same weights every time.
"""

import argparse

import numpy as np
import torch
from network import FRAMES, Network
from safetensors.torch import save_file

from lawful_prereg.physics.doppler import DopplerLaw
from lawful_prereg.physics.radar import spectra
from lawful_prereg.physics.walker import walk
from lawful_prereg.spec.laws import Doppler, Walkers

LAW = DopplerLaw(Doppler(kind="doppler", carrier=2.4e9, rate=160.0, window=FRAMES, hop=40))
BATCH = 32


def train(seed: int, steps: int, walkers: int) -> Network:
    source = Walkers(kind="walkers", seed=seed, count=walkers)
    windows = LAW.inputs(np.stack([walk(source, n, LAW.spec.rate) for n in range(walkers)]))
    motion, target = (torch.from_numpy(a).float() for a in (windows, spectra(LAW, windows)))
    torch.manual_seed(seed)
    network = Network()
    network.mean, network.spread = motion.mean((0, 1, 2)), motion.std((0, 1, 2))
    network.readout.mean, network.readout.spread = target.mean(), target.std()
    optimizer = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.98), weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, steps, cycle_momentum=False)
    for step in range(1, steps + 1):
        batch = torch.randint(len(motion), (BATCH,))
        loss = ((network(motion[batch]) - target[batch]) / network.readout.spread).square().mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 200 == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
    return network


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--walkers", type=int, default=2000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    save_file(train(options.seed, options.steps, options.walkers).state_dict(), options.out)
