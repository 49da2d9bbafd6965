"""Reading a draft: the protocol and its manifests."""

from dataclasses import dataclass, field
from typing import TypeVar

from lawful_prereg.errors import InvalidInput, Problems, hint, show
from lawful_prereg.seal.layout import StudyPaths, all_studies
from lawful_prereg.seal.pins import read_source
from lawful_prereg.spec.base import DEFAULTS, MAX_PROMPTS, File, parse, repeated
from lawful_prereg.spec.directions import Direction, DirectionsManifest
from lawful_prereg.spec.endpoints import EndpointSet, EndpointsManifest
from lawful_prereg.spec.layers import LayerSet, LayersManifest
from lawful_prereg.spec.lock import Source
from lawful_prereg.spec.prompts import Item, PromptsManifest
from lawful_prereg.spec.protocol import Protocol

F = TypeVar("F", bound=File)


@dataclass
class Draft:
    paths: StudyPaths
    protocol: Protocol
    sources: dict[str, Source]
    defaults: int
    """The version of the defaults under which the study was first frozen, or else today's."""
    prompts: list[tuple[PromptsManifest, list[Item]]] = field(default_factory=list)
    development: list[str] = field(default_factory=list)
    layers: dict[str, LayerSet] = field(default_factory=dict)
    directions: dict[str, Direction] = field(default_factory=dict)
    endpoints: EndpointSet = field(default_factory=EndpointSet)

    @property
    def items(self) -> list[Item]:
        return [item for _, items in self.prompts for item in items]


def read_draft(paths: StudyPaths, problems: Problems, defaults: int = DEFAULTS) -> Draft:
    """The draft, less any manifest that is wrong; what is wrong with it goes to `problems`."""
    name = paths.name(paths.draft)
    if not paths.draft.exists():
        raise InvalidInput(f"there is no {name}; {hint(paths.study, all_studies(paths.root))}")
    sources = {name: read_source(paths, name)}
    draft = Draft(paths, parse(Protocol, sources[name].content, name, defaults), sources, defaults)

    def each(kind: type[F], names: list[str]) -> list[tuple[str, F]]:
        found = []
        for name in names:
            with problems.at():
                sources[name] = read_source(paths, name)
                found.append((name, parse(kind, sources[name].content, name, defaults)))
        return found

    listed = draft.protocol.manifests
    for name, prompts in each(PromptsManifest, listed.prompts):
        with problems.at(name):
            draft.prompts.append((prompts, prompts.expand()))
    for name, prompts in each(PromptsManifest, draft.protocol.leakage.development):
        with problems.at(name):
            draft.development += [item.content for item in prompts.expand()]
    sets = [
        pair for _, layers in each(LayersManifest, listed.layers) for pair in layers.sets.items()
    ]
    recipes = [(r.id, r) for _, m in each(DirectionsManifest, listed.directions) for r in m.items]
    draft.layers, draft.directions = dict(sets), dict(recipes)
    manifests = [manifest for _, manifest in each(EndpointsManifest, listed.endpoints)]
    draft.endpoints = EndpointSet(
        items=[endpoint.with_defaults(defaults) for m in manifests for endpoint in m.items],
        families=[family for m in manifests for family in m.families],
        rules=[rule for m in manifests for rule in m.rules],
        selections=[selection for m in manifests for selection in m.selections],
    )
    ids = [item.id for item in draft.items]
    for what, names in (
        ("prompt", ids),
        ("layer set", (n for n, _ in sets)),
        ("direction", (n for n, _ in recipes)),
    ):
        for twice in repeated(names):
            problems.add(f"manifests: more than one {what} has the id {show(twice)}")
    if len(ids) > MAX_PROMPTS:
        problems.add(f"manifests: {len(ids):,} prompts; the limit is {MAX_PROMPTS:,}")
    return draft
