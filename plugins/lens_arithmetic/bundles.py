"""Replay bundles: a decoder, its inputs and its decisions, with no text and no token id.

python -m lens_arithmetic FILE audits one, with no model and no tokenizer.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

import lens_binding as lb
from lens_arithmetic.decoder import Decision, Decoder
from lens_arithmetic.network import initial_weights


@lb.storable
@dataclass(frozen=True, eq=False)
class Bundle(lb.Saved):
    decoder: Decoder
    activations: Sequence[Tensor]
    calls: Sequence[str]
    """What the decoder decided for each prompt."""
    sha256: str

    @classmethod
    def record(cls, decoder: Decoder, activations: Sequence[Tensor]) -> "Bundle":
        calls = _calls(decoder.decide(activations))
        return cls(decoder, list(activations), calls, digest(decoder, activations))


def digest(decoder: Decoder, activations: Sequence[Tensor] = ()) -> str:
    chunks, weights = (
        decoder.chunks,
        [own[name] for own in decoder.networks for name in sorted(own)],
    )
    hashed = hashlib.sha256(repr((decoder.threshold, chunks.classes)).encode())
    for tensor in (
        decoder.mean,
        decoder.scale,
        chunks.weights,
        chunks.bias,
        *weights,
        *activations,
    ):
        hashed.update(repr(tuple(tensor.shape)).encode() + tensor.contiguous().numpy().tobytes())
    return hashed.hexdigest()


def audit(path: str | os.PathLike) -> int:
    """The number of prompts. It refuses forbidden fields, changed tensors and other outcomes."""
    bundle = _strictly_loaded(Path(path).expanduser())
    if digest(bundle.decoder, bundle.activations) != bundle.sha256:
        raise lb.LensError(f"A tensor in {path} has changed since it was recorded.")
    if _calls(bundle.decoder.decide(bundle.activations)) != bundle.calls:
        raise lb.LensError(f"{path} does not replay to the calls that it records.")
    return len(bundle.calls)


def _strictly_loaded(path: Path) -> Bundle:
    """Saving it again must give the same contents, so nothing can ride along."""
    try:
        bundle = Bundle.load(path)
    except TypeError as error:
        raise lb.LensError(f"{path} holds a forbidden field: {error}.") from error
    with tempfile.TemporaryDirectory() as folder:
        bundle.save(Path(folder, "again"))
        if _contents(path) != _contents(Path(folder, "again")):
            raise lb.LensError(f"{path} holds a forbidden field or tensor.")
    if any(set(network) != set(initial_weights(1, 1)) for network in bundle.decoder.networks):
        raise lb.LensError(f"{path} holds a forbidden field among the decoder's weights.")
    tensors = [*bundle.activations, *safetensors.torch.load_file(path).values()]
    if not all(x.is_floating_point() for x in tensors):
        raise lb.LensError(f"{path} holds a forbidden tensor of integers.")
    return bundle


def _contents(path: Path) -> tuple[dict[str, Any], set[str]]:
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
        return metadata | {"value": json.loads(metadata["value"])}, set(file.keys())


def _calls(decisions: Sequence[Decision]) -> list[str]:
    return [str(decision.call or "silence") for decision in decisions]
