"""Matrix products through oneDNN, where torch's own choice leaves half of the processor idle.

On AMD's processors MKL does not use AVX-512. oneDNN comes with torch, does, and is twice as fast.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

FEWEST_ROWS = 4  # below which reading the weights takes all of the time
NARROWEST = 128  # residual stream, below which catching each operation costs more than it saves
ORDINARY = (Tensor, torch.nn.Parameter, type(None))  # a subclass may be quantised


def fast_products() -> AbstractContextManager[Any]:
    """A block in which products on the CPU take the faster way."""
    return _OneDnnProducts() if onednn_is_faster() else nullcontext()


@functools.cache
def onednn_is_faster() -> bool:
    about: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    is_slowed = "AMD" in about.get("cpu_name", "") and about.get("avx512_f", False)
    return is_slowed and hasattr(torch.ops.mkldnn, "_linear_pointwise")


class _OneDnnProducts(TorchFunctionMode):
    """Inside this, a product of float32 rows with a constant matrix goes to oneDNN."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in AS_LINEAR and not kwargs and all(type(x) in ORDINARY for x in args):
            parts = AS_LINEAR[func](*args)
            if _suits(*parts):
                return _Linear.apply(*parts) if parts[0].requires_grad else _linear(*parts)
        return func(*args, **kwargs or {})


def _product(x: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor, None]:
    return x, matrix.mT if matrix.ndim > 1 else matrix, None


AS_LINEAR: dict[Any, Callable[..., tuple[Tensor, Tensor, Tensor | None]]] = {
    F.linear: lambda x, weight, bias=None: (x, weight, bias),
    torch.addmm: lambda bias, x, matrix: (x, matrix.T, bias),
    torch.matmul: _product,
    Tensor.matmul: _product,
}


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    constants = [weight] if bias is None else [weight, bias]
    return (
        all(t.is_cpu and t.dtype == torch.float32 and t.numel() for t in (x, *constants))
        and not (torch.is_grad_enabled() and any(t.requires_grad for t in constants))
        and not torch.is_autocast_enabled("cpu")
        and weight.ndim == 2
        and x.shape[-1] == weight.shape[1] <= x.numel() / FEWEST_ROWS
        and (bias is None or bias.shape == weight.shape[:1])
    )


def _linear(
    x: Float[Tensor, "*row input"], weight: Float[Tensor, "output input"], bias: Tensor | None
) -> Float[Tensor, "*row output"]:
    # It needs a dense matrix, either way round: on a slice of one it is a thousand times slower.
    weight = weight.T.contiguous().T if weight.stride(0) == 1 else weight.contiguous()
    bias = None if bias is None else bias.detach().contiguous()
    return torch.ops.mkldnn._linear_pointwise(x.detach(), weight.detach(), bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)  # which raises later if the weight has been edited since
        return _linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        return _Linear.apply(slope, ctx.saved_tensors[0].detach().T, None), None, None
