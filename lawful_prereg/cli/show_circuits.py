"""The pooled results of law measurements, as `analyze` prints them."""

from collections.abc import Iterator

from lawful_prereg.text import Json

_COLUMNS = {
    "circuit": "tau size delta_suf delta_nec random_suf random_nec components",
    "circuit_attention": "head in_circuit delta_qk delta_val delta_both",
    "circuit_probe": "site in_circuit r2",
}


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else ""
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def circuit_notes(name: str, found: Json) -> Iterator[str]:
    first = found["pooled"][0]
    facts = [f"{key} {_cell(first[key])}" for key in ("m0", "gain", "correlation") if key in first]
    yield ", ".join([f"{name}, with the test recordings pooled", *facts])
    if found["refusal"]:
        yield f"  No circuit: {found['refusal']}"
    if found["kind"] == "circuit_response" and "resolvable" in found:
        yield f"  The radar resolves |alpha| <= {found['resolvable']:g}"


def circuit_rows(found: Json) -> list[list[str]]:
    pooled = found["pooled"]
    if found["kind"] == "circuit_response":
        rows = [["curve", "valid from", "to", "largest error"]]
        for curve in ("network", "circuit", "complement"):
            errors = [row[f"{curve}_error"] for row in pooled]
            ends = (pooled[0][f"{curve}_valid_{end}"] for end in ("from", "to"))
            rows.append([curve, *map(_cell, ends), _cell(None if None in errors else max(errors))])
        return rows
    names = _COLUMNS[found["kind"]].split()
    return [names, *([_cell(row[name]) for name in names] for row in pooled)]
