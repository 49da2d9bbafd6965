"""Reaching the points of a network through hooks on its own modules."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from lawful_prereg.engine.model import LanguageModel
from lawful_prereg.engine.request import Point
from lawful_prereg.errors import InvalidInput

_ATTENTION = ("self_attn", "attn", "attention")
_PROJECTION = ("o_proj", "c_proj", "dense", "out_proj")
_MLP = ("mlp", "feed_forward")


def site_module(block: nn.Module, site: str) -> nn.Module:
    """The module whose output is the site or, for `input` and `head`, whose input is."""

    def child(parent: nn.Module, names: tuple[str, ...]) -> nn.Module:
        if (found := next((getattr(parent, n) for n in names if hasattr(parent, n)), None)) is None:
            raise InvalidInput(f"a {type(block).__name__} has no site {site}")
        assert isinstance(found, nn.Module)
        return found

    if site in ("input", "output"):
        return block
    if site == "head":
        return child(child(block, _ATTENTION), _PROJECTION)
    if hasattr(block, "post_feedforward_layernorm"):  # What is added to the stream is normed first.
        return child(block, (f"post_{'feedforward' if site == 'mlp' else site}_layernorm",))
    return child(block, _MLP if site == "mlp" else _ATTENTION)


def width_at(model: LanguageModel, point: Point) -> int:
    if point.head is None:
        return int(model.config.hidden_size)
    projection: Any = site_module(model.blocks[point.layer], "head")
    return int(
        projection.weight.numel() // model.config.hidden_size // model.config.num_attention_heads
    )


@contextmanager
def visiting(
    model: LanguageModel,
    points: Iterable[Point],
    visit: Callable[[Point, Tensor], None],
    grow: Callable[[int, Tensor], Tensor] = lambda _layer, states: states,
    stop_after: int | None = None,
) -> Iterator[ExitStack]:
    """Call `visit` with the states [batch, tokens, width] at each point, to read them or edit them
    in place. `grow` may replace each block's output first."""
    places: dict[tuple[int, str], list[Point]] = defaultdict(list)
    for point in dict.fromkeys(points):
        places[point.layer, point.site].append(point)

    def at(layer: int, site: str, states: Tensor) -> Tensor:
        for point in places.get((layer, site), ()):
            if point.head is None:
                visit(point, states)
            else:
                visit(point, states.chunk(model.config.num_attention_heads, dim=-1)[point.head])
        return states

    def before(layer: int, site: str, _module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        at(layer, site, inputs[0])

    def after(layer: int, site: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        at(layer, site, output if isinstance(output, Tensor) else output[0])

    with model.after_blocks(
        lambda n, states: at(n, "output", grow(n, states)), stop_after
    ) as hooks:
        for layer, site in places:
            module = site_module(model.blocks[layer], site)
            if site in ("input", "head"):
                hook = functools.partial(before, layer, site)
                hooks.enter_context(module.register_forward_pre_hook(hook))
            elif site != "output":
                hook = functools.partial(after, layer, site)
                hooks.enter_context(module.register_forward_hook(hook))
        yield hooks
