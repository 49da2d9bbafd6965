"""The shared path beside plain batching, on shapes that favour it little or not at all."""

import random
from functools import partial

import grain
import numpy as np
import torch
import transformers
from timing import best_of, header, row

from lawful_prereg.engine.answers import Question, answer
from lawful_prereg.engine.model import LanguageModel
from lawful_prereg.engine.request import Edit, Point
from lawful_prereg.engine.runner import Engine

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def questions(
    prompts: int, length: int, edits: int, answers: int = 1, every: bool = False
) -> list[Question]:
    """No two prompts share a token at their start."""
    rng = random.Random(0)

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(rng.randrange(100, 40_000) for _ in range(count))

    span = (0 if every else length - 1, length)
    made = [
        (Edit(Point(1 if every else 3), *span, "add_share", 0, 0.01 * (n + 1)),)
        for n in range(edits)
    ]
    asked = [Question(tokens(length), (tokens(answers), tokens(answers))) for _ in range(prompts)]
    return [question._replace(edits=edit) for question in asked for edit in made or [()]]


def pretrained(name: str, dtype: torch.dtype) -> LanguageModel:
    return LanguageModel(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype))


def wide_network() -> transformers.PreTrainedModel:
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 8}
    config = transformers.LlamaConfig(vocab_size=262_144, num_attention_heads=4, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


def main() -> None:
    small = pretrained(grain.MODEL, torch.float32)
    shapes = [
        ("no shared prefix, no edit: 16 × 32 tokens", lambda: small, questions(16, 32, 0)),
        ("a 2,000-token prompt, no edit", lambda: small, questions(1, 2000, 0)),
        ("20-token answers, 8 edits", lambda: small, questions(1, 20, 8, answers=20)),
        ("8 edits at every position, from layer 1", lambda: small, questions(2, 32, 8, every=True)),
        (
            "a 262,144-token vocabulary (random Llama)",
            lambda: LanguageModel(wide_network()),
            questions(8, 32, 20),
        ),
        (
            "SmolLM2-360M in bfloat16, 4 edits",
            partial(pretrained, LARGER, torch.bfloat16),
            questions(1, 24, 4),
        ),
    ]
    header("Shape", "Shared, s", "Plain batching, s", "Ratio", "Largest difference")
    for name, load, asked in shapes:
        model, found = load(), {}
        vectors = torch.nn.functional.normalize(torch.randn(1, model.config.hidden_size))

        def score(path: str, job: tuple = (model, asked, vectors, found)) -> None:
            job[3][path] = answer(Engine(job[0], path), job[1], job[2]).logp

        shared, batched = best_of(partial(score, "shared"), partial(score, "batched"), rounds=15)
        gap = np.abs(found["shared"] - found["batched"]).max()
        row(name, f"{shared:.2f}", f"{batched:.2f}", f"{batched / shared:.2f}x", f"{gap:.0e}")


if __name__ == "__main__":
    main()
