"""The table of a `readout`."""

from typing import Any

from lawful_prereg.errors import InvalidInput, Problems, show
from lawful_prereg.measure.language.score import AnswerPlan
from lawful_prereg.measure.language.spots import (
    find_spots,
    span_job,
    spot_axis,
    whole_prompt_chunks,
)
from lawful_prereg.measure.lenses import RAW, lens_axis
from lawful_prereg.measure.planning import Planning, Prompt, computed_table, distinct_prefixes
from lawful_prereg.spec.lock import Axis, Table
from lawful_prereg.spec.measurements import ColumnType, Readout

_TOKEN: dict[str, ColumnType] = {
    "token": "integer",
    "logit": "number",
    "continuation": "string",
    "continuation_token": "integer",
    "continuation_logp": "number",
}
_SCORES = ("logit_positive", "logit_negative", "score_positive", "score_negative", "margin")
VALUES: dict[str, dict[str, ColumnType]] = {
    "terms": _TOKEN | {"rank": "integer", "leaked": "boolean"},
    "top": _TOKEN | {"text": "string", "vocabulary_rank": "integer"},
    "answers": dict.fromkeys(_SCORES, "number"),
}


def plan(spec: Readout, planning: Planning) -> Table:
    problems, (prompts, use) = Problems(), planning.cohort(spec.cohort)
    with problems.at():
        layers = planning.layers(spec.layers)
        if RAW in spec.lenses:
            raise InvalidInput('lenses: a readout without a lens is "direct"')
        lenses, fields = lens_axis(planning, spec.lenses, layers)
    with problems.at():
        by_prompt = find_spots(planning, prompts, spec.position, apart=("all", "each"))
    with problems.at():
        answers = _answers(spec, planning, prompts) if spec.read == "answers" else None
        terms, notes = _terms(planning, prompts) if spec.read == "terms" else ({}, [])
    problems.raise_any()
    states, keys = len(layers) * len(lenses), dict[str, Any]()
    job: dict[str, Any] = answers.job if answers else {}
    if terms:
        keys["term"] = [t for spots in by_prompt for s in spots for t in terms[s.prompt.item.id]]
        by_prompt = [[s for s in spots for _ in terms[s.prompt.item.id]] for spots in by_prompt]
        job["tracked"] = {p: sorted(sum(own.values(), [])) for p, own in terms.items()}
    spots = [spot for own in by_prompt for spot in own]
    axes = [spot_axis(planning, spots, **keys), planning.layer_axis(spec.layers), lenses]
    ranks = spec.top if spec.read == "top" else 1
    if spec.read == "top":
        if ranks > planning.model["vocabulary"] // 10:
            raise InvalidInput(f"top: {ranks} is more than a tenth of this model's vocabulary")
        axes.append(Axis(keys={"rank": list(range(1, ranks + 1))}))
    distinct = len({(spot.prompt.item.id, spot.name) for spot in spots})
    return computed_table(
        planning,
        axes,
        answers.columns(VALUES[spec.read]) if answers else VALUES[spec.read],
        use=use,
        chunks=whole_prompt_chunks(by_prompt, states * ranks, states),
        cost=distinct_prefixes(prompts) + (0 if answers else distinct * states // 5),
        answers=answers.texts if answers else [],
        job=job | span_job(spots),
        notes=notes,
        **fields,
    )


def _answers(spec: Readout, planning: Planning, prompts: list[Prompt]) -> AnswerPlan:
    answers = AnswerPlan(spec, planning, prompts)
    for prompt, sides in zip(prompts, answers.ids, strict=True):
        if len(lengths := {len(tokens) for side in sides for tokens in side}) > 1:
            raise InvalidInput(
                f"the answers of {show(prompt.item.id)} have {min(lengths)} and {max(lengths)} "
                "tokens; a readout can compare only answers of one length"
            )
    return answers


def _terms(
    planning: Planning, prompts: list[Prompt]
) -> tuple[dict[str, dict[str, list[int]]], list[str]]:
    """Each prompt's terms that have a single-token spelling, and a note of those that have none."""
    problems, terms, dropped = Problems(), {}, set[str]()
    for prompt in prompts:
        ids = {term: planning.term(term) for term in prompt.item.tracked}
        dropped |= {term for term in ids if not ids[term]}
        terms[prompt.item.id] = own = {term: ids[term] for term in ids if ids[term]}
        if not own:
            problems.add(f"the prompt {show(prompt.item.id)} has no tracked term that is one token")
        owners: dict[int, str] = {}
        for term, token in [(name, token) for name in own for token in own[name]]:
            if owners.setdefault(token, term) != term:
                problems.add(f"the terms {show(owners[token])} and {show(term)} share a token")
    problems.raise_any()
    note = f"terms with no single-token spelling, and so no rank: {show(sorted(dropped), 2000)}"
    return terms, [note] * bool(dropped)
