"""Formats can grow: what a later release changes leaves stored studies as they were."""

import typing

import pytest
from corpus.test_corpus import CORPUS, STANDING, reword_an_endpoint, standing
from pydantic import TypeAdapter
from studies import edit_json, lawful, read_json

from lawful_prereg.endpoints import analysis
from lawful_prereg.seal import history, versions
from lawful_prereg.spec import ledger, lock, schema
from lawful_prereg.spec.base import Spec, parse

THEN = read_json(CORPUS / "schema.json")["$defs"]
FILES = lock.Lock | ledger.Entry | typing.Union[tuple(schema.KINDS.values())]  # noqa: UP007
NOW = TypeAdapter(FILES).json_schema()["$defs"]
RENAMED = {"Table": "TablePlan"}
FLOORS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
CEILINGS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")


def arms(node, definitions):
    """A schema as the plain alternatives that it allows."""
    if "$ref" in node:
        return arms(definitions[node["$ref"].split("/")[-1]], definitions)
    if choices := node.get("anyOf") or node.get("oneOf"):
        return [arm for choice in choices for arm in arms(choice, definitions)]
    if "enum" in node:
        rest = {key: value for key, value in node.items() if key != "enum"}
        return [rest | {"const": value} for value in node["enum"]]
    return [node]


def accepts(now, then, definitions=NOW, assumed=frozenset()):
    """Whether today's schema accepts all that the stored one does."""
    if isinstance(now, bool) or isinstance(then, bool):
        return now is True or then is False
    pair = str(now), str(then)
    return pair in assumed or all(
        any(arm_accepts(new, old, definitions, assumed | {pair}) for new in arms(now, definitions))
        for old in arms(then, THEN)
    )


def arm_accepts(new, old, *context):
    inf, fields = float("inf"), new.get("properties", {})
    tags_first = sorted(old.get("properties", {}).items(), key=lambda f: "$ref" in str(f[1]))
    return (
        all(new[key] == old.get(key) for key in ("type", "const", "pattern") if key in new)
        and all(new.get(key, -inf) <= old.get(key, -inf) for key in FLOORS)
        and all(new.get(key, inf) >= old.get(key, inf) for key in CEILINGS)
        and {*new.get("required", ())} <= {*old.get("required", ())}
        and all(name in fields and accepts(fields[name], f, *context) for name, f in tags_first)
        and all(
            accepts(new[key], old.get(key, True), *context)
            for key in ("items", "additionalProperties", "propertyNames")
            if key in new
        )
        and all(
            accepts(new["patternProperties"].get(pattern, False), values, *context)
            for pattern, values in old.get("patternProperties", {}).items()
        )
    )


@pytest.mark.parametrize("file", read_json(CORPUS / "schema.json")["anyOf"], ids=str)
def test_all_that_format_1_accepts_is_accepted(file):
    assert accepts(file, file)


@pytest.mark.parametrize(
    "narrow",
    [
        lambda model: model["properties"].pop("stages"),
        lambda model: model["properties"]["stages"].update(enum=[1]),
        lambda model: model["properties"]["level"].update(minimum=0.9),
        lambda model: model.update(required=["level"]),
    ],
)
def test_the_guard_sees_a_narrowed_schema(narrow):
    narrowed = TypeAdapter(FILES).json_schema()["$defs"]
    narrow(narrowed["Interval"])
    file = {"$ref": "#/$defs/EndpointsManifest"}
    assert not accepts(file, file, narrowed)


def subclasses(parent):
    return [found for child in parent.__subclasses__() for found in (child, *subclasses(child))]


def within(old, new):
    """Whether a default is the same, but for fields that have been added to it."""
    if isinstance(old, dict) and isinstance(new, dict) and old:
        return all(key in new and within(value, new[key]) for key, value in old.items())
    return old == new


def test_every_default_of_format_1_still_holds_for_it():
    models = {model.__name__: model for model in subclasses(Spec)}
    compared = 0
    for then in THEN:
        name = RENAMED.get(then, then)
        former = models[name].defaults_at(1) if name in models else {}
        for field, old in THEN[then].get("properties", {}).items():
            if "default" in old:
                new = former.get(field, NOW[name]["properties"][field].get("default"))
                assert within(old["default"], new), f"declare {name}.former_defaults for {field}"
                compared += 1
    assert compared > 200


def test_a_changed_default_holds_for_new_drafts_alone():
    class Old(Spec):
        former_defaults: typing.ClassVar = {1: {"draws": 10}}
        draws: int = 20

    class Outer(Old):
        former_defaults: typing.ClassVar = {1: {"added": False}}
        added: bool = True
        inner: list[Old] = []  # noqa: RUF012

    written = {"inner": [{}, {"draws": 5}]}
    stored = {"draws": 10, "added": False, "inner": [{"draws": 10}, {"draws": 5}]}
    fresh = {"draws": 20, "added": True, "inner": [{"draws": 20}, {"draws": 5}]}
    assert parse(Outer, written, "a draft", defaults=1).dump() == stored
    assert parse(Outer, written, "a draft").dump() == fresh


def test_a_new_version_of_every_method(stored, monkeypatch):
    for name, number in versions.METHODS.items():
        monkeypatch.setitem(versions.METHODS, name, number + 1)
    monkeypatch.setitem(versions.METHODS, "unheard of", 1)
    assert reword_an_endpoint(stored, "main")["to_run"] == []
    assert standing(stored.analyze("main")) == STANDING["main"]
    assert stored.audit()["exit_code"] == 0


def test_a_new_key_and_other_words_in_the_results(stored, monkeypatch):
    headline = analysis.headline

    def later_release(history):
        results = headline(history)
        for endpoint in results["endpoints"].values():
            endpoint["standard_error"] = 0.1
        return results | {"notes": ["In other words."], "power": 0.8}

    monkeypatch.setattr(analysis, "headline", later_release)
    assert stored.audit()["exit_code"] == 0
    assert lawful(stored, "analyze", "main", "--check").exit_code == 0


def test_an_amendment_before_any_output_takes_todays_methods_and_says_so(stored):
    changes = reword_an_endpoint(stored, "waiting")["changes"]
    recorded = read_json(stored.root / "protocols/waiting.frozen/0002.lock.json")["methods"]
    assert recorded == versions.current_versions() | {"defaults": 1}
    for name, number in recorded.items():
        assert (f"the version of {name}: was 1, is now {number}" in changes) == (number > 1)
    assert stored.audit("waiting")["exit_code"] == 0


def test_a_lock_of_a_later_release_accuses_no_one(stored, monkeypatch):
    edit_json(stored.root / "protocols/waiting.json", lambda p: p.update(title="Another"))
    with monkeypatch.context() as patch:
        patch.setitem(versions.METHODS, "bootstrap", 99)
        patch.setattr("lawful_prereg.seal.history._parsed", history._parsed.__wrapped__)
        stored.amend("waiting", "A better title.")
    done = lawful(stored, "audit", "waiting")
    assert (done.exit_code, "later release" in done.output) == (2, True)
