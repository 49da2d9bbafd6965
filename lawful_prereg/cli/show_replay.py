"""What `replay` prints."""

from collections.abc import Iterator

from lawful_prereg.text import Json


def replayed(done: Json) -> Iterator[str]:
    """A line for each table, and then whether the verdict holds."""
    for folder, found in done["replayed"].items():
        yield (
            f"{folder}: {found['rows']:,} of {found['of']:,} rows agree with the model to "
            f"{found['difference']:.1e} (tolerance {found['tolerance']:.2g}, seed {done['seed']})"
        )
    yield from (f"{name}: not replayed, since {why}" for name, why in done["unverified"].items())
    verdict = done["verdict"]
    if not verdict:
        return
    for name, changed in verdict["changed"].items():
        yield f"{name}: {changed['stored']} as stored, but {changed['recomputed']} as recomputed"
    whole = all(found["rows"] == found["of"] for found in done["replayed"].values())
    rows = "the recomputed rows" if whole else "the recomputed rows, with the others as stored"
    if verdict["holds"]:
        yield f"The verdict, {verdict['stored']}, holds on {rows}."
    else:
        yield (
            f"The verdict does NOT hold: {verdict['stored']} becomes {verdict['recomputed']} on "
            f"{rows}. It rests on differences no larger than rounding."
        )
