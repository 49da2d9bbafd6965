"""What `check` prints of the model's input."""

import json
from collections.abc import Iterator

from lawful_prereg.text import Json, counted

_TOKENS_SHOWN = 30


def inputs(plan: Json) -> Iterator[str]:
    """One whole prompt for each model, and then the tokens of answers, concepts and markers."""
    for model, example in plan["examples"].items():
        on = f" on {model}" if len(plan["examples"]) > 1 else ""
        yield f"Prompt {_quoted(example['prompt'])}{on}, {counted(example['length'], 'token')}:"
        yield f"  {_quoted(example['text'])}"
        yield f"  last tokens: {_quoted(example['last_tokens'])}"
        for side in ("positive", "negative"):
            if example[side]:
                yield f"  {side} answer: {' or '.join(map(_quoted, example[side]))}"
    for what, forms in list(plan["tokens"].items())[:_TOKENS_SHOWN]:
        for ids, pieces in forms.items():
            yield f"Tokens of {what}: [{ids}] {_quoted(pieces)}"
    if (more := len(plan["tokens"]) - _TOKENS_SHOWN) > 0:
        yield f"... and {more} more in --json"


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
