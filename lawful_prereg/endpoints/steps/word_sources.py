"""Steps that make lists of words."""

import math
import re
from collections import Counter
from dataclasses import replace

import numpy as np

from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.frame import Frame, first_rows
from lawful_prereg.endpoints.steps import word_lists as lists
from lawful_prereg.endpoints.steps.registry import implements
from lawful_prereg.endpoints.steps.word_lists import Entry, Words
from lawful_prereg.errors import InvalidInput
from lawful_prereg.spec import word_steps as steps

_STARTS_A_WORD = re.compile(r"[ A-Z]")
_CANDIDATE = re.compile(r"[a-z][a-z'-]*")
_ALPHABETIC = re.compile(r"[A-Za-z]{3,}")
_MADE_UP = [f" word{letter}" for letter in "abcdefghijklmnopqrstuvwx"]


def _tokens(frame: Frame, context: Context) -> list[str]:
    """Each row's value, which is a token's text. A rehearsal draws made-up words instead."""
    tokens = lists.texts_of(frame)
    if context.simulation:
        return [_MADE_UP[i] for i in context.simulation.below(len(_MADE_UP), (len(tokens),))]
    return tokens


@implements("candidates")
def candidates(frame: Frame, step: steps.Candidates, context: Context) -> Frame:
    """Reduce each group of top tokens to a list of words, weighted by how many rows each won."""
    columns, ids = context.groups(frame, step.by)
    tokens = _tokens(frame, context)
    prompts = lists.prompts_of(frame, context, ids)
    ranks = frame.numbers(frame.column(step.ties)).tolist()
    excluded = lists.texts_of(frame, step.excluding)

    def words_of(rows: list[int]) -> Words:
        prompt = prompts[rows[0]].lower()
        barred = {excluded[row] for row in rows}
        wins = Counter(tokens[row] for row in rows)
        best_rank: dict[str, float] = {}
        for row in rows:
            best_rank[tokens[row]] = min(best_rank.get(tokens[row], math.inf), ranks[row])
        usable = [token for token in wins if token not in barred and _may_be_word(token, prompt)]
        usable.sort(key=lambda token: (-wins[token], best_rank[token], token))
        weights: dict[str, int] = {}
        for token in usable[: step.keep]:
            word = token.strip().lower()
            if _CANDIDATE.fullmatch(word):
                earlier = weights.get(word, 0) if step.case_variants == "sum" else 0
                weights[word] = earlier + wins[token]
        return lists.ordered(Entry(word, weight) for word, weight in weights.items())

    found = [words_of(rows) for rows in lists.members(ids)]
    return lists.with_lists(lists.merged(frame, context, columns, ids), found)


def _may_be_word(token: str, prompt: str) -> bool:
    """Whether a token begins a word, has three or more ASCII characters with a letter among them,
    and is nowhere in the lower-cased prompt."""
    bare = token.strip().lower()
    return bool(
        token.isascii()
        and _STARTS_A_WORD.match(token)
        and len(bare) >= 3
        and re.search("[a-z]", bare)
        and bare not in prompt
    )


@implements("ranked_words")
def ranked_words(frame: Frame, step: steps.RankedWords, context: Context) -> Frame:
    """Reduce each group of ranked tokens to a list of its distinct alphabetic words. The word at
    index r weighs (W − r) / W, where W is the size of the largest group."""
    columns, ids = context.groups(frame, step.by)
    tokens = _tokens(frame, context)
    places = frame.numbers(frame.key(step.column)).tolist()
    longest = int(np.bincount(ids).max())

    def words_of(rows: list[int]) -> Words:
        if len({places[row] for row in rows}) < len(rows):
            raise InvalidInput(f"by: a group has several rows at one {step.column}; add a column")
        bare = (tokens[row].strip() for row in sorted(rows, key=places.__getitem__))
        words = dict.fromkeys(word.lower() for word in bare if _ALPHABETIC.fullmatch(word))
        return [Entry(word, (longest - index) / longest) for index, word in enumerate(words)]

    found = [words_of(rows) for rows in lists.members(ids)]
    carried = frame.df.select(*map(frame.column, step.carry))
    result = lists.merged(frame, context, columns, ids)
    if step.carry:
        result = replace(result, df=result.df.with_columns(carried[first_rows(ids)]))
    return lists.with_lists(result, found)
