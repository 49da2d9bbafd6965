"""The part of a lock that the records depend on: models, prompts, layers, directions and tables."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from lawful_prereg.errors import InvalidInput, Problems, show
from lawful_prereg.measure import kind_module
from lawful_prereg.plan.draft import Draft
from lawful_prereg.plan.earlier import Earlier
from lawful_prereg.plan.folders import find_model, local_folder
from lawful_prereg.plan.imports import local_files
from lawful_prereg.plan.planner import Planner
from lawful_prereg.seal.model_files import model_changes, pin_model_files
from lawful_prereg.seal.pins import pinned_file_changes
from lawful_prereg.spec.circuit import LawMeasurement
from lawful_prereg.spec.input_checks import InputCheck
from lawful_prereg.spec.lock import Encoding, Finding, Lock, PinnedModel, Table, pack
from lawful_prereg.spec.measurements import Measurement
from lawful_prereg.spec.protocol import LanguageModel, Protocol
from lawful_prereg.spec.unions import MODEL, table_name

FIELDS = (
    *("layers", "directions", "prompts", "cohorts", "models", "files", "withheld"),
    *("lenses", "synonyms", "links", "tables"),
)


@dataclass(frozen=True)
class Measured:
    fields: dict[str, Any]
    """Those `FIELDS` of the lock, with a table for each measurement that could be planned."""
    findings: list[Finding]
    """Of the input checks, before any waiver."""
    shown: dict[str, Any] = field(default_factory=lambda: {"tokens": {}, "examples": {}})
    """What `check` reports of the inputs, beside the lock."""


def resolve_measured(draft: Draft, previous: Lock | None, problems: Problems) -> Measured:
    """Resolve the measurements against their models, adding what is wrong to `problems`."""
    if previous and _same_inputs(draft, previous):  # Never resolve again what has not changed.
        standing = [f for f in previous.findings if f.check in get_args(InputCheck)]
        return Measured({name: getattr(previous, name) for name in FIELDS}, standing)
    protocol, earlier, place = (
        draft.protocol,
        Earlier(draft.paths, previous),
        draft.paths.name(draft.paths.draft),
    )
    measured: dict[str, Any] = {"layers": {}, "models": {}, "tables": {}}
    recipes: dict[str, Any] = {}
    tokens: dict[str, Any] = {}
    planners: dict[str, Planner] = {}
    for model in sorted(protocol.models) or [MODEL]:
        planner = planners[model] = Planner(_as_overridden(draft, model), earlier)
        if any(map(_needs_model, protocol.measurements)):
            with problems.at():
                measured["models"][model] = planner.pinned = _pin_model(planner, model, previous)
        for spec in protocol.measurements:
            if model in measured["models"] or not _needs_model(spec):
                with problems.at(
                    f"{place}: measurement {spec.id}{f' on {model}' * bool(protocol.models)}"
                ):
                    spec = protocol.measurement_on(spec.id, model)
                    planner.tables[spec.id] = kind_module(spec.kind).plan(spec, planner)
                    if protocol.models:
                        _require_fits_several(spec, planner, model)

        def own(name: str, model: str = model) -> str:
            return table_name(name, model) if protocol.models else name

        for name, table in planner.tables.items():
            if protocol.models:
                table = table.model_copy(update={"reads": _tables_read(table, planner)})
                if table.model:
                    name, table = own(name), table.model_copy(update={"part_of": name})
            measured["tables"][name] = table
        measured["layers"] |= {
            own(name): found for name, found in sorted(planner.layer_sets.items())
        }
        tokens |= {
            what + f" on {model}" * bool(protocol.models): v for what, v in planner.tokens.items()
        }
        recipes |= planner.recipes
    _require_alike(measured["tables"], problems)
    _require_same_spelling(planners, problems)
    for study, weights in earlier.models:
        if any(weights != model.weights for model in measured["models"].values()):
            problems.add(f"{place}: {study} was run on other weights, so its results do not apply")
    used = {recipe for table in measured["tables"].values() for recipe in table.directions}
    measured |= {
        "directions": [recipes[recipe] for recipe in sorted(used)],
        "prompts": draft.items,
        "cohorts": {c: [p.item.id for p in found] for c, found in sorted(planner.cohorts.items())},
        "files": earlier.files,
        "withheld": earlier.withheld,
        "lenses": dict(sorted(planner.lenses.items())),
        "synonyms": planner.synonyms,
        "links": earlier.links,
    }
    examples = {
        name: planners[name].example() for name in measured["models"] if planners[name].prompts
    }
    return Measured(measured, _findings(planners), {"tokens": tokens, "examples": examples})


def _findings(planners: dict[str, Planner]) -> list[Finding]:
    """Those of all models. A chat variable has its use if any one model's template reads it."""
    found = [finding for planner in planners.values() for finding in planner.findings]
    unread = Counter(finding.subject for finding in found if finding.check == "unread_variable")
    return [
        finding
        for finding in dict.fromkeys(found)
        if finding.check != "unread_variable" or unread[finding.subject] == len(planners)
    ]


def _require_same_spelling(planners: dict[str, Planner], problems: Problems) -> None:
    """Answers that are given as token ids must be the same text for every model."""
    first: dict[str, str] = {}
    for model, planner in planners.items():
        for answer, text in planner.given_ids.items():
            if first.setdefault(answer, text) != text:
                problems.add(
                    f"the answer {answer} is {show(text)} on {model} and {show(first[answer])} on "
                    "another model; give it as text"
                )


def _needs_model(spec: Measurement) -> bool:
    if spec.kind == "python":
        return spec.prompts
    return spec.kind not in ("table", "rating") and not isinstance(spec, LawMeasurement)


def _require_fits_several(spec: Measurement, planner: Planner, model: str) -> None:
    """Refuse, and take back the table of, what a study of several models cannot measure."""
    table, problem = planner.tables[spec.id], None
    if table.lenses or spec.kind == "fit_lens":
        problem = "a lens belongs to one model; give each model a study of its own"
    elif spec.kind == "rating" and any(planner.tables[n].model for n in spec.sets.measurements()):
        problem = "a rating's sets come from one model; give each model a study of its own"
    elif not table.model and spec.id in planner.protocol.models[model].overrides.measurements:
        problem = "it uses no model, so it has one table for all; remove its overrides"
    if problem:
        del planner.tables[spec.id]
        raise InvalidInput(problem)


def _tables_read(table: Table, planner: Planner) -> list[str]:
    """Among several models, a table reads its own model's rows or, if it has none, all models'."""
    models, names = [table.model] if table.model else sorted(planner.protocol.models), []
    for read in table.reads:
        names += [table_name(read, m) for m in models] if planner.tables[read].model else [read]
    return names


def _as_overridden(draft: Draft, model: str) -> Draft:
    if model not in draft.protocol.models:
        return draft
    overrides = draft.protocol.models[model].overrides
    if unknown := sorted(overrides.layers.keys() - draft.layers.keys()):
        raise InvalidInput(f"models.{model}.overrides.layers: no manifest has the set {unknown[0]}")
    rendering = {"render": overrides.render} if overrides.render else {}
    prompts = [(manifest.model_copy(update=rendering), items) for manifest, items in draft.prompts]
    return replace(draft, prompts=prompts, layers=draft.layers | overrides.layers)


def _require_alike(tables: dict[str, Table], problems: Problems) -> None:
    shapes: dict[str, object] = {}
    for table in tables.values():
        shape = table.planned, {name: column.type for name, column in table.columns.items()}
        if table.part_of and shapes.setdefault(table.part_of, shape) != shape:
            raise InvalidInput(
                *problems.found, f"{table.part_of}: overrides give {table.model} other columns"
            )


def _pin_model(planner: Planner, name: str, previous: Lock | None) -> PinnedModel:
    paths, protocol = planner.draft.paths, planner.draft.protocol
    spec = protocol.models.get(name) or protocol.model
    place = f"{paths.name(paths.draft)}: {'models.' * bool(protocol.models)}{name}"
    if spec is None:
        raise InvalidInput(f"{place}: is required, since a measurement needs one")
    if not isinstance(spec, LanguageModel):
        raise InvalidInput(f"{place}: a measurement on prompts needs a language model")
    revision = spec.revision
    if previous and name in previous.models:
        before = previous.protocol.models.get(name) or previous.protocol.model
        if isinstance(before, LanguageModel) and (before.id, before.revision) == (
            spec.id,
            revision,
        ):
            revision = previous.models[name].commit  # An amendment follows no moving branch.
    try:
        folder, commit = find_model(paths, name, spec.id, revision)
        from lawful_prereg.plan.fingerprint import earlier_copies, fingerprint
        from lawful_prereg.plan.inspect_model import inspect_model

        fields, encoder = inspect_model(spec, folder, planner.flag)
        files = pin_model_files(folder)
    except InvalidInput as error:
        raise InvalidInput(f"{place}: {error}") from None
    planner.take_model(fields := fields | {"name": name}, encoder)
    terms = sorted({term for prompt in planner.prompts for term in prompt.item.tracked})
    prompts = {
        p.item.id: Encoding(
            ids=pack(list(p.ids)), rendered=None if p.text == p.item.text else p.text
        )
        for p in planner.prompts
    }
    pinned = PinnedModel(
        id=spec.id,
        commit=commit,
        files=files,
        fingerprint=fingerprint(folder / n for n in files if n.endswith(".safetensors")),
        prompts=prompts,
        terms={term: encoder.term([term, *planner.synonyms.get(term, [])]) for term in terms},
        **{key: value for key, value in fields.items() if key in PinnedModel.model_fields},
    )
    return pinned.model_copy(update={"copies": earlier_copies(paths, pinned)})


def _same_inputs(draft: Draft, lock: Lock) -> bool:
    now, then = draft.protocol, lock.protocol
    manifests = [*now.manifests.prompts, *now.manifests.layers, *now.manifests.directions]
    fields = ("model", "models", "lenses", "cohorts", "measurements")
    local = (m for m in lock.models.values() if not m.commit)
    folders = ((m, local_folder(draft.paths, m.name, m.id)) for m in local)
    return (
        all(getattr(now, field) == getattr(then, field) for field in fields)
        and manifests
        == [*then.manifests.prompts, *then.manifests.layers, *then.manifests.directions]
        and all(draft.sources[name].digest == lock.sources[name].digest for name in manifests)
        and not any(pinned_file_changes(draft.paths, lock))
        and all({*local_files(draft.paths.root, f)} <= lock.files.keys() for f in _code(now))
        and not any(any(model_changes(m, folder)) for m, folder in folders if folder.is_dir())
    )


def _code(protocol: Protocol) -> list[str]:
    """The Python files that a protocol names. They may import one that is new since the lock."""
    holders = [protocol.model, *(getattr(spec, "law", None) for spec in protocol.measurements)]
    named = [spec.file for spec in protocol.measurements if spec.kind == "python"]
    return named + [file for holder in holders if (file := getattr(holder, "code", None))]
