"""Which prompts a model had already read, worked out from all the ledgers of a workspace.

Prompts are compared by content, and models by their weights, so no renaming makes a cohort fresh.
Each `start` cites the heads of the other ledgers, so the order of two studies needs no clock.
"""

from collections.abc import Sequence

from lawful_prereg.audit.neighbours import Damaged, Neighbour
from lawful_prereg.audit.recordings import inputs_of, network_of, recordings_of, repeated_recordings
from lawful_prereg.checks.leakage import fitting_texts
from lawful_prereg.checks.overlap import nearest
from lawful_prereg.spec import ledger
from lawful_prereg.spec.endpoints import Endpoint
from lawful_prereg.spec.lock import Lock
from lawful_prereg.spec.protocol import NEAR_DUPLICATE


def unknown_exposure(lock: Lock, damaged: list[Damaged]) -> list[str]:
    """A problem for each damaged study that may have run some of this lock's inputs."""
    return [
        f"{other.study} may have run these {inputs_of(lock)}, and cannot be read: "
        f"{other.problems[0]}"
        for other in damaged
        if not other.locks or any(exposure(lock, name, [other]).seen for name in lock.tables)
    ]


def exposure(
    lock: Lock, measurement: str, others: Sequence[Neighbour | Damaged]
) -> ledger.Exposure:
    table = lock.tables[measurement]
    if network := network_of(lock):
        return _of_recordings(lock, measurement, network, others)
    if not table.model or not (ids := table.prompts):
        return ledger.Exposure()
    model, texts = lock.models[table.model], _contents(lock, measurement)
    # A study can make the rule stricter for itself, but not laxer.
    threshold = min(lock.protocol.leakage.near_duplicate, NEAR_DUPLICATE)

    def repeated_in(known: set[str]) -> list[str]:
        scores = nearest(texts, sorted(known))[0]
        return [name for name, score in zip(ids, scores, strict=True) if score >= threshold]

    seen, by, siblings, known_endpoints = set[str](), [], [], list[object]()
    for other in others:
        read, tested = set[str](), set[str]()
        for theirs, name in other.tables(model, started=True):
            run = theirs.tables[name]
            read.update(_contents(theirs, name), fitting_texts(theirs, run.directions), run.texts)
            known_endpoints += map(_essence, _endpoints_on(theirs, name))
        for theirs, name in other.tables(model, started=False):
            tested.update(_contents(theirs, name) if theirs.tables[name].use == "test" else ())
        if found := repeated_in(read):
            seen.update(found)
            by.append(other.study)
        if table.use == "test" and (found if tested == read else repeated_in(tested)):
            siblings.append(other.study)
    suggested = _suggested(lock, measurement, known_endpoints)
    return ledger.Exposure(seen=sorted(seen), by=by, siblings=siblings, suggested=suggested)


def _of_recordings(
    lock: Lock, measurement: str, network: str, others: Sequence[Neighbour | Damaged]
) -> ledger.Exposure:
    own = recordings_of(lock, measurement, "test")
    seen, by, siblings, known_endpoints = set[str](), [], [], list[object]()
    for other in others:
        started = list(other.tables(network, started=True))
        if found := repeated_recordings(own, started, "search", "test"):
            seen.update(found)
            by.append(other.study)
        if repeated_recordings(own, other.tables(network, started=False), "test"):
            siblings.append(other.study)
        for theirs, name in started:
            known_endpoints += map(_essence, _endpoints_on(theirs, name))
    suggested = _suggested(lock, measurement, known_endpoints)
    return ledger.Exposure(seen=sorted(seen), by=by, siblings=siblings, suggested=suggested)


def _suggested(lock: Lock, measurement: str, known: list[object]) -> list[str]:
    return sorted(e.id for e in _endpoints_on(lock, measurement) if _essence(e) in known)


def _endpoints_on(lock: Lock, table: str) -> list[Endpoint]:
    return [e for e in lock.endpoints.items if table in lock.tables_of(e.from_)]


def _contents(lock: Lock, measurement: str) -> list[str]:
    contents = {item.id: item.content for item in lock.prompts}
    return [contents[name] for name in lock.tables[measurement].prompts]


def _essence(endpoint: Endpoint) -> object:
    return endpoint.value, endpoint.steps, endpoint.units, endpoint.statistic
