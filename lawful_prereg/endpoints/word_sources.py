"""Steps that make lists of words."""

import math
import re
from collections import Counter
from dataclasses import replace

import numpy as np

from lawful_prereg.endpoints import word_lists as lists
from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.sheet import Sheet, first_rows
from lawful_prereg.endpoints.word_lists import Entry, Words
from lawful_prereg.errors import InvalidInput
from lawful_prereg.spec import word_steps as steps

_STARTS_A_WORD = re.compile(r"[ A-Z]")
_CANDIDATE = re.compile(r"[a-z][a-z'-]*")
_ALPHABETIC = re.compile(r"[A-Za-z]{3,}")
_MADE_UP = [f" word{letter}" for letter in "abcdefghijklmnopqrstuvwx"]


def _tokens(sheet: Sheet, context: Context) -> list[str]:
    tokens = lists.texts_of(sheet)
    if context.simulation:
        return [_MADE_UP[i] for i in context.simulation.below(len(_MADE_UP), (len(tokens),))]
    return tokens


def candidates(sheet: Sheet, step: steps.Candidates, context: Context) -> Sheet:
    columns, ids = context.groups(sheet, step.by)
    tokens, prompts = _tokens(sheet, context), lists.prompts_of(sheet, context, ids)
    ranks = sheet.numbers(sheet.column(step.ties)).tolist()
    excluded = lists.texts_of(sheet, step.excluding)

    def of(rows: list[int]) -> Words:
        prompt, barred = prompts[rows[0]].lower(), {excluded[row] for row in rows}
        won, best = Counter(tokens[row] for row in rows), dict[str, float]()
        for row in rows:
            best[tokens[row]] = min(best.get(tokens[row], math.inf), ranks[row])
        usable = (token for token in won if token not in barred and _may_be_word(token, prompt))
        weights: dict[str, int] = {}
        for token in sorted(usable, key=lambda t: (-won[t], best[t], t))[: step.keep]:
            if _CANDIDATE.fullmatch(word := token.strip().lower()):
                weights[word] = won[token] + weights.get(word, 0) * (step.case_variants == "sum")
        return lists.ordered(Entry(*pair) for pair in weights.items())

    found = [of(rows) for rows in lists.members(ids)]
    return lists.with_lists(lists.merged(sheet, context, columns, ids), found)


def _may_be_word(token: str, prompt: str) -> bool:
    bare = token.strip().lower()
    return bool(
        token.isascii()
        and _STARTS_A_WORD.match(token)
        and len(bare) >= 3
        and re.search("[a-z]", bare)
        and bare not in prompt
    )


def ranked_words(sheet: Sheet, step: steps.RankedWords, context: Context) -> Sheet:
    columns, ids = context.groups(sheet, step.by)
    tokens, places = _tokens(sheet, context), sheet.numbers(*sheet.keys([step.column])).tolist()
    longest = int(np.bincount(ids).max())

    def of(rows: list[int]) -> Words:
        if len({places[row] for row in rows}) < len(rows):
            raise InvalidInput(f"by: a group has several rows at one {step.column}; add a column")
        bare = (tokens[row].strip() for row in sorted(rows, key=places.__getitem__))
        words = dict.fromkeys(word.lower() for word in bare if _ALPHABETIC.fullmatch(word))
        return [Entry(word, (longest - index) / longest) for index, word in enumerate(words)]

    found = [of(rows) for rows in lists.members(ids)]
    carried = sheet.frame.select(*map(sheet.column, step.carry))
    result = lists.merged(sheet, context, columns, ids)
    if step.carry:
        result = replace(result, frame=result.frame.with_columns(carried[first_rows(ids)]))
    return lists.with_lists(result, found)
