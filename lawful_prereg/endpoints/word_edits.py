"""Steps that filter, weigh, merge and spell lists of words."""

import math
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import polars as pl

from lawful_prereg.endpoints import word_lists as lists
from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.sheet import VALUE, Sheet
from lawful_prereg.endpoints.word_lists import Entry, Words
from lawful_prereg.errors import InvalidInput, hint, show
from lawful_prereg.spec import word_steps as steps
from lawful_prereg.store.frames import PlannedRows

_SHORTEST, _STEM = 3, 5


def drop_words(sheet: Sheet, step: steps.DropWords, context: Context) -> Sheet:
    listed, kept = {word.lower() for word in step.words}, []
    columns = [lists.texts_of(sheet, name) for name in step.columns]
    for row, words in enumerate(lists.lists_of(sheet)):
        barred = listed.union(*(lists.words_in(column[row]) for column in columns))
        kept.append([entry for entry in words if entry.word not in barred])
    return lists.with_lists(sheet, kept)


def prompt_filter(sheet: Sheet, step: steps.PromptFilter, context: Context) -> Sheet:
    prompts = map(lists.words_in, lists.prompts_of(sheet, context))
    pairs = zip(lists.lists_of(sheet), prompts, strict=True)
    found = [_filtered(words, prompt, name) for words, prompt in pairs for name in step.filters]
    return lists.with_lists(lists.crossed(sheet, "filter", step.filters), found)


def _filtered(words: Words, prompt: set[str], name: str) -> Words:
    if name == "baseline":
        return lists.ordered(Entry(word, 1) for word in prompt if len(word) >= _SHORTEST)
    stems = [word for word in prompt if len(word) >= _STEM and name == "strict"]

    def echoes(word: str) -> bool:
        related = (word.startswith(stem) or stem.startswith(word) for stem in stems)
        return word in prompt or (len(word) >= _STEM and any(related))

    return words if name == "none" else [entry for entry in words if not echoes(entry.word)]


def merge(sheet: Sheet, step: steps.Merge, context: Context) -> Sheet:
    (columns, ids), given = context.groups(sheet, step.by), lists.lists_of(sheet)

    def of(rows: list[int]) -> Words:
        weights = defaultdict(list)
        for entry in (entry for row in rows for entry in given[row]):
            weights[entry.word].append(entry.weight)
        return lists.ordered(
            Entry(word, math.fsum(found) / len(rows), len(found))
            for word, found in weights.items()
            if step.step == "pool_words" or len(found) == len(rows)
        )

    found = [of(rows) for rows in lists.members(ids)]
    return lists.with_lists(lists.merged(sheet, context, columns, ids), found)


def weigh_words(sheet: Sheet, step: steps.Reweigh, context: Context) -> Sheet:
    found, smooth = lists.lists_of(sheet), step.weight == "smooth_idf"

    def weight(entry: Entry, index: int, holders: int, total: int) -> float:
        if step.weight.endswith("idf"):
            return entry.weight * math.log((total + smooth) / (holders + smooth))
        return 1 if step.weight == "one" else 1 / (index + 1)

    for rows in lists.members(context.groups(sheet, step.by)[1]):
        holders = Counter(entry.word for row in rows for entry in found[row])
        for row in rows:
            found[row] = lists.ordered(
                entry._replace(weight=weight(entry, index, holders[entry.word], len(rows)))
                for index, entry in enumerate(found[row])
            )
    return lists.with_lists(sheet, found)


def top_words(sheet: Sheet, step: steps.TopWords, context: Context) -> Sheet:
    return lists.with_lists(sheet, [words[: step.count] for words in lists.lists_of(sheet)])


def terms_found(sheet: Sheet, step: steps.TermsFound, context: Context) -> Sheet:
    tracking = [name for name, table in context.tables.items() if "term" in table.keys]
    if step.measurement not in tracking:
        known = hint(step.measurement, tracking)
        raise InvalidInput(f"measurement: {show(step.measurement)} has no terms; {known}")
    table, terms = context.tables[step.measurement], defaultdict(set)
    theirs = Sheet(PlannedRows(table).frame(), frozenset(table.planned))

    def keys(side: Sheet) -> list[tuple[object, ...]]:
        columns = [side.frame[column].to_list() for column in side.keys(step.on)]
        return [key[1:] for key in zip(range(len(side.frame)), *columns, strict=True)]

    for key, term in zip(keys(theirs), lists.texts_of(theirs, "term"), strict=True):
        terms[key].add(term.lower())
    if unmatched := [key for key in keys(sheet) if key not in terms]:
        raise InvalidInput(f"on: {show(unmatched[0])} has no row in {step.measurement}")
    pairs = zip(lists.lists_of(sheet), keys(sheet), strict=True)
    counts = [sum(entry.word in terms[key] for entry in words) for words, key in pairs]
    return sheet.with_data(np.array(counts, dtype=np.float64))


def spell_words(sheet: Sheet, step: steps.SpellWords, context: Context) -> Sheet:
    texts = [
        ", ".join(entry.word + f" ({entry.support})" * step.support for entry in words)
        for words in lists.lists_of(sheet)
    ]
    return replace(sheet, frame=sheet.frame.with_columns(pl.Series(VALUE, texts)), levels={})


def word_rows(sheet: Sheet, step: steps.WordRows, context: Context) -> Sheet:
    """An empty list keeps one row, of the word "" and no weight, so that no planned row is lost."""
    found = [words or [Entry("", 0)] for words in lists.lists_of(sheet)]
    owners = np.repeat(np.arange(len(found)), [len(words) for words in found])
    entries = [entry for words in found for entry in words]
    frame = lists.without_lists(sheet).frame[owners]
    frame = frame.with_columns(pl.Series(sheet.fresh("word"), [entry.word for entry in entries]))
    weights = np.array([entry.weight for entry in entries], dtype=np.float64)
    return replace(sheet, frame=frame).with_data(weights)
