"""Choosing a lens's records from a pinned corpus."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from lawful_prereg.errors import InvalidInput, hint, show
from lawful_prereg.measure.hub import hub_file
from lawful_prereg.measure.planning import Record
from lawful_prereg.plan.earlier import Earlier
from lawful_prereg.seal.canonical import digest_file, read_text
from lawful_prereg.seal.layout import inside
from lawful_prereg.spec.lenses import Corpus, FitLens
from lawful_prereg.stats.random_generator import RandomGenerator
from lawful_prereg.store.tabular import MAX_TABLE_BYTES, read_rows

if TYPE_CHECKING:
    from lawful_prereg.plan.encoder import Encoder


def read_corpus(corpus: Corpus, earlier: Earlier) -> tuple[dict[int, str], dict[str, Any]]:
    """Read a corpus from the workspace or the Hub, and pin it.

    Returns the records that have `min_chars` characters once stripped, by their index in the file;
    and the file's digest under `file`, with its `commit` if it is from the Hub.
    """
    if corpus.dataset:
        revision = earlier.revision(corpus.dataset, corpus.revision)
        path, commit = hub_file(corpus.dataset, corpus.path, revision, "dataset")
        origin = {"commit": commit, "file": digest_file(path)}
    else:
        path = inside(earlier.paths.root, corpus.path)
        if not path.is_file():
            raise InvalidInput(f"{corpus.path} is missing")
        origin = {"file": earlier.pin(corpus.path)}
    texts = _texts(path, corpus.text)
    if wrong := [n for n, text in enumerate(texts) if not isinstance(text, str)]:
        raise InvalidInput(f"{corpus.path}: record {wrong[0] + 1} has no text in {corpus.text}")
    stripped = enumerate(text.strip() for text in texts)
    return {number: text for number, text in stripped if len(text) >= corpus.min_chars}, origin


def _texts(path: Path, column: str) -> list[Any]:
    """The lines of a text file, or one column of a table."""
    if path.suffix.lower() in (".txt", ".text"):
        return read_text(path, path.name, MAX_TABLE_BYTES).split("\n")
    if path.suffix.lower() == ".parquet":  # One column of what may be a wide file.
        try:
            names = pl.read_parquet_schema(path)
            if column not in names:
                raise InvalidInput(f"there is no column {show(column)}; {hint(column, names)}")
            return pl.read_parquet(path, columns=[column], glob=False)[column].to_list()
        except pl.exceptions.PolarsError as error:
            raise InvalidInput(f"{path.name} cannot be read as Parquet: {error}") from None
    rows = read_rows(path, [column])
    return rows.columns[rows.column(column)]


def choose_records(
    spec: FitLens, earlier: Earlier, encoder: "Encoder"
) -> tuple[list[list[Record]], dict[str, Any]]:
    """Choose the records for each fit of a lens: the first usable ones after a shuffle by its seed.

    Returns them, and the corpus's pin from `read_corpus` with each fit's digest under `sha256`.
    """
    if spec.max_tokens < spec.skip + 2:
        raise InvalidInput(f"max_tokens leaves no position after the {spec.skip} that are skipped")
    if encoder.context and spec.max_tokens > encoder.context:
        raise InvalidInput(f"max_tokens is more than the model's {encoder.context:,}")
    texts, origin = read_corpus(spec.corpus, earlier)
    numbers = np.array(list(texts), dtype=np.int64)
    fits = []
    for seed in spec.seeds:
        order = numbers[np.argsort(RandomGenerator(seed, "corpus").uniform(len(numbers)))].tolist()
        fit = list(_first_usable(spec, ((n, texts[n]) for n in order), encoder))
        if len(fit) < spec.records:
            raise InvalidInput(
                f"only {len(fit):,} records have {spec.corpus.min_chars} characters and "
                f"{spec.skip + 2} tokens, and {spec.records:,} are asked for"
            )
        fits.append(fit)
    return fits, origin | {"sha256": [_digest(fit) for fit in fits]}


def _first_usable(
    spec: FitLens, shuffled: Iterator[tuple[int, str]], encoder: "Encoder"
) -> Iterator[Record]:
    """The first `spec.records` records with enough tokens. Refuses a text that is there twice."""
    seen: dict[str, int] = {}
    for number, text in shuffled:
        if len(seen) == spec.records:
            return
        ids = encoder.record(text)[: spec.max_tokens]
        if len(ids) >= spec.skip + 2:
            if seen.setdefault(text, number) != number:
                raise InvalidInput(
                    f"records {seen[text] + 1} and {number + 1} are the same; drop one"
                )
            yield Record(number, text, tuple(ids))


def _digest(records: list[Record]) -> str:
    """SHA-256 of the texts, each after its length in 8 bytes, as published lenses' sidecars have
    it."""
    encoded = (record.text.encode() for record in records)
    return hashlib.sha256(b"".join(len(e).to_bytes(8, "big") + e for e in encoded)).hexdigest()
