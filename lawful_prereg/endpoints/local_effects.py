"""A null of a mean whose units each depend on the labels of a few entities.

Units that depend on the same entities form a site. What a site adds to the mean is remembered for
each pattern of those labels, so the steps are redone only for a draw that shows some site a pattern
for the first time.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.sheet import Sheet, first_rows
from lawful_prereg.endpoints.steps.rows import pair
from lawful_prereg.errors import InvalidInput
from lawful_prereg.spec import steps
from lawful_prereg.spec.endpoints import Endpoint
from lawful_prereg.stats.arrays import Codes, Floats, Ints, per_group

_MOST_PATTERNS = 1 << 24
"""Of all sites together."""


@dataclass(frozen=True)
class LocalEffects:
    sites: Ints
    """For each site, in order: its point of the curve, and then its entities, padded with -1."""
    site_of_unit: Ints
    weights: Floats
    """Of each unit in its point's mean."""
    levels: int
    known: Floats
    """By site and pattern; NaN until a draw shows it."""

    @classmethod
    def find(
        cls,
        endpoint: Endpoint,
        sheet: Sheet,
        once: int,
        context: Context,
        places: dict[str, Ints],
        levels: int,
    ) -> "LocalEffects | None":
        """None where the steps from `once` on, or the statistic, do not work in this way."""
        if not (traced := _trace(endpoint, sheet, once, context, {*places})):
            return None
        units, points, clusters = traced
        count = max(int(at.max()) for at in places.values()) + 1
        pairs = np.unique(np.concatenate([units * count + at for at in places.values()]))
        unit, entity = np.divmod(pairs, count)
        slot = np.arange(len(unit)) - first_rows(unit)[unit]
        width = int(slot.max()) + 1
        if max(levels, 2) ** min(width, 64) > _MOST_PATTERNS:
            return None
        entities = np.full((len(points), width), -1)
        entities[unit, slot] = entity
        sites, of_unit = np.unique(np.column_stack([points, entities]), axis=0, return_inverse=True)
        if (patterns := len(sites) * levels**width) > _MOST_PATTERNS:
            return None
        shares = np.bincount(clusters)[clusters] * np.bincount(points[first_rows(clusters)])[points]
        return cls(sites, of_unit.ravel(), 1 / shares, levels, np.full(patterns, np.nan))

    def means(self, draws: Codes, redo: Callable[[Codes], Iterable[Floats]]) -> Floats:
        """[draws, points] for labels [draws, entities]. `redo` gives some draws' unit values."""
        labels = np.zeros((draws.shape[1] + 1, len(draws)), dtype=np.int32)
        labels[:-1] = draws.T
        patterns = np.arange(len(self.sites), dtype=np.int32)[:, None]
        for entities in self.sites.T[1:]:
            patterns = patterns * self.levels + labels[entities]
        effects = self.known.take(patterns)
        if (unknown := np.isnan(effects)).any():
            draw, site = np.nonzero(unknown.T)
            firsts = np.unique(draw[np.unique(patterns[site, draw], return_index=True)[1]])
            for own, values in zip(patterns.T[firsts], redo(draws[firsts]), strict=True):
                self.known[own] = np.bincount(self.site_of_unit, values * self.weights)
            effects = self.known.take(patterns)
        points = np.split(effects, first_rows(self.sites[:, 0])[1:])
        return np.column_stack([point.sum(axis=0) for point in points])


def _trace(
    endpoint: Endpoint, sheet: Sheet, once: int, context: Context, moved: set[str]
) -> tuple[Ints, Ints, Ints] | None:
    """The unit that each row goes into, and each unit's point and cluster, if no draw can change
    them. Units are numbered as the steps leave them."""
    if endpoint.statistic.method not in ("mean", "share"):
        return None
    fixed = replace(sheet, planned=sheet.planned - moved)  # Grouping by another column fails.
    units = np.arange(len(sheet.frame))
    try:
        for step in endpoint.steps[once:]:
            if isinstance(step, steps.Pair):
                fixed = pair(fixed, step, context)
            elif step.reduces_by is not None:
                _, groups = context.groups(fixed, step.reduces_by)
                if per_group(groups, units) is None:  # It would split an earlier group.
                    return None
                units = groups
            elif not step.traits.row_wise:
                return None
        points = per_group(context.groups(fixed, [*context.apart])[1], units)
        clusters: Ints | None = np.arange(units.max() + 1)
        if endpoint.clusters:
            clusters = per_group(context.groups(fixed, endpoint.clusters)[1], units)
    except InvalidInput:
        return None
    return None if points is None or clusters is None else (units, points, clusters)
