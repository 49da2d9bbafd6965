"""The versions of methods and rules. A lock records them, and is judged by those for ever.

To change what a method returns or what a rule finds, raise its number and keep the old code for
the locks that name the old number. A name that a lock lacks is at version 1.
"""

from collections.abc import Mapping

from lawful_prereg.errors import Unreadable
from lawful_prereg.spec.base import DEFAULTS
from lawful_prereg.spec.lock import Lock
from lawful_prereg.stats import METHODS

RULES = {"defaults": DEFAULTS, "design": 2, "leakage": 2, "exposure": 2, "evidence": 2}


def current_versions() -> dict[str, int]:
    """What this release writes into a new study's lock."""
    return METHODS | RULES


def amended_versions(previous: Lock, has_output: bool) -> dict[str, int]:
    """What an amendment records. Until there is output it decides the verdict, so it takes today's
    methods and checks. What the draft means by a field that it leaves out never changes."""
    if has_output:
        return previous.methods
    return current_versions() | {"defaults": previous.version_of("defaults")}


def require_known(versions: Mapping[str, int], place: str) -> None:
    """Refuse a lock that a later release wrote."""
    known = current_versions()
    for name, number in versions.items():
        if number > known.get(name, 0):
            raise Unreadable(
                f"{place}: was written by a later release, with version {number} of {name}; "
                "upgrade lawful_prereg to read it"
            )
