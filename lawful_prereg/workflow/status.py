"""`status`: where a study stands.

It is a summary, and quick in a workspace of many studies: it checks the ledger's chain, but takes
the lock, records and results as it finds them. `audit` verifies those.
"""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lawful_prereg.errors import InvalidInput, Refused, Unreadable, hint
from lawful_prereg.seal.canonical import MAX_LOCK_BYTES, has_digest, read_text
from lawful_prereg.seal.layout import (
    StudyPaths,
    all_studies,
    files_under,
    frozen_studies,
    inside,
    misnamed_drafts,
)
from lawful_prereg.seal.ledger import Ledger
from lawful_prereg.seal.sources import source_content
from lawful_prereg.spec import ledger as events

_SHOWN = ("verdict", "confirmatory", "evidence", "waivers", "siblings")
_UNREADABLE = (
    InvalidInput,
    OSError,
    ValueError,
    KeyError,
    TypeError,
    AttributeError,
    RecursionError,
)


def status(paths: StudyPaths, ledgers: Callable[[], list[Ledger | None]]) -> dict[str, Any]:
    """`ledgers` gives those of the whole workspace, with None for one that cannot be read."""
    study = paths.study
    known = dict[str, Any]()

    def stands(state: str, command: str, **more: Any) -> dict[str, Any]:
        return {"study": study, "state": state, "next": f"lawful {command}"} | known | more

    if not paths.frozen.exists() and not files_under(paths.records):
        if not paths.draft.exists():
            raise InvalidInput(f"there is no study {study}; {hint(study, all_studies(paths.root))}")
        return stands("draft", f"freeze {study}")
    try:
        ledger = Ledger.read(paths.ledger, study, paths.name(paths.ledger))
    except Refused as error:
        return stands("broken", f"audit {study}", problems=error.problems)
    except Unreadable as error:
        return stands("unreadable", f"audit {study}", problems=error.problems)
    bodies = [entry.body for entry in ledger.entries]
    version = sum(isinstance(body, events.Locking) for body in bodies)
    known |= {"version": version, "head": ledger.head}
    sealed = {
        (b.measurement, b.attempt) for b in bodies if isinstance(b, events.Seal | events.Attach)
    }
    try:
        lock = json.loads(read_text(paths.lock(version), "the lock", MAX_LOCK_BYTES))
        due = [
            name for name, own in lock["attempts"].items() if (name, own["number"]) not in sealed
        ]
        ratings = {m["id"] for m in lock["protocol"]["measurements"] if m["kind"] == "rating"}
        due.sort(key=ratings.__contains__)
        attached = all(lock["tables"][name]["provenance"] == "attached" for name in due)
    except _UNREADABLE:
        problem = f"{paths.name(paths.lock(version))}: cannot be read"
        return stands("broken", f"audit {study}", problems=[problem])
    moved_on = _sources_edited(paths, lock)
    if _files_edited(paths, lock) or (moved_on and due):
        return stands("edited since the freeze", f"diff {study}")
    if moved_on:
        known["problems"] = [f"its draft has moved on; `lawful diff {study}` shows how"]
    if due:
        begun = any(isinstance(body, events.Stored) and body.chunk is not None for body in bodies)
        command = f"attach {study} {due[0]} FILE" if attached else f"run {study}"
        blinded = {(b.measurement, b.attempt) for b in bodies if isinstance(b, events.Blind)}
        if (
            attached
            and due[0] in ratings
            and (due[0], lock["attempts"][due[0]]["number"]) not in blinded
        ):
            command = f"blind {study} {due[0]} FOLDER"
        return stands("run in part" if begun else "frozen", command)
    try:
        results = json.loads(read_text(paths.analysis / "results.json", "results", MAX_LOCK_BYTES))
        if results["head"] == ledger.last_result.digest:
            shown = {key: results[key] for key in _SHOWN}
            shown["averaged_over"] = results.get("averaged_over", {})
            # The first rule for labels takes no account of other studies' order.
            minds_order = lock["methods"].get("evidence", 1) > 1
            if minds_order and any(_may_be_unordered(ledger, other) for other in ledgers()):
                shown |= _in_workspace(paths, results)
            return stands("analyzed", f"audit {study}") | shown
    except _UNREADABLE:
        pass  # Whatever is there, `analyze` rebuilds it.
    return stands("sealed", f"analyze {study}")


def _starts(ledger: Ledger) -> list[tuple[int, events.Start]]:
    return [(e.seq, e.body) for e in ledger.entries if isinstance(e.body, events.Start)]


def _may_be_unordered(own: Ledger, other: Ledger | None) -> bool:
    """Whether two ledgers each have a start that does not know of the other's. Most do not, and
    then no lock need be parsed."""

    def knows(start: events.Start, ledger: Ledger, seq: int) -> bool:
        cited = ledger.find(start.others.get(ledger.study, ""))
        return cited is not None and cited.seq >= seq

    if other is None:
        return True
    return other.head != own.head and any(
        not knows(ours, other, their_seq) and not knows(theirs, own, our_seq)
        for our_seq, ours in _starts(own)
        for their_seq, theirs in _starts(other)
    )


def _in_workspace(paths: StudyPaths, results: dict[str, Any]) -> dict[str, Any]:
    from lawful_prereg.audit.standing import in_workspace
    from lawful_prereg.seal.history import History

    try:
        return in_workspace(History(paths), results)
    except Refused as error:
        return {"state": "broken", "problems": error.problems}


def _ledger_of(paths: StudyPaths) -> Ledger | None:
    try:
        return Ledger.read(paths.ledger, paths.study, paths.name(paths.ledger))
    except (Refused, InvalidInput):
        return None


def _sources_edited(paths: StudyPaths, lock: dict[str, Any]) -> bool:
    try:
        quoted = lock["sources"].items()
        return any(source_content(paths, name) != source["content"] for name, source in quoted)
    except _UNREADABLE:
        return True


def _files_edited(paths: StudyPaths, lock: dict[str, Any]) -> bool:
    try:
        own = {name: d for name, d in lock["files"].items() if not name.startswith("records/")}
        return not all(has_digest(inside(paths.root, name), d) for name, d in own.items())
    except _UNREADABLE:
        return True


def workspace_status(root: Path, study: str | None) -> dict[str, Any]:
    """The state of one study, or of each."""

    @functools.cache
    def ledgers() -> list[Ledger | None]:
        return [_ledger_of(StudyPaths(root, name)) for name in frozen_studies(root)]

    if study:
        return {"studies": [status(StudyPaths(root, study), ledgers)]}
    studies = [status(StudyPaths(root, name), ledgers) for name in all_studies(root)]
    return {"studies": studies + [_misnamed(file) for file in misnamed_drafts(root)]}


def _misnamed(file: str) -> dict[str, Any]:
    problem = f"rename protocols/{file}: a draft is NAME.json, of letters, digits, '-' and '_'"
    return {"study": file, "state": "misnamed", "next": "lawful status", "problems": [problem]}
