"""Steps that compare many lists of words: enrichment, and streams through the layers."""

import numpy as np

from lawful_prereg.endpoints import word_lists as lists
from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.sheet import Sheet, codes, group_ids
from lawful_prereg.endpoints.word_lists import Entry, Words
from lawful_prereg.errors import InvalidInput
from lawful_prereg.spec import word_steps as steps
from lawful_prereg.stats.arrays import TIE, Floats, Ints, dense, rebatched, snapped
from lawful_prereg.stats.multiplicity import adjust
from lawful_prereg.stats.permutations import Relabellings
from lawful_prereg.stats.stream import Stream
from lawful_prereg.stats.vectors import membership

_REHEARSED_DRAWS = 100
_WEIGHTS_AT_ONCE = 1 << 18


def _matrix(found: list[Words]) -> tuple[list[str], Floats]:
    """The words in alphabetical order, and their weights as [lists, words]."""
    words = sorted({entry.word for entries in found for entry in entries})
    places, weights = {word: i for i, word in enumerate(words)}, np.zeros((len(found), len(words)))
    for row, entries in enumerate(found):
        weights[row, [places[entry.word] for entry in entries]] = [e.weight for e in entries]
    return words, weights


def enrichment(sheet: Sheet, step: steps.Enrichment, context: Context) -> Sheet:
    given, levels = lists.lists_of(sheet), codes(sheet.complete(*sheet.keys([step.column])))
    blocks = group_ids(sheet.frame, sheet.keys(step.within))
    columns, cells = context.groups(sheet, [*step.by, step.column])
    found: list[Words] = [[] for _ in range(cells.max() + 1)]
    tests, discoveries = [dict[str, str]() for _ in found], np.zeros(len(found))
    for rows in lists.members(context.groups(sheet, step.by)[1]):
        if not (labels := dense(levels[rows])).any():
            raise InvalidInput(f"column: a group has only one level of {step.column}")
        words, weights = _matrix([given[row] for row in rows])
        resamples = _REHEARSED_DRAWS if context.simulation else step.resamples
        draws = Relabellings(labels, blocks[rows], resamples, Stream(step.seed, "enrichment"))
        best, excess, p = _excess(weights, labels, draws)
        q, cell_of = adjust(p, "benjamini_hochberg"), dict(zip(labels, cells[rows], strict=True))
        for at, word in enumerate(words):
            cell, support = cell_of[best[at]], np.count_nonzero(weights[labels == best[at], at])
            found[cell].append(Entry(word, float(excess[at]), int(support)))
            tests[cell][word] = f"(p {p[at]:.4g}, adjusted {q[at]:.4g})"
            discoveries[cell] += q[at] <= step.false_discovery_rate * (1 + TIE)
    found = [lists.ordered(entries) for entries in found]
    shown = [
        ", ".join(f"{entry.word} {entry.weight:.4g} {tested[entry.word]}" for entry in entries)
        for entries, tested in zip(found, tests, strict=True)
    ]
    result = lists.with_lists(lists.merged(sheet, context, columns, cells), found, shown)
    return result.with_data(discoveries)


def _excess(weights: Floats, labels: Ints, draws: Relabellings) -> tuple[Ints, Floats, Floats]:
    """Each word's best level, that level's mean less the overall mean, and the p of that.
    No weight is negative."""
    from scipy.sparse import csr_array

    sizes, held = np.bincount(labels), csr_array(weights)  # A list holds few of the words.
    observed = (membership(labels[None], len(sizes)) @ weights) / sizes[:, None]
    peak, words = observed.max(axis=0), weights.shape[1]
    enough, reached = peak - TIE * weights.max(axis=0), np.zeros(words)
    for batch in rebatched(draws, _WEIGHTS_AT_ONCE // (held.nnz + words + 1)):
        sums = membership(batch.astype(np.int64), len(sizes)) @ held
        level, draw = np.divmod(np.arange(sums.shape[0]), len(batch))
        counts, found = np.diff(sums.indptr), np.tile(enough <= 0, len(batch))
        high = sums.data / sizes[level].repeat(counts) >= enough[sums.indices]
        found[((draw * words).repeat(counts) + sums.indices)[high]] = True
        reached += found.reshape(len(batch), words).sum(axis=0)
    sampled = not draws.exact
    return (
        np.argmax(observed >= enough, axis=0),
        snapped(peak - weights.mean(axis=0), np.abs(peak)),
        (reached + sampled) / (draws.draws + sampled),
    )


def streams(sheet: Sheet, step: steps.Streams, context: Context) -> Sheet:
    found, depths = lists.lists_of(sheet), sheet.numbers(*sheet.keys([step.column]))
    low, high = step.window or (-np.inf, np.inf)
    for group in lists.members(context.groups(sheet, step.by)[1]):
        rows = sorted(group, key=depths.__getitem__)
        inside = (depths[rows] >= low) & (depths[rows] <= high)
        if inside.sum() < 2 or not np.diff(depths[rows]).all():
            raise InvalidInput(
                f"each group needs one row at each level of {step.column}, and two in the window"
            )
        words, weights = _matrix([found[row] for row in rows])
        areas = np.asarray(np.trapezoid(weights[inside], depths[rows][inside], axis=0))
        largest = lists.ordered(map(Entry, words, areas.tolist()))[: step.count]
        chosen = [words.index(entry.word) for entry in largest if entry.weight > 0]
        chosen.sort(key=(weights > 0).argmax(axis=0).__getitem__)
        for row, own in zip(rows, weights.tolist(), strict=True):
            found[row] = [Entry(words[at], own[at]) for at in chosen]
    return lists.with_lists(sheet, found)
