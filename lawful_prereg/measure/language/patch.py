"""`patch`: the answers after a state is replaced by that of a donor prompt."""

from lawful_prereg.errors import Problems
from lawful_prereg.measure.language.edits.patching import (
    PatchingEdits,
    cut_pair_chunks,
    plan_patching,
)
from lawful_prereg.measure.language.parts import TablePart, join_parts, with_work
from lawful_prereg.measure.language.plan import LanguageJob, Plan
from lawful_prereg.measure.language.reads.answers import (
    CLEAN,
    EDITED_ANSWER_COLUMNS,
    AnswerRead,
    plan_answers,
)
from lawful_prereg.measure.planning import Planning, distinct_prefixes
from lawful_prereg.spec.lock import TablePlan
from lawful_prereg.spec.measurements import Patch


def plan(spec: Patch, planning: Planning) -> TablePlan:
    """The table of a `patch`: one row for each prompt, rule, donor, position, layer and site."""
    prompts, use = planning.cohort(spec.cohort)
    problems = Problems()
    with problems.at():
        answers = plan_answers(spec, planning, prompts, EDITED_ANSWER_COLUMNS)
    with problems.at():
        patching = plan_patching(spec, planning, prompts)
    problems.raise_any()

    main_value = "margin" if "margin" in answers.values else "logp_positive"
    baseline = TablePart(values={CLEAN + main_value: "number"})
    table = join_parts(planning, use, patching, answers, baseline)

    fed_tokens = {p.item.id: fed for p, fed in zip(prompts, answers.fed_tokens, strict=True)}
    targets = [pair.target for pair in patching.pairs]
    row_costs = [
        len(target.prompt.ids) - target.positions.start + fed_tokens[target.prompt.item.id]
        for target in targets
    ]
    _, layers, sites = patching.axes
    blocks = planning.model["blocks"]
    share_above = sum(1 - (layer + 0.5) / blocks for layer in layers.keys["layer"])
    return with_work(
        table,
        chunks=cut_pair_chunks(patching.pairs, len(layers) * len(sites), row_costs),
        cost=distinct_prefixes(prompts) + round(sum(row_costs) * share_above * len(sites)),
    )


class PatchJob(LanguageJob):
    """Reads the answers under patching."""

    def build_plan(self) -> Plan:
        return Plan(PatchingEdits(self), AnswerRead(self.table))
