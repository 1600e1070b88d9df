"""From whatever the user hands to `attach` to a model and its adapter."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.memory import should_reduce_batch_size
from transformer_lens.model_bridge import TransformerBridge
from transformers import PreTrainedModel
from transformers.utils import logging

from lens_binding.errors import LensError, first_line, unknown
from lens_binding.model.adapter import Adapter
from lens_binding.model.bridge import BridgeAdapter
from lens_binding.model.hooked import HookedAdapter

DTYPES = {
    "float32": torch.float32,
    "float64": torch.float64,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
}
DECODERS_ONLY = "Use a decoder-only language model, such as openai-community/gpt2."


def load(
    source: Any,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    progress: bool,
    device_map: Any = None,
) -> Any:
    """Load a name or folder as a bridge. A model is used as it is, and moved only on request."""
    if isinstance(dtype, str):
        if dtype not in DTYPES:
            raise unknown("dtype", dtype, DTYPES)
        dtype = DTYPES[dtype]
    if device is not None:
        _check_device(device)
    if device_map is not None and (device is not None or not isinstance(source, str | os.PathLike)):
        raise LensError("A device map needs a hub name or a folder to load, and no `device`.")
    if isinstance(source, str | os.PathLike):
        with nullcontext() if progress else no_progress_bars():
            source, device, dtype = _boot(os.fspath(source), device, dtype, device_map), None, None
    _check_is_decoder(source)
    for target in (device, dtype):
        if target is not None:
            source.to(target, print_details=False)
    return source


@contextmanager
def no_progress_bars() -> Iterator[None]:
    with ExitStack() as stack:
        if logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            stack.callback(logging.enable_progress_bar)
        yield


def adapt(model: Any) -> Adapter:
    return BridgeAdapter(model) if isinstance(model, TransformerBridge) else HookedAdapter(model)


def _boot(
    name: str, device: str | torch.device | None, dtype: torch.dtype | None, device_map: Any
) -> Any:
    folder = Path(name).expanduser()
    if name.startswith((".", "/", "~")) and not (folder / "config.json").is_file():
        raise LensError(f"{name} has no config.json. Give a folder written by save_pretrained.")
    try:
        return TransformerBridge.boot_transformers(
            str(folder) if folder.is_dir() else name,
            device=device,
            dtype=dtype or torch.float32,
            device_map=device_map,
        )
    except OSError as error:
        raise LensError(
            f"Could not get the model {name!r} ({first_line(error)}). Check its name and your "
            "connection, set HF_TOKEN if it is gated, or give a local folder."
        ) from error
    except Exception as error:
        advice = DECODERS_ONLY
        if device_map is not None or should_reduce_batch_size(error):
            advice = (
                "Its weights must all fit on the GPUs: try bfloat16, or a device map over more."
            )
        raise LensError(
            f"TransformerLens could not load {name!r} ({first_line(error)}). {advice}"
        ) from error


def _check_device(device: str | torch.device) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise LensError(
            f"Cannot use the device {device!r} ({first_line(error)}). Try 'cpu'."
        ) from error


def _check_is_decoder(model: Any) -> None:
    classes = {cls.__name__ for cls in type(model).__mro__}
    if not classes & {"TransformerBridge", "HookedTransformer"}:
        raise LensError(
            f"Cannot attach to a {type(model).__name__}. Give a decoder-only HookedTransformer or "
            "TransformerBridge, a hub name or a folder."
        )
    wrapped = getattr(model, "original_model", None)
    encodes = isinstance(wrapped, PreTrainedModel) and (
        wrapped.config.is_encoder_decoder or not wrapped.can_generate()
    )
    if encodes or model.cfg.attention_dir != "causal":
        raise LensError(f"{model.cfg.model_name} is or has an encoder. {DECODERS_ONLY}")
