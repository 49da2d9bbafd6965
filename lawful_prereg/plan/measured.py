"""The part of a lock that the records depend on: model, prompts, layers, directions and tables."""

from typing import Any

from lawful_prereg.errors import InvalidInput, Problems
from lawful_prereg.measure import kind_module
from lawful_prereg.plan.draft import Draft
from lawful_prereg.plan.folders import find_model, local_folder
from lawful_prereg.plan.planner import Planner
from lawful_prereg.seal.canonical import digest_json
from lawful_prereg.seal.pins import model_changes, pin_model_files, pinned_file_changes
from lawful_prereg.spec.circuit import LawMeasurement
from lawful_prereg.spec.lock import Encoding, Lock, PinnedModel, Table, pack
from lawful_prereg.spec.protocol import LanguageModel

_WITHOUT_MODEL = ("table", "rating")
FIELDS = (
    "layers",
    "directions",
    "prompts",
    "cohorts",
    "models",
    "files",
    "withheld",
    "lenses",
    "synonyms",
    "links",
    "tables",
)


def resolve_measured(
    draft: Draft, previous: Lock | None, problems: Problems
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those `FIELDS` of the lock, with a table for each measurement that could be planned, and
    the tokens that were resolved on the way."""
    if previous and _same_inputs(draft, previous):  # Never resolve again what has not changed.
        return {name: getattr(previous, name) for name in FIELDS}, {}
    planner, name = Planner(draft), draft.paths.name(draft.paths.draft)
    measurements, models = draft.protocol.measurements, {}
    on_prompts = [
        m
        for m in measurements
        if m.kind not in _WITHOUT_MODEL and not isinstance(m, LawMeasurement)
    ]
    if on_prompts:
        with problems.at():
            models["model"] = planner.pinned = _pin_model(planner, previous)
    tables = planner.tables
    for measurement in measurements:
        if models or measurement not in on_prompts:
            with problems.at(f"{name}: measurement {measurement.id}"):
                tables[measurement.id] = kind_module(measurement.kind).plan(measurement, planner)
    for study, weights in planner.earlier.models:
        if weights != models["model"].weights:
            problems.add(f"{name}: {study} was run on other weights, so its results do not apply")
    used = {recipe for table in tables.values() for recipe in table.directions}
    return {
        "layers": dict(sorted(planner.layer_sets.items())),
        "directions": [planner.recipes[recipe] for recipe in sorted(used)],
        "prompts": draft.items,
        "cohorts": {c: [p.item.id for p in found] for c, found in sorted(planner.cohorts.items())},
        "models": models,
        "files": planner.earlier.files,
        "withheld": planner.earlier.withheld,
        "lenses": dict(sorted(planner.lenses.items())),
        "synonyms": planner.synonyms,
        "links": planner.earlier.links,
        "tables": tables,
    }, planner.tokens


def _pin_model(planner: Planner, previous: Lock | None) -> PinnedModel:
    paths, spec = planner.draft.paths, planner.draft.protocol.model
    place = f"{paths.name(paths.draft)}: model"
    if spec is None:
        raise InvalidInput(f"{place}: is required, since a measurement needs one")
    if not isinstance(spec, LanguageModel):
        raise InvalidInput(f"{place}: a measurement on prompts needs a language model")
    revision, before = spec.revision, previous and previous.protocol.model
    if (
        previous
        and previous.models
        and isinstance(before, LanguageModel)
        and (before.id, before.revision) == (spec.id, revision)
    ):
        revision = previous.models["model"].commit  # An amendment does not follow a moving branch.
    try:
        folder, commit = find_model(paths, spec.id, revision)
        from lawful_prereg.plan.inspect_model import inspect_model

        fields, encoder = inspect_model(spec, folder)
        files = pin_model_files(folder)
    except InvalidInput as error:
        raise InvalidInput(f"{place}: {error}") from None
    planner.take_model(fields | {"name": "model"}, encoder)
    terms = sorted({term for prompt in planner.prompts for term in prompt.item.tracked})
    prompts = {
        p.item.id: Encoding(
            ids=pack(list(p.ids)), rendered=None if p.text == p.item.text else p.text
        )
        for p in planner.prompts
    }
    return PinnedModel(
        id=spec.id,
        commit=commit,
        files=files,
        prompts=prompts,
        terms={term: encoder.term([term, *planner.synonyms.get(term, [])]) for term in terms},
        **{name: value for name, value in fields.items() if name in PinnedModel.model_fields},
    )


def _same_inputs(draft: Draft, lock: Lock) -> bool:
    now, then = draft.protocol, lock.protocol
    manifests = [*now.manifests.prompts, *now.manifests.layers, *now.manifests.directions]
    folders = [(m, local_folder(draft.paths, m.id)) for m in lock.models.values() if not m.commit]
    return (
        all(
            getattr(now, f) == getattr(then, f)
            for f in ("model", "lenses", "cohorts", "measurements")
        )
        and manifests
        == [*then.manifests.prompts, *then.manifests.layers, *then.manifests.directions]
        and all(draft.sources[name].digest == lock.sources[name].digest for name in manifests)
        and not any(pinned_file_changes(draft.paths, lock))
        and not any(any(model_changes(m, folder)) for m, folder in folders if folder.is_dir())
    )


def binding(draft: Draft, measured: dict[str, Any], measurement: str) -> str:
    """The digest of a measurement and all that its rows depend on."""
    table: Table = measured["tables"][measurement]
    spec = next(m for m in draft.protocol.measurements if m.id == measurement)
    depends: dict[str, Any] = {"spec": spec.dump(), "table": table.dump()}
    if spec.kind == "rating":
        depends["sources"] = [binding(draft, measured, n) for n in sorted(spec.sets.measurements())]
    if isinstance(spec, LawMeasurement):
        depends["seed"] = draft.protocol.seed
    if table.model:
        model: PinnedModel = measured["models"][table.model]
        depends |= {
            "seed": draft.protocol.seed,
            "files": {name: file.canonical or file.digest for name, file in model.files.items()},
            "engine": [model.dtype, model.attention, model.path],
            "prompts": [model.prompts[prompt].ids for prompt in table.prompts],
            "terms": [model.terms[term] for term in table.levels("term")],
            "lenses": [
                binding(draft, measured, lens.measurement) if lens.measurement else lens.digests
                for lens in (measured["lenses"][name] for name in table.lenses)
            ],
            "directions": [r.dump() for r in measured["directions"] if r.id in table.directions],
        }
    return digest_json(depends)
