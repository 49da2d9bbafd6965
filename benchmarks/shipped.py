"""Every command on shipped studies, at their own size and with ten times their prompts.

Each size is taken from draft to bundle through Python, or with --process by the `lawful` command.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import transformers
from timing import header, row, seconds

from lawful_prereg import InvalidInput, Workspace
from lawful_prereg.spec.prompts import PromptsManifest

UNITS = ("family", "law", "triplet", "object", "condition", "material")
"""Labels that take new levels in each copy of the prompts, so that the units multiply too."""
VERBS = ("check", "freeze", "run", "analyze", "status", "diff", "audit", "replay", "report")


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
    for named in protocol.get("models", {}).values() or [protocol["model"]]:
        named |= {"id": model, "revision": None} if model and "id" in named else {}
    path.write_text(json.dumps(protocol | {"role": "exploratory"}))
    return protocol


def timed(workspace: Workspace, study: str, table: str, process: bool) -> dict[str, float]:
    def call(verb: str, *more: str) -> None:
        if process:
            command = [sys.executable, "-m", "lawful_prereg", "-C", workspace.root, verb, study]
            trust = ["--trust-code"] * (verb == "replay")
            subprocess.run([*command, *more, *trust], check=True, capture_output=True)
        else:
            getattr(workspace, verb)(
                study, *more, **{"trust_code": True} if verb == "replay" else {}
            )

    more = dict.fromkeys(VERBS, ()) | {
        "export": (table, str(workspace.root / "rows.parquet")),
        "bundle": (str(workspace.root / "study.zip"),),
    }
    return {verb: seconds(partial(call, verb, *given)) for verb, given in more.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+")
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--thin", action="store_true", help=thin_model.__doc__)
    parser.add_argument("--process", action="store_true")
    asked = parser.parse_args()
    transformers.logging.disable_progress_bar()
    header("Study", "Size", *(f"`{verb}`" for verb in (*VERBS, "export", "bundle")))
    with tempfile.TemporaryDirectory() as folder:
        model = thin_model(Path(folder, "thin")) if asked.thin else None
        for study in asked.studies:
            for times in asked.times:
                workspace = Workspace.init(Path(folder, f"{study}-{times}"))
                table = draft(workspace, study, times, model)["measurements"][-1]["id"]
                try:
                    found = timed(workspace, study, table, asked.process)
                except InvalidInput as error:
                    row(f"`{study}`", f"{times}x", f"refused: {error.problems[0]}")
                else:
                    row(f"`{study}`", f"{times}x", *(f"{s:.1f}" for s in found.values()))


if __name__ == "__main__":
    main()
