"""From stored outputs to the rows of each law measurement.

A class gives the rows of any set of samples. The table has them for each recording, which is the
unit of resampling; the summary has them for all samples pooled. What is undefined, such as the
score of a circuit that was not found, is null, and makes any endpoint that reads it void.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np

from lawful_prereg.endpoints.circuits import consistency
from lawful_prereg.endpoints.circuits.search import Components
from lawful_prereg.endpoints.circuits.trace import Scorer, Shapes, Trace, baseline_shapes
from lawful_prereg.spec.circuit import JOINT, TorchModel, is_head
from lawful_prereg.spec.measurements import ColumnType
from lawful_prereg.stats.arrays import Undefined
from lawful_prereg.store.records import Arrays

Row = dict[str, Any]


def _numbers(names: str) -> dict[str, ColumnType]:
    return dict.fromkeys(names.split(), "number")


class Derivation(ABC):
    key: ClassVar[str]
    """The key column beside `recording`."""
    columns: ClassVar[dict[str, ColumnType]]

    def __init__(self, spec: Any, model: TorchModel, trace: Trace) -> None:
        self.spec, self.model, self.trace, self.search = spec, model, trace, trace.search()
        self.circuit = trace.circuit(self.search, getattr(spec, "tau", None))
        self.everything = frozenset(range(len(trace.names)))

    @staticmethod
    @abstractmethod
    def levels(spec: Any, model: TorchModel) -> list[Any]: ...

    @abstractmethod
    def shapes(self) -> Shapes: ...

    @abstractmethod
    def fill(self, rows: list[Row], arrays: Arrays) -> None:
        """Set the values of one row for each level, as far as they are defined."""

    def rows(self, arrays: Arrays) -> list[Row]:
        rows = [dict.fromkeys(self.columns) for _ in self.levels(self.spec, self.model)]
        with suppress(Undefined):
            self.fill(rows, arrays)
        if "gain" in self.columns:
            network, law = arrays["base"], arrays["law_base"]
            _set(rows, "gain", lambda: consistency.gain(network, law))
            _set(rows, "correlation", lambda: consistency.correlations([network], [law])[0])
        return rows

    def by_recording(self, parts: list[Arrays]) -> list[list[Row]]:
        tables = [self.rows(arrays) for arrays in parts]
        with suppress(Undefined):
            self.across(tables, parts)
        return tables

    def across(self, tables: list[list[Row]], parts: list[Arrays]) -> None:
        """Set the values that are scaled by all the recordings."""
        shares = consistency.correlations(*([p[n] for p in parts] for n in ("base", "law_base")))
        for rows, share in zip(tables, shares.tolist(), strict=True):
            for row in rows:
                row["correlation"] = share

    def heads_of_circuit(self, among: list[str]) -> Components:
        return frozenset(c for c in self.circuit or () if self.trace.names[c] in among)

    def mark_circuit(self, rows: list[Row]) -> None:
        if self.circuit is not None:
            inside = [*self.trace.named(self.circuit), JOINT]
            for row, name in zip(rows, self.levels(self.spec, self.model), strict=True):
                row["in_circuit"] = name in inside


def _set(rows: list[Row], column: str, values: Callable[[], Any]) -> None:
    with suppress(Undefined):
        for row, value in zip(rows, np.broadcast_to(values(), len(rows)).tolist(), strict=True):
            row[column] = value


class CircuitRows(Derivation):
    """Also stored: `everything`, with all components patched; `patched`, for each distinct circuit
    and then its complement; and `control`, the same from other recordings, for each draw."""

    key = "tau"
    columns: ClassVar[dict[str, ColumnType]] = (
        _numbers("m0 gain correlation law_error delta_all delta_suf delta_nec recovery")
        | _numbers("random_suf random_suf_se random_nec random_nec_se")
        | {"found": "boolean", "consistent": "boolean", "size": "integer", "components": "string"}
    )

    @staticmethod
    def levels(spec: Any, model: TorchModel) -> list[Any]:
        return list(spec.taus)

    @property
    def distinct(self) -> list[Components]:
        return list(dict.fromkeys(self.search.circuits))

    def shapes(self) -> Shapes:
        alphas, circuits = len(self.spec.alphas), len(self.distinct)
        return baseline_shapes(alphas) | {
            "everything": (alphas,),
            "patched": (circuits, 2, alphas),
            "control": (circuits, 2, self.spec.controls, alphas),
        }

    def fill(self, rows: list[Row], arrays: Arrays) -> None:
        _set(rows, "found", lambda: np.arange(len(rows)) < len(self.search.circuits))
        for row, circuit in zip(rows, self.search.circuits, strict=False):
            row |= {"size": len(circuit), "components": " ".join(self.trace.named(circuit))}
        score = Scorer(self.spec, arrays)
        m0 = score.m0
        _set(rows, "m0", lambda: m0)
        _set(rows, "law_error", lambda: np.abs(score.measured - self.spec.alphas).max())
        _set(rows, "delta_all", lambda: m0 - score(arrays["everything"]))
        deltas, controls = m0 - score(arrays["patched"]), m0 - score(arrays["control"])
        for row, tau, circuit in zip(rows, self.spec.taus, self.search.circuits, strict=False):
            suf, nec = deltas[place := self.distinct.index(circuit)].tolist()
            row |= {"delta_suf": suf, "delta_nec": nec}
            row["recovery"] = 1 - suf / m0 if m0 > 0 else None
            row["consistent"] = m0 > 0 and suf <= (1 - tau) * m0 and nec >= tau * m0
            for name, draws in zip(("random_suf", "random_nec"), controls[place], strict=True):
                row[name] = float(draws.mean())
                row[f"{name}_se"] = float(draws.std(ddof=1) / np.sqrt(len(draws)))


class ResponseRows(Derivation):
    """Also stored, if there is a circuit: `circuit` and `complement`."""

    key = "alpha"
    CURVES = ("network", "circuit", "complement")
    columns: ClassVar[dict[str, ColumnType]] = _numbers(
        "gain correlation law interpolation_error "
        + " ".join(f"{c} {c}_error {c}_valid_from {c}_valid_to" for c in CURVES)
    )

    @staticmethod
    def levels(spec: Any, model: TorchModel) -> list[Any]:
        return list(spec.grid)

    def shapes(self) -> Shapes:
        alphas, patched = len(self.spec.grid), self.CURVES[1:] if self.circuit else ()
        return baseline_shapes(alphas) | dict.fromkeys(patched, (alphas,))

    def fill(self, rows: list[Row], arrays: Arrays) -> None:
        grid, law = np.array(self.spec.grid), consistency.slopes(arrays["law_base"], arrays["law"])
        stored = arrays | {"network": arrays["unpatched"]}
        curves = {
            c: consistency.slopes(arrays["base"], stored[c]) for c in self.CURVES if c in stored
        }
        knots = np.isin(grid, self.spec.alphas)
        between = np.interp(grid, grid[knots], curves["network"][knots])
        values: Row = {"law": law, "interpolation_error": np.abs(between - curves["network"])}
        for name, curve in curves.items():
            ends = consistency.domain(grid, curve - law, self.spec.tolerance) or (None, None)
            values |= {name: curve, f"{name}_error": np.abs(curve - law)}
            values |= {f"{name}_valid_from": ends[0], f"{name}_valid_to": ends[1]}
        for name in values:
            _set(rows, name, lambda name=name: values[name])  # type: ignore[misc]


class AttentionRows(Derivation):
    """Also stored: `halves`, for each case the pattern alone, the values alone, and both."""

    key = "head"
    columns: ClassVar[dict[str, ColumnType]] = _numbers(
        "m0 gain correlation delta_qk delta_val delta_both"
    ) | {"in_circuit": "boolean"}

    @staticmethod
    def levels(spec: Any, model: TorchModel) -> list[Any]:
        return [*model.open_heads, JOINT]

    def cases(self) -> list[tuple[Components, Components]]:
        """The heads that are split, and what else is patched."""
        others = self.circuit if self.spec.background == "circuit" else frozenset[int]()
        if others is None:
            return []
        heads = [frozenset({self.trace.names.index(name)}) for name in self.model.open_heads]
        joint = self.heads_of_circuit(self.model.open_heads)
        return [(split, others - split) for split in heads + [joint] * bool(joint)]

    def shapes(self) -> Shapes:
        alphas = len(self.trace.spec.alphas)
        return baseline_shapes(alphas) | {"halves": (len(self.cases()), 3, alphas)}

    def fill(self, rows: list[Row], arrays: Arrays) -> None:
        self.mark_circuit(rows)
        score = Scorer(self.trace.spec, arrays)
        _set(rows, "m0", lambda: score.m0)
        for row, deltas in zip(rows, (score.m0 - score(arrays["halves"])).tolist(), strict=False):
            row.update(zip(("delta_qk", "delta_val", "delta_both"), deltas, strict=True))


class ProbeRows(Derivation):
    """Stored: the probes' `target`, and what each `predicted`."""

    key = "site"
    columns: ClassVar[dict[str, ColumnType]] = {"r2": "number", "in_circuit": "boolean"}

    @staticmethod
    def levels(spec: Any, model: TorchModel) -> list[Any]:
        return [*model.probed, JOINT]

    def sites(self) -> list[str]:
        heads = self.heads_of_circuit(list(filter(is_head, self.trace.names)))
        return self.model.probed + [JOINT] * bool(heads)

    def shapes(self) -> Shapes:
        return {"target": (), "predicted": (len(self.sites()),)}

    def fill(self, rows: list[Row], arrays: Arrays) -> None:
        self.mark_circuit(rows)
        self.across([rows], [arrays])

    def across(self, tables: list[list[Row]], parts: list[Arrays]) -> None:
        shares = consistency.explained(*([p[n] for p in parts] for n in ("predicted", "target")))
        for rows, values in zip(tables, shares.tolist(), strict=True):
            for row, value in zip(rows, values, strict=False):
                row["r2"] = value


DERIVATIONS: dict[str, type[Derivation]] = {
    "circuit": CircuitRows,
    "circuit_response": ResponseRows,
    "circuit_attention": AttentionRows,
    "circuit_probe": ProbeRows,
}
