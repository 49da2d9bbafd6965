"""What would stop a study from reaching a reviewer, and cannot be undone once it is frozen."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from lawful_prereg.errors import show
from lawful_prereg.seal.layout import StudyPaths, frozen_studies
from lawful_prereg.spec.lock import Lock

TEXT_FILES = (".json", ".jsonl", ".csv", ".py")
"""Those of a bundle that are searched for private text."""
PRIVATE = "holds an access token or one of your folders' paths, and a bundle carries neither"
_DEVICE = re.compile(
    r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\..*)?", re.IGNORECASE
)
_FORBIDDEN = re.compile(r'[<>:"|?*\\\x00-\x1f]|[. ]$')


def is_private(root: Path, text: bytes) -> bool:
    """Whether text holds a Hugging Face token, or the path of the workspace or home folder."""
    folders = [str(folder / "_")[:-1] for folder in (root, Path.home()) if len(folder.parts) > 1]
    in_json = [folder.replace("\\", "\\\\") for folder in folders]
    if any(folder.encode() in text for folder in {*folders, *in_json}):
        return True
    return b"hf_" in text and bool(re.search(rb"\bhf_[A-Za-z0-9]{30,}", text))


def sharing_problems(paths: StudyPaths, lock: Lock, previous: Lock | None) -> list[str]:
    """What in a new lock would keep its study from being shared: private text, and file names that
    Windows or macOS cannot hold. Problems that the `previous` lock had are past mending, and are
    left out."""
    known = set(_problems(paths, previous)) if previous else set()
    return [problem for problem in _problems(paths, lock) if problem not in known]


def _problems(paths: StudyPaths, lock: Lock) -> Iterator[str]:
    """All of a lock's unportable names and private text, old or new."""
    yield from _unportable(_files(paths, lock))
    for other in frozen_studies(paths.root):
        if other != paths.study and other.lower() == paths.study.lower():
            yield (
                f"the study {other} is frozen already, and Windows and macOS would take "
                f"{paths.study} for it; rename the draft"
            )
    if is_private(paths.root, lock.model_dump_json().encode()):
        sources = {name: s.model_dump_json().encode() for name, s in lock.sources.items()}
        named = [name for name, text in sources.items() if is_private(paths.root, text)]
        for name in named or ["the model's config or a lens's corpus"]:
            yield f"{name}: {PRIVATE}; take it out, since frozen text cannot be taken back"
    for name in lock.files:
        path = paths.root / name
        if (
            name.endswith(TEXT_FILES)
            and path.is_file()
            and is_private(paths.root, path.read_bytes())
        ):
            yield f"{name}: {PRIVATE}; take it out, or give the path from the workspace's root"


def _files(paths: StudyPaths, lock: Lock) -> list[str]:
    """Every path that the study's own names lead to."""
    made = [paths.records / table for table in lock.tables]
    made += [paths.analysis / f"{endpoint.id}.csv" for endpoint in lock.endpoints.items]
    return [*lock.sources, *lock.files, *map(paths.name, made)]


def _unportable(files: Iterable[str]) -> Iterator[str]:
    """A problem for each path that Windows forbids, or that differs from another only in case or
    Unicode form."""
    spelt: dict[str, PurePosixPath] = {}
    for file in map(PurePosixPath, files):
        for path in [file, *file.parents][:-1]:
            if _DEVICE.fullmatch(path.name):
                yield f"{path}: Windows reserves the name {show(path.stem)}; choose another"
            elif found := _FORBIDDEN.search(path.name):
                yield f"{path}: Windows cannot hold a name with {show(found[0])} there; rename it"
            folded = unicodedata.normalize("NFC", str(path)).lower()
            first = spelt.setdefault(folded, path)
            if first != path:
                yield f"{first} and {path} are one name on Windows and macOS; rename one"
