"""A user's network, with the places where its components can be read and overwritten.

A site is one tensor of the forward pass: all the heads of an attention before its output
projection, or an MLP's output before the residual add.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lawful_prereg.errors import InvalidInput, hint, show
from lawful_prereg.measure.circuits.patching.attention import OpenAttention
from lawful_prereg.spec.circuit import AttentionHeads, Block, EncoderLayers

Edit = Callable[[Tensor], Tensor]
Keep = Callable[["Site", Tensor], Tensor]


@dataclass(eq=False)
class Site:
    """One tensor of the forward pass that can be patched: a block's heads, or its MLP's output."""

    block: str
    module: nn.Module
    """The heads are this module's input; an MLP is its output."""
    heads: int
    """0 for an MLP."""
    feeders: list[nn.Module] = field(default_factory=list)
    """Modules that serve this site alone, and so need not run when its value is known."""
    inside: tuple[nn.Module, nn.Module] | None = None
    """Modules whose outputs are the attention's pattern and values."""
    components: range = range(0)
    """The numbers of its heads, or of its MLP, among all the network's components."""

    @property
    def name(self) -> str:
        """The site, as messages name it."""
        return f"the heads of {self.block}" if self.heads else f"{self.block}.MLP"

    def hook(self, edit: Edit) -> RemovableHandle:
        """Have every forward pass replace the site's tensor by `edit(tensor)`, until the handle is
        removed."""
        if self.heads:
            return self.module.register_forward_pre_hook(lambda _, args: (edit(args[0]), *args[1:]))
        return self.module.register_forward_hook(lambda _, __, output: edit(output))

    def channels(self, patched: frozenset[int], like: Tensor) -> Tensor:
        """A mask over the last axis of `like`, a tensor of this site: true for patched
        components."""
        chosen = torch.tensor([c in patched for c in self.components], device=like.device)
        return chosen.repeat_interleave(like.shape[-1] // len(chosen))


class Network:
    """A user's module, with a `Site` for each part of its declared `blocks`. The module is altered:
    its encoder layers get an `OpenAttention`, which leaves their outputs as they were."""

    def __init__(self, module: nn.Module, blocks: Sequence[Block]) -> None:
        self.module = module.eval().requires_grad_(False)
        self.layers: dict[str, nn.Module] = {}
        self.sites = [site for block in blocks for site in self._sites(block)]
        self.size = 0
        for site in self.sites:
            site.components = range(self.size, self.size + max(site.heads, 1))
            self.size = site.components.stop

    def __call__(self, inputs: Tensor) -> Tensor:
        with torch.inference_mode():
            output = self.module(inputs.clone())
        if not isinstance(output, Tensor) or output.shape[:1] != inputs.shape[:1]:
            raise InvalidInput("the network must return one tensor, with a row for each sample")
        return output

    def read(
        self, inputs: Tensor, edits: dict[Site, Edit] | None = None, keep: Keep | None = None
    ) -> tuple[Tensor, dict[Site, Tensor]]:
        """Run one forward pass. Return the output, and each site's tensor in the order of the pass.

        `edits` rewrites the tensors of some sites before they are read. If `keep` is given, then
        `keep(site, tensor)` is returned in place of each tensor.
        """
        found: dict[Site, Tensor] = {}

        def reader(site: Site) -> Edit:
            def read(value: Tensor) -> Tensor:
                if site in found:
                    raise InvalidInput(f"{site.name}: the module runs twice in one forward pass")
                if not isinstance(value, Tensor) or value.shape[-1] % len(site.components):
                    raise InvalidInput(
                        f"{site.name}: is not a tensor whose last axis divides into "
                        f"{len(site.components)}; name another module, or correct `heads`"
                    )
                value = edits[site](value) if edits and site in edits else value
                # Code that is not torch's own may go on to change the tensor in place.
                kept = value if site.feeders else value.clone()
                found[site] = keep(site, kept) if keep else kept
                return value

            return read

        with self.hooked({site: reader(site) for site in self.sites}):
            output = self(inputs)
        if idle := [site.name for site in self.sites if site not in found]:
            raise InvalidInput(f"{idle[0]}: the forward pass never calls that module")
        return output, found

    @contextmanager
    def hooked(self, edits: dict[Site, Edit]) -> Iterator[None]:
        """Apply each site's edit in every forward pass within the context."""
        with ExitStack() as stack:
            for site, edit in edits.items():
                stack.enter_context(site.hook(edit))
            yield

    def _find(self, path: str) -> nn.Module:
        modules: dict[str, nn.Module] = dict(self.module.named_modules(remove_duplicate=False))
        if path not in modules:
            raise InvalidInput(f"the network has no module {show(path)}; {hint(path, modules)}")
        return modules[path]

    def _sites(self, block: Block) -> Iterator[Site]:
        """The sites of one declared block."""
        if isinstance(block, EncoderLayers):
            for name, path in block.modules.items():
                yield from self._open(name, path, block.heads)
        elif isinstance(block, AttentionHeads):
            site = Site(block.name, self._find(block.module), block.heads)
            if block.pattern and block.values:
                site.inside = self._find(block.pattern), self._find(block.values)
            yield site
        else:
            yield Site(block.name, self._find(block.module), 0)

    def _open(self, name: str, path: str, heads: int) -> Iterator[Site]:
        """Open the attention of the encoder layer at `path` to hooks, and yield the layer's two
        sites."""
        layer = self.layers[name] = self._find(path)
        if not isinstance(layer, nn.TransformerEncoderLayer):
            raise InvalidInput(f"{path} is a {type(layer).__name__}, not a TransformerEncoderLayer")
        if layer.self_attn.num_heads != heads:
            raise InvalidInput(f"{path} has {layer.self_attn.num_heads} heads, not {heads}")
        for stack in self.module.modules():
            if isinstance(stack, nn.TransformerEncoder):
                stack.use_nested_tensor = False
        attention = OpenAttention(layer.self_attn)
        layer.add_module("self_attn", attention)
        layer.register_forward_pre_hook(lambda *_: None)  # Any hook turns the fused kernel off.
        head_feeders: list[nn.Module] = []
        mlp_feeders: list[nn.Module] = []
        if type(layer) is nn.TransformerEncoderLayer:  # A subclass may use these for more.
            head_feeders = [layer.norm1, attention.heads] if layer.norm_first else [attention.heads]
            mlp_feeders = [layer.norm2, layer.linear1] if layer.norm_first else [layer.linear1]
        inside = attention.heads.pattern, attention.heads.values
        yield Site(name, attention.out_proj, heads, head_feeders, inside)
        yield Site(name, layer.linear2, 0, mlp_feeders)
