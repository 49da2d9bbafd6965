"""The Doppler law, for a body of point scatterers in front of a radar at the origin.

    B    v = dr/dt, by central differences (one-sided at the ends); receding is positive
    g    shift = 2 v / wavelength
    D_g  the shifts' mean over a window, each point weighted by its share of the body's surface
    D_f  the centroid of the spectrum, Σ P f / Σ P with P = 10^(dB / 10)

A recording is [stretches, frames, points, 3] in metres. Each stretch is perturbed from its own
first frame: there is one for the whole motion, or one for each window.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from lawful_prereg.errors import InvalidInput
from lawful_prereg.physics.law import Array
from lawful_prereg.spec.laws import Doppler, Point

LIGHT = 299_792_458.0
FAMILIES = ("radial", "tangential")
_ARM = dict.fromkeys(("shoulder", "upper_arm", "forearm", "hand"), 0.0225)
_LEG = dict.fromkeys(("thigh", "shank", "foot"), 0.06)
SURFACE = {"head": 0.09, "torso": 0.185, "pelvis": 0.185} | {
    f"{side}_{part}": share for side in ("left", "right") for part, share in (_ARM | _LEG).items()
}
"""Each segment's share of the body's surface."""


def surface_weights(points: Sequence[Point]) -> Array:
    """Each point's share of the surface that the points cover."""
    sharing = Counter(segment for point in points for segment in point.segments)
    weights = np.array([sum(SURFACE[s] / sharing[s] for s in point.segments) for point in points])
    return np.asarray(weights / weights.sum())


class DopplerLaw:
    """The Doppler law as a `Probed` law. A sample is a window of frames."""

    def __init__(self, spec: Doppler) -> None:
        self.spec = spec
        self.weights = surface_weights(spec.points)
        self.wavelength = LIGHT / spec.carrier
        self.speed_limit = spec.rate * self.wavelength / 4
        """Beyond this radial speed, the shift wraps round the spectrum."""

    def recording(self, positions: Array) -> Array:
        """Make a recording, [stretches, frames, points, 3], from positions, [frames, points, 3], at
        the radar's rate. It is one stretch, or one for each window if each is perturbed by
        itself."""
        if len(positions) < self.spec.window:
            raise InvalidInput(
                f"has {len(positions)} frames at {self.spec.rate:g} Hz, fewer than one window of "
                f"{self.spec.window}"
            )
        whole = positions[None].astype(np.float64)
        return self.inputs(whole) if self.spec.perturb == "window" else whole

    def inputs(self, recording: Array) -> Array:
        """Cut [stretches, frames, ...] into windows, `hop` frames apart: [windows, frames, ...]."""
        starts = np.arange(0, recording.shape[1] - self.spec.window + 1, self.spec.hop)
        windows = recording[:, starts[:, None] + np.arange(self.spec.window)]
        return windows.reshape(-1, *windows.shape[2:])

    def state(self, recording: Array) -> Array:
        """Each point's radial velocity in m/s: [windows, frames, points]."""
        return self.inputs(self._velocity(recording))

    def predict(self, state: Array) -> Array:
        """The Doppler shift in Hz of each radial velocity."""
        return np.asarray(2 * state / self.wavelength)

    def observe_law(self, prediction: Array) -> Array:
        """Each window's mean shift, from [windows, frames, points], weighting points by surface."""
        return np.asarray((prediction * self.weights).sum(axis=-1).mean(axis=-1))

    def observe_network(self, output: Array) -> Array:
        """Each spectrum's centroid in Hz, from [windows, bins] in dB."""
        power = np.exp((output - output.max(axis=-1, keepdims=True)) * (np.log(10) / 10))
        bins = np.fft.fftfreq(output.shape[-1], 1 / self.spec.rate)
        return np.asarray((power * bins).sum(axis=-1) / power.sum(axis=-1))

    def perturb(self, recording: Array, family: str, alpha: float) -> Array:
        """Rebuild the motion from its first frame, with each step between frames changed. `radial`
        scales by `alpha` the step's part along the original line of sight. `tangential` drops that
        part and scales the rest, which the law ignores."""
        steps = np.diff(recording, axis=1)
        before = recording[:, :-1]
        along = (steps * before).sum(axis=-1) / (before * before).sum(axis=-1)
        radial = along[..., None] * before
        across = steps - radial
        moved = {"radial": alpha * radial + across, "tangential": alpha * across}[family]
        return np.cumsum(np.concatenate([recording[:, :1], moved], axis=1), axis=1)

    def quantity(self, state: Array) -> Array:
        """Each point's radial velocity at the window's centre."""
        return state[:, self.spec.window // 2]

    def features(self, block: str, activation: Array, samples: int) -> Array:
        """Each point's token at the window's centre: [windows × points, channels]. A block may
        attend across the points of a frame, [windows × frames, points, channels], or across the
        frames of a point, [windows × points, frames, channels]. `samples` is the number of
        windows."""
        frames = self.spec.window
        points = len(self.weights)
        tokens, channels = activation.shape[-2:]
        if activation.size != samples * frames * points * channels or frames == points:
            raise InvalidInput(
                f"{block} has activations of {list(activation.shape)}, whose axes cannot be told "
                f"to be {frames} frames and {points} points; write a law with its own `features`"
            )
        if tokens == points:
            centre = activation.reshape(samples, frames, points, channels)[:, frames // 2]
        else:
            centre = activation.reshape(samples, points, frames, channels)[:, :, frames // 2]
        return centre.reshape(-1, channels)

    def top_speed(self, recording: Array) -> float:
        """The highest radial speed of any point, in m/s."""
        return float(np.abs(self._velocity(recording)).max())

    def require_resolved(self, recording: Array) -> None:
        """Refuse a recording in which a point moves so fast that its shift aliases."""
        speeds = np.abs(self._velocity(recording))
        if speeds.max() > self.speed_limit:
            raise InvalidInput(
                f"{self._worst(speeds)} moves at {speeds.max():.3g} m/s along the line of sight, "
                f"which aliases: {self.spec.carrier / 1e9:g} GHz at {self.spec.rate:g} Hz resolves "
                f"{self.speed_limit:.3g} m/s. Check the units, or leave this motion out with `span`"
            )

    def require_clear(self, recording: Array) -> None:
        """Refuse a recording in which a point comes within `min_range` of the radar. The nearest
        approach is taken along each step, so no point can jump the radar between frames."""
        steps = np.diff(recording, axis=1)
        before = recording[:, :-1]
        # How far along each step the point is nearest to the origin, as a share of the step.
        share = -(steps * before).sum(axis=-1) / np.maximum((steps * steps).sum(axis=-1), 1e-300)
        ranges = np.linalg.norm(before + share.clip(0, 1)[..., None] * steps, axis=-1)
        if ranges.min() < self.spec.min_range:
            raise InvalidInput(
                f"{self._worst(-ranges)} passes {ranges.min():.2g} m from the radar, within "
                f"min_range {self.spec.min_range:g}. Move the radar away or, if this is a "
                'counterfactual, narrow the alphas or set perturb to "window"'
            )

    def _velocity(self, recording: Array) -> Array:
        """Each point's radial velocity in m/s: [stretches, frames, points]."""
        return np.asarray(np.gradient(np.linalg.norm(recording, axis=-1), axis=1) * self.spec.rate)

    def _worst(self, badness: Array) -> str:
        """The time and the point at which `badness`, [stretches, frames, points], is largest."""
        stretch, frame, point = np.unravel_index(badness.argmax(), badness.shape)
        seconds = (stretch * self.spec.hop + frame) / self.spec.rate
        return f"at {seconds:.2f} s, {self.spec.points[point].name}"
