"""Whether a text holds a term, in any case or regular English inflection, however it is split."""

import functools
import itertools
import re
import unicodedata

import snowballstemmer

from lawful_prereg.checks.overlap import words

_stem = functools.cache(snowballstemmer.stemmer("english").stemWord)
_words = functools.lru_cache(4096)(words)


def contains_term(text: str, term: str) -> bool:
    """Whether the text holds the term, in any case or regular English inflection.

    Words may be split or joined: "ice cream" is found in "icecreams", and the other way round.
    """
    parts = _words(term)
    joined = "".join(parts)
    if not joined or any(unicodedata.east_asian_width(letter) == "W" for letter in joined):
        # Symbols, and scripts that put no space between words.
        return bool(term.strip()) and term.strip().lower() in text.lower()
    stems = [_stem(part) for part in parts]
    joined_stems = {_stem(joined), *_degrees(joined)}
    found = _words(text)
    for first, word in enumerate(found):
        if word[0] != joined[0]:
            continue
        following = found[first : first + len(parts) + 1]  # The text may split it once more.
        if [_stem(each) for each in following[: len(parts)]] == stems:
            return True
        if any(_stem(run) in joined_stems for run in itertools.accumulate(following)):
            return True
    return False


@functools.cache
def _degrees(word: str) -> list[str]:
    """The stems of a comparative and superlative, which the stemmer keeps apart from the word's."""
    doubled = re.sub(r"([^aeiou][aeiou])([^aeiouwxy])$", r"\1\2\2", word)
    base = re.sub(r"(?<=[^aeiou])y$", "i", doubled).removesuffix("e")
    return [_stem(base + ending) for ending in ("er", "est")] if len(word) > 2 else []
