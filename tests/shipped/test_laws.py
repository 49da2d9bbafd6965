"""The law prompts: their design, and each sign derived from the text that the model reads."""

import functools
import hashlib
import re
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import sympy

from lawful_prereg.spec.prompts import PromptsManifest

MANIFESTS = Path(__file__).parents[2] / "manifests"
FILES = {"test": "laws", "development": "laws-development", "sweep": "laws-sweep"}
SIGNS = {"direct": 1, "inverse": -1, "neutral": 0}
SPLIT_SEED = 60
"""The ten neutral laws with the lowest SHA-256 of `SEED:LAW` calibrate; the others validate."""
QUESTION = re.compile(
    r"Equation: (?P<equation>.+)\n.+\n(?P<control>\w+) goes from (?P<start>\d+) to (?P<end>\d+) "
    r"\S+ Is (?P<response>\w+) (?P<first>higher|lower), (?:higher|lower) or unchanged\?$"
)


@functools.cache
def prompts(cohort):
    text = (MANIFESTS / f"{FILES[cohort]}.prompts.json").read_text(encoding="utf-8")
    return PromptsManifest.model_validate_json(text).expand()


def grouped(items, *labels):
    groups = defaultdict(list)
    for item in items:
        groups[tuple(item.labels[label] for label in labels)].append(item)
    return groups


def symbol(name):
    return sympy.Symbol(name, positive=True)


@functools.cache
def solved(equation, response):
    names = set(re.findall(r"[A-Za-z]\w*", equation)) - {"sqrt", "log", "pi"}
    known = {name: symbol(name) for name in names}
    left, right = (sympy.sympify(side, locals=known) for side in equation.split("="))
    roots = sympy.solve(left - right, symbol(response), check=False, simplify=False)
    (root,) = (root for root in roots if not root.is_negative)
    return sympy.expand(root)


@functools.cache
def derived_sign(equation, response, control):
    return sympy.sign(sympy.factor(solved(equation, response).diff(symbol(control))))


@pytest.mark.parametrize(
    ("cohort", "laws"),
    [
        ("test", {"direct": 20, "inverse": 20, "neutral": 20}),
        ("development", {"direct": 8, "inverse": 8}),
        ("sweep", {"direct": 6, "inverse": 6}),
    ],
)
def test_every_law_fills_every_cell(cohort, laws):
    items = prompts(cohort)
    assert Counter(category for category, _ in grouped(items, "category", "law")) == laws
    assert set(grouped(items, "cohort")) == {(cohort,)}
    cells = ("form", "case", "order", "change")
    assert [len(grouped(items, label)) for label in cells] == [2, 2, 2, 2]
    assert len(grouped(items, "law", *cells)) == len(items) == 16 * sum(laws.values())
    assert max(len(item.text.split()) for item in items) <= 75


def test_cohorts_share_nothing():
    items = [item for cohort in FILES for item in prompts(cohort)]
    assert len({item.id for item in items}) == len({item.text for item in items}) == len(items)
    assert len(grouped(items, "law")) == 60 + 16 + 12
    assert len(grouped(items, "equation")) == len(grouped(items, "equation", "cohort"))


@pytest.mark.parametrize("cohort", FILES)
def test_labels_match_sympy_on_the_text(cohort):
    for item in prompts(cohort):
        read, labels = QUESTION.search(item.text), item.labels
        law = read.group("equation", "response", "control")
        assert law == (labels["equation"], labels["response"], labels["control"])
        assert derived_sign(*law) == labels["sign"] == SIGNS[labels["category"]], item.id
        assert sympy.sign(int(read["end"]) - int(read["start"])) == labels["change"]
        assert labels["outcome"] == labels["sign"] * labels["change"]
        assert labels["order"] == f"{read['first']}-first"


@pytest.mark.parametrize("cohort", FILES)
def test_both_forms_state_one_law(cohort):
    for (law, response), items in grouped(prompts(cohort), "law", "response").items():
        forms = {item.labels["form"]: item.labels["equation"] for item in items}
        alone = {form for form, text in forms.items() if response in text.split(" = ")}
        assert alone == {"explicit"}, law
        explicit, rearranged = (solved(text, response) for text in forms.values())
        assert sympy.cancel(explicit - rearranged) == 0, law


@pytest.mark.parametrize("cohort", FILES)
def test_pair_members_only_swap_the_values(cohort):
    for one, other in grouped(prompts(cohort), "law", "form", "case", "order").values():
        assert re.sub(r"from (\d+) to (\d+)", r"from \2 to \1", one.text) == other.text


def test_neutral_laws_vary_in_form():
    neutral = grouped(prompts("test"), "category")["neutral",]
    forms = Counter(form for form, _ in grouped(neutral, "neutral_form", "law"))
    assert forms == {"absent": 5, "ratio": 5, "sum": 5, "power": 5}
    for labels in (item.labels for item in neutral):
        written = labels["control"] in re.findall(r"\w+", labels["equation"])
        assert written == (labels["neutral_form"] != "absent")


def test_neutral_split_follows_the_seed():
    laws = grouped(prompts("test"), "law", "sign", "neutral_role")
    assert {role for _, sign, role in laws if sign} == {"none"}
    drawn = sorted(
        (hashlib.sha256(f"{SPLIT_SEED}:{law}".encode()).digest(), role)
        for law, sign, role in laws
        if not sign
    )
    assert [role for _, role in drawn] == ["calibration"] * 10 + ["validation"] * 10
