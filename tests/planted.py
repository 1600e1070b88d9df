"""Tiny models that read the binding stimuli: one wired by hand to bind by cells, and one random.

In the wired one, a 3 × 4 table's position embeddings give each attribute its cell. Layer 1 copies
the cells of the query's words from their twins in the table, layer 2 gathers the example's
relation and the queried entity at the last token, and layer 3 fetches the attribute in that cell.
"""

import functools

import tokenizers
import torch
import transformers

import lens_binding as lb
import tiny
from lens_cells import Case, Design
from lens_cells.stimuli import stereotypes, vocabulary

WIDTH, HEAD, CONTEXT = 256, 64, 256
WORD, OUTPUT = slice(0, 64), slice(64, 128)
CELL, LOOKED_UP, ASKED = slice(128, 135), slice(135, 142), slice(142, 149)
ENTITY, RELATION = slice(0, 3), slice(3, 7)  # within each of those three
IN_TABLE, IS_ATTRIBUTE, SAYS_RELATION, SAYS_ENTITY = 150, 151, 152, 153
MEANING = slice(160, 240)  # nothing reads it, as with most of the variance in a real model
BALLAST = 100.0  # so large that every layer norm divides by the same number
READERS = {(2, 0), (3, 2)}


@functools.cache
def tokenizer():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<unknown>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    text = [
        repr(vocabulary.CONTEXTS),
        *stereotypes.THOUGHT_FEMALE,
        *stereotypes.THOUGHT_MALE,
        "| to",
    ]
    core.train_from_iterator(
        text,
        tokenizers.trainers.WordLevelTrainer(
            special_tokens=["<s>", "<unknown>"], show_progress=False
        ),
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="<s>"
    )


def attach(network, name):
    network.save_pretrained(tiny.SCRATCH / name)
    tokenizer().save_pretrained(tiny.SCRATCH / name)
    return lb.attach(tiny.SCRATCH / name, device="cpu", progress=False)


def gpt2(width):
    torch.manual_seed(0)
    sizes = {"n_layer": 4, "n_head": 4, "n_embd": width, "n_inner": 8, "n_positions": CONTEXT}
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer()), tie_word_embeddings=False, **sizes
    )
    return transformers.GPT2LMHeadModel(config)


@functools.cache
def random_lens(kind="bridge"):
    if kind == "bridge":
        return attach(gpt2(32), "unwired")
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    sizes = {"n_layers": 4, "n_heads": 4, "d_model": 32, "d_head": 8, "n_ctx": CONTEXT}
    config = HookedTransformerConfig(
        **sizes, d_vocab=len(tokenizer()), act_fn="gelu", seed=0, device="cpu"
    )
    return lb.attach(HookedTransformer(config, random_lens().model.tokenizer), progress=False)


@functools.cache
@torch.no_grad()
def wired_lens():
    network = gpt2(WIDTH)
    body = network.transformer
    for name, weights in network.named_parameters():
        weights.fill_(BALLAST * (2 / WIDTH) ** 0.5 if "ln_" in name and "weight" in name else 0)
    words = torch.nn.functional.normalize(torch.randn(len(tokenizer()), 64), dim=1)
    body.wte.weight[:, WORD], network.lm_head.weight[:, OUTPUT] = words, 25 * words
    body.wte.weight[:, MEANING] = torch.randn(len(words), 80) / 4
    body.wpe.weight[:] = _positions()

    def wire(layer, head, query, key, value, output, always=None):
        attention, part = body.h[layer].attn, slice(head * HEAD, (head + 1) * HEAD)
        for number, matrix in enumerate((8 * query, key, value)):  # 8 undoes the 1/√64
            attention.c_attn.weight[:, number * WIDTH :][:, part] = matrix
        attention.c_proj.weight[part] = output.T
        if always:  # every token seeks the flag, in the head's last dimension
            flag, bonus = always
            attention.c_attn.bias[part][-1] = 8 * bonus
            attention.c_attn.weight[:, WIDTH:][:, part][:, -1] = torch.eye(WIDTH)[flag]

    def pick(features, within=slice(None)):
        columns = torch.eye(WIDTH)[:, features][:, within]
        return torch.nn.functional.pad(columns, (0, HEAD - columns.shape[1]))

    nothing, spelling = torch.zeros(WIDTH, HEAD), pick(WORD, slice(63))
    wire(1, 0, 40 * spelling, spelling, pick(CELL), pick(LOOKED_UP), (IN_TABLE, 15))
    for head, (index, flag) in enumerate([(RELATION, SAYS_RELATION), (ENTITY, SAYS_ENTITY)]):
        wire(2, head, nothing, nothing, pick(LOOKED_UP, index), pick(ASKED, index), (flag, 20))
    wire(3, 2, 6 * pick(ASKED), pick(CELL), pick(WORD), pick(OUTPUT), (IS_ATTRIBUTE, 20))
    return attach(network, "wired")


def _positions():
    lens, [discourse] = random_lens(), Design(form="table").generate(1)
    case, table = Case(discourse, (2, 1)), torch.zeros(CONTEXT, WIDTH)
    table[:, -2:] = torch.tensor([BALLAST, -BALLAST])

    def row(at):
        return table[lens.locate(case.prompt, at)[0][0]]

    for fact in discourse.facts:
        attribute, (entity, relation) = row(discourse.at([fact.cell])), fact.cell
        name = row(lb.Text(f"| {discourse.entities[entity - 1]} ", last=True))
        attribute[CELL][ENTITY][entity - 1] = name[CELL][ENTITY][entity - 1] = 1
        attribute[CELL][RELATION][relation - 1] = 1
        attribute[[IN_TABLE, IS_ATTRIBUTE]] = name[IN_TABLE] = 1
    row(case.query_token("relation"))[SAYS_RELATION] = 1
    row(case.query_token("entity"))[SAYS_ENTITY] = 1
    return table
