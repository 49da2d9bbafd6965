"""Users' text and numbers, as a page, a figure or LaTeX can hold them."""

import re
from typing import Any

from lawful_prereg.spec.prompts import as_text

_HIDDEN = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ufffe\uffff]")
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "−": "$-$",
        "∞": r"$\infty$",
        "\n": " ",
    }
)


def visible(text: str) -> str:
    """Control characters, which could hide or reorder text, are spelt out. Line breaks stay."""
    return _HIDDEN.sub(lambda found: ascii(found[0])[1:-1], text)


def latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", visible(text).translate(_LATEX))


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}".replace("-", "−").replace("inf", "∞")


def level(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else as_text(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
