"""A simulated continuous-wave radar. Each point is an isotropic scatterer of phase 4π r / λ, whose
power is its share of the body's surface. There is no noise, shadowing or loss with range."""

import numpy as np

from lawful_prereg.physics.doppler import DopplerLaw
from lawful_prereg.physics.law import Array

FLOOR_DB = -40.0


def spectra(law: DopplerLaw, windows: Array, coherent: bool = False) -> Array:
    """The Doppler spectrum in dB, [windows, bins], of positions, [windows, frames, points, 3],
    under a Hann window. The points' powers add or, if `coherent`, their echoes do, and
    interfere."""
    frames = windows.shape[1]
    taper = np.hanning(frames + 1)[:-1, None] / (frames / 2)
    phase = 4 * np.pi * np.linalg.norm(windows, axis=-1) / law.wavelength
    echoes = np.fft.fft(np.sqrt(law.weights) * np.exp(1j * phase) * taper, axis=1)
    power = np.abs(echoes.sum(axis=-1)) ** 2 if coherent else (np.abs(echoes) ** 2).sum(axis=-1)
    return np.asarray(10 * np.log10(power + 10 ** (FLOOR_DB / 10)))
