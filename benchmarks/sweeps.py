"""Time sweeps against TransformerLens's patching functions and an nnsight loop, in one run.

python benchmarks/sweeps.py [--model NAME] [--pairs 16] [--case heads] [--nnsight]
"""

import argparse
import random
from functools import partial

import torch
from transformer_lens import patching

import lens_binding as lb
from timing import HEADER, compare, timed

NAMES = "Mary John Tom James Dan Martin Amy Anna Paul Sarah David Laura Mark Peter Alice".split()
TEMPLATE = "When {} and {} went to the store, {} gave a drink to"
HEADS = patching.get_act_patch_attn_head_out_all_pos
CASES = {
    "heads": ("late", {"over": "head"}, HEADS),
    "heads-early": ("early", {"over": "head"}, HEADS),
    "resid": ("late", {"over": "resid", "by_position": True}, patching.get_act_patch_resid_pre),
}


def make_pairs(lens, count, differ):
    """With a BOS these are 15 tokens, first differing at token 10 ("late") or 2 ("early")."""
    rng = random.Random(0)
    names = [name for name in NAMES if len(lens.answer_tokens("and", [f" {name}"])[0]) == 1]
    rows = []
    for _ in range(count):
        a, b = rng.sample(names, 2)
        corrupt = TEMPLATE.format(a, b, a) if differ == "late" else TEMPLATE.format(b, a, a)
        rows.append((TEMPLATE.format(a, b, b), corrupt, f" {a}", f" {b}"))
    return lb.Pairs(*zip(*rows, strict=True))


def tokens_and_metric(model, pairs):
    answer, foil = (
        torch.tensor([model.to_single_token(word) for (word,) in words])
        for words in (pairs.answer, pairs.foil)
    )
    rows = torch.arange(len(pairs))

    def metric(logits):
        return (logits[rows, -1, answer] - logits[rows, -1, foil]).mean()

    return model.to_tokens(list(pairs.clean)), model.to_tokens(list(pairs.corrupt)), metric


def with_transformer_lens(model, pairs, patch):
    clean, corrupt, metric = tokens_and_metric(model, pairs)
    _, cache = model.run_with_cache(clean)
    return patch(model, corrupt, cache, metric)


def with_nnsight(peer, model, pairs):
    """GPT-2 only: one trace a head, keeping only the last logits."""
    clean, corrupt, metric = tokens_and_metric(model, pairs)
    blocks, size, clean_z = peer.transformer.h, model.cfg.d_head, []
    with peer.trace(clean, logits_to_keep=1):
        for block in blocks:
            clean_z.append(block.attn.c_proj.input.clone())
    scores = torch.empty(model.cfg.n_layers, model.cfg.n_heads)
    for layer, block in enumerate(blocks):
        for head in range(model.cfg.n_heads):
            part = slice(head * size, (head + 1) * size)
            with peer.trace(corrupt, logits_to_keep=1):
                block.attn.c_proj.input[..., part] = clean_z[layer][..., part]
                scores[layer, head] = metric(peer.lm_head.output)
    return scores


def mean_sweep(lens, pairs, arguments):
    return lens.sweep(pairs, **arguments).mean("example")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--pairs", type=int, default=16)
    parser.add_argument("--case", choices=CASES, action="append")
    parser.add_argument("--nnsight", action="store_true")
    options = parser.parse_args()

    lens = lb.attach(options.model, progress=False)
    provenance, checking = timed(lens.provenance)
    print(f"{options.model}: shortcuts checked in {checking:.1f} s, once for the model")
    print(f"dropped: {provenance['shortcuts_dropped']}; {provenance['versions']}")
    print(HEADER)
    for case in options.case or CASES:
        differ, arguments, patch = CASES[case]
        pairs = make_pairs(lens, options.pairs, differ)
        peers = {"TransformerLens": partial(with_transformer_lens, lens.model, pairs, patch)}
        if options.nnsight and case == "heads":
            from nnsight import TransformersModel

            peer = TransformersModel(options.model, task="text-generation", dispatch=True)
            peers["nnsight"] = partial(with_nnsight, peer, lens.model, pairs)
        for name, run_peer in peers.items():
            compare(f"{case} | {name}", partial(mean_sweep, lens, pairs, arguments), run_peer)


if __name__ == "__main__":
    main()
