"""Tiny random models of five architectures, in both model classes. They need no network."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformer_lens
import transformers

import lens_binding as lb
from lens_circuits import tasks

HAS_HOOKED = transformer_lens.__dict__.get("HookedTransformer") is not None
CLASSES = ["bridge", "hooked"] if HAS_HOOKED else ["bridge"]
ARCHITECTURES = ["gpt2", "llama", "neox", "qwen3", "gemma2"]
LAYERS, HEADS, WIDTH, CONTEXT = 3, 4, 32, 64
CHAT = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)

SCRATCH = Path(tempfile.mkdtemp(prefix="lens-binding-tests-"))
atexit.register(shutil.rmtree, SCRATCH)


@functools.cache
def tokenizer_folder():
    """Byte-level BPE. The tasks' words are one token each, and so is each digit."""
    text = [*tasks.NAMES, *tasks.PLACES, *tasks.THINGS, *tasks.WORDS, *tasks.EVENTS]
    text += [*tasks.IOI_OPENINGS, *tasks.IOI_ENDINGS, "Then left lasted from year"]
    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator(
        [" " + line for line in text] + ["When Then"], 2000, 1, False, ["<s>", "</s>"]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core._tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT
    )
    tokenizer.save_pretrained(SCRATCH / "tokenizer")
    return SCRATCH / "tokenizer"


def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(tokenizer_folder())


@functools.cache
def folder(architecture):
    common = {
        "vocab_size": len(tokenizer()),
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "hidden_size": WIDTH,
        "max_position_embeddings": CONTEXT,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    grouped = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
    gemma = {"sliding_window": 4, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 8}
    config = {
        "gpt2": lambda: transformers.GPT2Config(**common),
        "llama": lambda: transformers.LlamaConfig(**common, **grouped),
        "neox": lambda: transformers.GPTNeoXConfig(**common, intermediate_size=64),
        "qwen3": lambda: transformers.Qwen3Config(**common, **grouped),
        "gemma2": lambda: transformers.Gemma2Config(**common, **grouped, **gemma),
    }[architecture]()
    _randomised(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(
        SCRATCH / architecture
    )
    tokenizer().save_pretrained(SCRATCH / architecture)
    return SCRATCH / architecture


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
    return _randomised(transformer_lens.HookedTransformer(config, tokenizer=tokenizer())).eval()


@functools.cache
def lens(architecture="gpt2", kind=CLASSES[-1]):
    """One lens for all tests, so that its shortcuts are checked once."""
    return lb.attach(model(architecture, kind), progress=False)


@torch.no_grad()
def _randomised(network):
    """Weights large enough for every head to matter, so that a wrong shortcut shows."""
    generator = torch.Generator().manual_seed(0)
    for name, weights in network.named_parameters():
        is_gain = weights.ndim == 1 and name.endswith((".weight", ".w"))
        weights.copy_(is_gain + 0.2 * torch.randn(weights.shape, generator=generator))
    return network
