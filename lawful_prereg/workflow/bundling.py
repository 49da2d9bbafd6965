"""`bundle`: one archive with all that a reviewer needs."""

import re
from pathlib import Path
from typing import Any

from lawful_prereg.audit.outside import Trust
from lawful_prereg.audit.study import Auditor
from lawful_prereg.endpoints.analysis import require_intact
from lawful_prereg.endpoints.outputs import analysis_files
from lawful_prereg.errors import InvalidInput, Refused
from lawful_prereg.seal.canonical import digest_file, pretty
from lawful_prereg.seal.history import History
from lawful_prereg.seal.layout import StudyPaths, inside, make_folder
from lawful_prereg.store.archive import INDEX, write_archive
from lawful_prereg.workflow.folders import GITATTRIBUTES, output_path

_README = """This is a preregistered study, made with lawful_prereg. With that installed:

    lawful audit BUNDLE.zip             integrity, chronology, leakage and exposure
    lawful analyze BUNDLE.zip --check   rebuild every statistic from the raw records
    lawful replay BUNDLE.zip            recompute a sample of the records (needs the model)
"""


def bundle(paths: StudyPaths, file: Path, force: bool) -> dict[str, Any]:
    """The study, those that it builds on, and the locks and ledgers of its siblings."""
    if file.suffix.lower() != ".zip":
        raise InvalidInput(f"{file.name}: the name must end in .zip")
    auditor, history = Auditor(Trust()), History(paths)
    require_intact(history)
    if broken := auditor.audit(paths).broken:
        raise Refused(*broken)
    members: dict[str, Path | bytes] = {}
    related = set()
    for study, audit in auditor.done.items():
        members |= _whole(each := History(StudyPaths(paths.root, study)), audit.results)
        related |= {*audit.siblings, *each.exposed_by()}
    for study in related - auditor.done.keys():
        if (other := StudyPaths(paths.root, study)).frozen.exists():
            members |= _frozen(History(other))
        else:
            related.remove(study)
    members |= {
        INDEX: pretty({"kind": "bundle", "format": 1, "study": paths.study}),
        "README.txt": _README.encode(),
        ".gitattributes": GITATTRIBUTES.encode(),
    }
    _require_nothing_private(paths.root, members)
    make_folder((target := output_path(paths.root, file)).parent)
    write_archive(target, members)
    done = {"file": str(file), "files": len(members), "digest": digest_file(target)}
    return done | {"studies": sorted(related | auditor.done.keys()), "head": history.ledger.head}


def _frozen(history: History) -> dict[str, Path | bytes]:
    paths = history.paths
    files = [paths.ledger, *(paths.lock(lock.version) for lock in history.locks)]
    files += [file for file in history.committed() if file.parent == paths.proofs]
    return {paths.name(file): file for file in files}


def _whole(history: History, results: dict[str, Any]) -> dict[str, Path | bytes]:
    paths = history.paths
    members = _frozen(history) | {paths.name(file): file for file in history.committed()}
    members |= {Path(n).as_posix(): pretty(s.content) for n, s in history.lock.sources.items()}
    members |= {Path(name).as_posix(): inside(paths.root, name) for name in history.lock.files}
    for name in (*map(paths.name, history.withheld()), *history.lock.withheld):
        del members[name]
    if results:
        rebuilt = analysis_files(results)
        members |= {paths.name(paths.analysis / name): data for name, data in rebuilt.items()}
    return members


def _require_nothing_private(root: Path, members: dict[str, Path | bytes]) -> None:
    """The harness writes no such thing, but a user's own text may hold one."""
    folders = [str(folder / "_")[:-1] for folder in (root, Path.home()) if len(folder.parts) > 1]
    spellings = [re.escape(folder.replace("\\", "\\\\")) for folder in folders]
    private = re.compile("|".join([r"\bhf_[A-Za-z0-9]{30,}", *spellings]).encode())
    for name, source in sorted(members.items()):
        if name.endswith((".json", ".jsonl", ".csv", ".py")) and private.search(
            source if isinstance(source, bytes) else source.read_bytes()
        ):
            raise InvalidInput(
                f"{name}: holds an access token or one of your folders' paths, and a bundle "
                "carries neither. A pinned file can be amended, but frozen text cannot be taken "
                "back: if that may be seen, share the workspace itself"
            )
