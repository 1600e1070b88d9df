"""A nearly silent model in which one head gathers a name, and a later one reads it from there."""

import functools

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import lens_binding as lb
import tiny
from lens_circuits.tasks import NAMES

WORD, SCRATCH, OUTPUT = slice(0, 16), slice(16, 32), slice(32, 48)
GATHERER, READER = (0, 1), (2, 3)


def name_pairs(count, answers_follow=True):
    rng, rows = np.random.default_rng(0), []
    for _ in range(count):
        a, b, c, d = rng.choice(NAMES, 4, replace=False).tolist()
        answers = (a, b) if answers_follow else (c, d)
        rows.append((f"Then {a} left the store", f"Then {b} left the store", *answers))
    return lb.Pairs(*zip(*rows, strict=True))


@functools.cache
@torch.no_grad()
def lens():
    torch.manual_seed(0)
    sizes = {"n_layer": 3, "n_head": 4, "n_embd": 64, "n_positions": 64, "initializer_range": 0.002}
    config = GPT2Config(vocab_size=len(tiny.tokenizer()), tie_word_embeddings=False, **sizes)
    network = GPT2LMHeadModel(config)
    words = network.transformer.wte.weight[:, WORD].normal_()
    network.lm_head.weight[:, OUTPUT] = words
    network.transformer.wpe.weight[:, -2:] = torch.tensor([10, -10])  # steadies the norms
    for (layer, head), source, target in [(GATHERER, WORD, SCRATCH), (READER, SCRATCH, OUTPUT)]:
        attention, part = network.transformer.h[layer].attn, slice(16 * head, 16 * head + 16)
        attention.c_attn.weight[source, 128:][:, part] = torch.eye(16)
        attention.c_proj.weight[part, target] = 3 * torch.eye(16)
    for part in (network, tiny.tokenizer()):
        part.save_pretrained(tiny.SCRATCH / "relay")
    return lb.attach(tiny.SCRATCH / "relay", progress=False)
