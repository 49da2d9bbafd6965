"""Freeze, run, rebuild and audit preregistered interpretability studies."""

from typing import TYPE_CHECKING, Any

from lawful_prereg.errors import InvalidInput, LawfulError, Leakage, Refused, RunFailed

if TYPE_CHECKING:
    from lawful_prereg.workflow.workspace import Workspace

__version__ = "0.1.0"
__all__ = ["InvalidInput", "LawfulError", "Leakage", "Refused", "RunFailed", "Workspace"]


def __getattr__(name: str) -> Any:
    """Import `Workspace` on first use, so that `lawful --help` loads no library."""
    if name == "Workspace":
        from lawful_prereg.workflow.workspace import Workspace

        return Workspace
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
