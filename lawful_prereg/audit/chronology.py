"""The order of events, within a study and between studies."""

from collections.abc import Iterator
from typing import Any

from lawful_prereg.audit.exposure import Neighbour, exposure, neighbours
from lawful_prereg.audit.findings import Audit
from lawful_prereg.audit.recordings import inputs_of
from lawful_prereg.checks.leakage import waive
from lawful_prereg.endpoints.evidence import exposure_of
from lawful_prereg.seal.history import History
from lawful_prereg.spec import ledger
from lawful_prereg.spec.lock import Finding


def timeline(history: History) -> list[dict[str, Any]]:
    """Every entry but the parts. The times are what the author's clock said."""

    def detail(body: ledger.Event) -> str:
        match body:
            case ledger.Amend():
                return f"version {body.version}, with {body.existing}: {body.reason}"
            case ledger.Freeze() | ledger.Start():
                return f"version {body.version}"
            case ledger.Recheck():
                return f"{body.measurement} resumed with other {', '.join(body.changed)}"
            case ledger.Proof():
                return body.method
        return str(getattr(body, "measurement", ""))

    return [
        {"time": e.time, "event": e.body.event, "detail": detail(e.body), "head": e.digest}
        for e in history.ledger.entries
        if not isinstance(e.body, ledger.Part)
    ]


def check_exposure(history: History, audit: Audit) -> None:
    """Work each start's exposure out again, and look for studies that it did not know of."""
    lock = history.governing
    others, findings = neighbours(history.paths, lock), []
    for name, table in lock.tables.items():
        now = exposure(lock, name, others)
        begun, recorded = history.progress(name, lock).begun, exposure_of(history, lock, name)
        audit.siblings += now.siblings + (recorded.siblings if recorded else [])
        messages = []
        if begun and recorded and isinstance(begun.body, ledger.Start):
            then = list(_as_cited(begun.body, others, audit))
            derived = exposure(lock, name, then)
            if {*derived.by} - {*recorded.by} or {*derived.seen} - {*recorded.seen}:
                audit.broken.append(
                    f"{history.paths.name(history.paths.ledger)}: line {begun.seq + 1} leaves out "
                    f"that {', '.join(derived.by)} had run these {inputs_of(lock)}"
                )
            later = {entry.digest for entry in history.ledger.entries[begun.seq :]}
            unordered = [_before(other, history.paths.study, later) for other in others]
            messages += [
                f"{study} ran these {inputs_of(lock)}, and nothing shows that it did so after "
                "this study"
                for study in sorted({*exposure(lock, name, unordered).by} - {*recorded.by})
            ]
        if (known := recorded or now).seen:
            by = ", ".join(known.by)
            messages.append(
                f"{len(known.seen)} test {inputs_of(lock)} had been run on this model by {by}"
            )
        if lock.protocol.role == "confirmatory" and table.use == "test":
            findings += [Finding(check="exposure", subject=name, message=m) for m in messages]
    audit.findings += waive(findings, lock.protocol.waivers)


def _as_cited(start: ledger.Start, others: list[Neighbour], audit: Audit) -> Iterator[Neighbour]:
    present = {other.study: other.history for other in others}
    for study, head in start.others.items():
        if study not in present:
            audit.notes.append(f"{study} was on the same model at the start, and is not here")
        elif (entry := present[study].ledger.find(head)) is None:
            name = present[study].paths.name(present[study].paths.ledger)
            audit.broken.append(f"{name}: lacks the entry {head}, which {audit.study} cites")
        else:
            yield Neighbour(present[study], entry.seq + 1)


def _before(other: Neighbour, study: str, heads: set[str]) -> Neighbour:
    """Another study up to its first start that cites one of these heads, and so came later."""
    for entry in other.history.ledger.entries:
        if isinstance(entry.body, ledger.Start) and entry.body.others.get(study) in heads:
            return Neighbour(other.history, entry.seq)
    return other
