"""Every command on shipped studies, at their own size and with ten times their prompts or records.

Each size is taken from draft to bundle through Python, or with --process by the `lawful` command.
"""

import argparse
import itertools
import json
import shutil
import tempfile
from pathlib import Path

import transformers
from timing import header, row
from verbs import VERBS, timed

from lawful_prereg import Workspace
from lawful_prereg.spec.prompts import PromptsManifest
from lawful_prereg.workflow.templates import SHIPPED

UNITS = ("family", "law", "triplet", "object", "condition", "material")
"""Labels that take new levels in each copy of the prompts, so that the units multiply too."""
LENS = "readout-lens"


def thin_model(folder: Path) -> str:
    """SmolLM2's tokenizer and depth with random weights of width 32, to time the harness alone."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 2}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 1}
    config = transformers.AutoConfig.from_pretrained(name, **sizes, **heads)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return str(folder)


def copied(item: dict, copy: int) -> dict:
    labels = {k: f"{v}-{copy}" if copy and k in UNITS else v for k, v in item["labels"].items()}
    item = json.loads(json.dumps(item)) | {"labels": labels | {"copy": copy}}
    if copy:
        holder, key = (item, "text") if item["text"] else (item["messages"][0], "content")
        item["id"], holder[key] = f"{item['id']}-{copy}", f"({copy}) {holder[key]}"
    return item


def draft(workspace: Workspace, study: str, times: int, model: str | None) -> dict:
    workspace.new(study, study)
    protocol = json.loads((path := workspace.root / f"protocols/{study}.json").read_text())
    for name in protocol["manifests"].get("prompts", []) * (times > 1):
        manifest = json.loads((workspace.root / name).read_text())
        items = [item.dump() for item in PromptsManifest.model_validate(manifest).expand()]
        manifest["items"] = [copied(item, copy) for copy in range(times) for item in items]
        (workspace.root / name).write_text(json.dumps(manifest | {"template": None, "factors": {}}))
    for measurement in protocol["measurements"]:
        for rule in measurement.get("donors", []) * (times > 1):
            rule["same"] = [*rule.get("same", []), "copy"]
        for source in measurement.get("test", []):
            source["count"] *= times
        if measurement["kind"] == "fit_lens" and times > 1:
            corpus = workspace.root / measurement["corpus"]["path"]
            texts = [json.loads(line)["text"] for line in corpus.read_text().splitlines()]
            copies = ({"text": f"({copy}) {text}"} for copy in range(times) for text in texts)
            corpus.write_text("\n".join(map(json.dumps, copies)))
            measurement |= {name: measurement[name] * times for name in ("records", "shard")}
    for named in protocol.get("models", {}).values() or [protocol["model"]]:
        named |= {"id": model, "revision": None} if model and "id" in named else {}
    path.write_text(json.dumps(protocol | {"role": "exploratory"}))
    return protocol


def with_lens(folder: Path, model: str | None) -> Path:
    """A workspace in which the lens is fitted, for the studies that cite it."""
    if not folder.exists():
        draft(workspace := Workspace.init(folder), LENS, 1, model)
        workspace.freeze(LENS)
        workspace.run(LENS)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(Workspace.templates()))
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--thin", action="store_true", help=thin_model.__doc__)
    parser.add_argument("--process", action="store_true")
    asked = parser.parse_args()
    transformers.logging.disable_progress_bar()
    header("Study", "Size", *(f"`{verb}`" for verb in VERBS))
    with tempfile.TemporaryDirectory() as folder:
        model = thin_model(Path(folder, "thin")) if asked.thin else None
        for study, times in itertools.product(asked.studies, asked.times):
            root = Path(folder, "study")
            if "lenses" in json.loads((SHIPPED / f"protocols/{study}.json").read_text()):
                shutil.copytree(with_lens(Path(folder, "lens"), model), root)
            workspace = Workspace(root) if root.exists() else Workspace.init(root)
            table = draft(workspace, study, times, model)["measurements"][-1]["id"]
            row(f"`{study}`", f"{times}x", *timed(workspace, study, table, asked.process))
            shutil.rmtree(root)


if __name__ == "__main__":
    main()
