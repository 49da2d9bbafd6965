import json
import random
import re

import pytest

from lawful_prereg.checks import overlap


def grams(text):
    words = re.findall("[a-z0-9]+", text.lower())
    return {tuple(words[i : i + 5]) for i in range(len(words) - 4)}


def jaccard(one, other):
    return len(one & other) / max(len(one | other), 1)


@pytest.mark.parametrize("share", [0, 1 / 300, 0.3, 2], ids=["dense", "usual", "mixed", "sparse"])
@pytest.mark.parametrize("template", ["{}", "Read this and then answer in a word: {} So it is"])
def test_against_a_set_loop(monkeypatch, share, template):
    monkeypatch.setattr(overlap, "_DENSE_SHARE", share)
    monkeypatch.setattr(overlap, "_ROWS", 16)
    monkeypatch.setattr(overlap, "_COLUMNS", 32)
    rng = random.Random(0)
    texts = [" ".join(rng.choices(["a", "B,", "c7"], k=rng.randint(5, 30))) for _ in range(290)]
    texts = [template.format(text) for text in texts]
    prompts, references = ["too short", *texts[:140]], ["also short", *texts[130:]]
    best, which = overlap.nearest(prompts, references)
    sets = list(map(grams, references))
    for prompt, score, place in zip(map(grams, prompts), best, which, strict=True):
        assert score == max(jaccard(prompt, each) for each in sets) == jaccard(prompt, sets[place])


@pytest.mark.parametrize("disguise", ["THE  cup\nfelt", "the c u p, felt!", "the c\u200bup felt"])
def test_the_same_letters_are_a_duplicate_at_any_length(disguise):
    best, which = overlap.nearest([disguise, "the coin felt"], ["a tile", "The cup felt"])
    assert (best.tolist(), which[0]) == ([1, 0], 1)


def test_the_published_overlap(outside_data):
    held_out, development = (
        json.loads((outside_data / "prompts" / name).read_text())["prompts"]
        for name in ("heldout-50.json", "development-122.json")
    )
    best, _ = overlap.nearest(
        [item["text"] for item in held_out],
        [item["text"] for item in development if item["shape"] == "ASSOCIATION"],
    )
    assert (round(best.mean(), 8), round(best.max(), 8)) == (0.00610059, 0.0952381)
