"""What a study does to a model: which of its hooks stay silent, and what it leaves changed."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from transformer_lens.hook_points import HookPoint

from lens_binding.model.adapter import Adapter
from lens_binding.model.fingerprint import weights_digest


@contextmanager
def silent_hooks() -> Iterator[dict[object, str]]:
    """The hook point of each hook that is added in this block and has not fired."""
    silent, add = dict[object, str](), HookPoint.add_hook

    def add_watched(point: Any, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        @functools.wraps(hook)
        def watched(*given: Any, **named: Any) -> Any:
            silent.pop(key, None)
            return hook(*given, **named)

        silent[key := object()] = str(point.name)
        return add(point, watched, *args, **kwargs)

    with patch.object(HookPoint, "add_hook", add_watched):
        yield silent


def state(adapter: Adapter) -> dict[str, Any]:
    parameters = adapter.parameters().values()
    return {
        "weights": weights_digest(adapter),
        "gradients": [(weights.requires_grad, weights.grad is None) for weights in parameters],
        "hooks": [
            len(m._forward_hooks) + len(m._forward_pre_hooks) + len(m._backward_hooks)
            for m in adapter.modules
        ],
        "training mode": [module.training for module in adapter.modules],
        "settings": adapter.settings(),
    }
