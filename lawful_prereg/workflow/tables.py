"""`attach` and `export`: tables in and out."""

import io
from pathlib import Path
from typing import Any

import polars as pl

from lawful_prereg.endpoints import derived
from lawful_prereg.errors import InvalidInput, Problems, Refused
from lawful_prereg.seal.canonical import digest_file
from lawful_prereg.seal.gate import pass_gate
from lawful_prereg.seal.history import History
from lawful_prereg.seal.layout import StudyPaths, write_whole
from lawful_prereg.seal.writer import writing
from lawful_prereg.store.attached import match_to_plan
from lawful_prereg.store.records import Records
from lawful_prereg.store.spreadsheet import to_csv
from lawful_prereg.store.tabular import read_rows
from lawful_prereg.workflow.environment import environment
from lawful_prereg.workflow.folders import output_path
from lawful_prereg.workflow.rating import unblind


def attach(paths: StudyPaths, measurement: str, file: Path) -> dict[str, Any]:
    history = pass_gate(paths, None).history
    records = Records(history, measurement)
    if (table := records.table).provenance != "attached":
        raise InvalidInput(f"{measurement} is computed by `lawful run`; only a table is attached")
    if records.progress.sealed:
        raise Refused(f"{measurement} of {paths.study} has its table; it is attached only once")
    problems, salt = Problems(), None
    with problems.at(file.name):
        if history.lock.measurement(measurement).kind == "rating":
            values, salt = unblind(records, file)
        else:
            values = match_to_plan(read_rows(file, table.keys + table.values), table)
    problems.raise_any()
    with writing(history):
        records.attach(values, digest_file(file), environment(), salt)
    done = {"study": paths.study, "measurement": measurement, "rows": table.rows}
    return done | {"unsealed": history.unsealed(), "head": history.ledger.head}


def rows_of(paths: StudyPaths, measurement: str) -> pl.DataFrame:
    return derived.read_rows(History(paths), measurement)


def export(paths: StudyPaths, measurement: str, file: Path) -> dict[str, Any]:
    if (kind := file.suffix.lower()) not in (".csv", ".parquet"):
        raise InvalidInput(f"{file.name}: the name must end in .csv or .parquet")
    frame, buffer = rows_of(paths, measurement), io.BytesIO()
    if kind == ".parquet":
        frame.write_parquet(buffer)
    elif vectors := [name for name, held in frame.schema.items() if held.is_nested()]:
        raise InvalidInput(f"{vectors[0]} holds arrays, which CSV cannot; name a .parquet file")
    write_whole(output_path(paths.root, file), buffer.getvalue() or to_csv(frame))
    return {"file": str(file), "rows": len(frame), "columns": frame.columns}
