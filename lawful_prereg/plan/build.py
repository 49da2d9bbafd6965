"""From a draft to its lock, refusing at once all that can be refused."""

from dataclasses import dataclass
from typing import Any

from lawful_prereg.checks.design import aliasing_notes, design_findings
from lawful_prereg.checks.leakage import inspect_leakage, waive
from lawful_prereg.checks.rehearsal import rehearse
from lawful_prereg.errors import InvalidInput, Leakage, Problems
from lawful_prereg.plan.draft import read_draft
from lawful_prereg.plan.measured import binding, resolve_measured
from lawful_prereg.seal.history import History
from lawful_prereg.seal.layout import StudyPaths
from lawful_prereg.spec.endpoints import EndpointSet
from lawful_prereg.spec.lock import Attempt, Finding, Lock
from lawful_prereg.spec.unions import readable
from lawful_prereg.stats import METHODS


@dataclass(frozen=True)
class Plan:
    lock: Lock
    endpoints: dict[str, dict[str, Any]]
    """What the rehearsal found of each."""
    tokens: dict[str, Any]
    overlap: list[dict[str, Any]]
    notes: list[str]


def build_plan(paths: StudyPaths, history: History | None = None) -> Plan:
    """The first lock or, given the study's history, the next."""
    problems = Problems()
    draft = read_draft(paths, problems)
    problems.raise_any()
    protocol, locks = draft.protocol, history.locks if history else []
    measured, tokens = resolve_measured(draft, locks[-1] if locks else None, problems)
    tables = readable(measured["tables"])
    failed = {measurement.id for measurement in protocol.measurements} - tables.keys()
    endpoints = _without(draft.endpoints, failed)
    rehearsal = rehearse(endpoints, tables, problems, measured["prompts"], measured["cohorts"])
    design = waive(design_findings(endpoints.items, tables, rehearsal, problems), protocol.waivers)
    for finding in design:
        if not finding.waived:
            problems.add(_refusal(finding))
    lock = Lock(
        study=paths.study,
        version=len(locks) + 1,
        parent=history.digests[-1] if history else None,
        protocol=protocol,
        endpoints=endpoints,
        carried={name: context.carried for name, context in sorted(rehearsal.contexts.items())},
        methods=METHODS,
        findings=design,
        development=draft.development,
        attempts={
            name: _attempt(name, binding(draft, measured, name), locks)
            for name in measured["tables"]
        },
        sources=draft.sources,
        **measured,
    )
    leakage, overlap = inspect_leakage(lock, paths.root)
    blocking = [_refusal(f) for f in leakage if not f.waived and protocol.role == "confirmatory"]
    if problems.found:
        raise InvalidInput(*problems.found, *blocking)
    if blocking:
        raise Leakage(*blocking)
    notes = sorted({note for table in tables.values() for note in aliasing_notes(table)})
    lock = lock.model_copy(update={"findings": design + leakage})
    return Plan(lock, rehearsal.reports, tokens, overlap, notes)


def _without(endpoints: EndpointSet, measurements: set[str]) -> EndpointSet:
    """What can still be rehearsed when some measurements could not be planned."""
    if not measurements:
        return endpoints
    return EndpointSet(items=[e for e in endpoints.items if not e.measurements() & measurements])


def _attempt(measurement: str, binding: str, locks: list[Lock]) -> Attempt:
    earlier = [lock.attempts[measurement] for lock in locks if measurement in lock.attempts]
    same = [attempt for attempt in earlier if attempt.binding == binding]
    number = max((attempt.number for attempt in earlier), default=0) + 1
    return same[0] if same else Attempt(number=number, binding=binding)


def _refusal(finding: Finding) -> str:
    waiver = f'{{"check": "{finding.check}", "subject": "{finding.subject}", "reason": "..."}}'
    return f"{finding}. To accept this, add {waiver} to the protocol's waivers"
