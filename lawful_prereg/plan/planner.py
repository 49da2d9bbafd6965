"""Resolving a draft's measurements against its model."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import polars as pl

from lawful_prereg.endpoints.matching import matches
from lawful_prereg.endpoints.sheet import Sheet
from lawful_prereg.errors import InvalidInput, Problems, hint, show
from lawful_prereg.measure.planning import Prompt, describe_columns, labelled_axis
from lawful_prereg.plan.draft import Draft
from lawful_prereg.plan.earlier import Earlier
from lawful_prereg.spec.directions import Direction
from lawful_prereg.spec.layers import LayerSet
from lawful_prereg.spec.lock import Design, pack
from lawful_prereg.spec.measurements import Marker, Position
from lawful_prereg.spec.prompts import Answers
from lawful_prereg.spec.protocol import Use
from lawful_prereg.store.frames import DTYPES

if TYPE_CHECKING:
    from lawful_prereg.plan.encoder import Encoder


class Planner:
    """What `measure.planning.Planning` promises. It keeps what was resolved, for the lock."""

    encoder: "Encoder"
    model: dict[str, Any]

    def __init__(self, draft: Draft) -> None:
        self.draft, self.design = draft, Design()
        self.earlier = Earlier(draft.paths)
        self.prompts: list[Prompt] = []
        self.layer_sets: dict[str, list[int]] = {}
        self.cohorts: dict[str, list[Prompt]] = {}
        self.tokens: dict[str, Any] = {}
        """What answers, concept words and markers became, for `check` to show."""

    def take_model(self, fields: dict[str, Any], encoder: "Encoder") -> None:
        self.model, self.encoder, problems = fields, encoder, Problems()
        for manifest, items in self.draft.prompts:
            with problems.at():
                self.prompts += encoder.prompts(items, manifest)
        self.prompts.sort(key=lambda prompt: (prompt.ids, prompt.item.id))
        with problems.at("prompts"):
            self.design = self._design()
        problems.raise_any()
        for name, cohort in self.draft.protocol.cohorts.items():
            with problems.at(f"cohorts.{name}"):
                chosen = matches(self._labels, cohort.where, strict=True)
                self.cohorts[name] = [p for p, yes in zip(self.prompts, chosen, strict=True) if yes]
                if not self.cohorts[name]:
                    raise InvalidInput("no prompt matches")
        problems.raise_any()

    @cached_property
    def _labels(self) -> Sheet:
        axis = labelled_axis("prompt", {p.item.id: p.item.labels for p in self.prompts})
        types = {name: DTYPES[c.type] for name, c in describe_columns([axis], {}).items()}
        return Sheet(pl.DataFrame(axis.keys | axis.labels, schema=types), frozenset(types))

    def _design(self) -> Design:
        manifests = [manifest for manifest, _ in self.draft.prompts]
        labels = {name for item in self.draft.items for name in item.labels}

        def columns(given: list[str | None], *defaults: str) -> list[str]:
            names = sorted({name for name in given if name})
            if unknown := [name for name in names if name not in labels]:
                raise InvalidInput(
                    f"no prompt has the label {unknown[0]}; {hint(unknown[0], labels)}"
                )
            return [f"prompt.{name}" for name in names or sorted(labels.intersection(defaults))]

        if len(families := columns([m.family for m in manifests], "family")) > 1:
            raise InvalidInput(f"the manifests name different families: {', '.join(families)}")
        return Design(
            repeats=columns([m.order for m in manifests], "order", "answer_order"),
            family=next(iter(families), None),
            factors=columns([name for m in manifests for name in m.factors]),
            nuisance=columns([name for m in manifests for name in m.nuisance]),
        )

    def cohort(self, name: str | None) -> tuple[list[Prompt], Use]:
        if not self.prompts:
            raise InvalidInput("it needs prompts; list a prompts manifest under manifests.prompts")
        if name is None and not self.cohorts:
            return self.prompts, "test"
        if name not in self.cohorts:
            problem = "is required once any is declared" if name is None else f"no {show(name)}"
            raise InvalidInput(f"cohort: {problem}; {hint(name, self.cohorts)}")
        return self.cohorts[name], self.draft.protocol.cohorts[name].use

    def layers(self, name: str) -> list[int]:
        if name not in self.draft.layers:
            raise InvalidInput(f"layers: no set {show(name)}; {hint(name, self.draft.layers)}")
        chosen = self.draft.layers[name]
        try:
            if chosen.selection:
                chosen = LayerSet(layers=[self.earlier.layer(chosen.selection)])
            return self.layer_sets.setdefault(name, chosen.resolve(self.model["blocks"]))
        except InvalidInput as error:
            raise InvalidInput(f"layer set {name}: {error}") from None

    def answer_ids(
        self, prompts: list[Prompt], answers: list[Answers]
    ) -> list[tuple[list[int], list[int]]]:
        found = self.encoder.answers(prompts, answers)
        for pair, ids in zip(answers, found, strict=True):
            self.note(f"answer {show(pair.positive)}", ids[0])
            self.note(f"answer {show(pair.negative)}", ids[1])
        return found

    def positions(self, prompts: list[Prompt], position: Position) -> list[range]:
        problems, spans = Problems(), []
        named = isinstance(position, Marker) and any(
            position.marker in p.item.markers for p in prompts
        )
        for prompt in prompts:
            with problems.at(f"position: prompt {show(prompt.item.id)}"):
                spans.append(self._span(prompt, position, named))
        problems.raise_any()
        return spans

    def _span(self, prompt: Prompt, position: Position, named: bool) -> range:
        length = len(prompt.ids)
        if position == "all":
            return range(length)
        if isinstance(position, Marker):
            if named and position.marker not in prompt.item.markers:
                raise InvalidInput(f"lacks the marker {show(position.marker)}, which others have")
            text = prompt.item.markers.get(position.marker, position.marker)
            index = self.encoder.marker(prompt, text)
            self.note(f"marker {show(text)}", [prompt.ids[index]])
        else:
            index = position if isinstance(position, int) else -1
        if not -length <= index < length:
            raise InvalidInput(f"has {length} tokens, so none at {index}")
        return range(index % length, index % length + 1)

    def directions(self, names: list[str], layers: list[int]) -> list[tuple[Direction, Any]]:
        from lawful_prereg.plan.recipes import resolve_recipes

        return resolve_recipes(self, names, layers)

    def note(self, what: str, ids: list[int]) -> None:
        forms = self.tokens.setdefault(what, {})
        if pack(ids) not in forms:
            forms[pack(ids)] = self.encoder.pieces(ids)
