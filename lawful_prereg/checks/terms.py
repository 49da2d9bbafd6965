"""Whether a text holds a term, in any case or regular English inflection, however it is split."""

import functools
import re
import unicodedata

import snowballstemmer

from lawful_prereg.checks.overlap import words

_stem = functools.cache(snowballstemmer.stemmer("english").stemWord)
_words = functools.lru_cache(4096)(words)


def contains_term(text: str, term: str) -> bool:
    joined = "".join(parts := _words(term))
    if not joined or any(unicodedata.east_asian_width(letter) == "W" for letter in joined):
        # Symbols, and scripts that put no space between words.
        return bool(term.strip()) and term.strip().lower() in text.lower()
    wanted, stems, found = {_stem(joined), *_degrees(joined)}, list(map(_stem, parts)), _words(text)
    for first, word in enumerate(found):
        if word[0] == joined[0]:
            following = found[first : first + len(stems) + 1]
            if list(map(_stem, following[: len(stems)])) == stems or any(
                _stem("".join(following[: count + 1])) in wanted for count in range(len(following))
            ):
                return True
    return False


@functools.cache
def _degrees(word: str) -> list[str]:
    """The stems of a comparative and superlative, which the stemmer keeps apart from the word's."""
    doubled = re.sub(r"([^aeiou][aeiou])([^aeiouwxy])$", r"\1\2\2", word)
    base = re.sub(r"(?<=[^aeiou])y$", "i", doubled).removesuffix("e")
    return [_stem(base + ending) for ending in ("er", "est")] if len(word) > 2 else []
