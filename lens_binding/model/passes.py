"""Parts of a forward pass: stopping early, and running the model's own blocks a second time."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from lens_binding.model.adapter import Adapter, PaddingMask, Tokens
from lens_binding.model.prefix import KeyValues, Prefix

Residual = Float[Tensor, "batch pos d_model"]


class _Stop(BaseException):
    """Ends a forward pass. Not an Exception, so that no library catches it on the way out."""


def run_through(
    adapter: Adapter, layer: int, tokens: Tokens, mask: PaddingMask, cache: Any = None
) -> Residual:
    """Run the model as far as `layer`, and return that block's output."""
    outputs = []

    def stop(block: nn.Module, args: Any, output: Any) -> None:
        outputs.append(_residual(output))
        raise _Stop

    try:
        with adapter.blocks[layer].register_forward_hook(stop):
            adapter.forward(tokens, mask, cache)
    except _Stop:
        return outputs.pop()
    raise RuntimeError(f"the forward pass never called block {layer}")


@contextmanager
def last_block_only_at(adapter: Adapter, tail: int) -> Iterator[None]:
    """In the last block, tokens before the last `tail` give only their keys and values."""
    last = adapter.shape.n_layers - 1
    parts = [getattr(adapter.blocks[last], "mlp", None), *adapter.projections(last, "qo")]

    def crop(full_input: Tensor) -> Tensor:
        return full_input[:, -tail:].contiguous()

    def pad(output: Tensor, full_input: Tensor) -> Tensor:
        padded = output.new_zeros(*full_input.shape[:2], *output.shape[2:])
        padded[:, -tail:] = output
        return padded

    with _on_less([part for part in parts if part is not None], crop, pad):
        yield


@contextmanager
def projecting_once(adapter: Adapter, layer: int, twins: Int[Tensor, " batch"]) -> Iterator[None]:
    """Rows with one label in `twins` enter this block alike, so they share q, k and v."""
    labels, copies = twins.unique(return_inverse=True)
    originals = torch.empty_like(labels).scatter_(0, copies, torch.arange(len(twins)))
    parts = adapter.projections(layer, "qkv") if len(labels) < 0.75 * len(twins) else []
    with _on_less(parts, lambda x: x[originals], lambda output, _: output[copies]):
        yield


@contextmanager
def _on_less(
    modules: Sequence[nn.Module],
    shrink: Callable[[Tensor], Tensor],
    restore: Callable[[Tensor, Tensor], Tensor],
) -> Iterator[None]:
    """Run these modules on a part of their input, and give back an output of the full size."""
    inputs: list[Tensor] = []

    def before(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        inputs.append(args[0])
        return shrink(args[0]), *args[1:]

    def after(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return restore(output, inputs.pop())

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(before))
            stack.enter_context(module.register_forward_hook(after, prepend=True))
        yield


@dataclass
class Recording:
    """What each block was given in one unedited pass: enough to run any of them again."""

    adapter: Adapter
    entry_layers: Collection[int]
    """The layers at which a replay may start."""
    keep_keys: bool
    residuals: dict[int, Tensor] = field(default_factory=dict)
    arguments: dict[int, dict[str, Any]] = field(default_factory=dict)
    caches: dict[int, KeyValues] = field(default_factory=dict)
    devices: dict[int, torch.device] = field(default_factory=dict)
    scratch: dict[int, Tensor] = field(default_factory=dict)

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in range(min(self.entry_layers), self.adapter.shape.n_layers):
                block, note = self.adapter.blocks[layer], self._listener(layer)
                stack.enter_context(block.register_forward_pre_hook(note, with_kwargs=True))
            yield

    def _listener(self, layer: int) -> Callable[..., Any]:
        def note(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            residual, *rest = args or (kwargs.pop("hidden_states"),)
            self.devices[layer] = residual.device
            if layer in self.entry_layers:
                self.residuals[layer] = residual.clone()
            if self.keep_keys:
                self.caches[layer] = KeyValues()
            named = self.adapter.block_arguments(layer, tuple(rest), kwargs, None)
            self.arguments[layer] = named
            return (residual,), self.adapter.block_arguments(
                layer, (), named, self.caches.get(layer)
            )

        return note

    def replay(
        self, layer: int, residual: Residual, rows: Int[Tensor, " batch"], cut: int
    ) -> Residual:
        """Run one block on the tokens from `cut` on, each row standing in for a recorded one."""

        def select(name: str, value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(select(name, part) for part in value)
            if not isinstance(value, Tensor):
                return value
            value = self.adapter.crop_argument(name, value, cut)
            return value if len(value) == 1 else value[rows.to(value.device)]

        named = {name: select(name, value) for name, value in self.arguments[layer].items()}
        prefix = None
        if cut:
            if not (recorded := self.caches[layer].recorded):
                raise RuntimeError("this model's attention ignores its cache")
            prefix = Prefix(recorded, rows=rows, cut=cut, scratch=self.scratch)
        arguments = self.adapter.block_arguments(layer, (), named, prefix)
        return _residual(self.adapter.blocks[layer](residual.to(self.devices[layer]), **arguments))


def _residual(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]
