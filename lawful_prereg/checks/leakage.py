"""Leakage: ways in which a study's inputs could hand it its answer. All are read off locks."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lawful_prereg.checks.overlap import nearest
from lawful_prereg.checks.repeats import repeats
from lawful_prereg.checks.terms import contains_term
from lawful_prereg.errors import show
from lawful_prereg.seal.history import History
from lawful_prereg.seal.layout import StudyPaths
from lawful_prereg.seal.versions import RULES
from lawful_prereg.spec.checks import LeakageCheck
from lawful_prereg.spec.directions import Direction, FileDirection, SealedDirection
from lawful_prereg.spec.lock import Finding, Lock, Table, unpack
from lawful_prereg.spec.prompts import Item
from lawful_prereg.spec.protocol import NEAR_DUPLICATE, Waiver
from lawful_prereg.stats.arrays import Floats, Ints

Found = Iterator[tuple[LeakageCheck, str]]
Origins = dict[str, tuple[Lock, Direction]]
"""For each direction, the lock and the recipe that first built it."""


def waive(findings: Iterable[Finding], waivers: list[Waiver]) -> list[Finding]:
    def reason(finding: Finding) -> str | None:
        fitting = (w for w in waivers if w.check == finding.check)
        return next((w.reason for w in fitting if w.subject in (None, finding.subject)), None)

    distinct = {str(finding): finding for finding in findings}.values()
    return [finding.model_copy(update={"waived": reason(finding)}) for finding in distinct]


def inspect_leakage(
    lock: Lock, root: Path | None = None
) -> tuple[list[Finding], list[dict[str, Any]]]:
    """The findings, waived or not, and each test cohort's overlap with each other set of texts."""
    items = {item.id: item for item in lock.prompts}
    findings, overlaps = [], []
    origins = {recipe.id: origin_of(lock, recipe, root) for recipe in lock.directions}
    references = _references(lock, items, origins)
    for name, table in lock.tables.items():
        if not table.model or not (prompts := [items[p] for p in table.levels("prompt")]):
            continue
        found = [*_tracked_terms(lock, table, prompts), *_answers_in_concepts(origins, table)]
        if table.use == "test":
            found += [*_balance(lock, table, prompts), *_duplicates(prompts)]
            for source, texts in references.items():
                scores, closest = nearest([item.content for item in prompts], texts)
                overlaps.append(
                    {"measurement": name, "against": source}
                    | {"mean": float(scores.mean()), "maximum": float(scores.max())}
                )
                if pairs := _near_duplicates(lock, prompts, texts, scores, closest):
                    worst = max(pairs, key=scores.__getitem__)
                    message = (
                        f"{len(pairs)} test prompts repeat {source}, such as "
                        f"{show(prompts[worst].id)} and {show(texts[pairs[worst]])}"
                    )
                    if lock.version_of("leakage") == 1:
                        message += f" (Jaccard {scores[worst]:.3g})"
                    found.append(("near_duplicate", message))
        findings += [Finding(check=check, subject=name, message=text) for check, text in found]
    return waive(findings, lock.protocol.waivers), overlaps


def later_leakage(lock: Lock, root: Path) -> list[Finding]:
    """What only today's checks find in a confirmatory study that was frozen before them."""
    if lock.version_of("leakage") >= RULES["leakage"] or lock.protocol.role != "confirmatory":
        return []
    today = lock.model_copy(update={"methods": lock.methods | {"leakage": RULES["leakage"]}})
    known = {(finding.check, finding.subject) for finding in lock.findings}
    found = inspect_leakage(today, root)[0]
    return [f for f in found if not f.waived and (f.check, f.subject) not in known]


def undeclared_origins(lock: Lock, root: Path | None) -> list[str]:
    """The directions that first came from a file, which did not say what they were fitted on."""
    if lock.version_of("evidence") == 1:
        return []
    origins = {recipe.id: origin_of(lock, recipe, root)[1] for recipe in lock.directions}
    return sorted(
        name
        for name, origin in origins.items()
        if isinstance(origin, FileDirection) and not origin.declares_origin
    )


def fitting_texts(lock: Lock, recipes: Iterable[str]) -> list[str]:
    """The prompts that the model reads in order to build some directions."""
    contents = {item.id: item.content for item in lock.prompts}
    texts: list[str] = []
    for recipe in lock.directions:
        if recipe.id in recipes:
            texts += getattr(recipe, "fit_prompts", None) or []
            texts += [contents[p] for p in lock.cohorts.get(getattr(recipe, "cohort", ""), [])]
    return texts


def origin_of(lock: Lock, recipe: Direction, root: Path | None) -> tuple[Lock, Direction]:
    """The lock and recipe that first built a direction, which a sealed one only copies."""
    if root and isinstance(recipe, SealedDirection):
        history = History(paths := StudyPaths(root, recipe.study))
        pinned = {Path(name).parent for name in lock.files}
        for earlier in history.locks:
            attempt = earlier.attempts.get(recipe.measurement)
            folder = attempt and paths.attempt(recipe.measurement, attempt.number)
            if folder and folder.relative_to(root) in pinned:
                for built in earlier.directions:
                    if recipe.direction in built.members():
                        return origin_of(earlier, built, root)
    return lock, recipe


def _references(lock: Lock, items: dict[str, Item], origins: Origins) -> dict[str, list[str]]:
    fitting = [
        text
        for theirs, recipe in origins.values()
        if theirs is not lock or not getattr(recipe, "cohort", None)  # Cohorts are listed below.
        for text in fitting_texts(theirs, [recipe.id, *recipe.builds_on()])
    ]
    references = {"development prompts": lock.development, "direction-fitting prompts": fitting}
    references |= {f"the corpus of the lens {n}": lens.corpus for n, lens in lock.lenses.items()}
    for name, ids in lock.cohorts.items():
        if lock.protocol.cohorts[name].use != "test":
            references[f"the cohort {name}"] = [items[prompt].content for prompt in ids]
    return {source: texts for source, texts in references.items() if texts}


def _near_duplicates(
    lock: Lock, prompts: list[Item], texts: list[str], overlaps: Floats, closest: Ints
) -> dict[int, int]:
    """The place of each prompt that repeats one of the texts, to the place of that text."""
    threshold = lock.protocol.leakage.near_duplicate
    if lock.version_of("leakage") == 1:
        return {i: int(closest[i]) for i in range(len(prompts)) if overlaps[i] >= threshold}
    found = repeats([item.content for item in prompts], texts, threshold)
    if threshold > NEAR_DUPLICATE:  # The protocol allows what overlaps less, added words included.
        return {i: j for i, j in found.items() if overlaps[i] >= threshold}
    return found


def _tracked_terms(lock: Lock, table: Table, prompts: list[Item]) -> Found:
    model, leaks = lock.models[table.model or ""], []
    for item in prompts:
        if item.tracked:
            encoding = model.prompts[item.id]
            ids, text = set(unpack(encoding.ids)), encoding.rendered or item.content
            leaks += [
                f"{show(term)} in {show(item.id)}"
                for term in item.tracked
                if ids.intersection(model.terms[term])
                or any(contains_term(text, word) for word in (term, *lock.synonyms.get(term, ())))
            ]
    if leaks:
        yield "tracked_term", f"{len(leaks)} tracked terms are in the input: {', '.join(leaks[:5])}"


def _answers_in_concepts(origins: Origins, table: Table) -> Found:
    for name in table.directions:
        recipe = origins[name][1]
        for concept in (*getattr(recipe, "positive", ()), *getattr(recipe, "negative", ())):
            for text in table.answers:
                if contains_term(text, concept) or contains_term(concept, text):
                    yield (
                        "answer_in_concepts",
                        f"the answer {show(text)} is the concept word {show(concept)} of the "
                        f"direction {name}",
                    )


def _balance(lock: Lock, table: Table, prompts: list[Item]) -> Found:
    if len(prompts) < (least := lock.protocol.leakage.min_items):
        yield "too_few_items", f"{len(prompts)} prompts, where leakage.min_items asks for {least}"
    orders = [column for column in table.design.repeats if column.startswith("prompt.")]
    family = [table.design.family] if table.design.family else []
    for columns in [family, *([*family, order] for order in orders)]:
        labels = [column.removeprefix("prompt.") for column in columns]
        counts = Counter(tuple(item.labels.get(label) for label in labels) for item in prompts)
        cells = 1
        for levels in zip(*counts, strict=True):
            cells *= len(set(levels))
        fewest = min(counts.values()) if len(counts) == cells else 0
        if fewest < max(counts.values()):
            yield (
                "unbalanced",
                f"the levels of {' × '.join(labels)} have from {fewest} to "
                f"{max(counts.values())} prompts",
            )
            return


def _duplicates(prompts: list[Item]) -> Found:
    seen: dict[tuple[object, ...], str] = {}
    for item in prompts:
        key = (*item.content.lower().split(), item.answers, *sorted(item.markers.items()))
        if (first := seen.setdefault(key, item.id)) != item.id:
            yield (
                "near_duplicate",
                f"the test prompts {show(first)} and {show(item.id)} are the same",
            )
            return
