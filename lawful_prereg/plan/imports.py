"""Finding the local files that a Python file imports, by reading them and never running them."""

import ast
import importlib.util
from collections.abc import Iterator
from pathlib import Path

from lawful_prereg.errors import InvalidInput
from lawful_prereg.measure.pinned_code import candidates
from lawful_prereg.seal.layout import inside


def local_files(root: Path, entry: str) -> list[str]:
    """`entry`, and each file under `root` that its imports lead to, directly or not."""
    files = [entry]
    package_of = {entry: ""}  # Against which a file's relative imports are resolved.
    for file in files:  # The list grows.
        for module in _imported(root, file, package_of[file]):
            parts = module.split(".")
            if parts[0] == "lawful_prereg":
                continue
            for depth in range(1, len(parts) + 1):  # Importing a.b imports a first.
                name = ".".join(parts[:depth])
                local = next((f for f in candidates(entry, name) if (root / f).is_file()), None)
                if local and local not in package_of:
                    is_package = local.endswith("/__init__.py")
                    package_of[local] = name if is_package else name.rpartition(".")[0]
                    files.append(local)
    return files


def _imported(root: Path, file: str, package: str) -> Iterator[str]:
    """The absolute dotted name of all that a file of `package` imports. `from a import b` gives
    `a.b`, whether or not that is a module."""
    try:
        tree = ast.parse(inside(root, file).read_bytes())
    except SyntaxError as error:
        raise InvalidInput(f"{file}: line {error.lineno}: {error.msg}") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            written = "." * node.level + (node.module or "")
            try:
                module = importlib.util.resolve_name(written, package)
            except ImportError:
                raise InvalidInput(
                    f"{file}: line {node.lineno}: import it by its plain name"
                ) from None
            yield from (f"{module}.{alias.name}" for alias in node.names)
