"""Binding a measurement's records to all that its rows depend on."""

from typing import Any

from lawful_prereg.seal.canonical import digest_json
from lawful_prereg.spec.lock import Attempt, Lock


def attempts_of(lock: Lock, earlier: list[Lock]) -> dict[str, Attempt]:
    """For each table: the attempt of an earlier lock with the same rows, or else a new attempt."""
    return {name: _attempt(lock, name, earlier) for name in lock.tables}


def _attempt(lock: Lock, name: str, earlier: list[Lock]) -> Attempt:
    wanted = binding(lock, name)
    before = [each for each in earlier if name in each.tables]
    for each in before:
        # The stored binding hashes the fields of the release that wrote it, so derive it again.
        if binding(each, name) == wanted:
            return each.attempts[name]
    last = max((each.attempts[name].number for each in before), default=0)
    return Attempt(number=last + 1, binding=wanted)


def binding(lock: Lock, name: str) -> str:
    """The digest of a table and all that its rows depend on, which excludes the endpoints."""
    table, spec = lock.tables[name], lock.measurement(name)
    depends: dict[str, Any] = {"spec": spec.dump(), "table": table.dump()}
    if sources := sorted(spec.sets.measurements()) if spec.kind == "rating" else table.reads:
        depends["sources"] = [binding(lock, source) for source in sources if source in lock.tables]
    if table.provenance != "attached":
        depends["seed"] = lock.protocol.seed
    if table.model:
        model = lock.models[table.model]
        depends |= {
            "files": {name: file.canonical or file.digest for name, file in model.files.items()},
            "engine": [model.dtype, model.attention, model.path],
            "prompts": [model.prompts[prompt].ids for prompt in table.prompts],
            "terms": [model.terms.get(term) for term in table.levels("term")],
            "lenses": [
                binding(lock, lens.measurement) if lens.measurement else lens.digests
                for lens in (lock.lenses[name] for name in table.lenses)
            ],
            "directions": [r.dump() for r in lock.directions if r.id in table.directions],
        }
    return digest_json(depends)
