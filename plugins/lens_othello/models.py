"""Othello-GPTs: the small one in this package, the published one, and files of either kind."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
from huggingface_hub import snapshot_download

import lens_binding as lb
from lens_othello.checkpoints import read_checkpoint
from lens_othello.network import CONTEXT, VOCABULARY, Network, Weights

SMALL = "othello-small"
BUNDLED = Path(__file__).parent / "model"
MINGPT, HOOKED = "Baidicoot/Othello-GPT-Transformer-Lens", "NeelNanda/Othello-GPT-Transformer-Lens"
PUBLISHED = {
    "othello-gpt": (MINGPT, "*final.pth"),
    MINGPT: (MINGPT, "*final.pth"),
    HOOKED: (HOOKED, "synthetic_model.pth"),
    "othello-gpt-championship": (HOOKED, "championship_model.pth"),
}


def load_model(source: str | os.PathLike = SMALL, *, hooked: bool = False, heads: int = 8) -> Any:
    """A model for `lb.attach`, from a name, a checkpoint file or a folder of our trainer's.

    It is a TransformerBridge unless `hooked`. `heads` is for minGPT files, which do not record it.
    """
    name = os.fspath(source)
    path = BUNDLED if name == SMALL else _download(name) if name in PUBLISHED else Path(name)
    path = path.expanduser()
    if path.is_file():
        weights, recorded = read_checkpoint(path)
        config = _network(weights, recorded or heads).config()
    elif (path / "model.safetensors").is_file() and (path / "config.json").is_file():
        weights = safetensors.torch.load_file(path / "model.safetensors")
        config = json.loads((path / "config.json").read_text())
    else:
        raise lb.LensError(
            f"There is no model {name!r}. Give a checkpoint file, a model's folder, or one of: "
            f"{', '.join([SMALL, *PUBLISHED])}."
        )
    return lb.build_gpt2(name, config, weights, hooked=hooked, provenance=_provenance(weights))


def check_plays_othello(lens: lb.Lens) -> None:
    if lens.shape.d_vocab != VOCABULARY or lens.shape.n_ctx < CONTEXT:
        raise lb.LensError(
            f"{lens.name} is no Othello-GPT, which has {VOCABULARY} tokens and a context of "
            f"{CONTEXT}. Leave out --model, or use lb.attach(lens_othello.load_model())."
        )


def _download(name: str) -> Path:
    repository, pattern = PUBLISHED[name]
    try:
        return next(Path(snapshot_download(repository, allow_patterns=pattern)).glob(pattern))
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise lb.LensError(
            f"Could not get {pattern} from {repository} on Hugging Face. Check your connection, "
            "or download that file and give its path."
        ) from error


def _provenance(weights: Weights) -> dict[str, str]:
    packed = safetensors.torch.save({name: w.contiguous().clone() for name, w in weights.items()})
    folded = all((w == 1).all() for name, w in weights.items() if name.endswith("ln_1.weight"))
    revision = {"revision": f"sha256:{hashlib.sha256(packed).hexdigest()}"}
    return revision | ({"weight_processing": "norms folded"} if folded else {})


def _network(weights: Weights, heads: int) -> Network:
    width, mlp = weights["transformer.h.0.mlp.c_fc.weight"].shape
    if heads < 1 or width % heads:
        raise lb.LensError(f"{heads} heads do not divide the width of {width}. Give `heads`.")
    layers = sum(name.endswith("c_fc.weight") for name in weights)
    return Network(layers=layers, width=width, heads=heads, mlp=mlp)
