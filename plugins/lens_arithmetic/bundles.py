"""Replay bundles: a decoder, its inputs and its decisions, with no text and no token id.

python -m lens_arithmetic FILE audits one, with no model and no tokenizer.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import safetensors
from torch import Tensor

import lens_binding as lb
from lens_arithmetic.decoder import Decision, Decoder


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
    chunks, weights = decoder.chunks, [decoder.weights[name] for name in sorted(decoder.weights)]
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
    _check_contents(Path(path).expanduser())
    bundle = Bundle.load(path)
    if digest(bundle.decoder, bundle.activations) != bundle.sha256:
        raise lb.LensError(f"A tensor in {path} has changed since it was recorded.")
    if _calls(bundle.decoder.decide(bundle.activations)) != bundle.calls:
        raise lb.LensError(f"{path} does not replay to the calls that it records.")
    return len(bundle.calls)


def _check_contents(path: Path) -> None:
    """A list of what may be there, since no list of what may not could be complete."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            whole = [name for name in names if not file.get_tensor(name).is_floating_point()]
        given = json.loads(metadata["value"])["fields"]
        inner = given["decoder"]["fields"]
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        raise lb.LensError(f"{path} is not a replay bundle. Check the path.") from error
    forbidden = [
        *(set(metadata) - {"format", "value"}),
        *(set(given) - {field.name for field in fields(Bundle)}),
        *(set(inner) - {field.name for field in fields(Decoder)}),
        *(f"the integer tensor {name}" for name in whole),
        *["a tensor that nothing uses"] * (metadata["value"].count('"key":') != len(names)),
    ]
    if forbidden:
        raise lb.LensError(f"{path} holds what a bundle may not: {', '.join(forbidden)}.")


def _calls(decisions: Sequence[Decision]) -> list[str]:
    return [str(decision.call or "silence") for decision in decisions]
