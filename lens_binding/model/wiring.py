"""The model as a graph: senders add to the residual stream, and receivers read it through a norm.

The senders are the embedding, each head and each MLP. The receivers are each head's q, k and v,
each MLP and the logits. Under grouped queries, the k and v receivers are the shared heads.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from lens_binding.errors import LensError, unknown
from lens_binding.model.adapter import Adapter
from lens_binding.recipes.site import Site

Seen = Mapping[Site, Tensor]
"""One run's activations."""
Stream = Float[Tensor, "*token d_model"]
Parts = Float[Tensor, "*token _node d_model"]

START = Site("resid_pre", 0)


class Port(NamedTuple):
    """Receivers that read one stream through one norm: a layer's heads, its MLP, or the logits."""

    kind: str
    layer: int
    receivers: range
    upstream: int
    """How many of the senders come before it."""


class Wiring:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter, shape = adapter, adapter.shape
        self.layers = range(shape.n_layers)
        self.has_mlps = not adapter.model.cfg.attn_only
        self.is_parallel = bool(adapter.model.cfg.parallel_attn_mlp)
        self.heads = {"q": shape.n_heads, "k": shape.n_kv_heads, "v": shape.n_kv_heads}
        self.end = Site("resid_post", self.layers[-1])
        self.senders: list[str] = ["embed"]
        self.receivers: list[str] = []
        self.ports: list[Port] = []
        for layer in self.layers:
            before = len(self.senders)
            inputs = [f"{layer}.{h} {x}" for x, count in self.heads.items() for h in range(count)]
            self._add_port("attn", layer, inputs, before)
            self.senders += [f"{layer}.{head}" for head in range(shape.n_heads)]
            if self.has_mlps:
                upstream = before if self.is_parallel else len(self.senders)
                self._add_port("mlp", layer, [f"mlp {layer}"], upstream)
                self.senders.append(f"mlp {layer}")
        self._add_port("logits", self.layers[-1], ["logits"], len(self.senders))

    def _add_port(self, kind: str, layer: int, names: Sequence[str], upstream: int) -> None:
        first = len(self.receivers)
        self.receivers += names
        self.ports.append(Port(kind, layer, range(first, len(self.receivers)), upstream))

    def here(self, x: Tensor) -> Tensor:
        """Edges are worked out in float32 and on one device, wherever the layers are."""
        return x.to(self.adapter.device, torch.float32)

    # Names.

    def sender(self, name: str) -> int:
        if name not in self.senders:
            raise unknown("sender", name, self.senders)
        return self.senders.index(name)

    def port_of(self, receiver: str) -> Port:
        if receiver not in self.receivers:
            raise unknown("receiver", receiver, self.receivers)
        index = self.receivers.index(receiver)
        return next(port for port in self.ports if index in port.receivers)

    def edges(self) -> Tensor:
        """(sender, receiver): whether the one comes before the other."""
        upstream = torch.tensor([port.upstream for port in self.ports for _ in port.receivers])
        return torch.arange(len(self.senders))[:, None] < upstream

    def senders_before(self, site: Site) -> int:
        self.adapter.check(site)
        done = {"resid_pre": 0, "resid_mid": self.heads["q"], "resid_post": self.heads["q"] + 1}
        if site.kind not in done or site.layer is None:
            raise LensError(f"{site} is not in the residual stream. Use one of {', '.join(done)}.")
        each = self.heads["q"] + self.has_mlps
        return 1 + site.layer * each + min(done[site.kind], each)

    # What is sent.

    def sites(self) -> list[Site]:
        """All that `outputs` and `stream` need of a run."""
        kinds = ["resid_pre", "z", "attn_out", *["mlp_out"] * self.has_mlps]
        return [*(Site(kind, layer) for layer in self.layers for kind in kinds), self.end]

    def outputs(self, seen: Seen) -> Float[Tensor, "*token sender d_model"]:
        parts = [self.here(seen[START]).unsqueeze(-2)]
        for layer in self.layers:
            parts.append(self.head_outputs(layer, seen[Site("z", layer)]))
            if self.has_mlps:
                parts.append(self.here(seen[Site("mlp_out", layer)]).unsqueeze(-2))
        return torch.cat(parts, -2)

    def head_outputs(self, layer: int, z: Float[Tensor, "*token head d_head"]) -> Parts:
        weights, bias = self.adapter.head_weights(layer, "o")
        parts = torch.einsum("...he,hed->...hd", self.here(z), self.here(weights))
        if self.adapter.norm(layer, "ln1_post") is None:
            return parts
        if bias is not None:  # it is scaled with the heads, so it is no constant: they share it
            parts = parts + self.here(bias) / len(weights)
        return frozen(partial(self._normed, layer, "ln1_post"), parts.sum(-2), parts)

    # What is received.

    def stream(self, port: Port, seen: Seen) -> Stream:
        if port.kind == "logits":
            return self.here(seen[self.end])
        before = self.here(seen[Site("resid_pre", port.layer)])
        if port.kind == "attn" or self.is_parallel:
            return before
        return before + self.here(seen[Site("attn_out", port.layer)])

    def normed(self, port: Port, stream: Stream) -> Stream:
        if port.kind == "logits":
            return self._normed(None, "ln_final", stream)
        has_own = port.kind == "mlp" and self.adapter.norm(port.layer, "ln2") is not None
        return self._normed(port.layer, "ln2" if has_own else "ln1", stream)

    def reading_weights(self, layer: int, letter: str) -> Float[Tensor, "head d_model d_head"]:
        return self.here(self.adapter.head_weights(layer, letter)[0])

    def mlp_output(self, port: Port, stream: Stream) -> Stream:
        output = self._call(self.adapter.blocks[port.layer].mlp, self.normed(port, stream)[None])
        return self._normed(port.layer, "ln2_post", output[0].reshape(stream.shape))

    @contextmanager
    def at_mlp_inputs(self, hook: Callable[[Port, Tensor], Tensor]) -> Iterator[None]:
        """Replace what each MLP is given after its norm. The model classes share no hook there."""

        def replace(port: Port, module: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
            return hook(port, args[0]).to(args[0]), *args[1:]

        with ExitStack() as stack:
            for port in self.ports:
                if port.kind == "mlp":
                    mlp = self.adapter.blocks[port.layer].mlp
                    stack.enter_context(mlp.register_forward_pre_hook(partial(replace, port)))
            yield

    @contextmanager
    def last_norms_outputs(self) -> Iterator[list[Tensor]]:
        outputs: list[Tensor] = []
        norm = getattr(self.adapter.model, "ln_final", torch.nn.Identity())
        with norm.register_forward_hook(lambda module, args, output: outputs.append(output)):
            yield outputs

    def _normed(self, layer: int | None, name: str, x: Tensor) -> Tensor:
        norm = self.adapter.norm(layer, name)
        return self.here(x) if norm is None else self._call(norm, x)

    def _call(self, module: Any, x: Tensor) -> Tensor:
        weights = next((own for own in module.parameters() if not own.is_meta), x)
        return self.here(module(x.to(weights.device, self.adapter.dtype)))


def frozen(norm: Callable[[Tensor], Tensor], whole: Stream, parts: Parts) -> Parts:
    """Each part through the norm, at the scale that the whole has, and without the norm's bias."""
    bias, flat = norm(torch.arange(2.0).to(whole)[None, :, None].expand(1, 2, whole.shape[-1]))[0]
    centres = torch.allclose(bias, flat, atol=1e-4)

    def size(x: Tensor) -> Tensor:
        return (x - centres * x.mean(-1, keepdim=True)).norm(dim=-1, keepdim=True).clamp(min=1e-12)

    # Stretched to the whole's size, a part is divided by the whole's scale.
    stretch = size(whole).unsqueeze(-2) / size(parts)
    return (norm(parts * stretch) - bias) / stretch
