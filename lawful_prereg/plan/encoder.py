"""Text to token ids. Everything is tokenized in its context, and nothing is cut."""

import itertools
from collections.abc import Sequence
from typing import Any

from lawful_prereg.errors import InvalidInput, Problems, show
from lawful_prereg.measure.planning import AnswerIds, Prompt
from lawful_prereg.plan.chat import ChatTemplate, Flag, opens_with_bos, require_messages
from lawful_prereg.plan.wording import is_written_list
from lawful_prereg.spec.base import DEFAULTS
from lawful_prereg.spec.prompts import Answer, Answers, Item, Rendering

_BATCH = 1024


class Encoder:
    """A model's tokenizer, with the rules by which a study's text becomes its input."""

    def __init__(self, tokenizer: Any, context: int | None, vocabulary: int) -> None:
        self.tokenizer, self.context, self.vocabulary = tokenizer, context, vocabulary
        self._special = set(tokenizer.all_special_ids)
        bare, dressed = self._ids(["a"])[0], tokenizer("a")["input_ids"]
        at = next(i for i in range(len(dressed) + 1) if dressed[i : i + len(bare)] == bare)
        self._before: list[int] = dressed[:at]
        self._after: list[int] = dressed[at + len(bare) :]
        self._defaults = DEFAULTS
        self._bos: bool | None = None
        self._needs_bos = False
        self._flag: Flag = lambda check, subject, message: None

    def configure(
        self,
        bos: bool | None,
        model_type: str,
        defaults: int,
        flag: Flag,
    ) -> None:
        """Take the model's `bos` setting, the study's version of the defaults, and a function to
        call for text that may not be as it was meant."""
        self._bos, self._defaults, self._flag = bos, defaults, flag
        if defaults > 1 and self.tokenizer.bos_token_id is not None:
            self._needs_bos = "gemma" in model_type or opens_with_bos(self.tokenizer)

    def _ids(self, texts: list[str]) -> list[list[int]]:
        batches = (texts[first : first + _BATCH] for first in range(0, len(texts), _BATCH))
        options = {"add_special_tokens": False, "truncation": False, "verbose": False}
        return [ids for batch in batches for ids in self.tokenizer(batch, **options)["input_ids"]]

    def prompts(self, items: list[Item], how: Rendering) -> list[Prompt]:
        """Each item as the model will read it."""
        chat = how.render == "chat"
        texts = self._chat_texts(items, how) if chat else self._plain_texts(items, how)
        bos = self._bos_setting(how.bos)
        # A template brings its own special tokens. An end token would cut the prompt off from
        # what follows it, and is kept only for the studies that were frozen with it.
        added = [] if chat else self._before
        after = self._after if self._defaults == 1 and not chat else []
        for item in items:
            if item.text and is_written_list(item.text):
                self._flag(
                    "list_as_text",
                    "prompts",
                    f"the prompt {show(item.id)} is {show(item.text)}, which seems to be a list or "
                    "token ids and would be read as text; give its words, or `messages`",
                )
        problems, prompts, bos_id = Problems(), [], self.tokenizer.bos_token_id
        for item, text, ids in zip(items, texts, self._ids(texts), strict=True):
            with problems.at(f"prompt {show(item.id)}"):
                before = self._opening(added, ids, bos) if text else self._opening_alone(bos)
                whole = (*before, *ids, *after) if text else tuple(before)
                if whole[:2] == (bos_id, bos_id):
                    raise InvalidInput("begins with two BOS tokens; remove the one in its text")
                if bos is False and whole[:1] == (bos_id,):
                    raise InvalidInput("bos is false, but its text or the chat template has one")
                self._require_usable(ids if text else before, len(whole))
                prompts.append(Prompt(item, text, whole, len(before), len(before) + len(ids)))
        problems.raise_any()
        return prompts

    def _plain_texts(self, items: list[Item], how: Rendering) -> list[str]:
        if how.prefill:
            raise InvalidInput('prefill: it needs "render": "chat"; plain text can end with it')
        for name in how.chat_variables:
            self._flag("unread_variable", name, _unread('it needs "render": "chat"'))
        return [item.content if item.text is None else item.text for item in items]

    def _chat_texts(self, items: list[Item], how: Rendering) -> list[str]:
        template, problems, texts = ChatTemplate(self.tokenizer, how), Problems(), []
        for name in how.chat_variables:
            if self._defaults > 1 and name not in template.variables:
                self._flag("unread_variable", name, _unread(template.nearest_variable(name)))
        for item in items:
            with problems.at(f"prompt {show(item.id)}"):
                messages = template.messages(item)
                render = template.render if self._defaults > 1 else template.apply
                texts.append(render(messages))
                require_messages(messages, texts[-1])
                if self._defaults > 1:
                    template.inspect(item, messages, texts[-1], self._flag)
        problems.raise_any()
        return texts

    def _bos_setting(self, own: bool | None) -> bool | None:
        """A manifest's own setting, or else the model's. None leaves the text as it is."""
        bos = self._bos if own is None else own
        if bos and self.tokenizer.bos_token_id is None:
            raise InvalidInput("bos: the tokenizer has no BOS token")
        return True if bos is None and self._needs_bos else bos

    def _opening(self, added: list[int], ids: list[int], bos: bool | None) -> list[int]:
        """The tokens before `ids`: those `added` by the tokenizer, with or without a BOS."""
        bos_id = self.tokenizer.bos_token_id
        if bos is False:
            return [token for token in added if token != bos_id]
        if bos and (added or ids)[:1] != [bos_id]:
            return [bos_id, *added]
        return added

    def _opening_alone(self, bos: bool | None) -> list[int]:
        """What a whole sentence follows: the BOS or, lacking one, the token between documents."""
        if bos is False:
            raise InvalidInput("has no text and bos is false, so nothing predicts the first word")
        if self.tokenizer.bos_token_id is not None:
            return self._opening(self._before, [], True)
        between = self.tokenizer.get_added_vocab().get("<|endoftext|>", self.tokenizer.eos_token_id)
        return self._before or ([] if between is None else [between])

    def _require_usable(self, ids: list[int], length: int) -> None:
        if not ids:
            raise InvalidInput("has no tokens")
        if self.context and length > self.context:
            raise InvalidInput(
                f"needs {length:,} tokens and the model takes {self.context:,}; shorten it"
            )
        if max(ids) >= self.vocabulary:
            raise InvalidInput(f"has the token {max(ids)}, which the model lacks")

    def record(self, text: str) -> list[int]:
        """The tokens of one record of a lens's corpus."""
        (ids,) = self._ids([text])
        return self._opening(self._before, ids, self._bos_setting(None)) + ids

    def answers(self, prompts: list[Prompt], answers: list[Answers]) -> list[AnswerIds]:
        """The tokens of every answer, as they are after its prompt."""
        problems, found, pairs = Problems(), [], list(zip(prompts, answers, strict=True))
        given = ((p.text, answer) for p, pair in pairs for side in pair.sides for answer in side)
        texts = (text + answer for text, answer in given if isinstance(answer, str))
        batches = iter(lambda: list(itertools.islice(texts, _BATCH)), [])
        joined = (ids for batch in batches for ids in self._ids(batch))
        for prompt, pair in pairs:
            wholes = [
                [(answer, next(joined) if isinstance(answer, str) else []) for answer in side]
                for side in pair.sides
            ]
            with problems.at(f"prompt {show(prompt.item.id)}"):
                ids = [[self._answer(prompt, *whole) for whole in side] for side in wholes]
                _require_exclusive(pair, ids)
                found.append(ids)
        problems.raise_any()
        return found

    def _answer(self, prompt: Prompt, answer: Answer, joined: list[int]) -> list[int]:
        ids = self._continuation(prompt, answer, joined) if isinstance(answer, str) else answer.ids
        try:
            self._require_usable(ids, len(prompt.ids) + len(ids) - 1)
        except InvalidInput as error:
            raise InvalidInput(f"with the answer {show_answer(answer)} it {error}") from None
        return ids

    def _continuation(self, prompt: Prompt, text: str, joined: list[int]) -> list[int]:
        own = list(prompt.ids[prompt.start : prompt.stop])
        if joined[: len(own)] != own:
            raise InvalidInput(
                f"a token spans the join of {show(prompt.text[-20:])} and the answer {show(text)}; "
                "end the prompt at a word's end and begin the answer with the space, as "
                '`import --answer-prefix " "` does'
            )
        ids, unknown = joined[len(own) :], self.tokenizer.unk_token_id
        if unknown in ids and self.tokenizer.unk_token not in text:
            raise InvalidInput(f"the tokenizer cannot spell the answer {show(text)}")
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

    def spell(self, ids: Sequence[int]) -> str:
        """The text of some tokens. Ids beyond the tokenizer's vocabulary spell nothing."""
        return str(self.tokenizer.decode([token for token in ids if token < self.vocabulary]))


def show_answer(answer: Answer) -> str:
    """An answer as its manifest has it."""
    return show(answer if isinstance(answer, str) else answer.dump())


def _require_exclusive(answers: Answers, ids: AnswerIds) -> None:
    """Refuse a positive and a negative answer that could both follow the prompt."""
    positive, negative = (zip(*side, strict=True) for side in zip(answers.sides, ids, strict=True))
    for (one, these), (other, those) in itertools.product(positive, negative):
        if these[: len(those)] == those[: len(these)]:
            raise InvalidInput(
                f"of the answers {show_answer(one)} and {show_answer(other)}, one begins with all "
                "of the other's tokens; make them exclude each other"
            )


def _unread(remedy: str) -> str:
    return f"no chat template reads this key of chat_variables, so it changes nothing; {remedy}"
