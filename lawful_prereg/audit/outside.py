"""How far the reader need trust the author: published heads, signatures and timestamps."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from lawful_prereg.audit.findings import Audit
from lawful_prereg.seal import proofs
from lawful_prereg.seal.history import History
from lawful_prereg.spec import ledger
from lawful_prereg.spec.lock import Finding

LEVELS = ("self-attested", "signed", "timestamped")
CLOCK_SLACK = timedelta(minutes=10)


@dataclass(frozen=True)
class Trust:
    """What the reader brings."""

    signers: Path | None = None
    roots: Path | None = None


def check_head(history: History, head: str, audit: Audit) -> None:
    """A published head must be in the ledger, and vouch for the lock that gives the verdict."""
    entries = history.ledger.entries
    if (entry := history.ledger.find(head)) is None:
        audit.broken.append(
            f"{history.paths.name(history.paths.ledger)}: has no entry {head}; it was rolled back "
            "or rewritten since that head was published"
        )
    elif later := sorted({e.body.event for e in entries[entry.seq + 1 :]}):
        audit.notes.append(
            f"the given head is in the ledger, and after it come: {', '.join(later)}"
        )
        if entry.seq < _governing_entry(history).seq:
            _find_late_lock(history, audit)


def _governing_entry(history: History) -> ledger.Entry:
    locking = [e for e in history.ledger.entries if isinstance(e.body, ledger.Locking)]
    return locking[history.governing.version - 1]


def _find_late_lock(history: History, audit: Audit) -> None:
    """No waiver covers this finding, since the amendment could bring its own."""
    version = history.governing.version
    message = (
        f"the verdict is that of version {version}, which is later than the given head, so a run "
        "before it may have been discarded. Ask for a head that was published after the amendment "
        f"and before its run; `lawful diff {audit.study} --version {version}` shows what it changed"
    )
    finding = Finding(check="amended_after_head", subject=audit.study, message=message)
    is_old = all(lock.version_of("evidence") == 1 for lock in history.locks)
    (audit.later_findings if is_old else audit.findings).append(finding)


def check_proofs(history: History, trust: Trust, audit: Audit) -> None:
    """A proof vouches for the freeze if it was added before any start, and for the records if its
    subject comes after they were all sealed."""
    entries = history.ledger.entries
    checked = []
    begun = (e.seq for e in entries if isinstance(e.body, ledger.Start | ledger.Attach))
    first_start = next(begun, len(entries))
    locked = _governing_entry(history).seq
    levels = {"freeze": 0, "records": 0}
    for entry in entries:
        if not isinstance(proof := entry.body, ledger.Proof):
            continue
        path = history.paths.proofs / proof.file
        subject = history.ledger.find(proof.subject)
        trusted = trust.signers if proof.method == "signature" else trust.roots
        verify = proofs.signer_of if proof.method == "signature" else proofs.time_of
        says = verify(proof.subject, path, trusted) if trusted and subject else None
        covers = {
            "freeze": subject and locked <= subject.seq and entry.seq < first_start,
            "records": subject
            and not history.unsealed()
            and subject.seq >= history.last_result.seq,
        }
        if isinstance(says, datetime) and covers["freeze"] and _after(says, entries[first_start:]):
            covers["freeze"] = False
            audit.notes.append(
                f"{history.paths.name(path)} dates the freeze at {says}, after the ledger's own "
                "time for the first output, so it does not show that the freeze came first"
            )
        for part in levels:
            if says and covers[part]:
                levels[part] = max(levels[part], 1 if proof.method == "signature" else 2)
        checked.append(
            {"file": history.paths.name(path), "method": proof.method, "subject": proof.subject}
            | {"covers": [part for part in covers if covers[part]], "checked": bool(trusted)}
            | {"verified": says and str(says)}
        )
    vouched = {(found["method"], found["subject"]) for found in checked if found["verified"]}
    for found in checked:
        option = "--signers" if found["method"] == "signature" else "--roots"
        if not found["checked"]:
            audit.notes.append(f"{found['file']} counts only when checked against your {option}")
        elif (found["method"], found["subject"]) not in vouched:
            audit.broken.append(f"{found['file']}: does not verify against your {option}")
    for method, trusted in (("signature", trust.signers), ("timestamp", trust.roots)):
        if trusted and not any(found["method"] == method for found in checked):
            audit.notes.append(f"the study carries no {method}")
    audit.facts |= {
        "level": LEVELS[max(levels.values())],
        "levels": {part: LEVELS[level] for part, level in levels.items()},
        "proofs": checked,
    }


def _after(time: datetime, entries: list[ledger.Entry]) -> bool:
    try:
        return bool(entries) and time > datetime.fromisoformat(entries[0].time) + CLOCK_SLACK
    except (ValueError, TypeError, OverflowError):
        return True
