"""What tokens spell, and their places among all logits."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

_WORD_LIKE = re.compile(r" ?[^\W_]+(?:['’-][^\W_]+)*")  # noqa: RUF001


class Vocabulary:
    def __init__(self, folder: Path, size: int) -> None:
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
        self.size, self._special = size, set(self.tokenizer.all_special_ids)
        self._anchor: list[int] = self.tokenizer("a", add_special_tokens=False)["input_ids"]

    def spell(self, sequences: list[list[int]]) -> list[str]:
        """As they read in running text, where some tokenizers drop a first space."""
        given = [self._anchor, *(self._anchor + tokens for tokens in sequences)]
        anchor, *texts = self.tokenizer.batch_decode(given, clean_up_tokenization_spaces=False)
        return [text[len(anchor) :] for text in texts]

    def encodes(self, text: str, ids: tuple[int, ...]) -> bool:
        """Whether these are the text's tokens, apart from special ones around it."""
        own = tuple(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        return any(
            ids[at : at + len(own)] == own and {*ids[:at], *ids[at + len(own) :]} <= self._special
            for at in range(len(ids) - len(own) + 1)
        )

    @cached_property
    def word_like(self) -> Tensor:
        """Letters and digits, with a hyphen or apostrophe inside at most; no control token."""
        known = min(len(self.tokenizer), self.size)
        texts, mask = self.spell([[token] for token in range(known)]), torch.zeros(self.size).bool()
        mask[:known] = torch.tensor([bool(_WORD_LIKE.fullmatch(text)) for text in texts])
        mask[[token for token in self._special if token < self.size]] = False
        return mask


def ranks_of(logits: Tensor, values: Tensor) -> Tensor:
    """The tie rule of every readout: 1 + the number of strictly larger logits. `values` holds some
    logits of each row."""
    if values.shape[1] > 8:  # One partial sort then beats a sweep for each.
        reach = int((logits >= values.amin(dim=1, keepdim=True)).sum(dim=1).max())
        return 1 + torch.searchsorted(-logits.topk(reach, dim=1).values, -values)
    larger = torch.empty_like(logits)  # Float32 counts exactly to 16 million, and sums fastest.
    counts = [torch.gt(logits, column[:, None], out=larger).sum(dim=1) for column in values.T]
    return 1 + torch.stack(counts, dim=1).long()


def top_tokens(logits: Tensor, count: int, allowed: Tensor | None) -> Tensor:
    """Each row's likeliest tokens, the lower id first among equals."""
    if allowed is not None:
        logits = logits.masked_fill(~allowed.to(logits.device), -torch.inf)
    values, tokens = logits.topk(min(count + 1, logits.shape[1]), dim=1)
    tied = (values[:, 1:] == values[:, :-1]).any(dim=1)
    tokens[tied, :count] = logits[tied].sort(dim=1, descending=True, stable=True).indices[:, :count]
    return tokens[:, :count]
