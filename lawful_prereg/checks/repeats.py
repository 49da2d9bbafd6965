"""Which prompts of one set repeat a prompt of another. Exposure and `near_duplicate` both ask this.

A set's *frame* is the words that at least three quarters of its prompts have: a template, a system
prompt, few-shot examples. The rest of a prompt is its *varying part*. A prompt repeats another if

1. the two have the same letters, numbers and signs in the same order; or
2. their varying parts are the same, and they are alike as wholes; or
3. that holds but for one added word, and does so for at least half of the set; or
4. it is a near copy of a passage that no other prompt of either set has.

Candidates are found by hashing, so the time is linear in the length of the text.
"""

import functools
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from lawful_prereg.checks.overlap import GRAM, incidence
from lawful_prereg.stats.arrays import Ints

Words = tuple[str, ...]
Pairs = Iterator[tuple[int, int]]

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_SIGN = r"\p{S}()\[\]{}*/%&#@\\-"
_WORD = rf"\d+(?:[.,]\d+)*|[[\p{{L}}\p{{M}}]--[{_UNSPACED}]]+|[\p{{L}}\p{{M}}\p{{N}}{_SIGN}]"
_LETTER = re.compile(r"[^\W\d_]")
_FRAME_SHARE = 0.75
_SHORT = 50
"""The longest varying part in which an added word is sought. A longer one is a near copy."""


def split(texts: Sequence[str]) -> list[Words]:
    """Lower-cased words, numbers and signs, without the punctuation of prose. In a script that
    puts no space between words, each character is one."""
    plain = pl.Series(texts, dtype=pl.String).str.normalize("NFKC").str.to_lowercase()
    plain = plain.str.replace_all(r"\p{Cf}", "").str.replace_all(r"(\p{L})-(\p{L})", "$1 $2")
    found = plain.str.extract_all(_WORD).to_list()
    return [tuple(words or text.split()) for words, text in zip(found, texts, strict=True)]


def repeats(prompts: Sequence[str], references: Sequence[str], threshold: float) -> dict[int, int]:
    """The place of each prompt that repeats a reference, to the place of that reference.

    `threshold` is how alike two wholes must be, from 0 to 1.
    """
    if not prompts or not references:
        return {}
    return dict(_repeats(tuple(prompts), tuple(references), threshold))


@functools.lru_cache(maxsize=256)
def _repeats(prompts: Words, references: Words, threshold: float) -> list[tuple[int, int]]:
    words = split(prompts)
    places = {each: place for place, each in enumerate(split(references))}
    ours, theirs = list(dict.fromkeys(words)), list(places)
    found = {ours[i]: places[theirs[j]] for i, j in _matches(ours, theirs, threshold).items()}
    return [(place, found[each]) for place, each in enumerate(words) if each in found]


def _matches(ours: list[Words], theirs: list[Words], threshold: float) -> dict[int, int]:
    spelt = {_spelling(words): j for j, words in enumerate(theirs)}
    found = {i: spelt[key] for i, key in enumerate(map(_spelling, ours)) if key in spelt}
    if len(found) == len(ours):
        return found
    numbering: dict[str, int] = defaultdict(itertools.count().__next__)
    left, right = _Set(ours, numbering), _Set(theirs, numbering)
    # A word may be in the frame of one set and vary in the other, so both frames are tried too.
    both = np.union1d(left.frame, right.frame)
    parts = [left.without(left.frame), right.without(right.frame)]
    for own, other in (parts, [left.without(both), right.without(both)]):
        for i, j in _equal(own, other):
            if i not in found and _alike(ours[i], theirs[j], threshold, reworded=bool(own[i])):
                found[i] = j
    for i, j in _near_copies(left, right, threshold):
        if i not in found and not _asks_another_question(ours[i], theirs[j]):
            found[i] = j
    # Alone, such a pair is two items, as Guinea and Equatorial Guinea are.
    padded = {
        i: j
        for i, j in _equal_but_for_a_word(*parts)
        if i not in found and _alike(ours[i], theirs[j], threshold, reworded=False)
    }
    return found | padded if 2 * len(padded) >= len(ours) else found


def _spelling(words: Words) -> str:
    return "".join([f" {word}" if word[0].isdigit() else word for word in words])


class _Set:
    """Distinct prompts as one array of word numbers."""

    def __init__(self, prompts: list[Words], numbering: dict[str, int]) -> None:
        lengths = [len(words) for words in prompts]
        every = itertools.chain.from_iterable(prompts)
        self.codes = np.fromiter(map(numbering.__getitem__, every), np.int64, sum(lengths))
        self.starts = np.cumsum([0, *lengths])
        owners = np.repeat(np.arange(len(prompts)), lengths)
        self.uses = self.codes << 32 | _earlier_equals(owners << 32 | self.codes)
        """Each word with the number of times that its prompt has used it before."""
        uses, holders = np.unique(self.uses, return_counts=True)
        self.frame = uses[holders >= _FRAME_SHARE * len(prompts)]

    def prompts(self) -> list[Ints]:
        return [self.codes[start:end] for start, end in itertools.pairwise(self.starts.tolist())]

    def without(self, frame: Ints) -> list[bytes]:
        """What is left of each prompt, at eight bytes a word."""
        kept = ~np.isin(self.uses, frame)
        data, edges = self.codes[kept].tobytes(), 8 * np.append(0, np.cumsum(kept))[self.starts]
        return [data[start:end] for start, end in itertools.pairwise(edges.tolist())]


def _earlier_equals(values: Ints) -> Ints:
    order = np.argsort(values, kind="stable")
    ordered, counts = values[order], np.empty_like(values)
    counts[order] = np.arange(len(values)) - np.searchsorted(ordered, ordered)
    return counts


def _places(parts: list[bytes]) -> dict[bytes, list[int]]:
    places = defaultdict(list)
    for place, part in enumerate(parts):
        places[part].append(place)
    return places


def _equal(ours: list[bytes], theirs: list[bytes]) -> Pairs:
    places = _places(theirs)
    return ((i, j) for i, part in enumerate(ours) for j in places.get(part, ()))


def _equal_but_for_a_word(ours: list[bytes], theirs: list[bytes]) -> Pairs:
    places = _places(theirs)
    for i, part in enumerate(ours):
        if 8 < len(part) <= 8 * _SHORT:
            for cut in range(0, len(part), 8):
                yield from ((i, j) for j in places.get(part[:cut] + part[cut + 8 :], ()))


def _near_copies(left: _Set, right: _Set, threshold: float) -> Pairs:
    """Pairs whose Jaccard index of 5-grams reaches the threshold, when the grams that they share
    with other prompts of their sets do not count in its favour."""
    count = len(left.starts) - 1
    grams = incidence(left.prompts() + right.prompts())
    ours, theirs = grams[:count], grams[count:]
    holders = [np.bincount(side.indices, minlength=grams.shape[1]) for side in (ours, theirs)]
    peculiar = np.flatnonzero((holders[0] == 1) & (holders[1] == 1))
    shared = (ours[:, peculiar] @ theirs[:, peculiar].T).tocoo()
    order = np.lexsort((-shared.data, shared.row))
    best = order[np.unique(shared.row[order], return_index=True)[1]]
    rows, columns, own = shared.row[best], shared.col[best], shared.data[best].astype(float)
    differing = np.diff((ours[rows] != theirs[columns]).indptr)
    near: NDArray[np.bool_] = own / (own + differing) >= threshold
    return zip(rows[near].tolist(), columns[near].tolist(), strict=True)


class _Edit(NamedTuple):
    """A place at which two prompts differ."""

    old: Words
    new: Words
    before: Words
    after: Words
    """The rest of the first prompt, on either side."""

    @property
    def changes_the_sum(self) -> bool:
        """Whether it replaces a number or sign, or adds a term to an expression."""
        if self.old and self.new:
            return not all(map(_is_word, self.old)) and not all(map(_is_word, self.new))
        beside = any(word[0].isdigit() for word in self.before[-1:] + self.after[:1])
        added = self.old + self.new
        return beside and "=" not in added and not any(map(_is_word, added))


def _is_word(word: str) -> bool:
    return _LETTER.match(word) is not None


def _edits(one: Words, other: Words) -> list[_Edit]:
    # Aligning takes quadratic time, so a long common start or end is left out of it.
    start = _common_start(one, other)
    end = _common_start(one[start:][::-1], other[start:][::-1])
    old, new = one[start : len(one) - end], other[start : len(other) - end]
    return [
        _Edit(old[a:b], new[c:d], one[: start + a], one[start + b :])
        for kind, a, b, c, d in SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
        if kind != "equal"
    ]


def _common_start(one: Words, other: Words) -> int:
    """Its length, or 0 if it is short enough to be chance."""
    unequal = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    length = next(unequal, min(len(one), len(other)))
    return length if length >= GRAM else 0


def _alike(one: Words, other: Words, threshold: float, reworded: bool) -> bool:
    """Whether the longer is the shorter with text around it, and little changed inside. One added
    word is free. Only if they may be `reworded` can any word of the shorter be missing."""
    short, long = sorted((one, other), key=len)
    edits = _edits(short, long)
    lost = sum(len(edit.old) for edit in edits)
    if (lost and not reworded) or any(edit.changes_the_sum for edit in edits):
        return False
    kept = len(short) - lost
    if kept < min(3, len(long) / 2):  # A bare word is not every sentence that holds it.
        return False
    inside = sum(max(len(e.new) - len(e.old), 0) for e in edits if e.before and e.after)
    return kept / (kept + 2 * lost + max(inside - 1, 0)) >= threshold


def _asks_another_question(one: Words, other: Words) -> bool:
    """Whether a number or sign differs, or some of the last words are replaced."""
    return any(
        edit.changes_the_sum or (edit.old and edit.new and len(edit.after) < GRAM)
        for edit in _edits(one, other)
    )


def resemblance(one: Sequence[str], other: Sequence[str]) -> float:
    """How alike two sets are worded: the cosine of their counts of neighbouring word pairs."""
    ours, theirs = _word_pairs(tuple(one)), _word_pairs(tuple(other))
    lengths = math.hypot(*ours.values()) * math.hypot(*theirs.values())
    return sum(count * theirs[pair] for pair, count in ours.items()) / max(lengths, 1)


@functools.lru_cache(maxsize=16)
def _word_pairs(texts: Words) -> Counter[tuple[str, str]]:
    return Counter(pair for words in split(texts) for pair in {*itertools.pairwise(words)})
