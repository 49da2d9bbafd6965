"""Users' text and numbers, as a page, a figure or LaTeX can hold them."""

import re
from typing import Any

from lawful_prereg.spec.prompts import as_text
from lawful_prereg.text import visible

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


def latex(text: str) -> str:
    """Escape text so that LaTeX prints it as it is, on one line."""
    return re.sub("-(?=-)", "-{}", visible(text).translate(_LATEX))


def number(value: float | None) -> str:
    """A number to four significant digits, with − and ∞; empty for None."""
    return "" if value is None else f"{value:.4g}".replace("-", "−").replace("inf", "∞")


def level(value: Any) -> str:
    """A level of a column as a short label."""
    return f"{value:g}" if isinstance(value, float) else as_text(value)
