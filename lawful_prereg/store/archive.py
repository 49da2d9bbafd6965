"""A bundle: one zip file that holds a small workspace."""

import stat
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from lawful_prereg.errors import InvalidInput, Refused, show
from lawful_prereg.seal.canonical import read_json
from lawful_prereg.seal.layout import PARTIAL, StudyPaths, inside
from lawful_prereg.spec.base import repeated

INDEX = "bundle.json"
MAX_UNPACKED_BYTES = 32 << 30
MAX_MEMBERS = 200_000
MAX_EXPANSION = 200
"""Beyond its first 64 MiB, a bundle unpacks to at most this many times its size."""
_UNREADABLE = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, ValueError


def write_archive(path: Path, members: Mapping[str, Path | bytes]) -> None:
    """Members carry no owner and no time, so the same study always gives the same archive."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with zipfile.ZipFile(partial, "w") as archive:
            for name, source in sorted(members.items()):
                member = zipfile.ZipInfo(name)
                member.external_attr = (stat.S_IFREG | 0o644) << 16
                packed = name.endswith((".parquet", ".safetensors"))
                data = source if isinstance(source, bytes) else source.read_bytes()
                archive.writestr(
                    member, data, zipfile.ZIP_STORED if packed else zipfile.ZIP_DEFLATED
                )
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def unpacked(path: Path) -> Iterator[StudyPaths]:
    """The bundle's study, in a temporary workspace."""
    if not path.is_file():
        raise InvalidInput(f"there is no file {path}")
    with tempfile.TemporaryDirectory(prefix="lawful-") as folder:
        root = Path(folder)
        try:
            with zipfile.ZipFile(path) as archive:
                _require_safe(archive.infolist(), root, path.stat().st_size)
                archive.extractall(root)  # It reads no more of a member than its stated size.
            paths = StudyPaths(root, bundled_study(root))
        except InvalidInput as error:
            raise Refused(f"{path.name}: {error}") from None
        except _UNREADABLE as error:
            raise Refused(f"{path.name}: cannot be unpacked: {error}") from None
        yield paths


def bundled_study(root: Path) -> str:
    """The study of an unpacked bundle. The others in it are there only as its context."""
    index = read_json(root / INDEX, INDEX)
    if not isinstance(index, dict) or not isinstance(study := index.get("study"), str):
        raise InvalidInput(f"{INDEX} names no study")
    return study


def _require_safe(members: list[zipfile.ZipInfo], root: Path, size: int) -> None:
    limit = min(MAX_UNPACKED_BYTES, (64 << 20) + MAX_EXPANSION * size)
    if len(members) > MAX_MEMBERS:
        raise InvalidInput(f"it has {len(members):,} files; the limit is {MAX_MEMBERS:,}")
    if (total := sum(member.file_size for member in members)) > limit:
        raise InvalidInput(
            f"it would unpack to {total:,} bytes; the limit for its size is {limit:,}"
        )
    for member in members:
        inside(root, member.filename)
        if stat.S_ISLNK(member.external_attr >> 16):
            raise InvalidInput(f"{show(member.filename)} is a link, which could lead outside it")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InvalidInput(f"{show(member.filename)} is neither stored nor deflated")
    if twice := repeated(Path(member.filename).as_posix().lower() for member in members):
        raise InvalidInput(f"it holds {show(twice[0])} twice")
