"""The files of `analysis/STUDY/`: making them, and comparing them with what is stored."""

import csv
import io
import itertools
from collections.abc import Iterator
from typing import Any

import polars as pl

from lawful_prereg.endpoints.verdicts import Json
from lawful_prereg.errors import InvalidInput
from lawful_prereg.seal.canonical import MAX_LOCK_BYTES, differences, loads, pretty, read_text
from lawful_prereg.seal.history import History
from lawful_prereg.seal.layout import PARTIAL, StudyPaths, files_under
from lawful_prereg.store.spreadsheet import to_csv

RESULTS = "results.json"
TOLERANCE = 1e-9


def analysis_files(results: Json) -> dict[str, bytes]:
    """Each endpoint's unit values, and last the results."""
    return {
        f"{name}.csv": to_csv(pl.DataFrame(endpoint["unit_values"]))
        for name, endpoint in results["endpoints"].items()
        if "unit_values" in endpoint
    } | {RESULTS: pretty(results)}


def clear_analysis(history: History) -> None:
    """Remove all that `analyze` may have written, and nothing else."""
    folder = history.paths.analysis
    tables = {f"{endpoint.id}.csv" for lock in history.locks for endpoint in lock.endpoints.items}
    for name in (RESULTS, *tables):
        (folder / name).unlink(missing_ok=True)
        (folder / (name + PARTIAL)).unlink(missing_ok=True)
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()


def compare_analysis(paths: StudyPaths, results: Json) -> Iterator[str]:
    """How the stored analysis differs from a rebuilt one: in any word, or any number by 1e-9."""
    rebuilt = analysis_files(results)
    for path in sorted(files_under(paths.analysis) - {paths.analysis / name for name in rebuilt}):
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
