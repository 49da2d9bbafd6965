"""Which inputs a model had already read, worked out from all the ledgers of a workspace.

Prompts are compared by content, and models by their weights, so no renaming makes a cohort fresh.
Each `start` cites the heads of the other ledgers, so the order of two studies needs no clock.
"""

from collections.abc import Sequence

from lawful_prereg.audit.neighbours import Damaged, Neighbour, subject_of
from lawful_prereg.audit.questions import same_question
from lawful_prereg.audit.recordings import inputs_of, recordings_of, repeated_recordings
from lawful_prereg.checks.leakage import fitting_texts
from lawful_prereg.checks.overlap import nearest
from lawful_prereg.checks.repeats import repeats
from lawful_prereg.spec import ledger
from lawful_prereg.spec.endpoints import Endpoint
from lawful_prereg.spec.lock import Lock
from lawful_prereg.spec.protocol import NEAR_DUPLICATE

Tables = list[tuple[Lock, str]]


def unknown_exposure(lock: Lock, damaged: list[Damaged]) -> list[str]:
    """A problem for each damaged study that may have run some of this lock's inputs."""
    return [
        f"{other.study} may have run these {inputs_of(lock)}, and cannot be read: "
        f"{other.problems[0]}"
        for other in damaged
        if not other.locks or any(exposure(lock, name, [other]).seen for name in lock.tables)
    ]


def exposure(
    lock: Lock, measurement: str, others: Sequence[Neighbour | Damaged], rule: int | None = None
) -> ledger.Exposure:
    """What the others had done with a table's inputs, by the lock's rule or by version `rule`."""
    rule = rule or lock.version_of("exposure")
    if (subject := subject_of(lock, measurement, rule)) is None:
        return ledger.Exposure()
    seen = set[str]()
    by = []
    siblings = []
    earlier = Tables()
    for other in others:
        started = list(other.tables(subject, started=True, rule=rule))
        frozen = other.tables(subject, started=False, rule=rule)
        tested = [(theirs, name) for theirs, name in frozen if theirs.tables[name].use == "test"]
        if found := _repeated(lock, measurement, started, rule, fitting=True):
            seen.update(found)
            by.append(other.study)
        is_test = lock.tables[measurement].use == "test"
        if is_test and _repeated(lock, measurement, tested, rule, fitting=False):
            siblings.append(other.study)
        earlier += started
    suggested = _suggested(lock, measurement, earlier, rule)
    return ledger.Exposure(seen=sorted(seen), by=by, siblings=siblings, suggested=suggested)


def _repeated(lock: Lock, name: str, others: Tables, rule: int, fitting: bool) -> list[str]:
    """The table's inputs that other tables have. With `fitting`, all that those read counts."""
    table = lock.tables[name]
    if table.model:
        sets = {tuple(theirs.contents(other)) for theirs, other in others}
        for theirs, other in others if fitting else ():
            run = theirs.tables[other]
            sets.update(tuple(fitting_texts(theirs, [recipe])) for recipe in run.directions)
            sets.add(tuple(run.texts))
        ids = table.prompts
        return [ids[place] for place in _repeated_prompts(lock, name, sets, rule)]
    if table.provenance == "code":
        return [name] if _call(lock, name) in [_call(*other) for other in others] else []
    uses = ("search", "test") if fitting else ("test",)
    return repeated_recordings(recordings_of(lock, name, "test"), others, *uses)


def _repeated_prompts(lock: Lock, name: str, sets: set[tuple[str, ...]], rule: int) -> set[int]:
    # A study can make the rule stricter for itself, but not laxer.
    threshold = min(lock.protocol.leakage.near_duplicate, NEAR_DUPLICATE)
    texts = lock.contents(name)
    if rule == 1:
        scores = nearest(texts, sorted(set().union(*sets)))[0]
        return {place for place, score in enumerate(scores) if score >= threshold}
    return {place for known in sets for place in repeats(texts, known, threshold)}


def _call(lock: Lock, name: str) -> object:
    """What a function is given, if it reads neither prompts nor rows."""
    spec = lock.measurement(name).dump()
    return spec["function"], spec["arguments"], [axis.keys for axis in lock.tables[name].axes]


def _suggested(lock: Lock, name: str, earlier: Tables, rule: int) -> list[str]:
    """The endpoints whose like an earlier study had output for."""

    def essence(endpoint: Endpoint) -> object:
        if rule == 1:
            return endpoint.value, endpoint.steps, endpoint.units, endpoint.statistic
        return endpoint.value

    known = [
        essence(endpoint)
        for other in earlier
        if rule == 1 or same_question(lock, name, *other)
        for endpoint in _endpoints_on(*other)
    ]
    return sorted(e.id for e in _endpoints_on(lock, name) if essence(e) in known)


def _endpoints_on(lock: Lock, table: str) -> list[Endpoint]:
    return [e for e in lock.endpoints.items if table in lock.tables_of(e.from_)]
