"""Tiny random models of five architectures, in both model classes. They need no network."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import transformer_lens
import transformers

import lens_binding as lb
from lens_binding.model.tiny import (
    HEADS,
    LAYERS,
    WIDTH,
    randomised,
    save_tiny_model,
    tiny_tokenizer,
)
from lens_circuits import tasks

HAS_HOOKED = transformer_lens.__dict__.get("HookedTransformer") is not None
CLASSES = ["bridge", "hooked"] if HAS_HOOKED else ["bridge"]
ARCHITECTURES = ["gpt2", "llama", "neox", "qwen3", "gemma2"]
CONTEXT = 64

SCRATCH = Path(tempfile.mkdtemp(prefix="lens-binding-tests-"))
atexit.register(shutil.rmtree, SCRATCH)


def text():
    """The tasks' words are one token each, and so is each digit."""
    lines = [*tasks.NAMES, *tasks.PLACES, *tasks.THINGS, *tasks.WORDS, *tasks.EVENTS]
    lines += [*tasks.IOI_OPENINGS, *tasks.IOI_ENDINGS, "Then left lasted from year"]
    return [" " + line for line in lines] + ["When Then"]


@functools.cache
def tokenizer_folder():
    tiny_tokenizer(text()).save_pretrained(SCRATCH / "tokenizer")
    return SCRATCH / "tokenizer"


def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(tokenizer_folder())


@functools.cache
def folder(architecture):
    return save_tiny_model(SCRATCH / architecture, architecture, text(), CONTEXT)


def model(architecture="gpt2", kind=CLASSES[-1]):
    """A fresh model, which a test may change."""
    if kind == "bridge":
        return lb.attach(folder(architecture), device="cpu").model
    llama = {
        "n_key_value_heads": 2,
        "normalization_type": "RMS",
        "positional_embedding_type": "rotary",
        "gated_mlp": True,
        "act_fn": "silu",
    }
    gemma = {
        "use_normalization_before_and_after": True,
        "output_logits_soft_cap": 3.0,
        "attn_scores_soft_cap": 5.0,
        "use_local_attn": True,
        "window_size": 4,
        "attn_types": ["local", "global", "local"],
    }
    neox = {"positional_embedding_type": "rotary", "rotary_dim": 4, "parallel_attn_mlp": True}
    particular = {
        "gpt2": {"act_fn": "gelu_new"},
        "llama": llama,
        "neox": neox | {"act_fn": "gelu"},
        "qwen3": llama | {"use_qk_norm": True},
        "gemma2": llama | gemma,
    }[architecture]
    config = transformer_lens.HookedTransformerConfig(
        n_layers=LAYERS,
        n_heads=HEADS,
        d_model=WIDTH,
        d_head=8,
        n_ctx=CONTEXT,
        d_vocab=len(tokenizer()),
        device="cpu",
        **particular,
    )
    return randomised(transformer_lens.HookedTransformer(config, tokenizer=tokenizer())).eval()


@functools.cache
def lens(architecture="gpt2", kind=CLASSES[-1]):
    """One lens for all tests, so that its shortcuts are checked once."""
    return lb.attach(model(architecture, kind), progress=False)
