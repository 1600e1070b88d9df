"""Digests of a model as it is now. Weights can change without notice, so all of them are read."""

import functools
import json
from importlib.metadata import version
from typing import Any

import torch
import xxhash
from torch import Tensor

from lens_binding.model.adapter import Adapter
from lens_binding.model.passes import run_through

COLUMNS = 4093  # a prime, so that no matrix's own rows line up with these
SOFTWARE = ("lens-binding", "torch", "transformer-lens", "transformers")
LIBRARIES = {"accelerate", "beartype", "jaxtyping", "torch", "transformer_lens", "transformers"}
PLAIN = bool | int | float | str


def weights_digest(adapter: Adapter) -> str:
    """Of the parameters and buffers. Memory that several of them share is read once."""
    digest, numbers = xxhash.xxh3_128(), dict[Any, int]()
    for tensor in adapter.tensors():
        memory = tensor.untyped_storage()
        if (place := (tensor.device, memory.data_ptr())) not in numbers:
            numbers[place] = len(numbers)
            for part in _sums(tensor.new_empty(0, dtype=torch.uint8).set_(memory)):
                digest.update(part.numpy(force=True).data)
        layout = (
            numbers[place],
            tensor.dtype,
            tensor.shape,
            tensor.stride(),
            tensor.storage_offset(),
        )
        digest.update(repr(layout).encode())
    return digest.hexdigest()


def fingerprint(adapter: Adapter) -> str | None:
    """Of all that decides the activations. None if the user's own code has a part in that."""
    if adapter.has_user_hooks() or adapter.is_offloaded:
        return None
    settings: list[Any] = []
    for module in adapter.modules:
        own = {name: value for name, value in vars(module).items() if name != "training"}
        code = {name: _origin(value) for name, value in own.items() if _is_function(value)}
        code["class"] = _origin(type(module).forward)
        if not {origin.partition(".")[0] for origin in code.values()} <= LIBRARIES:
            return None
        settings += [code, {name: value for name, value in own.items() if isinstance(value, PLAIN)}]
    settings += [adapter.device.type, _versions(), adapter.describe(), adapter.configs()]
    settings += [weights_digest(adapter), _behaviour(adapter)]
    return xxhash.xxh3_128_hexdigest(json.dumps(settings, default=str).encode())


def _behaviour(adapter: Adapter) -> str:
    """The exact output on a few tokens, which shows a patched library or another precision."""
    shape = adapter.shape
    tokens = torch.arange(min(4, shape.n_ctx, shape.d_vocab), device=adapter.device)[None]
    output = run_through(adapter, shape.n_layers - 1, tokens, tokens >= 0)
    return xxhash.xxh3_128_hexdigest(output.float().numpy(force=True).tobytes())


def _sums(memory: Tensor) -> list[Tensor]:
    """Exact sums along both axes, which any device takes at the speed of its memory."""
    end = len(memory) - len(memory) % (8 * COLUMNS)
    words = memory[:end].view(torch.int64).view(-1, COLUMNS)
    return [words.sum(0), words.sum(1), memory[end:]] if end else [memory]


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, torch.nn.Module)


def _origin(function: Any) -> str:
    """Where its code is, which a wrapper's name does not say."""
    function = getattr(function, "func", function)
    module = getattr(function, "__globals__", {}).get("__name__") or function.__module__
    return f"{module}.{getattr(function, '__qualname__', '')}"


@functools.cache
def _versions() -> list[str]:
    return list(map(version, SOFTWARE))
