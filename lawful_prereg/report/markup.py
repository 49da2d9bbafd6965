"""The HTML templates. Every value is escaped."""

import functools
from typing import Any

import jinja2

from lawful_prereg import __version__
from lawful_prereg.report import caveats, tables, text
from lawful_prereg.text import counted, visible


def render(template: str, **values: Any) -> str:
    """Fill in a template of `report/html`. Control characters in the result are spelt out."""
    return visible(_environment().get_template(template).render(values))


@functools.cache
def _environment() -> jinja2.Environment:
    """The templates' loader, with the filters and modules that they use."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lawful_prereg.report", "html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for function in (text.number, text.level, counted):
        environment.filters[function.__name__] = function
    environment.globals |= {"tables": tables, "words": caveats, "version": __version__}
    return environment
