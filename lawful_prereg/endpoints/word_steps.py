"""Steps on ranks and texts, and the table of all steps on words."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from lawful_prereg.endpoints import word_edits, word_sources, word_summaries
from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.sheet import VALUE, Sheet
from lawful_prereg.endpoints.word_lists import Entry, crossed, members, merged, ordered, texts_of
from lawful_prereg.spec import word_steps as steps
from lawful_prereg.stats.arrays import Undefined


def recovery(sheet: Sheet, step: steps.Recovery, context: Context) -> Sheet:
    ranks, k = sheet.numbers(), np.array(sorted(step.k))
    if context.simulation:
        ranks = (2.0 * k[-1]) ** context.simulation.uniform(len(ranks))
    if (ranks < 1).any():
        raise Undefined(f"ranks begin at 1, and {sheet.locate(pl.Series(ranks < 1))} has less")
    passes = (ranks[:, None] <= k).astype(np.float64)
    if step.step == "log_k_auc":
        return sheet.with_data(np.asarray(np.trapezoid(passes, np.log(k)) / np.log(k[-1] / k[0])))
    return crossed(sheet, "k", k.tolist()).with_data(passes.ravel())


def contains(sheet: Sheet, step: steps.Contains, context: Context) -> Sheet:
    wanted = [part.casefold() for part in step.any]
    found = np.array([any(part in text.casefold() for part in wanted) for text in texts_of(sheet)])
    if context.simulation:
        found = context.simulation.uniform(len(found)) < 0.5
    return sheet.with_data(found.astype(np.float64))


def vote(sheet: Sheet, step: steps.Vote, context: Context) -> Sheet:
    (columns, ids), votes = context.groups(sheet, step.by), texts_of(sheet)
    sure = sheet.numbers(sheet.column(step.confidence)) if step.confidence else np.zeros(len(ids))

    def winner(rows: list[int]) -> str:
        cast = {votes[row]: [r for r in rows if votes[r] == votes[row]] for row in rows}
        most = max(map(len, cast.values()))
        tied = (Entry(text, sure[own].mean()) for text, own in cast.items() if len(own) == most)
        return ordered(tied)[0].word

    result, winners = merged(sheet, context, columns, ids), list(map(winner, members(ids)))
    frame = result.frame.with_columns(pl.Series(VALUE, winners))
    return replace(result, frame=frame, levels={VALUE: sheet.levels.get(VALUE)})


STEPS: dict[type, Callable[[Sheet, Any, Context], Sheet]] = {
    steps.Recovery: recovery,
    steps.Contains: contains,
    steps.Vote: vote,
    steps.Candidates: word_sources.candidates,
    steps.RankedWords: word_sources.ranked_words,
    steps.DropWords: word_edits.drop_words,
    steps.PromptFilter: word_edits.prompt_filter,
    steps.Merge: word_edits.merge,
    steps.Reweigh: word_edits.weigh_words,
    steps.TopWords: word_edits.top_words,
    steps.TermsFound: word_edits.terms_found,
    steps.SpellWords: word_edits.spell_words,
    steps.WordRows: word_edits.word_rows,
    steps.Enrichment: word_summaries.enrichment,
    steps.Streams: word_summaries.streams,
}
