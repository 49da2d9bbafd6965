"""Every command on studies of unfavourable shapes, as a whole process and through Python.

The studies of many prompts use a tiny random Llama, so that what is timed is the harness.
"""

import random
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import grain
import shapes
import transformers
from timing import header, row, seconds
from verbs import VERBS, lawful, rounded, timed

from lawful_prereg import Workspace

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import studies
import tiny

WORDS = tiny.WORDS.split()[:18]
SCORE = studies.SCORE | {"id": "m"}
STEER = studies.STEER | {"id": "m", "directions": ["random"], "doses": [-4, 4]}
RANDOM = {"id": "random", "method": "random", "count": 4}
ENDPOINT = {"id": "e", "role": "secondary", "from": "m", "value": "margin", "unit": "family"} | {
    "steps": [{"step": "mean", "by": ["family"]}],
    "statistic": {"method": "mean"},
    "interval": {},
    "test": {"method": "sign_flip", "alternative": "greater"},
}


def texts(count: int, words: int) -> list[str]:
    """They part at their first words."""
    rng = random.Random(0)
    starts = ([WORDS[n // 18**k % 18] for k in range(5)] for n in range(count))
    return [" ".join([*start, *rng.choices(WORDS, k=words - 6), "felt"]) for start in starts]


def cases(folder: Path) -> Iterator[tuple[str, dict, list[str], dict]]:
    small, wide = {"id": grain.MODEL}, folder / "wide"
    shapes.wide_network().save_pretrained(wide)
    transformers.AutoTokenizer.from_pretrained(grain.MODEL).save_pretrained(wide)
    long = {"positive": " hot" * 20, "negative": " cold" * 20}
    yield "No shared prefix", small, texts(18, 32), SCORE
    yield "2,000-token prompts", small, texts(6, 2000), SCORE
    yield "20-token answers", small, texts(18, 32), STEER | {"answers": long}
    yield "Edits at every position", small, texts(18, 32), STEER | {"position": "all"}
    yield "262,144-token vocabulary", {"id": str(wide)}, texts(18, 32), STEER
    yield "360M in bfloat16", {"id": shapes.LARGER, "dtype": "bfloat16"}, texts(18, 32), STEER
    least = {"id": str(tiny.save("llama", folder / "tiny"))}
    for count in (10_000, 100_000):
        yield f"{count:,} prompts", least, texts(count, 6), SCORE


def times(folder: Path, model: dict, prompts: list[str], spec: dict, process: bool) -> list[str]:
    workspace = Workspace.init(folder)
    rows = [{"text": text, "family": n % 100} for n, text in enumerate(prompts)]
    file = studies.write_csv(folder / "p.csv", rows)
    parts = {"measurements": [spec], "directions": [RANDOM], "endpoints": [ENDPOINT]}
    studies.steering_study(workspace, model, role="exploratory", **parts)
    importing = (
        partial(lawful, workspace, "import", file, "--name=s", "--text=text", "--force")
        if process
        else partial(workspace.import_prompts, file, name="s", text="text", force=True)
    )
    return [rounded(seconds(importing)), *timed(workspace, "s", "m", process)]


def main() -> None:
    transformers.logging.disable_progress_bar()
    header("Shape: process (Python)", *(f"`{verb}`" for verb in ("import", *VERBS)))
    with tempfile.TemporaryDirectory() as name:
        for number, (shape, *case) in enumerate(cases(folder := Path(name))):
            if not number:  # Python's figures leave out the imports.
                times(folder / "warm", *case, process=False)
            both = [times(folder / f"{number}-{way}", *case, way) for way in (True, False)]
            row(shape, *(f"{whole} ({inner})" for whole, inner in zip(*both, strict=True)))


if __name__ == "__main__":
    main()
