"""`analyze`: rebuild a study's results from its records, with no model."""

from typing import Any

from lawful_prereg.endpoints.analysis import build_results, require_intact
from lawful_prereg.endpoints.outputs import analysis_files, clear_analysis, compare_analysis
from lawful_prereg.errors import Refused
from lawful_prereg.seal.history import History
from lawful_prereg.seal.layout import StudyPaths, write_whole
from lawful_prereg.seal.writer import exclusive


def analyze(paths: StudyPaths, check: bool) -> dict[str, Any]:
    history = History(paths)
    require_intact(history)
    results = build_results(history)
    if check:
        if found := list(compare_analysis(paths, results)):
            raise Refused(*found)
        return results
    files = analysis_files(results)
    with exclusive(paths):
        clear_analysis(history)
        for name, data in files.items():
            write_whole(paths.analysis / name, data)
    return results
