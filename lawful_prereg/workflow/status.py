"""`status` and `diff`: where each study stands. Both read JSON only, and so are quick."""

from typing import Any

from lawful_prereg.errors import InvalidInput, Refused
from lawful_prereg.seal.canonical import MAX_LOCK_BYTES, read_json
from lawful_prereg.seal.history import History
from lawful_prereg.seal.layout import StudyPaths, files_under
from lawful_prereg.seal.pins import draft_changes, lock_changes


def status(paths: StudyPaths) -> dict[str, Any]:
    study = paths.study

    def stands(state: str, command: str | None, **more: Any) -> dict[str, Any]:
        return {"study": study, "state": state, "next": command and f"lawful {command}"} | more

    if paths.draft.exists() and not paths.frozen.exists() and not files_under(paths.records):
        return stands("draft", f"freeze {study}")
    try:
        history = History(paths)
    except Refused as error:
        return stands("broken", f"audit {study}", problems=error.problems)
    lock, known = history.lock, {"version": history.lock.version, "head": history.ledger.head}
    if any(draft_changes(paths, lock)):
        return stands("edited since the freeze", f"diff {study}", **known)
    if due := history.unsealed():
        state = "frozen" if history.state == "nothing run" else "run in part"
        attached = all(lock.tables[name].provenance == "attached" for name in due)
        return stands(
            state, f"attach {study} {due[0]} FILE" if attached else f"run {study}", **known
        )
    try:
        results = read_json(paths.analysis / "results.json", "results.json", MAX_LOCK_BYTES)
        if results["head"] == history.last_result.digest:
            shown = ("verdict", "confirmatory", "evidence", "waivers", "siblings")
            return stands("analyzed", f"audit {study}", **known, **{k: results[k] for k in shown})
    except (InvalidInput, KeyError, TypeError):
        pass  # Whatever is there, `analyze` rebuilds it.
    return stands("sealed", f"analyze {study}", **known)


def diff(paths: StudyPaths, version: int | None) -> dict[str, Any]:
    history = History(paths)
    if version is None:
        changes = list(draft_changes(paths, history.lock))
    elif 2 <= version <= len(history.locks):
        changes = lock_changes(*history.locks[version - 2 : version])
    else:
        raise InvalidInput(f"no amendment made version {version}; the last is {len(history.locks)}")
    return {"study": paths.study, "version": version or history.lock.version, "changes": changes}
