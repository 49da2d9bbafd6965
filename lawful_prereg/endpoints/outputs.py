"""The files of `analysis/STUDY/`: making them, and comparing them with what is stored."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import polars as pl

from lawful_prereg.errors import InvalidInput
from lawful_prereg.seal.canonical import MAX_LOCK_BYTES, differences, loads, pretty, read_text
from lawful_prereg.seal.history import History
from lawful_prereg.seal.layout import PARTIAL, StudyPaths, files_under
from lawful_prereg.store.spreadsheet import to_csv
from lawful_prereg.text import Json

RESULTS = "results.json"
PAGE, FIGURES = "report.html", "report"
TOLERANCE = 1e-9
_BESIDE_PAGE = re.compile(
    r"endpoints\.(csv|tex)|(endpoint|selection|measurement|display)\.[\w.-]+\.(svg|pdf)"
)


def analysis_files(results: Json) -> dict[str, bytes]:
    """Each endpoint's unit values, and last the results."""
    return {
        f"{name}.csv": to_csv(pl.DataFrame(endpoint["unit_values"]))
        for name, endpoint in results["endpoints"].items()
        if "unit_values" in endpoint
    } | {RESULTS: pretty(results)}


def report_files(folder: Path) -> set[Path]:
    """All that `report` may have written there."""
    beside = () if (folder / FIGURES).is_symlink() else (folder / FIGURES).glob("*")
    named = [path for path in beside if _BESIDE_PAGE.fullmatch(path.name.removesuffix(PARTIAL))]
    return {path for path in (folder / PAGE, folder / (PAGE + PARTIAL), *named) if path.is_file()}


def clear_report(folder: Path) -> None:
    for path in report_files(folder):
        path.unlink()
    with suppress(OSError):  # It is absent, or holds files of the user's.
        (folder / FIGURES).rmdir()


def unchecked_report(paths: StudyPaths) -> list[str]:
    """A note for whoever has just compared the analysis. Drawings differ between library
    versions, so a stored report cannot be compared with a rebuilt one."""
    note = (
        f"{paths.name(paths.analysis / PAGE)} and its figures and tables are not checked, and "
        f"could have been edited; read a fresh one, from `lawful report {paths.study}`"
    )
    return [note] if report_files(paths.analysis) else []


def clear_analysis(history: History) -> None:
    """Remove all that `analyze` or `report` may have written, and nothing else."""
    folder = history.paths.analysis
    clear_report(folder)
    tables = {f"{endpoint.id}.csv" for lock in history.locks for endpoint in lock.endpoints.items}
    for name in (RESULTS, *tables):
        (folder / name).unlink(missing_ok=True)
        (folder / (name + PARTIAL)).unlink(missing_ok=True)
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()


def compare_analysis(paths: StudyPaths, results: Json) -> Iterator[str]:
    """How the stored analysis differs from a rebuilt one: in any word, or any number by 1e-9."""
    rebuilt = analysis_files(results)
    known = {paths.analysis / name for name in rebuilt} | report_files(paths.analysis)
    for path in sorted(files_under(paths.analysis) - known):
        yield f"{paths.name(path)}: is not a file that the analysis makes; move it away"
    for file, data in rebuilt.items():
        name = paths.name(paths.analysis / file)
        try:
            stored = read_text(paths.analysis / file, name, MAX_LOCK_BYTES)
            if stored != data.decode():
                read = loads if file == RESULTS else _cells
                found = differences(read(stored, name), read(data.decode(), name), TOLERANCE)
                for line in itertools.islice(found, 10):
                    yield f"{name}: differs when rebuilt from the records: {line}"
        except InvalidInput as error:
            yield from error.problems


def _cells(text: str, name: str) -> list[list[Any]]:
    def last_as_number(cells: list[str]) -> list[Any]:
        try:
            return [*cells[:-1], float(cells[-1])]
        except (ValueError, IndexError):
            return cells

    try:
        return [last_as_number(cells) for cells in csv.reader(io.StringIO(text, newline=None))]
    except csv.Error as error:
        raise InvalidInput(f"{name}: {error}") from None
