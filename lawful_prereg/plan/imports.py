"""Finding the local files that a Python file imports, by reading them and never running them."""

import ast
import importlib.util
from collections.abc import Iterator
from pathlib import Path

from lawful_prereg.errors import InvalidInput
from lawful_prereg.measure.pinned_code import candidates
from lawful_prereg.seal.layout import inside


def local_files(root: Path, entry: str) -> list[str]:
    """`entry`, and each file of the workspace that its import statements lead to."""
    found = [(entry, "")]
    for file, package in found:
        for module in _imported(root, file, package):
            parts = module.split(".")
            for name in (".".join(parts[: count + 1]) for count in range(len(parts))):
                local = next((f for f in candidates(entry, name) if (root / f).is_file()), None)
                if local and parts[0] != "lawful_prereg" and local not in dict(found):
                    found.append(
                        (local, name if local.endswith("/__init__.py") else name.rpartition(".")[0])
                    )
    return [file for file, _ in found]


def _imported(root: Path, file: str, package: str) -> Iterator[str]:
    try:
        tree = ast.parse(inside(root, file).read_bytes())
    except SyntaxError as error:
        raise InvalidInput(f"{file}: line {error.lineno}: {error.msg}") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            try:
                module = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), package
                )
            except ImportError:
                raise InvalidInput(
                    f"{file}: line {node.lineno}: import it by its plain name"
                ) from None
            yield from (f"{module}.{alias.name}" for alias in node.names)
