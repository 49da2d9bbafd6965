"""Pinning a lens, and refusing one that was fitted on another model."""

import json
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import torch
import yaml  # type: ignore[import-untyped, unused-ignore]
from safetensors import SafetensorError
from safetensors.torch import load_file

from lawful_prereg.engine.lens_files import read_published
from lawful_prereg.errors import InvalidInput, show
from lawful_prereg.measure.hub import hub_file
from lawful_prereg.measure.lenses import lens_file
from lawful_prereg.plan.corpus import read_corpus
from lawful_prereg.seal.canonical import digest_file, read_json, read_text
from lawful_prereg.seal.layout import inside
from lawful_prereg.seal.model_files import require_content
from lawful_prereg.spec.lenses import FitLens, LensSource
from lawful_prereg.spec.lock import PinnedLens, PinnedModel

if TYPE_CHECKING:
    from lawful_prereg.plan.planner import Planner


def pin_lens(source: LensSource, planner: "Planner") -> PinnedLens:
    earlier = planner.earlier
    if source.study and source.measurement:
        lock = earlier.sealed(source.study).lock
        spec = lock.measurement(source.measurement) if source.measurement in lock.tables else None
        if not isinstance(spec, FitLens):
            raise InvalidInput(f"{source.study} has no fit_lens named {source.measurement}")
        table, fits = lock.tables[spec.id], range(len(spec.seeds))
        files = [earlier.arrays(source.study, spec.id, lens_file(fit)) for fit in fits]
        return PinnedLens(
            fits=len(files),
            layers=table.job["layers"],
            records=spec.records,
            corpus=table.texts,
            files=files,
            digests=[earlier.pin(file) for file in files],
        )
    commit, digests, layers, records = None, [], [], []

    def fetch(name: str) -> Path:
        nonlocal commit
        if source.hub:
            revision = commit or earlier.revision(source.hub, source.revision)
            path, commit = hub_file(source.hub, name, revision)
            return path
        if not (path := inside(earlier.paths.root, name)).is_file():
            raise InvalidInput(f"{name} is missing")
        require_content(path)
        earlier.pin(name)
        return path

    for name in source.files or []:
        if name.endswith(".pt"):
            about = _described(name, fetch, planner)
            content = read_published(path := fetch(name))
            matrices, about["records"] = content["J"], content["n_prompts"]
        else:
            matrices, about = _own_format(path := fetch(name))
        _require_fitting(name, matrices, about, planner.pinned)
        digests.append(digest_file(path))
        layers.append(set(matrices))
        records.append(about["records"])
    return PinnedLens(
        fits=len(digests),
        layers=sorted(set.intersection(*layers)),
        records=min(records),
        corpus=list(read_corpus(source.corpus, earlier)[0].values()) if source.corpus else [],
        files=source.files or [],
        digests=digests,
        hub=source.hub,
        commit=commit,
    )


def _own_format(path: Path) -> tuple[dict[int, torch.Tensor], dict[str, Any]]:
    try:
        tensors = load_file(path)
        about = json.loads(tensors.pop("about").numpy().tobytes())
        matrices = {int(name.removeprefix("layer.")): tensor for name, tensor in tensors.items()}
        return matrices, {"weights": about["weights"], "records": int(about["records"])}
    except (SafetensorError, KeyError, ValueError, TypeError):
        raise InvalidInput(f"{path.name}: is no lens that this package wrote, nor a .pt") from None


def _described(name: str, fetch: Callable[[str], Path], planner: "Planner") -> dict[str, Any]:
    """The weights that a `.pt` file is for: by its sidecar, or else by the config beside it."""
    sidecar, config = f"{name}.meta.json", str(PurePosixPath(name).with_name("config.yaml"))
    absent = []
    for file in (sidecar, config):
        try:
            path = fetch(file)
        except InvalidInput as error:
            absent += error.problems
            continue
        if file == sidecar:
            return _sidecar(read_json(path, file), planner)
        return _neuronpedia(read_text(path, file), file, planner.pinned)
    raise InvalidInput(
        f"{name} needs {sidecar} or {config}, to say which model it was fitted on", *absent
    )


def _neuronpedia(text: str, file: str, model: PinnedModel) -> dict[str, Any]:
    """Its config names the model, but no revision and no digest."""
    try:
        config = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise InvalidInput(f"{file}: is not YAML: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict) or not isinstance(named := config.get("hf_model_name"), str):
        raise InvalidInput(f"{file}: needs hf_model_name, the model that the lens was fitted on")
    theirs, ours = named.lower(), model.id.lower()
    if not (model.commit and "/" in theirs and "/" in ours):  # A folder or an alias has no owner.
        theirs, ours = Path(theirs).name, Path(ours).name
    if theirs != ours:
        raise InvalidInput(
            f"it was fitted on another model: {show(named)}, not {show(model.id)}; use that model, "
            "from the Hub or in a folder of its name"
        )
    return {"weights": model.weights}


def _sidecar(sidecar: Any, planner: "Planner") -> dict[str, Any]:
    """A published sidecar has no digest of the weights, so names and shapes stand for one."""
    model = planner.pinned
    theirs = sidecar.get("model") if isinstance(sidecar, dict) else None
    if not isinstance(theirs, dict) or sidecar.get("format_version") != 1:
        raise InvalidInput("its sidecar needs format_version 1, and `model`")
    if "weights" in theirs:
        return {"weights": theirs["weights"]}
    named = str(theirs.get("requested_id"))
    tokenizer = str(theirs.get("tokenizer_name_or_path"))
    # Weights may pad the vocabulary, so its size may have been counted with or without that.
    tokens, padded = planner.encoder.tokenizer, planner.model["vocabulary"]
    counted = theirs.get("vocab_size")
    wanted = {
        "model": (named, model.id) if model.commit else (Path(named).name, Path(model.id).name),
        "tokenizer": (tokenizer, named),
        "n_layers": (theirs.get("n_layers"), model.blocks),
        "d_model": (theirs.get("d_model"), model.width),
        "vocab_size": (padded if counted in (len(tokens), tokens.vocab_size) else counted, padded),
    } | ({"revision": (theirs.get("model_revision"), model.commit)} if model.commit else {})
    if wrong := [f"{k} {show(a)}, not {show(b)}" for k, (a, b) in wanted.items() if a != b]:
        raise InvalidInput(f"it was fitted on another model: {'; '.join(wrong)}")
    return {"weights": model.weights}


def _require_fitting(
    name: str, matrices: dict[int, torch.Tensor], about: dict[str, Any], model: PinnedModel
) -> None:
    if about["weights"] != model.weights:
        raise InvalidInput(
            f"{name}: was fitted on another model, with the weights {about['weights']}"
        )
    for layer, matrix in matrices.items():
        if not 0 <= layer < model.blocks:
            raise InvalidInput(f"{name}: has layer {layer}, and the model {model.blocks} blocks")
        if matrix.shape != (model.width, model.width) or not matrix.isfinite().all():
            raise InvalidInput(f"{name}: layer {layer} is not a finite {model.width}-square matrix")
