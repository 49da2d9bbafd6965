"""What `check` prints of the model's input."""

import json
from collections.abc import Iterator

from lawful_prereg.text import Json

_TOKENS_SHOWN = 30


def inputs(plan: Json) -> Iterator[str]:
    for what, forms in list(plan["tokens"].items())[:_TOKENS_SHOWN]:
        for ids, pieces in forms.items():
            yield f"Tokens of {what}: [{ids}] {json.dumps(pieces, ensure_ascii=False)}"
    if (more := len(plan["tokens"]) - _TOKENS_SHOWN) > 0:
        yield f"... and {more} more in --json"
