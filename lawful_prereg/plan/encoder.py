"""Text to token ids. Everything is tokenized in its context, and nothing is cut."""

import itertools
import re
from datetime import date
from typing import Any

import jinja2

from lawful_prereg.errors import InvalidInput, Problems, show
from lawful_prereg.measure.planning import AnswerIds, Prompt
from lawful_prereg.spec.prompts import Answers, Item, Rendering

_BATCH = 1024
_TODAY = re.compile(r"""strftime_now\s*\(\s*(["'])([^"']*)\1\s*\)""")


class Encoder:
    def __init__(self, tokenizer: Any, context: int | None, vocabulary: int) -> None:
        self.tokenizer, self.context, self.vocabulary = tokenizer, context, vocabulary
        self._special = set(tokenizer.all_special_ids)
        bare, dressed = self._ids(["a"])[0], tokenizer("a")["input_ids"]
        at = next(i for i in range(len(dressed) + 1) if dressed[i : i + len(bare)] == bare)
        self._around: tuple[list[int], list[int]] = dressed[:at], dressed[at + len(bare) :]

    def _ids(self, texts: list[str]) -> list[list[int]]:
        batches = (texts[first : first + _BATCH] for first in range(0, len(texts), _BATCH))
        options = {"add_special_tokens": False, "truncation": False, "verbose": False}
        return [ids for batch in batches for ids in self.tokenizer(batch, **options)["input_ids"]]

    def prompts(self, items: list[Item], how: Rendering) -> list[Prompt]:
        chat = how.render == "chat"
        template = self._dated_template(how.chat_date) if chat else ""
        texts = [self._chat(item, template, how) if chat else item.content for item in items]
        problems, prompts, bos = Problems(), [], self.tokenizer.bos_token_id
        if how.bos and bos is None:
            raise InvalidInput("bos: the tokenizer has no BOS token")
        for item, text, ids in zip(items, texts, self._ids(texts), strict=True):
            before, after = ([], []) if chat else self._around  # A template brings its own.
            if how.bos is False:
                before = [token for token in before if token != bos]
            elif how.bos and [*before, *ids][:1] != [bos]:
                before = [bos, *before]
            whole = (*before, *ids, *after)
            with problems.at(f"prompt {show(item.id)}"):
                if whole[:2] == (bos, bos):
                    raise InvalidInput("begins with two BOS tokens; remove the one in its text")
                if how.bos is False and whole[:1] == (bos,):
                    raise InvalidInput("bos is false, but its text or the chat template has one")
                self._require_usable(ids, len(whole))
            prompts.append(Prompt(item, text, whole, len(before), len(before) + len(ids)))
        problems.raise_any()
        return prompts

    def _require_usable(self, ids: list[int], length: int) -> None:
        if not ids:
            raise InvalidInput("has no tokens")
        if self.context and length > self.context:
            raise InvalidInput(
                f"needs {length:,} tokens and the model takes {self.context:,}; shorten it"
            )
        if max(ids) >= self.vocabulary:
            raise InvalidInput(f"has the token {max(ids)}, which the model lacks")

    def _dated_template(self, day: str) -> str:
        """The chat template, with a fixed date wherever it asks for today's."""
        if not self.tokenizer.chat_template:
            raise InvalidInput('render: the model has no chat template; use "plain"')
        try:
            written = date.fromisoformat(day).strftime
        except ValueError as error:
            raise InvalidInput(f"chat_date: {error}") from None
        template = _TODAY.sub(
            lambda call: repr(written(call[2])), self.tokenizer.get_chat_template()
        )
        if re.search(r"strftime_now\s*\(", template):
            raise InvalidInput('render: the chat template reads the clock; write it out as "plain"')
        return template

    def _chat(self, item: Item, template: str, how: Rendering) -> str:
        messages = [m.dump() for m in item.messages or []] or [
            {"role": "user", "content": item.text}
        ]
        prefilled = messages[-1]["role"] == "assistant"
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=not prefilled,
                continue_final_message=prefilled,
                chat_template=template,
                **how.chat_variables,
            )
        except (jinja2.TemplateError, ValueError, TypeError) as error:
            raise InvalidInput(f"prompt {show(item.id)}: the chat template says: {error}") from None
        if not all(message["content"].strip() in text for message in messages):
            raise InvalidInput(
                f"prompt {show(item.id)}: the chat template drops or alters its text"
            )
        return text

    def record(self, text: str) -> list[int]:
        return self._around[0] + self._ids([text])[0]

    def answers(self, prompts: list[Prompt], answers: list[Answers]) -> list[AnswerIds]:
        problems, found, pairs = Problems(), [], list(zip(prompts, answers, strict=True))
        texts = ((p.text, text) for p, pair in pairs for side in pair.sides for text in side)
        batches = iter(lambda: [a + b for a, b in itertools.islice(texts, _BATCH)], [])
        joined = (ids for batch in batches for ids in self._ids(batch))
        for prompt, pair in pairs:
            wholes = [[(text, next(joined)) for text in side] for side in pair.sides]
            with problems.at(f"prompt {show(prompt.item.id)}"):
                ids = [[self._answer(prompt, *whole) for whole in side] for side in wholes]
                named = sorted(zip(sum(ids, []), sum(pair.sides, []), strict=True))
                for (short, one), (long, other) in itertools.pairwise(named):
                    if long[: len(short)] == short:
                        raise InvalidInput(
                            f"of the answers {show(one)} and {show(other)}, one begins with all "
                            "of the other's tokens; make them exclude each other"
                        )
                found.append(ids)
        problems.raise_any()
        return found

    def _answer(self, prompt: Prompt, text: str, joined: list[int]) -> list[int]:
        own = list(prompt.ids[prompt.start : prompt.stop])
        if joined[: len(own)] != own:
            raise InvalidInput(
                f"a token spans the join of {show(prompt.text[-20:])} and the answer {show(text)}; "
                "end the prompt at a word's end and begin the answer with the space"
            )
        ids, unknown = joined[len(own) :], self.tokenizer.unk_token_id
        if unknown in ids and self.tokenizer.unk_token not in text:
            raise InvalidInput(f"the tokenizer cannot spell the answer {show(text)}")
        try:
            self._require_usable(ids, len(prompt.ids) + len(ids) - 1)
        except InvalidInput as error:
            raise InvalidInput(f"with the answer {show(text)} it {error}") from None
        return ids

    def marker(self, prompt: Prompt, text: str) -> int:
        """The position of the token in which the marker ends."""
        start = prompt.text.find(text)
        if start < 0 or prompt.text.find(text, start + 1) >= 0:
            times = "does not occur" if start < 0 else "occurs more than once"
            raise InvalidInput(f"the marker {show(text)} {times}; it must occur exactly once")
        encoded = self.tokenizer(prompt.text, add_special_tokens=False, return_offsets_mapping=True)
        end, spans = start + len(text), encoded["offset_mapping"]
        place = max(i for i, (first, _) in enumerate(spans) if first < end)
        if spans[place][1] > end:
            token = prompt.text[slice(*spans[place])]
            raise InvalidInput(f"the marker {show(text)} ends inside the token {show(token)}")
        return prompt.start + place

    def single_tokens(self, spellings: list[str]) -> list[int]:
        """The ids of those spellings that are one ordinary token, in order."""
        singles = (ids[0] for ids in self._ids(spellings) if len(ids) == 1)
        return list(dict.fromkeys(token for token in singles if token not in self._special))

    def concept(self, word: str) -> int:
        if found := self.single_tokens([" " + word.strip(), word.strip()]):
            return found[0]
        pieces = self.pieces(self._ids([" " + word.strip()])[0])
        raise InvalidInput(f"{show(word)} is not one token but {show(pieces)}; choose another word")

    def term(self, words: list[str]) -> list[int]:
        """The spellings of a term and its synonyms."""
        forms = [f for w in map(str.strip, words) for f in (w, w.capitalize(), w.lower())]
        return self.single_tokens([space + form for form in forms for space in (" ", "")])

    def pieces(self, ids: list[int]) -> list[str]:
        spelt = {token: self.tokenizer.decode([token]) for token in set(ids)}
        return [spelt[token] for token in ids]
