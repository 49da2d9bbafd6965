"""Choosing donors, the prompts whose states are patched into another, by rules over labels."""

from collections import defaultdict
from typing import Any

from lawful_prereg.errors import InvalidInput, hint, show
from lawful_prereg.measure.planning import Prompt, type_of
from lawful_prereg.spec.base import MAX_ROWS
from lawful_prereg.spec.measurements import Donors

_MAX_PAIRS = MAX_ROWS // 10


def choose_donors(rule: Donors, prompts: list[Prompt], pool: list[Prompt]) -> list[list[Prompt]]:
    """For each prompt, the other prompts in `pool` that fit the rule."""
    next_labels = [rule.next] if rule.next else []
    _require_labels(prompts + pool, rule.same + rule.opposite + next_labels)
    following = _following_levels(prompts + pool, rule.next) if rule.next else {}
    candidates: dict[tuple[Any, ...], list[Prompt]] = defaultdict(list)
    for donor in pool:
        levels = [donor.item.labels[label] for label in rule.same + next_labels]
        candidates[tuple(levels)].append(donor)

    chosen = []
    pair_count = 0
    for prompt in prompts:
        labels = prompt.item.labels
        wanted = [labels[label] for label in rule.same]
        wanted += [following[labels[label]] for label in next_labels]
        donors = [
            donor
            for donor in candidates[tuple(wanted)]
            if donor is not prompt
            and all(donor.item.labels[label] != labels[label] for label in rule.opposite)
        ]
        if not donors:
            raise InvalidInput(f"no prompt can be a donor for {show(prompt.item.id)}")
        if len(donors) > 1 and rule.take == "one":
            raise InvalidInput(
                f"{len(donors)} prompts fit {show(prompt.item.id)}, such as "
                f'{show([d.item.id for d in donors[:2]], 200)}; name more labels, or "take": "all"'
            )
        pair_count += len(donors)
        if pair_count > _MAX_PAIRS:
            raise InvalidInput(f"it gives more than the limit of {_MAX_PAIRS:,} pairs")
        chosen.append(donors)
    return chosen


def _require_labels(prompts: list[Prompt], labels: list[str]) -> None:
    """Refuse the first prompt that lacks one of these labels."""
    for prompt in prompts:
        for label in labels:
            if prompt.item.labels.get(label) is None:
                known = hint(label, prompt.item.labels)
                raise InvalidInput(f"the prompt {show(prompt.item.id)} lacks {label}; {known}")


def _following_levels(prompts: list[Prompt], label: str) -> dict[Any, Any]:
    """Map each level of a label to the next in sorted order, and the last to the first."""
    levels: list[Any] = list(dict.fromkeys(prompt.item.labels[label] for prompt in prompts))
    type_of(label, levels)  # It refuses mixed types, which could not be sorted.
    if len(levels) < 2:
        raise InvalidInput(f"next: {label} has one level, so none follows it")
    levels.sort()
    return dict(zip(levels, levels[1:] + levels[:1], strict=True))
