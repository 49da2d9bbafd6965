"""`new`: the shipped studies as drafts to start from."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lawful_prereg.errors import InvalidInput, hint, show
from lawful_prereg.seal.canonical import loads, pretty, read_json
from lawful_prereg.seal.layout import StudyPaths, all_studies, write_whole
from lawful_prereg.text import Json

_PACKAGE = Path(__file__).parents[1]
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent
"""A wheel holds the checkout's drafts, in the checkout's layout."""
_FILES = ("manifests/", "models/", "code/")


def templates() -> dict[str, str]:
    """Each template's title."""
    return {name: _shipped(f"protocols/{name}.json")["title"] for name in all_studies(SHIPPED)}


def new(root: Path, template: str, study: str, earlier: bool) -> Json:
    if template not in (known := templates()):
        raise InvalidInput(f"there is no template {show(template)}; {hint(template, known)}")
    copy = _Copy(root, earlier)
    copy.add(template, study)
    if clashes := [name for name, data in copy.files.items() if _differs(root / name, data)]:
        raise InvalidInput(
            f"{clashes[0]} exists with other content; choose another name, or move it"
        )
    for name, data in copy.files.items():
        if not (root / name).exists():
            write_whole(root / name, data)
    return {"study": study, "files": list(copy.files), "run_first": copy.first, "notes": copy.notes}


class _Copy:
    """A template may cite earlier studies. Those that the workspace has frozen stay cited, and with
    `earlier` the others are copied too. Otherwise the draft is made to stand alone."""

    def __init__(self, root: Path, earlier: bool) -> None:
        self.root, self.earlier = root, earlier
        self.files: dict[str, bytes] = {}
        self.first: list[str] = []
        self.notes: list[str] = []

    def add(self, template: str, study: str) -> None:
        draft = (paths := StudyPaths(self.root, study)).name(paths.draft)
        protocol = _shipped(f"protocols/{template}.json")
        for lens, source in list(protocol.get("lenses", {}).items()):
            if "study" in source and not self._cited(source["study"]):
                self._fit_here(protocol, study, lens, protocol["lenses"].pop(lens))
        for kind, names in protocol.get("manifests", {}).items():
            for place, name in enumerate(names):
                if name not in self.files:
                    names[place] = self._manifest(name, kind, template, study)
        for name in _strings(protocol):
            if name.startswith(_FILES) and (SHIPPED / name).is_file():
                self.files.setdefault(name, (SHIPPED / name).read_bytes())
        self.files[draft] = _written(protocol, f"protocols/{template}.json")

    def _manifest(self, name: str, kind: str, template: str, study: str) -> str:
        """Each study gets its own copy, since editing a shared one would close others' gates."""
        content, stem = _shipped(name), Path(name).name
        for key, chosen in content["sets"].items() if kind == "layers" else ():
            if (cites := chosen.get("selection")) and not self._cited(cites["study"]):
                outcomes = _shipped(f"analysis/{cites['study']}/results.json")["selections"]
                content["sets"][key] = {"layers": [outcomes[cites["id"]]["chosen"]]}
                self.notes.append(f"the layer set {key} is what {cites['study']} chose on SmolLM2")
        own = stem.removeprefix(template) if stem.startswith(f"{template}.") else f".{stem}"
        self.files[copied := f"manifests/{study}{own}"] = _written(content, name)
        return copied

    def _cited(self, study: str) -> bool:
        if StudyPaths(self.root, study).frozen.exists():
            return True
        if self.earlier and study not in self.first:
            self.add(study, study)
            self.first.append(study)
        return self.earlier

    def _fit_here(self, protocol: Json, study: str, lens: str, source: Json) -> None:
        theirs = _shipped(f"protocols/{source['study']}.json")
        fit = next(m for m in theirs["measurements"] if m["id"] == source["measurement"])
        sets = {k: v for p in theirs["manifests"]["layers"] for k, v in _shipped(p)["sets"].items()}
        manifest = {"kind": "layers", "format": 1, "sets": {f"{lens}-fit": sets[fit["layers"]]}}
        self.files[name := f"manifests/{study}.{lens}-fit.layers.json"] = pretty(manifest)
        protocol["manifests"].setdefault("layers", []).append(name)
        protocol["measurements"].insert(0, fit | {"id": lens, "layers": f"{lens}-fit"})
        self.notes.append(f"it fits the lens {lens} itself, as {source['study']} does")


def _shipped(name: str) -> Any:
    return read_json(SHIPPED / name, name)


def _written(content: Json, original: str) -> bytes:
    """Unchanged content keeps its layout."""
    return (SHIPPED / original).read_bytes() if content == _shipped(original) else pretty(content)


def _differs(path: Path, data: bytes) -> bool:
    if not path.exists() or path.read_bytes() == data:
        return False
    return path.suffix != ".json" or read_json(path, path.name) != loads(data.decode(), path.name)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _strings(part)
