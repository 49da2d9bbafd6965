"""A synthetic walker: six points that swing as sinusoids about a straight path."""

import numpy as np

from lawful_prereg.physics.law import Array
from lawful_prereg.spec.laws import Walkers
from lawful_prereg.stats.stream import Stream

POINTS = ["head", "trunk", "left_arm", "right_arm", "left_leg", "right_leg"]
_HEIGHT = np.array([0.94, 0.69, 0.65, 0.65, 0.24, 0.24])
_SIDE = np.array([0, 0, 0.13, -0.13, 0.07, -0.07])
"""Shares of the stature."""
_SWING = np.array([0, 0, -1, 1, 1, -1])
_NEAREST = 3.0


def walk(spec: Walkers, number: int, rate: float) -> Array:
    """[frames, 6, 3] in metres, z up, from a radar that looks along +x."""
    stream = Stream("walker", spec.seed, number)

    def between(low: float, high: float) -> float:
        return low + (high - low) * float(stream.uniform(1)[0])

    time = np.arange(round(spec.seconds * rate))[:, None] / rate - spec.seconds / 2
    speed, stature, azimuth = between(*spec.speed), between(1.5, 1.95), between(-0.3, 0.3)
    near_radial = between(0, 1) < spec.radial_share
    turn = between(-0.3, 0.3) + np.pi * (between(0, 1) < 0.5) if near_radial else between(0, 6.283)
    pace = 2 * np.pi * (0.6 + 0.25 * speed) * between(0.85, 1.15)
    phase = pace * time + between(0, 2 * np.pi)
    arms, legs = between(0.15, 0.6), between(0.5, 0.95)
    swing = _SWING * np.array([0, 0, arms, arms, legs, legs]) * np.sin(phase)
    surge = between(0.02, 0.08) * np.sin(2 * phase + between(0, 2 * np.pi))
    forward = speed * (time + between(-0.1, 0.1) * time**2 / spec.seconds + (swing + surge) / pace)
    forward = forward + 0.1 * (stream.uniform(6) - 0.5)
    sideways = stature * _SIDE * between(0.8, 1.2) + between(0, 0.02) * speed * np.sin(phase)
    up = stature * _HEIGHT + between(0.005, 0.025) * speed * np.cos(2 * phase) - between(0.8, 1.2)
    up = up + 0.06 * (stream.uniform(6) - 0.5)
    centre = (_NEAREST + speed * spec.seconds / 2 + between(0, 5)) * np.exp(1j * azimuth)
    ground = centre + (forward + 1j * sideways) * np.exp(1j * (azimuth + turn))
    return np.stack([ground.real, ground.imag, up], axis=-1)
