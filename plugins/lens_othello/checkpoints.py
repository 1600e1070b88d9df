"""The published Othello-GPT's two checkpoint formats, as GPT-2 weights."""

import pickle
from itertools import count, takewhile
from pathlib import Path

import einops
import safetensors.torch
import torch
from torch import Tensor

import lens_binding as lb
from lens_othello.network import Weights


def read_checkpoint(path: Path) -> tuple[Weights, int | None]:
    """The weights, and the number of heads if the format records it."""
    state = {name.removeprefix("module."): t.float() for name, t in _tensors(path).items()}
    try:
        if "tok_emb.weight" in state:
            return _from_mingpt(state), None
        return _from_hooked(state), len(state["blocks.0.attn.W_Q"])
    except KeyError as error:
        raise lb.LensError(
            f"{path} has no {error}. Give a minGPT or HookedTransformer checkpoint, or for Hugging "
            "Face's format, its folder."
        ) from error


def _tensors(path: Path) -> Weights:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise lb.LensError(
            f"{path} is damaged, or holds more than tensors and so could run code. Give a file "
            "written by torch.save(model.state_dict(), …)."
        ) from error
    except Exception as error:  # torch raises many kinds on a damaged file
        raise lb.LensError(f"{path} is not a readable checkpoint. Download it again.") from error
    if not isinstance(state, dict) or not all(isinstance(t, Tensor) for t in state.values()):
        raise lb.LensError(f"{path} is no state dict. Save model.state_dict() alone.")
    return state


def _blocks(state: Weights) -> list[tuple[str, str]]:
    """Each block's prefix in the checkpoint, and in GPT-2."""
    layers = takewhile(lambda n: any(key.startswith(f"blocks.{n}.") for key in state), count())
    return [(f"blocks.{layer}", f"transformer.h.{layer}") for layer in layers]


def _from_mingpt(state: Weights) -> Weights:
    weights = {
        "transformer.wte.weight": state["tok_emb.weight"],
        "transformer.wpe.weight": state["pos_emb"][0],
        "lm_head.weight": state["head.weight"],
    }
    sources = {"transformer.ln_f": ["ln_f"]}
    for old, new in _blocks(state):
        sources |= {
            f"{new}.ln_1": [f"{old}.ln1"],
            f"{new}.ln_2": [f"{old}.ln2"],
            f"{new}.attn.c_attn": [f"{old}.attn.{part}" for part in ("query", "key", "value")],
            f"{new}.attn.c_proj": [f"{old}.attn.proj"],
            f"{new}.mlp.c_fc": [f"{old}.mlp.0"],
            f"{new}.mlp.c_proj": [f"{old}.mlp.2"],
        }
    for module, parts in sources.items():
        for kind in ("weight", "bias"):  # GPT-2 keeps its matrices transposed
            weights[f"{module}.{kind}"] = torch.cat([state[f"{p}.{kind}"] for p in parts]).t()
    return weights


def _from_hooked(state: Weights) -> Weights:
    embedding, unembedding = state["embed.W_E"], state["unembed.W_U"]
    weights = {
        "transformer.wte.weight": embedding,
        "transformer.wpe.weight": state["pos_embed.W_pos"],
        "lm_head.weight": unembedding.T,
    }
    norms = {"transformer.ln_f": "ln_final"}
    for old, new in _blocks(state):
        norms |= {f"{new}.ln_1": f"{old}.ln1", f"{new}.ln_2": f"{old}.ln2"}
        qkv, biases = (torch.cat([state[f"{old}.attn.{k}_{x}"] for x in "QKV"]) for k in "Wb")
        weights |= {
            f"{new}.attn.c_attn.weight": einops.rearrange(qkv, "head width d -> width (head d)"),
            f"{new}.attn.c_attn.bias": biases.flatten(),
            f"{new}.attn.c_proj.weight": state[f"{old}.attn.W_O"].flatten(0, 1),
            f"{new}.attn.c_proj.bias": state[f"{old}.attn.b_O"],
            f"{new}.mlp.c_fc.weight": state[f"{old}.mlp.W_in"],
            f"{new}.mlp.c_fc.bias": state[f"{old}.mlp.b_in"],
            f"{new}.mlp.c_proj.weight": state[f"{old}.mlp.W_out"],
            f"{new}.mlp.c_proj.bias": state[f"{old}.mlp.b_out"],
        }
    for new, old in norms.items():  # a folded norm has no weights of its own
        weights[f"{new}.weight"] = state.get(f"{old}.w", torch.ones(embedding.shape[1]))
        weights[f"{new}.bias"] = state.get(f"{old}.b", torch.zeros(embedding.shape[1]))
    shift = _before_unembedding(state["unembed.b_U"], unembedding)
    return weights | {"transformer.ln_f.bias": weights["transformer.ln_f.bias"] + shift}


def _before_unembedding(bias: Tensor, unembedding: Tensor) -> Tensor:
    """GPT-2 has no output bias, so the last norm's bias takes its place."""
    shift = (bias.double() @ torch.linalg.pinv(unembedding.double(), rtol=1e-5)).float()
    if (shift @ unembedding - bias).std() > 1e-4:  # a constant changes no probability
        raise lb.LensError(
            "This checkpoint's output bias has no GPT-2 form. Load it as a HookedTransformer, and "
            "give that to lb.attach."
        )
    return shift
