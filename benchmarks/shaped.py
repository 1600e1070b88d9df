"""Random Llamas of a real one's shape. Time and memory do not depend on what the weights are."""

import functools
import tempfile

import torch
import transformers
from transformer_lens.model_bridge import TransformerBridge

import lens_binding as lb
from lens_binding.model.tiny import tiny_tokenizer
from sweeps import NAMES, TEMPLATE

SHAPES = {
    "random-8b": {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336},
    "random-1b": {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192},
}
LLAMA_3 = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}


def default_device():
    return str(torch.accelerator.current_accelerator(check_available=True) or "cpu")


@functools.lru_cache(1)
def attached(name, dtype="float32"):
    """A lens on one of these, a hub name or a folder."""
    return lb.attach(
        random_llama(SHAPES[name], dtype) if name in SHAPES else name, dtype=dtype, progress=False
    )


def random_llama(shape, dtype):
    config = transformers.LlamaConfig(**LLAMA_3 | shape, bos_token_id=0, eos_token_id=1)
    torch.manual_seed(0)
    with torch.device(default_device()):
        network = transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation="eager"
        )
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        tiny_tokenizer([TEMPLATE, *(f" {name}" for name in NAMES)]).save_pretrained(folder)
        return TransformerBridge.boot_transformers(
            folder, hf_model=network.eval(), dtype=network.dtype, device=default_device()
        )
