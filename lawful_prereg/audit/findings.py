"""What an audit of one study found."""

from dataclasses import dataclass, field
from typing import Any

from lawful_prereg.errors import Leakage, Refused
from lawful_prereg.spec.lock import Finding


@dataclass
class Audit:
    study: str
    broken: list[str] = field(default_factory=list)
    """Breaches of integrity, each naming its file."""
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    siblings: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)
    """As rebuilt from the records, if those are sealed."""

    @property
    def exit_code(self) -> int:
        if self.broken:
            return Refused.exit_code
        return Leakage.exit_code if any(not f.waived for f in self.findings) else 0

    def dump(self) -> dict[str, Any]:
        return {
            "study": self.study,
            "exit_code": self.exit_code,
            "broken": list(dict.fromkeys(self.broken)),
            "findings": [finding.dump() for finding in self.findings],
            "notes": list(dict.fromkeys(self.notes)),
            "siblings": sorted({*self.siblings}),
            "level": "self-attested",
        } | self.facts
