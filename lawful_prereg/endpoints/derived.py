"""Tables that are not stored, but worked out from stored outputs each time they are read."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from lawful_prereg.endpoints.circuits.tables import DERIVATIONS, CircuitRows, Derivation
from lawful_prereg.endpoints.circuits.trace import Scorer, Trace, law_measurement, read_outputs
from lawful_prereg.errors import Refused
from lawful_prereg.seal.history import History
from lawful_prereg.spec.circuit import TorchModel
from lawful_prereg.spec.lock import Lock, Table
from lawful_prereg.store.frames import PlannedRows, schema
from lawful_prereg.store.records import Arrays, Records


def part_name(chunk: int) -> str:
    return f"part-{chunk:06}"


def derivation(history: History, lock: Lock, measurement: str) -> Derivation:
    spec, model = law_measurement(lock, measurement), lock.protocol.model
    assert spec and isinstance(model, TorchModel)
    trace = Trace(history, lock, getattr(spec, "of", measurement))
    return DERIVATIONS[spec.kind](spec, model, trace)


def read_rows(
    history: History, measurement: str, lock: Lock | None = None, without: Sequence[str] = ()
) -> pl.DataFrame:
    """Any measurement's rows, with their labels, less some values."""
    lock = lock or history.lock
    if measurement not in lock.tables and (names := lock.tables_of(measurement)):
        table = lock.readable[measurement]
        parts = (_widened(Records(history, name, lock).read(), table) for name in names)
        return PlannedRows(table).frame().hstack(pl.concat(parts)).drop(without)
    records = Records(history, measurement, lock)
    if not law_measurement(lock, measurement):
        return records.read(without)
    derived, outputs = _read(records, lock)
    rows = [row for rows in derived.by_recording(outputs) for row in rows]
    values = pl.DataFrame(rows, schema=schema(records.table, records.table.values))
    return records.planned.frame().hstack(values).drop(without)


def row_batches(history: History, measurement: str) -> Iterator[pl.DataFrame]:
    """The rows of `read_rows`, with only one stored chunk in memory at a time."""
    lock = history.lock
    if measurement not in lock.tables and (names := lock.tables_of(measurement)):
        table, done = lock.readable[measurement], 0
        planned = PlannedRows(table)
        for name in names:
            for rows in Records(history, name).read_by_chunk():
                yield planned.frame(range(done, done + len(rows))).hstack(_widened(rows, table))
                done += len(rows)
    elif measurement in lock.tables and law_measurement(lock, measurement):
        yield read_rows(history, measurement)
    else:
        yield from Records(history, measurement).read_by_chunk()


def _widened(rows: pl.DataFrame, table: Table) -> pl.DataFrame:
    """One model's values, with its states padded by zeros to the widest model's."""
    for name, wanted in schema(table, table.values).items():
        if width := table.columns[name].width:
            states = rows[name].to_numpy()
            padded = np.pad(states, ((0, 0), (0, width - states.shape[1])))
            rows = rows.with_columns(pl.Series(name, padded).cast(wanted))
    return rows.select(table.values)


def summaries(history: History, lock: Lock) -> dict[str, Any]:
    """For each law measurement: its rows with all test samples pooled, and how its search went."""
    found = {}
    for name in sorted(lock.tables):
        if law_measurement(lock, name) and history.progress(name, lock).sealed:
            derived, parts = _read(Records(history, name, lock), lock)
            pooled = {key: np.concatenate([p[key] for p in parts], axis=-1) for key in parts[0]}
            levels = derived.levels(derived.spec, derived.model)
            rows = zip(levels, derived.rows(pooled), strict=True)
            found[name] = {
                "kind": derived.spec.kind,
                "refusal": derived.search.refusal,
                "pooled": [{derived.key: level} | row for level, row in rows],
            }
            if "resolvable" in (job := lock.tables[name].job):
                found[name]["resolvable"] = job["resolvable"]
            if isinstance(derived, CircuitRows):
                found[name]["search"] = _search(derived)
    return found


def _read(records: Records, lock: Lock) -> tuple[Derivation, list[Arrays]]:
    if not records.progress.sealed:
        raise Refused(records.not_sealed())
    derived, chunks = derivation(records.history, lock, records.measurement), records.table.chunks
    shapes = derived.shapes()
    return derived, [read_outputs(records, part_name(c), shapes) for c in range(len(chunks))]


def _search(derived: CircuitRows) -> dict[str, Any]:
    trace, search = derived.trace, derived.search
    found: dict[str, Any] = {"sets": len(trace.outputs), "m0": None, "circuits": []}
    if trace.outputs:
        score = Scorer(trace.spec, trace.baselines)
        found["m0"] = score.m0
        for tau, circuit in zip(trace.spec.taus, search.circuits, strict=False):
            sets = circuit, derived.everything - circuit
            suf, nec = (score.m0 - float(score(trace.output(each))) for each in sets)
            row = {"tau": tau, "components": trace.named(circuit)}
            found["circuits"].append(row | {"delta_suf": suf, "delta_nec": nec})
    decisions = [vars(d) | {"component": trace.names[d.component]} for d in search.decisions]
    return found | {"decisions": decisions}
