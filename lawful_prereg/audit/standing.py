"""What stands beside a verdict, but is no part of the study's own results: what the rest of the
workspace shows, and what today's rules find in an older study. It is shown, and never stored."""

from lawful_prereg.audit.chronology import later_exposure, unordered_runs
from lawful_prereg.checks.judgement import later_findings
from lawful_prereg.checks.leakage import later_leakage
from lawful_prereg.seal.history import History
from lawful_prereg.spec.lock import Finding
from lawful_prereg.text import Json


def in_workspace(history: History, results: Json) -> Json:
    """The keys of the results that change if another study ran the test prompts, and nothing shows
    which of the two came first."""
    if history.governing.version_of("evidence") == 1 or not (studies := unordered_runs(history)):
        return {}
    evidence = f"{results['evidence']}, unless sibling {' or '.join(studies)} ran first"
    return {"confirmatory": False, "evidence": evidence, "unordered": studies}


def all_later_findings(history: History) -> list[Finding]:
    """What only rules that are newer than the study find. They change no label or exit code."""
    lock, root = history.governing, history.paths.root
    return [*later_findings(lock, root), *later_leakage(lock, root), *later_exposure(history)]
