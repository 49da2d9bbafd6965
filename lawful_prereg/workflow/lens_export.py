"""`export-lens`: a fitted lens as a folder that is ready for the Hub."""

import io
from pathlib import Path
from typing import Any

import torch

from lawful_prereg.engine.lens_files import tensor_name
from lawful_prereg.errors import InvalidInput, Refused
from lawful_prereg.measure.lenses import lens_file
from lawful_prereg.seal.canonical import pretty
from lawful_prereg.seal.history import History
from lawful_prereg.seal.layout import StudyPaths, write_whole
from lawful_prereg.spec.lenses import FitLens
from lawful_prereg.store.records import Records
from lawful_prereg.workflow.folders import output_path

_CARD = """---
{base}tags: [interpretability, jacobian-lens]
---

# Jacobian lens for {model}

{fits} fit(s), each the mean over {records} records of up to {tokens} tokens, from the layers
{layers} to layer {target}. Each is here as float32 safetensors, and as a `.pt` dictionary (in
float16 where that can hold it) with its sidecar, which gives the recipe and the weights' digests.

Fitted by the lawful_prereg study `{study}`, whose ledger head was `{head}`.
"""


def export_lens(paths: StudyPaths, measurement: str, folder: Path) -> dict[str, Any]:
    history = History(paths)
    records, lock = Records(history, measurement), history.lock
    if not isinstance(spec := lock.measurement(measurement), FitLens):
        raise InvalidInput(f"{measurement} is not a fit_lens")
    if not records.progress.sealed:
        raise Refused(records.not_sealed())
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InvalidInput(f"{folder} is not empty; name a new folder")
    job, model = records.table.job, lock.models[records.table.model or ""]
    names, target = [], output_path(paths.root, folder / "README.md").parent

    def write(name: str, data: bytes) -> None:
        write_whole(target / name, data)
        names.append(name)

    for fit, seed in enumerate(spec.seeds):
        arrays, packed = records.read_arrays(lens_file(fit)) or {}, io.BytesIO()
        matrices = {layer: torch.tensor(arrays[tensor_name(layer)]) for layer in job["layers"]}
        if all(matrix.half().isfinite().all() for matrix in matrices.values()):
            matrices = {layer: matrix.half() for layer, matrix in matrices.items()}
        about = {"n_prompts": spec.records, "source_layers": job["layers"], "d_model": model.width}
        torch.save({"J": matrices} | about, packed)
        sidecar = {
            "format_version": 1,
            "source_layers": job["layers"],
            "target_layer": job["target"],
            "model": {"requested_id": model.id, "model_revision": model.commit}
            | {"tokenizer_name_or_path": model.id, "n_layers": model.blocks}
            | {"d_model": model.width, "dtype": model.dtype, "weights": model.weights},
            "recipe": {"n_fit": spec.records, "max_seq_len": spec.max_tokens}
            | {"target_layer": spec.target, "skip_first": spec.skip},
            "corpus": spec.corpus.dump()
            | {"records": spec.records, "seed": seed, "sha256": job["corpus"]["sha256"][fit]},
        }
        stored = records.progress.folder / f"{lens_file(fit)}.safetensors"
        write(f"seed{seed}.safetensors", stored.read_bytes())
        write(f"seed{seed}.pt", packed.getvalue())
        write(f"seed{seed}.pt.meta.json", pretty(sidecar))
    card = _CARD.format(
        base=f"base_model: {model.id}\n" if model.commit else "",
        model=model.id,
        fits=len(spec.seeds),
        records=spec.records,
        tokens=spec.max_tokens,
        layers=", ".join(map(str, job["layers"])),
        target=job["target"],
        study=paths.study,
        head=history.last_result.digest,
    )
    write("README.md", card.encode())
    return {"folder": str(folder), "files": names}
