"""Making and finding workspaces."""

from pathlib import Path

from lawful_prereg.errors import InvalidInput
from lawful_prereg.seal.layout import FOLDERS, SCRATCH, make_folder, write_whole

GITATTRIBUTES = "".join(f"{folder}/** -text\n" for folder in FOLDERS) + "*.safetensors -text\n"


def init(root: Path) -> None:
    for folder in FOLDERS:
        make_folder(root / folder)
    protect_line_ends(root)


def protect_line_ends(root: Path) -> None:
    """Tell Git to convert no line end in what is hashed, and to ignore the scratch folder."""
    for name, wanted in ((".gitattributes", GITATTRIBUTES), (".gitignore", f"{SCRATCH}/\n")):
        had = (root / name).read_bytes() if (root / name).exists() else b""
        if lacking := [
            line for line in wanted.encode().splitlines() if line not in had.splitlines()
        ]:
            gap = b"\n" if had and not had.endswith(b"\n") else b""
            write_whole(root / name, had + gap + b"\n".join(lacking) + b"\n")


def find_root(start: Path) -> Path:
    """The nearest folder, at or above `start`, that holds `protocols/`."""
    if not (start := start.expanduser().resolve()).is_dir():
        raise InvalidInput(f"there is no folder {start}")
    for folder in (start, *start.parents):
        if (folder / "protocols").is_dir() or (folder / "bundle.json").is_file():
            return folder
    raise InvalidInput(f"{start} is not in a workspace; make one with `lawful init`")


def output_path(root: Path, file: Path) -> Path:
    """Where a user's copy may go: anywhere but among the files that are audited."""
    target = file.resolve()
    for folder in ("protocols", "records", "analysis"):
        depth = len(target.parts) - len(root.parts)
        if target.is_relative_to(root / folder) and (depth > 2 or folder != "analysis"):
            raise InvalidInput(f"{file}: {folder}/ holds only what the ledger accounts for")
    if target.is_dir():
        raise InvalidInput(f"{file}: is a folder")
    return target
