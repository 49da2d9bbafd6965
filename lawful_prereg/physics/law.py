"""What a law must offer for a network f to be held against it.

    recording --inputs--> x --f--> y_f --observe_network--> z_f
        └------state----> ω --g--> y_g --observe_law------> z_g

Every array but the recording has one row for each sample, and z is one number for each.
"""

from typing import Any, Protocol

from numpy.typing import NDArray

Array = NDArray[Any]


class Law(Protocol):
    """A law g, with the bridges that make its output comparable with a network's."""

    def inputs(self, recording: Array) -> Array:
        """The samples, as the network takes them."""

    def state(self, recording: Array) -> Array:
        """Bridge B: each sample's physical state."""

    def predict(self, state: Array) -> Array:
        """The law g: what it predicts from each sample's state."""

    def observe_law(self, prediction: Array) -> Array:
        """Bridge D_g: the observable, from the law's output."""

    def observe_network(self, output: Array) -> Array:
        """Bridge D_f: the same observable, from the network's output."""

    def perturb(self, recording: Array, family: str, alpha: float) -> Array:
        """A counterfactual recording of the same samples, with their states changed by the
        perturbation `family` at the strength `alpha`."""


class Probed(Law, Protocol):
    """A law whose state can be probed for."""

    def quantity(self, state: Array) -> Array:
        """The probes' target: [samples], or [samples, rows] for several tokens of each."""

    def features(self, block: str, activation: Array, samples: int) -> Array:
        """A block's activation as [samples × rows, channels], in the order of the targets."""


def observed(law: Law, recording: Array) -> Array:
    """The observable that the law predicts for each sample of a recording: z_g = D_g(g(B(x)))."""
    return law.observe_law(law.predict(law.state(recording)))
