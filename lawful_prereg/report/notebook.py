"""Results that show as a table in a notebook."""

from typing import Any

import polars as pl

from lawful_prereg.errors import InvalidInput, hint, show
from lawful_prereg.report.tables import endpoint_frame


class Results(dict[str, Any]):
    """The content of results.json."""

    def table(self) -> pl.DataFrame:
        """A row for each endpoint, and for each point of a curve."""
        return endpoint_frame(self)

    def units(self, endpoint: str) -> pl.DataFrame:
        """The value of each of an endpoint's units."""
        known = {
            name: e["unit_values"] for name, e in self["endpoints"].items() if "unit_values" in e
        }
        if endpoint not in known:
            raise InvalidInput(
                f"no endpoint {show(endpoint)} has unit values; {hint(endpoint, known)}"
            )
        return pl.DataFrame(known[endpoint])

    def _repr_html_(self) -> str:
        from lawful_prereg.report.markup import render

        return render("notebook.html.j2", results=self)
