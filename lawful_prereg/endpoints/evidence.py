"""Evidence labels, derived from the order of the ledger."""

from collections.abc import Iterable
from typing import NamedTuple

from lawful_prereg.seal.history import History
from lawful_prereg.spec.endpoints import Endpoint
from lawful_prereg.spec.ledger import Exposure, Start
from lawful_prereg.spec.lock import Lock

LABELS = (
    "prospective",
    "prospective, suggested by earlier data",
    "inspected prompts",
    "post hoc",
    "retrospective display",
)
"""Strongest first."""
PROSPECTIVE, SUGGESTED, INSPECTED, POST_HOC, DISPLAY = range(len(LABELS))


class Evidence(NamedTuple):
    rank: int
    unverified: bool
    """Some rows were not computed behind the gate, and could predate the freeze."""

    def __str__(self) -> str:
        if not self.unverified:
            return LABELS[self.rank]
        return f"{LABELS[self.rank]}, " * (self.rank >= INSPECTED) + "provenance unverified"


def weakest(labels: Iterable[Evidence]) -> Evidence:
    ranks, unverified = zip(*labels, strict=True)
    return Evidence(max(ranks), any(unverified))


def exposure_of(history: History, lock: Lock, measurement: str) -> Exposure | None:
    """What the ledger recorded when this attempt was first started."""
    begun = history.progress(measurement, lock).begun
    return begun.body.exposure[measurement] if begun and isinstance(begun.body, Start) else None


def tables_behind(lock: Lock, endpoint: Endpoint | None) -> list[str]:
    """The tables that an endpoint reads (or else all), then those that these were made from."""
    names = lock.tables_of(*endpoint.measurements()) if endpoint else list(lock.tables)
    for name in names:  # The list grows.
        spec = lock.measurement(name)
        rated = sorted(spec.sets.measurements()) if spec.kind == "rating" else []
        for source in (*lock.tables[name].reads, *rated):
            names += [found for found in lock.tables_of(source) or [source] if found not in names]
    return names


def evidence_of(
    history: History, lock: Lock, endpoint: Endpoint | None, post_hoc: bool
) -> Evidence:
    """Of an endpoint, or else of all the records."""
    measurements = tables_behind(lock, endpoint)
    exposures = [found for name in measurements if (found := exposure_of(history, lock, name))]
    if post_hoc:
        rank = POST_HOC if endpoint and endpoint.pass_if else DISPLAY
    elif any(found.seen for found in exposures) or any(_reanalyses(lock, m) for m in measurements):
        rank = INSPECTED
    elif endpoint and (endpoint.suggested_by or any(endpoint.id in e.suggested for e in exposures)):
        rank = SUGGESTED
    else:
        rank = PROSPECTIVE
    return Evidence(rank, any(lock.tables[name].provenance != "computed" for name in measurements))


def _reanalyses(lock: Lock, name: str) -> bool:
    """Whether a table is made from an earlier study's rows, with no prompt or row of this one."""
    spec, table = lock.measurement(name), lock.tables[name]
    return spec.kind == "python" and bool(spec.reads) and not (table.model or table.reads)


def is_confirmatory(history: History, lock: Lock) -> bool:
    primaries = [endpoint for endpoint in lock.endpoints.items if endpoint.role == "primary"]
    labels = [evidence_of(history, lock, endpoint, post_hoc=False) for endpoint in primaries]
    tested = lock.tables_of(*(endpoint.from_ for endpoint in primaries))
    return (
        lock.protocol.role == "confirmatory"
        and any(endpoint.inferential for endpoint in primaries)
        and all(lock.tables[name].use == "test" for name in tested)
        and all(label.rank < INSPECTED and not label.unverified for label in labels)
    )
