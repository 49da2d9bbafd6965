"""What a lock pins outside itself: the draft's files, and other files of the workspace."""

from collections.abc import Iterator
from typing import Any

from lawful_prereg.errors import InvalidInput
from lawful_prereg.seal.canonical import (
    differences,
    digest_file,
    digest_json,
)
from lawful_prereg.seal.layout import StudyPaths, inside
from lawful_prereg.seal.sources import source_content
from lawful_prereg.spec.lock import Lock, Source

_CHANGES_STORED = 1000


def read_source(paths: StudyPaths, name: str) -> Source:
    content = source_content(paths, name)
    return Source(digest=digest_json(content), content=content)


def draft_changes(paths: StudyPaths, lock: Lock) -> Iterator[str]:
    """Each field of the protocol and manifests, and each pinned file, that is not as frozen."""
    for name, frozen in lock.sources.items():
        try:
            source = read_source(paths, name)
        except InvalidInput as error:
            yield from error.problems
            continue
        if source.digest != frozen.digest:
            lines = list(differences(frozen.content, source.content)) or ["has changed"]
            yield from (f"{name}: {line}" for line in lines)
    yield from pinned_file_changes(paths, lock)


def pinned_file_changes(paths: StudyPaths, lock: Lock) -> Iterator[str]:
    for name, digest in lock.files.items():
        try:
            if not (path := inside(paths.root, name)).is_file():
                yield from [f"{name}: the pinned file is missing"] * (name not in lock.withheld)
            elif digest_file(path) != digest:
                yield f"{name}: the pinned file has changed"
        except InvalidInput as error:
            yield from error.problems


def lock_changes(before: Lock, after: Lock) -> list[str]:
    """What an amendment changed. The ledger stores these lines, and `audit` derives them again,
    so their wording is part of the ledger's format."""

    def inputs(lock: Lock) -> dict[str, Any]:
        models = {
            f"model {model.id}" + f" as {alias}" * (len(lock.models) > 1): {
                name: f.canonical or f.digest for name, f in model.files.items()
            }
            for alias, model in lock.models.items()
        }
        chosen = {f"{k.selection} of {k.study}": k.chosen for k in lock.links if k.selection}
        sources = {name: source.content for name, source in lock.sources.items()}
        return sources | lock.files | models | chosen

    old, new, lines = inputs(before), inputs(after), []
    for name in sorted(old.keys() | new.keys()):
        if name in old and name in new:
            lines += [f"{name}: {line}" for line in differences(old[name], new[name])]
        else:
            lines.append(f"{name}: {'added' if name in new else 'removed'}")
    for method in sorted(before.methods.keys() | after.methods.keys()):
        if (was := before.version_of(method)) != (now := after.version_of(method)):
            lines.append(f"the version of {method}: was {was}, is now {now}")
    more = len(lines) - _CHANGES_STORED
    return lines[:_CHANGES_STORED] + [f"... and {more} more, which the locks hold"] * (more > 0)
