"""A loaded language model: its own blocks, final norm and unembedding, found rather than copied."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.hooks import remove_hook_from_module
from torch import Tensor, nn

from lawful_prereg.engine.architecture import find_parts, logit_scale_and_cap
from lawful_prereg.engine.linear import linear, speed_up
from lawful_prereg.engine.request import Slabs
from lawful_prereg.engine.vocabulary import Vocabulary
from lawful_prereg.errors import InvalidInput, show

AUTO = "auto"
"""The device that means: spread the blocks over all GPUs."""
_LOGIT_GAP = 2e-3
"""The relative error that rounding can explain in float32, with TF32 products."""
_OUTSIZE = 30
"""Times the median coordinate."""
_SLAB = {"cpu": 1 << 20}
"""Logits held at once: on a CPU, few enough to stay in its cache."""


class _Enough(Exception):
    """Ends a forward pass after the deepest layer that is read."""


class LanguageModel:
    vocabulary: Vocabulary
    """Of a model that was loaded from a folder."""

    def __init__(self, network: Any) -> None:
        self.network = network.eval().requires_grad_(False)
        self.config = network.config.get_text_config()
        self.stack, self.blocks, norm, self.head = find_parts(network)
        for block in self.blocks:
            speed_up(block)
        self.last = len(self.blocks) - 1
        self.device = self.head.weight.device
        """Where states are read and decoded. Blocks may lie elsewhere."""
        self.norm: nn.Module = remove_hook_from_module(copy.deepcopy(norm))
        self.norm.to(self.device, torch.float32)
        self._scale, self._cap = logit_scale_and_cap(self.config)

    @classmethod
    def load(
        cls, folder: Path, dtype: str, attention: str, device: str, tokenizer: Path | None = None
    ) -> "LanguageModel":
        """The model in `folder`, with the tokenizer in `tokenizer` or else in that folder."""
        transformers.logging.disable_progress_bar()
        network, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=getattr(torch, dtype),
            attn_implementation=attention,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            device_map=device,
        )
        if missing := sorted(report["missing_keys"]):
            raise InvalidInput(f"the model's files lack the weights {show(missing, 200)}")
        if any(parameter.is_meta for parameter in network.parameters()):
            raise MemoryError  # Some weights were left on the disk, or in the host's memory.
        model = cls(network)
        model.require_own_logits()
        model.vocabulary = Vocabulary(tokenizer or folder, len(model.head.weight))
        return model

    @torch.no_grad()
    def require_own_logits(self) -> None:
        """Refuse a network whose logits are not our decoding of its last block's output.

        Every path decodes a lens's readout in the same way, so no later comparison would notice.
        """
        outputs: list[tuple[int, Tensor]] = []

        def keep(layer: int, states: Tensor) -> Tensor:
            outputs.append((layer, states.clone()))
            return states

        ids = len(self.head.weight) // 8 * torch.arange(1, 5, device=self.device)
        with self.after_blocks(keep):
            own = self.network(input_ids=ids[None], use_cache=False).logits[0].to(self.device)
        shapes, cause = [(layer, states.shape) for layer, states in outputs], None
        if shapes != [(n, (1, len(ids), self.config.hidden_size)) for n in range(self.last + 1)]:
            cause = "its blocks do not each run once and give one state for each token"
        elif (ours := self.logits(outputs[-1][1][0].to(self.device))).shape != own.shape:
            cause = f"it gives {own.shape[-1]:,} logits, and its unembedding {ours.shape[-1]:,}"
        else:
            gap = float((ours - own).norm() / own.float().norm())
            if gap > max(4 * torch.finfo(self.head.weight.dtype).eps, _LOGIT_GAP):
                cause = f"its final norm and unembedding are {gap:.1%} off its own logits"
        if cause:
            raise InvalidInput(
                f"the engine cannot drive this {self.config.model_type}: {cause}. Nothing was "
                "measured; amend the study to another model, and please report this"
            )

    def blank_states(self, count: int) -> Tensor:
        return self.head.weight.new_zeros(count, self.config.hidden_size)

    def unembed(
        self, normed: Tensor, tokens: slice | list[int], dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """The linear map to some tokens' logits, in `dtype` whatever the model's own."""
        bias = None if self.head.bias is None else self.head.bias[tokens].to(dtype)
        return linear(normed.to(self.device, dtype), self.head.weight[tokens].to(dtype), bias)

    def finish(self, logits: Tensor) -> Tensor:
        """The scale and soft cap that the model puts on its logits."""
        logits = logits if self._scale == 1 else logits * self._scale
        return torch.tanh(logits / self._cap) * self._cap if self._cap else logits

    def decode(self, states: Tensor, tokens: list[int]) -> Tensor:
        """Some tokens' logits for residual states. It is differentiable."""
        return self.finish(self.unembed(self.norm(states.float()), tokens))

    def spans(self, rows: int) -> list[slice]:
        size = max(_SLAB.get(self.device.type, 1 << 26) // max(rows, 256) // 64, 4) * 64
        return [slice(first, first + size) for first in range(0, len(self.head.weight), size)]

    def slabs(self, states: Tensor) -> Slabs:
        """All logits for residual states, in bounded memory. Outsize coordinates, such as GPT-2's,
        are added last: within the sum they would round every term after them."""
        normed = self.norm(states.float())
        peaks = normed.abs().amax(dim=0)
        outsize = (peaks > _OUTSIZE * peaks.median()).nonzero()[:, 0]
        apart, rest = normed[:, outsize], normed.index_fill(1, outsize, 0)
        for span in self.spans(len(states)):
            logits = self.unembed(rest, span)
            if len(outsize):
                logits.addmm_(apart, self.head.weight[span, outsize].float().T)
            yield span.start, self.finish(logits)

    def logits(self, states: Tensor) -> Tensor:
        """The same as one array."""
        found = torch.empty(len(states), len(self.head.weight), device=self.device)
        for first, slab in self.slabs(states):
            found[:, first : first + slab.shape[1]] = slab
        return found

    @contextmanager
    def after_blocks(
        self, change: Callable[[int, Tensor], Tensor], stop_after: int | None = None
    ) -> Iterator[ExitStack]:
        """Pass each block's output through `change(layer, states)`. More hooks may be put on the
        stack that this yields."""

        def hook_for(layer: int) -> Callable[..., Any]:
            def hook(_module: nn.Module, _inputs: Any, output: Any) -> Any:
                states = change(layer, output if isinstance(output, Tensor) else output[0])
                if layer == stop_after:
                    raise _Enough
                return states if isinstance(output, Tensor) else (states, *output[1:])

            return hook

        with ExitStack() as hooks, suppress(_Enough):
            for layer, block in enumerate(self.blocks):
                hooks.enter_context(block.register_forward_hook(hook_for(layer)))
            yield hooks
