"""A synthetic walker: six points that swing as sinusoids about a straight path."""

import numpy as np

from lawful_prereg.physics.law import Array
from lawful_prereg.spec.laws import Walkers
from lawful_prereg.stats.random_generator import RandomGenerator

POINTS = ["head", "trunk", "left_arm", "right_arm", "left_leg", "right_leg"]
_HEIGHT = np.array([0.94, 0.69, 0.65, 0.65, 0.24, 0.24])
_SIDE = np.array([0, 0, 0.13, -0.13, 0.07, -0.07])
"""Each point's height and its offset to the left, as shares of the stature."""
_SWING = np.array([0, 0, -1, 1, 1, -1])
"""Each arm swings against the leg on its side."""
_NEAREST = 3.0


def walk(spec: Walkers, number: int, rate: float) -> Array:
    """Simulate the walker `number` at `rate` frames a second: [frames, 6, 3] in metres, z up, from
    a radar that looks along +x. Stored studies depend on the order of the random draws."""
    rng = RandomGenerator("walker", spec.seed, number)

    def between(low: float, high: float) -> float:
        return low + (high - low) * float(rng.uniform(1)[0])

    time = np.arange(round(spec.seconds * rate))[:, None] / rate - spec.seconds / 2
    speed = between(*spec.speed)
    stature = between(1.5, 1.95)
    azimuth = between(-0.3, 0.3)
    # The heading is measured from the line of sight.
    if between(0, 1) < spec.radial_share:
        heading = between(-0.3, 0.3)
        if between(0, 1) < 0.5:
            heading += np.pi
    else:
        heading = between(0, 6.283)

    pace = 2 * np.pi * (0.6 + 0.25 * speed) * between(0.85, 1.15)  # In radians a second.
    phase = pace * time + between(0, 2 * np.pi)
    arms = between(0.15, 0.6)
    legs = between(0.5, 0.95)
    swing = _SWING * np.array([0, 0, arms, arms, legs, legs]) * np.sin(phase)
    surge = between(0.02, 0.08) * np.sin(2 * phase + between(0, 2 * np.pi))

    # Each point in the walker's own axes, [frames, 6], with a small fixed offset of its own.
    acceleration = between(-0.1, 0.1) * time**2 / spec.seconds
    forward = speed * (time + acceleration + (swing + surge) / pace)
    forward = forward + 0.1 * (rng.uniform(6) - 0.5)
    sideways = stature * _SIDE * between(0.8, 1.2) + between(0, 0.02) * speed * np.sin(phase)
    bounce = between(0.005, 0.025) * speed * np.cos(2 * phase)
    radar_height = between(0.8, 1.2)
    up = stature * _HEIGHT + bounce - radar_height
    up = up + 0.06 * (rng.uniform(6) - 0.5)

    # Places on the ground are x + iy, so that multiplying by exp(i × angle) rotates them.
    centre = (_NEAREST + speed * spec.seconds / 2 + between(0, 5)) * np.exp(1j * azimuth)
    ground = centre + (forward + 1j * sideways) * np.exp(1j * (azimuth + heading))
    return np.stack([ground.real, ground.imag, up], axis=-1)
