"""Steps on words and ranks in plain sentences."""

from lawful_prereg.spec import word_steps


def describe(step: word_steps.WordStep) -> str:
    return f"count 1 where the text holds {' or '.join(map(repr, step.any))} and 0 elsewhere"
