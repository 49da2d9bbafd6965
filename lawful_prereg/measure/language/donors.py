"""Choosing donors by rules over labels."""

from collections import defaultdict
from typing import Any

from lawful_prereg.errors import InvalidInput, hint, show
from lawful_prereg.measure.planning import Prompt, type_of
from lawful_prereg.spec.base import MAX_ROWS
from lawful_prereg.spec.measurements import Donors


def choose_donors(rule: Donors, prompts: list[Prompt], pool: list[Prompt]) -> list[list[Prompt]]:
    """Each prompt's donors. No prompt is its own."""
    cycled = [rule.next] if rule.next else []
    for prompt in (*prompts, *pool):
        for label in (*rule.same, *rule.opposite, *cycled):
            if prompt.item.labels.get(label) is None:
                known = hint(label, prompt.item.labels)
                raise InvalidInput(f"the prompt {show(prompt.item.id)} lacks {label}; {known}")

    def of(prompt: Prompt, labels: list[str]) -> tuple[Any, ...]:
        return tuple(prompt.item.labels[label] for label in labels)

    found = {of(prompt, cycled) for prompt in (*prompts, *pool)}
    if rule.next:
        type_of(rule.next, [level for (level,) in found])
        if len(found) < 2:
            raise InvalidInput(f"next: {rule.next} has one level, so none follows it")
    levels = sorted(found)
    following = dict(zip(levels, levels[1:] + levels[:1], strict=True))
    alike: dict[tuple[Any, ...], list[Prompt]] = defaultdict(list)
    for donor in pool:
        alike[of(donor, rule.same + cycled)].append(donor)
    chosen, total = [], 0
    for prompt in prompts:
        donors = [
            donor
            for donor in alike[of(prompt, rule.same) + following[of(prompt, cycled)]]
            if donor is not prompt
            and all(
                donor.item.labels[label] != prompt.item.labels[label] for label in rule.opposite
            )
        ]
        if not donors:
            raise InvalidInput(f"no prompt can be a donor for {show(prompt.item.id)}")
        if len(donors) > 1 and rule.take == "one":
            raise InvalidInput(
                f"{len(donors)} prompts fit {show(prompt.item.id)}, such as "
                f'{show([d.item.id for d in donors[:2]], 200)}; name more labels, or "take": "all"'
            )
        if (total := total + len(donors)) > MAX_ROWS // 10:
            raise InvalidInput(f"it gives more than the limit of {MAX_ROWS // 10:,} pairs")
        chosen.append(donors)
    return chosen
