"""Which prompts a model had already read, worked out from all the ledgers of a workspace.

Prompts are compared by content, and models by their weights, so no renaming makes a cohort fresh.
Each `start` cites the heads of the other ledgers, so the order of two studies needs no clock.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from lawful_prereg.audit.recordings import network_of, recordings_of, repeated_recordings
from lawful_prereg.checks.leakage import fitting_texts
from lawful_prereg.checks.overlap import nearest
from lawful_prereg.errors import LawfulError, Refused
from lawful_prereg.seal.history import History
from lawful_prereg.seal.layout import StudyPaths, frozen_studies
from lawful_prereg.spec import ledger
from lawful_prereg.spec.endpoints import Endpoint
from lawful_prereg.spec.lock import Lock, PinnedModel
from lawful_prereg.spec.protocol import NEAR_DUPLICATE


@dataclass(frozen=True)
class Neighbour:
    """Another study, as it stood when its ledger had `length` entries."""

    history: History
    length: int

    @property
    def study(self) -> str:
        return self.history.paths.study

    @property
    def head(self) -> str:
        return self.history.ledger.entries[self.length - 1].digest

    def tables(self, model: PinnedModel | str, started: bool) -> Iterator[tuple[Lock, str]]:
        """Its measurements on a language model, or on the network with these weights: those that
        were started, or all that were frozen."""
        for entry in self.history.ledger.entries[: self.length]:
            if isinstance(entry.body, ledger.Start if started else ledger.Locking):
                lock = self.history.locks[entry.body.version - 1]
                for name in getattr(entry.body, "exposure", lock.tables):
                    if isinstance(model, str):
                        same = network_of(lock) == model
                    else:
                        key = lock.tables[name].model
                        same = key is not None and same_model(lock.models[key], model)
                    if same:
                        yield lock, name


def same_model(one: PinnedModel, other: PinnedModel) -> bool:
    from_hub = one.commit is not None and other.commit is not None
    return one.weights == other.weights or (from_hub and one.id.lower() == other.id.lower())


def neighbours(paths: StudyPaths, lock: Lock) -> list[Neighbour]:
    """The workspace's other frozen studies on this lock's models."""
    found, network = [], network_of(lock)
    models: list[PinnedModel | str] = [network] if network else [*lock.models.values()]
    for study in frozen_studies(paths.root) if models else []:
        if study != paths.study:
            try:
                history = History(StudyPaths(paths.root, study))
            except LawfulError as error:
                cause = f"what {study} has run cannot be read, so exposure is unknown:"
                raise Refused(cause, *error.problems) from None
            neighbour = Neighbour(history, len(history.ledger.entries))
            if any(any(neighbour.tables(model, started=False)) for model in models):
                found.append(neighbour)
    return found


def exposure(lock: Lock, measurement: str, others: list[Neighbour]) -> ledger.Exposure:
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
    lock: Lock, measurement: str, network: str, others: list[Neighbour]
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
