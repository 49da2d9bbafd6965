"""Every command through Python, on a study of 10,000 and of 100,000 prompts.

The model is a tiny random Llama, so that what is timed is the harness.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

from timing import header, row, seconds

from lawful_prereg import Workspace

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import studies
import tiny

ENDPOINT = {"id": "e", "role": "primary", "from": "scores", "value": "margin", "unit": "family"} | {
    "steps": [{"step": "mean", "by": ["family"]}],
    "statistic": {"method": "mean"},
    "interval": {},
    "test": {"method": "sign_flip", "alternative": "greater"},
    "pass_if": {"p": {"le": 0.05}},
}


def times(folder: Path, model: Path, prompts: int) -> dict[str, float]:
    workspace, words = Workspace.init(folder), tiny.WORDS.split()
    texts = (" ".join(words[n // 18**k % 18] for k in range(5)) + " felt" for n in range(prompts))
    file = studies.write_csv(
        folder / "p.csv", [{"text": t, "family": n % 100} for n, t in enumerate(texts)]
    )
    studies.steering_study(workspace, model, measurements=[studies.SCORE], endpoints=[ENDPOINT])
    verbs = {
        "import": partial(workspace.import_prompts, file, name="s", text="text", force=True),
        **{
            verb: partial(getattr(workspace, verb), "s")
            for verb in ("check", "freeze", "run", "analyze")
        },
        **{
            verb: partial(getattr(workspace, verb), "s")
            for verb in ("status", "diff", "audit", "replay", "report")
        },
        "export": partial(workspace.export, "s", "scores", folder / "rows.csv"),
        "bundle": partial(workspace.bundle, "s", folder / "s.zip"),
    }
    return {verb: seconds(work) for verb, work in verbs.items()}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.save("llama", Path(folder, "model"))
        _, small, large = (times(Path(folder, str(n)), model, n) for n in (200, 10_000, 100_000))
    header("Command", "10,000 prompts, s", "100,000 prompts, s", "Growth")
    for verb in small:
        row(
            f"`{verb}`",
            f"{small[verb]:.2f}",
            f"{large[verb]:.1f}",
            f"{large[verb] / small[verb]:.0f}x",
        )


if __name__ == "__main__":
    main()
