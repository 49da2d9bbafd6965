"""`status`: where a study stands.

It is a summary, and quick in a workspace of many studies: it checks the ledger's chain, but takes
the lock, records and results as it finds them. `audit` verifies those.
"""

import json
from pathlib import Path
from typing import Any

from lawful_prereg.errors import InvalidInput, Refused, hint
from lawful_prereg.seal.canonical import MAX_LOCK_BYTES, digest_file, read_text
from lawful_prereg.seal.layout import StudyPaths, all_studies, files_under, inside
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


def status(paths: StudyPaths) -> dict[str, Any]:
    study, known = paths.study, dict[str, Any]()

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
    if _edited(paths, lock):
        return stands("edited since the freeze", f"diff {study}")
    if due:
        begun = any(getattr(body, "chunk", None) is not None for body in bodies)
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
            return stands("analyzed", f"audit {study}", **{key: results[key] for key in _SHOWN})
    except _UNREADABLE:
        pass  # Whatever is there, `analyze` rebuilds it.
    return stands("sealed", f"analyze {study}")


def _edited(paths: StudyPaths, lock: dict[str, Any]) -> bool:
    try:
        own = {name: d for name, d in lock["files"].items() if not name.startswith("records/")}
        return any(
            source_content(paths, name) != source["content"]
            for name, source in lock["sources"].items()
        ) or any(digest_file(inside(paths.root, name)) != digest for name, digest in own.items())
    except _UNREADABLE:
        return True


def workspace_status(root: Path, study: str | None) -> dict[str, Any]:
    """The state of one study, or of each."""
    studies = [study] if study else all_studies(root)
    return {"studies": [status(StudyPaths(root, name)) for name in studies]}
